"""Expandable segments: a range of addresses for each pool, into which pages are mapped as they are needed."""

from oomcheck.allocator.blocks import ALLOCATED, FREE, UNMAPPED, Block, Pool
from oomcheck.allocator.device import DriverMemory
from oomcheck.allocator.settings import SMALL_SEGMENT, round_up

ENDLESS_RANGE = 1 << 56
"""The range of a card without limit."""


def least_growable(blocks: list[Block], index: int) -> int:
    """The index of the block to take, which saves the tail for last.

    It moves on from the best fit at `index` while the next block has less room to grow.
    """
    room = _room(blocks[index])
    while index + 1 < len(blocks) and (next_room := _room(blocks[index + 1])) < room:
        index, room = index + 1, next_room
    return index


def grow(device: DriverMemory, pool: Pool, size: int) -> Block | None:
    """Maps pages until there is a free block of this size, and takes it out of the pool."""
    block: Block | None = _find_space(pool, size) or _new_range(device, pool, size)
    if block and block.state == UNMAPPED:
        block = _map(device, block, size)
    while block and block.size < size:
        block = block.next and _map(device, block.next, size - block.size)
    if block:
        pool.remove(block)
    return block


def unmap_free_pages(device: DriverMemory, pool: Pool) -> None:
    page = _page(device, pool)
    for block in list(pool.blocks):
        offset = block.address - _range_start(block)
        start, stop = round_up(offset, page), (offset + block.size) // page * page
        if start >= stop:
            continue
        pool.remove(block)
        if start > offset:
            kept, block = block, block.split(start - offset)
            pool.add(kept, device.searches)
        if block.size > stop - start:
            pool.add(block.split(stop - start), device.searches)
        device.account("segment_unmap", block)
        _add_gap(block)


def _room(block: Block) -> int:
    """The size that a block could grow to: its own, with that of a gap right after it."""
    after = block.next
    return block.size + after.size if after and after.state == UNMAPPED else block.size


def _range_start(block: Block) -> int:
    return max(address for address in block.pool.heads if address <= block.address)


def _page(device: DriverMemory, pool: Pool) -> int:
    return SMALL_SEGMENT if pool.small else device.settings.large_segment_size


def _find_space(pool: Pool, size: int) -> Block | None:
    """The start of the first run of free and unmapped blocks that is long enough.

    PyTorch searches by address, and each new range lies below the earlier ones, so the newest range comes first.
    """
    for gap in sorted(pool.unmapped, key=lambda gap: (-_range_start(gap), gap.address)):
        start = gap.previous if gap.previous and gap.previous.state == FREE else gap
        block: Block | None = start
        length = 0
        while block and block.state != ALLOCATED and length < size:
            length, block = length + block.size, block.next
        if length >= size:
            return start
    return None


def _new_range(device: DriverMemory, pool: Pool, size: int) -> Block:
    total = device.device_total
    length = round_up(max(ENDLESS_RANGE, size) if total is None else total + total // 8, _page(device, pool))
    block = Block(pool, device.place(length), length, None, None)
    block.state = UNMAPPED
    pool.heads[block.address] = block
    pool.unmapped.append(block)
    return block


def _map(device: DriverMemory, gap: Block, size: int) -> Block | None:
    """Maps the start of a gap, and returns the free block that those pages join."""
    pool = gap.pool
    size = min(round_up(size, _page(device, pool)), gap.size)
    if not device.can_take(size):
        return None
    pool.unmapped.remove(gap)
    if size < gap.size:
        pool.unmapped.append(gap.split(size))
    device.account("segment_map", gap)
    block = gap
    if block.next and block.next.state == FREE:
        pool.remove(block.next)
        block.absorb_next()
    if block.previous and block.previous.state == FREE:
        block = block.previous
        pool.remove(block)
        block.absorb_next()
    pool.add(block, device.searches)
    return block


def _add_gap(block: Block) -> None:
    """Marks a block as unmapped and merges it with the gaps beside it. A range with nothing mapped is dropped."""
    pool = block.pool
    block.state = UNMAPPED
    if block.next and block.next.state == UNMAPPED:
        pool.unmapped.remove(block.next)
        block.absorb_next()
    if block.previous and block.previous.state == UNMAPPED:
        block = block.previous
        pool.unmapped.remove(block)
        block.absorb_next()
    if block.is_whole_segment():
        del pool.heads[block.address]
    else:
        pool.unmapped.append(block)
