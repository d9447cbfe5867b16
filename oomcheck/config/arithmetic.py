"""Arithmetic in shapes, such as `2 * batch` or `height // 8`. It is parsed, and never run as Python."""

import ast
import functools
import operator
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from oomcheck.config.limits import MAX_EXPRESSION_CHARACTERS, MAX_LENGTH
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_REMEDY = "Use whole numbers, dims, brackets and + - * // %."
_TRIALS = 500


def evaluate(text: str | int, dims: Mapping[str, Any]) -> Any:
    """The size that `text` stands for. The dims may be symbolic."""
    if isinstance(text, int):
        return text

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand)
        if not isinstance(node, ast.Name):
            return ast.literal_eval(node)
        if node.id not in dims:
            raise InputError(f"the dim `{node.id}` is not defined", suggest(node.id, dims, "dims"))
        return dims[node.id]

    try:
        return value(_parse(text))
    except ZeroDivisionError:
        raise InputError(f"{text!r} divides by zero", "Change the divisor.") from None


def check_size(text: str | int, fixed: Mapping[str, int]) -> None:
    """Refuses a size that divides by zero or is out of range, whatever lengths the dims outside `fixed` have."""
    errors = []
    for lengths in _trial_lengths(sorted(names(text) - fixed.keys())):
        try:
            value = evaluate(text, {**fixed, **lengths})
        except InputError as error:
            errors.append(error)
            continue
        if 0 <= value <= MAX_LENGTH:
            return
        problem = f"{text if lengths else value} is out of range"
        errors.append(InputError(problem, f"Give the real size, between 0 and {MAX_LENGTH:,}."))
    raise errors[0]


def _trial_lengths(dims: list[str]) -> Iterator[dict[str, int]]:
    """Lengths of every magnitude, the same ones each time."""
    yield dict.fromkeys(dims, 1)
    draw = random.Random(0)
    for _ in range(_TRIALS if dims else 0):
        yield {dim: round(MAX_LENGTH ** draw.random()) for dim in dims}


def names(text: str | int) -> set[str]:
    """The dims that `text` uses, `batch` among them."""
    if isinstance(text, int):
        return set()
    return {node.id for node in ast.walk(_parse(text)) if isinstance(node, ast.Name)}


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ast.expr:
    """The syntax tree of a size. Raises InputError for anything but arithmetic on whole numbers and dims."""
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise InputError(f"a size may have {MAX_EXPRESSION_CHARACTERS} characters at most", "Simplify it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            root = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise InputError(f"{text!r} is not a size", _REMEDY) from None
    for node in ast.walk(root):
        if isinstance(node, ast.Div):
            raise InputError(f"{text!r} may not be a whole number", "Divide with //, which rounds down.")
        whole = isinstance(node, ast.Constant) and type(node.value) is int
        if not (whole or isinstance(node, (ast.BinOp, ast.UnaryOp, ast.USub, ast.Name, ast.Load, *_OPERATORS))):
            raise InputError(f"{text!r} is not a size", _REMEDY)
    return root
