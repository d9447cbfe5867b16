"""Sends Python's own file functions through a layer. `pathlib`, `shutil` and `tempfile` are built on them."""

import builtins
import errno
import functools
import io
import os
import stat
import sys
from collections.abc import Callable
from importlib import machinery
from typing import Any

from oomcheck.builtin_functions import builtin_like
from oomcheck.guard.layer import WRITING, Layer, Place, failure, rename_anywhere
from oomcheck.guard.listing import FolderEntry, Listing

Function = Callable[..., Any]

_READERS = ("stat", "access", "statvfs", "chdir", "getxattr", "listxattr", "pathconf")
_LINK_READERS = ("lstat", "readlink")
_ATTRIBUTE_SETTERS = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
# Where the standard library keeps its own reference to a function, in one version or another.
_HOLDERS = ("bz2", "tarfile", "tokenize", "pathlib._NormalAccessor", "glob._StringGlobber")


def redirect_files(layer: Layer) -> None:
    """Replaces the file functions of this process for good."""
    routes = _Routes(layer)
    table: dict[str, Function] = {
        **dict.fromkeys(_READERS, routes.read),
        **dict.fromkeys(_LINK_READERS, functools.partial(routes.read, follow=False)),
        **dict.fromkeys(_ATTRIBUTE_SETTERS, routes.set_attribute),
        **dict.fromkeys(("mkdir", "mkfifo"), routes.make),
        **dict.fromkeys(("remove", "unlink", "rmdir"), routes.remove),
        **dict.fromkeys(("rename", "replace"), routes.rename),
        **{
            name: getattr(routes, name)
            for name in ("open", "truncate", "symlink", "link", "listdir", "scandir", "getcwd")
        },
    }
    replaced = {}
    for name, route in table.items():
        if real := getattr(os, name, None):
            replaced[id(real)] = routed = _bind(route, real, "os")
            setattr(os, name, routed)
            for capability in _CAPABILITIES:
                if real in capability:
                    capability.add(routed)
    replaced[id(io.open)] = routed = _bind(routes.open_file, io.open, "io")
    for module in (io, builtins):
        vars(module)["open"] = routed
    _replace_references(replaced)
    _redirect_imports(layer)


def _bind(route: Function, real: Function, module: str) -> Function:
    routed = builtin_like(real, functools.partial(route, real))
    routed.__module__ = module  # So that pickle finds it by name.
    return routed


def _replace_references(replaced: dict[int, Function]) -> None:
    """Replaces the references that `_HOLDERS` keep to the real file functions. `replaced` is keyed by their ids."""
    for dotted in _HOLDERS:
        module, _, inner = dotted.partition(".")
        holder = getattr(sys.modules.get(module), inner, None) if inner else sys.modules.get(module)
        for name in list(vars(holder)) if holder else ():
            if routed := replaced.get(id(getattr(holder, name, None))):
                setattr(holder, name, staticmethod(routed) if inner else routed)


