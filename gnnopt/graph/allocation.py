"""Fresh tensors for kernels to fill."""

import ctypes
import mmap
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor

HUGE_BYTES = 4 << 20
"""From this size a tensor is sure to span a huge page."""
_PAGE = 2 << 20
_advise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
SPARE_ROWS: dict[int, int] = {}
"""By its rows: how many more a tensor gets room for. A shard's halo goes there."""
ROOMY: WeakSet[torch.UntypedStorage] = WeakSet()
"""The storages whose room is still free."""


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Asks Linux for huge pages: faulting a large tensor in by small ones takes longer than most kernels do.

    Only pages that lie wholly inside the tensor are asked for, so it takes no more memory.
    """
    if SPARE_ROWS and shape and (spare := SPARE_ROWS.get(shape[0])):
        tensor = torch.empty((shape[0] + spare, *shape[1:]), dtype=dtype, device=device).resize_(shape)
        ROOMY.add(tensor.untyped_storage())
    else:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    if _advise and tensor.is_cpu and tensor.nbytes >= HUGE_BYTES:
        start, end = -(-tensor.data_ptr() // _PAGE) * _PAGE, (tensor.data_ptr() + tensor.nbytes) // _PAGE * _PAGE
        _advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return tensor


def copy_of(x: Tensor) -> Tensor:
    is_large = type(x) is Tensor and x.layout is torch.strided and x.nbytes >= HUGE_BYTES and x.is_contiguous()
    return empty(x.shape, x.dtype, x.device).copy_(x) if is_large else x.clone()
