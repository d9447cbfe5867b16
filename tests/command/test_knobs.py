"""Turning a knob changes that value alone, whatever the text around it."""

import json

import pytest
import yaml

from oomcheck.config.settings import Settings
from oomcheck.trace.script import Sources
from oomcheck.workloads.command.knobs.in_files import knobs_in_file
from oomcheck.workloads.command.knobs.panel import Panel


def turned(name, text, key, value, new=None):
    knob = next(knob for knob in knobs_in_file(name, text) if knob.key == key)
    knob = knob.beside(new) if new else knob
    return text[: knob.start] + knob.written(value) + text[knob.end :]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "\ufeff# é\r\nseed: 7\r\ntrain:\r\n  bs: &size 64  # each\r\n  other: *size\r\n"),
        ("a.yml", "train: {lr: 0.1, bs: 64}"),
        ("a.json", '{\n\t"é": "\\u00e9",\n\t"bs": 64\n}'),
        ("a.toml", "[train]\nbs=64 # 1\n"),
        ("a.py", "\ufeffname = 'é'; BS = 64\r\n"),
        ("a.py", "def f(a, bs=64, *, c=None): ..."),
        ("a.py", "config = {'é': 1, 'bs': 64}\x0c\n"),
        ("a.sh", "# --bs 1\npython a.py --bs=64|cat"),
        ("a.sh", 'BS="${BS:-64}"\n'),
        ("Makefile", "BS ?= 64\n"),
        ("a.ipynb", '{"source": ["bs = 64\\n"]}'),
    ],
)
def test_only_the_value_changes(name, text):
    assert turned(name, text, "bs", 8) == text.replace("64", "8")


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("a.yaml", "train:\r\n  bs: 64  # each\r\n  lr: 1\r\n", lambda text: yaml.safe_load(text)["train"]),
        ("a.yaml", "bs: 64", yaml.safe_load),
        ("a.json", '{"bs": 64}', json.loads),
        ("a.py", "{'bs': 8 * 8}", eval),
        ("a.py", "dict(\n    bs=64,  # each\n)", eval),
    ],
)
def test_a_setting_is_added_beside_another(name, text, read):
    assert read(turned(name, text, "bs", True, new="recompute")).items() >= {"bs": 64, "recompute": True}.items()


def test_a_flag_is_added_before_a_redirection():
    text = "python a.py --bs 64 \\\n  --name 'a > b' 2>&1 | tee log\n"
    assert turned("a.sh", text, "bs", 2, new="accum") == text.replace(" 2>&1", " --accum 2 2>&1")


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", "a: [1"), ("a.py", "def"), ("a.json", ""), ("a.yaml", "&a {b: *a}")]
)
def test_a_broken_file_has_no_knobs(name, text):
    assert knobs_in_file(name, text) == []


def test_the_file_that_the_command_names_comes_before_one_that_was_read_later(tmp_path):
    files = {"job.yaml": "batch: 64", "vocabulary.json": '{"batch": 1200}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    sources = Sources("train.py", [], [str(tmp_path / name) for name in files])
    panel = Panel(Settings(command="python train.py job.yaml", folder=str(tmp_path)), sources)
    assert [knob.value for knob in panel.named("batch")] == [64, 1200]
