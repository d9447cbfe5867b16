"""An allocator that places nothing, for replays in which the size of every block is known beforehand."""

from typing import cast

from oomcheck.allocator import Block, CachingAllocator, OutOfMemory
from oomcheck.allocator.settings import AllocatorSettings

FAILS = -1
"""The size of the allocation that fails."""


class GivenBlocks(CachingAllocator):
    """An allocator whose blocks have no address, and just the size that is asked for."""

    __slots__ = ("_blocks", "_failure")

    def __init__(self, failure: OutOfMemory | None = None) -> None:
        super().__init__(None, AllocatorSettings())
        self._blocks, self._failure = dict[int, _Sized](), failure

    def malloc(self, size: int, stream: int = 0) -> Block:
        if size == FAILS and self._failure:
            raise self._failure
        return cast(Block, self._blocks.get(size) or self._blocks.setdefault(size, _Sized(size)))

    def free(self, block: Block) -> None:
        pass


class _Sized:
    __slots__ = ("size",)

    def __init__(self, size: int) -> None:
        self.size = size
