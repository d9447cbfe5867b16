"""A config as plain data that remembers where each key was set."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oomcheck.config.limits import MAX_DEPTH, MAX_VALUES
from oomcheck.errors import InputError

_SHORTHANDS = ("gpu", "optimizer")
_FREE_FORM = ("args", "lora", "sampler_args")


class KeySource(NamedTuple):
    folder: Path
    """What relative paths start from."""
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class ConfigTree:
    """A scalar, a list of trees or a dict of trees."""

    value: Any
    origin: KeySource

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def child(self, key: object) -> "ConfigTree | None":
        if isinstance(self.value, dict):
            return self.value.get(key)
        if isinstance(self.value, list) and str(key).isdecimal() and int(str(key)) < len(self.value):
            item: ConfigTree = self.value[int(str(key))]
            return item
        return None

    def nearest(self, key: str) -> "ConfigTree":
        """The value at a dotted key, or its closest ancestor that is set."""
        tree = self
        for part in key.replace("[", ".").replace("]", "").split("."):
            tree, parent = tree.child(part) or tree, tree
            if tree is parent:
                break
        return tree

    def error(self, problem: str, remedy: str = "", key: str | None = None) -> InputError:
        return InputError(problem, remedy, file=self.origin.file, line=self.origin.line, key=key)


def from_python(value: Any, origin: KeySource, key: str = "") -> ConfigTree:
    """Copies plain Python data. Paths, tuples and NumPy numbers become strings, lists and Python numbers."""
    count = 0

    def convert(value: Any, path: tuple[str, ...]) -> ConfigTree:
        nonlocal count
        count += 1
        if len(path) > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"the config nests deeper than {MAX_DEPTH} levels or holds more than {MAX_VALUES:,} values",
                "Build large or self-referring values inside the factory.",
                key=".".join(path[:2]),
            )
        if isinstance(value, Mapping):
            return ConfigTree({name: convert(item, (*path, str(name))) for name, item in value.items()}, origin)
        if isinstance(value, list | tuple):
            return ConfigTree([convert(item, (*path, str(index))) for index, item in enumerate(value)], origin)
        if value is None or isinstance(value, bool | str):
            return ConfigTree(value, origin)
        if isinstance(value, numbers.Real):
            return ConfigTree(int(value) if isinstance(value, numbers.Integral) else float(value), origin)
        if isinstance(value, os.PathLike):
            return ConfigTree(os.fspath(value), origin)
        raise InputError(
            f"a {type(value).__name__} cannot be part of a config",
            "Use numbers, text, lists and dicts, and name code as `file.py:name`.",
            key=".".join(path),
        )

    return convert(value, (key,) if key else ())


def expand_shorthands(root: ConfigTree) -> ConfigTree:
    """Turns `gpu: h100` into `gpu: {name: h100}`, so that it merges with other keys of the section."""
    expanded = {
        key: ConfigTree({"name": child}, child.origin)
        for key, child in root.value.items()
        if key in _SHORTHANDS and not isinstance(child.value, dict | list | None)
    }
    return ConfigTree({**root.value, **expanded}, root.origin)


def merge(base: ConfigTree, top: ConfigTree) -> ConfigTree:
    """`top` laid over `base`. Dicts merge key by key; anything else in `top` replaces what `base` has."""
    if not (isinstance(base.value, dict) and isinstance(top.value, dict)):
        return top
    merged = {key: merge(base.value[key], child) if key in base.value else child for key, child in top.value.items()}
    return ConfigTree({**base.value, **merged}, top.origin)


def drop_nulls(tree: ConfigTree) -> ConfigTree:
    """The tree without its null keys, except among the arguments of the user's code, where a null is None."""
    if not isinstance(tree.value, dict):
        return tree
    kept = {
        key: child if key in _FREE_FORM else drop_nulls(child)
        for key, child in tree.value.items()
        if child.value is not None
    }
    return ConfigTree(kept, tree.origin)


def assign(root: ConfigTree, key: str, value: ConfigTree) -> ConfigTree:
    """A copy of `root` with a dotted key set, or removed if the value is None."""
    parts = str(key).split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError(f"{key!r} is not a key", "Join the names with single dots, as in training.precision.")
    if key in _SHORTHANDS and not isinstance(value.value, dict | list | None):
        parts.append("name")

    def put(tree: ConfigTree | None, depth: int) -> ConfigTree | None:
        if depth == len(parts):
            return None if value.value is None else value
        part = parts[depth]
        if value.value is None and (tree is None or tree.child(part) is None):
            return tree
        if tree is not None and isinstance(tree.value, list):
            if tree.child(part) is None:
                remedy = "Give an index from 0, or set the whole list."
                raise InputError(f"{'.'.join(parts[:depth])} is a list of {len(tree.value)} items", remedy, key=key)
            items, child = list(tree.value), put(tree.child(part), depth + 1)
            items[int(part) : int(part) + 1] = [child] if child else []
            return ConfigTree(items, tree.origin)
        if tree is None or not isinstance(tree.value, dict):
            tree = ConfigTree({}, value.origin)
        children = {**tree.value, part: put(tree.child(part), depth + 1)}
        return ConfigTree({name: child for name, child in children.items() if child is not None}, tree.origin)

    return put(root, 0) or root
