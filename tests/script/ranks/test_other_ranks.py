"""What a script's other ranks cost its first card: their own tensors there, and NCCL's communicators."""

import textwrap

import pytest
from checking import GIB, MIB
from torch.distributed.device_mesh import DeviceMesh

CONTEXT, NCCL = 135 * MIB, 128 * MIB
START = """\
import os, time
import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ.get("LOCAL_RANK", 0))


def gib(count, device="cuda"):
    return torch.empty(count << 30, dtype=torch.uint8, device=device)


def train(device="cuda", steps=50):
    model = nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.zeros(2, 4, device=device)).sum().backward()
        optimizer.step()


"""
JOIN = "dist.init_process_group('nccl'); torch.cuda.set_device(rank)\n"
SAVE = "if rank == 0:\n    torch.save(gib(1), 'last.pt')\ndist.barrier()\n"


@pytest.fixture
def on_four(check_script):
    def check(code, command="torchrun --nproc_per_node 4 train.py", **keys):
        return check_script(code, start=START, command=command, **keys)

    return check


@pytest.mark.parametrize(
    ("code", "each_holds"),
    [
        (f"early = gib(1)\n{JOIN}train()", GIB),
        (f"gib(1)\n{JOIN}train()", GIB),
        (f"{JOIN}table = gib(1, 'cuda:0')\ntrain()", GIB),
        (f"{JOIN}{SAVE}saved = torch.load('last.pt')\ntrain()", GIB),
        (f"{JOIN}{SAVE}saved = torch.load(open('last.pt', 'rb'))\ntrain()", GIB),
        (f"{JOIN}train()\n{SAVE}saved = torch.load('last.pt')\ntrain()", GIB),
        (f"gib(1)\ntorch.cuda.empty_cache()\n{JOIN}train()", 0),
        (f"torch.cuda.mem_get_info()\n{JOIN}train()", 0),
        (f"{JOIN}torch.cuda.synchronize(0)\ntrain()", 0),
    ],
    ids=["before set_device", "cached", "named", "loaded", "opened", "loaded later", "emptied", "asked", "waited for"],
)
def test_what_each_rank_puts_on_the_first_card_is_counted_with_a_context(on_four, code, each_holds):
    result = on_four(code)
    assert (result.verdict, result.overhead_bytes) == ("fits", CONTEXT + NCCL + 3 * (CONTEXT + each_holds))
    assert any("Each of the 3 other ranks" in note and "train.py:" in note for note in result.notes)


@pytest.mark.parametrize(
    "code",
    [
        f"{JOIN}table = gib(4)\ntorch.cuda.synchronize()\ntrain()",
        "dist.init_process_group('nccl')\ntable = gib(4, rank)\ntrain(rank)",
        f"if rank == 0:\n    table = gib(4)\n{JOIN}train()",
        "os.environ['CUDA_VISIBLE_DEVICES'] = str(rank)\ndist.init_process_group('nccl')\ntable = gib(4)\ntrain()",
        f"{JOIN}{SAVE}saved = torch.load('last.pt', map_location={{'cuda:0': f'cuda:{{rank}}'}})\ntrain()",
        f"{JOIN}while rank and not os.path.exists('ready'):\n    time.sleep(5)\ntrain()",
    ],
    ids=["set_device", "by index", "rank 0 alone", "a card each", "mapped", "waits for rank 0"],
)
def test_ranks_that_keep_to_their_own_cards_cost_the_first_nothing(on_four, code):
    result = on_four(code)
    assert (result.verdict, result.overhead_bytes) == ("fits", CONTEXT + NCCL)


def test_together_they_overflow_it(on_four):
    assert on_four(f"early = gib(4)\n{JOIN}train()").verdict == "oom"


def test_a_passing_crowd_that_may_overflow_is_a_doubt(on_four):
    result = on_four(f"gib(4)\ntorch.cuda.empty_cache()\n{JOIN}train()")
    assert result.verdict == "unknown" and "for a while" in result.reason


def test_a_late_load_beside_an_emptied_cache_is_not_held_against_training(on_four):
    result = on_four(f"{JOIN}train()\ntorch.cuda.empty_cache()\n{SAVE}saved = torch.load('last.pt')")
    assert (result.verdict, result.overhead_bytes) == ("fits", CONTEXT + NCCL)


