from pathlib import Path

import pytest
from tracing import jobs

from oomcheck.trace.schedule import StepKind

SNIPPETS = Path(__file__).with_name("snippets.py")
SCORES = 8 * 4 * 512 * 512 * 4


def job(name, **args):
    return {"model": {"factory": f"{SNIPPETS}:{name}", "args": args}, "inputs": {"x": {"shape": ["batch", 64]}}}


def line_of(text):
    return f"snippets.py:{next(n for n, line in enumerate(SNIPPETS.read_text().splitlines(), 1) if text in line)}"


@pytest.mark.parametrize(("card", "quadratic"), [("t4", True), ("a100-80gb", False), ("h100", False)])
def test_the_card_chooses_the_attention_kernel(apart, card, quadratic):
    sizes, _ = apart(jobs.allocations, "attention_bf16", card)
    assert (SCORES in sizes) == quadratic


def test_a_weight_first_cast_without_gradients_still_gets_one(apart):
    assert 256 * 256 * 4 in apart(jobs.allocations, "cast_first_without_gradients")[0]


def test_code_that_names_cuda_takes_the_gpu_branch_and_only_the_card_is_counted(apart):
    assert apart(jobs.allocations, "names_cuda")[0] == [8 * 1000 * 4]


def test_constants_follow_the_default_device(apart):
    assert apart(jobs.allocations, "constant_on_meta")[0] == [3 * 8]


def test_a_size_that_depends_on_values_takes_its_upper_bound(apart):
    sizes, trace = apart(jobs.allocations, "nonzero")
    assert (sizes[0], max(sizes)) == (8 * 100 * 4, 8 * 100 * 2 * 8)  # the rest is the kernel's scratch
    assert "upper bound" in trace.guesses[0].what


def test_a_spectrogram_is_counted_and_its_work_area_is_named(apart):
    sizes, trace = apart(jobs.allocations, "spectrogram")
    assert 8 * 201 * 101 * 8 in sizes
    assert any("cuFFT" in guess.what for guess in trace.guesses)


def test_an_operator_that_resizes_its_results_is_traced(apart):
    assert {8 * 4, 8 * 8} <= set(apart(jobs.allocations, "resized_results")[0])


def test_code_under_vmap_can_ask_for_its_device(apart):
    assert apart(jobs.allocations, "mask_by_vmap")[0] == [8 * 8]


def test_a_batch_that_equals_another_size_by_chance_stays_symbolic(apart):
    assert apart(jobs.allocations, "equal_by_coincidence")[1].pinned == []


@pytest.mark.parametrize("by", ["value", "python", "torch"])
def test_a_branch_that_cannot_be_known_takes_the_larger_side(apart, by):
    trace = apart(jobs.trace, job("Branches", by=by), {"batch": 4})
    assert 4 * 64_000 * 4 in jobs.sizes(trace, trace.program(StepKind.UPDATE), trace.example)
    assert any("needs more memory" in guess.what for guess in trace.guesses)


def test_the_larger_side_is_taken_even_where_the_optimizer_sets_the_peak(apart):
    trace = apart(jobs.trace, job("Branches", by="value", spare=10**8), {"batch": 4})
    assert 4 * 64_000 * 4 in jobs.sizes(trace, trace.program(StepKind.UPDATE), trace.example)


def test_a_symbolic_size_passes_for_an_int(apart):
    sizes, trace = apart(jobs.allocations, "asks_for_an_int")
    assert (sizes, trace.pinned) == ([8 * 8 * 4], [])


def test_lazy_modules_and_distributions_are_traced(apart):
    trace = apart(jobs.trace, job("Latent"), {"batch": 4})
    assert trace.parameters == 65 * 100
    assert sum(tensor.category == "parameters" for tensor in trace.program(StepKind.UPDATE).tensors) == 2


def test_a_tensor_in_a_global_cache_counts_in_every_trace(apart):
    config = {
        **job("Tabled"),
        "model": {"factory": "tracing.snippets:Tabled", "args": {"in_features": 64, "out_features": 1}},
    }
    for batch in (1, 4):
        trace = apart(jobs.trace, config, {"batch": batch})
        assert jobs.sizes(trace, trace.program(StepKind.UPDATE), trace.example).count(4_000_000) == 1


def test_checks_of_values_are_taken_to_pass(apart):
    trace = apart(jobs.trace, job("Checks", in_features=64, out_features=1), {"batch": 4})
    assert trace.guesses == []


def test_an_address_for_native_code_stops_the_trace_and_shows_what_to_write(apart):
    message = apart(jobs.trace, job("Native", in_features=64, out_features=1), {"batch": 4})
    assert line_of("data_ptr") in message
    assert "@oomcheck.extension" in message


def test_an_error_names_the_line_of_the_user(apart):
    message = apart(jobs.trace, job("Raises", in_features=64, out_features=1), {"batch": 4})
    assert line_of("the mask is missing") in message
    assert "ValueError: the mask is missing" in message
