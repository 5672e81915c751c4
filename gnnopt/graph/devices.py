"""Which device a call runs on, and the copies there of a graph's features."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_plain, version_of
from gnnopt.graph.cache import cache_of

_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


def common_device(tensors: Iterable[Tensor]) -> torch.device:
    """The device of all floating-point data. Ids and single numbers may stay on the CPU."""
    tensors = list(tensors)
    devices = {x.device for x in tensors if not x.is_cpu or (x.dim() and x.is_floating_point())}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(
            f"tensors are on different devices, {names}. Move the model and its features to one device with .to(); "
            "the graph may stay on the CPU"
        )
    return devices.pop() if devices else torch.device("cpu")


def kept_on(x: Tensor, device: torch.device) -> Tensor:
    """A copy of numbers on the host, which is sent again only after an edit to either. Other tensors pass as they are.

    A gradient needs a new copy at each call, and ids have a cache of their own.
    """
    if not (is_plain(x) and x.is_cpu and x.layout is torch.strided and x.dtype in _BITS) or x.requires_grad:
        return x
    cache, owner, stamp = cache_of(x.view(_BITS[x.dtype])), x.untyped_storage(), (x.dtype, device)
    if (copy := cache.find(owner, stamp)) is not None and version_of(copy):
        cache.forget(owner)
    return cache.get(owner, lambda: x.to(device), stamp)
