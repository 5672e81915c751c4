"""Fresh tensors for kernels to fill."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_BYTES = 4 << 20
"""From this size a tensor is sure to span a huge page."""
_PAGE = 2 << 20
_advise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Asks Linux for huge pages: faulting a large tensor in by small ones takes longer than most kernels do.

    Only pages that lie wholly inside the tensor are asked for, so it takes no more memory.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _advise and tensor.is_cpu and tensor.nbytes >= HUGE_BYTES:
        start, end = -(-tensor.data_ptr() // _PAGE) * _PAGE, (tensor.data_ptr() + tensor.nbytes) // _PAGE * _PAGE
        _advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor
