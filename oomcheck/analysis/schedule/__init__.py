"""Which batches a run has, which trace serves each, and which steps go through the allocator."""
