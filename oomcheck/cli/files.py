"""Writes files whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator

from oomcheck.cli.terminal import show
from oomcheck.errors import InputError


def check_writable(path: str | None, inputs: Iterable[str] = ()) -> None:
    """Refuses at once what would fail only after a long check, or would destroy a config or a script."""
    if path is None or _is_stream(path):
        return
    target = os.path.realpath(path)
    if os.path.isdir(target) or not os.path.basename(path):
        raise InputError("this is a folder", "Name a file.", file=path)
    if not os.path.isdir(os.path.dirname(target)):
        raise InputError("its folder does not exist", "Create the folder first.", file=path)
    if not os.access(os.path.dirname(target), os.W_OK):
        raise InputError("its folder is read-only", "Choose another place.", file=path)
    if target in map(os.path.realpath, inputs):
        raise InputError("this would overwrite a file of the job", "Choose another name.", file=path)
    if target.endswith(".py") and os.path.exists(target):
        raise InputError("this would overwrite Python code", "Choose another name.", file=path)


def deliver(text: str, path: str | None) -> None:
    """To the file, or without one to standard output."""
    if path is None:
        show(text)
    else:
        write_whole(path, text.encode(errors="backslashreplace"))


def write_whole(path: str, content: bytes) -> None:
    with _as_input_error(path):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
            return
        target = os.path.realpath(path)
        with _draft(target, content) as draft:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            os.replace(draft, target)


def refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise InputError("this file exists, and is never overwritten", "Name another with --output.", file=path)


def write_new(path: str, content: bytes) -> None:
    with _as_input_error(path), _draft(os.path.abspath(path), content) as draft:
        try:
            os.link(draft, path)  # unlike a rename, this fails if the name is taken
        except OSError:
            refuse_existing(path)
            os.rename(draft, path)  # a file system without hard links


def _is_stream(path: str) -> bool:
    """A pipe or a device, which must not be replaced by a file."""
    if path in ("/dev/stdout", "/dev/stderr") or path.startswith("/dev/fd/"):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@contextlib.contextmanager
def _draft(target: str, content: bytes) -> Iterator[str]:
    draft = os.path.join(os.path.dirname(target), f".oomcheck-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


@contextlib.contextmanager
def _as_input_error(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"it cannot be written: {error.strerror}", "Choose another place.", file=path) from None
