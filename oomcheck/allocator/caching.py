"""The caching allocator: best fit, splitting and merging, and what it tries when the cache has no block."""

from bisect import bisect_left
from typing import Any

from oomcheck.allocator import expandable, release
from oomcheck.allocator.blocks import ADDRESS_BITS, ALLOCATED, FREE, Block, Pool
from oomcheck.allocator.device import DriverMemory, SegmentListener
from oomcheck.allocator.settings import LARGEST_SMALL_BLOCK, SMALLEST_BLOCK, AllocatorSettings
from oomcheck.allocator.snapshot import describe_segments

CACHE_TOLERANCE = 0.1
"""What reserved memory is held to over whole epochs (tools/reference/README.md). One block of another size moves
every later one, so the cache is less certain than the tensors."""


class OutOfMemory(Exception):
    """An allocation failed even after the cache was released. The allocator can still be used."""

    def __init__(self, request_bytes: int, requested: int, allocated: int, reserved: int, free_bytes: int) -> None:
        super().__init__(request_bytes, requested, allocated, reserved, free_bytes)
        self.request_bytes = request_bytes
        """The figure after "Tried to allocate" in PyTorch's message: the size of a new segment."""
        self.requested = requested
        """The bytes that `malloc` was asked for."""
        self.allocated = allocated
        self.reserved = reserved
        self.free_bytes = free_bytes
        """What the driver still had."""

    def __str__(self) -> str:
        return f"tried to allocate {self.request_bytes} bytes with {self.free_bytes} free"


class CachingAllocator(DriverMemory):
    """`capacity` is what the driver can give, and `device_total` the whole card, to which a memory fraction refers.

    A capacity of None is a card without limit, on which a memory fraction means nothing either.

    A replay spends most of its time in `malloc` and `free`, so they spell out what `Pool` and `Block` have methods for.
    """

    __slots__ = (
        "_collect_above",
        "_default",
        "_large",
        "_rounds_to_powers",
        "_small",
        "allocated",
        "peak_allocated",
        "retries",
    )

    def __init__(
        self,
        capacity: int | None,
        settings: AllocatorSettings,
        device_total: int | None = None,
        listener: SegmentListener | None = None,
    ) -> None:
        super().__init__(capacity, settings, device_total, listener)
        self.allocated = self.peak_allocated = self.retries = 0
        self._small: dict[int, Pool] = {}
        self._large: dict[int, Pool] = {}
        threshold = settings.garbage_collection_threshold
        self._collect_above = int(threshold * self.allowed) if threshold and self.allowed else None
        self._rounds_to_powers = max(settings.roundup_power2_divisions) > 1
        self._default = not (settings.expandable_segments or settings.max_split_size or self._collect_above)

    def malloc(self, size: int, stream: int = 0) -> Block:
        """Allocates `size` bytes, which must be more than 0, or raises `OutOfMemory`."""
        rounded = self.settings.block_size(size) if self._rounds_to_powers else size + 511 & -512
        try:
            pool = self._large[stream] if rounded > LARGEST_SMALL_BLOCK else self._small[stream]
        except KeyError:
            pool = self.pool(stream, small=rounded <= LARGEST_SMALL_BLOCK)
        keys = pool.keys
        blocks = pool.blocks
        index = bisect_left(keys, rounded << ADDRESS_BITS)
        if self._default and index < len(keys):
            del keys[index]
            block = blocks.pop(index)
            remainder = block.size - rounded
        else:
            block = self._cached_block(pool, index, rounded) or self._new_block(pool, rounded, size)
            limit = self.settings.max_split_size
            oversize = limit is not None and rounded >= limit and not self.settings.expandable_segments
            remainder = 0 if oversize else block.size - rounded
        if remainder >= pool.least_remainder:
            after = block.next
            address = block.address + rounded
            block.next = rest = Block(pool, address, remainder, block, after)
            if after is not None:
                after.previous = rest
            block.size = rounded
            rest.freed_at = self.searches
            rest.key = key = remainder << ADDRESS_BITS | address
            index = bisect_left(keys, key)
            keys.insert(index, key)
            blocks.insert(index, rest)
        block.state = ALLOCATED
        block.requested = size
        self.allocated = allocated = self.allocated + block.size
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return block

    def free(self, block: Block) -> None:
        size = block.size
        self.allocated -= size
        pool = block.pool
        keys = pool.keys
        blocks = pool.blocks
        after = block.next
        if after is not None and after.state == FREE:
            index = bisect_left(keys, after.key)
            del keys[index], blocks[index]
            size += after.size
            after = after.next
        before = block.previous
        if before is not None and before.state == FREE:
            index = bisect_left(keys, before.key)
            del keys[index], blocks[index]
            size += before.size
            block = before
        block.next = after
        if after is not None:
            after.previous = block
        block.size = size
        block.state = FREE
        block.freed_at = self.searches
        block.key = key = size << ADDRESS_BITS | block.address
        index = bisect_left(keys, key)
        keys.insert(index, key)
        blocks.insert(index, block)

    def empty_cache(self) -> None:
        release.release_all(self, self._pools())

    def largest_free_block(self) -> int:
        """The size of the largest cached block, on any stream."""
        return max((pool.blocks[-1].size for pool in self._pools() if pool.blocks), default=0)

    def segments(self) -> list[dict[str, Any]]:
        """The `segments` of a PyTorch memory snapshot, with empty `frames`."""
        return describe_segments(self._pools(), self.settings.expandable_segments)

    def pool(self, stream: int, *, small: bool) -> Pool:
        pools = self._small if small else self._large
        if stream not in pools:
            splits_finely = small or self.settings.expandable_segments
            pools[stream] = Pool(stream, small, SMALLEST_BLOCK if splits_finely else LARGEST_SMALL_BLOCK + 1)
        return pools[stream]

    def _pools(self) -> list[Pool]:
        return [*self._large.values(), *self._small.values()]

    def _cached_block(self, pool: Pool, index: int, size: int) -> Block | None:
        """Takes a free block out of the pool under any settings. `index` is that of the best fit."""
        settings, blocks = self.settings, pool.blocks
        if self._collect_above and not pool.small:
            self.searches += 1
        if index == len(blocks):
            return None
        if settings.expandable_segments:
            index = expandable.least_growable(blocks, index)
        limit = settings.max_split_size
        if limit and blocks[index].size >= (limit if size < limit else size + settings.max_non_split_rounding):
            return None
        del pool.keys[index]
        return blocks.pop(index)

    def _new_block(self, pool: Pool, size: int, requested: int) -> Block:
        """Gets a block from the driver, releasing cached memory if it must.

        Raises OutOfMemory if that is not enough.
        """
        if self._collect_above:
            release.collect_garbage(self, self._large.values(), self._collect_above)
        block = self._ask_driver(pool, size)
        if not block and release.release_oversize(self, pool, size):
            block = self._ask_driver(pool, size)
        if not block:
            self.empty_cache()
            self.retries += 1
            block = self._ask_driver(pool, size)
        if not block:
            request = self.settings.segment_size(size)
            raise OutOfMemory(request, requested, self.allocated, self.reserved, self.driver_free() or 0)
        return block

    def _ask_driver(self, pool: Pool, size: int) -> Block | None:
        segment_size = self.settings.segment_size(size)
        if self.allowed is not None and self.reserved + segment_size > self.allowed:
            return None
        if self.settings.expandable_segments:
            return expandable.grow(self, pool, size)
        return self.new_segment(pool, segment_size)
