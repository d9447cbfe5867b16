"""The driver's side of the allocator: how much memory is reserved, and where."""

from collections.abc import Callable

from oomcheck.allocator.blocks import Block, Pool
from oomcheck.allocator.settings import DRIVER_PAGE, AllocatorSettings, round_up

SegmentListener = Callable[[str, int, int, int], None]
"""Gets the action, address, size and stream. The actions are those of a PyTorch memory snapshot: `segment_alloc`,
`segment_free`, `segment_map` and `segment_unmap`."""

FIRST_ADDRESS = 1 << 32


class DriverMemory:
    __slots__ = (
        "allowed",
        "capacity",
        "device_total",
        "listener",
        "next_address",
        "peak_reserved",
        "reserved",
        "searches",
        "segment_changes",
        "settings",
        "taken",
    )

    def __init__(
        self,
        capacity: int | None,
        settings: AllocatorSettings,
        device_total: int | None,
        listener: SegmentListener | None,
    ) -> None:
        self.capacity = capacity
        self.settings = settings
        self.device_total = None if capacity is None else max(device_total or 0, capacity, 1)
        fraction = settings.memory_fraction
        self.allowed = int(fraction * self.device_total) if fraction is not None and self.device_total else None
        """The memory fraction in bytes."""
        self.listener = listener
        self.reserved = self.peak_reserved = self.segment_changes = 0
        self.taken = 0
        """What the driver has given: `reserved`, with each segment in whole pages."""
        self.searches = 0
        """Searches of the large pools, counted while garbage collection is on."""
        self.next_address = FIRST_ADDRESS

    def driver_free(self) -> int | None:
        """What `cudaMemGetInfo` would call free; None on a card without limit."""
        return None if self.capacity is None else max(self.capacity - self.taken, 0)

    def can_take(self, size: int) -> bool:
        return self.capacity is None or self.taken + round_up(size, DRIVER_PAGE) <= self.capacity

    def place(self, size: int) -> int:
        """Sets aside addresses for a new segment of this size, and returns the first."""
        address = self.next_address
        self.next_address += round_up(size, DRIVER_PAGE)
        return address

    def account(self, action: str, block: Block) -> None:
        """Books a block that the driver has just given or taken back."""
        sign = 1 if action in ("segment_alloc", "segment_map") else -1
        self.reserved += sign * block.size
        self.taken += sign * round_up(block.size, DRIVER_PAGE)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self.segment_changes += 1
        if self.listener:
            self.listener(action, block.address, block.size, block.pool.stream)

    def new_segment(self, pool: Pool, size: int) -> Block | None:
        """Takes a segment from the driver as `cudaMalloc` does, or returns None if there is no room."""
        if not self.can_take(size):
            return None
        block = Block(pool, self.place(size), size, None, None)
        pool.heads[block.address] = block
        self.account("segment_alloc", block)
        return block

    def release_segment(self, block: Block) -> None:
        """Gives a free block that is a whole segment back to the driver, as `cudaFree` does."""
        block.pool.remove(block)
        del block.pool.heads[block.address]
        self.account("segment_free", block)
