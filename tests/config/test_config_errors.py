"""A bad config gives the file, the line, the key and a remedy."""

import pytest

from oomcheck.config import load_config
from oomcheck.errors import InputError

# What follows the six valid lines, the line and key at fault, and a part of the message.
CASES = [
    ("trainig: {}", 7, "trainig", "Did you mean `training`?"),
    ("training:\n  ema: true\n  precison: bf16", 9, "training.precison", "Did you mean `precision`?"),
    ("precision: bf16", 7, "precision", "`training.precision`"),
    ("optimizer:\n  name: sgd\n  momentum: 0.9", 9, "optimizer.momentum", "under `args`"),
    ("batch_size: 8", 7, "batch_size", "first on line 4"),
    ("training:\n  gradient_accumulation: many", 8, "training.gradient_accumulation", "a whole number"),
    ("training:\n  gradient_accumulation: '4'", 8, "training.gradient_accumulation", "Remove the quotes"),
    ("training:\n  gradient_accumulation: true", 8, "training.gradient_accumulation", "a whole number"),
    ("training:\n  gradient_accumulation: 0", 8, "training.gradient_accumulation", "at least 1"),
    ("training:\n  precision: bf16-mixd", 8, "training.precision", "`bf16-mixed`"),
    ("training: fast", 7, "training", "Its keys are"),
    (
        "dims: {frames: 9}\ntargets:\n  y:\n    shape:\n      - batch\n      - frame",
        12,
        "targets.y.shape.1",
        "`frames`",
    ),
    ("targets:\n  y: {mask_of: tokens}", 8, "targets.y.mask_of", "not defined"),
    ("targets:\n  y: {shape: [batch / 2]}", 8, "targets.y.shape.0", "//"),
    ("targets:\n  y: {shape: ['print(1)']}", 8, "targets.y.shape.0", "not a size"),
    ("dims:\n  n: {colum: duration}", 8, "dims.n.colum", "`column`"),
    ("dims:\n  n: {column: duration}", 8, "dims.n.column", "needs a file"),
    ("dims:\n  n: {min: 5, median: 2, max: 9}", 8, "dims.n", "min <= median <= max"),
    ("dims:\n  n: {column: [a, a]}\ndata: {file: train.csv}", 8, "dims.n", "named twice"),
    ("dims:\n  n: {column: []}\ndata: {file: train.csv}", 8, "dims.n", "no lengths"),
    ("dims:\n  n: {column: a, header: true}\ndata: {file: train.csv}", 8, "dims.n.header", "`data.header`"),
    ("data: {file: train.csv, delimiter: '||'}", 7, "data.delimiter", "one character"),
    ("data: {file: train.csv, delimiter: '\"'}", 7, "data.delimiter", "cannot separate"),
    ("gpu:\n  capability: 86", 8, "gpu.capability", "8.6"),
    ("optimizer: paged_lion_8bit", 7, "optimizer.name", "bitsandbytes"),
    ("dims:\n  n: 0", 8, "dims.n", "out of range"),
    ("data:\n  file: trian.csv", 8, "data.file", "Did you mean `train.csv`?"),
    ("data:\n  file: '*.tsv'", 8, "data.file", "no file matches"),
    ("data:\n  file: train.csv\n  sampler: sortd", 9, "data.sampler", "`sorted`"),
    ("data:\n  file: train.csv\n  sampler: dynamic", 9, "data.sampler", "needs a budget"),
    ("data:\n  file: train.csv\n  budget: 100", 9, "data.budget", "sampler: dynamic"),
    ("gpu:\n  memory: 24", 8, "gpu.memory", "24GiB"),
    ("gpu:\n  memory: lots", 8, "gpu.memory", "not a size"),
    ("gpu:\n  margin: -0.1", 8, "gpu.margin", "5%"),
    ("loss: crossentropy", 7, "loss", "`cross_entropy`"),
    ("loss: mse", 7, "loss", "targets.labels"),
    ("loss: losses.py:mine", 7, "loss", "there is no file"),
    ("distributed:\n  strategy: ddp", 7, "distributed.world_size", "required"),
    ("_BASE_: missing.yaml", 7, "_BASE_", "there is no file"),
    ("_BASE_: job.yaml", 7, "_BASE_", "cycle"),
    ("loss: !!python/name:print ''", 7, "loss", "not supported"),
    ("training:\n\tema: true", 8, None, "not tabs"),
    ("training: {ema: true\nloss: mse", 8, None, "from line 7"),
    ("---\nloss: mse", 8, None, "second YAML document"),
]


@pytest.mark.parametrize(("text", "line", "key", "message"), CASES)
def test_bad_config(text, line, key, message, job, write):
    write("duration\n1\n", "train.csv")
    path = write(f"{job}{text}\n")
    with pytest.raises(InputError) as caught:
        load_config(path)
    error = caught.value
    assert (error.file, error.line, error.key) == (str(path), line, key)
    assert error.remedy
    assert message in str(error)


@pytest.mark.parametrize(
    ("content", "message"), [("", "empty"), ("- a\n", "mapping"), (b"\x80\x02\x00\x01", "not text")]
)
def test_not_a_config(content, message, write):
    with pytest.raises(InputError, match=message):
        load_config(write(content))


def test_missing_config(job, write, tmp_path):
    write(job)
    with pytest.raises(InputError, match=r"Did you mean `job\.yaml`"):
        load_config(tmp_path / "job.yml")


def test_a_bad_override_is_not_blamed_on_the_file(job, write):
    with pytest.raises(InputError) as caught:
        load_config(write(job), {"batch_size": 0})
    assert (caught.value.file, caught.value.key) == (None, "batch_size")


@pytest.mark.parametrize(("value", "remedy"), [("2000", "Remove the quotes"), ("some", "whole number or one of all")])
def test_a_key_that_takes_a_number_or_a_word_names_both(value, remedy):
    with pytest.raises(InputError, match=remedy):
        load_config({"command": "python -m train", "gpu": "t4", "rehearse": value})
