"""What CUDA does and meta does not: autocast, the choice of kernel, and the buffers inside kernels."""
