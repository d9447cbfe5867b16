"""Where a landing is costly, a run lands only where that shows something, and still meets its peak."""

import pytest
from checking import GIB, LARGE

COSTLY = "model[0].extra = nn.ParameterList(torch.ones(1) for _ in range(5000)).cuda()"
"""Code that makes each step cost as much as a large model's does."""
READS_COUNTS = """
    import random

    class Net(nn.Linear):
        def forward(self, x, lengths):
            return sum(super(Net, self).forward(row[:length]).sum() for row, length in zip(x, lengths.tolist()))

    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    random.seed(0)
    net = Net(64, 64).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    lengths = [random.randrange(10, 100) for _ in range(1200)]
    lengths[2], lengths[800] = 900, 500
    samples = [torch.zeros(length, 64) for length in lengths]
    for step, (x, lengths) in enumerate(DataLoader(samples, 2, collate_fn=pad)):
        net(x.cuda(), lengths).backward()
        optimizer.step()
        if step % 10 == 0:
            {hit}
"""
HITS = {
    "a picture of the batch": "torch.empty(x.shape[1], 2**22, dtype=torch.uint8, device='cuda')",
    "a matrix of its frames": "torch.empty(x.shape[1], x.shape[1], 2048, device='cuda')",
}


@pytest.mark.parametrize("kind", HITS)
def test_a_periodic_test_meets_its_heaviest_batch_though_each_batch_needs_a_trace(check_script, kind):
    result = check_script(READS_COUNTS.format(hit=HITS[kind]), rehearse=20)
    assert result.peak_allocated_bytes > 1.9 * GIB and result.loop.steps_rehearsed < 300


def test_epochs_are_jumped_though_a_count_on_the_card_has_two_names(check_script):
    result = check_script(
        f"""
        model.register_buffer("seen", torch.zeros((), dtype=torch.long).cuda())
        for epoch in range(3000):
            train(torch.zeros(32, 64))
            model.seen += 1
            checkpoint = model.state_dict()
        {LARGE}
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_epochs_are_jumped_though_a_test_in_each_step_reads_the_size_of_the_batch(check_script):
    tests = "".join(f"                if len(x) * {factor} > 10**6: break\n" for factor in range(1, 12))
    result = check_script(
        f"""
        import random
        {COSTLY}
        for epoch in range(300):
            for _ in range(200):
                train(x := torch.zeros(random.randrange(2, 2000), 64))
{tests}
            if epoch == 250:
                {LARGE}
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 300


def test_a_costly_run_meets_each_entry_of_a_short_table_that_its_evaluations_go_round(check_script):
    result = check_script(
        f"""
        {COSTLY}
        turn, sizes = 0, [1] * 17 + [2**30] + [1] * 6
        for step in range(1, 60_001):
            train(torch.zeros(32, 64))
            if step % 500 == 0:
                turn = (turn + 1) % 24
                torch.empty(sizes[turn], dtype=torch.uint8, device="cuda")
        """,
        rehearse=20,
    )
    assert result.peak_allocated_bytes > GIB


UNREPEATABLE = {
    "an evaluation with the gradients on": """
        held_out = DataLoader(TensorDataset(torch.zeros(96, 64)), 32)
        for epoch in range(3):
            for (x,) in loader:
                train(x)
            for (x,) in held_out:
                scores = model(x.cuda())
    """,
    "a second look at a model that has trained": """
        critic = nn.Linear(1024, 1).cuda()
        for (x,) in loader:
            critic(model(x.cuda())).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            critic.zero_grad()
            score = critic(model(x.cuda()))
    """,
}


@pytest.mark.parametrize("kind", UNREPEATABLE)
def test_a_call_that_starts_as_training_does_and_has_no_backward_pass_is_counted(check_script, kind):
    result, traced = check_script(UNREPEATABLE[kind]), check_script(UNREPEATABLE[kind], hollow_calls=False)
    assert (result.peak_allocated_bytes, result.doubts) == (traced.peak_allocated_bytes, [])
    assert "evaluation" not in kind or result.loop.batches_traced < 20
