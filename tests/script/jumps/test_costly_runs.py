"""Habits of real projects that must not make every step a traced one, or every epoch a rehearsed one."""

import textwrap

import pytest
from checking import GIB, LARGE

VARYING = """
    import numpy as np

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.wide = nn.BatchNorm1d(64), nn.Linear(64, 4096)

        def forward(self, x, lengths, longest=None):
            x = self.norm(x.flatten(0, 1)).view(x.shape)
            {body}
            return self.wide(x)

    net = Net().cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    samples = [torch.zeros(10 + 37 * index % 90, 64) for index in range({count})]

    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    for epoch in range({epochs}):
        for x, lengths in DataLoader(samples, 2, collate_fn=pad):
            net(x.cuda(), lengths.cuda(){more}).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""
BODIES = {
    "the longest length": ("x = x * (torch.arange(lengths.max().item()).cuda() < lengths[:, None])[..., None]", ""),
    "a NumPy integer": ("x = x * torch.ones(longest, 1, device='cuda')", ", np.max(lengths.numpy())"),
}


@pytest.mark.parametrize("kind", BODIES)
def test_a_length_that_reaches_the_model_as_a_number_is_a_symbol(check_script, kind):
    code = VARYING.format(body=BODIES[kind][0], more=BODIES[kind][1], count=120, epochs=1)
    result, traced = check_script(code), check_script(code, hollow_calls=False)
    assert result.peak_allocated_bytes == traced.peak_allocated_bytes and not result.doubts
    assert result.loop.batches_traced < 8


def test_a_length_that_equals_a_size_only_by_chance_is_still_followed(check_script):
    body = "x = x.repeat(1, 50 if lengths[0].item() < x.shape[1] - 50 else 1, 1)"
    code = VARYING.format(body=body, more="", count=120, epochs=1)
    assert check_script(code).peak_allocated_bytes == check_script(code, hollow_calls=False).peak_allocated_bytes


def test_a_batch_that_comes_again_needs_no_new_trace_beside_a_batch_norm(check_script):
    code = VARYING.format(body="x = x[:, : lengths.min().item()]", more="", count=6, epochs=10)
    assert check_script(code).loop.batches_traced < 6


def test_a_hook_that_a_library_adds_in_each_step_needs_no_new_trace(check_script):
    result = check_script("""
        from transformers import GPT2Config, GPT2Model

        net = GPT2Model(GPT2Config(n_layer=1, use_cache=False)).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(30):
            net.enable_input_require_grads()
            net(torch.ones(2, 16, dtype=torch.long).cuda()).last_hidden_state.sum().backward()
            optimizer.step()
    """)
    assert result.loop.batches_traced < 5


def test_epochs_are_jumped_when_an_accumulation_runs_on_into_the_next(check_script):
    result = check_script(
        """
        step, batches = 0, DataLoader(TensorDataset(torch.zeros(14, 64)), 2)
        for epoch in (number for number in range(20_000)):
            for (x,) in batches:
                model(x.cuda()).mean().backward()
                step += 1
                if step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        assert (epoch, step) == (19_999, 140_000)
        """,
        rehearse=50,
    )
    assert (result.verdict, result.run.steps) == ("fits", 140_000) and result.loop.steps_rehearsed < 14_000


DECODER = """
    letters = dict(enumerate("_abc" * 256))

    def decode(scores):
        best, numbers = scores.argmax(1), []
        for at in range(len(best)):
            numbers.append(len(letters[best[at].item()]))
        return torch.empty(len(numbers), 2**20, dtype=torch.uint8, device="cuda")

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return decode(self.model(x))

    for (x,), _ in zip(loader, range(3)):
        train(x)
    with torch.no_grad():
        {call}(torch.zeros(2048, 64).cuda()))
