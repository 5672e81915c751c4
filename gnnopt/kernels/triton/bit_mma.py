"""The one-bit AND-popcount MMA, m8n8k128, and its portable equal.

Triton does not promise which lane holds which element, and its interpreter cannot run the instruction. So each kernel
that uses it is checked against that equal, on the device, at its first launch.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
import triton
import triton.language as tl

from gnnopt.errors import FallbackWarning
from gnnopt.kernels.triton import modules

_verdicts: dict[Hashable, bool] = {}


@triton.jit
def popcount(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def and_popcount(a: tl.tensor, b: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One 8 x 8 product of 128-bit rows for each 32 elements, in a program of one warp.

    Element 4 r + w of an operand is word w of its row r. That of the results is row r of `a` with rows 2 w and 2 w + 1
    of `b`.
    """
    if NATIVE:
        even, odd = tl.inline_asm_elementwise(
            "mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.and.popc {$0, $1}, {$2}, {$3}, {0, 0};",
            "=r,=r,r,r",
            [a, b],
            dtype=(tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        both = tl.reshape(a, (a.shape[0] // 32, 8, 1, 4)) & tl.reshape(b, (a.shape[0] // 32, 1, 8, 4))
        even, odd = tl.split(tl.reshape(tl.sum(popcount(both), 3), (a.shape[0], 2)))
    return even, odd


def has_instruction(device: torch.device) -> bool:
    return device.type == "cuda" and not modules.INTERPRETED and torch.cuda.get_device_capability(device) >= (8, 0)


def run_checked(
    key: Hashable, device: torch.device, run: Callable[[bool], Sequence[torch.Tensor]]
) -> Sequence[torch.Tensor]:
    """`run(native)` launches the kernel that `key` names into fresh outputs."""
    if not has_instruction(device):
        return run(False)
    if (key, device) not in _verdicts:
        native, portable = run(True), run(False)
        agree = all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(native, portable, strict=True))
        if not agree:
            warnings.warn(
                "the one-bit MMA differs from its portable equal here, so the twin is used", FallbackWarning, 2
            )
        # Outputs that are nearly all alike prove nothing, so the next launch is checked too.
        if not agree or len(portable[0].unique()) > 2:
            _verdicts[key, device] = agree
        return portable
    return run(_verdicts[key, device])
