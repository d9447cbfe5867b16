"""Makes the heaviest batches that another order, or another draw of the augmentation, could give."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.run.batches import contents, reading

_DRAWS_OF_A_SAMPLE, _DRAWS_OF_A_COLLATOR, _DRAWS_TO_TELL = 64, 32, 6
"""An outcome with a chance of one in eleven, as each of DETR's scales has, comes up in 64 draws 998 times in 1,000."""
_MOST_GROUPS, _ROWS_TO_TELL = 3, 64


def worst_batches(
    loader: DataLoader[Any],
    indices: Sequence[Any],
    sizes: np.ndarray,
    count: int,
    in_brief: Callable[[list[Any]], list[Any]],
) -> Iterator[Any]:
    """`count` samples, with the largest in each column of `sizes` among them, and the same once more with padding.

    Where a batch cannot hold all those, several do. The axes come first, since a picture is padded to each by itself.
    """
    ranked = np.argsort(-sizes.sum(1), kind="stable")
    columns = sorted(np.flatnonzero(np.ptp(sizes, 0)).tolist(), key=lambda column: _is_product(sizes, column))
    leaders = list(dict.fromkeys(sizes.argmax(0)[columns].tolist()))
    for start in range(0, min(len(leaders), _MOST_GROUPS * count) or 1, count):
        rows = list(dict.fromkeys([*leaders[start : start + count], *ranked[:count].tolist()]))[:count]
        for chosen in (rows, [*rows[:-1], ranked[-1]]) if count > 1 and not start else (rows,):
            yield largest_draw(loader, in_brief([indices[row] for row in chosen]), max(len(leaders) - start, 1))


def _is_product(sizes: np.ndarray, column: int) -> bool:
    """Whether it holds a field's elements, which `contents.with_product` puts before its axes."""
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


def largest_draw(loader: DataLoader[Any], indices: list[Any], leaders: int) -> Any:
    """The batch of these samples. If sizes are drawn at random, its first few take the largest of many draws."""
    workers = reading.workers_for(loader, 0)
    with reading.seeded():
        if not draws_sizes(loader, indices[:1]):
            return reading.fetch(loader, indices)
        with reading.reading(loader, [indices], workers, collate=list) as reader:
            samples = next(reader)[0]
        for at, index in enumerate(indices[:leaders]):
            with reading.reading(loader, [[index]] * _DRAWS_OF_A_SAMPLE, workers, collate=list) as reader:
                samples[at] = max(reader, key=lambda drawn: sum(drawn[1][0]))[0][0]
        before, first = reading.random_state(loader), loader.collate_fn(contents.fresh_copy(samples))
        more = _DRAWS_OF_A_COLLATOR if reading.random_state(loader) != before else 0
        made = (loader.collate_fn(contents.fresh_copy(samples)) for _ in range(more))
        return max(itertools.chain([first], made), key=lambda batch: contents.describe(batch, None).elements)
