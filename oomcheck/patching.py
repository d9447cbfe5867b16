"""Replaces attributes of other libraries. Every patch goes through here, so that a renamed target fails loudly.

Patches last as long as the process, which is a worker.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, cast

from oomcheck.builtin_functions import builtin_like
from oomcheck.errors import TraceError

_waiting: dict[str, list[Callable[[Any], None]]] = {}


class MissingTarget(TraceError):
    """A library no longer has a name that oomcheck replaces. Tracing on would leave that memory out."""

    def __init__(
        self, reason: str, remedy: str = "Upgrade oomcheck, or install a version of that library which it supports."
    ) -> None:
        super().__init__(reason, remedy)


def require(owner: Any, name: str) -> Any:
    """The attribute `name` of `owner`, which may be a dotted path. Raises MissingTarget if there is none."""
    try:
        return functools.reduce(getattr, name.split("."), owner)
    except AttributeError:
        raise MissingTarget(f"{getattr(owner, '__name__', owner)} has no `{name}`, which oomcheck relies on.") from None


def patch(owner: Any, name: str, replacement: Any) -> None:
    """Replaces an attribute that must exist. A built-in function of the standard library stays a built-in one."""
    original, is_standard = require(owner, name), getattr(owner, "__name__", "") in sys.stdlib_module_names
    if is_standard and type(original) is BuiltinFunctionType and type(replacement) is FunctionType:
        replacement = builtin_like(original, replacement)
    path, _, last = name.rpartition(".")
    setattr(require(owner, path) if path else owner, last, replacement)


def patch_all(owner: Any, replacements: Mapping[str, Any]) -> None:
    for name, replacement in replacements.items():
        patch(owner, name, replacement)


def patch_present(owner: Any, replacements: Mapping[str, Any]) -> None:
    """Patches only the names that `owner` has, since older releases of a library lack some."""
    patch_all(owner, {name: replacement for name, replacement in replacements.items() if hasattr(owner, name)})


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or method with `wrapper`, which is given the original before the call's own arguments."""
    original = require(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    patch(owner, name, wrapped)


def patch_on_import(module: str, name: str, replacement: Any) -> None:
    when_imported(module, lambda imported: patch(imported, name, replacement))


def wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    when_imported(module, lambda imported: wrap(imported, name, wrapper))


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next((found for found in others if found is not None), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for callback in _waiting.get(module.__name__, ()):
                    callback(sys.modules[name])
                # Not before: Python forgets a module whose import fails, and the next import must be patched too.
                _waiting.pop(module.__name__, None)

            spec.loader.exec_module = execute_and_patch
        return cast(ModuleSpec | None, spec)


_FINDER = _Finder()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back with a module when, and only if, the job imports it."""
    if sys.modules.get(name):
        callback(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
