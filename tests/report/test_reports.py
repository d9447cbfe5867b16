import re
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from analysis import toy
from markdown_it import MarkdownIt

from oomcheck.config import load_config, parse_assignment
from oomcheck.errors import InputError
from oomcheck.report import explain, github, html, json, junit, markdown, text
from oomcheck.report.outcome import Outcome
from oomcheck.report.screen import Screen
from oomcheck.report.wording import set_flags
from oomcheck.units import format_bytes
from oomcheck.worker.client import Tracer
from oomcheck.workloads.model.assumed_loop import assumed_loop

ODD = "<b id=odd>*a*|`b`[c](d)&amp;]]>$x 100%,\x1b[2J\n::error::"


def checked(overrides=None, **args):
    return toy.check(toy.config(overrides, **args), search=True, remedies=True, details=True)


def leaking():
    """The toy has no Python of its own that could keep a tensor."""
    config = toy.config({"model.factory": f"{Path(toy.__file__).with_name('real_models.py')}:Leaky", "model.args": {}})
    config = config.with_overrides({"dims.frames": 4096, "inputs.x.shape": ["batch", "frames", 80]})
    config = config.with_overrides({"loss": "mse", "targets": {"labels": {"shape": ["batch", "frames", 32]}}})
    with Tracer() as tracer:
        return toy.check(config, source=tracer, search=True, remedies=True, details=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("lengths"), [*range(20, 100), 900]
    return {
        "sorted": checked(toy.lengths(folder, [*values, *range(100, 107)], sampler="sorted")),
        "shuffled": checked(toy.lengths(folder, values)),
        "dynamic": checked(toy.lengths(folder, values[:-1], sampler="dynamic", budget=9000, buckets=3)),
        "leak": leaking(),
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


@pytest.mark.parametrize("name", ["sorted", "shuffled", "dynamic", "leak", "setup"])
@pytest.mark.parametrize("width", [80, 100])
def test_an_overflow_is_told_on_one_screen(results, name, width):
    result, screen = results[name], Screen(width)
    report = " ".join(text.render([Outcome("job.yaml", result)], screen).split())
    assert result.verdict == "oom" and screen.height <= 24
    cure = result.remedies[0].description if result.remedies else "Keep `.item()`"
    reason = result.reason.replace(f"{Path.cwd()}/", "")  # paths are shown from the working folder
    assert all(said in report for said in ("OOM", reason, cure, "Safe b", "-v adds"))


def test_a_doubt_is_never_cut_to_fit_the_screen(results):
    doubts = [f"Doubt {number}." for number in range(30)]
    report = text.render([Outcome("job.yaml", replace(results["sorted"], doubts=doubts, assumptions=doubts))])
    assert all(f"! {doubt}" in report for doubt in doubts)


def test_verbose_has_all_of_an_overflow(results):
    result = results["sorted"]
    report = text.render([Outcome("job.yaml", result)], verbose=True)
    assert all(set_flags(remedy.set) in report for remedy in result.remedies)
    for expected in (
        f"{format_bytes(result.need_bytes)} of 1.00 GiB",
        f"{format_bytes(result.peak_allocated_bytes)} allocated (with no limit)",
        "epoch 1, step 11, 91% into the run",
        "clip80",
        f"up to {result.max_safe_batch_size}\n",
        "leaves out 1 sample",
        "--set dims.frames.drop_above=",
        "The model is a toy.",
    ):
        assert expected in report
    assert re.search(r"[Ll]oss .* f32\[8, 900\]", report)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dynamic", r"Safe buckets +batch size by longest frames: \d+: \d+"),
        ("leak", r"Leak +10.00 MiB for each update, from \S*real_models.py:33;\s+the\s+card\s+is\s+full\s+at"),
        ("setup", r"Fails at +set-up\n"),
        ("doubt", r"none is certain(.|\n)*! A kernel was skipped"),
        ("fits", r"Smallest card"),
        ("unknown", r"toy.py:3 cannot take this batch.\n\nUse another."),
    ],
)
def test_each_kind_of_result_has_its_lines(results, name, expected):
    assert re.search(expected, text.render([Outcome(name, results[name])], verbose=True))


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
    assert [case[-1].tag for case in suite.iter("testcase")] == ["system-out", "failure", "error", "error"]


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
    assert (
        ElementTree.fromstring(junit.render(odd)).find(".//testcase").get("name").startswith(ODD.partition("\x1b")[0])
    )
    lines = github.render(odd).splitlines()
    assert len(lines) == 2 and all(re.match(r"::error file=[^,:]+,line=\d,title=[^,:]+::", line) for line in lines)
    assert "100%25%2C" in lines[0] and ",line=3," in lines[1]
    assert "\x1b" not in text.render(odd) + explain.render(odd[0], Screen(), depth=3, top=3, everything=False)


def test_junit_has_only_what_the_schema_of_jenkins_allows(results):
    """The attributes and children are those of junit-10.xsd in the xUnit plugin."""
    totals = {"name", "tests", "failures", "errors"}
    allowed = {
        "testsuites": (totals, {"testsuite"}),
        "testsuite": (totals, {"properties", "testcase"}),
        "properties": (set(), {"property"}),
        "property": ({"name", "value"}, set()),
        "testcase": ({"name", "classname"}, {"failure", "error", "system-out"}),
        "failure": ({"type", "message"}, set()),
        "error": ({"type", "message"}, set()),
        "system-out": (set(), set()),
    }
    root = ElementTree.fromstring(junit.render([Outcome(*pair) for pair in results.items()]))
    for element in root.iter():
        attributes, children = allowed[element.tag]
        assert element.attrib.keys() == attributes and {child.tag for child in element} <= children
    assert root.find(".//property[@name='leak: verdict']").get("value") == "oom"


