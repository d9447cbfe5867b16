"""A jump over the steps of a long run changes neither its peak nor its counts."""

import pytest
from checking import GIB, LARGE, MIB, assumes

BATCH = "torch.zeros(32, 64)"


@pytest.mark.parametrize(
    "condition",
    [
        "step % 700 == 699",
        "step > 4000",
        "step & 4095 == 4095",
        "step > 3000 and not step & (step - 1)",
        "epoch == 37 and index == 5",
        "epoch in (20, 45)",
        "step > 3000 and step % 250 == 0",
        "step % 250 == 0 and step > 3000",
        "step in {3333: 'a table'}",
        "step < float('inf') and step == 4321",
    ],
)
def test_a_rare_branch_is_reached(check_script, condition):
    result = check_script(
        f"""
        step = 0
        for epoch in range(50):
            for index, (x,) in enumerate(loader):
                train(x)
                step += 1
                if {condition}:
                    {LARGE}
        assert step == 5000
        """,
        rehearse=50,
    )
    assert (result.verdict, result.doubts, result.run.epochs, result.run.steps) == ("fits", [], 50, 5000)
    assert result.peak_allocated_bytes > GIB
    assert result.loop.steps_rehearsed + result.loop.steps_skipped == 5000 > 5 * result.loop.steps_rehearsed


