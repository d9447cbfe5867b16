"""Workflow commands that GitHub Actions shows as annotations."""

import os
from collections.abc import Iterator, Sequence

from oomcheck.errors import InputError
from oomcheck.locations import is_users
from oomcheck.report import facts
from oomcheck.report.outcome import Outcome
from oomcheck.report.wording import nearby, printable, printable_lines
from oomcheck.result import Result

_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    return "".join(line for outcome in outcomes for line in _annotations(outcome, verbose))


def _annotations(outcome: Outcome, verbose: bool) -> Iterator[str]:
    file, line = _place(outcome)
    if result := outcome.result:
        failed = result.exit_code(strict=outcome.strict)
        level = "error" if failed else "warning" if result.verdict == "tight" else "notice"
        yield _command(level, file, line, result.verdict, "\n".join(_message(outcome.name, result, verbose)))
    if outcome.comparison and outcome.comparison.peak.bytes:
        message = "\n".join(f"{label}: {text}" for label, text in facts.growth(outcome.comparison))
        yield _command("error" if outcome.grew else "notice", file, line, "against the baseline", message)
    if isinstance(error := outcome.error, InputError):
        yield _command("error", error.file or file, error.line, "bad input", outcome.problem)
    elif error:
        yield _command("error", file, line, "internal fault", outcome.problem)


def _place(outcome: Outcome) -> tuple[str | None, int | None]:
    """The file and line to annotate: the config, or for a command the user's line that fails, or else no file."""
    if not outcome.is_command:
        return outcome.name, None
    failure = outcome.result.failure if outcome.result else None
    file, _, line = failure.line.rpartition(":") if failure else ("", "", "")
    ours = line.isdecimal() and os.path.isfile(file) and is_users(os.path.abspath(file))
    return (file, int(line)) if ours else (None, None)


def _message(name: str, result: Result, verbose: bool) -> Iterator[str]:
    yield f"{name}: {result.reason}"
    if result.advice:
        yield result.advice
    yield from (f"{label}: {text}" for label, text in facts.everything(result, None))
    yield from (f"Remedy: {facts.action(remedy)} {facts.to_paste(remedy)}" for remedy in result.remedies)
    yield from (f"Suggestion, not checked: {suggestion}" for suggestion in result.suggestions)
    yield from (f"Doubt: {doubt}" for doubt in result.doubts)
    yield from result.notes
    if verbose and (text := facts.printed(result)):
        yield f"{facts.PRINTED}:\n{text}"


def _command(level: str, file: str | None, line: int | None, title: str, message: str) -> str:
    properties = {"file": _in_repository(file), "line": str(line or 1)} if file else {}
    properties["title"] = f"oomcheck: {title}"
    written = ",".join(f"{name}={printable(value).translate(_PROPERTY)}" for name, value in properties.items())
    return f"::{level} {written}::{printable_lines(nearby(message)).translate(_MESSAGE)}\n"


def _in_repository(file: str) -> str:
    """The file's path from the root of the checkout, by which GitHub places an annotation."""
    root = os.path.join(os.path.realpath(os.environ.get("GITHUB_WORKSPACE", ".")), "")
    return os.path.realpath(file).removeprefix(root).replace(os.sep, "/")
