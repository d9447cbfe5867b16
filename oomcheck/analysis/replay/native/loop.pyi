from collections.abc import Iterable

def replay(
    steps: Iterable[tuple[bytes, bytes, bytes, int, int, bool]],
    capacity: int,
    allowed: int,
    device_total: int,
    large_segment_size: int,
    expandable: bool,
    with_blocks: bool,
    /,
) -> list[tuple[int, int, int, int, int, int, int, bytes]]:
    """A `StepOutcome` for each step, up to and with the first that fails. `allowed` is -1 without a memory fraction.

    A step is its events, survivors and sizes as arrays of int64, its number of tensors, a number for its trace, and
    whether it is an evaluation.
    """
