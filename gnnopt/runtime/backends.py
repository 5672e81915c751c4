"""The back ends, each as a function from a region to its code."""

from functools import partial

from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.cpu.toolchain import find_toolchain
from gnnopt.kernels.launch import Backend
from gnnopt.runtime.cache import load_kernels

_PROBE = "#include <omp.h>\nint kernel(void) { return omp_get_max_threads(); }\n"


def cpu_backend() -> Backend:
    """Raises `ToolchainError` unless C with OpenMP can be built and loaded."""
    toolchain = find_toolchain()
    load_kernels(toolchain, [_PROBE])
    return partial(CpuCode, vector_bytes=toolchain.vector_bytes, load=partial(load_kernels, toolchain))
