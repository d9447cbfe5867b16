import json

import pytest
from analysis.toy import GIB, KIB, MIB, Source, check, config, lengths

from oomcheck.config import parse_assignment
from oomcheck.workloads.model.layouts import card_counts


def remedies(job, source=None):
    """Each is run again as the command line would get it."""
    result = check(job, source=source, search=True, remedies=True)
    for remedy in result.remedies:
        assignments = dict(parse_assignment(f"{key}={json.dumps(value)}") for key, value in remedy.set.items())
        again = check(job.with_overrides(assignments))
        assert (again.verdict, again.peak_allocated_bytes) == (remedy.verdict, remedy.peak_allocated_bytes)
        assert remedy.verdict == ("unknown" if again.doubts else "fits")
    return result


def first_keys(result):
    return [next(iter(remedy.set)) for remedy in result.remedies]


def test_a_job_that_fits_needs_none():
    assert remedies(config()).remedies == []


def test_they_come_least_intrusive_first_and_keep_the_effective_batch():
    result = remedies(config({"batch_size": 48, "training.gradient_accumulation": 2}))
    order = ["batch_size", "training.precision", "training.gradient_checkpointing", "distributed.strategy", "gpu.name"]
    assert first_keys(result) == order
    assert result.remedies[0].set == {"batch_size": 32, "training.gradient_accumulation": 3}
    assert result.smallest_card.key == result.remedies[-1].set["gpu.name"]


def test_a_prime_batch_gets_the_nearest_effective_batch_and_says_so():
    remedy = remedies(config({"batch_size": 61})).remedies[0]
    assert remedy.set == {"batch_size": 31, "training.gradient_accumulation": 2}
    assert "62 instead of 61" in remedy.description


def test_a_tight_job_gets_remedies_and_doubts_stay():
    assert remedies(config({"gpu.margin": 0.6})).remedies
    assert {remedy.verdict for remedy in remedies(config({"batch_size": 64}, doubts=["Guessed."])).remedies} == {
        "unknown"
    }


@pytest.mark.parametrize("stretch", [1, 1.2])
def test_a_few_long_samples_are_dropped_or_cut(tmp_path, stretch):
    data = {**lengths(tmp_path, [*range(1, 99), 800, 900]), "dims.frames.stretch": stretch}
    drop, cut = remedies(config(data)).remedies[1:3]
    assert (drop.set, list(cut.set)) == ({"dims.frames.drop_above": 98}, ["dims.frames.truncate_to"])
    assert "2 samples (2% of the data)" in drop.description


def test_most_of_the_data_is_never_dropped(tmp_path):
    assert not any("dims" in key for key in first_keys(remedies(config(lengths(tmp_path, range(200, 900, 7))))))


def test_a_dynamic_sampler_gets_a_lower_budget(tmp_path):
    assert (
        first_keys(remedies(config(lengths(tmp_path, range(9, 200), sampler="dynamic", budget=9000))))[0]
        == "data.budget"
    )


def test_the_optimizer_is_fused_only_when_its_temporaries_are_the_peak():
    result = remedies(config({"optimizer.args.foreach": True}, weights=52 * MIB, width=KIB))
    assert result.remedies[0].set == {"optimizer.args.fused": True, "optimizer.args.foreach": None}
    assert "training.precision" not in first_keys(result)


def test_a_large_output_is_released():
    assert "training.keep_output" in first_keys(remedies(config(output=800 * KIB, width=KIB)))


def test_an_evaluation_that_fails_gets_a_smaller_batch_of_its_own():
    result = remedies(config({"evaluation.batch_size": 256}))
    assert "evaluation.batch_size" in first_keys(result)
    assert "batch_size" not in first_keys(result)


def test_when_the_weights_are_the_cause_it_says_so_and_traces_nothing_hopeless():
    source = Source()
    result = remedies(config(weights=200 * MIB), source)
    assert first_keys(result) == ["distributed.strategy", "gpu.name"]
    assert any("weights, gradients and optimizer state alone" in note for note in result.notes)
    assert source.asked.total() <= 4


def test_data_parallel_jobs_are_sharded_over_their_own_cards():
    result = remedies(config({"distributed": {"strategy": "ddp", "world_size": 16}}, weights=200 * MIB))
    assert result.remedies[0].set["distributed.world_size"] == 16


def test_a_buffer_that_ignores_the_batch_is_named():
    result = remedies(config(fixed_loss=2 * GIB, loss=0))
    assert first_keys(result) == ["gpu.name"]
    assert any("same in any batch" in note for note in result.notes)


def test_when_no_single_change_is_enough_the_smallest_combination_is_given():
    result = remedies(config({"batch_size": 1}, width=8 * MIB))
    assert set(result.remedies[0].set) == {"training.precision", "training.gradient_checkpointing"}


def test_a_combination_can_take_a_smaller_batch():
    result = remedies(config(width=3 * MIB + 512 * KIB))
    assert "batch_size" in result.remedies[0].set
    assert len(result.remedies[0].set) == 3


def test_when_nothing_helps_it_says_so():
    result = remedies(config(fixed_loss=900 * GIB))
    assert result.remedies == []
    assert "No change that was tried is enough." in result.notes


def test_when_neither_sharding_nor_a_technique_is_enough_a_plan_takes_the_fewest_cards():
    job = config({"batch_size": 1}, weights=4 * GIB, width=8 * MIB)
    plan = remedies(job).remedies[0].set
    assert plan["training.gradient_checkpointing"]
    cards = plan["distributed.world_size"]
    fewer = max(count for count in card_counts(1, cards) if count < cards)
    assert check(job.with_overrides({**plan, "distributed.world_size": fewer})).verdict != "fits"