def test_a_load_that_rank_one_cannot_reach_is_a_doubt_if_it_could_overflow(on_four):
    result = on_four(f"{JOIN}assert rank == 0\ntorch.save(gib(4), 'last.pt')\nsaved = torch.load('last.pt')\ntrain()")
    assert result.verdict == "unknown" and "map_location" in result.reason


def test_spawned_ranks_and_their_parent_each_have_a_context(on_four):
    code = """
        def work(rank):
            early = gib(1)
            dist.init_process_group('nccl', rank=rank, world_size=3)
            torch.cuda.set_device(rank)
            train()

        of_parent = gib(2)
        torch.multiprocessing.spawn(work, nprocs=3)
    """
    result = on_four(textwrap.dedent(code), "python train.py")
    assert result.overhead_bytes == 2 * CONTEXT + NCCL + 2 * (CONTEXT + GIB)


@pytest.mark.parametrize(
    ("code", "communicators"),
    [
        ("dist.new_group([0, 1])", 1),
        ("dist.all_reduce(x, group=dist.new_group([0, 1]))", 2),
        ("dist.all_reduce(x, group=dist.new_group([0], use_local_synchronization=True))", 1),
        ("dist.barrier(dist.new_group(backend='gloo'))", 1),
        (
            "from torch.distributed.tensor import DTensor, Partial, init_device_mesh\n"
            "DTensor.from_local(x, init_device_mesh('cuda', (2, 2)), [Partial(), Partial()]).full_tensor()",
            3,
        ),
    ],
    ids=["unused", "used", "of one rank", "gloo", "mesh"],
)
def test_nccl_is_counted_for_each_process_group_that_is_used(on_four, code, communicators):
    result = on_four(f"{JOIN}x = torch.ones(4).cuda()\ndist.all_reduce(x)\n{code}\ntrain()")
    assert result.overhead_bytes == CONTEXT + communicators * NCCL


@pytest.mark.parametrize(("before", "others_on_first_card"), [("", False), ("torch.cuda.set_device(0)\n", True)])
def test_a_mesh_takes_its_ranks_card_unless_one_was_chosen(on_four, before, others_on_first_card):
    result = on_four(f"{before}dist.init_device_mesh('cuda', (4,))\ntable = gib(1)\ntrain()")
    respects_a_choice = hasattr(DeviceMesh, "_setup_world_group_and_device")
    assert (result.need_bytes > 4 * GIB) == (others_on_first_card and respects_a_choice)


@pytest.mark.parametrize("test", ["own == 3", "2 == own", "own >= 2", "own in (2, 3)", "own % 4 == 2"])
def test_a_rank_that_does_more_at_the_end_decides(on_four, test):
    result = on_four(f"{JOIN}own = dist.get_rank()\ntrain()\nif {test}:\n    gib(2)")
    assert result.peak_allocated_bytes > 2 * GIB and not result.doubts


@pytest.mark.parametrize("size", ["own // 2 * 2", "(0, 0, 0, 2)[own]", "{0: 0, 1: 0, 2: 2, 3: 0}[own + 0]"])
def test_a_rank_that_a_quotient_or_a_table_gives_more_decides(on_four, size):
    result = on_four(f"{JOIN}own = dist.get_rank()\nkept = gib({size})\ntrain()")
    assert result.peak_allocated_bytes > 2 * GIB and not result.doubts


def test_ranks_that_do_more_than_the_first_decide(on_four):
    result = on_four(f"{JOIN}table = gib(2) if dist.get_rank() else None\ntrain()")
    assert result.peak_allocated_bytes > 2 * GIB and not result.doubts


def test_a_setting_that_is_zero_is_taken_for_no_rank(on_four):
    result = on_four(f"{JOIN}level = 0\nif level == 2:\n    gib(2)\ntrain()\nassert not dist.get_rank()")
    assert (result.verdict, result.doubts) == ("fits", []) and result.peak_allocated_bytes < GIB


def test_a_rank_that_is_singled_out_and_cannot_be_traced_is_a_doubt(on_four):
    result = on_four(f"{JOIN}train()\nif dist.get_rank() == 2:\n    1 / 0")
    assert result.verdict == "unknown" and "rank 2" in result.reason and "ZeroDivisionError" in result.reason
