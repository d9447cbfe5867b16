"""The report for a terminal."""

import textwrap
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from oomcheck.report import facts
from oomcheck.report.outcome import Outcome
from oomcheck.report.screen import LABEL_WIDTH, Screen
from oomcheck.report.wording import percent
from oomcheck.result import Result
from oomcheck.units import format_bytes

_MOST_ASSUMPTIONS = 4
_MOST_PARTS = 3
_BAR = 20
SCREEN_ROWS = 24
"""Of a terminal as it opens."""
_DETAILS = ("Peak", "Fragmentation", "Safe buckets", "Safe length")
_EXTRAS = ("Longest samples", "Smallest card")


class _Cut(NamedTuple):
    """How much of each list the brief report keeps."""

    remedies: int
    suggestions: int
    extras: bool
    """The notes that are not needed, and the facts in `_EXTRAS`."""


_CUTS = (
    _Cut(3, 3, True),
    _Cut(3, 3, False),
    _Cut(3, 2, False),
    _Cut(2, 2, False),
    _Cut(2, 1, False),
    _Cut(1, 1, False),
)
"""The first that fits the screen is taken."""


def render(outcomes: Sequence[Outcome], screen: Screen | None = None, *, verbose: bool = False) -> str:
    screen = screen or Screen()
    for outcome in outcomes:
        _report(screen, outcome, verbose)
        if len(outcomes) > 1:
            screen.gap()
            screen.add(screen.paint("─" * screen.width, "dim"))
    if len(outcomes) > 1:
        summary(screen, outcomes)
    return screen.text()


def summary(screen: Screen, outcomes: Sequence[Outcome]) -> None:
    """Adds a line for each config, with its status and need."""
    widest = max(len(outcome.name) for outcome in outcomes)
    for outcome in outcomes:
        result, remarks = outcome.result, []
        if result and result.need_bytes and result.capacity_bytes:
            remarks.append(f"{format_bytes(result.need_bytes)} of {format_bytes(result.capacity_bytes)}")
        if outcome.comparison and outcome.grew:
            remarks.append(f"grew by {percent(outcome.comparison.growth)}")
        if result and outcome.error:
            remarks.append("not compared with the baseline")
        status = screen.paint(outcome.status.upper().ljust(9), outcome.status, "bold")
        screen.add(status, screen.paint(outcome.name.ljust(widest + 2)), ", ".join(remarks))


def headline(screen: Screen, outcome: Outcome) -> None:
    result = outcome.result
    grew = "  " + screen.paint("GREW", "oom", "bold") if outcome.grew else ""
    screen.add(screen.badge(outcome.status), grew, "  ", screen.paint(outcome.name, "bold"))
    if result:
        screen.wrap(facts.job(result), "dim")
        screen.wrap(result.reason)
        screen.gap()
        screen.verbatim(result.advice)
    if outcome.error:
        screen.verbatim(outcome.problem)
    screen.gap()


def breakdown(screen: Screen, result: Result) -> None:
    for part in facts.parts(result):
        figures = f"  {part.category}".ljust(LABEL_WIDTH - 1) + f"{format_bytes(part.bytes):>11} {part.share:4.0%} "
        bar = screen.bar(part.share, _BAR, part.category).rstrip()
        if len(figures) + part.share * _BAR + len(part.remark) + 2 <= screen.width or not part.remark:
            screen.add(figures, bar, " " if bar else "", screen.paint(part.remark, "dim"))
        else:
            screen.add(figures, bar)
            screen.wrap(part.remark, "dim", lead=" " * LABEL_WIDTH)
    screen.facts(facts.loss_buffer(result))


def whole(outcome: Outcome, *, output: bool) -> str:
    """The full report as text for a file. `output` adds what a script printed."""
    screen = Screen()
    _full(screen, outcome, every_assumption=True)
    if output:
        _printed(screen, outcome)
    return screen.text()


def _report(screen: Screen, outcome: Outcome, verbose: bool) -> None:
    result = outcome.result
    if verbose:
        _full(screen, outcome, every_assumption=True)
        _printed(screen, outcome)
    elif result and (result.verdict == "oom" or result.remedies):
        _brief(
            screen, outcome, result, next(filter(partial(_is_short, screen.width, outcome, result), _CUTS), _CUTS[-1])
        )
    else:
        _full(screen, outcome, every_assumption=False)


def _full(screen: Screen, outcome: Outcome, *, every_assumption: bool) -> None:
    headline(screen, outcome)
    if not (result := outcome.result):
        return
    screen.facts(facts.memory(result))
    breakdown(screen, result)
    screen.gap()
    screen.facts([*facts.events(result), *facts.limits(result), *facts.growth(outcome.comparison), *facts.loop(result)])
    _advice(screen, result, len(result.remedies), len(result.suggestions))
    screen.gap()
    for note in result.notes:
        screen.wrap(note, lead="• ")
    _assumptions(screen, result, every_assumption)


