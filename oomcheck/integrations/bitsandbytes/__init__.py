"""bitsandbytes: the real library without its kernels, and rules for where it is not installed."""
