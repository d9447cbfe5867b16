"""Writes a trap as a plain training script that takes the steps of its config."""

import itertools
from pathlib import Path
from typing import Any

from tools.traps.base import BATCH, GPU, WIDTH, Trap

_REPOSITORY = Path(__file__).resolve().parents[2]
_SCRIPT = """\
import random
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, {repository!r})
from {module} import {name}


class Samples(Dataset):
    def __init__(self, runs):
        self.lengths = [length for length, batches in runs for _ in range({batch} * batches)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        t = self.lengths[index]
        return {{{sample}}}


def forward(batch):
    return model(**{{name: tensor.cuda() for name, tensor in batch.items()}})


for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)
model = {name}().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(DataLoader(Samples({runs}), {batch}), 1):
    loss = forward(batch)
    (loss / {accumulation}).backward()
    if step % {accumulation} == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
_EVALUATION = """\
model.eval()
with torch.no_grad():
    for batch in DataLoader(Samples({runs}), {batch}):
        forward(batch)
"""


def script_of(trap: Trap) -> str:
    module, name = trap.factory.split(":")
    sample = [f'"x": torch.zeros(t, {WIDTH})']
    for key, tensor in trap.keys.get("inputs", {}).items():
        sample.append(f'"{key}": torch.full([{", ".join(tensor["shape"][1:])}], {trap.value})')
    script = _SCRIPT.format(
        repository=str(_REPOSITORY),
        module=module,
        name=name,
        batch=BATCH,
        sample=", ".join(sample),
        runs=[(length, len(list(run))) for length, run in itertools.groupby(trap.lengths)],
        accumulation=trap.keys.get("training", {}).get("gradient_accumulation", 1),
    )
    if evaluation := trap.keys.get("evaluation"):
        script += _EVALUATION.format(runs=[(evaluation["dims"]["t"], evaluation["steps"])], batch=BATCH)
    return script


def script_config(trap: Trap, folder: Path) -> dict[str, Any]:
    """Writes the script into `folder`, and returns the config that checks it."""
    file = folder / f"{trap.factory.rpartition(':')[2]}.py"
    file.write_text(script_of(trap))
    return {"command": f"python {file.name}", "folder": str(folder), "gpu": GPU}
