"""Runs a trace's programs through the replica of the allocator."""
