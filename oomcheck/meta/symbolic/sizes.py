"""The helpers that rules use to compute with symbolic sizes."""

from typing import Any

from torch import SymBool, SymFloat, SymInt

Size = Any
"""An int or a `torch.SymInt`."""
Condition = Any
"""A bool or a `torch.SymBool`."""
_SYMBOLIC = frozenset({SymInt, SymFloat, SymBool})


def node_of(value: Any) -> Any:
    """The node behind a symbolic number. It is one of ours, where PyTorch's types promise its own."""
    return value.node


def hint(value: Any) -> Any:
    """The value at the traced shape, without a guard."""
    return value.node.hint if type(value) in _SYMBOLIC else value


def simplest(value: Size) -> Size:
    """A size as a plain int if no symbol is left in it, and otherwise as its one shared `SymInt`."""
    return node_of(value).value if type(value) is SymInt else value


def _apply(name: str, *operands: Any) -> Size:
    nodes = [node_of(value) for value in operands if isinstance(value, SymInt | SymBool)]
    algebra = nodes[0].algebra
    lifted = [algebra.number(v) if isinstance(v, int) else getattr(v.node, "condition", v.node) for v in operands]
    return algebra.apply(name, *lifted).value


def choose(condition: Any, chosen: Size, other: Size) -> Size:
    """`chosen if condition else other`, without a guard."""
    if isinstance(condition, SymBool):
        return _apply("if", condition, chosen, other)
    return chosen if condition else other


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _apply("max", a, b)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _apply("min", a, b)


def ceil_div(value: Size, divisor: Size) -> Size:
    return (value + divisor - 1) // divisor


def round_up(value: Size, multiple: Size) -> Size:
    return ceil_div(value, multiple) * multiple
