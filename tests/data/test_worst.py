import itertools
import math

import numpy as np
import pytest

from oomcheck.config.settings import DataSettings
from oomcheck.data import chance_of_failure, make_batches, worst_possible
from oomcheck.data.samples import Groups


def covered(shapes, worst, symbols):
    """For each shape, whether some candidate is at least as large in every symbol."""
    return np.all([worst[name][:, None] >= shapes[name] for name in symbols], 0).any(0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_batch_is_worse_and_the_lengths_can_be_reached(seed, size, samples_of):
    random = np.random.default_rng(seed)
    samples = samples_of(a=random.integers(1, 6, 8), b=random.integers(1, 40, 8))
    every = samples.shapes(Groups.of_size(np.ravel(list(itertools.combinations(range(8), size))), size))
    worst = worst_possible(samples, DataSettings(), size).shapes
    assert covered(every, worst, ["a", "b", "a.total", "b.total"]).all()
    assert covered(every, worst, ["a", "b", "a.padded", "b.padded"]).all()
    assert covered(worst, every, ["a", "b"]).all()


def test_padding_counts_even_when_the_longest_are_all_alike(samples_of):
    worst = worst_possible(samples_of({"truncate_to": 8}, n=[9, 12, 8, 30, 5]), DataSettings(), 3).shapes
    assert list(zip(worst["n.padded"], worst["n.total"], strict=True)) == [(1, 21), (0, 24)]


@pytest.mark.parametrize("data", [{"sampler": "sorted"}, {"sampler": "sortagrad"}, {"exact_order": True}])
def test_a_fixed_order_has_no_other_batches(data, samples_of):
    assert worst_possible(samples_of(n=[1, 2]), DataSettings(**data), 2) is None


def test_a_batch_is_no_larger_than_a_ranks_share(samples_of):
    worst = worst_possible(samples_of(n=[1, 2, 7, 4, 5]), DataSettings(), 100, 2)
    assert (worst.shapes["batch"].tolist(), worst.sample_ids(0, 1)) == ([3], ["row 3"])


@pytest.mark.parametrize("buckets", [1, 5])
def test_dynamic_batches_in_any_order_are_covered(buckets, samples_of):
    random = np.random.default_rng(buckets)
    samples = samples_of(a=random.lognormal(4, 0.7, 300).round(), b=random.integers(1, 40, 300))
    data = DataSettings(sampler="dynamic", budget=900, buckets=buckets, epochs=200)
    worst = worst_possible(samples, data, 1).shapes
    assert covered(make_batches(samples, data, 1).shapes, worst, ["batch", "a", "b"]).all()


@pytest.mark.parametrize(("epochs", "max_steps", "epochs_run"), [(1, None, 1), (5, None, 5), (100, 20, 2)])
def test_chance_that_two_samples_meet(epochs, max_steps, epochs_run, samples_of):
    samples = samples_of(a=[99] + [1] * 39, b=[1] * 39 + [99])
    chance = chance_of_failure(
        samples, DataSettings(epochs=epochs), 4, lambda shapes: shapes["a"] + shapes["b"] > 100, 1, max_steps
    )
    assert math.isclose(chance.estimate, 1 - (1 - 3 / 39) ** epochs_run, rel_tol=0.2)
    assert chance.estimate < chance.at_most < 1


def test_chance_never_claims_that_failure_is_impossible(samples_of):
    chance = chance_of_failure(samples_of(n=range(1, 2001)), DataSettings(), 2, lambda shapes: shapes["n"] > 2000)
    assert chance.estimate == 0 < chance.at_most
