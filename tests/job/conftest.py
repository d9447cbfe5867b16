from pathlib import Path

import pytest
from checking import CONFIGS, checked


@pytest.fixture(scope="session")
def code():
    return lambda name: f"{Path(__file__).with_name('user_code.py')}:{name}"


@pytest.fixture(scope="session")
def net(code):
    """Checks a small network of 8.7 million weights, with overrides."""
    config = {"model": {"factory": code("Net")}, "inputs": {"x": {"shape": ["batch", 512]}}, "batch_size": 8}
    return lambda overrides=None, **options: checked({**config, "gpu": "a100-80gb"}, overrides, **options)


@pytest.fixture(scope="session")
def tiny():
    return {"num_hidden_layers": 1, "vocab_size": 512}


@pytest.fixture(scope="session")
def llama(tiny):
    pytest.importorskip("transformers")
    model = {"huggingface": str(CONFIGS / "hf" / "llama-1b"), "task": "causal-lm", "args": tiny}
    config = {"model": model, "dims": {"tokens": 256}, "training": {"precision": "bf16"}, "gpu": "a100-80gb"}
    return lambda overrides=None, **options: checked(config, overrides, **options)
