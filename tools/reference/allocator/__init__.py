"""Holds the replica of the caching allocator against PyTorch's own."""
