"""Checks configs with one worker for the whole process, since starting one takes longer than most traces."""

import atexit
import functools
import os
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from packaging.version import Version

from oomcheck.config import load_config
from oomcheck.result import Result
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study
from tools.traps.record import AS_RECORDED

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
MIB, GIB = 2**20, 2**30
LARGE = "torch.empty(2**30, dtype=torch.uint8, device='cuda')"
"""Code that takes a GiB for a moment, so that a peak shows whether it ran."""


@functools.cache
def shared_tracer(for_scripts: bool, by_rules: bool) -> Tracer:
    """Scripts and `model` configs cannot share a worker, so each kind has its own."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    tracer = Tracer()
    atexit.register(tracer.close)
    return tracer


def answered(config, overrides=None, *, search=False, remedies=False, details=False, by_rules=False) -> Result:
    """`config` is a dict, or a path relative to configs/. `by_rules` hides bitsandbytes and DeepSpeed."""
    loaded = load_config(CONFIGS / config if isinstance(config, str) else config, overrides)
    hiding = {"PYTHONPATH": str(Path(__file__).with_name("without_libraries"))} if by_rules else {}
    with mock.patch.dict(os.environ, AS_RECORDED | hiding):
        return answer(
            Study(shared_tracer(loaded.settings.command is not None, by_rules)),
            loaded,
            search=search,
            remedies=remedies,
            details=details,
        )


def checked(config, overrides=None, **options) -> Result:
    result = answered(config, overrides, **options)
    assert result.has_figures, result.reason
    return result


def assumes(result: Result, words: str) -> bool:
    return any(words in sentence for sentence in result.assumptions)


def is_older(library, release):
    return Version(version(library)) < Version(release)
