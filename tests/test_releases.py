"""Installing replaces none of the user's libraries, and one that is too old is named when the check fails."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from analysis import scripted, toy

from oomcheck import releases
from oomcheck.config import load_config
from oomcheck.worker.client import Tracer

PRETEND = "import sys, types\nsys.modules[{0!r}] = types.SimpleNamespace(__name__={0!r}, __version__={1!r})\n"


def test_the_package_asks_for_no_release_of_the_users_libraries():
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    assert re.findall(r'"((?:torch|transformers|peft|numpy)(?:[<>=~!][^"]*)?)"', text) == [
        "torch",
        "numpy",
        "transformers",
        "peft",
    ]


@pytest.mark.parametrize(("release", "old"), [("2.5.1+cu124", True), ("2.6.0a0+git", False), ("2.10.1", False)])
def test_releases_are_compared_as_numbers(monkeypatch, release, old):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=release))
    assert ("torch" in releases.too_old()) == old


def checked(folder, code, entry=scripted.ENTRY):
    with Tracer(entry=entry) as tracer:
        return toy.check(load_config(scripted.write_job(folder, code)), source=tracer)


def test_a_torch_that_the_tracer_cannot_start_on_is_named(tmp_path, monkeypatch):
    (tmp_path / "old.py").write_text(PRETEND.format("torch", "2.2.2") + "sys.modules['torch'].accelerator")
    monkeypatch.syspath_prepend(tmp_path)
    result = checked(tmp_path, "", "old:trace_job")
    assert result.verdict == "unknown"
    assert "torch 2.2.2" in result.advice
    assert "'torch>=2.6'" in result.advice


@pytest.mark.parametrize(
    "line", ["from oomcheck.patching import require; require(sys.modules['transformers'], 'Cache')", "raise TypeError"]
)
def test_an_old_library_is_named_when_a_pass_fails(tmp_path, line):
    result = checked(tmp_path, PRETEND.format("transformers", "4.37.2") + line)
    assert "transformers 4.37.2" in result.advice
    assert "'transformers>=4.52'" in result.advice


def test_an_old_library_that_works_gives_an_answer_and_a_warning(tmp_path):
    result = checked(tmp_path, PRETEND.format("transformers", "4.51.3") + "def build():\n    return {}\n")
    assert result.verdict != "unknown"
    assert any("transformers 4.51.3 is older" in sentence for sentence in result.assumptions)
