"""JUnit XML, with a test case for each config.

It keeps to junit-10.xsd of Jenkins' xUnit plugin, which allows no `file` and no properties on a test case.
"""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from oomcheck.report import facts, text
from oomcheck.report.logs import defused
from oomcheck.report.outcome import FAILED, Outcome
from oomcheck.report.wording import nearby, printable

_FIGURES = ("verdict", "need_bytes", "capacity_bytes", "peak_allocated_bytes", "max_safe_batch_size")


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    failures = sum(outcome.exit_code == FAILED for outcome in outcomes)
    errors = sum(bool(outcome.exit_code) for outcome in outcomes) - failures
    totals = {"name": "oomcheck", "tests": str(len(outcomes)), "failures": str(failures), "errors": str(errors)}
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals)
    if figures := list(_figures(outcomes)):
        SubElement(suite, "properties").extend(figures)
    suite.extend(_case(outcome, verbose) for outcome in outcomes)
    indent(root)
    body = tostring(root, encoding="us-ascii").decode()
    return defused(f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n')


def _figures(outcomes: Sequence[Outcome]) -> Iterator[Element]:
    for outcome in outcomes:
        prefix = f"{printable(outcome.name)}: " if len(outcomes) > 1 else ""
        for name in _FIGURES if outcome.result else ():
            if (value := getattr(outcome.result, name)) is not None:
                yield Element("property", name=prefix + name, value=str(value))


def _case(outcome: Outcome, verbose: bool) -> Element:
    case = Element("testcase", classname="oomcheck", name=printable(outcome.name))
    if outcome.exit_code:
        kind, message = _cause(outcome)
        body = SubElement(case, "failure" if outcome.exit_code == FAILED else "error", type=kind)
        body.set("message", printable(nearby(message)))
    else:
        body = SubElement(case, "system-out")
    body.text = text.whole(outcome, output=verbose)
    return case


def _cause(outcome: Outcome) -> tuple[str, str]:
    """The type and the message of a test case that did not pass."""
    if outcome.error or not outcome.result:
        return "error", outcome.problem.replace("\n", " ")
    if outcome.comparison and not outcome.result.exit_code(strict=outcome.strict):
        return "growth", facts.growth_sentence(outcome.comparison)
    return outcome.status, outcome.result.reason
