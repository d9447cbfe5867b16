"""Blocks, and the pools that hold the free ones."""

from bisect import bisect_left

ADDRESS_BITS = 64
"""A free block's key is its size shifted left by this much, plus its address."""

FREE, ALLOCATED, UNMAPPED = range(3)


class Block:
    """A run of bytes in a segment, linked to its neighbours there.

    The object is reused after `free`, so read what you need from it before that.
    """

    __slots__ = ("address", "freed_at", "key", "next", "pool", "previous", "requested", "size", "state")

    key: int
    """Its place in the pool while it is free."""
    requested: int
    """The bytes asked for, while it is allocated."""
    freed_at: int
    """The number of searches of the large pools when it last became free; garbage collection goes by it."""

    def __init__(self, pool: "Pool", address: int, size: int, previous: "Block | None", next: "Block | None") -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.previous = previous
        self.next = next
        self.state = FREE

    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None

    def split(self, size: int) -> "Block":
        """Keeps the first `size` bytes and returns the rest, which is in no pool yet."""
        rest = Block(self.pool, self.address + size, self.size - size, self, self.next)
        if self.next:
            self.next.previous = rest
        self.size, self.next, rest.state = size, rest, self.state
        return rest

    def absorb_next(self) -> None:
        gone = self.next
        if gone:
            self.size += gone.size
            self.next = gone.next
            if self.next:
                self.next.previous = self


class Pool:
    """The small or the large blocks of one stream.

    `blocks` holds the free ones by size, then address, and `keys` their keys in the same order. Segments get rising
    addresses, so among equal sizes the oldest segment comes first, as in PyTorch.
    """

    __slots__ = ("blocks", "heads", "keys", "least_remainder", "small", "stream", "unmapped")

    def __init__(self, stream: int, small: bool, least_remainder: int) -> None:
        self.stream = stream
        self.small = small
        self.least_remainder = least_remainder
        """A block is split only if at least this much is left over."""
        self.keys: list[int] = []
        self.blocks: list[Block] = []
        self.heads: dict[int, Block] = {}
        """The first block of each segment, by address. A merge keeps the lower block, so these never change."""
        self.unmapped: list[Block] = []
        """The gaps in expandable segments."""

    def first_fit(self, size: int) -> int:
        """The index of the smallest free block of at least this size, or the number of free blocks."""
        return bisect_left(self.keys, size << ADDRESS_BITS)

    def add(self, block: Block, searches: int) -> None:
        block.state, block.freed_at = FREE, searches
        block.key = block.size << ADDRESS_BITS | block.address
        index = bisect_left(self.keys, block.key)
        self.keys.insert(index, block.key)
        self.blocks.insert(index, block)

    def remove(self, block: Block) -> None:
        index = bisect_left(self.keys, block.key)
        del self.keys[index], self.blocks[index]
