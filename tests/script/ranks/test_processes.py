"""Trainings in a process of the script's own, and what Python runs after the script's last line."""

import pytest
from checking import GIB

LARGE = 'def large():\n    torch.empty(2**30, dtype=torch.uint8, device="cuda")\n'
EPOCH = "for (x,) in loader:\n    train(x)\n"
AT_THE_END = {
    "a thread": "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.5), large())).start()",
    "a thread that sleeps first": "import threading\nthreading.Timer(4, large).start()",
    "a thread that never ends": (
        "import threading, time\ndef watch():\n    large()\n    while True:\n        time.sleep(9)\n"
        "threading.Thread(target=watch).start()"
    ),
    "a task that is left in a pool": (
        "import time, concurrent.futures as futures\npool = futures.ThreadPoolExecutor(1)\n"
        "pool.submit(time.sleep, 1)\npool.submit(large)"
    ),
    "a handler": "import atexit\natexit.register(large)",
    "a handler after `sys.exit`": "import atexit, sys\natexit.register(large)\nsys.exit(0)",
    "`os._exit`": "import os\nlarge()\nos._exit(0)",
}


@pytest.mark.parametrize("kind", AT_THE_END)
def test_what_runs_as_python_ends_is_counted(check_script, kind):
    result = check_script(LARGE + EPOCH + AT_THE_END[kind])
    assert result.verdict == "fits" and result.peak_allocated_bytes > GIB


def test_a_handler_that_was_taken_back_is_not_run(check_script):
    code = LARGE + EPOCH + "import atexit\natexit.register(large)\natexit.unregister(large)"
    assert check_script(code).peak_allocated_bytes < GIB


def test_a_handler_that_only_tracing_breaks_is_a_doubt(check_script):
    code = LARGE + EPOCH + "import atexit\natexit.register(lambda: (torch.geqrf(model[0].weight), large()))"
    assert len(check_script(code).doubts) == 1


RANKS = """
    import os, torch, torch.distributed as dist, torch.multiprocessing as mp

    def run(rank):
        dist.init_process_group("nccl", "tcp://127.0.0.1:29512", None, 4, rank)
        torch.cuda.set_device({card})
        model = torch.nn.Linear(4096, 4096).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(5):
            model(torch.zeros(64, 4096, device="cuda")).sum().backward()
            optimizer.step()

    if __name__ == "__main__":
        {start}
"""
BY_HAND = "ranks = [mp.get_context({!r}).Process(target=run, args=(rank,)) for rank in range(4)]; "
STARTS = {
    "spawned and joined": BY_HAND.format("spawn") + "[p.start() for p in ranks]; [p.join() for p in ranks]",
    "forked and left": BY_HAND.format("fork") + "[p.start() for p in ranks]",
    "a context that is joined later": "assert mp.spawn(run, nprocs=4, join=False).join()",
}


@pytest.mark.parametrize("kind", STARTS)
@pytest.mark.parametrize("card", ["rank", "0"])
def test_ranks_that_are_started_by_hand_need_what_spawned_ones_do(check_script, kind, card):
    spawned, own = (
        check_script(RANKS.format(card=card, start=start), start="", gpu="4xt4")
        for start in ("mp.spawn(run, nprocs=4)", STARTS[kind])
    )
    assert (own.verdict, own.doubts, own.need_bytes) == ("fits", [], spawned.need_bytes)


def test_trainings_in_one_process_after_another_are_all_counted(check_script):
    code = """
        import multiprocessing, torch

        def run(rows):
            torch.nn.Linear(1024, 1024).cuda()(torch.zeros(rows, 1024, device="cuda")).sum().backward()

        for rows in (8, 2**18, 8):
            (process := multiprocessing.get_context("fork").Process(target=run, args=(rows,))).start()
            process.join()
            assert process.exitcode == 0
    """
    result = check_script(code, start="")
    assert result.verdict == "fits" and result.peak_allocated_bytes > 2 * GIB


def test_processes_that_take_one_another_s_place_count_as_many_as_run_at_once(check_script):
    start = BY_HAND.format("fork") + "[(at > 2 and ranks[at - 3].join(), p.start()) for at, p in enumerate(ranks)]"
    alone = RANKS.replace("dist.init_process_group", "print")
    spawned, own = (
        check_script(alone.format(card="0", start=each), start="", gpu="4xt4")
        for each in ("mp.spawn(run, nprocs=3)", start)
    )
    assert spawned.need_bytes <= own.need_bytes < 1.3 * spawned.need_bytes


@pytest.mark.parametrize("first", ["pass", "import time\nwhile time.process_time() < 3: pass"])
def test_an_evaluation_that_the_script_leaves_running_is_waited_for(check_script, first):
    program = first + "\nimport torch; torch.empty(20 * 2**30, dtype=torch.uint8, device='cuda')"
    code = EPOCH + f"import subprocess, sys\nsubprocess.Popen([sys.executable, '-c', {program!r}])"
    assert "at the same time" in check_script(code).doubts[0]


ON_THE_CARD = """
    def collate(rows):
        torch.empty({size}, dtype=torch.uint8, device="cuda")
        return torch.stack(rows).cuda()

    for x in DataLoader(torch.zeros(640, 64), 8, collate_fn=collate, num_workers={workers}):
        train(x)
"""


def test_what_a_collator_needs_on_the_card_counts(check_script):
    result = check_script(ON_THE_CARD.format(size=GIB, workers=0))
    assert result.verdict == "fits" and GIB < result.peak_allocated_bytes < 1.1 * GIB


@pytest.mark.parametrize(("size", "verdict"), [(8, "fits"), (4 * GIB, "unknown")])
def test_workers_that_use_the_card_are_a_doubt_if_it_may_not_hold_them(check_script, size, verdict):
    assert check_script(ON_THE_CARD.format(size=size, workers=4)).verdict == verdict
