"""The report for a pull request or a job summary."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from oomcheck.report import facts
from oomcheck.report.logs import defused
from oomcheck.report.outcome import Outcome
from oomcheck.report.wording import nearby, percent, printable, printable_lines
from oomcheck.result import Result
from oomcheck.units import format_bytes

_MARKS = {"fits": "✅", "tight": "⚠️", "oom": "❌", "unknown": "❔", "error": "❌"}
_SPECIAL = re.compile(r"[\\`*_\[\]|~$#]|:(?=//)|(?<=www)\.|^[-+=]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})
"""The zero-width space keeps a name from mentioning someone."""


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    blocks = []
    if len(outcomes) > 1:
        blocks += ["## oomcheck", _table(("Config", "Verdict", "Need"), map(_summary_row, outcomes))]
    blocks += [block for outcome in outcomes for block in _report(outcome, verbose)]
    return defused("\n\n".join(filter(None, blocks)) + "\n")


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(nearby(text))).translate(_ENTITIES)


def _fence(text: str, least: int) -> str:
    """A run of at least `least` backticks that is longer than any in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    return f"{_fence(text, 1)} {printable(text)} {_fence(text, 1)}"


def _block(text: str) -> str:
    return f"{_fence(text, 3)}text\n{printable_lines(nearby(text))}\n{_fence(text, 3)}" if text else ""


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_escape, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(headers)} |", "|---" * len(headers) + "|", *lines]) if lines else ""


def _status(outcome: Outcome) -> str:
    mark = "❌" if outcome.exit_code and outcome.status != "unknown" else _MARKS[outcome.status]
    return f"{mark} {outcome.status}{', but grew' if outcome.grew else ''}"


def _summary_row(outcome: Outcome) -> tuple[str, str, str]:
    need = next(facts.memory(outcome.result), None) if outcome.result else None
    return outcome.name, _status(outcome), need.text if need else ""


def _report(outcome: Outcome, verbose: bool) -> Iterator[str]:
    yield f"### {_status(outcome)}: {_escape(outcome.name)}"
    yield _block(outcome.problem)
    if not (result := outcome.result):
        return
    yield _escape(result.reason)
    yield _block(result.advice)
    yield _table(("Job", _escape(facts.job(result))), facts.everything(result, outcome.comparison))
    if result.remedies:
        yield f"**{facts.remedies_title(result)}**"
        yield "\n".join(_remedies(result))
    if result.suggestions:
        yield f"**{facts.UNCHECKED}**"
        yield "\n".join(f"- {_with_code(suggestion)}" for suggestion in result.suggestions)
    if result.notes or result.doubts:
        yield "**Notes**"
        yield _list([*result.doubts, *result.notes])
    rows = [(part.category, format_bytes(part.bytes), percent(part.share), part.remark) for part in facts.parts(result)]
    yield _folded("Memory at the peak", _table(("Category", "Size", "Share", ""), rows))
    yield _folded("Assumptions", _list(result.assumptions))
    if verbose:
        yield _folded(facts.PRINTED, _block(facts.printed(result)))


def _with_code(sentence: str) -> str:
    """Escapes a sentence of our own, and keeps what its backticks enclose as code."""
    return "".join(_code(piece) if index % 2 else _escape(piece) for index, piece in enumerate(sentence.split("`")))


def _remedies(result: Result) -> Iterator[str]:
    for number, remedy in enumerate(result.remedies, 1):
        yield f"{number}. {_escape(facts.action(remedy))} {_code(facts.to_paste(remedy))} ({facts.outcome_of(remedy)})"
        if remedy.patch:
            yield textwrap.indent(_block(remedy.patch.replace("\r", "").rstrip("\n")), "   ")


def _list(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(sentence)}" for sentence in sentences)


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""
