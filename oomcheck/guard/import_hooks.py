"""Runs a function right after a module is imported, before anyone has taken a name from it."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def after_import(names: Collection[str], hook: Hook) -> None:
    """Calls `hook` with each of the named modules: now if it is loaded, and otherwise when it is."""
    sys.meta_path.insert(0, _Finder(names, hook))
    for name in names:
        if module := sys.modules.get(name):
            hook(module)


class _Finder(MetaPathFinder):
    def __init__(self, names: Collection[str], hook: Hook) -> None:
        self._names, self._hook = names, hook
        self._finding: set[str] = set()  # Another hook like this one may ask all finders again.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._hook)
        return spec


class _Loader(Loader):
    def __init__(self, real: Loader, hook: Hook) -> None:
        self._real, self._hook = real, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._real
        if module.__spec__:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._hook(module)
