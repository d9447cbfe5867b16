"""Runs the real `torch.compile` inside the tracer, with kernels that do nothing."""
