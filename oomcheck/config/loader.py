"""Loads a config: its bases, then its own keys, then the overrides."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oomcheck.config import foreign, yaml_reader
from oomcheck.config.checks import check_settings
from oomcheck.config.deepspeed_file import with_deepspeed_file
from oomcheck.config.limits import MAX_BASES
from oomcheck.config.machine import card_in, with_machine
from oomcheck.config.normalize import normalize
from oomcheck.config.optimizer_names import from_trainer_name
from oomcheck.config.paths import missing_file, nearest_path
from oomcheck.config.settings import Settings
from oomcheck.config.tree import ConfigTree, KeySource, assign, drop_nulls, expand_shorthands, from_python, merge
from oomcheck.config.validation import validate
from oomcheck.errors import InputError


@dataclass(frozen=True)
class Config:
    settings: Settings
    path: Path | None
    """The file that was loaded, or None for a dict."""
    tree: ConfigTree = field(repr=False, compare=False)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Config":
        """A config with these dotted keys replaced, as `--set` does. None removes a key."""
        return _build(self.tree, self.path, overrides)

    def locate(self, error: InputError) -> InputError:
        """Gives an error that has only a key the file and line that set the key, and returns it."""
        return _locate(self.tree, error)


def load_config(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a YAML file, or takes a dict of the same keys. Raises InputError for anything wrong in it."""
    if isinstance(source, Mapping):
        return _build(_with_bases(from_python(source, KeySource(Path.cwd())), (), []), None, overrides or {})
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise InputError("there is no such config file", missing_file(path), file=str(path))
    foreign.refuse_code(path)
    tree = yaml_reader.read_file(path)
    if isinstance(tree.value, dict):
        foreign.refuse_foreign(tree.value, path)
    return _build(_with_bases(tree, (path.resolve(),), []), path.absolute(), overrides or {})


def parse_assignment(text: str) -> tuple[str, Any]:
    """Splits `dotted.key=value`. The value is YAML, so `8`, `1e-4`, `[a, b]` and `null` mean what they do in a file."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(
            f"{text!r} is not an assignment", "Write dotted.key=value, as in training.precision=bf16-mixed."
        )
    if value == "None":  # as Python prints a remedy's value
        return key, None
    try:
        return key, yaml_reader.read_text(value, KeySource(Path.cwd())).plain()
    except InputError as error:
        raise InputError(error.problem, error.remedy, key=key) from None


def _with_bases(tree: ConfigTree, chain: tuple[Path, ...], read: list[Path]) -> ConfigTree:
    """The tree merged over its `_BASE_` files.

    `chain` holds the files that lead to this one, and `read` every base so far.
    """
    if not isinstance(tree.value, dict):
        problem = "the config is empty" if tree.value is None else "a config is a mapping of keys to values"
        raise tree.error(
            problem,
            "Start with `command: python train.py`, `model: {factory: file.py:Name}` or `model: {huggingface: ID}`.",
        )
    own = dict(expand_shorthands(tree).value)
    bases = own.pop("_BASE_", None)
    merged = ConfigTree({}, tree.origin)
    if bases is not None and bases.value is not None:
        for base in bases.value if isinstance(bases.value, list) else [bases]:
            path = _base_path(base, chain, read)
            merged = merge(merged, _with_bases(yaml_reader.read_file(path), (*chain, path.resolve()), read))
    return merge(merged, ConfigTree(own, tree.origin))


def _base_path(base: ConfigTree, chain: tuple[Path, ...], read: list[Path]) -> Path:
    """The file that a `_BASE_` entry names, which is added to `read`. Refuses a cycle, and too many bases."""
    if not isinstance(base.value, str):
        raise base.error("expected the path of a YAML file", "Write `_BASE_: common.yaml`.", "_BASE_")
    path = nearest_path(base.value, base.origin.folder)
    if not os.path.isfile(path):
        raise base.error(f"there is no file {path}", missing_file(path), "_BASE_")
    if path.resolve() in chain:
        cycle = " -> ".join(file.name for file in (*chain, path))
        raise base.error(f"the bases form a cycle: {cycle}", "Remove one of these `_BASE_` keys.", "_BASE_")
    read.append(path)
    if len(read) > MAX_BASES:
        raise base.error(f"a config may have {MAX_BASES} bases at most", "Merge some of them.", "_BASE_")
    return path


def _build(tree: ConfigTree, path: Path | None, overrides: Mapping[str, Any]) -> Config:
    """Applies the overrides to a tree, then normalizes, validates and checks it."""
    tree = drop_nulls(tree)
    for key, value in {**_card_replaced(tree, overrides), **overrides}.items():
        tree = drop_nulls(assign(tree, key, from_python(value, KeySource(Path.cwd()), key)))
    if overrides.get("gpu.count") and isinstance(name := tree.nearest("gpu.name").value, str):
        # That wins over the count in a name such as `8xh100`.
        tree = assign(tree, "gpu.name", from_python(card_in(name), KeySource(Path.cwd()), "gpu.name"))
    try:
        keys = with_deepspeed_file(normalize(tree))
        folder = keys.get("folder") or str(tree.nearest("command").origin.folder.absolute())
        settings = validate(with_machine(keys, folder))
        if settings.command is None:
            settings = settings.model_copy(update={"optimizer": from_trainer_name(settings.optimizer)})
        elif settings.folder is None:
            settings = settings.model_copy(update={"folder": folder})
        check_settings(settings)
    except InputError as error:
        raise _locate(tree, error) from None
    return Config(settings, path, tree)


def _card_replaced(tree: ConfigTree, overrides: Mapping[str, Any]) -> dict[str, None]:
    """The keys to unset because an override names a card, and they describe another one."""
    gpu = tree.value.get("gpu")
    if "gpu.name" not in overrides or gpu is None or not isinstance(gpu.value, dict):
        return {}
    named = gpu.value["name"].value if "name" in gpu.value else overrides["gpu.name"]
    is_the_same = card_in(named).lower() == card_in(overrides["gpu.name"]).lower()
    if is_the_same and not gpu.value.keys() & {"capability", "multiprocessors"}:
        return {}
    return dict.fromkeys(f"gpu.{key}" for key in ("memory", "capability", "multiprocessors") if key in gpu.value)


def _locate(tree: ConfigTree, error: InputError) -> InputError:
    if error.key and not error.file:
        found = tree.nearest(error.key)
        error.file, error.line = found.origin.file, None if found is tree else found.origin.line
    return error
