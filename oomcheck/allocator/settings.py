"""The allocator's settings, and the sizes that follow from them."""

from dataclasses import dataclass

MIB = 1 << 20
SMALLEST_BLOCK = 512
LARGEST_SMALL_BLOCK = MIB
SMALL_SEGMENT = 2 * MIB
OWN_SEGMENT_FROM = 10 * MIB
"""A block of this size or more gets a segment to itself."""
DRIVER_PAGE = 2 * MIB
OCTAVES = 16
"""`roundup_power2_divisions` has a value for each power of two from 1 MiB up."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class AllocatorSettings:
    """What `PYTORCH_CUDA_ALLOC_CONF` and `set_per_process_memory_fraction` decide. Sizes are in bytes."""

    expandable_segments: bool = False
    max_split_size: int | None = None
    max_non_split_rounding: int = 20 * MIB
    large_segment_size: int = 20 * MIB
    roundup_power2_divisions: tuple[int, ...] = (0,) * OCTAVES
    garbage_collection_threshold: float = 0.0
    memory_fraction: float | None = None

    def block_size(self, requested: int) -> int:
        """The size that the allocator looks for when so many bytes are requested."""
        log2 = requested.bit_length() - 1
        divisions = self.roundup_power2_divisions[min(max(log2 - 20, 0), OCTAVES - 1)]
        if divisions > 1 and requested > SMALLEST_BLOCK * divisions:
            return round_up(requested, (1 << log2) // divisions)
        return round_up(requested, SMALLEST_BLOCK)

    def segment_size(self, block_size: int) -> int:
        """What the driver is asked for when the cache holds no block of this size."""
        if block_size <= LARGEST_SMALL_BLOCK:
            return SMALL_SEGMENT
        if block_size < OWN_SEGMENT_FROM:
            return self.large_segment_size
        return round_up(block_size, DRIVER_PAGE)