"""


@pytest.mark.parametrize("call", ["decode(model", "(Reader()"])
def test_a_greedy_decoder_is_no_doubt_and_its_list_is_as_long(check_script, call):
    result = check_script(DECODER.format(call=call))
    assert (result.verdict, result.doubts) == ("fits", []) and 2 * GIB < result.peak_allocated_bytes < 2.1 * GIB


def test_large_batches_that_each_need_a_trace_are_run_after_a_late_change(check_script):
    body = "x = x[:, : lengths.sum().item()].repeat(40 if epoch >= 290 else 1, 1, 1) + sum(x[0, 0].unbind())"
    code = VARYING.format(body=body, more="", count=120, epochs=300)
    last = VARYING.format(body=body.replace("290", "0"), more="", count=120, epochs=1)
    assert check_script(code, rehearse=20).peak_allocated_bytes == check_script(last).peak_allocated_bytes


BESIDE_A_PICTURE = {
    "a field that no model gets": ("index % 5", "net(x.cuda()).sum() + boxes.cuda().sum()"),
    "a field that a model pins": ("3 + index % 2", "net(x.cuda(), boxes.cuda()).sum()"),
}


@pytest.mark.parametrize("kind", BESIDE_A_PICTURE)
def test_the_worst_possible_batch_counts_beside_a_length_that_is_no_symbol(check_script, kind):
    count, loss = BESIDE_A_PICTURE[kind]
    result = check_script(f"""
        class Net(nn.Conv2d):
            def forward(self, x, boxes=None):
                return super().forward(x) * (1 if boxes is None else len(boxes[0].tolist()))

        def pad(rows):
            height, width = (max(x.shape[axis] for x, _ in rows) for axis in (1, 2))
            pictures = [nn.functional.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x, _ in rows]
            return torch.stack(pictures), nn.utils.rnn.pad_sequence([boxes for _, boxes in rows], batch_first=True)

        net = Net(3, 256, 1).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        sides = [(200, 20), (20, 200), *((20 + index % 7, 20 + index % 5) for index in range(78))]
        samples = [(torch.zeros(3, *side), torch.zeros({count}, 4)) for index, side in enumerate(sides)]
        torch.manual_seed(1)
        for x, boxes in DataLoader(samples, 2, shuffle=True, collate_fn=pad):
            ({loss}).backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert result.worst_batch.peak_allocated_bytes < 2 * 256 * 200 * 200 * 4
    assert result.worst_possible_batch.peak_allocated_bytes > 2 * 256 * 200 * 200 * 4


UNEVEN_EPOCHS = {
    "an evaluation in every other epoch": (1, 40),
    "an evaluation in the middle of a batch": (4, 101),
}


