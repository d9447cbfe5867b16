"""Sizes that the loop draws at random, and caches that it fills as it goes."""

import pytest
from checking import GIB, MIB

START = "import functools, math, random\nimport numpy as np\ngenerator = np.random.default_rng(0)\n"
DRAWN = {
    "a scale": "int(60_000 * random.uniform(0.1, 1))",
    "NumPy's scale": "round(60_000 * np.random.uniform(0.1, 1))",
    "through a function": "math.ceil(math.exp(random.uniform(2, 11)))",
    "a generator's": "generator.integers(8, 60_000)",
    "a long tail": "int(np.random.lognormal(7.2, 1))",
    "NumPy's choice": "np.random.choice([8, 60_000]) // 8 * 8",
    "a rare choice": "int(generator.choice([8, 60_000], p=[1 - 1e-5, 1e-5]))",
    "an index": "[8, 60_000][np.random.choice(np.arange(2))]",
    "a rare pair": "random.choices([(8, 1), (60_000, 1)], [1, 1e-5])[0][0]",
    "one on the card": "torch.randint(8, 60_000, (1,), device='cuda').item()",
    "a scale on the card": "int(60_000 * torch.rand((), device='cuda') ** 2) + 1",
    "a choice on the card": "[8, 60_000, 16][torch.multinomial(torch.ones(3).cuda(), 1).item()]",
    "after a late change": "1 + (step > 70_000) * 60_000 * (random.randint(1, 10_000) // 10_000)",
}


@pytest.mark.parametrize("kind", DRAWN)
def test_a_size_that_is_drawn_counts_at_its_largest_with_no_doubt(check_script, kind):
    result = check_script(f"{START}for step in range(100_000): train(torch.zeros({DRAWN[kind]}, 64))", rehearse=40)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


@pytest.mark.parametrize("draw", ["np.random.rand(1)[0]", "np.random.uniform(size=32).min()"])
def test_a_rare_branch_on_an_array_of_draws_is_taken(check_script, draw):
    code = f"""
        import numpy as np
        for step in range(300_000):
            train(torch.zeros(8, 64))
            if {draw} < 2e-6:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    assert check_script(code, rehearse=40).peak_allocated_bytes > GIB


ON_THE_CARD = {
    "a test of the number": "2**30 if pick(10_000).item() == 37 else 1",
    "a test of the tensor": "2**30 if pick(10_000) == 37 else 1",
    "a sample that it picks": "len(samples[pick(10_000).item()]) * 2**20",
}


@pytest.mark.parametrize("kind", ON_THE_CARD)
def test_a_rare_outcome_of_a_draw_on_the_card_is_met(check_script, kind):
    code = f"""
        samples = [[0] * (1024 if at == 4321 else 1) for at in range(10_000)]
        pick = lambda count: torch.randint(count, (1,), device="cuda")
        for step in range(50_000):
            train(torch.zeros(8, 64))
            torch.empty({ON_THE_CARD[kind]}, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=40)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


def test_a_size_from_a_draw_and_a_loss_is_still_a_doubt(check_script):
    code = """
        import random
        loss = 1.0
        for step in range(20):
            loss = train(torch.zeros(8 + int(100 * random.uniform(0, 1) * loss), 64)).item()
    """
    assert check_script(code).verdict == "unknown"


CACHES = {
    "a dict": "if step // 25 not in masks: masks[step // 25] = mask(step)",
    "a function's": "cached(int(step * 0.04))",
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(("size", "verdict"), [(MIB, "fits"), (14 * MIB, "unknown")])
def test_a_cache_that_the_skipped_steps_fill_needs_room_for_them(check_script, kind, size, verdict):
    """It ends with 1,200 entries, and the card has 14.6 GiB."""
    code = f"""
        import functools
        def mask(length):
            return torch.empty({size}, dtype=torch.uint8, device="cuda")
        masks, cached = {{}}, functools.cache(mask)
        for step in range(30_000):
            train(torch.zeros(8, 64))
            {CACHES[kind]}
    """
    result = check_script(code, rehearse=100)
    assert result.verdict == verdict and result.peak_allocated_bytes < 1300 * size
