"""Values as other tools write them, and sizes that no length can make right."""

import pytest

from oomcheck.config import load_config
from oomcheck.errors import InputError

JOB = {"model": {"factory": "torch.nn:Identity"}, "inputs": {"input": {"shape": ["batch"]}}}
LENGTHS = {"min": 1, "median": 50, "max": 900}


def with_size(size, **more):
    dims = {"t": LENGTHS, "u": LENGTHS, "n": 8}
    return load_config({**JOB, "inputs": {"x": {"shape": [size]}}, "dims": dims, "data": {"count": 9}, **more})


@pytest.mark.parametrize(
    "size", ["t//0", "t % 0", "t // (n - 8)", "t // (u - u)", "t // (1 // n)", "1 + t // (0 * u)", "t // (batch - 1)"]
)
def test_a_size_that_divides_by_zero_is_refused(size):
    with pytest.raises(InputError, match="divides by zero") as refusal:
        with_size(size)
    assert refusal.value.key == "inputs.x.shape.0"


@pytest.mark.parametrize("size", ["-t", "n - 9", "0 - t * u", "batch - 2"])
def test_a_size_that_is_always_negative_is_refused(size):
    with pytest.raises(InputError, match="out of range"):
        with_size(size)


@pytest.mark.parametrize("size", ["t - u", "(t - 400) // 160", "t // (u - 1)", "512 - t", "t // (t // 64)", "t * u"])
def test_a_size_that_some_lengths_make_right_is_taken(size):
    assert with_size(size).settings.inputs["x"].shape == [size]


def test_the_dims_of_the_evaluation_are_tried_too():
    with pytest.raises(InputError, match="divides by zero in evaluation"):
        with_size("t // (n - 4)", evaluation={"dims": {"n": 4}})


@pytest.mark.parametrize(
    ("written", "name", "args"),
    [
        ("adamw_torch", "adamw", {}),
        ("ADAMW_TORCH_FUSED", "adamw", {"fused": True}),
        ({"name": "adamw_torch_fused", "args": {"lr": 0.1}}, "adamw", {"fused": True, "lr": 0.1}),
        ("adamw_hf", "adamw", {"foreach": False}),
        ("adamw_bnb_8bit", "adamw_8bit", {}),
        ("paged_adamw_32bit", "paged_adamw", {}),
        ("sgd", "sgd", {}),
    ],
)
def test_the_trainers_optimizer_names(written, name, args):
    optimizer = load_config({**JOB, "optimizer": written}).settings.optimizer
    assert (optimizer.name, optimizer.args) == (name, args)


def test_another_optimizer_does_not_inherit_what_a_trainer_name_implies():
    config = load_config({**JOB, "optimizer": "adamw_torch_fused"}).with_overrides({"optimizer.name": "adamw_8bit"})
    assert config.settings.optimizer.args == {}


@pytest.mark.parametrize(("written", "held"), [(8.9, "8.9"), (12.0, "12.0"), (9, "9.0"), ("sm_120", "12.0")])
def test_compute_capability(written, held):
    assert load_config({**JOB, "gpu": {"capability": written}}).settings.gpu.capability == held


def test_naming_a_card_replaces_one_that_the_config_describes():
    config = load_config({**JOB, "gpu": {"memory": "90GiB", "capability": 9.0, "multiprocessors": 100}})
    gpu = config.with_overrides({"gpu.name": "t4"}).settings.gpu
    assert config.settings.gpu.describes_card
    assert (gpu.name, gpu.memory, gpu.capability, gpu.multiprocessors) == ("t4", None, None, None)


def test_columns_by_number_and_a_delimiter_by_name(write):
    data = {"file": str(write("a\tb\tc\n", "list.txt")), "delimiter": "tab"}
    settings = load_config({**JOB, "dims": {"n": {"column": [0, "x"], "longest_of": [1, 2]}}, "data": data}).settings
    assert (settings.dims["n"].columns, settings.data.delimiter) == (["0", "x", "1", "2"], "\t")


@pytest.mark.parametrize(("name", "memory"), [("t4", None), ("8xA100-80GB", 79 * 2**30)])
def test_the_memory_of_one_card_is_not_taken_for_another(name, memory):
    config = load_config({**JOB, "gpu": {"name": "a100-80gb", "memory": "79GiB"}})
    assert config.with_overrides({"gpu.name": name}).settings.gpu.memory == memory


def test_a_count_that_is_set_wins_over_the_one_in_a_name():
    gpu = load_config({"command": "true"}, {"gpu.name": "8xh100"}).with_overrides({"gpu.count": 16}).settings.gpu
    assert (gpu.name, gpu.count) == ("h100", 16)