@pytest.mark.parametrize("kind", UNEVEN_EPOCHS)
def test_epochs_are_jumped_though_each_is_unlike_the_last(check_script, kind):
    parts, period = UNEVEN_EPOCHS[kind]
    result = check_script(
        f"""
        step = 0
        for epoch in range(3000):
            for x in DataLoader(torch.zeros(80, 64), 4):
                for part in x.chunk({parts}):
                    train(part)
                    step += 1
                    if step % {period} == 0:
                        with torch.no_grad():
                            for held_out in DataLoader(torch.zeros(12, 64), 4):
                                model(held_out.cuda())
                        if step > 50_000:
                            torch.empty(2**30, dtype=torch.uint8, device="cuda")
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB and not result.doubts
    assert result.loop.epochs == 3000 and result.loop.steps_rehearsed < 3000


def test_the_epochs_of_a_while_loop_are_jumped_and_its_last_evaluation_is_run(check_script):
    result = check_script(
        """
        step = 0
        while step < 300_050:
            for (x,) in loader:
                train(x)
                step += 1
                if step % 70 == 0:
                    torch.empty(step, 1024, device="cuda")
                if step == 300_050:
                    break
        """,
        rehearse=20,
    )
    assert (result.run.steps, result.doubts, result.loop.steps_rehearsed < 3000) == (300_050, [], True)
    assert result.peak_allocated_bytes > 300_020 * 4096


@pytest.mark.parametrize("size", ["{170: 2**30}.get(epoch, 1)", "SIZES.get(epoch, 1)", "2**30 * (epoch // 10 == 17)"])
def test_a_costly_run_still_lands_on_an_epoch_that_a_table_or_a_quotient_picks(check_script, size):
    result = check_script(
        f"""
        SIZES, wide = {{170: 2**30}}, nn.ParameterList(torch.ones(1) for _ in range(5000)).cuda()
        model[0].extra = wide
        for epoch in range(400):
            for (x,) in DataLoader(TensorDataset(torch.zeros(40, 64)), 4):
                train(x)
            torch.empty({size}, dtype=torch.uint8, device="cuda")
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 500


def test_a_place_that_starts_again_in_an_inner_loop_is_never_carried_past_its_end(check_script):
    code = """
        class Shards:
            def __init__(self):
                self.rows, self.place = torch.zeros(2440, 64), 0
            def next_batch(self):
                batch = self.rows[self.place : self.place + 32].view(32, 64)
                self.place += 32
                if self.place + 32 > len(self.rows):
                    self.place = 0
                return batch

        shards = Shards()
        for step in range(5000):
            for _ in range(8):
                model(shards.next_batch().cuda()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.run.steps, result.loop.steps_rehearsed < 2000) == ("fits", 40_000, True)


def test_a_count_that_each_log_sets_back_needs_no_landing_at_every_log(check_script):
    code = """
        since_log = 0
        for step in range(1, 100_001):
            train(torch.zeros(32, 64))
            {}
            if step % 100 == 0:
                since_log = 0
    """
    counting, plain = (check_script(code.format(each), rehearse=20) for each in ("since_log += 1", "pass"))
    assert counting.loop.steps_rehearsed < 1.5 * plain.loop.steps_rehearsed


def test_epochs_that_sometimes_end_in_an_evaluation_are_counted_in_full(check_script):
    code = """
        short, step = DataLoader(TensorDataset(torch.zeros(320, 64)), 32), 0
        for epoch in range(1000):
            for (x,) in short:
                train(x)
                step += 1
                if step % 100 == 0:
                    with torch.no_grad():
                        for (x,) in short:
                            model(x.cuda())
    """
    assert check_script(code, rehearse=20).run.steps == 10_000


SAMPLERS = {
    "one with ten billion draws": "sampler=torch.utils.data.RandomSampler(clips, True, 10**10), batch_size=16",
    "one with no end": "sampler=(random.randrange(3000) for _ in itertools.count()), batch_size=16",
    "a generator that cannot return": "sampler=Endless(), batch_size=16",
    "batches that repeat": "batch_sampler=itertools.cycle([list(range(at, at + 15)) for at in range(0, 3000, 15)])",
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_an_order_that_goes_through_its_dataset_for_ever_is_read_once(check_script, name):
    code = f"""
        import itertools, random
        class Endless:
            def __iter__(self):
                while True:
                    yield random.randrange(3000)

        clips = [torch.zeros(4, 64)] * 3000
        clips[1234] = torch.zeros(3000, 64)
        for step, x in zip(range(30_000), DataLoader(clips, collate_fn=nn.utils.rnn.pad_sequence, {SAMPLERS[name]})):
            train(x)
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.doubts, result.run.steps) == ("fits", [], 30_000)
    assert result.peak_allocated_bytes > 15 * 3000 * 1024 * 4 * 3


LATE_CHANGES = {
    "makes larger batches": "([at % 50] * (64 if at < 20_000 else 512) for at in itertools.count())",
    "has no length": "([at % 50] * 64 for at in range(20_000))",
}


@pytest.mark.parametrize("words", LATE_CHANGES)
def test_a_sampler_that_changes_after_a_million_samples_is_a_doubt(check_script, words):
    code = f"""
        import itertools
        for step, x in zip(range(30_000), DataLoader(torch.zeros(50, 64), batch_sampler={LATE_CHANGES[words]})):
            train(x)
    """
    assert [words in each for each in check_script(code, rehearse=20).doubts] == [True]


