"""A replica of PyTorch's CUDA caching allocator."""

from oomcheck.allocator.blocks import Block
from oomcheck.allocator.caching import CachingAllocator, OutOfMemory
from oomcheck.allocator.device import SegmentListener
from oomcheck.allocator.parsing import parse_settings
from oomcheck.allocator.settings import AllocatorSettings

__all__ = ["AllocatorSettings", "Block", "CachingAllocator", "OutOfMemory", "SegmentListener", "parse_settings"]
