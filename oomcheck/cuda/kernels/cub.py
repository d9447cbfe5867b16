"""The temporary storage of CUB's device-wide algorithms, which PyTorch takes from the caching allocator.

Files are CUB's, in CUDA 13.0. Tiles are those of compute capability 8.0. Other cards tile differently, which
changes the counters and not the copies.
"""

from torch import Tensor

from oomcheck.cuda.rules import capability, multiprocessors, scratch, threads_per_multiprocessor
from oomcheck.meta.symbolic.sizes import Condition, Size, ceil_div, choose, round_up

_ALIGNMENT = 256
"""ALIGN_BYTES in AliasTemporaries, util_temporary_storage.cuh."""
_DIGIT_BITS, _OFFSET_BYTES = 8, 8
"""ONESWEEP_RADIX_BITS in tuning_radix_sort.cuh, and the width of the counts that PyTorch passes."""


def _joined(*sizes: Size) -> Size:
    """The size of one buffer that holds several. Follows AliasTemporaries in util_temporary_storage.cuh."""
    return sum(round_up(size, _ALIGNMENT) for size in sizes) + _ALIGNMENT - 1


def _tile(threads: int, items: int, widest: int) -> int:
    """The elements that one block takes, given its items of 4 bytes. Follows RegBoundScaling in util_arch.cuh."""
    return threads * (items * 4 // max(4, widest))


def radix_sort(count: Size, key: int, value: int, wanted: Condition = True, largest: Size | None = None) -> Tensor:
    """Storage to sort `count` keys and values of these widths: a second copy of both, and counters.

    It makes a pass for each byte of the `largest` key, and a single pass needs no copies.
    Follows InvokeOnesweep and InvokePasses in dispatch_radix_sort.cuh, with Policy800 of tuning_radix_sort.cuh.
    """
    widest, digits = max(key, value), 1 << _DIGIT_BITS
    if key >= 4 or capability() >= (9, 0):
        passes = key if largest is None else 1 + sum(choose(largest >= digits**n, 1, 0) for n in range(1, 7))
        copied = choose(passes > 1, count, 0)
        blocks = ceil_div(count, _tile(384, 17 if key == 4 and value else 21, widest))
        size = _joined(passes * digits * _OFFSET_BYTES, 4 * blocks * digits, copied * key, copied * value, 4 * passes)
    else:
        threads, digits = (256, 128) if key > 1 else (128, 32)
        blocks = 5 * multiprocessors() * (threads_per_multiprocessor() // threads)
        size = _joined((blocks * digits + _tile(512, 23, _OFFSET_BYTES)) * _OFFSET_BYTES, count * key, count * value)
    return scratch(choose(wanted, choose(count > _tile(256, 19, widest), size, 1), 0))


def segmented_sort(count: Size, key: int, value: int, wanted: Condition = True) -> Tensor:
    """Storage to sort many rows at once. Follows DispatchSegmentedRadixSort in dispatch_radix_sort.cuh."""
    return scratch(choose(wanted, _joined(count * key, count * value), 0))


def scan(count: Size, width: int, wanted: Condition = True) -> Tensor:
    """Storage for a running total of `count` elements: a state for each tile, and for 32 more as padding.

    The tiles and the states' widths were read off the mock GPU.
    """
    tiles = ceil_div(count, _tile(128, 15, width) * (2 if width < 4 else 1)) + 32
    states = _joined(2 * width * tiles) if width >= 4 else _joined(4 * tiles, width * tiles, width * tiles)
    return scratch(choose(wanted, _joined(states), 0))


def reduce(count: Size, width: int) -> Tensor:
    """Storage for one total of `count` elements: a partial one for each block, as read off the mock GPU."""
    blocks = 5 * multiprocessors() * (threads_per_multiprocessor() // 256)
    return scratch(choose(count > _tile(256, 16, width), _joined(blocks * width), 1))
