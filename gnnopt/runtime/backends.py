"""The back ends, each as a function from a region to its code, and the choice among them."""

import contextlib
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.operators import multiplies_on_tiles
from gnnopt.errors import FallbackWarning
from gnnopt.graph.operators import FLOATS
from gnnopt.ir import hops
from gnnopt.ir.limits import NO_PRODUCTS, Limits
from gnnopt.ir.region import Region
from gnnopt.ir.runner import Runner
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import start_loading
from gnnopt.kernels.cpu.dense import MAX_TRANSPOSED
from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError, find_toolchain
from gnnopt.kernels.launch import MakeCode
from gnnopt.kernels.products import TileKernel, TilesOrCsr
from gnnopt.native.calls import source_of
from gnnopt.native.segments import Native
from gnnopt.runtime import dense, dropout, probation

_CPU = torch.device("cpu")
_CPU_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    **dense.OPERATORS,
    torch.ops.aten.dropout.default: dropout.dropout,
    hops.dropout_rows: dropout.dropout_rows,
}


@dataclass(frozen=True)
class Backend:
    code: MakeCode
    tiles: TileKernel | None
    method: str
    toolchain: Toolchain | None
    """None for Triton."""
    operators: dict[Any, Callable[..., Tensor]] = field(default_factory=dict)
    """What runs in place of some of ATen's."""
    refusal: Callable[[Region], str | None] = lambda region: None
    limits: Limits = NO_PRODUCTS
    device: torch.device = _CPU

    def __call__(self, region: Region) -> TilesOrCsr:
        return TilesOrCsr(region, self.code, self.tiles, self.method)

    def native(self, runner: Runner) -> Native | None:
        if not self.toolchain or not self.toolchain.command:
            return None
        return Native(runner, self.toolchain, partial(dropout.seeds_and_masks_are_torchs, self.toolchain))


class NoKernels(Exception):
    """The work can run in plain torch only. The arguments are the reason and the cure."""


def select(backend: str, device: torch.device, method: str = "auto") -> Backend | None:
    """None for the reference path. Raises `NoKernels` where that is all that works, but was not asked for."""
    if backend == "reference":
        return None
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        return _triton(device, method)
    if device.type == "cpu":
        return on_cpu(cpu_toolchain(), method)
    if backend == "cpu":
        raise ValueError(f"backend='cpu' was given a tensor on {device}. Move it to the CPU, or use backend='auto'")
    raise NoKernels(f"there are no kernels for {device.type}", "")


def select_or_warn(backend: str, device: torch.device, consequence: str) -> Backend | None:
    try:
        return select(backend, device)
    except NoKernels as error:
        reason, cure = error.args
        warnings.warn(f"{reason}. {consequence}{cure}", FallbackWarning, stacklevel=5)
        return None


def cpu_toolchain() -> Toolchain:
    """One that is known to build and load C."""
    try:
        edges.library(toolchain := find_toolchain())
    except ToolchainError as error:
        raise NoKernels(str(error), " Install gcc or clang, or name one in CC.") from error
    return toolchain


def native_on_cpu(runner: Runner) -> Native | None:
    """For work on ids, which comes before a plan's back end is known."""
    try:
        return Native(runner, find_toolchain(), lambda: False)
    except ToolchainError:
        return None


@functools.cache
def build_ahead() -> None:
    """The libraries that nearly every model needs, while the script gets ready or the first is captured."""
    with contextlib.suppress(ToolchainError):
        toolchain, names = find_toolchain(), ("machine", "edges", "dense32", "reals32", "dropout32")
        start_loading(toolchain, [source_of(name, toolchain) for name in names])


def on_cpu(toolchain: Toolchain, method: str = "auto") -> Backend:
    operators: dict[Any, Any] = {
        operator: partial(function, toolchain) for operator, function in _CPU_OPERATORS.items()
    }
    limits = Limits(MAX_TRANSPOSED, tuple(x for x in FLOATS if not multiplies_on_tiles(x)), 8 * MAX_TRANSPOSED)
    return Backend(partial(CpuCode, toolchain=toolchain), None, method, toolchain, operators, limits=limits)


def _triton(device: torch.device, method: str) -> Backend:
    if device.type == "cuda" and (unfitness := probation.unfitness(device)):
        raise NoKernels(*unfitness)
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("Triton is not installed. Run `pip install triton` (Linux only), or use backend='reference'")
    from gnnopt.kernels.triton import modules

    if device.type != "cuda" and not modules.INTERPRETED:
        raise RuntimeError(
            f"backend='triton' needs CUDA tensors, and these are on {device}. Move the model and its features to a "
            "GPU, use backend='auto', or set TRITON_INTERPRET=1 before starting Python to run Triton's slow interpreter"
        )
    return on_triton(device, method)


def on_triton(device: torch.device, method: str = "auto") -> Backend:
    from gnnopt.kernels.triton import blocks, launch, tile_kernels

    tiles = TileKernel(tile_kernels.tile_product, inspect.getsource(tile_kernels))
    limits = Limits(blocks.MAX_MATRIX, (torch.float32,))
    return Backend(
        partial(launch.TritonCode, device=device),
        tiles,
        method,
        None,
        refusal=blocks.refusal,
        limits=limits,
        device=device,
    )
