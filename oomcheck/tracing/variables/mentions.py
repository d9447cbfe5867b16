"""The names that code mentions, which say what it can read."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from torch import nn

from oomcheck.locations import PACKAGE, is_users

Names = frozenset[str]


class Reach(NamedTuple):
    """What can run when some names are looked up on an instance of a class."""

    names: Names
    """The names that were looked up, and all that the code behind them mentions."""
    users_parts: tuple[tuple[type, str], ...]
    """The methods and class attributes among them that the user wrote."""
    fields: tuple[str, ...]
    """The slots among them, and the fields of a class that is written in C."""


@functools.cache
def mentioned(code: CodeType) -> Names:
    """The names that a function's code mentions, its inner functions included.

    Texts count, since `getattr` takes one.
    """
    inner = (mentioned(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset((*code.co_names, *texts)).union(*inner)


def functions_behind(part: Any) -> Iterator[FunctionType]:
    """The functions behind a method, a property or a decorated function, without oomcheck's own."""
    part = part.fget if isinstance(part, property) else getattr(part, "__func__", part)
    while isinstance(part, FunctionType):
        if not part.__code__.co_filename.startswith(PACKAGE):
            yield part
        part = getattr(part, "__wrapped__", None)


def mentioned_by_user(function: Any) -> Names:
    inner = function.func if type(function) is functools.partial else function
    codes = (each.__code__ for each in functions_behind(inner))
    return frozenset().union(*(mentioned(code) for code in codes if is_users(code.co_filename)))


@functools.cache
def is_users_class(kind: type) -> bool:
    files = (function.__code__.co_filename for part in vars(kind).values() for function in functions_behind(part))
    return kind.__module__ == "__main__" or any(map(is_users, files))


@functools.cache
def reach(kind: type, wanted: Names) -> Reach:
    """What can run when the `wanted` names are looked up on an instance of `kind`."""
    names, waiting, parts, fields = set(wanted), list(wanted), [], []
    owners = [owner for owner in kind.__mro__ if owner not in (nn.Module, object)]
    while waiting:
        name = waiting.pop()
        for owner in (owner for owner in owners if name in vars(owner)):
            if isinstance(vars(owner)[name], GetSetDescriptorType | MemberDescriptorType):
                if not name.startswith("__"):
                    fields.append(name)
            elif is_users_class(owner):
                parts.append((owner, name))
            for function in functions_behind(vars(owner)[name]):
                own = mentioned(function.__code__)
                helpers = (function.__globals__.get(each) for each in own)
                more = own.union(*(mentioned(each.__code__) for each in helpers if type(each) is FunctionType))
                waiting += more - names
                names |= more
    parts.sort(key=lambda part: (part[0].__qualname__, part[1]))
    return Reach(frozenset(names), tuple(parts), tuple(sorted(fields)))


@functools.cache
def read_by(code: CodeType, *instructions: str) -> tuple[str, ...]:
    """The names that these instructions take in a function, or in one that is defined in it."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in instructions)
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in read_by(each, *instructions))
    return tuple(dict.fromkeys((*own, *inner)))
