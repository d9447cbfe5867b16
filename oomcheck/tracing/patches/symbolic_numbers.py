"""Python's operators on `torch.SymInt`, `SymFloat` and `SymBool`, made to work on our nodes."""

import gc
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.fx.experimental.sym_node  # installs the operators that `install` replaces
from torch import SymBool, SymFloat, SymInt

from oomcheck.meta.call_sites import is_foreign
from oomcheck.meta.symbolic.algebra import GUESS
from oomcheck.meta.symbolic.sizes import hint, node_of
from oomcheck.meta.symbolic.sym_nodes import Integer, Real, Truth
from oomcheck.meta.values.choices import decide
from oomcheck.meta.values.numbers import UnknownFloat
from oomcheck.patching import patch

_NUMBERS = (int, float, SymInt, SymFloat, SymBool)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_FLOATS: dict[str, Callable[[float, float], float]] = {"sym_max": max, "sym_min": min, "mod": operator.mod}


def _is_guessed(node: Any) -> bool:
    return any(name.startswith(GUESS) for name in node.symbols)


def _as_real(value: Any, peer: Any) -> Real:
    if isinstance(value, SymInt | SymFloat):
        return node_of(value).sym_float()
    return peer.wrap_float(float(bool(value) if isinstance(value, SymBool) else value))


