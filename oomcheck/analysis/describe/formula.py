"""The allocated peak as a polynomial in the batch size and the dims, and the range in which that holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.replay.step_peak import StepPeak
from oomcheck.result.details import Formula, Term
from oomcheck.trace.evaluate import Columns
from oomcheck.trace.format import Certainty
from oomcheck.trace.symbols import Shape, Suffix, dims_of, suffix_of
from oomcheck.units import format_bytes

Polynomial = dict[tuple[str, ...], float]

TOLERANCE = 0.02
_NEGLIGIBLE = 0.002
"""A term below this share of the peak joins the constant."""
_REACH = 16
"""The range is looked for up to this many times each value."""
_PROBES = 200


def peak_formula(step_peak: StepPeak, scratch: Scratch, *, evaluation: bool) -> Formula:
    traced, shape = step_peak.record.prepared.traced, step_peak.record.shape
    assert isinstance(traced, EstimatedTrace)
    peak = sum(held.bytes for held in step_peak.alive)
    expansions: dict[PreparedTrace, _Expansion] = {}
    total: Polynomial = defaultdict(float)
    for (source, node, certainty), count in Counter(
        (held.traced, held.tensor.size, held.tensor.certainty)
        for held in step_peak.alive
        if held.shape == shape and held.tensor.size >= 0 and held.tensor.certainty != Certainty.TRIAL
    ).items():
        expansions[source] = expansions.get(source) or _Expansion(source, shape)
        for factors, amount in expansions[source].of(node).items():
            total[factors] += amount * count * scratch.factor(certainty, 1)
    varying = {f: a for f, a in total.items() if f and abs(_value({f: a}, shape)) >= peak * _NEGLIGIBLE}
    polynomial = {(): peak - _value(varying, shape), **dict(sorted(varying.items(), key=lambda t: (len(t[0]), t[0])))}
    names = ["batch", *dims_of(shape)]
    used = {name for factors in polynomial for name in factors}
    return Formula(
        terms=[Term(amount, list(factors)) for factors, amount in polynomial.items()],
        ranges={name: _range(polynomial, traced, shape, name, scratch, evaluation) for name in names},
        at={name: value for name, value in shape.items() if name in names or name in used},
        tolerance=TOLERANCE,
        text=_text(polynomial),
    )


class _Expansion:
    """A trace's sizes as polynomials near one shape.

    A choice takes the branch that it takes at that shape, and rounding is ignored.
    """

    def __init__(self, traced: PreparedTrace, shape: Shape) -> None:
        self._traced, self._shape = traced, shape
        self._known: dict[int, Polynomial] = {}
        for node in sorted(traced.values_at(shape)):
            self._known[node] = self._expand(node)

    def of(self, node: int) -> Polynomial:
        return self._known[node]

    def _expand(self, index: int) -> Polynomial:
        values, known = self._traced.values_at(self._shape), self._known
        kind, *operands = self._traced.trace.nodes[index]
        if kind == "symbol" and operands[0] in self._shape and suffix_of(operands[0]) is not Suffix.PADDED:
            return {(operands[0],): 1}
        if kind == "add":
            return _sum([known[operand] for operand in operands])
        if kind == "mul":
            return _product([known[operand] for operand in operands])
        if kind == "floordiv" and values[operands[1]] and not any(known[operands[1]]):
            varying = {f: amount / values[operands[1]] for f, amount in known[operands[0]].items() if f}
            return {**varying, (): values[index] - _value(varying, self._shape)}
        if kind in ("min", "max"):
            return known[next(operand for operand in operands if values[operand] == values[index])]
        if kind == "if":
            return known[operands[1 if values[operands[0]] else 2]]
        return {(): float(values[index])}


def _sum(polynomials: list[Polynomial]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for polynomial in polynomials:
        for factors, amount in polynomial.items():
            total[factors] += amount
    return total


def _product(polynomials: list[Polynomial]) -> Polynomial:
    total: Polynomial = {(): 1}
    for polynomial in polynomials:
        pairs = [(f + g, a * b) for f, a in total.items() for g, b in polynomial.items() if b]
        total = _sum([{tuple(sorted(factors, key=lambda name: (name != "batch", name))): a} for factors, a in pairs])
    return total


def _value(polynomial: Polynomial, shape: Mapping[str, float]) -> float:
    return sum(amount * math.prod(shape[name] for name in factors) for factors, amount in polynomial.items())


def _range(
    polynomial: Polynomial, traced: EstimatedTrace, shape: Shape, name: str, scratch: Scratch, evaluation: bool
) -> tuple[int, int]:
    """The lowest and highest value of `name` between which the trace holds and the polynomial is within tolerance."""
    if not any(kind == "symbol" and operands[0] == name for kind, *operands in traced.trace.nodes):
        return shape[name], shape[name]  # a script that makes its own batches is traced at their size alone
    values = np.unique([*np.geomspace(1, shape[name] * _REACH, _PROBES).round().astype(np.int64), shape[name]])
    columns, here = _varied(shape, name, values), int(np.searchsorted(values, shape[name]))
    peaks = traced.peaks_over(columns, scratch, elastic=True, evaluation=evaluation)
    floats = {symbol: column.astype(float) for symbol, column in columns.items()}
    errors = _value(polynomial, floats) - peaks  # type: ignore[arg-type]
    wrong = np.flatnonzero(~traced.holds_over(columns) | (abs(errors - errors[here]) > peaks * TOLERANCE))
    low, high = wrong[wrong < here].max(initial=-1) + 1, wrong[wrong > here].min(initial=len(values)) - 1
    return int(values[low]), int(values[high])


def _varied(shape: Shape, name: str, values: np.ndarray) -> Columns:
    """Copies of a shape with `name` at each of these values.

    Totals go along, so that the share of padding stays the same.
    """
    columns = {symbol: np.full(len(values), value) for symbol, value in shape.items()} | {name: values}
    for dim in (dim for dim in dims_of(shape) if Suffix.TOTAL.of(dim) in shape):
        filled = shape[Suffix.TOTAL.of(dim)] / (shape["batch"] * shape[dim])
        columns[Suffix.TOTAL.of(dim)] = np.round(columns["batch"] * filled * columns[dim]).astype(np.int64)
    return columns


def _text(polynomial: Polynomial) -> str:
    text = ""
    for factors, amount in polynomial.items():
        powers = [name + {1: "", 2: "²", 3: "³"}.get(power, f"^{power}") for name, power in Counter(factors).items()]
        coefficient = format_bytes(abs(amount)) if abs(amount) >= 100 else f"{abs(amount):.3g} B"
        text += (" - " if amount < 0 else " + ") + " × ".join([coefficient, *powers])
    return text[3:] if text.startswith(" + ") else f"-{text[3:]}"
