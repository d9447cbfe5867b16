"""Rewrites source as it is imported, so that the tracer hears of its comparisons and loops.

| Written                | Runs as                                                   |
|------------------------|-----------------------------------------------------------|
| `step % every == 0`    | `read(1, step) % read(2, every) == read(3, 0)`            |
| `for i in range(n)`    | `for i in iterate(range(n), LINE)`                        |
| `while test: ...`      | `try: while turn(LINE) and test: ...`, `finally: leave(LINE)` |
| `i // n`               | `read(4, i) // read(5, n)`, and so for `%` and `/`        |
| `table[i]`             | `watch(6, table, i)[i]`, or with a longer index `read(7, table)[read(8, i + 1)]` |
| `step & (step - 1) == 0` | `(formula(9), step & (step - 1) == 0)[1]`, as `formulas.py` says |
| `float(loss)`          | `convert(float, loss)`, and so for `int` and `type`       |
| `except Exception:`    | `except Exception: caught()`                              |

The user's code gets all these, with those of `decoding/rewriting.py`, `library_calls.py` and `variables/replaced.py`.
A library's that is watched gets the first three. The hooks change no value, though they may mark one as unknown, and
`turn` ends a loop that has outlasted all jumps. No file changes, and lines keep their numbers.
"""

import ast
import builtins
import copy
import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from oomcheck.locations import is_users
from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import slot
from oomcheck.meta.values import conversions
from oomcheck.meta.values.numbers import LookedUp, UnknownInteger
from oomcheck.patching import wrap
from oomcheck.tracing import swallowed
from oomcheck.tracing.comparisons import DIVISIONS, TESTS, Comparison, Operand, Relation
from oomcheck.tracing.decoding.rewriting import LoopRewriter
from oomcheck.tracing.decoding.user_loops import UserLoops
from oomcheck.tracing.formulas import UnevenTest, formulas_in
from oomcheck.tracing.hook_calls import HOOKS, called_name, could_be_number, hook_call, is_remainder
from oomcheck.tracing.library_calls import CallRewriter, LibraryCalls
from oomcheck.tracing.variables import replaced

_RELATIONS = {
    **dict.fromkeys((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), Relation.BOUND),
    **dict.fromkeys((ast.In, ast.NotIn), Relation.MEMBER),
}
_OPERATORS_AS_FUNCTIONS = {
    **dict.fromkeys(("mod", "fmod", "remainder"), (Relation.REMAINDER,)),
    "divmod": DIVISIONS,
    "isclose": (Relation.BOUND,),
    "isin": (Relation.MEMBER,),
}
"""As Python, `math` and NumPy name them."""
_MOST_HEARD = 4096
"""The most reads of one operand that are passed on in a step. A script that packs batches in Python makes millions."""
_INCLUSIVE = (ast.LtE, ast.GtE, ast.Eq)
_LARGE_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "accelerate", "datasets", "lightning", "torchvision")
"""Packages that are not the user's own code, even where they are installed from a checkout."""


class Listener:
    """What rewritten code calls. This one changes nothing."""

    def read(self, operand: Operand, value: Any) -> Any:
        """Hears the value of one side of a comparison, a division or a lookup, and gives what is to be used."""
        return value

    def watch(self, use: Comparison, table: Any, index: Any) -> None:
        """Hears that a table is looked up at an index."""

    def formula(self, comparison: Comparison, frame: FrameType) -> None:
        """Hears that a test which has a formula is about to be made."""

    def iterate(self, iterable: Any, line: str) -> Any:
        return iterable

    def turn(self, line: str, has_exit: bool) -> bool:
        """Whether a `while` loop that is about to make its test may go on."""
        return True

    def leave(self, line: str) -> None:
        """Hears that a `while` loop has ended."""


