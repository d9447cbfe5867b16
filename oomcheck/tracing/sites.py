"""Which line of the user's code is running, or raised."""

import os
import sys
import traceback
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_OURS = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent.parent) + os.sep, "<")
_STANDARD = os.path.dirname(os.__file__)


@cache
def _is_foreign(filename: str) -> bool:
    return not filename.startswith(_OURS) and ("site-packages" in filename or not filename.startswith(_STANDARD))


def current_line() -> str:
    """The innermost line outside torch, oomcheck and the standard library, within the job."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if _is_foreign(code.co_filename):
            return f"{code.co_filename}:{frame.f_lineno}"
        if code.co_name == "run_attempt":
            break
        frame = frame.f_back
    return ""


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own files in a traceback, or else of a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if _is_foreign(frame.filename)]
    chosen = [frame for frame in foreign if "site-packages" not in frame.filename] or foreign
    return f"{chosen[-1].filename}:{chosen[-1].lineno}" if chosen else ""
