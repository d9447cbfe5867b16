"""`_BASE_` means what it means to fvcore, wherever both loaders take a file."""

import pytest
import yaml
from fvcore.common.config import CfgNode

from oomcheck.config import load_config

ROOT = {
    "model": {"factory": "torch.nn:Linear", "args": {"in_features": 4, "out_features": 2}},
    "inputs": {"input": {"shape": ["batch", 4]}},
    "training": {"precision": "fp32", "ema": True},
    "batch_size": 2,
}
CASES = {
    "a key wins": {"job.yaml": {"_BASE_": "root.yaml", "batch_size": 8}},
    "mappings merge": {"job.yaml": {"_BASE_": "root.yaml", "model": {"args": {"out_features": 9, "bias": False}}}},
    "a list is replaced": {"job.yaml": {"_BASE_": "root.yaml", "inputs": {"input": {"shape": [4]}}}},
    "a chain through another folder": {
        "more/middle.yaml": {"_BASE_": "../root.yaml", "training": {"precision": "bf16"}, "batch_size": 3},
        "job.yaml": {"_BASE_": "more/middle.yaml", "training": {"ema": False}},
    },
    "the later of two bases wins": {
        "other.yaml": {"batch_size": 5, "training": {"precision": "fp16"}},
        "job.yaml": {"_BASE_": ["root.yaml", "other.yaml"], "training": {"channels_last": True}},
    },
}


@pytest.mark.parametrize("files", CASES.values(), ids=CASES)
def test_both_loaders_merge_alike(tmp_path, files):
    for name, content in {"root.yaml": ROOT, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(yaml.safe_dump(content))
    job = tmp_path / "job.yaml"
    assert load_config(job).tree.plain() == CfgNode.load_yaml_with_base(str(job))
