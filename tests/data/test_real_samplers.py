"""Our batches against those of torch, transformers and Lhotse, on synthetic lengths."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from oomcheck.config.settings import DataSettings
from oomcheck.data import bucket_edges, make_batches, worst_possible
from oomcheck.data.permutation import TorchGenerator

SECONDS = np.random.default_rng(1).lognormal(1.8, 0.6, 403).round(2)


def members(batches, rank=0):
    return [batches.members(row).tolist() for row in range(rank, len(batches), batches.world_size)]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 17, 1000, 100_003])
@pytest.mark.parametrize("seed", [0, 101, 2**32 + 5, 2**63 - 1])
def test_randperm(count, seed):
    expected = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    assert np.array_equal(TorchGenerator(seed).randperm(count), expected.numpy())


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sampler", ["shuffled", "sequential"])
def test_distributed_sampler(sampler, drop_last, samples_of):
    data = DataSettings(sampler=sampler, seed=7, epochs=2, drop_last=drop_last)
    batches = make_batches(samples_of(n=SECONDS), data, 8, 3)
    for rank in range(3):
        real, expected = DistributedSampler(SECONDS, 3, rank, sampler == "shuffled", 7), []
        for epoch in range(2):
            real.set_epoch(epoch)
            expected += BatchSampler(real, 8, drop_last)
        assert members(batches, rank) == expected


@pytest.mark.parametrize(("size", "accumulation"), [(1, 1), (8, 1), (4, 3), (200, 1)])
def test_length_grouped_sampler(size, accumulation, samples_of):
    utilities = pytest.importorskip("transformers.trainer_pt_utils")
    samples = samples_of({"scale": 10}, n=SECONDS)
    real = utilities.LengthGroupedSampler(
        size * accumulation, lengths=samples.lengths["n"].tolist(), generator=torch.Generator().manual_seed(3)
    )
    batches = make_batches(samples, DataSettings(sampler="group_by_length", seed=3), size, accumulation=accumulation)
    assert members(batches) == list(BatchSampler(real, size, False))


def lhotse_cuts(order):
    lhotse = pytest.importorskip("lhotse")
    return lhotse.CutSet([lhotse.MonoCut(str(index), 0, float(SECONDS[index]), 0) for index in order])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"quadratic_length": 15}, {"quadratic_duration": 15}),
        ({"max_batch_size": 9}, {"max_cuts": 9}),
    ],
)
def test_lhotse_makes_the_same_batches_from_the_same_order(ours, theirs, samples_of):
    sampling = pytest.importorskip("lhotse.dataset.sampling")
    samples, cuts = samples_of({"scale": 100}, n=SECONDS), lhotse_cuts(TorchGenerator(0).randperm(len(SECONDS)))
    data = DataSettings(sampler="dynamic", budget=80, buckets=6, **ours)
    real = sampling.DynamicBucketingSampler(cuts, max_duration=80, num_buckets=6, **theirs)
    assert bucket_edges(samples, data).tolist() == real.duration_bins
    assert sorted(members(make_batches(samples, data, 1))) == sorted([int(cut.id) for cut in batch] for batch in real)

    unbucketed = sampling.DynamicCutSampler(cuts, max_duration=80, **theirs)
    batches = make_batches(samples, DataSettings(sampler="dynamic", budget=80, **ours), 1)
    assert members(batches) == [[int(cut.id) for cut in batch] for batch in unbucketed]


@pytest.mark.filterwarnings("ignore")
def test_lhotse_in_its_own_order_stays_within_the_worst_possible(samples_of):
    sampling = pytest.importorskip("lhotse.dataset.sampling")
    samples = samples_of({"scale": 100}, n=SECONDS)
    worst = worst_possible(samples, DataSettings(sampler="dynamic", budget=80, buckets=6, epochs=5), 1).shapes
    real = sampling.DynamicBucketingSampler(
        lhotse_cuts(range(len(SECONDS))), max_duration=80, num_buckets=6, shuffle=True
    )
    heaviest = 0
    for epoch in range(5):
        real.set_epoch(epoch)
        for batch in real:
            longest = max(samples.lengths["n"][int(cut.id)] for cut in batch)
            assert ((worst["batch"] >= len(batch)) & (worst["n"] >= longest)).any()
            heaviest = max(heaviest, len(batch) * longest)
    assert heaviest > 80 * 100, "Lhotse no longer passes its budget, so `dynamic` overstates its batches"
