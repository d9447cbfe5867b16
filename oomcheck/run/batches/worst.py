"""Makes the heaviest batches that another order, or another draw of the augmentation, could give."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.run.batches import contents, reading

_DRAWS_OF_A_SAMPLE, _DRAWS_OF_A_COLLATOR, _DRAWS_TO_TELL = 64, 32, 6
"""An outcome with a chance of one in eleven, as each of DETR's scales has, comes up in 64 draws 998 times in 1,000."""
_MOST_GROUPS, _ROWS_TO_TELL = 3, 64


class _Draw(NamedTuple):
    sample: Any
    sizes: tuple[int, ...]
    total: int


class _Draws:
    """The sizes of many draws, and the largest draw in each column of those."""

    def __init__(self) -> None:
        self._sizes: list[tuple[int, ...]] = []
        self._largest: dict[int, _Draw] = {}
        self._best: dict[str, Any] = {}

    def best_of(self, loader: DataLoader[Any], index: Any) -> Any:
        """The largest of many draws of one sample."""
        if (key := repr(index)) not in self._best:
            workers = reading.workers_for(loader, 0)
            with reading.reading(loader, [[index]] * _DRAWS_OF_A_SAMPLE, workers, collate=list) as reader:
                draws = (self._note(sample, sizes) for (sample,), (sizes,) in reader)
                self._best[key] = max(draws, key=lambda draw: draw.total).sample
        return self._best[key]

    def _note(self, sample: Any, sizes: tuple[int, ...]) -> _Draw:
        draw = _Draw(sample, sizes, sum(sizes))
        self._sizes.append(sizes)
        for column, size in enumerate(sizes):
            largest = self._largest.setdefault(column, draw)
            if (size, draw.total) > (largest.sizes[column], largest.total):
                self._largest[column] = draw
        return draw

    def extremes(self, first: list[int]) -> list[Any]:
        """The samples that are the largest in some column, those of the `first` columns ahead of the rest."""
        varying = _varying_columns(np.array(list(itertools.zip_longest(*self._sizes, fillvalue=0))).T)
        draws = (self._largest[column] for column in (*first, *varying) if column in varying)
        return list({id(draw): draw.sample for draw in draws}.values())


def worst_batches(
    loader: DataLoader[Any],
    indices: Sequence[Any],
    sizes: np.ndarray,
    count: int,
    in_brief: Callable[[list[Any]], list[Any]],
) -> Iterator[Any]:
    """Batches of `count` samples, with the largest in each column of `sizes` among them, and one more with padding.

    Where a batch cannot hold all those, several do. The axes come first, since a picture is padded to each by itself.
    """
    ranked = np.argsort(-sizes.sum(1), kind="stable")
    leaders: dict[int, int] = {}
    for column in _varying_columns(sizes):
        leaders.setdefault(int(sizes[:, column].argmax()), column)
    for start in range(0, min(len(leaders), _MOST_GROUPS * count) or 1, count):
        group = dict(itertools.islice(leaders.items(), start, start + count))
        rows = list(dict.fromkeys([*group, *ranked[:count].tolist()]))[:count]
        draws = _Draws()
        for chosen in (rows, [*rows[:-1], ranked[-1]]) if count > 1 and not start else (rows,):
            yield _largest_draw(loader, in_brief([indices[row] for row in chosen]), list(group.values()), draws)


def _varying_columns(sizes: np.ndarray) -> list[int]:
    """The columns of sizes that vary: the axes first, and then the products."""
    return sorted(np.flatnonzero(np.ptp(sizes, 0)).tolist(), key=lambda column: _is_product(sizes, column))


def _is_product(sizes: np.ndarray, column: int) -> bool:
    """Whether a column holds a field's elements, which `contents.with_product` puts before its axes."""
    products = np.cumprod(sizes[:_ROWS_TO_TELL, column + 1 :], 1, dtype=float)[:, 1:]
    return bool(np.isclose(products, sizes[:_ROWS_TO_TELL, [column]]).all(0).any())


def draws_sizes(loader: DataLoader[Any], indices: list[Any]) -> bool:
    """Whether this batch has other sizes from one time to the next."""
    if not reading.probe(loader, indices).draws:
        return False
    with (
        reading.seeded(),
        reading.reading(loader, [indices] * _DRAWS_TO_TELL, reading.workers_for(loader, 0)) as reader,
    ):
        return len({contents.describe(batch, None).sizes for batch, _ in reader}) > 1


def _largest_draw(loader: DataLoader[Any], indices: list[Any], columns: list[int], draws: _Draws) -> Any:
    """The batch of these samples, the first few of which are the largest in these `columns` of their sizes.

    If sizes are drawn at random, each of those takes its largest draw. The tallest and the widest draws come in too.
    """
    workers = reading.workers_for(loader, 0)
    with reading.seeded():
        if not draws_sizes(loader, indices[:1]):
            return reading.fetch(loader, indices)
        with reading.reading(loader, [indices], workers, collate=list) as reader:
            samples = next(reader)[0]
        for at, index in enumerate(indices[: len(columns) or 1]):
            samples[at] = draws.best_of(loader, index)
        extremes = draws.extremes(columns)[: len(samples)]
        samples[: len(extremes)] = extremes
        before, first = reading.random_state(loader), loader.collate_fn(contents.fresh_copy(samples))
        more = _DRAWS_OF_A_COLLATOR if reading.random_state(loader) != before else 0
        made = (loader.collate_fn(contents.fresh_copy(samples)) for _ in range(more))
        return max(itertools.chain([first], made), key=lambda batch: contents.describe(batch, None).elements)
