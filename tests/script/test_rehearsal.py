"""A run with hollow calls has the figures of the same run with every step traced, however it changes on the way."""

import pytest
from checking import GIB, LARGE, MIB

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.wide, self.repeats = nn.Linear(64, 64), nn.Linear(64, 8192), 1

        def forward(self, x, mask=None):
            return self.wide(self.body(x).repeat({repeats}, 1))

    net = Net().cuda()
    optimizer = torch.optim.AdamW(net.parameters())
    for step, (x,) in enumerate(loader):
        {change}
        net(x.cuda(){more}).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
CHANGES = {
    "an attribute": NET.format(repeats="self.repeats", change="net.repeats = 40 if step == 70 else 1", more=""),
    "a global": NET.format(repeats="REPEATS", change="REPEATS = 40 if step == 70 else 1", more=""),
    "an object's field": "\n    import types\n    plan = types.SimpleNamespace(sizes={})"
    + NET.format(repeats="plan.sizes['n']", change="plan.sizes['n'] = 40 if step == 70 else 1", more=""),
    "an environment variable": "\n    import os"
    + NET.format(repeats="int(os.environ['N'])", change="os.environ['N'] = '40' if step == 70 else '1'", more=""),
    "an iterator": "\n    import itertools\n    counter = itertools.count()"
    + NET.format(repeats="40 if next(counter) == 70 else 1", change="pass", more=""),
    "a value in the batch": NET.format(
        repeats="1 if mask.all() else 40",
        change="mask = torch.arange(4) < (3 if step == 70 else 4)",
        more=", mask.cuda()",
    ),
    "a length on the host": NET.format(
        repeats="int(mask.max())", change="mask = torch.tensor([1, 40 if step == 70 else 2])", more=", mask"
    ),
    "an integer argument": NET.format(repeats="40 if mask == 75 else 1", change="pass", more=", step + 5"),
    "an integer that is a size": NET.format(
        repeats="mask", change="n = 40 if step == 70 else 2 + step % 3", more=", mask=n"
    ),
    "a list that only a hook reads": """
        model[0].repeats = [1]
        model[0].register_forward_hook(lambda layer, _, out: out.repeat(layer.repeats[0], 1))
        for step, (x,) in enumerate(loader):
            model[0].repeats[0] = 40 if step == 70 else 1
            train(x)
    """,
    "a frozen part": NET.format(repeats="1", change="net.wide.requires_grad_(step >= 70)", more=""),
    "a hook": NET.format(
        repeats="1",
        change="step == 70 and net.wide.register_forward_hook(lambda _, __, out: out.repeat(40, 1))",
        more="",
    ),
    "a loss in one step": """
        for step, (x,) in enumerate(loader):
            out = model(x.cuda())
            loss = out.mean() + (out.repeat(400, 1).exp().mean() if step == 70 else 0)
            loss.backward()
            optimizer.step()
    """,
    "a gradient penalty": """
        for step, (x,) in enumerate(loader):
            x = x.repeat(50, 1).cuda().requires_grad_()
            loss = model(x).square().mean()
            if step % 30 == 29:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
            loss.backward()
            optimizer.step()
    """,
    "features from a hook": """
        features = {}
        model[1].register_forward_hook(lambda _, __, out: features.update(hidden=out))
        for step, (x,) in enumerate(loader):
            out = model(x.repeat(40 if step == 70 else 1, 1).cuda())
            (out.mean() + features["hidden"].square().mean()).backward()
            optimizer.step()
    """,
    "kept graphs": """
        losses = []
        for step, (x,) in enumerate(loader):
            losses.append(model(x.repeat(20, 1).cuda()).square().mean())
            if len(losses) == (30 if step > 40 else 2):
                sum(losses).backward()
                optimizer.step()
                losses.clear()
    """,
    "a sample that keeps its graph until the next step": """
        for step, (x,) in enumerate(loader):
            out = model(x.repeat(40, 1).cuda())
            out.square().mean().backward()
            optimizer.step()
            if step % 25 == 0:
                out = model(torch.zeros_like(x).repeat(40 + step, 1).cuda())
    """,
    "a graph that is dropped between a call and its backward pass": """
        kept = []
        for step, (x,) in enumerate(loader):
            loss = model(x.repeat(40, 1).cuda()).square().mean()
            if step % 20 == 9:
                kept.clear()
            loss.backward()
            optimizer.step()
            if step % 20 == 3:
                kept.append(model(x.repeat(400 + step, 1).cuda()).mean())
    """,
    "autocast around an evaluation": """
        for step, (x,) in enumerate(loader):
            train(x)
            with torch.no_grad(), torch.autocast("cuda"):
                model(x.repeat(1 + step, 1).cuda())
    """,
}


@pytest.mark.parametrize("change", CHANGES)
def test_hollow_calls_change_no_figure(check_script, change):
    hollow, traced = (check_script(CHANGES[change], hollow_calls=each) for each in (True, False))
    assert (hollow.verdict, hollow.run.steps) == ("fits", traced.run.steps), hollow.reason
    assert hollow.peak_allocated_bytes == pytest.approx(traced.peak_allocated_bytes, rel=0.002)
    assert (hollow.worst_batch.step, traced.loop.batches_traced) == (
        traced.worst_batch.step,
        traced.loop.steps_rehearsed,
    )


def test_a_steady_loop_is_nearly_all_hollow(check_script):
    result = check_script("""
        for step, (x,) in enumerate(loader):
            with torch.autocast("cuda"):
                loss = model(x[: 2 + step % 30].cuda()).square().mean()
            loss.backward()
            if step % 4 == 3:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    """)
    assert (result.loop.steps_rehearsed, result.loop.steps_skipped, result.loop.accumulation) == (100, 0, 4)
    assert result.loop.batches_traced < 15


