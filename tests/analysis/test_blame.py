"""A failure is blamed on the batch that has it, and a search says when it was cut short."""

from analysis import toy


def test_a_batch_is_not_blamed_for_the_length_that_it_was_rounded_up_to(tmp_path):
    data = toy.lengths(tmp_path, range(100, 160), sampler="sorted")
    need = toy.check(toy.config({"batch_size": 1, "dims.frames": 150}, width=2**20)).peak_allocated_bytes
    keys = {**data, "batch_size": 1, "gpu.memory": need}
    exact, rounded = (toy.check(toy.config(keys, width=2**20, pinned=pinned)) for pinned in (False, True))
    assert abs(rounded.failure.step - exact.failure.step) <= 2
    assert rounded.worst_batch.step == exact.worst_batch.step == 60


def test_a_search_that_ends_at_a_failed_trace_says_so():
    result = toy.check(toy.config({"batch_size": 1}, refuses_batch=2), search=True)
    assert result.max_safe_batch_size != 1 or any("could not be traced" in note for note in result.notes)
