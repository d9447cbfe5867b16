"""Lists of results that grow only in some steps are as long after the jumps as in the whole run."""

import pytest

STEPS = 6000
RESULT = 2**18
"""The bytes of one result."""
SCRIPT = """
    import collections

    x, kept = torch.zeros(8, 64), collections.defaultdict(list)
    for step in range({steps}):
        train(x)
        if {test}:
            kept[{key}].append((torch.zeros(256, 256), step))
    torch.empty(sum(map(len, kept.values())), 256, 256, device="cuda")
"""


@pytest.mark.parametrize(
    ("test", "key", "results"),
    [
        ("step % 2 == 0", "0", STEPS // 2),
        ("step % 7 in (0, 1, 3)", "0", 3 * STEPS // 7),
        ("True", "step * step % 11", STEPS),
        ("step % 2 == 0 and step < 4000", "0", 2000),
        ("step % 2 == 0 and len(kept[0]) < 2000", "0", 2000),
    ],
)
def test_a_list_that_grows_in_some_steps_is_lengthened_at_its_pace(check_script, test, key, results):
    result = check_script(SCRIPT.format(steps=STEPS, test=test, key=key), rehearse=50)
    assert (result.doubts, result.loop.steps_rehearsed < STEPS / 2) == ([], True)
    assert 0.99 < result.peak_allocated_bytes / (results * RESULT) < 1.15


@pytest.mark.parametrize(
    ("test", "key", "results"),
    [
        ("step % 2", "0", STEPS // 2),
        ("step % 7 in (0, 1, 3)", "0", 3 * STEPS // 7),
        ("True", "step * step % 11", STEPS),
    ],
)
def test_results_that_stay_on_the_card_pile_up_at_that_pace(check_script, test, key, results):
    code = f"""
        x, kept = torch.zeros(8, 64), [[] for _ in range(11)]
        for step in range({STEPS}):
            train(x)
            if {test}:
                kept[{key}].append(torch.empty(256, 256, device="cuda"))
    """
    result = check_script(code, rehearse=50)
    assert (result.doubts, result.loop.steps_rehearsed < STEPS / 2) == ([], True)
    assert 0.99 < result.peak_allocated_bytes / (results * RESULT) < 1.15


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("size", "verdict"), [(RESULT, "fits"), (24 * RESULT, "unknown")])
def test_a_dict_that_grows_in_some_steps_needs_room_for_the_skipped_ones(check_script, device, size, verdict):
    """It ends with 2,571 results, and the card has 14.6 GiB."""
    code = f"""
        x, kept, result = torch.zeros(8, 64), {{}}, torch.empty({size}, dtype=torch.uint8)
        for step in range({STEPS}):
            train(x)
            if step % 7 in (0, 1, 3):
                kept[f"clip {{step}}"] = result.to("{device}")
        kept = [each.cuda() for each in kept.values()]
    """
    assert check_script(code, rehearse=50).verdict == verdict
