"""Notices when the job catches an error that only the tracer caused, and so skips work that a real run would do."""

import ast
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from oomcheck.errors import OomcheckError
from oomcheck.guesses import Guess, doubt
from oomcheck.locations import PACKAGE, is_users
from oomcheck.meta.call_sites import current_line, failing_line
from oomcheck.meta.state import slot
from oomcheck.meta.values import conversions
from oomcheck.patching import wrap

ON_A_CARD_TOO = "oomcheck_on_a_card_too"
"""The attribute of an error that PyTorch itself raises for the same arguments."""
_TRACER = tuple(os.path.join(PACKAGE, *parts, "") for parts in (["meta"], ["cuda"], ["tracing", "dispatch"]))
_OF_TRACED_TENSORS = re.compile(r"Sym(Int|Float|Bool)|[Ss]ymbolic|\b[Mm]eta\b")
_OF_NO_GPU = re.compile(r"NVIDIA driver|No CUDA GPUs|not compiled with CUDA")
_CATCHES_OVERFLOW = re.compile(r"\b(Exception|BaseException|RuntimeError|OutOfMemoryError)\b")
_GIVES_UP = re.compile(r"raise\b|(sys\.|os\._)?exit\(")


class Swallowed(set[Guess]):
    """The guesses that tell of an error of the tracer's own that the job has caught."""


def note(error: BaseException) -> None:
    """Raises the doubt that the job has caught this error of the tracer's."""
    if slot.tracing is not None:
        said = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100].rstrip('.')}"
        line = vars(error).setdefault("_noted_at", failing_line(error) or current_line())
        what = f"The job catches an error that only tracing causes, and skips what follows {line} ({said})."
        guess = doubt(what, "Move the work that allocates ahead of that line, or out of the `try`.", line=line)
        slot.tracing.guess(guess)
        slot.tracing.part(Swallowed).add(guess)


def caught(error: BaseException | None) -> None:
    """Raises a doubt if only tracing causes this error. It is called in each of the user's `except` clauses."""
    if error is None or slot.tracing is None or ON_A_CARD_TOO in vars(error):
        return
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    files = (file for file in files if file != conversions.__file__)  # it only passes on a call such as `float(text)`
    if (
        isinstance(error, OomcheckError)
        or any(file.startswith(_TRACER) for file in files)
        or _OF_TRACED_TENSORS.search(str(error))
        or (slot.tracing.started and _OF_NO_GPU.search(str(error)))
    ) and not isinstance(error, KeyError | OSError | ImportError):
        note(error)


def survives_overflow(handler: ast.ExceptHandler) -> bool:
    """Whether the clause catches PyTorch's error for a failed allocation, and lets the job go on."""
    catches = handler.type is None or _CATCHES_OVERFLOW.search(ast.unparse(handler.type))
    return bool(catches) and not _GIVES_UP.match(ast.unparse(handler.body[-1]))


@contextlib.contextmanager
def catching(line: str) -> Iterator[None]:
    """Notes, while its body runs, the line of a `try` that would survive a failed allocation."""
    lines = slot.tracing.recorder.catching if slot.tracing else []
    lines.append(line)
    try:
        yield
    finally:
        lines.pop()


def _suppress(original: Any, manager: Any, kind: Any, error: BaseException | None, trace: Any) -> Any:
    suppressed = original(manager, kind, error, trace)
    if suppressed and is_users(sys._getframe(2).f_code.co_filename):
        caught(error)
    return suppressed


def install() -> None:
    wrap(contextlib.suppress, "__exit__", _suppress)
