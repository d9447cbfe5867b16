"""What comes late in a run is reached, and what only logs raises no doubt."""

import inspect

import pytest
import torch
from checking import GIB, LARGE, MIB

from oomcheck.tracing import instrument
from oomcheck.tracing.compiler import inlined


@pytest.mark.parametrize("epochs", [1, 3, 40])
def test_the_code_after_the_loop_is_reached(check_script, epochs):
    result = check_script(
        f"""
        for epoch in range({epochs}):
            for (x,) in loader:
                train(x)
        {LARGE}
    """,
        rehearse=150,
    )
    assert result.peak_allocated_bytes > GIB
    assert (result.run.epochs, result.run.steps) == (epochs, 100 * epochs)


def test_a_bound_that_the_run_never_meets_costs_nothing(check_script):
    result = check_script(f"""
        for step, (x,) in enumerate(loader):
            train(x)
            if step > 5000:
                {LARGE}
    """)
    assert (result.verdict, result.peak_allocated_bytes < 100 * MIB) == ("fits", True)


def test_logging_and_saving_raise_no_doubt(check_script):
    result = check_script("""
        import json, pickle
        best, correct, seen = 9.0, 0, 0
        for step, (x,) in enumerate(loader):
            loss = train(x)
            assert loss > 0
            if torch.isnan(loss):
                raise SystemExit("diverged")
            correct += (model(x.cuda()).argmax(1) == 0).sum().item()
            seen += len(x)
            if step % 10 == 0:
                print(f"{loss.item():.3f}", json.dumps([correct, correct / seen]), torch.cuda.memory_summary())
            if loss.item() < best:
                best = loss.item()
                torch.save({"model": model.state_dict(), "accuracy": correct / seen}, "best.pt")
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_the_failing_step_of_a_sorted_epoch_and_its_line(check_script):
    result = check_script(
        """
        samples = [torch.zeros(10 if index < 150 else 9000, 64) for index in range(200)]
        for x in DataLoader(samples, 10):
            train(x)
        """,
        gpu={"name": "t4", "memory": "1GiB"},
    )
    assert (result.verdict, result.failure.epoch, result.failure.step) == ("oom", 1, 16)
    assert result.failure.line.endswith("train.py:11")


def test_shuffled_data_counts_the_worst_batch_that_it_could_make(check_script):
    code = """
        torch.manual_seed(0)
        samples = [torch.zeros(2000 if index % 50 == 0 else 10, 64) for index in range(200)]
        for x in DataLoader({}, collate_fn=torch.cat):
            train(x)
    """
    shuffled = check_script(code.format("samples, 4, shuffle=True"))
    together = check_script(code.format("sorted(samples, key=len), 4"))
    assert shuffled.need_bytes == pytest.approx(together.need_bytes, rel=0.1)
    assert shuffled.peak_allocated_bytes < together.peak_allocated_bytes / 2  # its own order was a lucky one


def test_a_survey_that_cannot_finish_is_a_doubt_with_the_way_to_settle_it(check_script):
    result = check_script(
        """
        import time
        class Slow:
            def __len__(self): return 10_000
            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.zeros(10 + index % 7, 64)
        for x in DataLoader(Slow()):
            train(x)
        """,
        survey_timeout=0.2,
        rehearse=30,
    )
    assert result.verdict == "unknown"
    assert "survey_timeout" in result.doubts[0]


def test_the_search_needs_no_placeholder_and_agrees_with_one(check_script):
    code = """
        import sys
        for (x,) in DataLoader(TensorDataset(torch.zeros(1, 100, 64).expand(4000, -1, -1)), int(sys.argv[1])):
            train(x)
    """
    keys = {"gpu": {"name": "t4", "memory": "1GiB"}, "search": True}
    symbolic = check_script(code, command="python train.py 8", **keys)
    by_running = check_script(code, command="python train.py {batch_size}", batch_size=8, **keys)
    assert symbolic.max_safe_batch_size > 100
    assert symbolic.max_safe_batch_size == pytest.approx(by_running.max_safe_batch_size, rel=0.03)


OWN_BATCHES = """
    lengths = [10 + index**2 * 7 % 53 for index in range(3000)]
    lengths[2000] = 100_000

    def generated():
        for length in lengths:
            yield torch.zeros(length, 64).cuda()

    class Batches:
        def __iter__(self):
            return (torch.zeros(length, 64) for length in lengths)
"""


@pytest.mark.parametrize("source", ["generated()", "Batches()", "list(Batches())", "tqdm(Batches())"])
def test_batches_of_the_scripts_own_making_are_surveyed(check_script, source):
    result = check_script(
        f"""{OWN_BATCHES}
    from tqdm import tqdm
    for x in {source}:
        train(x)
    """,
        rehearse=50,
    )
    assert result.verdict == "fits", result.reason
    assert result.run.steps == 3000
    assert result.peak_allocated_bytes > 3 * 4 * 100_000 * 1024
    assert result.loop.batches_traced < 30


def test_batches_that_the_loop_cuts_for_itself_are_all_run(check_script):
    result = check_script(f"""{OWN_BATCHES}
    for index in range(1900, 2100):
        train(torch.zeros(lengths[index], 64))
    """)
    assert (result.verdict, result.worst_batch.step) == ("fits", 101)


@pytest.mark.parametrize("own_samples", [400, 40])
def test_lengths_from_a_file_replace_the_survey(check_script, tmp_path, own_samples):
    (tmp_path / "lengths.csv").write_text("frames\n" + "20\n" * 399 + "5000\n")
    result = check_script(
        f"""
        samples = [torch.zeros(10 + index % 9, 64) for index in range({own_samples})]
        for x in DataLoader(samples, 4, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)):
            train(x)
        """,
        data={"file": str(tmp_path / "lengths.csv"), "sampler": "sequential"},
        dims={"frames": {"column": "frames"}},
    )
    need = result.peak_allocated_bytes if own_samples == 400 else result.worst_possible_batch.peak_allocated_bytes
    assert need > 3 * 4 * 4 * 5000 * 1024


def test_a_sample_that_the_first_epoch_does_not_draw_counts(check_script):
    result = check_script(
        """
        class WithReplacement:
            epoch = 0
            def __iter__(self):
                self.epoch += 1
                return iter(torch.randint(5999 + (self.epoch > 20), (6000,)).tolist())
        samples = [torch.zeros(1, 64).expand(2**17 if index == 5999 else 4 + index % 5, -1) for index in range(6000)]
        for x in DataLoader(samples, 2, sampler=WithReplacement(), collate_fn=torch.cat):
            train(x)
    """,
        rehearse=20,
        gpu={"name": "t4", "memory": "1GiB"},
    )
    assert result.verdict in ("oom", "tight")


def test_a_guard_against_a_loss_that_is_not_finite_is_never_taken(check_script):
    code = """
    for (x,) in DataLoader(TensorDataset(torch.zeros(65536, 64)), 8192):
        loss = model(x.cuda()).square().mean()
        if GUARD:
            continue
        loss.backward()
        optimizer.step()
    """
    guarded, plain = (check_script(code.replace("GUARD", test)) for test in ("not torch.isfinite(loss)", "False"))
    assert guarded.peak_allocated_bytes == pytest.approx(plain.peak_allocated_bytes, rel=0.001)


def test_a_counter_in_a_buffer_that_only_places_a_write_is_no_doubt(check_script):
    code = """
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model
            self.register_buffer("keys", torch.zeros(4096, 1024))
            self.register_buffer("at", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            keys, at = self.inner(x), int(self.at)
            self.keys[at : at + len(keys)] = keys.detach()
            self.at[0] = (at + len(keys)) % 4096
            return keys

    model = Queue().cuda()
    for (x,) in loader:
        train(x)
    """
    assert check_script(code).verdict == "fits"


@pytest.mark.skipif(not torch.backends.cuda.is_built() or torch.__version__ < (2, 14), reason="it cannot compile")
def test_a_context_manager_inside_compiled_code_is_compiled(check_script):
    code = """
    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_of(x):
        with torch.autocast("cuda"):
            return model(x).sum()

    for (x,) in loader:
        loss_of(x.cuda()).backward()
    """
    result = check_script(code)
    assert result.verdict == "fits" and not any("without compiling" in each for each in result.assumptions)


def test_compiled_code_has_a_twin_of_every_hook():
    def signatures(hooks):
        members = {name: getattr(hooks, name) for name in dir(hooks) if not name.startswith("_")}
        return {
            name: len(inspect.signature(each).parameters) for name, each in members.items() if inspect.isroutine(each)
        }

    hooks = instrument._Hooks()
    assert signatures(inlined.Hooks) == signatures(hooks)
    assert signatures(inlined.Hooks.calls) == signatures(hooks.calls)
    assert signatures(inlined.Hooks.loops).items() <= signatures(hooks.loops).items()


def test_a_compiled_model_trains_in_a_while_loop(check_script):
    code = """
    model, step = torch.compile(model, backend="aot_eager"), 0
    while step < 6:
        train(torch.zeros(32, 64))
        step += 1
    """
    result = check_script(code)
    assert (result.verdict, result.run.steps) == ("fits", 6)


def test_a_compiled_function_follows_lengths_that_vary(check_script):
    code = """
    @torch.compile(backend="aot_eager")
    def loss_of(x):
        return model(x).flatten(0, 1).square().mean()

    batches = [torch.zeros(8, length, 64) for length in (300, 200, 100, 150, 120, 4000, 110)]
    for x in DataLoader(batches, None):
        loss_of(x.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    hollow, traced = check_script(code), check_script(code, hollow_calls=False)
    assert hollow.peak_allocated_bytes == pytest.approx(traced.peak_allocated_bytes, rel=0.001)


def test_an_evaluation_with_no_loader_is_named(check_script):
    code = """
        for step, (x,) in enumerate(loader, 1):
            train(x)
            if step % 40 == 0:
                with torch.no_grad():
                    model.eval()(torch.zeros(1, 64).cuda())
                model.train()
    """
    assert list(check_script(code).loop.evaluation) == ["every 40 steps"]


def test_the_account_holds_for_numpy_batches_and_an_evaluation_by_epoch_with_no_loader(check_script):
    result = check_script("""
        import numpy as np

        class Net(nn.Linear):
            def forward(self, rows):
                return super().forward(torch.from_numpy(rows).cuda())

        net = Net(64, 64).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for epoch in range(1, 10):
            for step in range(7):
                net(np.zeros((128, 64), np.float32)).sum().backward()
                optimizer.step()
            if epoch % 3 == 0:
                with torch.no_grad():
                    net.eval()(np.zeros((1, 64), np.float32))
                net.train()
    """)
    assert result.worst_batch.batch_size == 128 and "every 21 steps" in result.loop.evaluation
