import random

import pytest
from analysis.toy import GIB, KIB, MIB, Source, check, config, lengths

from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.errors import InputError
from oomcheck.workloads.study import Study
from oomcheck.workloads.sweep import sweep


def random_lengths(seed, count=200):
    rng = random.Random(seed)
    return [int(rng.lognormvariate(3.5, 0.6)) + 1 for _ in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_a_boundary_passes_and_the_next_does_not_whatever_the_estimate(seed):
    rng = random.Random(seed)
    edge, highest = rng.randint(0, 500), rng.randint(1, 600)
    passing = {number for number in range(1, highest + 1) if number + rng.randint(-5, 5) <= edge}
    slope, start = rng.choice([0, 0.3, 1, 1, 4]), rng.randint(1, highest)
    found = find_boundary(passing.__contains__, lambda number: 10 + slope * number, 10 + edge, start, highest)
    assert found == 0 or found in passing
    assert found + 1 not in passing
    assert (found >= start) == (start in passing)


@pytest.mark.parametrize("start", [1, 40, 9000])
def test_a_true_estimate_takes_few_tests(start):
    tested = []
    found = find_boundary(lambda n: tested.append(n) or n <= 777, lambda n: 500 + 3 * n, 500 + 3 * 777, start, 2**24)
    assert found == 777
    assert len(tested) <= 4


@pytest.mark.parametrize("sampler", [None, "sorted", "shuffled", "sortagrad", "group_by_length"])
@pytest.mark.parametrize("start", [1, 8, 150])
def test_the_largest_safe_batch_fits_and_the_next_does_not(tmp_path, sampler, start):
    data = lengths(tmp_path, random_lengths(start), sampler=sampler, epochs=2) if sampler else {}
    size = check(config({**data, "batch_size": start}), search=True).max_safe_batch_size
    assert check(config({**data, "batch_size": size})).verdict == "fits"
    assert check(config({**data, "batch_size": size + 1})).verdict != "fits"


def test_the_search_shares_one_trace():
    for job in ({}, {"weights": 200 * MIB}):
        source = Source()
        check(config(**job), source=source, search=True)
        assert source.asked == {8: 1}


def test_the_largest_safe_batch_is_0_or_1_or_all_the_samples(tmp_path):
    assert check(config(weights=200 * MIB), search=True).max_safe_batch_size == 0
    assert check(config(width=2 * MIB), search=True).max_safe_batch_size == 1
    assert check(config(lengths(tmp_path, [5] * 20)), search=True).max_safe_batch_size == 20
    assert check(config(lengths(tmp_path, [5] * 3)), search=True).max_safe_batch_size == 3


def test_a_batch_size_that_cannot_be_traced_is_not_recommended():
    assert check(config(width=2 * MIB, refuses_batch=1), search=True).max_safe_batch_size == 0


def test_the_largest_safe_batch_allows_for_the_spread_of_estimates():
    job = {"scratch": 200 * MIB, "certainty": "ESTIMATE"}
    sizes = [check(config(spread=spread, **job), search=True).max_safe_batch_size for spread in (1, 2)]
    assert sizes[1] < sizes[0]


def test_the_longest_safe_length_counts_the_samples_above_it(tmp_path):
    data = lengths(tmp_path, [*range(1, 98), 120, 800, 900], sampler="sorted")
    safe = check(config(data), search=True).safe_length
    assert (safe.dim, safe.length, safe.samples_above, safe.share_above, safe.longest) == ("frames", 120, 2, 0.02, 900)
    assert check(config({**data, "batch_size": 1}), search=True).safe_length.samples_above == 0
    assert check(config(), search=True).safe_length is None


@pytest.mark.parametrize("sampler", [{"sampler": "dynamic", "buckets": 3}, {"sampler": "dynamic_sorted"}])
def test_a_dynamic_sampler_gets_a_budget_and_a_batch_size_for_each_bucket(tmp_path, sampler):
    data = lengths(tmp_path, random_lengths(0), budget=9000, **sampler)
    result = check(config(data), search=True)
    safe = result.safe_budget
    assert (result.verdict, result.max_safe_batch_size) == ("oom", None)
    assert check(config({**data, "data.budget": safe.max_safe_budget})).verdict == "fits"
    assert check(config({**data, "data.budget": safe.max_safe_budget + 10})).verdict != "fits"
    assert (len(safe.buckets), sum(bucket.samples for bucket in safe.buckets)) == (sampler.get("buckets", 1), 200)
    for bucket in safe.buckets:
        fixed = {"dims.frames": bucket.longest, "batch_size": bucket.max_safe_batch_size}
        assert check(config(fixed)).verdict == "fits"
        assert check(config({**fixed, "batch_size": bucket.max_safe_batch_size + 1})).verdict != "fits"


def test_a_job_that_fits_is_told_of_a_smaller_card():
    job = {"gpu": {"name": "a100-80gb"}}
    card = check(config(job, weights=GIB), search=True).smallest_card
    assert 20 * GIB < card.capacity_bytes < 24 * GIB
    assert check(config({"gpu": {"name": card.key}}, weights=GIB)).verdict == "fits"
    assert check(config({"gpu": {"name": card.key}}, weights=GIB), search=True).smallest_card is None


def test_a_sweep_agrees_with_single_checks():
    rows = sweep(Study(Source()), config(width=512 * KIB), ["t4", "h100"], {"dims.frames": [64, 4096]})
    assert [(row.gpu, row.set["dims.frames"]) for row in rows] == [
        ("t4", 64),
        ("h100", 64),
        ("t4", 4096),
        ("h100", 4096),
    ]
    for row in rows:
        single = check(config({"gpu": {"name": row.gpu}, **row.set}, width=512 * KIB), search=True)
        assert (row.verdict, row.max_safe_batch_size) == (single.verdict, single.max_safe_batch_size)


def test_a_sweep_refuses_bad_input_before_it_traces_and_goes_on_after_unknown():
    source = Source()
    with pytest.raises(InputError):
        sweep(Study(source), config(), ["t4", "no-such-card"], {})
    assert not source.asked
    rows = sweep(Study(source), config(), ["t4"], {"model.args.refuses_batch": [8, 0]})
    assert [row.verdict for row in rows] == ["unknown", "fits"]
