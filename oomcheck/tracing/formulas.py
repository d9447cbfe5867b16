"""Makes a function of a test that does not move evenly with the step, such as `math.log2(step).is_integer()`.

A jump can then try it on the steps that it means to skip. It is only ever given values that it cannot change.
"""

import ast
import bisect
import builtins
import copy
import fractions
import hashlib
import math
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, MappingProxyType
from typing import Any, NamedTuple, cast

from oomcheck.tracing.hook_calls import called_name, is_remainder
from oomcheck.tracing.variables.holders import locals_of

_PREDICATES = ("is_integer", "endswith", "startswith")
"""Methods of numbers and texts whose call is a test by itself."""
_UNEVEN_BUILTINS = (abs, bin, divmod, format, hash, hex, int, pow, repr, round, str)
BUILTINS = {each.__name__: each for each in (*_UNEVEN_BUILTINS, bool, float, len, max, min, range)}
PURE_MODULES = (bisect, fractions, hashlib, math, operator, zlib)
"""Their functions touch nothing but their arguments."""
_UNEVEN_METHODS = {*(name for each in PURE_MODULES for name in vars(each)), *_PREDICATES, "bit_count", "bit_length"}
_EVEN_FUNCTIONS = vars(builtins).keys() - {each.__name__ for each in _UNEVEN_BUILTINS}
_UNEVEN_OPERATORS = (ast.FloorDiv, ast.Pow, ast.BitAnd, ast.BitXor, ast.LShift, ast.RShift)
_PARTS = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Attribute, ast.Subscript, ast.Slice, ast.Name, ast.Constant),
    *(ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.List, ast.Set, ast.Dict),
)
"""What a plain expression is made of. None of these binds a name or has a scope of its own."""
_STATEMENTS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MOST_PARTS = 64


class UnevenTest(NamedTuple):
    function: Callable[..., Any]
    inputs: list[CodeType]
    """What gives each of its arguments, in the frame that makes the test."""
    uneven: frozenset[int]
    """The places of the inputs that pass through something uneven. For the rest, the watched comparisons are enough."""

    def arguments(self, frame: FrameType) -> list[Any]:
        """The values of the formula's inputs in this frame. Empty if one cannot be read yet."""
        with locals_of(frame) as names:
            try:
                return [eval(each, frame.f_globals, names) for each in self.inputs]
            except Exception:  # the script may read it only where a test has shown that it can
                return []


def formulas_in(
    block: ast.AST, defined: Mapping[str, ast.expr] = MappingProxyType({}), beats: tuple[ast.expr, ...] = ()
) -> Iterator[tuple[ast.expr, UnevenTest]]:
    """The formulas of a block's uneven tests, each with the test at which its inputs are read.

    `defined` has the variables that are known to hold an uneven expression, which then stands in for them. `beats` are
    the periodic tests that must hold for the block to run.
    """
    for field, statements in ast.iter_fields(block):
        known = dict(defined)
        around = (*beats, *_beats_in(block.test)) if isinstance(block, ast.If) and field == "body" else beats
        for statement in statements if isinstance(statements, list) else ():
            if not isinstance(statement, _STATEMENTS):
                continue
            written = _written_in(statement) if known else set()
            lasting = {name: value for name, value in known.items() if written.isdisjoint({name, *_names(value)})}
            yield from formulas_in(statement, *(({}, ()) if isinstance(statement, _SCOPES) else (lasting, around)))
            # The test of an `if` is made before its body writes anything.
            yield from _own_formulas(statement, known if isinstance(statement, ast.If) else lasting, around)
            known = lasting | _defined_by(statement, lasting)


def _own_formulas(
    statement: ast.AST, defined: Mapping[str, ast.expr], beats: tuple[ast.expr, ...]
) -> Iterator[tuple[ast.expr, UnevenTest]]:
    """The formulas of a statement's own tests.

    A test behind a periodic one is made too seldom to be foreseen, so the two together are a formula.
    """
    own_beats = _beats_in(statement.test) if isinstance(statement, ast.If) else []
    for test in _tests_in(statement):
        whole = _spelt_out(test, defined)
        before = [*beats, *(own_beats[: own_beats.index(test)] if test in own_beats else ())]
        if before and any(_is_uneven(part) or is_remainder(part) for part in ast.walk(whole)):
            yield before[0], _formula_of(ast.copy_location(ast.BoolOp(ast.And(), [*before, whole]), whole))
        # A user's function that answers the whole test has its own tests watched. What is spelt out may not be pure.
        is_answered = isinstance(test, ast.Call) and isinstance(test.func, ast.Name) and test.func.id not in BUILTINS
        for form in () if is_answered else {test: None, whole: None}:
            if _is_uneven_and_plain(form) and (formula := _formula_of(form)).uneven:
                yield test, formula


