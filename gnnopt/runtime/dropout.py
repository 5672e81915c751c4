"""Dropout on the CPU with eager's own mask, drawn faster and kept as bytes.

torch draws one element at a time, which can take longer than all the rest of a training step.
"""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_plain
from gnnopt.graph.allocation import empty
from gnnopt.graph.operators import FLOATS, accumulation_type
from gnnopt.ir import hops, ops
from gnnopt.kernels.cpu.cache import call, shipped_for, storage_of
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.sequence import checked

MIN_NUMBERS = 2**14
_STATE_BYTES = 5056
_ONE_ROW = torch.zeros(1, dtype=torch.int64, device="cpu")


def dropout(toolchain: Toolchain, x: Tensor, p: float, train: bool) -> Tensor:
    y = _dropped(toolchain, x, p, _ONE_ROW) if train and x.is_contiguous() and x.numel() >= MIN_NUMBERS else None
    return torch.dropout(x, p, train) if y is None else y


def dropout_rows(toolchain: Toolchain, x: Tensor, p: float, ids: Tensor, count: int) -> Tensor:
    places = ids.new_full((count,), -1).index_copy_(0, ids, torch.arange(len(ids), device=ids.device))
    y = _dropped(toolchain, x, p, places) if len(x) == len(ids) > 0 else None
    return hops.dropout_rows(x, p, ids, count) if y is None else y


def _dropped(toolchain: Toolchain, x: Tensor, p: float, places: Tensor) -> Tensor | None:
    """None where torch must do it."""
    if not (x.is_cpu and x.dtype in FLOATS and 0 < p < 1):
        return None
    if not draws_as_torch(library := shipped_for(toolchain, "dropout.c", x.dtype), x.dtype):
        return None
    before = torch.get_rng_state()
    kept, after = _draw(library, before, x.shape, p, places)
    # If another thread has drawn meanwhile, these numbers are no longer ours.
    if not torch.equal(torch.get_rng_state(), before):
        return None
    torch.set_rng_state(after)
    return _Scaled.apply(library, x, kept, _factor(p, x.dtype))


@functools.cache
def draws_as_torch(library: ctypes.CDLL, dtype: torch.dtype) -> bool:
    """How a mask is drawn is torch's own affair, and some builds leave it to MKL. Those keep their own way."""
    with torch.random.fork_rng([]):
        before, x = torch.get_rng_state(), torch.ones(4 * MIN_NUMBERS + 1, dtype=dtype, device="cpu")
        if len(before) != _STATE_BYTES:
            return False
        kept, after = _draw(library, before, x.shape, 0.3, _ONE_ROW)
        return torch.equal(torch.dropout(x, 0.3, True), kept * _factor(0.3, dtype)) and torch.equal(
            torch.get_rng_state(), after
        )


@functools.cache
def seeds_and_masks_are_torchs(toolchain: Toolchain) -> bool:
    library = shipped_for(toolchain, "dropout.c", torch.float32)
    library.draw_seed.restype = ctypes.c_int64
    with torch.random.fork_rng([]):
        seed = call(library.draw_seed, state := torch.get_rng_state())
        is_same = seed == ops.draw_seed(state.device) and torch.equal(torch.get_rng_state(), state)
    return bool(is_same) and all(draws_as_torch(library, dtype) for dtype in (torch.float32, torch.float64))


def _draw(library: ctypes.CDLL, state: Tensor, shape: torch.Size, p: float, places: Tensor) -> tuple[Tensor, Tensor]:
    """The mask, and the generator's next state."""
    kept, state = empty(shape, torch.uint8, state.device), state.clone()
    width = kept.numel() if places is _ONE_ROW else kept[0].numel()
    call(library.draw, state, len(places), width, places, math.ceil((1 - p) * 2**53), kept)
    return kept, state


def _factor(p: float, dtype: torch.dtype) -> Tensor:
    return torch.ones((), dtype=dtype, device="cpu").div_(1 - p)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: ctypes.CDLL, x: Tensor, kept: Tensor, factor: Tensor) -> Tensor:
        ctx.library, ctx.factor = library, factor
        ctx.save_for_backward(kept)
        x, kept = (checked(t, x.shape, dtype, factor.device) for t, dtype in ((x, factor.dtype), (kept, torch.uint8)))
        y = empty(x.shape, x.dtype, x.device)
        wide = factor.to(accumulation_type(x.dtype))
        call(library.scale, torch.get_num_threads(), storage_of(x.dtype), x.numel(), x, kept, wide, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not is_plain(gradient):
            return None, gradient * (ctx.saved_tensors[0] * ctx.factor), None, None
        return None, _Scaled.apply(ctx.library, gradient, *ctx.saved_tensors, ctx.factor), None, None
