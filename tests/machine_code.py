"""Compiles Triton kernels for a GPU that need not be there. Import it in a process without TRITON_INTERPRET."""

import contextlib
import re
import subprocess
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from gnnopt import FallbackWarning
from gnnopt.kernels.triton import modules, tile_kernels  # noqa: F401  Imported as they are on a GPU.


class Binary(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    sass: str
    ttgir: str

    def first_loop(self):
        """The instructions of the loop that ends first."""
        for branch in re.finditer(r"BRA[^;]*(LBB\d+);", self.sass):
            if (start := self.sass.index(f"\n{branch[1]}:")) < branch.start():
                return self.sass[start : branch.end()]


def _compile(function, args, settings, capability, index):
    options = {"num_warps": settings.pop("num_warps", 4), "enable_fp_fusion": False}
    given = dict(zip(function.arg_names, args, strict=False))
    constants = settings | {"INDEX": index} | {name: x for name, x in given.items() if x is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in function.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
    source = ASTSource(function, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    registers, stack, local = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK", "LOCAL"))
    return Binary(function.__name__, registers, stack + local, kernel.asm["sass"], kernel.asm["ttgir"])


@contextlib.contextmanager
def compiling(capability, index=tl.int32):
    """Inside, `backend="triton"` compiles each kernel instead of running it. Yields the growing list of binaries."""
    binaries = []

    def launch(function, grid, args, **settings):
        binaries.append(_compile(function, args, settings, capability, index))

    # A kernel that cannot be compiled would otherwise give way to plain torch.
    strictly = warnings.catch_warnings(action="error", category=FallbackWarning)
    with mock.patch.multiple(modules, launch=launch, INTERPRETED=True), strictly:
        yield binaries
