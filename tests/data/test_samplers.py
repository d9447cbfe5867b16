import numpy as np
import pytest

from oomcheck.config.settings import DataSettings
from oomcheck.data import batches as batches_module
from oomcheck.data import make_batches
from oomcheck.errors import InputError

LENGTHS = [5, 3, 9, 3, 7, 1, 8]


def members(samples, size=3, world_size=1, max_steps=None, **data):
    batches = make_batches(samples, DataSettings(**data), size, world_size, max_steps)
    return [batches.members(row).tolist() for row in range(len(batches))]


@pytest.fixture
def samples(samples_of):
    return samples_of(n=LENGTHS)


def test_sequential_and_sorted(samples):
    assert members(samples, sampler="sequential") == [[0, 1, 2], [3, 4, 5], [6]]
    assert members(samples, sampler="sorted") == [[5, 1, 3], [0, 4, 6], [2]]
    assert members(samples, sampler="sorted", drop_last=True) == [[5, 1, 3], [0, 4, 6]]


def test_no_complete_batch(samples):
    with pytest.raises(InputError, match=r"data\.drop_last"):
        members(samples, 8, drop_last=True)


def test_sortagrad_keeps_the_batches_and_changes_their_order(samples_of):
    run = members(samples_of(n=range(40, 0, -1)), 4, sampler="sortagrad", epochs=2)
    assert run[0] == [39, 38, 37, 36]
    assert run[10:] != run[:10]
    assert sorted(run[10:]) == sorted(run[:10])


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "data",
    [
        *({"sampler": name} for name in ("sequential", "sorted", "shuffled", "sortagrad", "group_by_length")),
        {"sampler": "dynamic", "budget": 300, "buckets": 4},
        {"sampler": "dynamic_sorted", "budget": 300},
    ],
    ids=lambda data: data["sampler"],
)
def test_every_sample_is_in_every_epoch_and_shapes_match_members(data, world_size, samples_of):
    lengths = np.random.default_rng(0).integers(1, 90, 101)
    batches = make_batches(samples_of(n=lengths), DataSettings(**data, epochs=2), 4, world_size)
    chosen = [batches.members(row) for row in range(len(batches))]
    assert batches.shapes["n"].tolist() == [lengths[indices].max() for indices in chosen]
    assert batches.shapes["n.total"].tolist() == [lengths[indices].sum() for indices in chosen]
    assert len(batches) == batches.run_steps * world_size
    for epoch in (1, 2):
        assert set(np.concatenate([chosen[row] for row in np.flatnonzero(batches.epoch == epoch)])) == set(range(101))


def test_dynamic_sorted_fills_each_batch_and_never_passes_the_budget(samples):
    run = members(samples, sampler="dynamic_sorted", budget=16)
    assert sorted(run) == [[0, 4], [2], [5, 1, 3], [6]]


def test_max_steps_cuts_the_run(samples):
    batches = make_batches(samples, DataSettings(epochs=100), 3, 1, 4)
    assert (batches.epoch.tolist(), batches.step.tolist(), batches.run_steps) == ([1, 1, 1, 2], [1, 2, 3, 1], 4)
    assert not batches.assumptions


def test_a_very_long_run_says_which_epochs_were_formed(samples, monkeypatch):
    monkeypatch.setattr(batches_module, "MAX_RUN_BATCHES", 6)
    batches = make_batches(samples, DataSettings(epochs=100), 3)
    assert (len(batches), batches.run_steps) == (6, 300)
    assert "first 2 of 100 epochs" in batches.assumptions[0]


def test_sample_ids_name_the_longest_in_each_dim(samples_of):
    batches = make_batches(samples_of(a=[1, 9, 8, 7], b=[50, 2, 2, 2]), DataSettings(), 4)
    assert batches.sample_ids(0, 3) == ["row 2", "row 1", "row 3"]


def test_own_sampler(samples, write, capsys):
    code = "def pairs(lengths, epoch, gap):\n    print('hello')\n    yield [epoch, lengths.index(9) + gap]\n"
    sampler = f"{write('pair_sampler.py', code)}:pairs"
    assert members(samples, sampler=sampler, sampler_args={"gap": 1}, epochs=2) == [[0, 3], [1, 3]]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"\.py:2: .*ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("return [[0, 7]]", "index 7"),
        ("return [[-1]]", "index -1"),
        ("return [[0], []]", "batch 2"),
        ("return [0, 1]", "TypeError"),
        ("return []", "no batches"),
        ("while True: yield [0] * 1000", "Stop after one epoch"),
    ],
)
def test_own_sampler_that_fails(body, message, samples, write):
    path = write("failing_sampler.py", f"def batches():\n    {body}\n")
    with pytest.raises(InputError, match=message):
        members(samples, sampler=f"{path}:batches")
