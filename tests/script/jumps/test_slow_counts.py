"""What moves only once in many steps, or is kept in a tensor or by a function, is carried over a jump too."""

import pytest
from checking import GIB, LARGE, MIB

KEPT = "torch.empty(2**21, dtype=torch.uint8, device='cuda')"

OVER_STEPS = """
batches, epoch, kept = iter(loader), 0, {{}}
for step in range(50_000):
    try:
        (x,) = next(batches)
    except StopIteration:
        epoch, batches = epoch + 1, iter(loader)
        (x,) = next(batches)
        {at_restart}
    train(x)
    {after_step}
"""


@pytest.mark.parametrize("test", ["epoch == 400", "epoch % 200 == 199", "epoch in (333, 444)", "epoch > 498"])
def test_the_epoch_of_a_loop_over_steps_is_reached(check_script, test):
    result = check_script(OVER_STEPS.format(at_restart="", after_step=f"if {test}: {LARGE}"), rehearse=20)
    assert (result.doubts, result.run.steps, result.loop.epochs) == ([], 50_000, 500)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


@pytest.mark.parametrize(
    ("at_restart", "after_step"), [(f"kept[epoch] = {KEPT}", ""), ("", f"if step % 100 == 0: kept[step] = {KEPT}")]
)
def test_a_pile_that_grows_now_and_then_grows_to_the_end(check_script, at_restart, after_step):
    result = check_script(OVER_STEPS.format(at_restart=at_restart, after_step=after_step), rehearse=20)
    assert result.doubts == [] and result.loop.steps_rehearsed < 1000
    assert 1000 * MIB < result.peak_allocated_bytes < 1050 * MIB


def test_a_queue_that_fills_slowly_stops_at_its_cap(check_script):
    code = f"""
        from collections import deque

        kept = deque(maxlen=50)
        for step in range(50_000):
            train(torch.zeros(1, 64))
            if step % 100 == 0:
                kept.append({KEPT})
        """
    assert 100 * MIB < check_script(code, rehearse=20).peak_allocated_bytes < 130 * MIB


def test_a_slow_count_that_is_held_at_a_cap_does_not_pass_it(check_script):
    code = """
        level = 1
        for step in range(100_000):
            assert level <= 300
            train(torch.zeros(level, 64))
            if step % 100 == 99:
                level = min(level + 1, 300)
        assert level == 300
        """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.doubts) == ("fits", []) and result.loop.steps_rehearsed < 1000


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_generator_over_the_epochs_ends_with_them(check_script, accumulation):
    result = check_script(
        f"""
        def batches():
            for epoch in range(801):
                yield from loader

        for step, (x,) in enumerate(batches(), 1):
            model(x.cuda()).mean().backward()
            if step % {accumulation} == 0:
                optimizer.step()
                optimizer.zero_grad()
        {LARGE}
        """,
        rehearse=20,
    )
    assert (result.doubts, result.loop.epochs, result.loop.steps_rehearsed + result.loop.steps_skipped) == (
        [],
        801,
        80_100,
    )
    assert result.peak_allocated_bytes > GIB


@pytest.mark.parametrize("count", ["torch.zeros(1)", "torch.tensor(0)", "torch.tensor(0).cuda()"])
def test_a_count_of_the_steps_in_a_buffer_is_followed(check_script, count):
    result = check_script(
        f"""
        model.register_buffer("steps", {count})
        for _ in range(8000):
            train(torch.zeros(1, 64))
            model.steps += 1
            if model.steps > 7000:
                {LARGE}
        """,
        rehearse=20,
    )
    assert (result.doubts, result.peak_allocated_bytes > GIB, result.loop.steps_rehearsed < 1000) == ([], True, True)


def test_a_prefetcher_is_not_jumped_on_after_its_loader_has_run_out(check_script):
    code = """
        batches = iter(DataLoader(TensorDataset(torch.zeros(4000, 64))))
        ahead = next(batches)
        while ahead is not None:
            (x,), ahead = ahead, next(batches, None)
            train(x)
        """
    assert check_script(code, rehearse=20).run.steps == 4000


@pytest.mark.parametrize("head", ["while not jobs.empty():", "while True:\n    if jobs.empty():\n        break"])
def test_the_code_after_a_loop_that_ends_on_what_no_jump_moves_is_counted(check_script, head):
    code = f"""
import queue

jobs = queue.Queue()
for job in range(3000):
    jobs.put(job)
{head}
    jobs.get()
    train(torch.zeros(1, 64))
{LARGE}
"""
    assert check_script(code, rehearse=20).peak_allocated_bytes > GIB


def test_a_size_that_each_restart_multiplies_is_followed(check_script):
    code = OVER_STEPS.format(at_restart="rows *= 1.0775", after_step="train(torch.zeros(int(rows), 64))")
    result = check_script("rows = 1.0" + code.replace("50_000", "15_000"), rehearse=20)
    assert result.doubts == [] and result.peak_allocated_bytes > GIB


def test_a_test_of_a_number_that_too_many_restarts_change_unevenly_is_a_doubt(check_script):
    code = OVER_STEPS.format(at_restart="share *= 0.99", after_step=f"if share < 0.01: {LARGE}")
    result = check_script("share = 1.0" + code, rehearse=20)
    assert result.verdict == "unknown" and "no jump could move" in result.doubts[0]


