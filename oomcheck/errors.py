"""The errors that oomcheck reports without a traceback."""

from typing import Literal

Fault = Literal["script", "oomcheck"]
"""`script` if the job would fail on a card too, and `oomcheck` if it would not."""


class OomcheckError(Exception):
    """Base of every error that is raised on purpose."""


class InputError(OomcheckError):
    """The config, a data file or a flag is wrong (exit code 2).

    `key` is the dotted config key at fault. An error with a key and no file is given the file and line that
    set the key before it is shown.
    """

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        *,
        file: str | None = None,
        line: int | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem, self.remedy, self.file, self.line, self.key = problem, remedy, file, line, key

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        head = ": ".join(part for part in (place, self.key, self.problem) if part)
        return f"{head}\n{self.remedy}" if self.remedy else head


class TraceError(OomcheckError):
    """The job could not be traced, so the verdict is `unknown` (exit code 3).

    `reason` is one sentence that names the operator or the user's line; `remedy` is the way out, and may hold
    lines of code. `fault` says whose it is, if that can be told.
    """

    def __init__(self, reason: str, remedy: str = "", fault: Fault | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.fault = reason, remedy, fault
        self.output = ""
        """The last lines that a script printed."""

    def __str__(self) -> str:
        return f"{self.reason}\n{self.remedy}" if self.remedy else self.reason
