"""A symbolic trace, evaluated at a shape, equals the concrete trace of that shape."""

import json
import random
from pathlib import Path

import pytest
from tracing import jobs

SNIPPETS = Path(__file__).with_name("snippets.py")
IDS = {"shape": ["batch", "length"], "dtype": "int64"}
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
TEXT = {
    "gpt2": ("causal-lm", {"n_layer": 2, "n_embd": 128, "n_head": 2}),
    "bert": ("masked-lm", SMALL),
    "llama": ("causal-lm", {**SMALL, "num_key_value_heads": 1}),
}


def config_of(name, folder):
    if name == "resnet":
        pytest.importorskip("torchvision")
        return {
            "model": {"factory": "torchvision.models:resnet18"},
            "inputs": {"x": {"shape": ["batch", 3, "length", 64]}},
            "targets": {"labels": {"shape": ["batch"], "dtype": "int64"}},
            "loss": "cross_entropy",
        }
    if name == "lstm":
        inputs = {"x": {"shape": ["batch", "length", 16]}, "lengths": {"lengths_of": "length"}}
        return {"model": {"factory": f"{SNIPPETS}:Recurrent"}, "inputs": inputs}
    pytest.importorskip("transformers")
    task, sizes = TEXT[name]
    (folder / "config.json").write_text(json.dumps({"model_type": name, "vocab_size": 1000, **sizes}))
    inputs = {"input_ids": IDS, "labels": IDS, "attention_mask": {"mask_of": "length"}}
    return {"model": {"huggingface": str(folder), "task": task}, "inputs": inputs}


@pytest.mark.parametrize("name", [*TEXT, "resnet", "lstm"])
def test_a_symbolic_trace_equals_the_concrete_one(apart, tmp_path, name):
    (tmp_path / "lengths.csv").write_text("length\n10\n200\n")
    data = {"dims": {"length": {"column": "length"}}, "data": {"file": str(tmp_path / "lengths.csv")}}
    config = {**config_of(name, tmp_path), **data, "training": {"precision": "fp16-mixed"}}
    symbolic = apart(jobs.trace, config, jobs.shape_of(6, length=200))
    assert not isinstance(symbolic, str), symbolic
    assert symbolic.pinned == []
    assert all(jobs.holds(symbolic, jobs.shape_of(batch, length=200)) for batch in range(2, 700))
    draw = random.Random(name)
    drawn = (jobs.shape_of(draw.randint(2, 400), length=draw.randint(40, 500)) for _ in range(200))
    shapes = [shape for shape in drawn if jobs.holds(symbolic, shape)][:3]
    assert len({shape["length"] for shape in shapes}) > 1
    for shape in shapes:
        concrete = apart(jobs.trace, config, shape, False)
        assert concrete.schedule == symbolic.schedule
        for kind, program, *_ in concrete.schedule:
            assert jobs.sizes(symbolic, symbolic.programs[program], shape) == jobs.sizes(
                concrete, concrete.programs[program], shape
            ), (shape, kind)