def test_a_count_that_starts_again_where_no_jump_can_move_it_is_a_doubt(check_script):
    code = """
        import ctypes
        place = ctypes.c_int(4990)
        for step in range(20_000):
            train(torch.zeros(32, 64))
            place.value = (place.value + 1) % 5000
            if place.value == 4000:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=5)
    assert result.doubts or result.peak_allocated_bytes > GIB


def test_a_sampler_that_gives_the_length_of_an_epoch_and_never_ends_is_drawn_on(check_script):
    code = """
        class Endless:
            def __len__(self):
                return 10

            def __iter__(self):
                while True:
                    yield from ([at, at + 1] for at in range(0, 20, 2))

        batches = iter(DataLoader(torch.zeros(20, 64), batch_sampler=Endless()))
        for step in range(35):
            train(next(batches))
    """
    result = check_script(code)
    assert (result.verdict, result.run.steps) == ("fits", 35)


AT_A_TICK = {
    "a rare one": "2**30 * (tick % 400 == 399)",
    "a single one": "2**30 if tick == 700 else 1",
    "the last one": "tick * 2**20 + 30 * 2**20",
    "one that a count with no beat picks": "2**30 if uneven == 199 else 1",
}


@pytest.mark.parametrize("kind", AT_A_TICK)
def test_a_threshold_that_moves_on_is_a_periodic_test(check_script, kind):
    is_uneven = "uneven" in AT_A_TICK[kind]
    result = check_script(
        f"""
        seen = tick = tick_began = uneven = 0
        while seen < {400_000 if is_uneven else 3_000_000}:
            train(torch.zeros(32, 64))
            seen += 32
            if seen < tick_began + 3000:
                continue
            torch.empty({AT_A_TICK[kind]}, dtype=torch.uint8, device="cuda")
            uneven += {is_uneven} * (1 + tick * 7 % 3)
            tick, tick_began = tick + 1, seen
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB
    assert is_uneven or (result.loop.steps_rehearsed < 2000 and not result.doubts)


def test_two_models_in_one_autocast_block_run_hollow(check_script):
    code = """
        head = nn.Linear(1024, 4096).cuda()
        for (x,) in loader:
            with torch.autocast("cuda"):
                loss = head(model(x.cuda())).mean()
            loss.backward()
            optimizer.step()
    """
    result, traced = check_script(code), check_script(code, hollow_calls=False)
    assert result.peak_allocated_bytes == traced.peak_allocated_bytes and result.loop.batches_traced < 6


def test_putting_a_time_into_words_is_no_doubt(check_script):
    units = "".join(
        f"    elif seconds < 60**{power}:\n        return f'{{seconds}} {power}'\n" for power in range(2, 8)
    )
    words = "def words(seconds):\n    if seconds < 60:\n        return f'{seconds}'\n"
    words += units + "    else:\n        return f'{seconds} long'\n"
    code = "import time\nbegan = time.time()\nfor (x,) in loader:\n    train(x)\nprint(words(time.time() - began))"
    assert check_script(words + code).doubts == []


def test_a_sampler_that_is_seeded_by_the_epoch_is_shuffled(check_script):
    code = """
        class ByEpoch:
            def set_epoch(self, epoch):
                self.epoch = epoch

            def __iter__(self):
                return iter(torch.randperm(320, generator=torch.Generator().manual_seed(self.epoch)).tolist())

        (sampler := ByEpoch()).set_epoch(0)
        for x in DataLoader(torch.zeros(320, 64), 32, sampler=sampler):
            train(x)
    """
    assert check_script(code).loop.loaders[0].shuffled


def test_a_budget_that_cuts_only_full_batches_is_seen_to_change(check_script):
    code = """
        budget = 4
        for epoch in range(3):
            for x in DataLoader(rows, 64, collate_fn=cut):
                train(x)
            budget = 64 if epoch == 1 else 4
    """
    start = "rows = [torch.zeros(4096, 64)] * 256\ndef cut(samples):\n    return torch.cat(samples[:budget])\n"
    assert check_script(start + textwrap.dedent(code)).peak_allocated_bytes > 2 * GIB


