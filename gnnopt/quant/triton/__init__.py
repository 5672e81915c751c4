"""Integer and one-bit kernels in Triton."""