def _redirect_imports(layer: Layer) -> None:
    """Lets code be imported from the layer, as `trust_remote_code` and `torch.hub` do after a download."""

    def find_written(folder: str) -> Any:
        try:
            place = layer.find(folder)
        except OSError as error:
            raise ImportError(folder) from error
        if not place.diverted or not stat.S_ISDIR(place.mode):
            raise ImportError(folder)
        return machinery.FileFinder(place.location, (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES))

    def get_data(_: object, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    sys.path_hooks.insert(0, find_written)
    machinery.SourceFileLoader.get_data = get_data  # type: ignore[method-assign, assignment]


class _Routes:
    """One method for each kind of file function. Each takes the real function, then that function's arguments."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def _find(self, path: Any, options: dict[str, Any], *, follow: bool = True, key: str = "dir_fd") -> Place:
        if isinstance(path, int) or not (text := os.fsdecode(path)):
            return Place("", "", direct=True)
        try:
            return self._layer.find(
                text, follow=follow and options.get("follow_symlinks", True), folder=options.get(key)
            )
        except OSError as error:
            raise failure(error.errno or errno.EIO, os.fspath(path)) from None

    def _existing(self, path: Any, options: dict[str, Any], *, follow: bool = True) -> Place:
        place = self._find(path, options, follow=follow)
        if not place.direct and not place.mode:
            raise failure(errno.ENOENT, os.fspath(path))
        return place

    def _writable(self, path: Any, place: Place, *, keep: bool) -> Any:
        return _readable(path, place) if place.direct else self._layer.for_writing(place, keep=keep)

    def _new(self, path: Any, options: dict[str, Any], key: str = "dir_fd") -> Any:
        """The location at which to create `path`. Raises FileExistsError if the layer shows something there."""
        place = self._find(path, options, follow=False, key=key)
        if place.mode and not place.direct:
            raise failure(errno.EEXIST, os.fspath(path))
        return self._writable(path, place, keep=False)

    def read(self, real: Function, path: Any, *rest: Any, follow: bool = True, **options: Any) -> Any:
        try:
            place = self._existing(path, options, follow=follow)
        except OSError:
            if real.__name__ == "access":
                return False
            raise
        return real(_readable(path, place), *rest, **options)

    def set_attribute(self, real: Function, path: Any, *rest: Any, **options: Any) -> None:
        place = self._existing(path, options, follow=real.__name__ != "lchown")
        # A real file keeps its attributes: copying a checkpoint only to change its mode would not be worth it.
        if place.direct or place.written:
            real(self._writable(path, place, keep=True), *rest, **options)

    def open(self, real: Function, path: Any, flags: int, mode: int = 0o777, **options: Any) -> Any:
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return real(self._new(path, options), flags, mode, **options)
        find = self._find if flags & os.O_CREAT else self._existing
        place = find(path, options, follow=not flags & os.O_NOFOLLOW)
        target = self._writable(path, place, keep=not flags & os.O_TRUNC) if flags & WRITING else _readable(path, place)
        return real(target, flags, mode, **options)

    def open_file(self, real: Function, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave.
        opener_position = 5
        if len(rest) <= opener_position and not options.get("opener") and not self._is_plain(file, mode):
            options["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return real(file, mode, *rest, **options)

    def _is_plain(self, file: Any, mode: str) -> bool:
        """Whether the real `open` can open the file as it is, without going through the layer."""
        place = self._find(file, {})
        return not place.diverted and (place.direct or not set(mode) & set("wax+"))

    def truncate(self, real: Function, path: Any, length: int) -> None:
        if isinstance(path, int):
            real(path, length)
            return
        with open(path, "r+b") as file:  # The filter for old kernels refuses to truncate by path.
            file.truncate(length)

    def make(self, real: Function, path: Any, *rest: Any, **options: Any) -> None:
        real(self._new(path, options), *rest, **options)

    def symlink(self, real: Function, src: Any, dst: Any, *rest: Any, **options: Any) -> None:
        real(src, self._new(dst, options), *rest, **options)

    def link(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._writable(src, self._find(src, options, key="src_dir_fd"), keep=True)
        real(source, self._new(dst, options, "dst_dir_fd"), **options)

    def remove(self, real: Function, path: Any, **options: Any) -> None:
        place = self._existing(path, options, follow=False)
        if place.direct:
            real(_readable(path, place), **options)
            return
        is_folder = stat.S_ISDIR(place.mode)
        if is_folder != (real.__name__ == "rmdir"):
            raise failure(errno.EISDIR if is_folder else errno.ENOTDIR, os.fspath(path))
        if is_folder and self._layer.names_in(place):
            raise failure(errno.ENOTEMPTY, os.fspath(path))
        self._layer.remove(place)

    def rename(self, _: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._find(src, options, follow=False, key="src_dir_fd")
        target = self._find(dst, options, follow=False, key="dst_dir_fd")
        if source.direct and target.direct:
            rename_anywhere(source.location, target.location)
        else:
            self._layer.move(source, target)

    def _changed_folder(self, path: Any) -> Place | None:
        """The folder at a path or a descriptor, unless the real one can be listed as it is."""
        place = (
            self._existing(".", {"dir_fd": path})
            if isinstance(path, int)
            else self._existing("." if path is None else path, {})
        )
        return place if place.written or place.diverted else None

    def listdir(self, real: Function, path: Any = None) -> Any:
        if not (place := self._changed_folder(path)):
            return real(path)
        return [_like(path, name) for name in self._layer.names_in(place)]

    def scandir(self, real: Function, path: Any = None) -> Any:
        if not (place := self._changed_folder(path)):
            return real(path)
        start = "" if isinstance(path, int) else "." if path is None else os.fsdecode(path)
        names = self._layer.names_in(place)
        return Listing(
            [
                FolderEntry(_like(path, name), _like(path, os.path.join(start, name)), f"{place.path}/{name}")
                for name in names
            ]
        )

    def getcwd(self, real: Function) -> str:
        return self._layer.as_seen(real())


def _readable(path: Any, place: Place) -> Any:
    return _like(path, place.location) if place.diverted else path


def _like(path: Any, text: str) -> str | bytes:
    """`text` as bytes if `path` is bytes, since the functions of `os` answer in the type that they are given."""
    return os.fsencode(text) if isinstance(path, bytes) else text