@pytest.mark.parametrize("test", ["torch.rand(1).item() < 0.001", "torch.randint(5000, ()) == 4999"])
def test_a_rare_draw_of_pytorchs_is_met(check_script, test):
    result = check_script(
        f"for _ in range(50_000):\n    train(torch.zeros(1, 64))\n    if {test}: {LARGE}", rehearse=20
    )
    assert result.doubts == [] and result.peak_allocated_bytes > GIB


@pytest.mark.parametrize(
    ("at_restart", "after_step"),
    [
        (f"if epoch % 150 == 0: {LARGE}", ""),
        (f"if epoch == len(loader) * 4 - 63: {LARGE}", ""),
        ("", f"if step % 100 == 0 and step == len(loader) * 307: {LARGE}"),
    ],
)
def test_a_test_that_is_made_only_now_and_then_is_reached(check_script, at_restart, after_step):
    result = check_script(OVER_STEPS.format(at_restart=at_restart, after_step=after_step), rehearse=20)
    assert result.doubts == [] and result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_the_count_of_a_second_models_rarer_updates_is_carried(check_script):
    code = f"""
        updates = 0
        for step in range(50_000):
            train(torch.zeros(1, 64))
            if step % 5 == 0:
                train(torch.zeros(2, 64))
                updates += 1
            if updates == 9000:
                {LARGE}
        """
    result = check_script(code, rehearse=20)
    assert result.doubts == [] and result.peak_allocated_bytes > GIB


HIDDEN = {
    "an attribute of a function": "def tick():\n    tick.n += 1\n    return tick.n\ntick.n = 0",
    "a default": "def tick(count=[0]):\n    count[0] += 1\n    return count[0]",
    "a partial": "def add(count):\n    count[0] += 1\n    return count[0]\ntick = functools.partial(add, [0])",
    "a method": "class C:\n    n = 0\n    def add(self):\n        self.n += 1\n        return self.n\ntick = C().add",
}


@pytest.mark.parametrize("place", HIDDEN)
def test_a_count_that_only_a_function_holds_is_moved(check_script, place):
    loop = f"for _ in range(8000):\n    train(torch.zeros(1, 64))\n    if tick() == 7000: {LARGE}"
    result = check_script(f"import functools\n{HIDDEN[place]}\n{loop}", rehearse=20)
    assert result.doubts == [] and result.peak_allocated_bytes > GIB


@pytest.mark.parametrize(
    ("schedulers", "factor"),
    [
        ("MultiStepLR(optimizer, [int(90_000 * share) for share in (0.37, 0.71)], 0.1)", "0.1**2"),
        ("CosineAnnealingLR(optimizer, 90_000, 0.025)", "0.25"),
        ("ExponentialLR(optimizer, 0.99999), StepLR(optimizer, 700, 0.98)", "0.99999**90_000 * 0.98**128"),
    ],
)
def test_a_schedulers_rate_is_true_after_a_jump(check_script, schedulers, factor):
    code = f"""
        from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, MultiStepLR, StepLR
        schedulers = [{schedulers}]
        for step in range(90_000):
            train(torch.zeros(32, 64))
            for each in schedulers:
                each.step()
        if abs(schedulers[-1].get_last_lr()[0] / (0.1 * {factor}) - 1) < 1e-4:
            {LARGE}
    """
    result = check_script(code, rehearse=20)
    assert result.loop.steps_rehearsed < 1000
    assert result.peak_allocated_bytes > GIB


@pytest.mark.parametrize("test", ["random.random() < 5e-6", "torch.rand(1).item() > 1 - 5e-6"])
def test_a_draw_that_only_a_long_run_meets_is_met(check_script, test):
    code = f"""
        import random
        for step in range(900_000):
            train(torch.zeros(32, 64))
            if {test}:
                {LARGE}
    """
    assert check_script(code, rehearse=20).peak_allocated_bytes > GIB


def test_a_progress_bar_may_be_the_count_of_the_steps(check_script):
    code = f"""
        from tqdm import tqdm
        with tqdm(total=50_000) as bar:
            while bar.n < bar.total:
                train(torch.zeros(32, 64))
                bar.update()
                if bar.n == 41_234:
                    {LARGE}
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.run.steps) == ("fits", 50_000)
    assert result.peak_allocated_bytes > GIB


@pytest.mark.parametrize(("slots", "steps"), [(400, 100_000), (100_000, 400)])
def test_a_list_of_free_slots_is_filled_no_further_than_its_end(check_script, slots, steps):
    code = f"""
        ring = [None] * {slots}
        for step in range({steps}):
            train(torch.zeros(32, 64))
            ring[step % len(ring)] = {KEPT}
    """
    result = check_script(code, rehearse=20)
    assert result.loop.steps_rehearsed < 400
    assert 800 * MIB < result.peak_allocated_bytes < 1100 * MIB


COLLATORS = {
    "an object": """
        class Collate:
            def __init__(self):
                self.calls = 0
            def __call__(self, samples):
                self.calls += 1
                return torch.zeros(5000 if self.calls > 9000 else 32, 64)
        collate = Collate()
    """,
    "a global": """
        calls = 0
        def collate(samples):
            global calls
            calls += len(samples)
            return torch.zeros(5000 if calls > 18_000 else 32, 64)
    """,
}


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_counts_its_calls_in_the_epochs_that_are_not_read(check_script, name):
    loop = """
        counting = DataLoader(range(200), 2, collate_fn=collate)
        for epoch in range(100):
            for x in counting:
                train(x)
    """
    result = check_script(COLLATORS[name] + loop, rehearse=20)
    assert (result.verdict, result.peak_allocated_bytes > 80 * 2**20) == ("fits", True)
