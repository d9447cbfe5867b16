"""Moves on the counts that a dataset or a collator keeps of its own calls, over the epochs that are not read."""

from typing import Any

from torch.utils.data import DataLoader

from oomcheck.locations import is_users
from oomcheck.tracing.variables.paths import Path, SearchLimits, Variables

_REACH = SearchLimits(depth=5, whole=16, all_globals=False)


def counts_of(source: DataLoader[Any]) -> dict[Path, int]:
    """The integers that the dataset and the collator hold.

    Workers that are started anew for each epoch forget theirs.
    """
    if source.num_workers and not source.persistent_workers:
        return {}
    return {each.path: each.value for each in _variables(source).walk() if type(each.value) is int}


def rises(before: dict[Path, int], after: dict[Path, int], batches: int) -> dict[Path, int]:
    """How far each count has risen, of the counts that rose by at least one for each of so many batches."""
    return {path: rise for path, old in before.items() if (rise := after.get(path, old) - old) >= batches}


def move(source: DataLoader[Any], changes: dict[Path, int], sign: int) -> None:
    """Adds the changes to the counts, or with a `sign` of -1 takes them back."""
    variables = _variables(source)
    for path, value in variables.read(changes).items():
        variables.write(path, value + sign * changes[path], 1)


def _variables(source: DataLoader[Any]) -> Variables:
    names = getattr(source.collate_fn, "__globals__", {})
    own = names if is_users(names.get("__file__") or "<") else None
    return Variables([], [source.dataset, source.collate_fn, own], _REACH)
