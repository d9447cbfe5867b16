"""What takes the place of other libraries' kernels and of their loading of weights."""
