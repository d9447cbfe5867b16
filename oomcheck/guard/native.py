"""Sends the paths that libraries hand to their C++ and Rust code through a layer.

The list will never be complete. A writer that is missing here fails with a permission error, and changes nothing.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

from oomcheck.guard.layer import Layer
from oomcheck.patching import when_imported


class _Use(NamedTuple):
    """A function that takes a path, at `position` or as `keyword`."""

    name: str
    position: int
    keyword: str
    access: Literal["read", "write", "update", "by mode"]  # "by mode": as the next argument says, like `open`


_USES = {
    "torch.serialization": [_Use("_open_zipfile_writer_file.__init__", 1, "name", "write")],
    "torch.storage": [_Use("UntypedStorage.from_file", 0, "filename", "read")],
    "torch.jit._script": [_Use("RecursiveScriptModule.save", 1, "f", "write")],
    "torch.jit._serialization": [_Use("load", 0, "f", "read")],
    "safetensors": [_Use("serialize_file", 1, "filename", "write"), _Use("safe_open", 0, "filename", "read")],
    "tokenizers": [
        _Use("Tokenizer.save", 1, "path", "write"),
        _Use("Tokenizer.from_file", 0, "path", "read"),
        _Use("models.Model.save", 1, "folder", "write"),
    ],
    "sentencepiece": [_Use("SentencePieceProcessor.LoadFromFile", 1, "arg", "read")],
    "pyarrow": [_Use("memory_map", 0, "path", "by mode"), _Use("OSFile", 0, "path", "by mode")],
    "pyarrow.parquet.core": [
        _Use("ParquetWriter.__init__", 1, "where", "write"),
        _Use("ParquetFile.__init__", 1, "source", "read"),
        _Use("read_table", 0, "source", "read"),
    ],
    "h5py": [_Use("File.__init__", 1, "name", "by mode")],
    "sqlite3.dbapi2": [_Use("connect", 0, "database", "update")],
    "sqlite3": [_Use("connect", 0, "database", "update")],
}


class NativePaths:
    """Wraps the known functions as their libraries are imported. Nothing changes until `layer` is set."""

    def __init__(self) -> None:
        self.layer: Layer | None = None
        for name in _USES:
            when_imported(name, self._wrap_module)

    def _wrap_module(self, module: ModuleType) -> None:
        for use in _USES[module.__name__]:
            *owners, name = use.name.split(".")
            # Another version of the library may lack the function, or seal its class.
            with contextlib.suppress(AttributeError, TypeError):
                owner = functools.reduce(getattr, owners, module)
                real = getattr(owner, name)
                routed = self._wrap(real, use)
                if isinstance(real, type):
                    routed = _class_like(real, routed, module.__name__)
                elif not owners:
                    routed.__module__ = module.__name__  # So that pickle finds it by name.
                elif isinstance(inspect.getattr_static(owner, name), staticmethod):
                    routed = staticmethod(routed)
                setattr(owner, name, routed)

    def _wrap(self, real: Callable[..., Any], use: _Use) -> Any:
        @functools.wraps(real, updated=())
        def routed(*given: Any, **options: Any) -> Any:
            arguments = list(given)
            access = use.access
            if access == "by mode":
                mode = options.get("mode", arguments[use.position + 1] if len(arguments) > use.position + 1 else "r")
                access = "read" if mode in ("r", "rb") else "write" if mode in ("w", "wb") else "update"
            if len(arguments) > use.position:
                arguments[use.position] = self._route(arguments[use.position], access)
            elif use.keyword in options:
                options[use.keyword] = self._route(options[use.keyword], access)
            return real(*arguments, **options)

        return routed

    def _route(self, path: Any, access: str) -> Any:
        """The path to hand to the library, so that its read or write goes through the layer."""
        if self.layer is None or not isinstance(path, str | os.PathLike):
            return path
        text = os.fsdecode(path)
        if text in ("", ":memory:") or text.startswith("file:") or "://" in text:
            return path
        try:
            place = self.layer.find(text)
        except OSError:
            return path  # The library reports it in its own way.
        if access == "read" or place.direct:
            return place.location if place.diverted else path
        return self.layer.for_writing(place, keep=access == "update")


def _class_like(real: type, make: Callable[..., Any], module: str) -> type:
    """A class that builds instances of `real` through `make`, and so still serves in `isinstance` and annotations."""

    class Forwarding(type):
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return make(*arguments, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return Forwarding(real.__name__, (), {"__module__": module, "__doc__": real.__doc__})
