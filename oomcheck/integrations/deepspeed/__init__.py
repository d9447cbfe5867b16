"""DeepSpeed: the real library without its kernels, and a rule for where it is not installed."""
