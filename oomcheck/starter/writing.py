"""Writes a sketch as a commented config."""

import json
import re
from collections.abc import Iterator
from typing import Any

from oomcheck.config import parse_assignment
from oomcheck.config.arguments import CLASS_KEY
from oomcheck.starter.sketch import Sketch

USUAL_BATCH_SIZE = 8
_COMMENT_COLUMN = 34
_LOSSES = "model, cross_entropy, mse, ctc, rnnt, asg or file.py:function"


def config_text(
    key: str, source: str, sketch: Sketch, gpu: str, *, gpu_guessed: bool, batch_size: int | None = None
) -> str:
    sections = (_model(key, source, sketch), _sizes(sketch, batch_size), _tensors(sketch), _training(gpu, gpu_guessed))
    head = "# A training job for `oomcheck run`. The verdict is only as true as the lines marked `guess`.\n"
    return head + "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _flow(value: Any) -> str:
    """A value as YAML on one line, with quotes only where text would be read as something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    plain = isinstance(value, str) and re.fullmatch(r"[\w./]([\w./ *+-]|:(?=\w))*", value)
    return (
        value
        if plain and parse_assignment(f"key={value}")[1] == value
        else json.dumps(value, ensure_ascii=not str(value).isprintable())
    )


def setting(key: str, value: Any, comment: str = "") -> str:
    line = f"{key}: {_flow(value)}"
    return f"{line:<{_COMMENT_COLUMN}}  # {' '.join(comment.split())}" if comment else line


def _model(key: str, source: str, sketch: Sketch) -> Iterator[str]:
    yield "model:"
    yield setting(f"  {key}", source, "weights are never read" if key == "huggingface" else "")
    if sketch.task:
        yield setting("  task", sketch.task, "sets the head, the inputs and the loss")
        yield setting("  # lora", {"r": 16, "target_modules": "all-linear"})
    if sketch.output is not None:
        yield setting("  output", sketch.output, "the part of what forward returns that is trained on")
    if sketch.args or sketch.default_args:
        yield "  args:"
    for name, value in sketch.args.items():
        if isinstance(value, dict) and CLASS_KEY in value:
            yield f"    {_flow(name)}:"
            for field, each in value.items():
                yield setting(
                    f"      {_flow(field)}", each, "guess" if f"{name}.{field}" in sketch.guessed_args else ""
                )
            yield from (
                setting(f"      # {field}", each) for field, each in sketch.default_fields.get(name, {}).items()
            )
        else:
            yield setting(f"    {_flow(name)}", value, "guess" if name in sketch.guessed_args else "")
    for name, value in sketch.default_args.items():
        yield setting(f"    # {name}", value)


def batch_line(given: int | None) -> str:
    comment = "on each GPU, for each forward pass"
    if given is None:
        return setting("batch_size", USUAL_BATCH_SIZE, f"guess: {comment}")
    return setting("batch_size", given, comment)


def _sizes(sketch: Sketch, batch_size: int | None) -> Iterator[str]:
    yield batch_line(batch_size)
    if sketch.dims:
        yield "dims:"
        yield from (
            setting(f"  {name}", value, "guess: the largest in your data") for name, value in sketch.dims.items()
        )
        yield f"# To replay your real run, write `{next(iter(sketch.dims))}: {{column: NAME}}` above and name the file:"
        yield setting("# data", {"file": "train.csv", "sampler": "shuffled", "epochs": 1})


def _tensors(sketch: Sketch) -> Iterator[str]:
    if not sketch.inputs:
        return
    yield f"{'inputs:':<{_COMMENT_COLUMN}}  # passed to forward by name"
    yield from (setting(f"  {name}", spec, "guess") for name, spec in sketch.inputs.items())
    if sketch.optional_inputs:
        yield f"  # forward also takes: {', '.join(sketch.optional_inputs)}"
    if sketch.targets:
        yield f"{'targets:':<{_COMMENT_COLUMN}}  # passed to the loss by name"
        yield from (setting(f"  {name}", spec, "guess") for name, spec in sketch.targets.items())
    yield setting("loss", sketch.loss, f"guess: {_LOSSES}")


def _training(gpu: str, guessed: bool) -> Iterator[str]:
    yield setting("optimizer", {"name": "adamw"}, "guess: any torch.optim class, with its `args`")
    yield "training:"
    yield setting("  precision", "fp32", "guess: bf16-mixed or fp16-mixed for autocast and the Trainer's bf16=True")
    yield f"{'':<{_COMMENT_COLUMN}}  # bf16 or fp16 only if the weights themselves are cast, which needs far less"
    yield setting("  # gradient_accumulation", 4)
    yield gpu_line(gpu, guessed=guessed)


def gpu_line(gpu: str, *, guessed: bool) -> str:
    return setting("gpu", gpu, f"{'guess: ' if guessed else ''}a card of `oomcheck gpus`, or auto to ask CUDA")
