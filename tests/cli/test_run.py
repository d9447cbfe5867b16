import json
import os
import pickle
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from oomcheck import __version__, api


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("fits.yaml --strict", 0),
        ("tight.yaml", 0),
        ("tight.yaml --strict", 1),
        ("oom.yaml", 1),
        ("bad.yaml", 2),
        ("unknown.yaml", 3),
        ("fits.yaml unknown.yaml", 3),
        ("unknown.yaml oom.yaml fits.yaml", 1),
        ("oom.yaml bad.yaml unknown.yaml", 2),
    ],
)
def test_the_worst_exit_code_wins(cli, arguments, code):
    assert cli("run", "--no-search", "--no-remedies", *arguments.split()).code == code


def test_json_is_the_result_of_the_python_api(cli):
    assert cli("run", "oom.yaml", "--format", "json").json == api.check("oom.yaml").to_dict()


def test_a_bad_config_does_not_hide_the_others(cli):
    ran = cli("run", "bad.yaml", "fits.yaml", "--format", "json")
    bad, good = ran.json["results"]
    assert (bad["verdict"], bad["error"]["line"], good["verdict"], ran.json["exit_code"]) == (None, 2, "fits", 2)
    assert "bad.yaml:2" in ran.err and "batch_size" in ran.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("missing.yaml", "no such config"),
        ("fits.yaml --format yaml", "--format"),
        ("fits.yaml --gpu nonesuch", "nonesuch"),
        ("fits.yaml --batch-size 0", "batch_size"),
        ("fits.yaml --set batch_size", "not an assignment"),
        ("fits.yaml --max-growth 5%", "--baseline"),
        ("fits.yaml --baseline oom.yaml", "not JSON"),
        ("fits.yaml --also pdf=a.pdf", "FORMAT=FILE"),
        ("fits.yaml --output nowhere/a.json", "does not exist"),
        ("fits.yaml --output .", "folder"),
        ("fits.yaml --output fits.yaml", "overwrite"),
        ("fits.yaml oom.yaml --snapshot a.pickle", "one config"),
    ],
)
def test_bad_input_gets_a_message_and_no_report(cli, arguments, said):
    ran = cli("run", *arguments.split())
    assert (ran.code, ran.out) == (2, "")
    assert said in ran.err and "Traceback" not in ran.err


@pytest.mark.parametrize("command", ["run", "explain"])
@pytest.mark.parametrize("error", [KeyError("x"), EOFError(), SystemExit(1), SystemExit(0)])
def test_a_fault_is_neither_a_pass_nor_an_overflow(cli, monkeypatch, command, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(api, "check", fail)
    ran = cli(command, "fits.yaml")
    assert ran.code == 4 and "fault in oomcheck" in ran.err


def test_printed_remedies_cure_the_job_when_added_to_the_command(cli):
    command = ["run", "fits.yaml", "--batch-size", "64", "--gpu", "a100-80gb"]
    flags = [line for line in cli(*command).out.splitlines() if line.lstrip().startswith("--set")]
    assert len(flags) > 1
    for line in flags:
        assert cli(*command, "--no-search", *shlex.split(line, comments=True)).out.startswith("FITS")


def test_searches_and_remedies_can_be_skipped(cli):
    report = cli("run", "oom.yaml", "-f", "json", "--no-search", "--no-remedies").json
    assert (report["max_safe_batch_size"], report["remedies"]) == (None, [])


def test_files_take_their_format_from_their_name(cli):
    ran = cli("run", "fits.yaml", "--output", "a.json", "--also", "html=b", "--also", "text=c")
    assert ran.out == "" and "FITS" in ran.err
    assert json.loads(Path("a.json").read_text())["verdict"] == "fits"
    assert "<svg" in Path("b").read_text() and Path("c").read_text().startswith("FITS")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(cli, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("a.json").write_text("old")
    before = set(os.listdir())
    assert cli("run", "bad.yaml", "--output", "a.json").code == 2
    monkeypatch.setattr(os, "fsync", full)
    ran = cli("run", "fits.yaml", "--output", "a.json")
    assert ran.code == 2 and "No space" in ran.err
    assert Path("a.json").read_text() == "old" and set(os.listdir()) == before


def test_growth_is_shown_by_module_and_can_fail_the_run(cli):
    cli("run", "fits.yaml", "tight.yaml", "--output", "old.json")
    wider = ["run", "fits.yaml", "--baseline", "old.json", "--set", "model.args.width=200000"]
    shown = cli(*wider)
    assert shown.code == 0 and "grew by" in shown.out and "layers.* +" in shown.out
    failed = cli(*wider, "--max-growth", "5%", "--format", "json")
    assert (failed.code, failed.json["verdict"], failed.json["baseline"]["exceeded"]) == (1, "fits", True)
    assert cli(*wider[:4], "--max-growth", "0").code == 0


def test_a_config_missing_from_the_baseline_is_reported_but_does_not_pass(cli):
    cli("run", "oom.yaml", "tight.yaml", "--output", "old.json")
    ran = cli("run", "fits.yaml", "--baseline", "old.json")
    assert ran.code == 2 and ran.out.startswith("FITS") and "no report of this config" in ran.err


def test_the_snapshot_is_a_pickle_of_segments_and_events(cli):
    report = cli("run", "fits.yaml", "--snapshot", "step.pickle", "-f", "json").json
    snapshot = pickle.loads(Path("step.pickle").read_bytes())
    assert 0 < sum(segment["total_size"] for segment in snapshot["segments"]) <= report["peak_reserved_bytes"]
    assert any(event["action"] == "alloc" for event in snapshot["device_traces"][0])


def test_ci_gets_its_reports_when_every_config_is_bad(cli):
    assert cli("run", "bad.yaml", "missing.yaml", "--also", "junit=a.xml", "--also", "markdown=a.md").code == 2
    suite = ElementTree.parse("a.xml").getroot()[0]
    assert suite.get("errors") == "2" and "batchsize" in suite.find("testcase/error").get("message")
    assert "no such config" in Path("a.md").read_text()


@pytest.mark.parametrize("arguments", [["a\n::error::b.yaml"], ["::error::c.yaml"], ["fits.yaml", "--x\n::error::d"]])
def test_an_argument_starts_no_line_with_a_mark_of_github(cli, arguments):
    ran = cli("run", *arguments, "fits.yaml", "-o", "a.txt")
    assert ran.code == 2 and "error::" in ran.err and not re.search(r"^\s*::", ran.err, re.MULTILINE)


def test_version(cli):
    assert cli("--version") == (0, f"oomcheck {__version__}\n", "")
