"""What CUDA does and the meta device does not: autocast, the choice of kernel, and the buffers inside kernels."""
