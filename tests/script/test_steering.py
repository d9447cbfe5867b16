"""Both sides of a branch on a made-up value are run, and an early stop hides neither the late epochs nor the end."""

import pytest
from checking import GIB, LARGE

SHORT = "for (x,), _ in zip(loader, range(3)):"


@pytest.mark.parametrize(
    "condition", ["loss.item() < 0.01", "loss < 0.01", "(loss > 2).sum().item() > 3", "time.time() - started > 3600"]
)
@pytest.mark.parametrize("then", ["pass", "break"])
def test_the_other_side_is_run_and_so_is_the_rest_of_the_loop(check_script, condition, then):
    result = check_script(f"""
        import time
        started = time.time()
        for step, (x,) in enumerate(loader):
            loss = train(x)
            if {condition}:
                {LARGE}
                {then}
    """)
    assert (result.verdict, result.doubts, result.peak_allocated_bytes > GIB) == ("fits", [], True)


@pytest.mark.parametrize(
    "condition",
    [
        "datetime.now() - started > timedelta(hours=1)",
        "(datetime.now() - started).total_seconds() > 3600",
        "datetime.now() > started + timedelta(hours=1)",
    ],
)
def test_a_branch_on_the_date_is_one_on_the_clock(check_script, condition):
    code = f"""
        from datetime import datetime, timedelta
        started = datetime.now()
        for step in range(3000):
            train(torch.zeros(32, 64))
            if {condition}:
                {LARGE}
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.doubts, result.peak_allocated_bytes > GIB) == ("fits", [], True)


@pytest.mark.parametrize("score", ["-train(x).item()", "(train(x) > 0).sum().item() / 7"])
@pytest.mark.parametrize("patience", [1, 3])
def test_early_stopping_does_not_hide_the_late_epochs(check_script, score, patience):
    result = check_script(f"""
        best, waited = -9.0, 0
        for epoch in range(30):
            {SHORT}
                score = {score}
            if epoch == 20:
                {LARGE}
            if score > best:
                best, waited = score, 0
            else:
                waited += 1
            if waited >= {patience}:
                break
    """)
    assert (result.verdict, result.run.steps, result.peak_allocated_bytes > GIB) == ("fits", 90, True)


def test_what_a_plateau_sets_off_is_run(check_script):
    result = check_script(f"""
        best, waited = 9.0, 0
        for epoch in range(12):
            {SHORT}
                loss = train(x).item()
            waited, best = (0, loss) if loss < best else (waited + 1, best)
            if waited == 4:
                {LARGE}
    """)
    assert result.peak_allocated_bytes > GIB


def test_the_code_after_a_loop_that_only_a_value_ends_is_run(check_script):
    result = check_script(
        f"""
        while train(torch.zeros(32, 64)).item() > 0.01:
            pass
        {LARGE}
        """,
        rehearse=30,
    )
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


def test_a_side_that_fails_on_made_up_values_is_a_doubt(check_script):
    result = check_script("""
        for (x,) in loader:
            if train(x).item() < 0.01:
                {}["missing"]
    """)
    assert (result.verdict, result.run.steps) == ("unknown", 100)
    assert "one side could not be run" in result.reason


@pytest.mark.parametrize(
    "change",
    [
        "if loss < 0.3 and step > 40: rows = 2**16",
        "if loss < 0.3: rows = min(4 * rows, 2**16)",
        "if loss < 0.3: (rows,) = grow()",
        "is_good = loss < 0.3; rows = grow()[0] if is_good else rows",
        "if int(time.time() - started) // 3600 >= 1: rows = 2**16",
        "if time.time_ns() > 1e9 * (started + 3600): rows = 2**16",
    ],
)
def test_a_late_stage_behind_an_unknown_value_is_reached(check_script, change):
    code = f"""
    import time
    rows, started = 8, time.time()
    grow = lambda: [min(4 * rows, 2**16)]
    for step in range(60):
        loss = train(torch.zeros(rows, 64)).item()
        {change}
    """
    result = check_script(code)
    assert result.verdict == "fits" and result.worst_batch.batch_size == 2**16


@pytest.mark.parametrize(
    "batch",
    [
        "torch.zeros(8 + 1000 * label, 64)",
        "torch.zeros({0: 8, 1: 16, 2: 4096}[label], 64)",
        "torch.zeros([8, 16, 4096][label], 64)",
        "pool[: 2 * label]",
        "pool[pool[:, 0].topk(label).indices]",
    ],
)
def test_a_size_that_follows_a_made_up_integer_is_a_doubt_that_a_bound_settles(check_script, batch):
    code = f"""
        pool = torch.zeros(4096, 64, device="cuda")
        for step in range(5):
            label = model(pool[:8]).mean(0)[:3].argmax().item()
            train({batch})
    """
    (doubt,) = check_script(code).doubts
    assert 'takes a size from values that cannot be known. Give the most as `bounds: {"train.py:21": N}`' in doubt
    low, high = (check_script(code, bounds={"train.py:21": most}) for most in (1, 2))
    assert (high.verdict, high.doubts, high.peak_allocated_bytes > low.peak_allocated_bytes) == ("fits", [], True)


def test_a_size_that_follows_a_made_up_score_is_a_doubt(check_script):
    result = check_script("""
        rows = 8
        for step in range(5):
            rows = max(int(100 / train(torch.zeros(rows, 64)).item()), 8)
    """)
    assert (result.verdict, len(result.doubts)) == ("unknown", 1)


def test_a_made_up_integer_that_sizes_nothing_is_no_doubt(check_script):
    result = check_script("""
        correct, names = 0, {0: "cat", 1: "dog", 2: "owl"}
        for (x,) in loader:
            loss = train(x)
            correct += (count := (loss.view(-1, 1) > 0).sum().item())
            print(loss / count, names[count], isinstance(correct, torch.Tensor), x[0, :count].tolist())
            torch.tensor([correct, 1], device="cuda")
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


