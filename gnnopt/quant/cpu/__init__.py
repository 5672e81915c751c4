"""Integer kernels in C."""