class _Hooks:
    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.reads: dict[int, int] = defaultdict(int)
        """How often each operand was read in this step. A lookup counts under the complement of its number."""
        self.uses: list[Comparison] = []
        self.listener: Listener | None = None
        self.watched_modules: set[str] = set()
        self.sources: dict[str, bytes] = {}
        self.users_files: set[str] = set()
        self.loops, self.calls = UserLoops(), LibraryCalls

    def read(self, number: int, value: Any) -> Any:
        self.reads[number] += 1
        if self.reads[number] > _MOST_HEARD and self.listener:
            return value
        operand = self.operands[number]
        if operand.comparison.relation in TESTS:
            self.loops.compare(operand, value)
        return self.listener.read(operand, value) if self.listener and slot.tracing else value

    def watch(self, number: int, table: Any, index: Any) -> Any:
        self.reads[~number] += 1
        if self.listener and slot.tracing and self.reads[~number] <= _MOST_HEARD:
            self.listener.watch(self.uses[number], table, index)
        is_guess = type(index) is UnknownInteger and not index.is_drawn and type(table) in (list, tuple, dict)
        return LookedUp(table, index.line) if is_guess else table

    def formula(self, number: int) -> None:
        if self.listener and slot.tracing:
            self.listener.formula(self.uses[number], caller())

    def iterate(self, iterable: Any, line: str) -> Any:
        return self.listener.iterate(iterable, line) if self.listener and slot.tracing else iterable

    def turn(self, line: str, has_exit: bool) -> bool:
        return self.listener.turn(line, has_exit) if self.listener and slot.tracing else True

    def leave(self, line: str) -> None:
        if self.listener and slot.tracing:
            self.listener.leave(line)

    convert, catching = staticmethod(conversions.convert), staticmethod(swallowed.catching)
    replacing = staticmethod(replaced.replacing)

    def caught(self) -> None:
        swallowed.caught(sys.exc_info()[1])


_hooks = _Hooks()


@contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    before, _hooks.listener = _hooks.listener, listener
    try:
        yield
    finally:
        _hooks.listener = before


def take_reads() -> int:
    """How many sides of comparisons were read since the last call. It is called once in each step."""
    reads = sum(_hooks.reads.values())
    _hooks.reads.clear()
    return reads


def users_sources() -> dict[str, bytes]:
    """The source of each of the user's files that has been imported, by its path."""
    return {path: _hooks.sources[path] for path in _hooks.users_files}


def place_of(code: CodeType) -> Hashable:
    """What a function's code has in common with its rewritten form."""
    return code.co_name, code.co_firstlineno, code.co_freevars


def functions_in(code: CodeType) -> dict[Hashable, CodeType | None]:
    """The code and all that is defined in it, by place. None stands for several, such as two lambdas on one line."""
    found: dict[Hashable, CodeType | None] = {place_of(code): code}
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        found |= {place: None if place in found else each for place, each in functions_in(inner).items()}
    return found


def as_written(code: CodeType | None) -> CodeType | None:
    """A function's code without the rewriting."""
    if code is None or (path := code.co_filename) not in _hooks.sources:
        return code
    return _plain_functions(_hooks.sources[path], path).get(place_of(code)) or code


def never_returns(function: Any) -> bool:
    """Whether a function has no way out but an error, as with a `while True` that has no `break`."""
    code = as_written(getattr(function, "__code__", None))
    names = {each.opname for each in dis.get_instructions(code)} if code else None
    return names is not None and names.isdisjoint({"RETURN_VALUE", "RETURN_CONST"})


@functools.cache
def _plain_functions(source: bytes, path: str) -> dict[Hashable, CodeType | None]:
    return functions_in(compile(source, path, "exec", dont_inherit=True))


def watch_on_import(module: str) -> None:
    """Has the comparisons and loops of a library's module rewritten when it is imported."""
    _hooks.watched_modules.add(module)


