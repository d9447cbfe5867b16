"""Which line of the user's code is running, or raised."""

import dis
import os
import sys
import traceback
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import torch

from oomcheck.locations import PACKAGE, is_users

_OURS = (str(Path(torch.__file__).parent) + os.sep, PACKAGE, "<")
_DISPATCH = tuple(str(Path(torch.__file__).parent / name) for name in ("_dynamo", "_compile.py", "_tensor.py"))
"""The files of PyTorch that stand between a tensor's method and the dispatch mode."""
_STANDARD = os.path.dirname(os.__file__)
OUTERMOST: list[CodeType] = []
"""The code of the functions that start a job, whose callers are no part of it. A list, since hashing code is slow."""


def is_standard(filename: str) -> bool:
    """Whether a file is part of Python's standard library."""
    return filename.startswith(_STANDARD) and "site-packages" not in filename


@cache
def is_foreign(filename: str) -> bool:
    """Whether a file is the user's or a library's, and not part of torch, oomcheck or the standard library."""
    return not filename.startswith(_OURS) and not is_standard(filename)


@cache
def _computes_loss(function: str) -> bool:
    return any(word in function.lower() for word in ("loss", "cross_entropy", "criterion"))


def current_site() -> tuple[str, bool]:
    """The innermost line of the job outside torch, oomcheck and the standard library, and whether it is in a loss."""
    frame: FrameType | None = sys._getframe(1)
    in_loss = False
    while frame is not None:
        code = frame.f_code
        in_loss = in_loss or _computes_loss(code.co_name)
        if is_foreign(code.co_filename):
            return f"{code.co_filename}:{frame.f_lineno}", in_loss
        if code in OUTERMOST:
            break
        frame = frame.f_back
    return "", in_loss


def current_line() -> str:
    return current_site()[0]


def caller() -> FrameType:
    """The innermost frame that is not oomcheck's own."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back:
        frame = frame.f_back
    return frame


def _asking_frame() -> FrameType | None:
    """The frame that called into oomcheck, past PyTorch's dispatch, or None if it is not the user's own code."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith((PACKAGE, *_DISPATCH)) and frame.f_back:
        frame = frame.f_back
    return frame if is_users(frame.f_code.co_filename) else None


def asked_by_user() -> bool:
    """Whether the user's own code, and no library, has called what is running in oomcheck."""
    return _asking_frame() is not None


def asking_line() -> str:
    """The `file:line` of the user's code that called what is running in oomcheck, or "" if a library did."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if (frame := _asking_frame()) else ""


def current_instruction() -> int:
    """The bytecode offset at which `current_line` stands. It tells the two tests of `a > 0 and b < 0` apart."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_foreign(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return 0
    # Python 3.11 moves a call into the instruction before it once the code has run a few times.
    is_moved = frame.f_code.co_code[frame.f_lasti] == dis.opmap.get("PRECALL")
    return frame.f_lasti + 4 if is_moved else frame.f_lasti


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own files in a traceback, or else of a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if is_foreign(frame.filename)]
    chosen = [frame for frame in foreign if "site-packages" not in frame.filename] or foreign
    return f"{chosen[-1].filename}:{chosen[-1].lineno}" if chosen else ""


def is_deliberate(error: BaseException) -> bool:
    """Whether an error comes from a `raise`, an assertion or an exit in the job, as from a check of its data."""
    frames = traceback.extract_tb(error.__traceback__)
    is_asserted = isinstance(error, AssertionError) and not frames[-1].filename.startswith(PACKAGE)
    checked = is_asserted or frames[-1].name in ("_check_with", "_assert") or isinstance(error, SystemExit)
    return checked or (is_foreign(frames[-1].filename) and (frames[-1].line or "").startswith("raise"))
