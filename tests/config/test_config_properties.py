"""Seeded: whatever is in a config, loading gives settings or an InputError with a remedy."""

import random

import pytest
import yaml

from oomcheck.config import load_config
from oomcheck.config.settings import DimSettings, TensorSettings
from oomcheck.config.validation import _all_keys
from oomcheck.errors import InputError

KEYS = [
    *_all_keys(),
    *(f"dims.n.{name}" for name in DimSettings.model_fields),
    *(f"inputs.input.{name}" for name in TensorSettings.model_fields),
    *("dims.n", "models.other", "inputs.input.shape.0", "evaluation.data.file", "evaluation.dims.n", "_BASE_"),
]
VALUES = [
    0, 1, -1, 7, 0.5, 2**70, 10**400, 1e308, float("nan"), float("inf"), True, None, "", " ", "x", "n", "a:b", "a.py:b",
    "\0", "é" * 300, "5%", "1GiB", "²", "{", "*", "~nobody", "1 // 0", "\ud800", [], [1], ["x"], [[]], [None], {},
    {"x": 1}, {1: 2}, {None: None},
]  # fmt: skip


def loads(source, overrides=None):
    try:
        load_config(source, overrides)
    except InputError as error:
        assert error.remedy
        return False
    return True


def test_any_value_at_any_key(job):
    base, rng = yaml.safe_load(job), random.Random(0)
    outcomes = [loads(base, {key: value}) for key in KEYS for value in rng.sample(VALUES, 10)]
    assert any(outcomes)
    assert not all(outcomes)


@pytest.mark.parametrize("seed", range(2))
def test_any_damage_to_the_text(seed, job, write):
    rng, outcomes = random.Random(seed), []
    for _ in range(200):
        content = bytearray(job.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = rng.choices(b" \n\t:,-[]{}&*!|>'\"%#?\\0\xff\0", k=rng.randint(0, 2))
        outcomes.append(loads(write(bytes(content))))
    assert any(outcomes)
    assert not all(outcomes)


def test_arguments_reach_the_settings_unchanged(job, write):
    rng = random.Random(0)

    def value(depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 0:
            return rng.choice([None, True, rng.randint(-99, 99), rng.uniform(0, 1) * 1e-7, "null", "8", "a: b", "é"])
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        return items if kind == 1 else {f"k{index}": item for index, item in enumerate(items)}

    for _ in range(50):
        plain = yaml.safe_load(job)
        plain["model"]["args"] = {"a": value(4)}
        path = write(yaml.safe_dump(plain, default_flow_style=rng.choice([True, False])))
        assert load_config(path).settings.model.args == plain["model"]["args"]