def test_the_script_gets_true_batches_from_pytorchs_own_iterator(check_script):
    result = check_script("""
        lengths = torch.tensor([5] * 37 + [9000] + [5] * 2)
        batches = iter(DataLoader(lengths, 2))
        for count, pair in enumerate(batches, 1):
            assert type(pair) is torch.Tensor and type(len(pair)) is int and batches._num_yielded == count
            train(torch.zeros(pair.max(), 64))
    """)
    assert (result.verdict, result.worst_batch.step) == ("fits", 19)


def test_the_memory_counters_give_the_traced_figure(check_script):
    result = check_script("""
        kept = []
        for (x,) in loader:
            train(x)
            if torch.cuda.memory_allocated() < 2**30:
                kept.append(torch.empty(2**26, dtype=torch.uint8, device="cuda"))
        assert torch.cuda.max_memory_allocated() >= 2**30
    """)
    assert GIB <= result.peak_allocated_bytes < GIB + 100 * MIB


def test_a_model_that_the_script_drops_is_freed(check_script):
    result = check_script("""
        for step, (x,) in enumerate(loader):
            train(x)
            if step % 20 == 0:
                other = None
                other = nn.Linear(64, 2**20).cuda()
                other(x[:1].cuda())
    """)
    assert 256 * MIB < result.peak_allocated_bytes < 400 * MIB


def test_a_tensor_that_a_model_replaces_in_each_call_is_freed_there(check_script):
    code = """
    model = nn.Sequential(nn.Linear(64, 4096), nn.utils.weight_norm(nn.Linear(4096, 4096))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for (x,) in loader:
        train(x)
    """
    assert check_script(code).loop.batches_traced < 10


def test_a_model_that_saves_nothing_has_its_backward_pass_in_a_hollow_step(check_script):
    code = """
    model = nn.Embedding(2**16, 1024).cuda()
    for length in (8, 8, 8, 8, 9, 10, 11, 12, 2**16):
        hidden = model(torch.zeros(length, dtype=torch.long, device="cuda"))
        hidden.sum().backward()
        assert model.weight.grad is not None
        model.zero_grad()
    """
    hollow, traced = check_script(code), check_script(code, hollow_calls=False)
    assert hollow.loop.batches_traced < traced.loop.batches_traced
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes


def test_a_backward_pass_through_another_head_is_traced(check_script):
    code = """
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList([nn.Linear(64, 8), nn.Sequential(model, nn.Linear(1024, 2**15))])

        def forward(self, x):
            return [head(x) for head in self.heads]

    both = Heads().cuda()
    for step, (x,) in enumerate(loader):
        both(x.cuda())[int(step == 40)].mean().backward()
        both.zero_grad()
    """
    hollow, traced = check_script(code), check_script(code, hollow_calls=False)
    assert hollow.loop.batches_traced < 20 and hollow.peak_allocated_bytes == traced.peak_allocated_bytes


def test_a_count_that_a_model_only_computes_with_costs_no_traces(check_script):
    code = NET.format(repeats="1", change="pass", more=", mask=1000 + step").replace(", 1))", ", 1)) / mask")
    assert check_script(code).loop.batches_traced < 8


@pytest.mark.parametrize("made", ["weight - 0.1", "(weight - 0.1).detach().requires_grad_()"])
def test_weights_that_are_put_into_a_model_for_one_call_die_with_it(check_script, made):
    result = check_script(
        f"""
        for _ in range(4):
            for _ in range(20):
                fast = {{name: {made} for name, weight in model.named_parameters()}}
                loss = torch.func.functional_call(model, fast, torch.zeros(2, 64, device="cuda")).sum()
                torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            train(torch.zeros(2, 64))
        """
    )
    assert result.peak_allocated_bytes < 40 * 2**20


def test_the_last_loss_keeps_a_deleted_model_alive_as_its_graph_does(check_script):
    code = """
        for _ in range(20):
            optimizer.zero_grad()
            loss = model(torch.zeros(2, 64, device="cuda")).sum()
            loss.backward()
            optimizer.step()
        del model, optimizer
        torch.empty(2**26, device="cuda")
        """
    hollow, traced = check_script(code), check_script(code, hollow_calls=False)
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes


def test_an_argument_that_the_graph_saves_outlasts_one_that_it_does_not(check_script):
    code = """
        class Masked(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4096, 4096)

            def forward(self, x, lengths):
                return self.layer(x).sin().sin() * (lengths > 0)[:, None]

        masked = Masked().cuda()
        for x in DataLoader([torch.zeros(rows, 4096) for rows in [64, 128] * 10 + [4096, 64]], None):
            masked(x.cuda(), torch.ones(len(x)).cuda()).sum().backward()
            optimizer.step()
        """
    assert check_script(code).peak_allocated_bytes == check_script(code, hollow_calls=False).peak_allocated_bytes


def test_a_loop_over_two_lists_keeps_neither_alive(check_script):
    result = check_script(f"""
        def distance(queries):
            keys = [{LARGE}, model(queries[0])]
            return sum(key.numel() * query.sum() for query, key in zip(queries, keys))

        for (x,) in loader:
            (distance([x.cuda(), x.cuda()]) * model(x.cuda()).mean()).backward()
            {LARGE}
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert (result.doubts, result.peak_allocated_bytes < 1.1 * GIB, result.loop.batches_traced < 10) == ([], True, True)
