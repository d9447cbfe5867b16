"""What has been released goes on working. Additions pass; a removal, a rename or a changed type fails."""

import contextlib
import json
import os
import re

import pytest
from checking import checked, shared_tracer
from released import surface
from released.surface import RUNS, breaks, pinned

import oomcheck
from oomcheck.cli import main
from oomcheck.cuda.rules import TORCH


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return surface.Project(tmp_path_factory.mktemp("released"))


def test_the_python_names_keep_their_arguments_and_fields():
    assert breaks(pinned("python-api"), surface.python_api()) == []


def test_the_commands_keep_their_flags(project):
    assert breaks(pinned("command-line"), surface.command_line(project)) == []


def test_the_config_keys_keep_their_defaults_and_choices(project):
    assert breaks(pinned("config-keys"), surface.config_keys(project)) == []


def test_the_hugging_face_tasks_keep_their_names():
    """The schema does not list these, but the advice on a name that is near none of them does."""
    with pytest.raises(oomcheck.InputError) as raised:
        checked("llama.yaml", {"model.task": "zzzz"})
    assert set(pinned("tasks")) <= set(re.findall(r"[\w-]+", raised.value.remedy))


def test_the_cards_keep_their_names(project):
    assert breaks(pinned("cards"), surface.cards(project)) == []


def test_the_json_fields_keep_their_types(project):
    assert breaks(pinned("json-fields"), surface.json_fields(project)) == []


def test_the_rows_of_a_sweep_have_their_json_fields_as_attributes(project, monkeypatch):
    monkeypatch.setattr("oomcheck.api.Tracer", lambda *_, **__: contextlib.nullcontext(shared_tracer(False, False)))
    [row] = oomcheck.sweep(project.folder / "fits.yaml", ["t4"])
    names = {path.split(".")[2] for path in pinned("json-fields") if path.startswith("sweep.rows[].")}
    assert {name for name in names if hasattr(row, name)} == names != set()


@pytest.mark.parametrize(("name", "code"), [("fits", 0), ("oom", 1), ("unknown", 3)])
def test_a_verdict_keeps_its_name_and_exit_code(project, name, code):
    assert project.report(name)["verdict"] == name
    assert project.report(name)["schema_version"] == 1
    assert project.run(f"{RUNS[name]} --format json").returncode == code


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("run tight.yaml --no-search --no-remedies", 0),
        ("run tight.yaml --no-search --no-remedies --strict", 1),
        ("run fits.yaml oom.yaml --no-search --no-remedies", 1),
        ("run oom.yaml bad.yaml --no-search --no-remedies", 2),
        ("run bad.yaml", 2),
        ("run fits.yaml --no-such-flag", 2),
        (f"{RUNS['explain']} --format json", 0),
        (f"{RUNS['sweep']} --format json", 0),
        ("explain bad.yaml", 2),
        ("--version", 0),
    ],
)
def test_a_command_keeps_its_exit_code(project, arguments, code):
    done = project.run(arguments)
    assert done.returncode == code, done.stderr


def test_a_fault_of_our_own_exits_with_4(project, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError

    monkeypatch.setattr(f"{oomcheck.check.__module__}.check", fail)
    with pytest.raises(SystemExit) as stop:
        main(["run", str(project.folder / "fits.yaml")])
    assert stop.value.code == 4


def test_a_closed_pipe_exits_with_141(project):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        assert project.start("gpus", stdout=closed).returncode == 141


def test_a_released_baseline_opens(project):
    old, report = json.loads((project.folder / "baseline.json").read_text()), project.report("baseline")
    assert report["baseline"]["peak"]["before"] == old["peak_allocated_bytes"]
    assert report["baseline"]["peak"]["after"] == report["peak_allocated_bytes"] > old["peak_allocated_bytes"]
    grown = {difference["name"]: difference["before"] for difference in report["baseline"]["categories"]}
    assert grown["activations"] == old["breakdown"]["activations"]


@pytest.mark.parametrize("baseline", ["baseline.json", "baseline-41aaaa2.json"])
@pytest.mark.parametrize(("batch_size", "code"), [(8, 0), (16, 1)])
def test_a_released_baseline_gates_growth(project, baseline, batch_size, code):
    done = project.run(f"run fits.yaml -b {batch_size} --no-search --baseline {baseline} --max-growth 5%")
    assert done.returncode == code, done.stderr


SIZE = {"required": False, "default": 1, "accepts": ["auto", {"type": "integer", "minimum": 1, "maximum": 9}]}


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ({"f size": SIZE, "f more": {"required": False}}, False),
        ({"f size": SIZE, "g": {}, "g first": {"required": True}}, False),
        ({"f size": {**SIZE, "accepts": ["auto", "all", {"type": "integer", "minimum": 0}]}}, False),
        ({}, True),
        ({"f count": SIZE}, True),
        ({"f size": SIZE, "f more": {"required": True}}, True),
        ({"f size": {**SIZE, "required": True}}, True),
        ({"f size": {**SIZE, "default": 2}}, True),
        ({"f size": {**SIZE, "accepts": [{"type": "integer"}]}}, True),
        ({"f size": {**SIZE, "accepts": ["auto", {"type": "string"}]}}, True),
        ({"f size": {**SIZE, "accepts": ["auto", {"type": "integer", "maximum": 8}]}}, True),
    ],
)
def test_only_additions_pass_the_comparison(now, broken):
    assert bool(breaks({"f": {}, "f size": SIZE}, {"f": {}, **now})) == broken


@pytest.mark.skipif(not (2, 12) <= TORCH < (2, 15), reason="other releases keep other workspaces for cuBLAS")
def test_a_released_config_of_a_script_is_held_against_its_own_baseline(project):
    done = project.start("run script-41aaaa2.yaml --no-search --baseline script-41aaaa2.json --max-growth 1% -f json")
    assert done.returncode == 0, done.stderr
    peaks = json.loads(done.stdout)["baseline"]["peak"]
    assert peaks["after"] == pytest.approx(peaks["before"], rel=0.01)
