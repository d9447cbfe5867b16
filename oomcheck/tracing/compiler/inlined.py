"""The only code of oomcheck that Dynamo may trace. Under Dynamo, each function here does what the user wrote."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch.compiler import assume_constant_result, is_dynamo_compiling

listening: list[Any] = []
"""The hooks that rewritten source calls outside compiled code."""


class _Loops:
    """Takes the place of `UserLoops` in `tracing/decoding/user_loops.py`."""

    @staticmethod
    def span(number: int, function: Any, *arguments: Any) -> Any:
        return function(*arguments) if is_dynamo_compiling() else listening[0].loops.span(number, function, *arguments)

    @staticmethod
    def counted(items: Any) -> Any:
        return items if is_dynamo_compiling() else listening[0].loops.counted(items)

    @staticmethod
    def turns(number: int, iterable: Any) -> Any:
        return iterable if is_dynamo_compiling() else listening[0].loops.turns(number, iterable)

    @staticmethod
    def turn(number: int) -> Any:
        return True if is_dynamo_compiling() else listening[0].loops.turn(number)

    @staticmethod
    def leave(number: int) -> Any:
        return None if is_dynamo_compiling() else listening[0].loops.leave(number)

    @staticmethod
    def stay(number: int, stays_on: bool, counts: Any, test: Any) -> Any:
        return test if is_dynamo_compiling() else listening[0].loops.stay(number, stays_on, counts, test)


class _Calls:
    """Takes the place of `LibraryCalls` in `tracing/library_calls.py`."""

    @staticmethod
    def counts() -> Any:
        return None if is_dynamo_compiling() else listening[0].calls.counts()

    @staticmethod
    def argument(value: Any) -> Any:
        return value if is_dynamo_compiling() else listening[0].calls.argument(value)

    @staticmethod
    def result(owner: Any, before: Any, value: Any) -> Any:
        return value if is_dynamo_compiling() else listening[0].calls.result(owner, before, value)

    @staticmethod
    def outcome(owner: Any, before: Any, value: Any) -> Any:
        return value if is_dynamo_compiling() else listening[0].calls.outcome(owner, before, value)


class Hooks:
    """Takes the place of the hooks in `tracing/instrument.py`. It is a class, since Dynamo wants a callable builtin."""

    loops, calls = _Loops, _Calls

    @staticmethod
    def read(number: int, value: Any) -> Any:
        return value if is_dynamo_compiling() else listening[0].read(number, value)

    @staticmethod
    def watch(number: int, table: Any, index: Any) -> Any:
        return table if is_dynamo_compiling() else listening[0].watch(number, table, index)

    @staticmethod
    def formula(number: int) -> Any:
        return None if is_dynamo_compiling() else listening[0].formula(number)

    @staticmethod
    def iterate(iterable: Any, line: str) -> Any:
        return iterable if is_dynamo_compiling() else listening[0].iterate(iterable, line)

    @staticmethod
    def turn(line: str, has_exit: bool) -> bool:
        return True if is_dynamo_compiling() else listening[0].turn(line, has_exit)

    @staticmethod
    def leave(line: str) -> Any:
        return None if is_dynamo_compiling() else listening[0].leave(line)

    @staticmethod
    def convert(function: Callable[[Any], Any], value: Any) -> Any:
        return function(value) if is_dynamo_compiling() else listening[0].convert(function, value)

    @staticmethod
    def replacing(owner: Any, name: str) -> Any:
        return owner if is_dynamo_compiling() else listening[0].replacing(owner, name)

    @staticmethod
    def catching(line: str) -> Any:
        return contextlib.nullcontext() if is_dynamo_compiling() else listening[0].catching(line)

    @staticmethod
    def caught() -> Any:
        return None if is_dynamo_compiling() else listening[0].caught()


def unless_compiling(hook: Callable[..., None]) -> Callable[..., None]:
    """Silences a global hook of ours under Dynamo, where code such as a slice of a `ModuleList` may set it off."""
    return lambda *args: None if is_dynamo_compiling() else hook(*args)


def reading_variables(watched: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps the cache's watch on `os.environ.__getitem__`, so that Dynamo notes a name once, as it compiles."""
    real = inspect.unwrap(watched)

    @assume_constant_result  # type: ignore[untyped-decorator]
    def note(name: str) -> None:
        with contextlib.suppress(KeyError):
            watched(os.environ, name)

    def getitem(environ: Any, name: Any) -> Any:
        if not is_dynamo_compiling():
            return watched(environ, name)
        note(name)
        return real(environ, name)

    return getitem


def chosen_when_called(function: Callable[..., Any], choose: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Wraps a function so that each call runs what `choose` gives.

    A function is often decorated at import, before any pass. Inside other compiled code it is inlined.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if is_dynamo_compiling() else choose())(*args, **kwargs)

    return call
