"""A call is not made hollow if what earlier calls left out of sight is not as it was for its trace."""

LOOP = """
for step in range(48):
    is_last = step % 4 == 3
    before(is_last)
    model(torch.ones(3000 if step == 42 else 64 + step % 5 * 8, 64, device="cuda")).mean().backward()
    if is_last:
        optimizer.step()
        optimizer.zero_grad()
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(torch.distributed.get_rank())
model = fully_shard(model.cuda())
optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.set_requires_gradient_sync
"""
ON_THE_WEIGHTS = """
def add_up(weight):
    weight.total = weight.grad.double() if weight.total is None else weight.total.add_(weight.grad)
    weight.grad = None

def before(is_last):
    for weight in model.parameters() if step % 4 == 0 else ():
        weight.total = None

for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(add_up)
"""


def test_gradients_that_a_hook_adds_up_are_there_at_the_largest_batch(check_script):
    hollow, traced = (check_script(ON_THE_WEIGHTS + LOOP, hollow_calls=each) for each in (True, False))
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes
    assert hollow.loop.batches_traced < 24


def test_the_whole_gradients_that_fsdp_keeps_between_updates_count_as_gradients(check_script):
    keys = {"command": "torchrun --nproc_per_node 4 train.py", "gpu": "4xt4"}
    hollow, traced = (check_script(SHARDED + LOOP, hollow_calls=each, **keys) for each in (True, False))
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes
    assert hollow.breakdown["gradients"] >= 4 * 2**20  # the larger layer, unsharded
