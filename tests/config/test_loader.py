import sys

import pytest

from oomcheck.config import json_schema, load_config, parse_assignment
from oomcheck.config.arithmetic import evaluate
from oomcheck.config.references import resolve
from oomcheck.errors import InputError


def test_defaults(job, write):
    settings = load_config(write(job)).settings
    assert (settings.batch_size, settings.loss, settings.optimizer.name) == (4, "model", "adamw")
    assert (settings.gpu.name, settings.gpu.margin, settings.training.precision) == ("auto", 0.05, "fp32")


def test_a_file_wins_over_its_base_and_paths_follow_the_file_that_names_them(job, write, tmp_path):
    write("duration\n1\n", "common/train.csv")
    write(job + "data: {file: train.csv, epochs: 2}\ngpu: {memory: 24GiB}\nloss: mse\n", "common/base.yaml")
    settings = load_config(write("_BASE_: common/base.yaml\ndata: {epochs: 3}\ngpu: h100\nloss: null\n")).settings
    assert (settings.data.file, settings.data.epochs) == (str(tmp_path / "common" / "train.csv"), 3)
    assert (settings.gpu.name, settings.gpu.memory, settings.loss) == ("h100", 24 * 2**30, "model")


def test_an_error_in_a_base_names_the_base(job, write):
    base = write(job + "trainig: {}\n", "base.yaml")
    with pytest.raises(InputError) as caught:
        load_config(write("_BASE_: base.yaml\n"))
    assert (caught.value.file, caught.value.line) == (str(base), 7)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("010", 10),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("'8'", "8"),
        ("[a, 2]", ["a", 2]),
        ("null", None),
        ("off", False),
    ],
)
def test_values(text, value):
    assert parse_assignment(f"a.b={text}") == ("a.b", value)


def test_overrides_leave_the_original_alone(job, write):
    config = load_config(write(job), {"gpu": "a10", "inputs.input.shape.1": 16})
    changed = config.with_overrides(
        {"training.precision": "16-mixed", "batch_size": None, "gpu.margin": "10%"}
    ).settings
    assert (changed.gpu.name, changed.inputs["input"].shape) == ("a10", ["batch", 16])
    assert (changed.training.precision, changed.batch_size, changed.gpu.margin) == ("fp16-mixed", 1, 0.1)
    assert config.settings.batch_size == 4


def test_a_dict_gives_what_the_file_gives(job, write):
    plain = {
        "model": {"factory": "torch.nn:Linear", "args": {"in_features": 8, "out_features": 4}},
        "batch_size": 4,
        "inputs": {"input": {"shape": ("batch", 8)}},
    }
    assert load_config(plain).settings == load_config(write(job)).settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_saved_on_windows(encoding, job, write):
    saved = write(f"# café\n{job}".replace("\n", "\r\n").encode(encoding), "saved.yaml")
    assert load_config(saved).settings == load_config(write(job)).settings


def test_pasted_from_markdown_and_in_another_letter_case(job, write):
    text = f"```yaml\n{job}loss: Model\ntraining: {{precision: BF16}}\ndata: {{count: 9, sampler: Sorted}}\n```\n"
    settings = load_config(write(text)).settings
    assert (settings.loss, settings.training.precision, settings.data.sampler) == ("model", "bf16", "sorted")


def test_anchors_and_merges(job, write):
    settings = load_config(
        write(job + "targets:\n  a: &t {shape: [2], dtype: long}\n  b: {<<: *t, shape: [3]}\n")
    ).settings
    assert (settings.targets["b"].shape, settings.targets["b"].dtype) == ([3], "int64")


def test_a_later_error_is_given_the_line_of_its_key(job, write):
    config = load_config(write(job))
    assert config.locate(InputError("wrong", key="model.args.out_features")).line == 3


def test_arithmetic():
    assert evaluate("2 * batch + (height - 1) // 8", {"batch": 3, "height": 64}) == 13


def test_a_file_can_import_its_sibling(write, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write("WIDTH = 7\n", "config_test_sibling.py")
    path = write("from config_test_sibling import WIDTH\n", "random.py")
    assert resolve(f"{path}:WIDTH") == 7
    with pytest.raises(InputError, match="Did you mean `WIDTH`"):
        resolve(f"{path}:WIDHT")


def test_schema_describes_the_keys_as_they_are_written():
    schema = json_schema()
    assert "_BASE_" in schema["properties"]
    assert {"type": "string"} in schema["properties"]["gpu"]["anyOf"]
    assert schema["$defs"]["DimSettings"]["properties"]["scale"]["description"]
