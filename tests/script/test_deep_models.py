"""A script whose layers share one trace has the figures of one that is traced whole."""

import pytest

START = """\
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
model = nn.TransformerEncoder(layer, 10).cuda()
optimizer = torch.optim.AdamW(model.parameters())
"""
LOOP = """
{before}
for step in range(12):
    x = torch.ones(16, 50 + 30 * (step % 5), 64, device="cuda")
    try:
        with torch.autocast("cuda"):
            loss = {loss}
        loss.backward()
    except RuntimeError:
        continue
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
DDP = """
torch.distributed.init_process_group("nccl", rank=0, world_size=1, store=torch.distributed.HashStore())
model = nn.parallel.DistributedDataParallel(model, {})
"""
SCRIPTS = {
    "plain": ("", "model(x).mean()"),
    "DDP": (DDP.format(""), "model(x).mean()"),
    "DDP with views of its buckets": (DDP.format("gradient_as_bucket_view=True"), "model(x).mean()"),
    "two views late in the run": ("", "(model(x) * model(x) if step == 9 else model(x)).mean()"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_sharing_changes_no_figure(check_script, name):
    code = LOOP.format(before=SCRIPTS[name][0], loss=SCRIPTS[name][1])
    shared, traced = (check_script(code, start=START, hollow_calls=each) for each in (True, False))
    assert (shared.verdict, shared.peak_allocated_bytes) == ("fits", traced.peak_allocated_bytes)
    assert shared.peak_reserved_bytes == traced.peak_reserved_bytes
