"""The objects behind `torch.SymInt`, `SymBool` and `SymFloat` while tracing.

PyTorch's C++ calls their methods by name. They stand in for its own sympy nodes, which cost several times the rest
of a trace. Every question is answered as a concrete run would answer it, and leaves a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from oomcheck.meta.symbolic.algebra import Expr


class _Decider:
    """The part of a `ShapeEnv` that PyTorch's Python meta kernels consult."""

    def _maybe_evaluate_static(self, node: Truth) -> bool:
        return node.bool_()

    def evaluate_sym_node(self, node: Truth, **_: Any) -> bool:
        return node.bool_()


class _Node:
    algebra: Any
    hint: Any
    shape_env = _Decider()
    free_symbols: frozenset[str] = frozenset()
    is_number = False

    def _no(self) -> bool:
        return False

    is_int = is_bool = is_float = is_nested_int = is_constant = _no

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        return True

    def clone(self) -> _Node:
        return self

    def __deepcopy__(self, memo: Any) -> _Node:
        return self

    expr = _expr = property(clone)
    _hint = property(lambda self: self.hint)

    def wrap_int(self, value: int) -> Integer:
        return self.algebra.numbers.get(value) or self.algebra.number(value)

    def wrap_bool(self, value: bool) -> Truth:
        return self.wrap_int(int(value)).truth

    def wrap_float(self, value: float) -> Real:
        return Real(self.algebra, value, ())

    def _graph_repr(self) -> Any:
        return repr(self.hint)

    str = _graph_repr


def _memoised(name: str) -> Callable[[Integer, Integer], Any]:
    def method(self: Integer, other: Integer) -> Any:
        return self.algebra.results.get((name, self, other)) or self.algebra.apply(name, self, other)

    return method


