"""Tensors with no memory: their symbolic sizes, storages, layouts and known values, and the log of allocations."""
