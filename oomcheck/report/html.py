"""One page that opens offline: it has no script and loads nothing."""

from collections.abc import Iterator, Sequence

from oomcheck import __version__
from oomcheck.report import charts, facts
from oomcheck.report.explain import contents, origin, validity
from oomcheck.report.markup import Content, Markup, asset, fill, tag
from oomcheck.report.modules import Branch, condense
from oomcheck.report.outcome import Outcome
from oomcheck.report.wording import percent, set_flags
from oomcheck.result import Result
from oomcheck.result.details import Details
from oomcheck.units import format_bytes as size

_OPEN_LEVELS = 2
_MOST_TENSORS = 10


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    several = len(outcomes) > 1
    links = [tag("a", _badge(each), each.name, href=f"#job-{index}") for index, each in enumerate(outcomes)]
    return fill(
        "page.html",
        title=f"{len(outcomes)} configs" if several else f"{outcomes[0].status}: {outcomes[0].name}",
        style=asset("style.css"),
        contents=tag("nav", links) if several else "",
        jobs=[_job(index, outcome, verbose) for index, outcome in enumerate(outcomes)],
        version=__version__,
    )


def _badge(outcome: Outcome) -> Content:
    grew = tag("b", "grew", class_="badge oom") if outcome.grew else ""
    return [tag("b", outcome.status, class_=f"badge {outcome.status}"), grew]


def _job(index: int, outcome: Outcome, verbose: bool) -> Markup:
    result = outcome.result
    return fill(
        "job.html",
        index=str(index),
        badge=_badge(outcome),
        name=outcome.name,
        job=facts.job(result) if result else "",
        reason=result.reason if result else "",
        advice=[tag("pre", text) for text in (outcome.problem, result.advice if result else "") if text],
        sections=_sections(outcome, result, verbose) if result and result.breakdown else "",
    )


def _section(title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), *content)


def _sections(outcome: Outcome, result: Result, verbose: bool) -> Iterator[Markup]:
    details = result.details
    if details:
        yield charts.run_chart(result, details)
        yield charts.step_chart(details.step_timeline)
    listed = facts.everything(result, outcome.comparison)
    yield _section("Figures", tag("dl", ([tag("dt", label), tag("dd", text)] for label, text in listed)))
    if result.remedies:
        yield _section(facts.remedies_title(result), tag("ol", _remedies(result)))
    if result.suggestions:
        yield _section(facts.UNCHECKED, tag("ul", (tag("li", _with_code(each)) for each in result.suggestions)))
    yield _section("At the peak", map(_part, facts.parts(result)))
    if details:
        yield from _details(result, details)
    for title, sentences in (("Notes", result.notes), ("Assumptions", result.assumptions)):
        items = [tag("li", each, class_="doubt" if each in result.doubts else None) for each in sentences]
        if items:
            yield _section(title, tag("ul", items))
    if verbose and (text := facts.printed(result)):
        yield _section(facts.PRINTED, tag("pre", text))


def _with_code(sentence: str) -> Content:
    return [tag("kbd", piece) if index % 2 else piece for index, piece in enumerate(sentence.split("`"))]


def _details(result: Result, details: Details) -> Iterator[Markup]:
    for histogram in details.histograms:
        if len(details.histograms) == 1 or not result.safe_length or result.safe_length.dim == histogram.dim:
            yield charts.length_chart(result, histogram)
    root = condense(details.module_tree)
    yield _section("Modules at the peak", _branch(root, root.bytes, 0))
    rows = [
        tag(
            "tr",
            tag("td", size(buffer.bytes * buffer.count)),
            tag(
                "td",
                tag("i", class_=buffer.category, title=buffer.category),
                contents(buffer),
                tag("small", origin(buffer)),
            ),
        )
        for buffer in details.largest_tensors[:_MOST_TENSORS]
    ]
    yield _section("Largest tensors at the peak", tag("table", rows))
    if formula := details.formula:
        yield _section("The allocated peak as a formula", tag("code", formula.text), tag("small", validity(formula)))


def _remedies(result: Result) -> Iterator[Markup]:
    for remedy in result.remedies:
        after = tag("span", f"{remedy.verdict}, {size(remedy.peak_allocated_bytes)} allocated", class_="after")
        yield tag("li", remedy.description, " ", after, tag("code", set_flags(remedy.set)))


def _row(label: Content, breakdown: dict[str, int], total: int) -> Content:
    pieces = [
        tag("i", class_=category, style=f"width:{held / (total or 1):.2%}", title=f"{category}: {size(held)}")
        for category, held in breakdown.items()
    ]
    held = sum(breakdown.values())
    figure = tag("span", size(held), class_="size", title=percent(held / (total or 1)))
    return [tag("span", label, class_="name"), figure, tag("span", pieces, class_="meter")]


def _part(part: facts.Part) -> Markup:
    total = round(part.bytes / part.share) if part.share else 0
    label = [part.category, tag("small", part.remark) if part.remark else ""]
    return tag("div", _row(label, {part.category: part.bytes}, total), class_="row")


def _branch(branch: Branch, total: int, level: int) -> Markup:
    row = _row(branch.label, branch.breakdown, total)
    if not branch.children:
        return tag("div", row, class_="row leaf")
    children = (_branch(child, total, level + 1) for child in branch.children)
    return tag("details", tag("summary", row, class_="row"), children, open="" if level < _OPEN_LEVELS else None)