def compile_source(source: bytes, path: str, *, is_library: bool = False) -> CodeType:
    """Compiles a file's source with the hooks written into it. A library's gets fewer than the user's."""
    _hooks.sources[path] = source
    if not is_library:
        _hooks.users_files.add(path)
    tree = _Rewriter(path, is_library).visit(ast.parse(source, path))
    if not is_library:
        tree = LoopRewriter(path, _hooks.loops.sources).visit(tree)
        tree = replaced.StoreRewriter().visit(CallRewriter().visit(tree))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
    path = loader.get_filename(name)
    is_library = not is_users(path) or name.partition(".")[0] in _LARGE_LIBRARIES
    if is_library and name not in _hooks.watched_modules:
        return original(loader, name)
    return compile_source(loader.get_data(path), path, is_library=is_library)


def install() -> None:
    setattr(builtins, HOOKS, _hooks)
    wrap(SourceFileLoader, "get_code", _get_code)


def _call(hook: str, *arguments: ast.expr | int) -> ast.expr:
    """A call of a hook, which takes its line and columns from its last argument."""
    last = arguments[-1] if arguments else None
    return hook_call(hook, last if isinstance(last, ast.expr) and hasattr(last, "lineno") else None, *arguments)


def _reads(comparison: Comparison, sides: list[ast.expr]) -> list[ast.expr]:
    """Registers each side as an operand of the comparison, and wraps it in the hook `read`."""
    first = len(_hooks.operands)
    _hooks.operands += [comparison.add_operand() for _ in sides]
    return [_call("read", number, side) for number, side in enumerate(sides, first)]


