"""Rewrites the loops of the user's source that could be decoding loops, after `instrument.py` has had its turn.

| Written                   | Runs as                                                              |
|---------------------------|----------------------------------------------------------------------|
| `for t in range(n)`       | `for t in loops.turns(1, loops.span(1, range, n))`                   |
| `while test`              | `try: while loops.turn(2) and test ...`, `finally: loops.leave(2)`   |
| `len(items)`              | `len(loops.counted(items))`                                          |
| `if done: break` in those | `if loops.stay(1, False, calls.counts(), done): break`               |
"""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oomcheck.tracing.hook_calls import HOOKS, called_name, hook_call

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LOOPS = (ast.For, ast.While, ast.AsyncFor)
_TAKES_ITEMS = ("next", "pop", "popleft", "getattr")


class SourceLoop(NamedTuple):
    line: str
    is_uniform: bool
    """False if an iteration may take an item of its own from a list or an iterator, which can be of any size."""


def _own_nodes(statements: Sequence[ast.AST], stop_at: tuple[type, ...]) -> Iterator[ast.AST]:
    for node in statements:
        if not isinstance(node, stop_at):
            yield node
            yield from _own_nodes(list(ast.iter_child_nodes(node)), stop_at)


def _is_uniform(loop: ast.For | ast.While) -> bool:
    """Whether no iteration takes an item of its own from a list or an iterator, as far as the source shows."""
    nodes = list(_own_nodes([loop], _SCOPES))
    counters = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    counters |= {ast.unparse(loop.target)} if isinstance(loop, ast.For) else set()
    # A slice or a tuple indexes a tensor, whose parts are alike.
    indices = [
        node.slice
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
        if not isinstance(node.slice, ast.Slice | ast.Tuple)
    ]
    picks = any(ast.unparse(part) in counters for index in indices for part in ast.walk(index))
    return not picks and not any(called_name(node) in _TAKES_ITEMS for node in nodes)


def _leaves(statements: Sequence[ast.stmt]) -> bool:
    return any(isinstance(statement, ast.Break | ast.Return) for statement in statements)


class LoopRewriter(ast.NodeTransformer):
    def __init__(self, path: str, loops: list[SourceLoop]) -> None:
        """`loops` gets an entry for each loop."""
        self._path, self._loops = path, loops

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if called_name(node) == "len" and len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            node.args = [self._call("counted", node, *node.args)]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Leaves `len` alone in a mean such as `sum(losses) / len(losses)`, which allocates the same at any length."""
        if isinstance(node.op, ast.Div) and called_name(node.right) == "len":
            node.left = self.visit(node.left)
            return node
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        items = node.iter
        for wrapper in ("iterate", "tqdm"):
            if isinstance(items, ast.Call) and called_name(items) == wrapper and items.args:
                items = items.args[0]
        if called_name(items) in ("range", "trange", "count") and (number := self._register(node)) is not None:
            if isinstance(items, ast.Call) and called_name(items) == "range" and not items.keywords:
                span = self._call("span", items, number, items.func, *items.args)
                items.func, items.args = span.func, span.args
            node.iter = self._call("turns", node.iter, number, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if (number := self._register(node)) is None:
            return node
        test = self._staying(node.test, number, True)
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [self._call("turn", test, number), test]), test)
        return ast.copy_location(ast.Try([node], [], [], [ast.Expr(self._call("leave", node, number))]), node)

    def _register(self, loop: ast.For | ast.While) -> int | None:
        """Lists a loop, wraps the tests that leave it, and gives its number. None if it yields or awaits."""
        nodes = list(_own_nodes(loop.body, _SCOPES))
        if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in nodes):
            return None
        number = len(self._loops)
        self._loops.append(SourceLoop(f"{self._path}:{loop.lineno}", _is_uniform(loop)))
        for node in list(_own_nodes(loop.body, (*_SCOPES, *_LOOPS))):
            if isinstance(node, ast.If) and _leaves(node.body) != _leaves(node.orelse):
                node.test = self._staying(node.test, number, _leaves(node.orelse))
        return number

    def _staying(self, test: ast.expr, number: int, stays_on: bool) -> ast.expr:
        """Wraps each part of a test, with the outcome of that part which keeps the loop going."""
        if isinstance(test, ast.BoolOp):
            test.values = [self._staying(value, number, stays_on) for value in test.values]
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._staying(test.operand, number, not stays_on)
        elif not isinstance(test, ast.Constant) and not self._is_hook(test, "turn"):
            return self._call("stay", test, number, stays_on, hook_call("calls.counts", test), test)
        return test

    def _is_hook(self, node: ast.expr, name: str) -> bool:
        return isinstance(node, ast.Call) and ast.unparse(node.func) == f"{HOOKS}.{name}"

    def _call(self, hook: str, place: ast.AST, *arguments: ast.expr | int) -> ast.Call:
        return hook_call(f"loops.{hook}", place, *arguments)
