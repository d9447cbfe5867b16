import re
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from analysis import toy
from markdown_it import MarkdownIt

from oomcheck.config import parse_assignment
from oomcheck.errors import InputError
from oomcheck.report import explain, github, html, junit, markdown, text
from oomcheck.report.outcome import Outcome
from oomcheck.report.screen import Screen
from oomcheck.report.wording import set_flags
from oomcheck.units import format_bytes

ODD = "<b id=odd>*a*|`b`[c](d)&amp;]]>$x 100%,\x1b[2J\n::error::"


def checked(overrides=None, **args):
    return toy.check(toy.config(overrides, **args), search=True, remedies=True, details=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("lengths"), [*range(20, 100), 900]
    return {
        "sorted": checked(toy.lengths(folder, [*values, *range(100, 107)], sampler="sorted")),
        "shuffled": checked(toy.lengths(folder, values)),
        "dynamic": checked(toy.lengths(folder, values[:-1], sampler="dynamic", budget=9000, buckets=3)),
        "leak": checked(leak=8 * toy.MIB),
        "setup": checked(weights=400 * toy.MIB),
        "doubt": checked(doubts=["A kernel was skipped."]),
        "fits": checked({"gpu.memory": None}),
        "unknown": checked(refuses_batch=8),
    }


@pytest.fixture(scope="module")
def odd(results):
    """An outcome with markup wherever a user's files can put a name."""
    result = results["sorted"]
    details = result.details
    named = replace(
        result,
        reason=ODD,
        notes=[ODD],
        assumptions=[ODD],
        failure=replace(result.failure, module=ODD, line=ODD, sample_ids=[ODD]),
        remedies=[replace(result.remedies[0], description=ODD, set={"key": ODD})],
        safe_length=replace(result.safe_length, dim=ODD),
        details=replace(
            details,
            module_tree=replace(details.module_tree, children=[replace(details.module_tree.children[0], name=ODD)]),
            largest_tensors=[replace(details.largest_tensors[0], module=ODD)],
            histograms=[replace(details.histograms[0], dim=ODD)],
        ),
    )
    return [Outcome(ODD, named), Outcome(ODD, error=InputError(ODD, "```\n" + ODD, file=ODD, line=3))]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_an_overflow_is_told_on_one_screen(results):
    result = results["sorted"]
    report = text.render([Outcome("job.yaml", result)])
    assert len(report.splitlines()) <= 48
    for expected in (
        f"{format_bytes(result.need_bytes)} of 1.00 GiB",
        f"{format_bytes(result.nvidia_smi_bytes)} in nvidia-smi",
        "epoch 1, step 11, 91% into the run",
        "clip80",
        f"up to {result.max_safe_batch_size}\n",
        "leaves out 1 sample",
        "--set dims.frames.drop_above=",
        "The model is a toy.",
    ):
        assert expected in report
    assert re.search(r"loss .* f32\[8, 900\]", report)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dynamic", r"Safe buckets +batch size by longest frames: \d+: \d+"),
        ("leak", r"Leak +8.00 MiB for each update, from head, toy.py:7; the card is full at step \d+"),
        ("setup", r"Fails at +set-up\n"),
        ("doubt", r"none is certain(.|\n)*! A kernel was skipped"),
        ("fits", r"Smallest card"),
        ("unknown", r"toy.py:3 cannot take this batch.\n\nUse another."),
    ],
)
def test_each_kind_of_result_has_its_lines(results, name, expected):
    assert re.search(expected, text.render([Outcome(name, results[name])]))


def test_text_wraps_to_a_narrow_terminal_but_flags_stay_whole(results):
    lines = text.render([Outcome(*pair) for pair in results.items()], Screen(60)).splitlines()
    assert all(len(line) <= 60 for line in lines if "--set" not in line)


def test_assumptions_that_are_cut_are_counted(results):
    outcome = Outcome("a", replace(results["fits"], assumptions=[f"Guess {number}." for number in range(9)]))
    assert "5 more" in text.render([outcome]) and "Guess 8." in text.render([outcome], verbose=True)


@pytest.mark.parametrize("value", [8, 0.5, True, None, "bf16-mixed", "3090", "null", "a b", ["A", "B"], {"r": 8}, ODD])
def test_flags_read_back_as_the_same_value(value):
    flag, assignment = shlex.split(set_flags({"a.b": value}))
    assert (flag, parse_assignment(assignment)) == ("--set", ("a.b", value))


def test_junit_tells_failures_from_errors(results):
    outcomes = [
        *(Outcome(name, results[name]) for name in ("fits", "sorted", "unknown")),
        Outcome("a", error=KeyError()),
    ]
    suite = ElementTree.fromstring(junit.render(outcomes))[0]
    assert [suite.get(total) for total in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert [case[-1].tag for case in suite] == ["system-out", "failure", "error", "error"]


def test_the_page_has_its_pictures_and_loads_nothing(results):
    page = Page(html.render([Outcome("job.yaml", results["sorted"])]))
    assert page.tags.count("svg") == 3
    limit = results["sorted"].safe_length.length
    for expected in ("capacity 1.00 GiB", "fails at step 11", f"safe up to {limit}", "layers", "--set batch_size="):
        assert expected in page.text
    assert "script" not in page.tags and not {"src", "href"} & dict(page.attributes).keys()
    assert "url(" not in page.text and "@import" not in page.text


@pytest.mark.parametrize("report", [text, markdown, junit, github, html])
def test_every_format_takes_every_kind_of_result(results, report):
    written = report.render([Outcome(f"{name}.yaml", result) for name, result in results.items()])
    assert all(f"{name}.yaml" in written for name in results) and not re.search(r"\bNone\b(?! of)|\bnan\b", written)


@pytest.mark.parametrize(
    "render", [html.render, lambda outcomes: MarkdownIt().enable("table").render(markdown.render(outcomes))]
)
def test_names_stay_text_in_html_and_markdown(odd, render):
    page = Page(render(odd))
    assert ("id", "odd") not in page.attributes and ("href", "d") not in page.attributes and "em" not in page.tags
    assert page.text.count(ODD.partition("\x1b")[0]) >= 10


def test_names_stay_text_in_xml_annotations_and_terminals(odd):
    assert ElementTree.fromstring(junit.render(odd))[0][0].get("name").startswith(ODD.partition("\x1b")[0])
    lines = github.render(odd).splitlines()
    assert len(lines) == 2 and all(re.match(r"::error file=[^,:]+,line=\d,title=[^,:]+::", line) for line in lines)
    assert "100%25%2C" in lines[0] and ",line=3," in lines[1]
    assert "\x1b" not in text.render(odd) + explain.render(odd[0], Screen(), depth=3, top=3, everything=False)
