"""What was seen of the script's loop, as the fields of the result's `loop`, so that the user can tell that it
was theirs.
"""

import math
from collections import Counter
from typing import Any

import torch

from oomcheck.script.feeds import Loader
from oomcheck.script.observer import ScriptObserver
from oomcheck.script.timeline import Entry, Skipped, steps_in
from oomcheck.trace.symbols import BATCH, dims_of

_SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def summarise(observer: ScriptObserver, loaders: list[Loader]) -> dict[str, Any]:
    steps = steps_in(observer.pacer.timeline)
    used = {step.feed.loader for step in steps if step.feed} | {loader for loader in loaders if loader.secondary}
    sizes: Counter[torch.dtype] = Counter()
    for weight in (weight for model in observer.models.values() for weight in model.parameters()):
        sizes[weight.dtype] += weight.numel()
    weights = _name(sizes.most_common(1)[0][0]) if sizes else "fp32"
    mixed = observer.autocast is not None and _name(observer.autocast) != weights
    described = [_loader(loader) for loader in loaders if loader in used]
    return {
        "framework": observer.framework,
        "loaders": [each for at, each in enumerate(described) if each not in described[:at]],
        "models": [type(model).__name__ for model in observer.models.values()],
        "optimizers": list(observer.optimizers),
        "accumulation": 1 + max((step.phase for step in steps if step.updates), default=0),
        "precision": f"{_name(observer.autocast)}-mixed" if mixed and observer.autocast else weights,
        "weights": weights,
        "epochs": _epochs(observer.pacer.timeline) or None,
        "evaluation": _evaluation(observer),
        "batches_surveyed": sum(len(epoch.found.descriptions) for loader in used for epoch in loader.surveys),
        "batches_traced": len(steps),
    }


def _name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _loader(loader: Loader) -> dict[str, Any]:
    epoch = loader.surveys[0]
    own = {name: column[: epoch.listed] for name, column in epoch.shapes.items()}
    endless = math.isinf(epoch.found.length)
    return {
        "role": "training" if loader.trains or loader.secondary else "evaluation",
        "batches": None if endless else int(epoch.found.length),
        "batch_size": int(own[BATCH].max()),
        "samples": None if endless else round(float(own[BATCH].mean()) * epoch.found.length),
        "shuffled": epoch.found.shuffled,
        "dims": {name: [int(own[name].min()), int(own[name].max())] for name in dims_of(own)},
    }


def _epochs(entries: list[Entry]) -> int:
    return sum(
        entry.times * _epochs(entry.entries) * entry.whole_epochs
        if isinstance(entry, Skipped)
        else entry.backward and entry.fed is not None and entry.fed.place == 0
        for entry in entries
    )


def _evaluation(observer: ScriptObserver) -> list[str]:
    """When the script runs its model without training it."""
    steps, found = steps_in(observer.pacer.timeline), dict[str, None]()
    last = max((at for at, step in enumerate(steps) if step.backward), default=-1)
    for at, (before, step) in enumerate(zip([None, *steps], steps, strict=False)):
        if step.backward or (before and not before.backward):
            continue
        if before is None:
            found["before training"] = None
        elif before.every:
            found[f"every {before.every:,} steps"] = None
        elif before.fed and before.fed.place == before.fed.feed.epoch.found.length - 1 and at < last:
            found["after each epoch"] = None
        elif at > last:
            found["at the end"] = None
        elif not any(text.startswith("every") for text in found):
            found["during training"] = None
    repeated = any(text.startswith("every") for text in found)
    return [
        text
        for text in found
        if not (repeated and text == "during training") and not (text == "at the end" and "after each epoch" in found)
    ]