LOOPS = {
    "a counter in an object": """
        class State:
            done = 0
        state = State()
        while state.done < 100_000:
            train(torch.zeros(1 + state.done // 10, 64))
            state.done += 1
    """,
    "a local of a function": """
        def main():
            seen = 0
            for _ in range(100_000):
                train(torch.zeros(1 + seen // 320, 64))
                seen += 32
        main()
    """,
    "a scheduler": """
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
        for _ in range(100_000):
            train(torch.zeros(1 + round(scheduler.get_last_lr()[0]), 64))
            scheduler.step()
    """,
    "a decay": """
        tau = 1.0
        for _ in range(100_000):
            tau *= 0.9999
            train(torch.zeros(10_000 if tau < 1e-3 and tau > 0.999e-3 else 1, 64))
    """,
    "a size that grows now and then": """
        rows = 0
        for step in range(100_000):
            if step % 5000 == 0:
                rows += 500
            train(torch.zeros(rows, 64))
    """,
    "a loader that starts again": """
        def again():
            while True:
                yield from loader
        batches = again()
        for step in range(100_000):
            train(next(batches)[0][:1].repeat(1 + step // 10, 1))
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_jump_moves_the_scripts_own_variables(check_script, loop):
    result = check_script(LOOPS[loop], rehearse=30)
    short = check_script("for _ in range(3): train(torch.zeros(10_000, 64))")
    assert (result.verdict, result.run.steps) == ("fits", 100_000), result.reason
    assert result.peak_allocated_bytes == pytest.approx(short.peak_allocated_bytes, rel=0.005)
    assert result.loop.steps_rehearsed < 1000


def test_a_loop_in_an_installed_package_is_jumped_too(check_script, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "runner.py").write_text(
        "def is_due(step):\n    return step % 70_000 == 69_999\n\n"
        "def fit(train, rare):\n    for step in range(100_000):\n"
        "        train()\n        if is_due(step):\n            rare()\n"
    )
    code = f"""
        import runner
        runner.fit(lambda: train({BATCH}), lambda: {LARGE})
    """
    result = check_script(code, command="PYTHONPATH=site-packages python train.py", rehearse=30)
    assert (result.verdict, result.run.steps, result.peak_allocated_bytes > GIB) == ("fits", 100_000, True)


def test_what_skipped_steps_pile_up_is_counted_and_freed_with_the_pile(check_script):
    result = check_script(
        f"""
        for epoch in range(2):
            outputs = []
            for _ in range(4000):
                train({BATCH})
                outputs.append(torch.empty(2**16, device="cuda"))
            torch.cat(outputs)
        """,
        rehearse=30,
    )
    assert result.peak_allocated_bytes == pytest.approx(2000 * MIB, rel=0.03)
    assert result.loop.steps_skipped > 7000


def test_a_jump_lands_on_a_batch_that_is_larger_than_all_before_it(check_script):
    result = check_script(
        """
        for x in DataLoader([torch.zeros(90_000 if index == 2345 else 2 + index % 7, 64) for index in range(3000)]):
            train(x)
        """,
        rehearse=30,
        gpu={"name": "t4", "memory": "1GiB"},
    )
    assert (result.verdict, result.failure.step, result.loop.steps_skipped > 2000) == ("oom", 2346, True)


def test_a_jump_lands_where_a_rare_branch_meets_a_batch_that_is_not_the_largest(check_script):
    result = check_script(
        """
        rows = [8] * 3000
        rows[100], rows[1749] = 64, 48
        for step, x in enumerate(DataLoader([torch.zeros(count, 64) for count in rows], None), 1):
            train(x)
            if step % 50 == 0:
                torch.empty(len(x), 2**24, dtype=torch.uint8, device="cuda")
        """,
        rehearse=50,
    )
    assert result.loop.steps_skipped and result.peak_allocated_bytes > 48 * 16 * MIB


def test_a_jump_lands_where_a_rare_branch_meets_the_highest_pile(check_script):
    code = """
        kept = []
        for step in range(1, 3001):
            train(torch.zeros(32, 64))
            kept.append(torch.empty(2**20, dtype=torch.uint8, device="cuda"))
            if step % 70 == 0:
                torch.empty(2**28, dtype=torch.uint8, device="cuda")
            if step % 160 == 0:
                kept.clear()
        """
    jumped, whole = check_script(code, rehearse=50), check_script(code, rehearse="all")
    assert jumped.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.01)


def test_a_list_that_a_periodic_branch_empties_gains_nothing_over_whole_periods(check_script):
    result = check_script(
        """
        features = []
        for step in range(1, 200_001):
            train(torch.zeros(32, 64))
            features.append(torch.empty(2**18, device="cuda"))
            if step % 100 == 0:
                torch.cat(features)
                features = []
        """,
        rehearse=50,
    )
    assert (result.verdict, result.doubts, result.run.steps) == ("fits", [], 200_000)
    assert 200 * MIB < result.peak_allocated_bytes < 230 * MIB and result.loop.steps_rehearsed < 2000


def test_each_pile_gets_what_the_skipped_steps_would_have_added_to_it(check_script):
    code = """
        window, history = [], []
        for step in range(1, 2001):
            train(torch.zeros(32, 64))
            window.append(torch.empty(2**18, device="cuda"))
            history.append(torch.empty(2**16, device="cuda"))
            if step % 100 == 0:
                window = []
        torch.stack(history)
        """
    assert check_script(code, rehearse=900).peak_allocated_bytes == pytest.approx(1020 * MIB, rel=0.01)


@pytest.mark.parametrize("steps", range(160, 165))
def test_the_last_hit_of_a_rare_branch_is_run_however_near_the_end(check_script, steps):
    result = check_script(
        f"""
        kept, step = [], 0
        while step < {steps}:
            train(torch.zeros(32, 64))
            kept.append(torch.empty(2**20, device="cuda"))
            step += 1
            if step % 8 == 0:
                {LARGE}
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB + 160 * 4 * MIB


def test_a_counter_that_no_jump_can_reach_is_a_doubt(check_script):
    code = f"""
        import itertools
        counter = itertools.accumulate(itertools.repeat(1))
        for _ in range(3000):
            train({BATCH})
            if next(counter) == 2500:
                {LARGE}
    """
    result = check_script(code, rehearse=30)
    assert [(guess.key, guess.line[-12:]) for guess in result.guesses if guess.is_doubt] == [
        ("rehearse", "/train.py:23")
    ]


def test_a_loop_with_no_end_is_left_at_the_horizon(check_script):
    result = check_script(f"while True: train({BATCH})", rehearse=30)
    assert (result.verdict, result.run.steps >= 1_000_000) == ("fits", True)
    assert assumes(result, "no end")


LATE_PEAKS = {
    "a list of sizes": ("sizes = [8] * 700; sizes[520] = 4096", "sizes[step]"),
    "a slice of samples": (
        "rows = [torch.zeros(8)] * 702; rows[520] = torch.zeros(4096)",
        "max(map(len, rows[step : step + 2]))",
    ),
    "a remainder in a variable": ("late = lambda rest: 8 if rest != 0 else 4096", "late(step % 520)"),
    "a key of a dict": ("sizes = {520: 4096}", "sizes.get(step, 8)"),
    "a case": ("def size(step):\n    match step:\n        case 520: return 4096\n    return 8", "size(step)"),
    "a bisection": ("import bisect; ends = [520, 521]", "(8, 4096, 8)[bisect.bisect(ends, step)]"),
    "a quotient": ("last = 260", "4096 if step // 2 == last else 8"),
    "a stage": ("stages = {130: 4096}", "stages.get(int(step / 4), 8)"),
    "an iterator of sizes": ("sizes = iter([8] * 400 + [4096] + [8] * 400)", "next(sizes)"),
    "a count": ("import itertools; count = itertools.count()", "8 * next(count) + 8"),
    "a counter in a tensor": ("count = torch.zeros((), dtype=torch.long)", "8 * int(count.add_(1))"),
}


@pytest.mark.parametrize("kind", LATE_PEAKS)
def test_a_jump_meets_a_late_peak_that_no_test_of_the_step_shows(check_script, kind):
    before, rows = LATE_PEAKS[kind]
    code = f"{before}\nfor step in range(1, 700):\n    train(torch.zeros({rows}, 64))"
    jumped, whole = (check_script(code, rehearse=steps) for steps in (40, "all"))
    assert jumped.loop.steps_skipped > 400 and not jumped.doubts
    assert jumped.peak_allocated_bytes == whole.peak_allocated_bytes


def test_a_size_that_follows_what_no_jump_can_move_is_a_doubt(check_script):
    code = "seen = set()\nfor step in range(700):\n    seen.add(step); train(torch.zeros(8 * len(seen), 64))"
    assert "no jump could move" in check_script(code, rehearse=40).doubts[0]


def test_a_slice_of_an_endless_iterator_ends_where_it_should(check_script):
    code = "import itertools\nfor (x,) in itertools.islice(itertools.cycle(loader), 700):\n    train(x)"
    assert check_script(code, rehearse=40).run.steps == 700


def test_a_place_that_starts_again_very_often_stays_inside_its_data(check_script):
    code = """
    rows, place = torch.zeros(40 * 32, 64), 0
    for step in range(100_000):
        train(rows[place : place + 32].view(32, 64))
        place += 32
        if place + 32 > len(rows):
            place = 0
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.loop.steps_skipped > 90_000


def test_a_stage_that_counts_restarts_is_reached(check_script):
    code = """
    since = stage = 0
    for step in range(4000):
        train(torch.zeros(40_000 if stage == 60 else 32, 64))
        since += 1
        if since >= 50:
            since, stage = 0, stage + 1
    """
    result = check_script(code, rehearse=20)
    assert result.loop.steps_skipped > 2000 and result.peak_allocated_bytes > 40_000 * 1024 * 4 * 2


def test_tests_of_the_data_do_not_hold_a_jump_up(check_script):
    code = """
    import random

    for step in range(50_000):
        lengths = [random.randint(1, 900) for _ in range(64)]
        longest, room = 0, random.randint(500, 999)
        for length in lengths:
            if longest < length <= room:
                longest = length
        train(torch.zeros(32, 64))
    """
    assert check_script(code, rehearse=20).loop.steps_rehearsed < 1500


def test_a_loop_that_samples_until_a_length_is_moved_with_its_tokens(check_script):
    code = """
    for step in range(3000):
        train(torch.zeros(32, 64))
        if step % 100 == 0:
            made = torch.zeros(4, 8, 64, device="cuda")
            while made.size(1) < 40:
                with torch.no_grad():
                    made = torch.cat((made, model(made)[:, -1:, :64]), dim=1)
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.loop.steps_skipped > 2000


def test_a_jump_leaves_a_loggers_queue_alone(check_script):
    result = check_script(
        """
        import queue
        messages = queue.Queue()
        for epoch in range(50):
            for (x,) in loader:
                messages.put(train(x).item())
        assert messages.unfinished_tasks == messages.qsize() < 5000
        """,
        rehearse=50,
    )
    assert (result.verdict, result.run.steps) == ("fits", 5000) and result.loop.steps_skipped > 4000


def test_an_iterator_that_counts_the_epochs_gives_no_more_for_a_jump(check_script):
    result = check_script(
        f"""
        class Epochs:
            current = 0

            def __iter__(self):
                return self

            def __next__(self):
                if self.current >= 3000:
                    raise StopIteration
                self.current += 1
                return self.current

        for epoch in Epochs():
            for _ in range(3):
                train({BATCH})
        """,
        rehearse=20,
    )
    assert (result.run.steps, result.doubts) == (9000, [])


def test_a_table_that_skipped_epochs_would_have_filled_stops_only_their_jumps(check_script):
    result = check_script(
        """
        seen = {-1: 0}
        for epoch in range(40):
            for step in range(5000):
                train(torch.zeros(8, 64))
            seen[epoch] = seen[epoch - 1] + 1
        torch.empty(seen[39], 2**25, dtype=torch.uint8, device="cuda")
        """,
        rehearse=20,
    )
    assert (result.run.steps, result.doubts) == (200_000, []) and result.peak_allocated_bytes > 40 * 2**25
    assert result.loop.steps_rehearsed < 3000 and result.loop.batches_traced < 100


@pytest.mark.parametrize("bar", ["RichProgressBar", "type('Own', (RichProgressBar,), {})"])
def test_a_jump_over_lightnings_epochs_leaves_its_progress_bar_alone(check_script, bar):
    pytest.importorskip("lightning")
    result = check_script(
        f"""
        import lightning
        from lightning.pytorch.callbacks import RichProgressBar

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                return self.model(batch[0]).mean()

            validation_step = training_step

            def configure_optimizers(self):
                return optimizer

        trainer = lightning.Trainer(max_epochs=3000, callbacks=[{bar}()], logger=False, enable_checkpointing=False)
        few = DataLoader(TensorDataset(torch.zeros(12, 64)), 4)
        trainer.fit(Task(), few, few)
        """,
        rehearse=20,
    )
    assert (result.verdict, result.loop.epochs) == ("fits", 3000) and result.loop.steps_rehearsed < 3000


LOGGERS = {
    "a count of its own": "seen = 0\n    for batch in batches:\n        yield batch\n        report(seen := seen + 1)",
    "enumerate": "for seen, batch in enumerate(batches, 1):\n        yield batch\n        report(seen)",
}


@pytest.mark.parametrize("kind", LOGGERS)
@pytest.mark.parametrize("around", ["{}", "tqdm({})", "(each for each in {})"])
def test_a_generator_that_passes_a_loaders_batches_on_is_moved_with_the_loop(check_script, kind, around):
    result = check_script(
        f"""
from tqdm import tqdm

def report(seen):
    if seen == 7000:
        {LARGE}

def logged(batches):
    {LOGGERS[kind]}

for (x,) in {around.format("logged(DataLoader(TensorDataset(torch.zeros(8000, 64))))")}:
    train(x)
""",
        rehearse=20,
    )
    assert (result.doubts, result.peak_allocated_bytes > GIB, result.loop.steps_rehearsed < 1000) == ([], True, True)


COUNTED = {
    "under a bar": "for step, (x,) in tqdm(enumerate(many), total=len(many)):\n    run(step, x)",
    "beside a range": "for step, (x,) in tqdm(zip(range(8000), many)):\n    run(step, x)",
    "beside a count": "for twice, (x,) in tqdm(zip(itertools.count(0, 2), many)):\n    run(twice // 2, x)",
    "in an expression": "for step, x in ((step, x) for step, (x,) in enumerate(many)):\n    run(step, x)",
    "by next": "steps = enumerate(many)\nfor _ in range(8000):\n    step, (x,) = next(steps)\n    run(step, x)",
    "taken up again": """
steps = enumerate(many)
for phase in range(8):
    for step, (x,) in steps:
        run(step, x)
        if step % 1000 == 999:
            break
""",
    "in a slice that is taken up again": """
first, step = itertools.islice(itertools.chain(many, many), 8000), 0
for phase in range(9):
    for (x,) in itertools.islice(first, 1000):
        run(step, x)
        step += 1
""",
    "in a generator's range": """
def numbered(batches):
    for step in range(8000):
        yield step, next(batches)

for step, (x,) in numbered(iter(many)):
    run(step, x)
""",
}


@pytest.mark.parametrize("kind", COUNTED)
def test_what_pythons_own_iterators_count_is_moved_with_the_loop(check_script, kind):
    result = check_script(
        f"""
import itertools
from tqdm import tqdm

many = DataLoader(TensorDataset(torch.zeros(8000, 64)))

def run(step, x):
    train(x)
    if step == 7000:
        {LARGE}

{COUNTED[kind]}
""",
        rehearse=20,
    )
    assert (result.doubts, result.run.steps) == ([], 8000)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


@pytest.mark.parametrize(
    "sizes",
    [
        "itertools.chain(itertools.repeat(1, 7000), itertools.repeat(2**16))",
        "iter(np.where(np.arange(8000) == 7000, 2**16, 1))",
        "(2**16 if step == 7000 else 1 for step in range(8000))",
    ],
)
def test_a_schedule_that_is_drawn_beside_the_batches_is_moved(check_script, sizes):
    result = check_script(
        f"""
        import itertools
        import numpy as np

        sizes = {sizes}
        for _ in range(8000):
            train(torch.zeros(int(next(sizes)), 64))
        """,
        rehearse=20,
    )
    assert (result.doubts, result.peak_allocated_bytes > GIB, result.loop.steps_rehearsed < 1000) == ([], True, True)


@pytest.mark.parametrize("take", ["pop()", "pop(0)"])
def test_a_loop_that_empties_a_list_meets_its_items_and_ends(check_script, take):
    result = check_script(
        f"""
        for epoch in range(50):
            sizes = [2**16 if place == 100 else 1 for place in range(200)]
            while sizes:
                train(torch.zeros(sizes.{take}, 64))
        """,
        rehearse=20,
    )
    assert (result.doubts, result.run.steps) == ([], 10_000)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 2000


def test_a_length_that_rises_evenly_for_a_while_is_not_taken_for_a_count(check_script):
    code = """
        import random
        lengths = [*range(40), *random.Random(0).choices(range(40), k=660)]
        file = open("lengths.txt", "w+")
        file.writelines(f"{length}\\n" for length in lengths)
        file.seek(0)
        for step in range(700):
            train(torch.zeros(32, 64))
            if int(file.readline()) > 100:
                print("a long one")
    """
    result = check_script(code, rehearse=12)
    assert result.loop.steps_skipped > 100 and not result.doubts


def test_a_count_out_of_reach_is_not_excused_by_starting_again_in_each_epoch(check_script):
    code = """
        file = open("counts.txt", "w+")
        file.writelines(f"{count}\\n" for count in range(700))
        for epoch in range(6):
            file.seek(0)
            for step in range(700):
                train(torch.zeros(32, 64))
                if int(file.readline()) > 600:
                    torch.empty(2**30, device="cuda")
    """
    assert "no jump could move" in check_script(code, rehearse=12).doubts[0]
