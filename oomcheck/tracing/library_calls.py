"""Has what a library computes from an unknown value be unknown too, whatever its function does inside.

In the user's source, `np.mean(scores)` runs as `calls.result(np, calls.counts(), np.mean(calls.argument(scores)))`.
No frame comes between the caller and the function.
"""

import ast
import builtins
from datetime import datetime
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from oomcheck.locations import is_users_module
from oomcheck.meta.state import slot
from oomcheck.meta.values import conversions
from oomcheck.meta.values.marking import TESTS_OF_FINITENESS, as_branch, is_marked, marked
from oomcheck.meta.values.numbers import as_drawn
from oomcheck.meta.values.times import marked_if_now
from oomcheck.tracing.hook_calls import HOOKS, called_name, hook_call

_TESTS = ("isclose", "allclose", "array_equal", "all", "any")
"""The functions of `math` and NumPy that test values. Others may tell only of a type, as `isscalar` does."""


class LibraryCalls:
    """What the rewritten calls call. A marked argument counts as a guess, as a library's read of a tensor does."""

    @staticmethod
    def counts() -> tuple[int, int]:
        """How many guesses have been made, and how many of them were draws."""
        return (slot.tracing.unknowns.guess_count, slot.tracing.unknowns.draw_count) if slot.tracing else (0, 0)

    @staticmethod
    def argument(value: Any) -> Any:
        if slot.tracing and is_marked(value):
            slot.tracing.unknowns.guess_count += 1
        return value

    @staticmethod
    def result(owner: Any, before: tuple[int, int], value: Any) -> Any:
        """A call's result, marked as unknown if it is a library's and a guess was made since `before`.

        `owner` is the function, or the module or object that it was looked up on.
        """
        tracing = slot.tracing
        if type(value) is datetime and tracing and tracing.started and tracing.is_steered:
            return marked_if_now(value) if tracing.unknowns.marks_numbers else value
        if tracing is None or tracing.unknowns.guess_count == before[0] or not _is_of_a_library(owner):
            return value
        is_wanted = tracing.unknowns.marks_numbers if tracing.is_steered else isinstance(value, float)
        is_drawn = tracing.unknowns.guess_count - before[0] == tracing.unknowns.draw_count - before[1]
        if is_drawn and type(value) is not np.ndarray:  # the ends of an array are not tried
            return as_drawn(value) if is_wanted and type(value) is not int else value
        return marked(value) if is_wanted else value

    @staticmethod
    def outcome(owner: Any, before: tuple[int, int], value: Any) -> Any:
        """The result of a function that tests values, which is a branch if a guess was made since `before`."""
        is_guessed = LibraryCalls.counts()[0] != before[0] and _is_of_a_library(owner)
        return LibraryCalls.result(
            owner, before, as_branch(value, of_array=type(value) is np.bool_) if is_guessed else value
        )


def _is_of_a_library(owner: Any) -> bool:
    """Whether a function, class, module or object is a library's.

    The user's own functions keep the marks by themselves, and so do Python's containers.
    """
    defined = owner if issubclass(type(owner), type | FunctionType | BuiltinFunctionType) else type(owner)
    module = owner.__name__ if issubclass(type(owner), ModuleType) else defined.__module__
    return module != "builtins" and not is_users_module(module)


class CallRewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._skipped = {HOOKS, "self", *vars(builtins)}
        """Names whose calls need no hook. Leaving them out keeps a model's code quick to run and to compile."""
        self._imported: set[str] = set()
        """The imported names, whose calls alone are hooked even with no argument, as `datetime.now()` is."""

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        for alias in node.names:
            source = alias.name if isinstance(node, ast.Import) else node.module or ""
            names = self._skipped if source.partition(".")[0] == "torch" else self._imported
            names.add(alias.asname or alias.name.partition(".")[0])
        return node

    visit_ImportFrom = visit_Import

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """Leaves a call that is a statement unhooked, since its result is not used."""
        self.generic_visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        converts = isinstance(node.func, ast.Name) and node.func.id in conversions.NAMES
        if converts and len(node.args) == 1 and not node.keywords:
            return hook_call("convert", node, node.func, *node.args)
        owner = node.func
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if not isinstance(owner, ast.Name) or owner.id in self._skipped or called_name(node) in TESTS_OF_FINITENESS:
            return node
        if owner.id not in self._imported and not any(map(_may_be_marked, given)):
            return node
        node.args = list(map(_as_argument, node.args))
        for keyword in node.keywords:
            keyword.value = _as_argument(keyword.value)
        hook = "calls.outcome" if called_name(node) in _TESTS else "calls.result"
        return hook_call(hook, node, ast.Name(owner.id, ast.Load()), hook_call("calls.counts", node), node)


def _as_argument(node: ast.expr) -> ast.expr:
    return hook_call("calls.argument", node, node) if _may_be_marked(node) else node


def _may_be_marked(node: ast.expr) -> bool:
    value = node.operand if isinstance(node, ast.UnaryOp) else node
    return not isinstance(value, ast.Constant | ast.JoinedStr | ast.Starred | ast.Lambda | ast.GeneratorExp)
