"""Every operator of PyTorch's own test database, OpInfo, forward and backward against the mock GPU."""
