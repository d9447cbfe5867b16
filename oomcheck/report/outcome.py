"""What came of one config on the command line, and the exit code of several."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oomcheck.errors import InputError

if TYPE_CHECKING:
    from oomcheck.result import Result
    from oomcheck.result.baseline import BaselineComparison

PASSED, FAILED, BAD_INPUT, UNKNOWN, FAULT = range(5)
_BEST_FIRST = (PASSED, UNKNOWN, FAILED, BAD_INPUT, FAULT)
"""A pipeline may choose to put up with `unknown`, so that code must never hide an overflow or a broken config."""


@dataclass(frozen=True)
class Outcome:
    name: str
    """The config's path, or the command, as it was typed."""
    result: "Result | None" = None
    error: BaseException | None = None
    """Why there is no result, or why it could not be set against the baseline."""
    comparison: "BaselineComparison | None" = None
    strict: bool = False
    is_command: bool = False
    """Whether it came after `--`, and so names no file."""

    @property
    def grew(self) -> bool:
        return bool(self.comparison and self.comparison.exceeded)

    @property
    def exit_code(self) -> int:
        if self.error or not self.result:
            return BAD_INPUT if isinstance(self.error, InputError) else FAULT
        return FAILED if self.grew else self.result.exit_code(strict=self.strict)

    @property
    def status(self) -> str:
        """The verdict, or `error` when there is none."""
        return self.result.verdict if self.result else "error"

    @property
    def problem(self) -> str:
        if self.error is None or isinstance(self.error, InputError):
            return str(self.error or "")
        return f"oomcheck failed with {self.error!r}. This is a fault in oomcheck, not in your job."


def worst(codes: Iterable[int]) -> int:
    """The gravest of the exit codes."""
    return max(codes, key=_BEST_FIRST.index, default=PASSED)
