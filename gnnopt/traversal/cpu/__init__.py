"""Search kernels in C."""
