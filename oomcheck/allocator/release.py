"""The three ways in which cached memory goes back to the driver."""

from collections.abc import Iterable

from oomcheck.allocator.blocks import Pool
from oomcheck.allocator.device import DriverMemory
from oomcheck.allocator.expandable import unmap_free_pages


def release_all(device: DriverMemory, pools: Iterable[Pool]) -> None:
    for pool in pools:
        if device.settings.expandable_segments:
            unmap_free_pages(device, pool)
            continue
        for block in [block for block in pool.blocks if block.is_whole_segment()]:
            device.release_segment(block)


def release_oversize(device: DriverMemory, pool: Pool, size: int) -> bool:
    """Releases blocks above `max_split_size_mb` to make room for `size`, and says whether enough went."""
    limit = device.settings.max_split_size
    if limit is None or device.settings.expandable_segments:
        return False
    wanted = max(size, limit)
    index = pool.first_fit(wanted)
    if index < len(pool.blocks):
        device.release_segment(pool.blocks[index])
        return True
    while wanted > 0 and pool.blocks and pool.blocks[-1].size >= limit:
        wanted -= pool.blocks[-1].size
        device.release_segment(pool.blocks[-1])
    return wanted <= 0


def collect_garbage(device: DriverMemory, large_pools: Iterable[Pool], threshold: int) -> None:
    """Releases the free segments of at least average age, again and again, until reserved is within the threshold."""
    if device.reserved <= threshold or device.settings.expandable_segments:
        return
    idle = [block for pool in large_pools for block in pool.blocks if block.is_whole_segment()]
    while idle and device.reserved > threshold:
        average = sum(block.freed_at for block in idle) // len(idle)
        for block in idle:
            if block.freed_at <= average:
                device.release_segment(block)
        idle = [block for block in idle if block.freed_at > average]
