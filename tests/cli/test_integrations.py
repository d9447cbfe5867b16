"""Runs the action's script as a runner would, and the hook's entry as pre-commit would."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.usefixtures("installed")
ROOT = Path(__file__).parents[2]


def run_action(**given):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: given.get(name, spec["default"]) for name, spec in action["inputs"].items()}
    step = next(step for step in action["runs"]["steps"] if step.get("id") == "check")
    env = {name: inputs[re.fullmatch(r"\${{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()}
    env |= {"RUNNER_TEMP": os.getcwd(), "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
    ran = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step["run"]], env={**os.environ, **env}, capture_output=True, text=True
    )
    outputs = dict(line.split("=", 1) for line in Path("outputs").read_text().splitlines())
    assert outputs.keys() == action["outputs"].keys()
    return ran, outputs


def test_the_action_annotates_summarises_and_fails_on_an_overflow():
    Path("fits.yaml").rename("my job.yaml")
    ran, outputs = run_action(configs="my job.yaml\noo*.yaml tight.yaml\n", args="--no-search --no-remedies")
    assert (ran.returncode, outputs["exit-code"]) == (1, "1")
    heads = [line.partition(",")[0] for line in ran.stdout.splitlines()]
    assert heads == ["::notice file=my job.yaml", "::error file=oom.yaml", "::warning file=tight.yaml"]
    assert "oom: oom.yaml" in Path("summary").read_text() and "<svg" in Path(outputs["html"]).read_text()
    assert len(json.loads(Path(outputs["json"]).read_text())["results"]) == 3


def test_the_action_passes_and_then_gates_on_its_own_report():
    ran, outputs = run_action(configs="fits.yaml", gpu="h100", strict="true")
    assert ran.returncode == 0 and "H100" in ran.stdout
    ran, _ = run_action(configs="fits.yaml", args="-b 20", baseline=outputs["json"], **{"max-growth": "5%"})
    assert ran.returncode == 1 and "more than --max-growth allows" in ran.stdout


def test_the_hook_checks_the_changed_configs_and_no_other_yaml():
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    ((entry, pattern),) = {(hook["entry"], hook["files"]) for hook in hooks}
    Path("fits.yaml").rename("oomcheck.yaml")
    Path("oom.yaml").rename("large.oomcheck.yaml")
    for changed, code in ((["oomcheck.yaml", "bad.yaml"], 0), (["oomcheck.yaml", "large.oomcheck.yaml"], 1)):
        matching = [name for name in changed if re.search(pattern, name)]
        assert subprocess.run([*shlex.split(entry), *matching], capture_output=True).returncode == code
