"""What a rank's script does with its process group, besides DDP's and FSDP's own work."""

import pytest
from checking import GIB, MIB

GROUP = """
    import torch.distributed as dist
    dist.init_process_group("nccl", "tcp://127.0.0.1:29513", None, 4, 0)
"""


def test_objects_are_exchanged_with_the_arguments_named(check_script):
    code = """
    on_host, gathered, own = dist.new_group(backend="gloo"), [None] * 4, [None]
    dist.all_gather_object(object_list=gathered, obj=3, group=on_host)
    dist.scatter_object_list(own, scatter_object_input_list=[5, 6, 7, 8])
    assert (gathered, own, dist.get_backend(on_host), dist.get_backend()) == ([3] * 4, [5], "gloo", "nccl")
    train(torch.zeros(32, 64))
    """
    assert check_script(GROUP + code).verdict == "fits"


def test_a_synchronised_batch_norm_needs_what_a_plain_one_does(check_script):
    code = """
    net = {}(nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 1, 1))).cuda()
    for step in range(20):
        net(torch.zeros(64, 3, 128, 128, device="cuda")).sum().backward()
        optimizer.step()
    """
    plain, synced = (
        check_script(GROUP + code.format(each)) for each in ("", "nn.SyncBatchNorm.convert_sync_batchnorm")
    )
    assert (synced.verdict, synced.loop.batches_traced) == ("fits", plain.loop.batches_traced)
    assert abs(synced.peak_allocated_bytes - plain.peak_allocated_bytes) < MIB


def test_a_hook_that_compresses_the_gradients_adds_its_copy(check_script):
    code = """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook
    net = nn.parallel.DistributedDataParallel(nn.Linear(8192, 8192, bias=False).cuda())
    net.register_comm_hook(None, {})
    net(torch.zeros(1, 8192, device="cuda")).sum().backward()
    """
    plain, halved = (check_script(GROUP + code.format(each)) for each in ("allreduce_hook", "fp16_compress_hook"))
    assert abs(halved.peak_allocated_bytes - plain.peak_allocated_bytes - 128 * MIB) < MIB


def test_the_first_rank_receives_a_sharded_optimizers_state_on_its_card(check_script):
    code = """
    from torch.distributed.optim import ZeroRedundancyOptimizer
    net = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4))).cuda()
    sharded = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, fused=True)
    net(torch.zeros(1, 4096, device="cuda")).sum().backward()
    sharded.step()
    """
    saving = "sharded.consolidate_state_dict()\n    assert len(sharded.state_dict()['state']) == 4"
    plain, saved = (check_script(GROUP + code + each) for each in ("", saving))
    assert saved.verdict == "fits" and saved.peak_allocated_bytes > plain.peak_allocated_bytes + 255 * MIB


def test_a_loss_that_is_gathered_from_the_ranks_is_unknown(check_script):
    code = """
    for (x,) in loader:
        losses = [torch.zeros((), device="cuda") for _ in range(4)]
        dist.all_gather(losses, train(x).detach())
        if sum(losses) > 3:
            torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    assert check_script(GROUP + code).peak_allocated_bytes > GIB


COUNTS = {
    "all_reduce": "dist.all_reduce(total := own.clone())",
    "several numbers": "dist.all_reduce(both := torch.cat([own, own])); total = both[1]",
    "a row for each rank": "(rows := own.new_zeros(4))[:1] = own; dist.all_reduce(rows); total = rows[3] * 4",
    "on the host": "dist.all_reduce(both := torch.tensor([2**28, 1])); total = both[0]",
    "functional": "total = dist._functional_collectives.all_reduce(own, 'sum', dist.group.WORLD)",
    "reduce": "dist.reduce(total := own.clone(), 0)",
    "gather": "dist.gather(own, parts := [torch.zeros_like(own) for _ in range(4)], 0); total = sum(parts)",
    "all_gather of floats": "dist.all_gather(parts := list(torch.zeros(4, 1).cuda()), own.float()); total = sum(parts)",
    "all_to_all": "dist.all_to_all_single(parts := own.new_zeros(4), own.repeat(4)); total = parts.sum()",
}


@pytest.mark.parametrize("kind", COUNTS)
def test_a_count_that_the_ranks_exchange_sizes_a_tensor(check_script, kind):
    code = f"""
    import torch.distributed._functional_collectives
    own = torch.tensor([2**28], device="cuda")
    {COUNTS[kind]}
    train(torch.zeros(32, 64))
    torch.empty(int(total.item()), dtype=torch.uint8, device="cuda")
    """
    assert GIB < check_script(GROUP + code).peak_allocated_bytes < 1.1 * GIB


@pytest.mark.parametrize(("backend", "copies"), [("nccl", 5), ("gloo", 0)])
def test_gathered_objects_go_through_the_card_under_nccl(check_script, backend, copies):
    code = f"""
    train(torch.zeros(32, 64))
    dist.all_gather_object([None] * 4, {{"scores": torch.zeros(2**26)}}, dist.new_group(backend="{backend}"))
    """
    assert 0 < check_script(GROUP + code).peak_allocated_bytes - copies * 256 * MIB < 64 * MIB
