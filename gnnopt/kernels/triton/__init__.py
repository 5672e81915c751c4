"""The GPU back end: prints a schedule as Triton. Only `device`, `modules` and `tile_kernels` import Triton."""
