"""Rewrites the user's source as it is imported, so that the tracer hears of its counters, loops and branches.

| Written                | Runs as                                                   |
|------------------------|-----------------------------------------------------------|
| `step % every == 0`    | `read(1, step) % read(2, every) == read(3, 0)`            |
| `for i in range(n)`    | `for i in iterate(range(n))`                              |
| `if loss > best: ...`  | `if branch(4, guesses(), read(5, loss) > read(6, best))`  |
| `float(loss)`          | `convert(float, loss)`, and so for `math.exp` and its kin |
| `except Exception:`    | `except Exception: caught()`                              |

With no listener each of these gives back what it was given. No file changes, and lines keep their numbers.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, NamedTuple

from oomcheck.locations import is_users
from oomcheck.meta.state import slot
from oomcheck.meta.values import conversions
from oomcheck.patching import wrap
from oomcheck.tracing import branch_effects, early_stopping, swallowed
from oomcheck.tracing.counters import Comparison, Operand, Relation
from oomcheck.tracing.decoding.rewriting import LoopRewriter
from oomcheck.tracing.decoding.user_loops import UserLoops

HOOKS = "__oomcheck__"
_RELATIONS = {
    **dict.fromkeys((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), Relation.BOUND),
    **dict.fromkeys((ast.In, ast.NotIn), Relation.MEMBER),
}
_INCLUSIVE = (ast.LtE, ast.GtE, ast.Eq)
_ITERATES_ARGUMENTS = ("enumerate", "zip", "tqdm", "track")
_LARGE_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "accelerate", "datasets", "lightning", "torchvision")
"""Not the user's own code, even where they are installed from a checkout."""


class Branch(NamedTuple):
    """An `if` of which some side may allocate."""

    line: str
    allocates: tuple[bool, bool]
    """For the side that a false test takes, and then for the other."""
    leaves: bool


class Listener:
    """What rewritten code calls. This one changes nothing."""

    def read(self, operand: Operand, value: Any) -> Any:
        return value

    def iterate(self, iterable: Any) -> Any:
        return iterable

    def guesses(self) -> int:
        """How many unknown values have been guessed so far."""
        return 0

    def branch(self, branch: Branch, guesses_before: int, test: Any) -> Any:
        return test


class _Hooks:
    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.branches: list[Branch] = []
        self.listener: Listener | None = None
        self.library_lines: dict[str, re.Pattern[str]] = {}
        self.loops = UserLoops()

    def read(self, number: int, value: Any) -> Any:
        self.loops.compare(self.operands[number], value)
        return self.listener.read(self.operands[number], value) if self.listener and slot.tracing else value

    def iterate(self, iterable: Any) -> Any:
        return self.listener.iterate(iterable) if self.listener and slot.tracing else iterable

    def guesses(self) -> int:
        return self.listener.guesses() if self.listener else 0

    def branch(self, number: int, guesses: int, test: Any) -> Any:
        return self.listener.branch(self.branches[number], guesses, test) if self.listener and slot.tracing else test

    convert, catching = staticmethod(conversions.convert), staticmethod(swallowed.catching)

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


def read(operand: Operand, value: Any) -> Any:
    """For a patch that stands where a rewritten comparison would."""
    return _hooks.listener.read(operand, value) if _hooks.listener and slot.tracing else value


def include_library(module: str, pattern: str) -> None:
    """Has a library's module rewritten when it is imported: only the comparisons and loop variables that match."""
    _hooks.library_lines[module] = re.compile(pattern)


def compile_source(source: bytes, path: str, only: re.Pattern[str] | None = None) -> CodeType:
    tree = ast.parse(source, path)
    tree = _Rewriter(tree, path, only).visit(tree)
    if only is None:
        tree = LoopRewriter(path, f"{HOOKS}.loops", _hooks.loops.sources).visit(tree)
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
    path, only = loader.get_filename(name), _hooks.library_lines.get(name)
    if only is None and (not is_users(path) or name.partition(".")[0] in _LARGE_LIBRARIES):
        return original(loader, name)
    return compile_source(loader.get_data(path), path, only)


def install() -> None:
    setattr(builtins, HOOKS, _hooks)
    wrap(SourceFileLoader, "get_code", _get_code)


def _call(hook: str, *arguments: ast.expr | int) -> ast.expr:
    nodes = [ast.Constant(each) if isinstance(each, int) else each for each in arguments]
    call = ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), hook, ast.Load()), nodes, [])
    return ast.copy_location(call, nodes[-1]) if nodes and hasattr(nodes[-1], "lineno") else call