def _is_short(width: int, outcome: Outcome, result: Result, cut: _Cut) -> bool:
    """Whether the brief report fits the screen with this cut."""
    trial = Screen(width)
    _brief(trial, outcome, result, cut)
    return trial.height <= SCREEN_ROWS


def _brief(screen: Screen, outcome: Outcome, result: Result, cut: _Cut) -> None:
    """Adds the brief report: the verdict, the cause, the safe batch and the best remedies.

    Doubts are never cut, as they decide the verdict.
    """
    headline(screen, outcome)
    largest = sorted(facts.parts(result), key=lambda part: -part.bytes)[:_MOST_PARTS]
    mostly = facts.Fact("At the peak", " · ".join(f"{part.category} {part.share:.0%}" for part in largest))
    left_out = _DETAILS if cut.extras else _DETAILS + _EXTRAS
    listed = [*facts.memory(result), mostly, *facts.events(result, brief=True), *facts.limits(result)]
    screen.facts(fact for fact in listed if fact.label not in left_out)
    screen.facts([*facts.growth(outcome.comparison), *facts.loop(result)])
    _advice(screen, result, cut.remedies, cut.suggestions)
    screen.gap()
    for doubt in result.doubts:
        screen.wrap(doubt, "tight", lead="! ", lead_style="tight")
    notes = result.notes if cut.extras else result.notes[: 1 if _first_note_is_needed(result) else 0]
    for note in notes:
        screen.wrap(note, lead="• ")
    hidden = (
        (len(result.remedies) - cut.remedies, "more remedy", "more remedies"),
        (len(result.suggestions) - cut.suggestions, "more suggestion", "more suggestions"),
        (len(result.notes) - len(notes), "note", "notes"),
        (len(set(result.assumptions) - set(result.doubts)), "assumption", "assumptions"),
    )
    more = [f"{count} {one if count == 1 else many}" for count, one, many in hidden if count > 0]
    screen.wrap(f"-v adds {', '.join(more)}{' and ' if more else ''}the breakdown.", "dim")


def _first_note_is_needed(result: Result) -> bool:
    """Whether the first note gives the cause of the failure, or says why there is no safe batch."""
    failure = result.failure
    unsearched = result.loop is not None and result.max_safe_batch_size is None
    return bool(unsearched or result.leak or (failure and (failure.note or failure.epoch is None)))


def _advice(screen: Screen, result: Result, remedies: int, suggestions: int) -> None:
    """Adds the first so many remedies and suggestions."""
    if result.remedies:
        screen.heading(facts.remedies_title(result))
    for number, remedy in enumerate(result.remedies[:remedies], 1):
        lead = f"{number:>2}. "
        screen.wrap(facts.action(remedy), lead=lead)
        for line in _changed_lines(remedy.patch or ""):
            screen.add(" " * len(lead), screen.paint(line, "code"))
        after = screen.paint(f"  # {facts.outcome_of(remedy)}", "dim")
        screen.add(" " * len(lead), screen.paint(facts.to_paste(remedy), "code"), after)
    if result.suggestions:
        if not result.remedies:
            screen.gap()
        screen.add(screen.paint(facts.UNCHECKED, "bold"))
    for suggestion in result.suggestions[:suggestions]:
        screen.wrap(suggestion, lead="  • ")


def _changed_lines(patch: str) -> list[str]:
    """The added and removed lines of a patch.

    The remedy's sentence names the files, and `oomcheck fit --patch` writes the whole diff.
    """
    return [
        line.rstrip() for line in patch.split("\n") if line.startswith(("+", "-")) and line[:4] not in ("+++ ", "--- ")
    ]


def _printed(screen: Screen, outcome: Outcome) -> None:
    if text := facts.printed(outcome.result) if outcome.result else "":
        screen.heading(facts.PRINTED)
        screen.verbatim(textwrap.indent(text, "    "))


def _assumptions(screen: Screen, result: Result, verbose: bool) -> None:
    """Adds the doubts and the assumptions. Doubts are never cut short, since they decide the verdict."""
    others = [sentence for sentence in result.assumptions if sentence not in result.doubts]
    shown = others if verbose or len(others) <= _MOST_ASSUMPTIONS + 1 else others[:_MOST_ASSUMPTIONS]
    if result.assumptions or result.doubts:
        screen.heading("Assumptions")
    for doubt in result.doubts:
        screen.wrap(doubt, "tight", lead="! ", lead_style="tight")
    for sentence in shown:
        screen.wrap(sentence, "dim", lead="• ")
    if len(shown) < len(others):
        screen.wrap(f"{len(others) - len(shown)} more, which --verbose shows.", "dim", lead="• ")