def _beats_in(test: ast.expr) -> list[ast.expr]:
    """The parts of a test that must hold, and that take a remainder."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [beat for part in test.values for beat in _beats_in(part)]
    return [test] if _is_plain(test) and any(map(is_remainder, ast.walk(test))) else []


def _defined_by(statement: ast.AST, known: Mapping[str, ast.expr]) -> dict[str, ast.expr]:
    """The variable that a statement sets to an uneven expression, with that expression spelt out. Else empty."""
    if not (isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name)):
        return {}
    value = _spelt_out(statement.value, known)
    is_lasting = _is_uneven_and_plain(value) and _written_in(statement).isdisjoint(_names(value))
    return {target.id: value} if is_lasting else {}


def _written_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}


def _tests_in(node: ast.AST) -> Iterator[ast.expr]:
    """The plain ones among a statement's own comparisons, and among whatever else it takes the truth of."""
    for part in ast.iter_child_nodes(node):
        is_condition = isinstance(node, ast.BoolOp) or part is getattr(node, "test", None)
        is_test = is_condition or isinstance(part, ast.Compare) or called_name(part) in _PREDICATES
        if is_test and isinstance(part, ast.expr) and _is_plain(part):
            yield part
        elif isinstance(part, ast.expr | ast.keyword):
            yield from _tests_in(part)


def _spelt_out(node: ast.expr, defined: Mapping[str, ast.expr]) -> ast.expr:
    """An expression with each variable in `defined` replaced by its definition."""
    if defined.keys().isdisjoint(_names(node)):
        return node

    class Replace(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return copy.deepcopy(defined.get(name.id, name))

    return cast(ast.expr, Replace().visit(copy.deepcopy(node)))


def _is_plain(node: ast.expr) -> bool:
    parts = [each for each in ast.walk(node) if isinstance(each, ast.expr)]
    return len(parts) <= _MOST_PARTS and all(isinstance(each, _PARTS) for each in parts)


def _is_uneven_and_plain(node: ast.expr) -> bool:
    return any(map(_is_uneven, ast.walk(node))) and _is_plain(node)


def _formula_of(test: ast.expr) -> UnevenTest:
    """Compiles a test into a function of its inputs."""
    inputs = _Inputs()
    body = inputs.visit(copy.deepcopy(test))
    names = [f"_{place}" for place in range(len(inputs.found))]
    joint = body if isinstance(body, ast.BoolOp) else None
    moved = {name for part in ast.walk(body) if _is_uneven(part) or part is joint for name in _names(part)}
    uneven = frozenset(place for place, name in enumerate(names) if name in moved)
    tree: Any = ast.parse(f"lambda {', '.join(names)}: 0", mode="eval")
    tree.body.body = body
    function = eval(compile(ast.fix_missing_locations(tree), "<formula>", "eval"), {"__builtins__": BUILTINS})
    return UnevenTest(function, [compile(text, "<formula>", "eval") for text in inputs.found], uneven)


def _is_uneven(node: ast.AST) -> bool:
    """Whether a node may make a value that does not move evenly with its operands, as `//` or `log2` does."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, _UNEVEN_OPERATORS)
    if isinstance(node, ast.Compare):  # as in `(epoch, batch) == (3, 7)`
        return isinstance(node.left, ast.Tuple)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id not in _EVEN_FUNCTIONS
    return isinstance(node, ast.JoinedStr) or called_name(node) in _UNEVEN_METHODS


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_input(node: ast.AST) -> bool:
    """Whether a node is a variable, an attribute or a named item of one, or the length of such a thing."""
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "") == "len" and len(node.args) == 1 and _is_input(node.args[0])
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and type(node.slice.value) is str and _is_input(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_input(node.value))


class _Inputs(ast.NodeTransformer):
    """Puts an argument in the place of each input."""

    def __init__(self) -> None:
        self.found: dict[str, int] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and _is_input(node):
            place = self.found.setdefault(ast.unparse(node), len(self.found))
            return ast.copy_location(ast.Name(f"_{place}", ast.Load()), node)
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):  # a method's owner is the input, since it may be what moves
            node.func.value = self.visit(node.func.value)
        elif getattr(node.func, "id", "") not in BUILTINS:
            node.func = self.visit(node.func)
        node.args, node.keywords = [*map(self.visit, node.args)], [*map(self.visit, node.keywords)]
        return node
