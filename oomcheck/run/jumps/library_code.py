"""Has the installed code that takes part in a long loop rewritten too, so that a jump hears of its comparisons.

A function that is called anew in each step gets its new code at once. One that is already running, because it holds
the loop, can only get it in another pass.
"""

import ast
import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from oomcheck.meta.call_sites import OUTERMOST, is_foreign
from oomcheck.tracing import instrument
from oomcheck.tracing.hook_calls import is_rewritten

_COMPARES = frozenset(
    dis.opmap[name] for name in ("COMPARE_OP", "CONTAINS_OP", "BINARY_OP", "BINARY_MODULO") if name in dis.opmap
)
_ONLY_REPORT = ("tqdm", "rich")
"""These compare the time of day, and what they do cannot change a step."""


@functools.cache
def _rewritten(path: str) -> dict[Hashable, CodeType | None]:
    try:
        with open(path, "rb") as file:
            module = instrument.compile_source(file.read(), path, is_library=True)
    except (OSError, SyntaxError):  # it has no source
        return {}
    return instrument.functions_in(module)


def _functions(namespace: Iterable[Any], depth: int = 0) -> Iterator[FunctionType]:
    for value in list(namespace):
        if issubclass(type(value), type) and depth < 2:
            yield from _functions(vars(value).values(), depth + 1)
        value = (
            value.fget
            if type(value) is property
            else value.__func__
            if type(value) in (staticmethod, classmethod)
            else value
        )
        while type(value) is FunctionType:
            yield value
            value = getattr(value, "__wrapped__", None)


def _rewrite(namespace: dict[str, Any], path: str, only: Collection[CodeType] | None = None) -> bool:
    """Gives a module's functions their rewritten code, and says whether any changed."""
    changed = False
    for function in _functions(namespace.values()):
        code = function.__code__
        if code.co_filename == path and not is_rewritten(code) and (only is None or code in only):
            new = _rewritten(path).get(instrument.place_of(code))
            if new and is_rewritten(new):
                function.__code__, changed = new, True
    return changed


def watch_modules(names: Iterable[str]) -> None:
    for name in names:
        instrument.watch_on_import(name)
        if (module := sys.modules.get(name)) and (path := vars(module).get("__file__")):
            _rewrite(vars(module), path)


def unwatched_loops(frame: FrameType | None) -> set[str]:
    """The modules of the running functions that are inside a loop of theirs, and were not rewritten."""
    found = set()
    while frame is not None and frame.f_code not in OUTERMOST:
        code = frame.f_code
        is_plain = is_foreign(code.co_filename) and not code.co_flags & inspect.CO_GENERATOR
        if (
            is_plain
            and not is_rewritten(code)
            and any(frame.f_lineno in lines for lines in _loops_in(code.co_filename))
        ):
            found.add(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return found


@functools.cache
def _loops_in(path: str) -> list[range]:
    with contextlib.suppress(OSError, SyntaxError), open(path, "rb") as file:
        loops = (node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.For | ast.While))
        return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in loops]
    return []


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """Stops listening for calls during long work whose functions no jump needs to watch.

    The script's own profiler is left on, since it could not be put back.
    """
    if type(getattr(listener := sys.getprofile(), "__self__", None)) is not LibraryCode:
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(listener)


class LibraryCode:
    def __init__(self, is_outside_models: Callable[[], bool]) -> None:
        self._is_outside_models = is_outside_models
        self.ran: set[CodeType] = set()
        """The functions, the user's too, that have been heard to run outside the models."""
        self._new: dict[str, tuple[dict[str, Any], set[CodeType]]] = {}

    def listen(self, wanted: bool) -> None:
        """Starts or stops noting each function that runs outside the models. That slows all code down."""
        sys.setprofile(self._note if wanted else None)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if (
            event == "call"
            and is_foreign((code := frame.f_code).co_filename)
            and code not in self.ran
            and self._is_outside_models()
        ):
            self.ran.add(code)
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if not is_rewritten(code) and package not in _ONLY_REPORT and not _COMPARES.isdisjoint(code.co_code[::2]):
                self._new.setdefault(code.co_filename, (frame.f_globals, set()))[1].add(code)

    def watch_what_ran(self) -> bool:
        """Rewrites the functions that were newly heard to run, and says whether any changed."""
        new, self._new = self._new, {}
        with unheard():
            changed = [_rewrite(namespace, path, codes) for path, (namespace, codes) in new.items()]
        return any(changed)
