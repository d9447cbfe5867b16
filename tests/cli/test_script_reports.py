"""Every command and format on a real script. It is traced once, and the rest comes from the cache."""

import json
import re
from pathlib import Path

import pytest

from oomcheck.config.references import import_file
from oomcheck.errors import TraceError
from oomcheck.locations import PACKAGE
from oomcheck.run import stops

SCRIPT = """
import torch
from torch import nn

class Net(nn.Sequential):
    pass

def pad(lengths):
    return torch.zeros(len(lengths), max(lengths), 8)

print("::error::" + "HELLO".lower(), "from the script")
model = Net(nn.Linear(8, 4096), nn.ReLU(), nn.Linear(4096, 8)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.utils.data.DataLoader(range(1, 641), batch_size=32, collate_fn=pad):
    model(x.cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
COMMAND = ["--", "python", "train.py"]
CARD = "gtx-1650"
"""The smallest, so that the remedy of a larger card needs no second trace."""
SMALL = ["--gpu", CARD, "--set", "gpu.memory=1GiB", "--set", "gpu.overhead=200MiB"]
SEEN = ("own loop: Net; fp32 weights; AdamW", "20 batches of 32, length 32 to 640", "no evaluation")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "train.py").write_text(SCRIPT)
    return folder


@pytest.fixture
def run(real_cli, folder, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("OOMCHECK_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "script-reports-cache"))

    def run(command, *flags):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)  # libraries read it, so it would make the trace stale
        return real_cli(command, "--unguarded", *flags, *COMMAND)

    return run


@pytest.mark.parametrize("format", ["text", "markdown", "html", "github", "junit", "json"])
def test_a_format_has_the_loop_and_the_suggestions_and_the_output_only_on_request(run, format):
    ran = run("run", *SMALL, "-f", format)
    said = " ".join(ran.out.split())
    assert ran.code == 1 and all(line in said for line in SEEN) and "to save" in said
    assert format == "json" or "not checked" in said
    assert "hello" not in ran.out + ran.err
    verbose = run("run", *SMALL, "-v", "-f", format).out
    assert "hello from the script" in verbose
    assert len(re.findall(r"^\s*::", verbose, re.MULTILINE)) == (format == "github")


def test_an_overflow_fits_the_screen_and_names_its_cure(run):
    report = run("run", *SMALL).out
    assert len(report.splitlines()) <= 24 and "Use batch size" in report and "in train.py" in report


def test_a_smaller_batch_is_replayed_from_the_same_trace(run):
    cured = run("run", *SMALL, "-b", "8")
    assert cured.out.startswith("FITS") and "replayed at batch" in cured.out


def test_fit_prints_the_command_alone_and_writes_the_patch_only_where_told(run, tmp_path):
    refused = run("fit", *SMALL)
    assert (refused.code, refused.out) == (1, "") and "--patch FILE" in refused.err
    ran = run("fit", *SMALL, "--patch", str(tmp_path / "cure.diff"))
    assert (ran.code, ran.out) == (0, "python train.py\n") and "changes what is learned" in ran.err
    diff = (tmp_path / "cure.diff").read_text()
    assert re.search(r"^-for x .*batch_size=32.*\n\+for x .*batch_size=\d+,", diff, re.MULTILINE)
    assert Path("train.py").read_text() == SCRIPT
    assert run("run", *SMALL, "--set", f"patch={json.dumps(diff)}").out.startswith("FITS")


def test_fit_leaves_a_command_that_fits_as_it_is(run):
    ran = run("fit", "--gpu", CARD)
    assert (ran.code, ran.out) == (0, "python train.py\n")


def test_the_annotation_stands_at_the_line_that_fails(run):
    assert re.match(r"::error file=train.py,line=15,", run("run", *SMALL, "-f", "github").out)
    assert run("run", "--gpu", CARD, "-f", "github").out.startswith("::notice title=oomcheck%3A fits::")


def test_the_page_counts_batches_and_has_its_pictures(run):
    page = run("run", *SMALL, "-f", "html").out
    assert page.count("<svg") == 3 and ">20 batches<" in page and "fails at step" in page


def test_explain_and_sweep_take_a_command(run):
    explained = run("explain", "--gpu", CARD).out
    assert SEEN[0] in explained and "float32[32, 640, 4096]" in explained and "× batch × length" in explained
    [row] = run("sweep", "--gpu", CARD, "-f", "json").json["rows"]
    assert row["max_safe_batch_size"] == run("run", "--gpu", CARD, "-f", "json").json["max_safe_batch_size"] > 32


def test_a_baseline_knows_a_command_by_its_words(run):
    old = run("run", "--gpu", CARD, "--no-search", "-f", "json").json
    other = {**old, "command": "python other.py", "peak_allocated_bytes": 1}
    gate = ["--gpu", CARD, "--no-search", "--baseline", "old.json", "--max-growth", "5%"]
    Path("old.json").write_text(json.dumps({"results": [other, old]}))
    assert (run("run", *gate).code, run("run", *gate, "-b", "64").code) == (0, 1)
    Path("old.json").write_text(json.dumps({"results": [other, other]}))
    assert "no report of this command" in run("run", *gate).err


def test_a_module_that_is_missing_is_named_and_a_traceback_starts_in_the_script(capsys):
    error = SystemExit("python: Error while finding module specification (ModuleNotFoundError: No module named 'ax')")
    assert stops._cause(error, TraceError("")).reason == "The command needs `ax`, which is not installed."
    Path("raises.py").write_text("raise ValueError('no data')")
    with pytest.raises(ValueError) as raised:
        import_file("raises.py")
    raised.value.__traceback__ = raised.value.__traceback__.tb_next  # this test's own frame
    stops.print_traceback(raised.value)
    printed = capsys.readouterr().err
    assert "raises.py" in printed and "no data" in printed and PACKAGE not in printed
