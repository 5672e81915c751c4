"""`ops.bitmm`."""

import torch
from torch import Tensor

from gnnopt.quant.backends import integers_for
from gnnopt.quant.codes import check_bits, pack
from gnnopt.switches import check_backend


def bitmm(a: Tensor, b: Tensor, a_bits: int, b_bits: int, *, backend: str = "auto") -> Tensor:
    """`a @ b`, exactly and as int64, for unsigned integer matrices of 1 to 8 bits, through their bit planes."""
    check_backend(backend)
    for name, x, bits in (("a", a, a_bits), ("b", b, b_bits)):
        check_bits(f"{name}_bits", bits)
        if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex() or x.dim() != 2:
            raise TypeError(f"{name} must be a matrix of integers")
        low, high = map(int, x.long().aminmax()) if x.numel() else (0, 0)
        if low < 0 or high >= 2**bits:
            raise ValueError(f"{name} holds {low if low < 0 else high}, which does not fit in {bits} unsigned bits")
    if a.shape[1] != b.shape[0] or a.device != b.device:
        raise ValueError(f"cannot multiply {list(a.shape)} on {a.device} by {list(b.shape)} on {b.device}")
    integers = integers_for(backend, a.device)
    if not a.numel() or not b.numel():
        return a.new_zeros((len(a), b.shape[1]), dtype=torch.int64)
    return integers.bit_product(pack(a, a_bits), pack(b.T, b_bits))