class Integer(Expr, _Node):  # type: ignore[misc]
    pytype = int

    @cached_property
    def value(self) -> Any:
        """What Python code is handed: a plain int when no symbol is left."""
        return self.hint if self.constant is not None else torch.SymInt(self)  # type: ignore[arg-type]

    @cached_property
    def truth(self) -> Truth:
        return Truth(self)

    def is_int(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.constant

    def int_(self, *_: Any) -> int:
        return self.algebra.pin(self)

    guard_int = int_
    add, sub, mul, mod = map(_memoised, ("add", "sub", "mul", "mod"))
    floordiv = int_floordiv = _memoised("floordiv")
    _equal, _less = _memoised("eq"), _memoised("lt")

    def neg(self) -> Integer:
        return self.wrap_int(0).sub(self)

    def eq(self, other: Integer) -> Truth:
        return self._equal(other).truth

    def ne(self, other: Integer) -> Truth:
        return self._equal(other).truth.negation

    def lt(self, other: Integer) -> Truth:
        return self._less(other).truth

    def gt(self, other: Integer) -> Truth:
        return other._less(self).truth

    def le(self, other: Integer) -> Truth:
        return other._less(self).truth.negation

    def ge(self, other: Integer) -> Truth:
        return self._less(other).truth.negation

    def sym_max(self, other: Integer) -> Integer:
        first, second = (other, self) if self.constant is not None else (self, other)
        return first if first.ge(second).bool_() else second

    def sym_min(self, other: Integer) -> Integer:
        first, second = (other, self) if self.constant is not None else (self, other)
        return first if first.le(second).bool_() else second

    def sym_float(self) -> Real:
        return Real(self.algebra, float(self.hint), (self,), (self, self.wrap_int(1)))

    def _dense_in(self, sizes: Sequence[Integer], strides: Sequence[Integer], order: Sequence[int]) -> Truth:
        """Whether the strides leave no gaps, with the dimensions in `order` from the fastest to the slowest."""
        expected = self.wrap_int(1)
        for dim in order:
            matters = strides[dim] is not expected and sizes[dim].ne(self.wrap_int(1)).bool_()
            if matters and strides[dim].ne(expected).bool_():
                return self.wrap_bool(any(size.hint == 0 for size in sizes))
            expected = expected.mul(sizes[dim])
        return self.wrap_bool(True)

    def is_contiguous(self, sizes: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        return self._dense_in(sizes, strides, range(len(sizes) - 1, -1, -1))

    def is_non_overlapping_and_dense(self, sizes: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        return self._dense_in(sizes, strides, sorted(range(len(sizes)), key=lambda dim: strides[dim].hint))

    def is_channels_last_contiguous_2d(self, sizes: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        return self._dense_in(sizes, strides, (1, 3, 2, 0)) if len(sizes) == 4 else self.wrap_bool(False)

    def is_channels_last_contiguous_3d(self, sizes: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        return self._dense_in(sizes, strides, (1, 4, 3, 2, 0)) if len(sizes) == 5 else self.wrap_bool(False)


class Truth(_Node):
    pytype = bool

    def __init__(self, condition: Integer) -> None:
        self.condition, self.algebra, self.hint = condition, condition.algebra, bool(condition.hint)

    @cached_property
    def value(self) -> Any:
        return self.hint if self.condition.constant is not None else torch.SymBool(self)  # type: ignore[arg-type]

    @cached_property
    def negation(self) -> Truth:
        return self.algebra.apply("not", self.condition).truth

    def is_bool(self) -> bool:
        return True

    def bool_(self, *_: Any) -> bool:
        return self.algebra.guard(self.condition)

    guard_bool = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = bool_

    def sym_not(self) -> Truth:
        return self.negation

    def sym_and(self, other: Truth) -> Truth:
        return self.algebra.apply("and", self.condition, other.condition).truth

    def sym_or(self, other: Truth) -> Truth:
        return self.algebra.apply("or", self.condition, other.condition).truth

    def sym_ite(self, chosen: _Node, other: _Node) -> _Node:
        return chosen if self.bool_() else other


def _real_operation(function: Callable[[float, float], float]) -> Callable[[Real, Real], Real]:
    return lambda self, other: self.combine(function, other)


def _real_comparison(function: Callable[[float, float], bool]) -> Callable[[Real, Real], Truth]:
    return lambda self, other: self.wrap_bool(function(self.guard_float(), other.guard_float()))


class Real(_Node):
    """A float computed from sizes. As an operator's scalar it pins nothing; a branch on it pins its sources."""

    pytype = float

    def __init__(
        self, algebra: Any, hint: float, sources: tuple[Integer, ...], ratio: tuple[Integer, Integer] | None = None
    ) -> None:
        self.algebra, self.hint, self.sources = algebra, hint, sources
        if ratio is None and not sources and math.isfinite(hint) and (hint * 1024) % 1 == 0:
            numerator, denominator = float(hint).as_integer_ratio()
            ratio = self.wrap_int(numerator), self.wrap_int(denominator)
        self.ratio = ratio

    @property
    def value(self) -> Any:
        return torch.SymFloat(self) if self.sources else self.hint  # type: ignore[arg-type]

    def is_float(self) -> bool:
        return True

    def guard_float(self, *_: Any) -> float:
        for source in self.sources:
            source.int_()
        return self.hint

    def combine(self, function: Callable[[float, float], float], other: Real) -> Real:
        """The result of a binary operation, which keeps an exact ratio of integers where it can."""
        ratio = None
        if self.ratio and other.ratio:
            (a, b), (c, d) = self.ratio, other.ratio
            if function is operator.mul:
                ratio = a.mul(c), b.mul(d)
            elif function is operator.truediv:
                ratio = a.mul(d), b.mul(c)
            elif function in (operator.add, operator.sub):
                ratio = (Integer.add if function is operator.add else Integer.sub)(a.mul(d), c.mul(b)), b.mul(d)
        return Real(self.algebra, function(self.hint, other.hint), self.sources + other.sources, ratio)

    add, sub, mul = map(_real_operation, (operator.add, operator.sub, operator.mul))
    truediv = float_truediv = _real_operation(operator.truediv)
    pow = float_pow = _real_operation(operator.pow)
    eq, ne, lt, le = map(_real_comparison, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge = map(_real_comparison, (operator.gt, operator.ge))

    def neg(self) -> Real:
        return self.mul(self.wrap_float(-1.0))

    def floor(self) -> Integer:
        if self.ratio and (exact := self.ratio[0].floordiv(self.ratio[1])).hint == math.floor(self.hint):
            return exact
        return self.wrap_int(math.floor(self.guard_float()))

    def ceil(self) -> Integer:
        return self.neg().floor().neg()

    def sym_float(self) -> Real:
        return self
