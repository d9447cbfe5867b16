"""The report for a terminal."""

from collections.abc import Sequence

from oomcheck.report import facts
from oomcheck.report.outcome import Outcome
from oomcheck.report.screen import LABEL_WIDTH, Screen
from oomcheck.report.wording import percent, set_flags
from oomcheck.result import Result
from oomcheck.units import format_bytes

_MOST_ASSUMPTIONS = 4
_BAR = 20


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
    """A line for each config."""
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
            screen.add(figures, bar, " " * bool(bar), screen.paint(part.remark, "dim"))
        else:
            screen.add(figures, bar)
            screen.wrap(part.remark, "dim", lead=" " * LABEL_WIDTH)


def _report(screen: Screen, outcome: Outcome, verbose: bool) -> None:
    headline(screen, outcome)
    if not (result := outcome.result):
        return
    screen.facts(facts.memory(result))
    breakdown(screen, result)
    screen.gap()
    screen.facts([*facts.events(result), *facts.limits(result), *facts.growth(outcome.comparison)])
    _remedies(screen, result)
    screen.gap()
    for note in result.notes:
        screen.wrap(note, lead="• ")
    _assumptions(screen, result, verbose)


def _remedies(screen: Screen, result: Result) -> None:
    if result.remedies:
        screen.heading("Remedies, each checked")
    for number, remedy in enumerate(result.remedies, 1):
        lead = f"{number:>2}. "
        screen.wrap(remedy.description, lead=lead)
        after = f"  # {remedy.verdict}, {format_bytes(remedy.peak_allocated_bytes)} allocated"
        screen.add(" " * len(lead), screen.paint(set_flags(remedy.set), "code"), screen.paint(after, "dim"))


def _assumptions(screen: Screen, result: Result, verbose: bool) -> None:
    """Doubts are never cut short, since they decide the verdict."""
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
