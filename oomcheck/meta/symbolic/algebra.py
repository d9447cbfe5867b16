"""Integer expressions in named symbols, with the guards that branches on them leave behind.

Every expression is a polynomial over atoms and knows its value at the traced shape (its hint). Equal expressions are
one object and every operation is memoised, so the second identical layer of a model costs a dictionary lookup.
Nothing depends on simplification being complete: an equality that is not seen here becomes a guard that always holds.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from oomcheck.trace.format import SCALAR, Node

_serials = itertools.count()

GUESS = "?"
"""Starts the name of a symbol that stands for a number which could not be known. It is written out as its hint.

The name goes on with that hint, a space, and the line that read the number.
"""


class Atom:
    """A symbol, or an operation that a polynomial cannot express. Comparisons are atoms that are 0 or 1."""

    __slots__ = ("hint", "name", "operands", "serial", "symbols")

    def __init__(self, name: str, operands: tuple[Expr, ...], hint: int) -> None:
        self.name, self.operands, self.hint, self.serial = name, operands, hint, next(_serials)
        self.symbols: frozenset[str] = frozenset().union(*(e.symbols for e in operands) if operands else [[name]])

    def evaluate(self, shape: Mapping[str, int]) -> int:
        if not self.operands:
            return shape[self.name]
        return int(SCALAR[self.name](*(operand.evaluate(shape) for operand in self.operands)))

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.operands))})" if self.operands else self.name


Monomial = tuple[Atom, ...]
Terms = dict[Monomial, int]
_by_serial = operator.attrgetter("serial")


class Expr:
    """A polynomial. Make one through an `Algebra`."""

    def __init__(self, algebra: Algebra, terms: Terms) -> None:
        self.algebra, self.terms = algebra, terms
        self.hint: int = sum(factor * math.prod(atom.hint for atom in atoms) for atoms, factor in terms.items())
        self.symbols: frozenset[str] = frozenset().union(*(atom.symbols for atoms in terms for atom in atoms))
        self.constant: int | None = None if self.symbols else self.hint

    def evaluate(self, shape: Mapping[str, int]) -> int:
        return sum(factor * math.prod(atom.evaluate(shape) for atom in atoms) for atoms, factor in self.terms.items())

    def __str__(self) -> str:
        def term(atoms: Monomial, factor: int) -> str:
            return "*".join(([str(factor)] if factor != 1 or not atoms else []) + [str(atom) for atom in atoms])

        return " + ".join(term(*item) for item in self.terms.items()) or "0"


def _add_into(total: Terms, terms: Terms, scale: int = 1, atoms: Monomial = ()) -> Terms:
    """Adds `terms`, multiplied by `scale` and `atoms`, to `total` in place, and returns `total`."""
    for own, factor in terms.items():
        product = tuple(sorted(own + atoms, key=_by_serial)) if atoms else own
        if summed := total.get(product, 0) + factor * scale:
            total[product] = summed
        else:
            total.pop(product, None)
    return total


def _leading(terms: Terms) -> Monomial:
    return max(terms, key=lambda atoms: (len(atoms), [atom.serial for atom in reversed(atoms)]))


def _divide_exactly(dividend: Terms, divisor: Terms) -> Terms | None:
    """The quotient of two polynomials, or None if there is a remainder."""
    lead, rest, quotient = _leading(divisor), dict(dividend), {}
    while rest:
        top = _leading(rest)
        atoms = list(top)
        for atom in lead:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        factor, remainder = divmod(rest[top], divisor[lead])
        if remainder:
            return None
        quotient[tuple(atoms)] = factor
        _add_into(rest, divisor, -factor, tuple(atoms))
    return quotient


class Algebra:
    """Makes the expressions of one trace and collects its guards."""

    def __init__(self, kind: type[Expr] = Expr) -> None:
        self._kind = kind
        self._expressions: dict[frozenset[tuple[Monomial, int]], Expr] = {}
        self._atoms: dict[tuple[Any, ...], Expr] = {}
        self.numbers: dict[int, Any] = {}
        self.results: dict[tuple[Any, ...], Any] = {}
        self.guards: dict[Expr, bool] = {}
        self.ignores_guards: Callable[[], bool] = lambda: False
        """Whether the code that is running will run again at every other shape, and so needs no guard."""

    def _expression(self, terms: Terms) -> Expr:
        key = frozenset(terms.items())
        if key not in self._expressions:
            self._expressions[key] = self._kind(self, terms)
        return self._expressions[key]

    def _atom(self, name: str, *operands: Expr) -> Expr:
        hint = int(SCALAR[name](*(operand.hint for operand in operands)))
        if not any(operand.symbols for operand in operands):
            return self.number(hint)
        if (name, operands) not in self._atoms:
            self._atoms[name, operands] = self._expression({(Atom(name, operands, hint),): 1})
        return self._atoms[name, operands]

    def symbol(self, name: str, hint: int) -> Any:
        if (name,) not in self._atoms:
            self._atoms[name,] = self._expression({(Atom(name, (), hint),): 1})
        return self._atoms[name,]

    def number(self, value: int) -> Any:
        if value not in self.numbers:
            self.numbers[value] = self._expression({(): int(value)} if value else {})
        return self.numbers[value]

    def apply(self, name: str, *operands: Expr) -> Any:
        """The memoised result of `add`, `sub`, `mul`, or one of a trace's other operators."""
        key = (name, *operands)
        if key not in self.results:
            simplify = getattr(self, f"_{name}", None)
            self.results[key] = simplify(*operands) if simplify else self._atom(name, *operands)
        return self.results[key]

    def guard(self, condition: Expr) -> bool:
        """The truth of a condition at the traced shape. The trace holds only where it is the same."""
        if condition.symbols and condition not in self.guards and not self.ignores_guards():
            self.guards[condition] = bool(condition.hint)
        return bool(condition.hint)

    def pin(self, value: Expr) -> int:
        """The value of an expression at the traced shape, with a guard that ties it to that value."""
        self.guard(self.apply("eq", value, self.number(value.hint)))
        return value.hint

    def is_pinned(self, value: Expr) -> bool:
        return self.guards.get(self.apply("eq", value, self.number(value.hint)), False)

    def substitute(self, value: Expr, symbols: Mapping[str, Expr]) -> Any:
        total = self.number(0)
        for atoms, factor in value.terms.items():
            product = self.number(factor)
            for atom in atoms:
                if atom.operands:
                    part = self.apply(atom.name, *(self.substitute(operand, symbols) for operand in atom.operands))
                else:
                    part = symbols.get(atom.name) or self._expression({(atom,): 1})
                product = self.apply("mul", product, part)
            total = self.apply("add", total, product)
        return total

    def _add(self, a: Expr, b: Expr) -> Expr:
        return self._expression(_add_into(dict(a.terms), b.terms))

    def _sub(self, a: Expr, b: Expr) -> Expr:
        return self._expression(_add_into(dict(a.terms), b.terms, -1))

    def _mul(self, a: Expr, b: Expr) -> Expr:
        product: Terms = {}
        for atoms, factor in b.terms.items():
            _add_into(product, a.terms, factor, atoms)
        return self._expression(product)

    def _floordiv(self, a: Expr, b: Expr) -> Expr:
        if b.terms and (quotient := _divide_exactly(a.terms, b.terms)) is not None:
            return self._expression(quotient)
        return self._atom("floordiv", a, b)

    def _mod(self, a: Expr, b: Expr) -> Expr:
        if b.terms and _divide_exactly(a.terms, b.terms) is not None:
            return self.number(0)
        return self._atom("mod", a, b)

    def _eq(self, a: Expr, b: Expr) -> Expr:
        return self._atom("eq", self._sub(a, b), self.number(0))

    def _lt(self, a: Expr, b: Expr) -> Expr:
        return self._atom("lt", self._sub(a, b), self.number(0))

    def _if(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        if a is b or condition.constant is not None:
            return a if condition.hint else b
        return self._atom("if", condition, a, b)


class NodeTable:
    """Writes expressions out as the nodes of a trace."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.guesses: set[str] = set()
        self._indices: dict[Any, int] = {}
        self._written: dict[Expr | Atom | int, int] = {}
        self.names: Mapping[str, str] | None = None

    def rename(self, names: Mapping[str, str]) -> None:
        """From now on these symbols are written under other names, and every other one as its value."""
        self.names = names
        self._written = {}

    def node(self, *node: Any) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def index(self, value: Expr | Atom | int) -> int:
        """The index of an expression's node, which is written out if it is new."""
        if value not in self._written:
            self._written[value] = self._write(value)
        return self._written[value]

    def _write(self, value: Expr | Atom | int) -> int:
        if isinstance(value, int):
            return self.node("const", value)
        if isinstance(value, Atom) and value.name.startswith(GUESS):
            self.guesses.add(value.name.partition(" ")[2])
            return self.index(value.hint)
        if isinstance(value, Atom) and not value.operands and self.names is not None:
            name = self.names.get(value.name)
            return self.node("symbol", name) if name else self.index(value.hint)
        if isinstance(value, Atom):
            operands = [self.index(operand) for operand in value.operands]
            return self.node(value.name, *operands) if operands else self.node("symbol", value.name)
        terms = [
            self._join("mul", [*([self.index(factor)] if factor != 1 or not atoms else []), *map(self.index, atoms)])
            for atoms, factor in value.terms.items()
        ]
        return self._join("add", terms or [self.index(0)])

    def _join(self, name: str, operands: list[int]) -> int:
        return operands[0] if len(operands) == 1 else self.node(name, *operands)
