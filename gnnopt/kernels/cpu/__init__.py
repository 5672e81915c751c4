"""The CPU back end: prints kernels as C with vector extensions."""