SCORES = {
    "a comparison of arrays": "100 * (np.concatenate([chosen.cpu().numpy()] * 2) == np.tile(labels, 2)).mean()",
    "a count": "np.sum(scores.cpu().numpy().argmax(1) == labels).item() / 32",
    "a list of elements": "(np.array([*chosen.cpu().numpy()]) == labels).sum() / 32",
    "a list of lists": "float(np.mean(scores.cpu().numpy().tolist()))",
    "a library that reads a tensor": "np.linalg.norm(torch.cat([chosen, chosen]).cpu()).round(2)",
    "one of several results": "np.average(chosen.tolist(), returned=True)[0]",
    "an element": "scores.cpu().numpy()[0, 1]",
    "a function of a loss": "math.exp(scores.sum().item())",
    "bytes": "np.frombuffer(chosen.cpu().numpy().tobytes(), int).mean()",
    "a text": "float(f'{scores.sum().item():.3f}')",
    "a host tensor": "torch.zeros(2).fill_(scores.sum().item()).mean()",
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_that_went_through_numpy_is_still_unknown(check_script, name):
    result = check_script(f"""
        import json, math
        import numpy as np
        labels, best, waited = np.arange(32) % 2, 0, 0
        for epoch in range(30):
            {SHORT}
                train(x)
            if epoch == 20:
                {LARGE}
            with torch.no_grad():
                scores = model(x.cuda())[:, :2]
            chosen = scores.argmax(1)
            score = {SCORES[name]}
            print(f"{{score:.3f}}", json.dumps(float(score)))
            best, waited = (score, 0) if score > best else (best, waited + 1)
            if waited == 3:
                break
    """)
    assert (result.verdict, result.run.steps, result.peak_allocated_bytes > GIB) == ("fits", 90, True)


TARGETS = {
    "one of NumPy's under another name": "below(losses[-1], 0.2)",
    "a number of NumPy's on the left": "np.float32(0.2) > losses[-1]",
    "math's": "math.isclose(losses[-1], 0.2, abs_tol=0.1)",
    "a whole list": "np.allclose(losses[-2:], 0)",
    "an array's method": "(np.asarray(losses) < 0.2).any()",
    "a function of an array": "not np.all(np.asarray(losses) > 0.2)",
    "a test of the type first": "type(losses[-1]) is float and losses[-1] < 0.2",
    "an array of the script's own": "np.median(window) < 0.2",
}


def with_target(test):
    return f"""
        import math
        import numpy as np
        below, losses, window = np.less_equal, [], np.ones(4, np.float32)
        for step in range(20):
            losses.append(train(torch.zeros(8, 64)).item())
            window[step % 4] = losses[-1]
            if {test}:
                {LARGE}
    """


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_reached_whatever_makes_the_test(check_script, name):
    result = check_script(with_target(TARGETS[name]))
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


@pytest.mark.parametrize(
    "metric",
    ["if (scores < 0.5).any(): scores[scores < 0.5].max()", "if np.any(scores == 7): np.where(scores == 7)[0][0]"],
)
def test_a_metric_that_finds_nothing_in_a_made_up_mask_is_no_doubt(check_script, metric):
    result = check_script(f"""
        import numpy as np
        for x, in loader:
            train(x)
            scores = model(x.cuda()).detach().cpu().numpy()
            {metric}
    """)
    assert (result.verdict, result.run.steps) == ("fits", 100)


def test_a_loss_is_still_taken_to_be_a_finite_number(check_script):
    test = "np.isnan(np.array(losses)).any() or not np.all(np.isfinite(losses)) or not np.isscalar(losses[-1])"
    result = check_script(with_target(test))
    assert (result.verdict, result.peak_allocated_bytes < GIB) == ("fits", True)


def test_a_stop_at_a_rate_that_a_plateau_lowers_is_put_off(check_script):
    result = check_script(f"""
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        for epoch in range(30):
            {SHORT}
                loss = train(x).item()
            scheduler.step(loss)
            if optimizer.param_groups[0]["lr"] < 1e-4:
                break
    """)
    assert (result.verdict, result.run.steps) == ("fits", 90)


def test_what_numpy_computes_from_known_numbers_is_no_branch(check_script):
    result = check_script(f"""
        import numpy as np
        for step, (x,) in enumerate(loader):
            losses = train(x).detach().cpu().numpy()
            weight, least = 0.0 * step, 0.5
            if weight > 0 or weight > least or np.interp(step, [0, 100], [0, 1]) > 2:
                {LARGE}
            if np.mean(x.numpy()) > 1 or np.size(losses) > 1:
                {LARGE}
    """)
    assert (result.verdict, result.peak_allocated_bytes < GIB) == ("fits", True)


def test_a_size_that_follows_a_count_in_numpy_is_a_doubt(check_script):
    result = check_script("""
        for step in range(5):
            hard = (model(torch.zeros(32, 64).cuda()).detach().cpu().numpy()[:, 0] > 0).sum()
            train(torch.zeros(1 + hard, 64))
    """)
    assert (result.verdict, len(result.doubts)) == ("unknown", 1)


def test_an_unknown_number_can_be_written_as_yaml(check_script):
    result = check_script(f"""
        import yaml
        for (x,) in loader:
            loss = train(x).item()
            yaml.safe_dump({{"loss": loss}})
            if loss < 0.01:
                {LARGE}
    """)
    assert result.peak_allocated_bytes > GIB


@pytest.mark.parametrize(
    "cut",
    [
        "row[: row.index(0) if 0 in row else len(row)]",
        "row if 7 not in row else row[: row.index(7)]",
        "row[: row.index(2)] if any(token == 2 for token in row) else row",
    ],
)
def test_a_token_that_a_test_has_found_is_found_by_a_search_too(check_script, cut):
    result = check_script(f"""
        for step, (x,) in enumerate(loader):
            train(x)
            if step % 20 == 0:
                with torch.no_grad():
                    row = model(x.cuda()).argmax(1).tolist()
                if len({cut}) < len(row):
                    {LARGE}
    """)
    assert (result.verdict, result.doubts, result.peak_allocated_bytes > GIB) == ("fits", [], True)


SHORT_FIRST = """
    class Net(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            {inside}
            return x

    net = Net(64, 64).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in DataLoader([torch.zeros(20_000 if index == 30 else 10 + index, 64) for index in range(40)], None):
        loss = net(x.cuda()).sum()
        loss.backward()
        optimizer.step()
"""
HEAVY_ONLY_WHEN_LONG = {
    "in a model": SHORT_FIRST.format(
        inside="x = x + (torch.zeros(2**20, device='cuda') if x.sum() > 0 else x @ x.T).mean()"
    ),
    "in a model, the other way round": SHORT_FIRST.format(
        inside="x = x + (x @ x.T if x.sum() > 0 else torch.zeros(2**20, device='cuda')).mean()"
    ),
}


@pytest.mark.parametrize("place", HEAVY_ONLY_WHEN_LONG)
def test_the_side_that_needs_more_at_the_longest_batch_is_taken(check_script, place):
    assert check_script(HEAVY_ONLY_WHEN_LONG[place]).peak_allocated_bytes > GIB


@pytest.mark.parametrize("test", ["score > 0.5", "score < 5"])
def test_the_code_after_a_guard_clause_is_run(check_script, test):
    result = check_script(f"""
        def finish_unless_poor(score):
            if {test}:
                return
            torch.empty(2**30, dtype=torch.uint8, device="cuda")

        for epoch in range(2):
            for (x,) in loader:
                loss = train(x)
            if not epoch:
                finish_unless_poor(loss.item())
    """)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


@pytest.mark.parametrize(
    "stop", ["if loss >= best: raise Stop", "if not loss < best: raise Stop", "assert loss < best"]
)
def test_an_early_stop_by_an_exception_is_put_off(check_script, stop):
    result = check_script(f"""
        class Stop(Exception):
            pass

        best = float("inf")
        try:
            for epoch in range(10):
                loss = train(torch.zeros(2**17 if epoch == 7 else 8, 64)).item()
                {stop}
                best = loss
        except (Stop, AssertionError):
            pass
    """)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


def test_stages_that_cannot_all_be_gone_through_are_a_doubt(check_script):
    result = check_script("""
        sizes, stage = [8, 16, 32, 2**17], 0
        for epoch in range(10):
            if train(torch.zeros(sizes[stage], 64)).item() < 0.1:
                stage += 1
    """)
    assert result.verdict == "unknown" and "one side could not be run" in result.reason


@pytest.mark.parametrize(
    "draw",
    [
        "int(np.random.choice(np.arange(1, 1025)))",
        "random.sample(range(1, 1025), 1)[0]",
        "random.choices([1, 1024], cum_weights=[999, 1000])[0]",
    ],
)
def test_a_model_draws_the_largest_of_many_sizes(check_script, draw):
    result = check_script(f"""
        import random
        import numpy as np

        class Drawing(nn.Linear):
            def forward(self, x):
                torch.empty({draw} * 2**20, dtype=torch.uint8, device="cuda")
                return super().forward(x)

        model.insert(0, Drawing(64, 64).cuda())
        train(torch.zeros(8, 64))
    """)
    assert result.peak_allocated_bytes > GIB
