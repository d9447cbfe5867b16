from collections.abc import Iterable

def replay(
    steps: Iterable[tuple[bytes, bytes, bytes, int, int, bool]],
    capacity: int,
    allowed: int,
    device_total: int,
    large_segment_size: int,
    expandable: bool,
    /,
) -> list[int]:
    """The allocated peak of each step before the first that fails. `allowed` is -1 without a memory fraction.

    A step is its events, survivors and sizes as arrays of int64, its number of tensors, a number for its trace, and
    whether it is an evaluation.
    """