def _on_reals(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    """Makes an operator that computes in floats. With a guess for an operand, its result is unknown or a branch."""

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if type(other) is UnknownFloat or (type(self) is SymInt and _is_guessed(self.node)):
            pair = UnknownFloat(hint(self)), hint(other)
            if name in _COMPARISONS and is_foreign(sys._getframe(2).f_code.co_filename):
                return decide(getattr(operator, name)(*pair))
            if hasattr(operator, name) and name not in _COMPARISONS:
                return getattr(operator, name)(*(pair[::-1] if reflected else pair))
        a, b = _as_real(self, self.node), _as_real(other, self.node)
        a, b = (b, a) if reflected else (a, b)
        if name == "floordiv":
            return a.truediv(b).floor().sym_float().value
        if name in _ON_FLOATS:
            return _ON_FLOATS[name](a.guard_float(), b.guard_float())
        return getattr(a, name)(b).value

    return method


def _on_integers(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    """Makes an operator of `SymInt`, which stays symbolic with another integer and otherwise works in floats."""
    function, on_reals = getattr(Integer, name), _on_reals(name, reflected)

    def method(self: Any, other: Any) -> Any:
        node = self.node
        if isinstance(other, int):
            peer = node.wrap_int(other)
        elif type(other) is SymInt:
            peer = other.node
        elif hasattr(other, "__index__") and not isinstance(other, torch.Tensor) and not getattr(other, "ndim", 0):
            peer = node.wrap_int(int(other))
        else:
            return on_reals(self, other)
        result = function(peer, node) if reflected else function(node, peer)
        # A model may hand a comparison to an operator that takes only a plain bool. Rules keep it symbolic.
        if type(result) is Truth and is_foreign(sys._getframe(1).f_code.co_filename):
            return decide(result.hint) if _is_guessed(result.condition) else result.bool_()
        return result.value

    return method


def _on_truths(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, bool | SymBool):
            return NotImplemented
        return getattr(self.node, name)(self.node.wrap_bool(other) if isinstance(other, bool) else other.node).value

    return method


def _concretely(function: Callable[..., Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Makes an operator that converts its number to a plain one first."""
    return lambda self, *others: function(convert(self), *others)


def _power(self: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int) or exponent < 0:
        return _on_reals("pow", False)(self, exponent)
    return self * _power(self, exponent - 1) if exponent else 1


def _truth(self: SymInt) -> bool:
    if _is_guessed(self.node) and is_foreign(sys._getframe(1).f_code.co_filename):
        return decide(bool(hint(self)))
    return bool(self != 0)


def _hash(self: SymInt) -> int:
    """Pins and hashes a size for the job, which may keep a cache by length, and refuses to for PyTorch.

    PyTorch's own code relies on the refusal, to pass its caches by.
    """
    if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.tensor"):
        return hash(self.node)  # DTensor has no way past its caches, and equal expressions are one object
    if not is_foreign(sys._getframe(1).f_code.co_filename):
        raise TypeError("unhashable type: non-nested SymInt")
    return hash(int(self))


def _apparent_class(self: SymInt | SymFloat) -> type:
    """The `__class__` of a symbolic number: `int` or `float` to the job's code.

    `isinstance(size, int)` must take a model down the branch of a real run. PyTorch and our rules know better.
    """
    return node_of(self).pytype if is_foreign(sys._getframe(1).f_code.co_filename) else type(self)


def install() -> None:
    """Replaces the operators of PyTorch's symbolic numbers with ones that work on our nodes."""
    integers: dict[str, Any] = {"neg": lambda self: self.node.neg().value, "abs": lambda self: max(self, -self)}
    reals: dict[str, Any] = {"neg": integers["neg"], "abs": _concretely(abs, float)}
    for name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
        for prefix in ("", "r"):
            reals[prefix + name] = _on_reals(name, bool(prefix))
            integers[prefix + name] = (
                _on_integers(name, bool(prefix)) if hasattr(Integer, name) else reals[prefix + name]
            )
    for name in (*_COMPARISONS, "sym_max", "sym_min"):
        integers[name], reals[name] = _on_integers(name, False), _on_reals(name, False)
    for name in ("and", "or", "xor", "lshift", "rshift", "rand", "ror", "rlshift", "rrshift", "format"):
        integers[name] = _concretely(getattr(int, f"__{name}__"), hint if name == "format" else int)
    integers.update(pow=_power, rpow=lambda self, base: base ** int(self), sym_float=lambda s: s.node.sym_float().value)
    integers.update(dict.fromkeys(("floor", "ceil", "trunc", "pos"), lambda self: self))
    integers.update(bool=_truth, hash=_hash)
    integers["divmod"] = lambda self, other: (self // other, self % other)
    reals.update(floor=lambda self: self.node.floor().value, ceil=lambda self: self.node.ceil().value)
    reals.update(trunc=lambda self: (self.node.floor() if hint(self) >= 0 else self.node.ceil()).value)
    reals.update(int=lambda self: int(self.__trunc__()), float=lambda self: self.node.guard_float())
    reals.update(round=_concretely(round, float), bool=_concretely(bool, float), format=_concretely(format, float))
    reals["str"] = _concretely(str, float)
    reals["array"] = lambda self, *_, **__: np.array(float(self))
    reals["sym_sqrt"] = lambda self: self**0.5
    truths: dict[str, Any] = {
        name: _on_truths(f"sym_{name.removeprefix('r')}") for name in ("and", "or", "rand", "ror")
    }
    truths["sym_not"] = lambda self: self.node.negation.value
    truths["sym_ite"] = lambda self, chosen, other: chosen if self else other
    for name in ("eq", "ne", "add", "radd", "sub", "rsub", "mul", "rmul"):
        truths[name] = _concretely(getattr(int, f"__{name}__"), bool)
    for kind, methods in ((SymInt, integers), (SymFloat, reals), (SymBool, truths)):
        for name, method in methods.items():
            setattr(kind, f"__{name}__", method)  # many are additions, and one that is missing raises when it is used
    # Assigning `__class__` would change the class of the class, so the property goes straight into its namespace.
    for kind in (SymInt, SymFloat):
        gc.get_referents(kind.__dict__)[0]["__class__"] = property(_apparent_class)
        kind.__doc__ = kind.__doc__  # makes Python drop what it has cached of the class
    patch(torch, "sym_sum", lambda *terms: sum(terms[0] if len(terms) == 1 else terms))
