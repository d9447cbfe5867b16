"""JUnit XML, with a test case for each config."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from oomcheck.report import facts, text
from oomcheck.report.outcome import FAILED, Outcome
from oomcheck.report.wording import printable

_FIGURES = ("verdict", "need_bytes", "capacity_bytes", "peak_allocated_bytes", "max_safe_batch_size")


def render(outcomes: Sequence[Outcome]) -> str:
    failures = sum(outcome.exit_code == FAILED for outcome in outcomes)
    errors = sum(bool(outcome.exit_code) for outcome in outcomes) - failures
    totals = {"name": "oomcheck", "tests": str(len(outcomes)), "failures": str(failures), "errors": str(errors)}
    root = Element("testsuites", totals)
    SubElement(root, "testsuite", totals).extend(map(_case, outcomes))
    indent(root)
    body = tostring(root, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _case(outcome: Outcome) -> Element:
    case = Element("testcase", classname="oomcheck", name=printable(outcome.name), file=printable(outcome.name))
    if outcome.result:
        properties = SubElement(case, "properties")
        for name in _FIGURES:
            if (value := getattr(outcome.result, name)) is not None:
                SubElement(properties, "property", name=name, value=str(value))
    if outcome.exit_code:
        kind, message = _cause(outcome)
        body = SubElement(case, "failure" if outcome.exit_code == FAILED else "error", type=kind)
        body.set("message", printable(message))
    else:
        body = SubElement(case, "system-out")
    body.text = text.render([outcome], verbose=True)
    return case


def _cause(outcome: Outcome) -> tuple[str, str]:
    if outcome.error or not outcome.result:
        return "error", outcome.problem.replace("\n", " ")
    if outcome.comparison and not outcome.result.exit_code(strict=outcome.strict):
        return "growth", facts.growth_sentence(outcome.comparison)
    return outcome.status, outcome.result.reason
