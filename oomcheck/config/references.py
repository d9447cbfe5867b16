"""Imports the code that a config names."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from oomcheck.config import paths
from oomcheck.errors import InputError
from oomcheck.suggest import suggest


def resolve(reference: str, key: str | None = None) -> Any:
    """The object that `file.py:name` or `package.module:name` names.

    A missing file, module or name is an InputError for the config key `key`. Whatever the user's code raises while
    it is imported propagates unchanged.
    """
    try:
        where, _, name = paths.reference(reference, Path.cwd()).rpartition(":")
    except InputError as error:
        raise InputError(error.problem, error.remedy, key=key) from None
    found: Any = import_file(where) if where.endswith(".py") else _import_module(where, key)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{where} has no `{name}`", suggest(part, known, "names"), key=key)
        found = getattr(found, part)
    return found


def import_file(file: str | Path) -> ModuleType:
    """Imports a file once. Its siblings can be imported by name, and relatively if it is part of a package."""
    path = Path(file).absolute()
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    for folder in (root, path.parent):
        if str(folder) not in sys.path:
            # Inside a package, a sibling such as `random.py` must not hide the module of that name.
            sys.path.insert(0 if folder == root else len(sys.path), str(folder))
    importlib.invalidate_caches()
    if parts and all(part.isidentifier() for part in parts):
        top = root / parts[0] / "__init__.py" if root != path.parent else path
        if _imports_from(parts[0], top):
            return importlib.import_module(".".join(parts))
    return _import_under_own_name(path)


def _imports_from(name: str, path: Path) -> bool:
    """Whether `import name` gives this file."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()


def _import_under_own_name(path: Path) -> ModuleType:
    """Imports a file under a name made from its path, for when its own is taken or is no identifier."""
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise InputError(f"{path} is not a Python file", "Name a file that ends in .py.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(name: str, key: str | None) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{name}.".startswith(f"{error.name}."):
            raise
        parent, _, last = error.name.rpartition(".")
        search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
        near = suggest(last, [module.name for module in pkgutil.iter_modules(search)])
        remedy = "Install it in this environment, or name a file as file.py:name."
        remedy = f"{near} If not: {remedy}" if near.startswith("Did") else remedy
        raise InputError(f"there is no module `{error.name}`", remedy, key=key) from None