def _could_be_number(node: ast.expr) -> bool:
    return not isinstance(node, ast.JoinedStr) and (
        not isinstance(node, ast.Constant) or type(node.value) in (int, float)
    )


def _is_remainder(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and _could_be_number(node.left)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, path: str, only: re.Pattern[str] | None) -> None:
        self._path, self._only, self._scope = path, only, path
        self._read_in_file = None if only else branch_effects.names_read(tree.body)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._scope = self._scope, f"{self._scope}:{node.name}@{node.lineno}"
        self.generic_visit(node)
        self._scope = outer
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        survives = self._only is None and any(map(swallowed.survives_overflow, node.handlers))
        self.generic_visit(node)
        if survives:
            manager = _call("catching", ast.Constant(f"{self._path}:{node.lineno}"))
            node.body = [ast.copy_location(ast.With([ast.withitem(manager)], node.body), node)]
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        if self._only is None:
            node.body.insert(0, ast.copy_location(ast.Expr(_call("caught")), node))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        converts = isinstance(node.func, ast.Name | ast.Attribute) and len(node.args) == 1 and not node.keywords
        if converts and self._only is None and conversions.NAMES.fullmatch(ast.unparse(node.func)):
            return ast.copy_location(_call("convert", node.func, *node.args), node)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if self._read_in_file is None:
            return self.generic_visit(node)
        early_stopping.without_impatience(node)
        if branch_effects.only_reports(node, self._read_in_file):
            return node
        allocates = branch_effects.may_allocate(node.orelse), branch_effects.may_allocate(node.body)
        branch = Branch(f"{self._path}:{node.lineno}", allocates, branch_effects.leaves([*node.body, *node.orelse]))
        node.test = self._as_test(node.test)
        self.generic_visit(node)
        if any(allocates):
            _hooks.branches.append(branch)
            node.test = _call("branch", len(_hooks.branches) - 1, _call("guesses"), node.test)
        return node

    def _as_test(self, node: ast.expr) -> ast.expr:
        """Spells `if step % every` out as `if step % every != 0`."""
        if isinstance(node, ast.BoolOp):
            node.values = [self._as_test(value) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._as_test(node.operand)
        elif _is_remainder(node):
            return ast.copy_location(ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), node)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        chosen = self._only is None or self._only.fullmatch(ast.unparse(node.target))
        self.generic_visit(node)
        if chosen:
            node.iter = self._iterated(node.iter)
        return node

    def _iterated(self, node: ast.expr) -> ast.expr:
        if (
            isinstance(node, ast.Call)
            and node.args
            and ast.unparse(node.func).rpartition(".")[2] in _ITERATES_ARGUMENTS
        ):
            count = len(node.args) if ast.unparse(node.func) == "zip" else 1
            node.args[:count] = [
                each if isinstance(each, ast.Starred) else self._iterated(each) for each in node.args[:count]
            ]
            return node
        return _call("iterate", node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        sides = [node.left, *node.comparators]
        relations = [_RELATIONS.get(type(operator)) for operator in node.ops]
        if (
            None in relations
            or not all(map(_could_be_number, sides))
            or (self._only and not self._only.search(ast.unparse(node)))
        ):
            return self.generic_visit(node)
        line = f"{self._path}:{node.lineno}"
        if (
            len(sides) == 2
            and _is_remainder(sides[1])
            and not _is_remainder(sides[0])
            and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        ):
            sides.reverse()
        if len(sides) == 2 and isinstance(remainder := sides[0], ast.BinOp) and _is_remainder(remainder):
            comparison = Comparison(line, self._scope, Relation.PERIOD)
            remainder.left, remainder.right, wanted = self._read(
                comparison, [remainder.left, remainder.right, sides[1]]
            )
            node.left, node.comparators = remainder, [wanted]
        else:
            node.left, *node.comparators = self._read(
                Comparison(line, self._scope, relations[-1] or Relation.BOUND, isinstance(node.ops[-1], _INCLUSIVE)),
                sides,
            )
        return node

    def _read(self, comparison: Comparison, sides: list[ast.expr]) -> list[ast.expr]:
        calls = []
        for side in sides:
            _hooks.operands.append(comparison.add_operand(ast.unparse(side)))
            number = len(_hooks.operands) - 1
            calls.append(_call("read", number, self.visit(side)))
        return calls
