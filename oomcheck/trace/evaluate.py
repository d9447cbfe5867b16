"""Evaluates a trace's nodes, at one shape or at many at once. Nodes are data: nothing here runs text."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from oomcheck.trace.format import SCALAR, Node
from oomcheck.trace.symbols import Shape, symbol_value

Columns = Mapping[str, np.ndarray]
"""Many shapes: an int64 array for each symbol."""

_SAFE = 2**62
_FEW = 8
"""So few shapes are quicker one by one than as arrays."""

_OF_TWO: dict[str, Callable[..., int]] = {**SCALAR, "add": operator.add, "mul": operator.mul}

_VECTOR: dict[str, Callable[..., Any]] = {
    **{name: SCALAR[name] for name in ("eq", "ne", "lt", "le")},
    "add": lambda *terms: reduce(operator.add, terms),
    "mul": lambda *factors: reduce(operator.mul, factors),
    "floordiv": lambda a, b: np.where(b != 0, a // np.where(b != 0, b, 1), 0),
    "mod": lambda a, b: a % np.where(b != 0, b, 1),
    "min": np.minimum,
    "max": np.maximum,
    "and": lambda a, b: (a != 0) & (b != 0),
    "or": lambda a, b: (a != 0) | (b != 0),
    "not": lambda a: a == 0,
    "if": lambda condition, a, b: np.where(condition != 0, a, b),
}


class Expressions:
    """Some of a trace's nodes, with those that they are made from."""

    def __init__(self, nodes: Sequence[Node], wanted: Iterable[int]) -> None:
        self.wanted = list(wanted)
        needed, waiting = set[int](), set(self.wanted)
        while waiting:
            needed |= waiting
            operations = (nodes[index] for index in waiting if nodes[index][0] not in ("const", "symbol"))
            waiting = {operand for node in operations for operand in node[1:]} - needed
        self.nodes = [(index, nodes[index][0], nodes[index][1:]) for index in sorted(needed)]
        self.constants = {index: rest[0] for index, kind, rest in self.nodes if kind == "const"}
        self.symbols = {index: rest[0] for index, kind, rest in self.nodes if kind == "symbol"}
        self.operations = [node for node in self.nodes if node[1] not in ("const", "symbol")]
        self._calls = [(index, *_call(kind, operands)) for index, kind, operands in self.operations]

    def every_value(self, shape: Shape) -> dict[int, int]:
        """The value of each needed node at one shape, by its index."""
        values = {**self.constants, **{index: symbol_value(shape, name) for index, name in self.symbols.items()}}
        for index, function, operands_of in self._calls:
            values[index] = function(*operands_of(values))
        return values

    def at(self, shape: Shape) -> list[int]:
        """The values of the wanted nodes at one shape."""
        values = self.every_value(shape)
        return [int(values[index]) for index in self.wanted]

    def over(self, columns: Columns) -> np.ndarray:
        """The wanted nodes' values as floats, a row for each node and a column for each shape.

        The arithmetic is exact.
        """
        if 0 < (count := len(columns["batch"])) <= _FEW:
            return np.array([self.at(shape_at(columns, row)) for row in range(count)], float).T
        values = {index: _array(value) for index, value in self.constants.items()}
        values |= {index: symbol_value(columns, name) for index, name in self.symbols.items()}
        limits = {index: _magnitude(value) for index, value in values.items()}
        for index, kind, operands in self.operations:
            arrays, sizes = [values[operand] for operand in operands], [limits[operand] for operand in operands]
            if (math.prod(sizes) if kind == "mul" else sum(sizes)) >= _SAFE:
                arrays = [array.astype(object) for array in arrays]
            result = _VECTOR[kind](*arrays)
            limits[index] = _magnitude(result)
            values[index] = result.astype(np.int64, copy=False) if limits[index] < _SAFE else result
        table = np.empty((len(self.wanted), len(columns["batch"])))
        for row, index in enumerate(self.wanted):
            table[row] = values[index]
        return table


def take(columns: Columns, rows: np.ndarray | slice) -> dict[str, np.ndarray]:
    return {name: column[rows] for name, column in columns.items()}


def shape_at(columns: Columns, row: int) -> dict[str, int]:
    return {name: int(column[row]) for name, column in columns.items()}


def as_columns(shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
    return {name: np.array([shape[name] for shape in shapes], np.int64) for name in shapes[0]}


def distinct(columns: Columns) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The different shapes in `columns`, and for each row of `columns` its index among them."""
    order = np.lexsort(list(columns.values()))
    starts = np.zeros(len(order), bool)
    starts[:1] = True
    for column in columns.values():
        ordered = column[order]
        starts[1:] |= ordered[1:] != ordered[:-1]
    index = np.empty(len(order), np.int64)
    index[order] = np.cumsum(starts) - 1
    return take(columns, order[starts]), index


def _call(kind: str, operands: Sequence[int]) -> tuple[Callable[..., int], Callable[[dict[int, int]], Sequence[int]]]:
    """A node's function, and a function that fetches its operands. Both are built-in ones where they can be."""
    if len(operands) < 2:
        return SCALAR[kind], lambda values: [values[operand] for operand in operands]
    return (_OF_TWO if len(operands) == 2 else SCALAR)[kind], operator.itemgetter(*operands)


def _array(value: int) -> np.ndarray:
    return np.array([value], np.int64 if abs(value) < _SAFE else object)


def _magnitude(array: np.ndarray) -> int:
    return max(int(array.max(initial=0)), -int(array.min(initial=0)), 1)
