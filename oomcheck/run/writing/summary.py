"""What was seen of the script's loop, as the fields of the result's `loop`, so that the user can tell that it
was theirs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch

from oomcheck.run.batches.feeds import SeenLoader
from oomcheck.run.observer import ScriptObserver
from oomcheck.run.steps import Ran
from oomcheck.trace.symbols import BATCH, dims_of
from oomcheck.tracing.compiler.state import Compilation

_SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def summarise(observer: ScriptObserver, loaders: list[SeenLoader]) -> dict[str, Any]:
    steps = observer.steps
    run = [each for each in steps.timeline[1:] if isinstance(each, Ran)]
    used = {each.fed.feed.loader for each in run if each.fed} | {loader for loader in loaders if loader.secondary}
    models = observer.seen_models.values()
    sizes = sum((model.sizes for model in models), Counter[torch.dtype]())
    weights = _name(sizes.most_common(1)[0][0]) if sizes else "fp32"
    cast = observer.autocast or observer.tracing.part(Compilation).autocast
    cast = cast or next((model.computes_in for model in models if model.computes_in), None)
    described = [_loader(loader) for loader in loaders if loader in used and loader.surveys]
    return {
        "framework": observer.framework,
        "loaders": [each for at, each in enumerate(described) if each not in described[:at]],
        "models": [model.kind for model in models],
        "optimizers": list(observer.optimizers),
        "accumulation": observer.accumulation,
        "precision": f"{_name(cast)}-mixed" if cast and _name(cast) != weights else weights,
        "weights": weights,
        "epochs": steps.epochs or None,
        "evaluation": _evaluation(run, observer.accumulation),
        "batches_surveyed": sum(len(epoch.found.descriptions) for loader in used for epoch in loader.surveys),
        "batches_traced": steps.traced,
        "steps_rehearsed": steps.rehearsed,
        "steps_skipped": steps.skipped,
        "updates": steps.updates,
        "recomputes": observer.recomputes,
    }


def _name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _loader(loader: SeenLoader) -> dict[str, Any]:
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


def _ends_epoch(ran: Ran) -> bool:
    epoch = ran.fed.feed.epoch if ran.fed else None
    return ran.fed is not None and epoch is not None and ran.fed.place == epoch.found.length - 1


def _gaps(positions: Iterable[int]) -> list[int]:
    """The steps between evaluations, from the run's start on. A test's own period may count epochs."""
    return [later - earlier for earlier, later in pairwise([0, *positions])]


def _evaluation(run: list[Ran], accumulation: int) -> list[str]:
    """When the script runs its model without training it."""
    starts = [(before, ran) for before, ran in pairwise(run) if before.kind.first.trains and not ran.kind.first.trains]
    end = max(ran.position for ran in run if ran.kind.first.trains) + 1
    during = [(before, ran) for before, ran in starts if ran.position < end]
    within = [ran for before, ran in during if not _ends_epoch(before)]
    found = [] if run[0].kind.first.trains else ["before training"]
    if not during and (period := max(ran.kind.first.evaluates_every for ran in run)):
        apart = min(_gaps(ran.position + 1 for ran in run if ran.kind.first.evaluates_every))
        found.append(f"every {max(period, apart):,} steps" if period > 1 else "during training")
    if len(within) < len(during) and not within:
        epochs = (later.epoch - earlier.epoch for (_, earlier), (_, later) in pairwise(during))
        every = min(epochs, default=during[0][1].epoch)
        return [*found, f"after every {every:,} epochs" if every > 1 else "after each epoch"]
    gaps = Counter(_gaps(ran.position for _, ran in during))
    if gaps and (gap := gaps.most_common(1)[0])[1] > 1:
        found.append(f"every {gap[0]:,} steps")
    elif within:
        found.append(f"every {within[0].period * accumulation:,} steps" if within[0].period else "during training")
    return [*found, *(["at the end"] if len(during) < len(starts) else [])]
