"""A sample of the reference, script and compiled cases, each through `oomcheck verify`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.measure_card.isolation import Row

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = (
    "cases/core/core-mlp-adam.yaml",
    "scripts/distillation/job.yaml",
    "kernels/compile-graph-break.yaml",
    "cases/core/core-resnet50-fp16-mixed.yaml",
    "scripts/unfreezing/job.yaml",
    "cases/core/core-own-gpt-fused.yaml",
    "cases/core/core-own-unet.yaml",
    "kernels/compile-checkpointing.yaml",
)
"""In tools/reference. The kinds take turns, so that a run cut short has some of each. None needs the model hub."""


def measure(share: slice) -> Iterator[Row]:
    for name in SAMPLE[share]:
        # The cases leave cuDNN's scratch out for the mock GPU's sake.
        flags = ["--set", "gpu.cudnn_scratch_scale=1", "--format", "json"]
        done = subprocess.run(
            [sys.executable, "-m", "oomcheck", "verify", f"tools/reference/{name}", *flags],
            cwd=ROOT,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        try:
            found = json.loads(done.stdout)
        except json.JSONDecodeError:
            found = {}
        if "measured" not in found:
            found = {"error": (done.stderr or done.stdout).replace(str(Path.home()), "~").strip()[-500:]}
        yield {"case": name, **found}
