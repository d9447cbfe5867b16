"""The lengths of the samples in a batch of which only the shape is known."""

from oomcheck.trace.symbols import Shape, Suffix


def spread_lengths(shape: Shape, dim: str) -> list[int]:
    """Lengths with the shape's sum: the first as long as it can be, and the rest nearly equal."""
    batch, total = shape["batch"], shape[Suffix.TOTAL.of(dim)]
    first = max(min(shape[dim], total - batch + 1), 1)
    share, extra = divmod(max(total - first, batch - 1), max(batch - 1, 1))
    return [first] + [share + 1] * extra + [share] * (batch - 1 - extra)