def _is_plain_read(node: ast.expr | None) -> bool:
    """Whether an expression can be evaluated once more with no effect."""
    return isinstance(node, ast.Name | ast.Constant) or (isinstance(node, ast.Attribute) and _is_plain_read(node.value))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, is_library: bool) -> None:
        self._path, self._is_users = path, not is_library
        self._may_repeat = False
        self._formulas: dict[ast.AST, list[UnevenTest]] = defaultdict(list)

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for test, formula in formulas_in(node) if self._is_users else ():
            self._formulas[test].append(formula)
        return self.generic_visit(node)

    def visit(self, node: ast.AST) -> Any:
        """Rewrites a node, and puts a call of the hook `formula` before a test that has one."""
        if not (isinstance(node, ast.expr) and self._may_repeat and self._formulas.get(node)):
            return super().visit(node)
        calls = []
        for formula in self._formulas[node]:
            _hooks.uses.append(use := Comparison(f"{self._path}:{node.lineno}", Relation.FORMULA, formula=formula))
            for _ in formula.inputs:
                use.add_operand()
            calls.append(_call("formula", len(_hooks.uses) - 1))
        both = ast.Tuple([*calls, super().visit(node)], ast.Load())
        return ast.copy_location(ast.Subscript(both, ast.Constant(len(calls)), ast.Load()), node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        may_repeat, self._may_repeat = self._may_repeat, False
        node.args = self.visit(node.args)
        self._may_repeat = True  # a loop may call it
        node.body = [self.visit(statement) for statement in node.body]
        self._may_repeat = may_repeat
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_arg(self, node: ast.arg) -> ast.AST:
        """Leaves an annotation as it is, since it may be kept as text."""
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        index = node.slice.lower if isinstance(node.slice, ast.Slice) else node.slice
        if isinstance(index, ast.Tuple) and index.elts and _is_plain_read(index.elts[0]):  # its row
            index = index.elts[0]
        is_fixed = isinstance(index.operand if isinstance(index, ast.UnaryOp) else index, ast.Constant | ast.Tuple)
        if index is None or is_fixed or not (isinstance(node.ctx, ast.Load) and self._is_users):
            return node
        use = Comparison(f"{self._path}:{node.value.lineno}", Relation.TABLE)
        if _is_plain_read(index):
            _hooks.uses.append(use)
            call = _call("watch", len(_hooks.uses) - 1, node.value, copy.deepcopy(index))
            node.value = ast.copy_location(call, node.value)
        elif isinstance(node.slice, ast.Slice):
            node.value, node.slice.lower = _reads(use, [node.value, index])
        else:
            node.value, node.slice = _reads(use, [node.value, index])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        takes_remainder = is_remainder(node)
        # A true division by anything more is seldom of a count, and `len` in a mean has to stay as it is written.
        is_quotient = isinstance(node.op, ast.FloorDiv) or (isinstance(node.op, ast.Div) and _is_plain_read(node.right))
        self.generic_visit(node)
        if (takes_remainder or is_quotient) and self._is_users:
            relation = Relation.REMAINDER if takes_remainder else Relation.QUOTIENT
            division = Comparison(f"{self._path}:{node.left.lineno}", relation)
            node.left, node.right = _reads(division, [node.left, node.right])
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        survives = self._is_users and any(map(swallowed.survives_overflow, node.handlers))
        self.generic_visit(node)
        if survives:
            manager = _call("catching", ast.Constant(f"{self._path}:{node.lineno}"))
            node.body = [ast.copy_location(ast.With([ast.withitem(manager)], node.body), node)]
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        if self._is_users:
            node.body.insert(0, ast.copy_location(ast.Expr(_call("caught")), node))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_of_two = len(node.args) == 2 and not any(isinstance(each, ast.Starred) for each in node.args)
        if is_of_two and self._is_users:
            for relation in _OPERATORS_AS_FUNCTIONS.get(called_name(node), ()):
                node.args = _reads(Comparison(f"{self._path}:{node.lineno}", relation, holds_if_equal=True), node.args)
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        node.test = self._as_test(node.test)
        return self.generic_visit(node)

    visit_IfExp = visit_If

    def _as_test(self, node: ast.expr) -> ast.expr:
        """Spells `if step % every` out as `if step % every != 0`."""
        if isinstance(node, ast.BoolOp):
            node.values = [self._as_test(value) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._as_test(node.operand)
        elif is_remainder(node):
            test = ast.copy_location(ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), node)
            self._formulas[test] = self._formulas.pop(node, [])
            return test
        return node

    def _visit_loop(self, node: ast.For | ast.While) -> None:
        may_repeat, self._may_repeat = self._may_repeat, True
        self.generic_visit(node)
        self._may_repeat = may_repeat

    def visit_For(self, node: ast.For) -> ast.AST:
        self._visit_loop(node)
        call = _call("iterate", node.iter, ast.Constant(f"{self._path}:{node.lineno}"))
        node.iter = ast.copy_location(call, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        has_exit = not isinstance(node.test, ast.Constant) or any(type(each) is ast.Break for each in ast.walk(node))
        self._visit_loop(node)
        line = ast.Constant(f"{self._path}:{node.lineno}")
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [_call("turn", line, has_exit), node.test]), node.test)
        return ast.copy_location(ast.Try([node], [], [], [ast.Expr(_call("leave", line))]), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        sides = [node.left, *node.comparators]
        relations = [_RELATIONS.get(type(each)) for each in node.ops]
        if None in relations or not all(map(could_be_number, sides)):
            return self.generic_visit(node)
        line = f"{self._path}:{node.lineno}"
        if (
            len(sides) == 2
            and is_remainder(sides[1])
            and not is_remainder(sides[0])
            and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        ):
            sides.reverse()
        if len(sides) == 2 and isinstance(remainder := sides[0], ast.BinOp) and is_remainder(remainder):
            comparison = Comparison(line, Relation.PERIOD)
            remainder.left, remainder.right, wanted = self._read(
                comparison, [remainder.left, remainder.right, sides[1]]
            )
            node.left, node.comparators = remainder, [wanted]
        else:
            comparison = Comparison(line, relations[-1] or Relation.BOUND, isinstance(node.ops[-1], _INCLUSIVE))
            comparison.is_equality = isinstance(node.ops[-1], ast.Eq | ast.NotEq)
            comparison.is_users_bound = self._is_users and relations == [Relation.BOUND]
            comparison.has_literal = any(isinstance(side, ast.Constant) for side in sides)
            node.left, *node.comparators = self._read(comparison, sides)
        return node

    def _read(self, comparison: Comparison, sides: list[ast.expr]) -> list[ast.expr]:
        return _reads(comparison, list(map(self.visit, sides)))
