"""Recorded reference cases, held to their answers with the tolerances of `tools/reference/compare`.

These are the cheap ones of each family that need no model hub and no length file from outside the repository.
"""

import functools
import sys
from importlib.util import find_spec

import pytest
import torch
from checking import checked, is_older

from tools.reference import judge
from tools.reference.real.case import CASES as FOLDER
from tools.reference.real.case import case_named

CASES = [
    "core-cost-volume",
    "core-mlp-adam",
    "core-own-bart",
    "core-own-convnext-channels-last",
    "core-own-gpt-fused",
    "core-own-gpt-reentrant",
    "core-own-mistral-window",
    "core-own-neox",
    "core-own-qwen3-lora",
    "core-own-resnet18-frozen",
    "core-own-roberta-classifier",
    "core-own-roberta-evaluation",
    "core-own-unet",
    "core-resnet50-fp16-mixed",
    "epoch-decoder-loop",
    "epoch-own-bart-grouped",
    "epoch-own-conformer-sortagrad",
    "epoch-own-fragmentation",
    "epoch-own-gpt-expandable",
    "epoch-own-packed-rounded",
    "epoch-own-roberta-collected",
    "gate-own-conformer-sequential",
    "gate-own-gpt",
    "gate-own-qwen3",
    "gate-own-unet",
    "gate-own-word-gru",
    "gpu-l40s-resnet50-b8",
    "gpu-l40s-vit-b-16-b8",
    "gpu-l40s-vit-b-16-ddp",
    "large-own-gpt-ddp-views",
    "large-own-mistral-fsdp-mixed",
    "large-own-neox-fsdp-unsharded",
    "report-llama-7b-ddp",
    "speech-deepspeech2-fp16-mixed",
    "speech-encoder-ctc",
    "speech-own-conformer",
    "speech-own-hubert",
    "speech-own-packed-lstm",
    "speech-own-word-lstm",
    "speech-own-word-rnn",
    "speech-packed-gru",
]


def can_run(name):
    """torchvision's wheels do not install beside a CPU build of torch, and 2.16's MSE keeps less than was recorded.

    Python 3.10 holds a call's arguments until it returns, so that packing frees its input later than was recorded.
    The GPT-NeoX of transformers 4.52 needs less than was recorded, on the mock GPU too.
    """
    text = case_named(name).read_text()
    outdated = name.startswith("gate") and "loss: mse" in text and torch.__version__ >= "2.16"
    outdated |= name == "speech-packed-gru" and sys.version_info < (3, 11)
    outdated |= "neox" in name and is_older("transformers", "4.57")
    return not outdated and ("torchvision" not in text or find_spec("torchvision") is not None)


@functools.cache
def judged(name):
    wanted = judge.answer(case_named(name))
    result = checked(case_named(name), search="max_safe_batch_size" in wanted)
    return judge.hold_against(name, wanted, result.to_dict())


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_recorded_answer(name):
    if not can_run(name):
        pytest.skip("it cannot be held to its answer with this torch")
    assert judged(name).faults == [], judged(name)


def test_the_median_errors_are_within_their_limits():
    """A small bias in every case passes each case's own tolerance."""
    medians = judge.medians((name, judged(name)) for name in CASES if can_run(name))
    for kind, limit in judge.MEDIAN.items():
        assert medians[kind] <= limit, kind


def test_every_family_has_a_case_here():
    assert set(map(judge.family, CASES)) == {judge.family(case.stem) for case in FOLDER.glob("*/*.yaml")}


def test_no_case_needs_a_length_file_from_outside_the_repository():
    assert [name for name in CASES if judge.borrowed_lengths(case_named(name))] == []