def test_parts_that_round_to_nothing_have_no_row(results):
    result = replace(results["fits"], breakdown={"parameters": 10**9, "gradients": 0, "loss": 10, "inputs": 10**6})
    for written in (text.render([Outcome("a", result)], verbose=True), markdown.render([Outcome("a", result)])):
        assert not re.search(r"\b(gradients|inputs)\b| 0%", written) and "100%" in written.replace("99.9%", "100%")


@pytest.mark.parametrize("report", [text, markdown, junit, github, html])
@pytest.mark.parametrize("folder", ["/opt/env/lib/python3.11/site-packages/", "C:\\env\\Lib\\site-packages\\"])
def test_paths_inside_site_packages_start_at_the_package(results, report, folder):
    said = f"It stops at {folder}timm.py:3 ({folder}peft.py:4)."
    written = report.render([Outcome("a", replace(results["unknown"], reason=said, advice=f"    {said}"))])
    assert "at timm.py:3 (peft.py:4)" in written and "packages" not in written


@pytest.mark.parametrize("report", [text, markdown, junit, html])
def test_no_line_starts_as_a_command_of_github(results, report):
    marks = "::error::a\n  ::stop-commands::b ##[error]c " + "::x " * 60
    result = replace(results["unknown"], reason="::warning::" + marks, advice=marks)
    written = report.render([Outcome("::a", result), Outcome("::b", error=InputError(marks, marks))])
    assert "stop-commands" in written and not re.search(r"^\s*::|##\[", written, re.MULTILINE)


@pytest.mark.parametrize("report", [text, markdown, junit, github, html, json])
@pytest.mark.parametrize("name", ["fits", "sorted"])
def test_every_format_states_the_loop_that_was_assumed(results, report, name):
    written = " ".join(report.render([Outcome("a", results[name])]).split())
    assert all(said in written for said in ("fp32 weights", "adamw", "padd", "no evaluation"))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"training.precision": "bf16"}, "bf16 weights, no autocast (the Trainer's bf16=True is bf16-mixed)"),
        ({"training.precision": "bf16-mixed"}, "fp32 weights, autocast to bf16;"),
        ({"training.precision": "bf16-mixed", "model.dtype": "bfloat16"}, "bf16 weights, autocast to bf16;"),
        ({"optimizer": "sgd", "training.gradient_accumulation": 4}, "sgd after every 4 batches"),
        ({}, "no padding (frames 64 in every sample)"),
        ({"inputs.mask": {"mask_of": "frames"}}, "every batch padded to frames 64, with a mask"),
        ({"evaluation": {"every": 50, "keep_outputs": True}}, "every 50 steps at batch 8, keeping the outputs"),
    ],
)
def test_the_assumed_loop_follows_the_config(overrides, said):
    assert said in "\n".join(assumed_loop(toy.config(overrides).settings, ""))


@pytest.mark.parametrize(
    ("padded", "said"), [(None, "padded or not, whichever needs more"), (True, "padded, with"), (False, "no padding")]
)
def test_a_tasks_own_inputs_are_padded_as_the_config_says(padded, said):
    job = {"model": {"huggingface": "org/m", "task": "causal-lm"}, "dims": {"tokens": 8}}
    assert assumed_loop(load_config(job, {"training.padded": padded}).settings, "")[1].startswith(said)


def test_a_factory_that_casts_its_own_weights_is_believed():
    assert assumed_loop(toy.config().settings, "bfloat16")[0].startswith("bf16 weights")


def test_the_chart_stays_under_the_capacity_until_the_failure(tmp_path):
    result = checked(toy.lengths(tmp_path, range(20, 1000, 2), sampler="sorted"))
    drawn, unlimited = result.details.card_timeline, result.details.run_timeline
    assert any(point.reserved_bytes > result.capacity_bytes for point in unlimited if point.step < result.failure.step)
    assert max(point.reserved_bytes for point in drawn) <= result.capacity_bytes
    assert drawn[-1].step == result.failure.step and drawn[-2].releases > 0
    page = html.render([Outcome("a", result)])
    capacity = float(re.search(r'class="limit" style="top:([\d.]+)%', page)[1]) * 10
    line = re.search(r'<polyline points="([^"]+)" class="reserved"', page)[1].split()
    assert len(line) == len(drawn) and all(float(point.split(",")[1]) >= capacity - 0.1 for point in line)
    assert 'class="release"' in page and "would be needed" in page


def test_a_result_prints_on_one_line(results):
    assert all(len(repr(result)) <= 80 and "\n" not in repr(result) for result in results.values())
    assert len(repr(replace(results["unknown"], reason="Long.\n" * 99))) <= 80
    assert re.fullmatch(r"<Result oom, .* of 1.00 GiB, fails at step 11, safe batch \d+>", repr(results["sorted"]))


def test_a_formula_claims_no_range_in_a_size_that_the_trace_never_saw():
    ranges = checked({"dims.unused": 7}).details.formula.ranges
    assert ranges["unused"] == (7, 7) and ranges["batch"][0] < 8 < ranges["batch"][1]
