"""`init` and `run` on the files that people have before they have a config."""

import shlex
from pathlib import Path

import pytest

from oomcheck.config import load_config

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--eval-batch-size", type=int, default=99)
parser.add_argument("-b", "--batch-size", type=int, default=24)
parser.add_argument("--arch", required=True)
loss.backward()
"""
RECIPES = {
    "qlora.yml": (
        "base_model: org/m\nsequence_len: 2048\nmicro_batch_size: 2\nlora_r:\n",
        "an axolotl config",
        "python -m axolotl.cli.train qlora.yml",
    ),
    "my sft.yaml": (
        "### model\nmodel_name_or_path: org/m\nstage: sft\ndataset: a,b\n",
        "a LLaMA-Factory config",
        "llamafactory-cli train 'my sft.yaml'",
    ),
    "a.yaml": ("model_name_or_path: org/m\ndataset_name: org/d\n", "a TRL config", "trl sft --config a.yaml"),
    "b.yaml": (
        "model_name_or_path: org/m\ndataset_name: org/d\nbeta: 0.1\n",
        "a TRL config",
        "trl dpo --config b.yaml",
    ),
    "OLD.PY": (SCRIPT, "a script", "python OLD.PY"),
    "train.py": (SCRIPT, "a script", "python train.py"),
}


@pytest.fixture(autouse=True)
def files(project):
    for name, (text, _, _) in RECIPES.items():
        Path(name).write_text(text)


def written(cli, *arguments, path="oomcheck.yaml"):
    ran = cli("init", "--no-check", "--gpu", "t4", "-o", path, *arguments)
    assert ran.code == 0, ran.err
    return load_config(path).settings


@pytest.mark.parametrize("name", RECIPES)
def test_init_writes_the_command_and_run_gives_it(cli, name):
    _, what, command = RECIPES[name]
    settings = written(cli, name)
    assert (settings.command, settings.given_batch_size, settings.gpu.name) == (command, None, "t4")
    ran = cli("run", name)
    assert ran.code == 2 and f"this is {what}," in ran.err and f" -- {command}\n" in ran.err


def test_a_scripts_own_flags_are_named(cli):
    written(cli, "train.py")
    text = Path("oomcheck.yaml").read_text()
    assert "requires data --arch" in text and "`--batch-size {batch_size}`" in text and "# batch_size: 24" in text


def test_a_whole_command_keeps_its_words_and_its_folder(cli, project):
    Path("jobs").mkdir()
    words = ["python", "train.py", "--name", "a: #b", "--bs", "{batch_size}"]
    settings = written(cli, "-b", "4", "--", *words, path="jobs/a.yaml")
    assert (shlex.split(settings.command), settings.batch_size) == (words, 4)
    assert Path(settings.folder).resolve() == project.resolve()


@pytest.mark.parametrize(
    ("arguments", "text", "said"),
    [
        ("init x.py", "def (", "x.py:1: this is not valid Python"),
        ("init x.yaml", "lr: 3", "oomcheck init -- python"),
        ("init x.json", '{"model_type": "gpt2"}', "name the folder"),
        ("init x.yaml", "command: python train.py", "a config already"),
        ("init x.sh", "python train.py", "shell script"),
        ("init x.py --arg a=1", "main()", "are for a model"),
        ("run x.sh", "python train.py", "shell script"),
        ("run x.yaml", "distributed_type: FSDP", "accelerate launch --config_file x.yaml"),
        ("run x.json", '{"zero_optimization": {"stage": 2}}', "DeepSpeed's config"),
    ],
)
def test_other_files_are_told_apart(cli, arguments, text, said):
    Path(arguments.split()[1]).write_text(text)
    ran = cli(*arguments.split())
    assert ran.code == 2 and said in ran.err and not Path("oomcheck.yaml").exists()


def test_a_command_without_its_dashes_gets_them(cli):
    ran = cli("run", "--gpu", "t4", "python", "train.py", "--lr", "3")
    assert ran.code == 2 and "`oomcheck run --gpu t4 -- python train.py --lr 3`" in ran.err


@pytest.mark.parametrize("command", ["run", "explain", "sweep", "verify"])
@pytest.mark.parametrize("file", ["train.py", "a.yaml"])
def test_a_report_never_replaces_a_file_of_the_command(cli, command, file):
    ran = cli(command, "-o", file, "--", "python", "train.py", "--config=a.yaml")
    assert ran.code == 2 and "overwrite" in ran.err and Path(file).read_text() == RECIPES[file][0]
