"""Writes a sketch as a commented config."""

import json
import re
from collections.abc import Iterator
from typing import Any

from oomcheck.config import parse_assignment
from oomcheck.starter.sketch import Sketch

_COMMENT_COLUMN = 34
_LOSSES = "model, cross_entropy, mse, ctc, rnnt, asg or file.py:function"


def config_text(key: str, source: str, sketch: Sketch, gpu: str, *, gpu_guessed: bool) -> str:
    sections = (_model(key, source, sketch), _sizes(sketch), _tensors(sketch), _training(gpu, gpu_guessed))
    head = "# A training job for `oomcheck run`. The verdict is only as true as the lines marked `guess`.\n"
    return head + "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    plain = isinstance(value, str) and re.fullmatch(r"[\w./]([\w./ *+-]|:(?=\w))*", value)
    return value if plain and parse_assignment(f"key={value}")[1] == value else json.dumps(value)


def _line(key: str, value: Any, comment: str = "") -> str:
    setting = f"{key}: {_flow(value)}"
    return f"{setting:<{_COMMENT_COLUMN}}  # {comment}" if comment else setting


def _model(key: str, source: str, sketch: Sketch) -> Iterator[str]:
    yield "model:"
    yield _line(f"  {key}", source, "weights are never read" if key == "huggingface" else "")
    if sketch.task:
        yield _line("  task", sketch.task, "sets the head, the inputs and the loss")
        yield _line("  # lora", {"r": 16, "target_modules": "all-linear"})
    if sketch.output is not None:
        yield _line("  output", sketch.output, "the part of what forward returns that is trained on")
    if sketch.args or sketch.default_args:
        yield "  args:"
    for name, value in sketch.args.items():
        yield _line(f"    {_flow(name)}", value, "guess" * (name in sketch.guessed_args))
    for name, value in sketch.default_args.items():
        yield _line(f"    # {name}", value)


def _sizes(sketch: Sketch) -> Iterator[str]:
    yield _line("batch_size", 8, "guess: on each GPU, for each forward pass")
    if sketch.dims:
        yield "dims:"
        yield from (_line(f"  {name}", value, "guess: the largest in your data") for name, value in sketch.dims.items())
        yield f"# To replay your real run, write `{next(iter(sketch.dims))}: {{column: NAME}}` above and name the file:"
        yield _line("# data", {"file": "train.csv", "sampler": "shuffled", "epochs": 1})


def _tensors(sketch: Sketch) -> Iterator[str]:
    if not sketch.inputs:
        return
    yield f"{'inputs:':<{_COMMENT_COLUMN}}  # passed to forward by name"
    yield from (_line(f"  {name}", spec, "guess") for name, spec in sketch.inputs.items())
    if sketch.optional_inputs:
        yield f"  # forward also takes: {', '.join(sketch.optional_inputs)}"
    if sketch.targets:
        yield f"{'targets:':<{_COMMENT_COLUMN}}  # passed to the loss by name"
        yield from (_line(f"  {name}", spec, "guess") for name, spec in sketch.targets.items())
    yield _line("loss", sketch.loss, f"guess: {_LOSSES}")


def _training(gpu: str, guessed: bool) -> Iterator[str]:
    yield _line("optimizer", {"name": "adamw"}, "guess: any torch.optim class, with its `args`")
    yield "training:"
    yield _line("  precision", "fp32", "guess: or bf16-mixed, fp16-mixed, bf16, fp16")
    yield _line("  # gradient_accumulation", 4)
    yield _line("gpu", gpu, f"{'guess: ' * guessed}a card of `oomcheck gpus`, or auto to ask CUDA")
