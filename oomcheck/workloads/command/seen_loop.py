"""What was seen of a script's loop, in words."""

from collections import Counter

from oomcheck.result import Loader, Loop

_MOST_NAMED = 3


def seen_loop(loop: Loop, resized_to: int | None) -> list[str]:
    """A line each on the training, the batches and the evaluation.

    `resized_to` is the batch size that was replayed, where the script ran at another.
    """
    return [_training(loop), _batches(loop, resized_to), _evaluation(loop)]


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _names(names: list[str]) -> str:
    counted = [f"{count} × {name}" if count > 1 else name for name, count in Counter(names).items()]
    more = len(counted) - _MOST_NAMED
    return ", ".join(counted[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _training(loop: Loop) -> str:
    weights = f"{loop.weights} weights"
    if loop.precision.endswith("-mixed"):
        weights += f", autocast to {loop.precision.removesuffix('-mixed')}"
    updates = _names(loop.optimizers) or "updates that are written by hand"
    if loop.accumulation > 1:
        updates += f" after every {loop.accumulation:,} batches"
    return f"{loop.framework or 'own loop'}: {_names(loop.models) or 'no module'}; {weights}; {updates}"


def _batches(loop: Loop, resized_to: int | None) -> str:
    loaders = [loader for loader in loop.loaders if loader.role == "training"]
    if not loaders:
        return "no DataLoader: it makes its own batches"
    text = _loader(loaders[0]) + (f"; {_count(loop.epochs, 'epoch', 'epochs')}" if loop.epochs else "")
    if len(loaders) > 1:
        text += f"; {_count(len(loaders) - 1, 'more loader', 'more loaders')}"
    return text + (f"; replayed at batch {resized_to:,}" if resized_to else "")


def _loader(loader: Loader) -> str:
    batches = "a stream of batches" if loader.batches is None else _count(loader.batches, "batch", "batches")
    sizes = [f"{name} {low:,} to {high:,}" for name, (low, high) in list(loader.dims.items())[:_MOST_NAMED]]
    order = ", shuffled" if loader.shuffled else ""
    return ", ".join([f"{batches} of {loader.batch_size:,}{order}", *(sizes or ["one shape"])])


def _evaluation(loop: Loop) -> str:
    text = f"evaluates {' and '.join(loop.evaluation)}" if loop.evaluation else "no evaluation"
    sizes = [loader.batch_size for loader in loop.loaders if loader.role == "evaluation"]
    if sizes and loop.evaluation:
        text += f" at batch {max(sizes):,}"
    surveyed = f"{_count(loop.batches_surveyed, 'batch', 'batches')} surveyed, " if loop.batches_surveyed else ""
    skipped = f", {loop.steps_skipped:,} skipped" if loop.steps_skipped else ""
    run = _count(loop.steps_rehearsed, "step", "steps")
    return f"{text}; {surveyed}{run} run, {loop.batches_traced:,} traced{skipped}"
