"""Runs each trap on the mock GPU, in a fork of one process, and writes its allocated peak to answers.json.

Usage: tools/mockcuda/run PYTHON -m tools.traps.record [NAME...]
"""

import json
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from tools.mockcuda.forks import in_fork
from tools.operators.answers import RELEASE, USUAL_RELEASE
from tools.reference.real.case import UNLIMITED_MIB, Case

USUAL = Path(__file__).with_name("answers.json")
ANSWERS = USUAL if RELEASE == USUAL_RELEASE else USUAL.with_name(f"answers-{RELEASE}.json")
"""Another release of torch needs a file only for the traps in which it allocates differently."""
AS_RECORDED = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
"""Has torch 2.15 and later keep cuBLAS's workspace, as 2.14 does, which most recorded answers come from."""


def _peak(case: Case) -> int:
    import numpy as np
    import torch

    from tools.reference.real.loop import Run

    case.set_up_mock(UNLIMITED_MIB)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    Run(case).train({})
    return torch.cuda.max_memory_allocated()


def main(names: list[str]) -> None:
    os.environ.update(AS_RECORDED)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that importing torch does not rule out a fork
    import torch._dynamo  # noqa: F401 (each optimizer imports it)

    from tools.traps import base

    base.on_mock = True
    traps = base.every_trap()
    answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names or traps:
            answers[name] = in_fork(partial(_peak, Case(traps[name].config(Path(folder)), Path(folder))))
            print(f"{name:28} {answers[name]:15,}", flush=True)
            ANSWERS.write_text(json.dumps({key: answers[key] for key in traps if key in answers}, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
