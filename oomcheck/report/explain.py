"""Where the memory goes: the module tree, the largest tensors and the peak as a formula."""

from collections.abc import Iterator

from oomcheck.report import facts, text
from oomcheck.report.modules import Branch, condense
from oomcheck.report.outcome import Outcome
from oomcheck.report.screen import Screen
from oomcheck.report.wording import place, rounded_count, tensor
from oomcheck.result import Buffer
from oomcheck.result.details import Formula
from oomcheck.units import format_bytes as size


def render(outcome: Outcome, screen: Screen, *, depth: int, top: int, everything: bool) -> str:
    text.headline(screen, outcome)
    result = outcome.result
    if not (result and result.details):
        return screen.text()
    details = result.details
    screen.facts([*facts.memory(result)])
    text.breakdown(screen, result)
    screen.facts(fact for fact in facts.events(result) if fact.label == "Worst batch")
    screen.facts(facts.loop(result))
    screen.heading("Modules at the peak, with their numbers of parameters")
    _tree(screen, condense(details.module_tree, everything=everything), depth)
    screen.heading("Largest tensors at the peak")
    for buffer in details.largest_tensors[:top]:
        _tensor(screen, buffer)
    if details.formula:
        screen.heading("The allocated peak as a formula")
        screen.wrap(details.formula.text, "code", lead="  ")
        screen.wrap(validity(details.formula), "dim", lead="  ")
    return screen.text()


def validity(formula: Formula) -> str:
    """The sentence that says at which shapes the formula holds."""
    spans = [f"{name} {low:,} to {high:,}" for name, (low, high) in formula.ranges.items() if low < high]
    at = ", ".join(f"{name} {value:,}" for name, value in formula.at.items())
    if not spans:
        return f"Holds at {at}."
    sentence = f"Within {formula.tolerance * 100:g}% for {' or '.join(spans)}"
    return f"{sentence}, changing one at a time from {at}." if len(formula.at) > 1 else f"{sentence}."


def contents(buffer: Buffer) -> str:
    """The buffer's dtype and shape, after its count if there are several."""
    each = tensor(buffer.shape, buffer.dtype) or "buffer"
    return f"{buffer.count} × {each}" if buffer.count > 1 else each


def origin(buffer: Buffer) -> str:
    return " · ".join(filter(None, [buffer.operator, buffer.module, place(buffer.line)]))


def _tensor(screen: Screen, buffer: Buffer) -> None:
    category = screen.paint(buffer.category.ljust(13), buffer.category)
    screen.add(f"{size(buffer.bytes * buffer.count):>12}  ", category, screen.paint(contents(buffer)))
    screen.wrap(origin(buffer), "dim", lead=" " * 14)


def _tree(screen: Screen, root: Branch, depth: int) -> None:
    rows = list(_rows(root, "", "", depth))
    widest = min(max(len(label) for label, _ in rows), screen.width // 2)
    for label, branch in rows:
        share = branch.bytes / (root.bytes or 1)
        main = max(branch.breakdown, key=branch.breakdown.__getitem__, default="other")
        mostly = f"{branch.breakdown.get(main, 0) / (branch.bytes or 1):4.0%} {main}"
        count = rounded_count(branch.parameters) if branch.parameters else ""
        figures = f" {count:>6} {size(branch.bytes):>11} {share:4.0%} "
        screen.add(
            screen.paint(label.ljust(widest)), figures, screen.bar(share, 8, main), " ", screen.paint(mostly, "dim")
        )


def _rows(branch: Branch, first: str, rest: str, depth: int) -> Iterator[tuple[str, Branch]]:
    """Each branch down to `depth` with its drawn label. `first` leads this branch's line, and `rest` those below it."""
    yield first + branch.label, branch
    for child in branch.children if depth else ():
        last = child is branch.children[-1]
        yield from _rows(child, rest + ("└ " if last else "├ "), rest + ("  " if last else "│ "), depth - 1)