def test_a_count_of_very_long_epochs_is_not_left_behind(check_script):
    code = f"""
        sampler = torch.utils.data.RandomSampler(range(64), True, 1_100_000)
        long = DataLoader(torch.zeros(64, 64), sampler=sampler)
        batches, epoch = iter(long), 0
        for step in range(6_000_000):
            try:
                x = next(batches)
            except StopIteration:
                epoch, batches = epoch + 1, iter(long)
                x = next(batches)
            train(x)
            if epoch == 4:
                {LARGE}
    """
    result = check_script(code, rehearse=20)
    assert result.doubts or result.peak_allocated_bytes > GIB


SIDES = {
    "a text that a later call turns into a size": f"""
        def name(loss):
            if loss < 0.01:
                return f"large"
            else:
                return f"small"
        for (x,) in loader:
            loss = train(x).item()
        if name(loss) == "large":
            {LARGE}
    """,
    "a side that ends the run early and then does more": f"""
        for step in range(20_000):
            if train(torch.zeros(8, 64)).item() < 0.01 and step > 9000:
                {LARGE}
                break
    """,
}


@pytest.mark.parametrize("kind", SIDES)
def test_a_side_that_seems_to_add_nothing_is_still_run(check_script, kind):
    assert check_script(SIDES[kind], rehearse=20).peak_allocated_bytes > GIB


COSTLY = """
    import bisect
    wide, LIMITS, SIDES = nn.ParameterList(torch.ones(1) for _ in range(5000)).cuda(), [170, 171], range(20, 400, 20)
    model[0].extra, SIDES = wide, list(SIDES)[:{sides}]
    for epoch in range(400):
        for (x,) in DataLoader(TensorDataset(torch.zeros(40, 64)), 4):
            train(x)
        torch.empty(SIDES[0], 2**30 // 20 if {test} else 1, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize("test", ["bisect.bisect(LIMITS, epoch) == 1", "sum(epoch >= each for each in LIMITS) == 1"])
def test_a_costly_run_lands_on_the_lists_that_it_searches_and_on_no_other(check_script, test):
    short, long = (check_script(COSTLY.format(test=test, sides=sides), rehearse=20) for sides in (1, 16))
    assert long.peak_allocated_bytes > GIB and long.loop.steps_rehearsed < 1.1 * short.loop.steps_rehearsed


def test_an_evaluation_with_gradients_and_no_loader_is_jumped(check_script):
    code = """
        train(torch.zeros(32, 64))
        model.eval()
        for user in range(2):
            model(torch.zeros(1, 64, device="cuda"))
        for user in range(20_000):
            scores = model(torch.zeros(2**18 if user == 15_000 else 1, 64, device="cuda"))
    """
    result = check_script(code, rehearse=20)
    assert result.peak_allocated_bytes > 2 * GIB and result.loop.steps_rehearsed < 2000


def test_a_collator_that_seeds_itself_is_not_surveyed_in_each_epoch(check_script, tmp_path):
    code = """
        import itertools
        seeds, calls = itertools.count(), []

        def cut(rows):
            generator = torch.Generator().manual_seed(next(seeds))
            return torch.stack(rows)[:, : torch.randint(1, 50, (), generator=generator)]

        batches = DataLoader(torch.zeros(6000, 50, 64), 2, shuffle=True, collate_fn=cut)
        for epoch in range(12):
            for x, _ in zip(batches, range(3)):
                train(x)
        assert next(seeds) < 4 * 3000
    """
    assert check_script(code).verdict == "fits"


def test_epochs_that_pass_over_their_last_batch_are_counted_and_jumped(check_script):
    code = """
        for epoch in range(3000):
            for index, (x,) in enumerate(loader):
                if index >= 99:
                    continue
                train(x)
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.loop.epochs == 3000 and result.loop.steps_rehearsed < 5000
