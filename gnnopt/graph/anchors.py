"""A home for what is derived from a tensor of ids. It lasts as long as the tensor's memory and its contents."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_MAX_VIEWS = 64
_anchors: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Anchor:
    def __init__(self, ids: Tensor, signature: Any) -> None:
        self.signature, self.token = signature, object()
        self.answers: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self.copy = None if ids.is_cpu else ids.clone()


def digest(ids: Tensor) -> int:
    """No version counter sees an edit through `.data` or NumPy, so ids on the CPU are known by their contents."""
    in_memory_order = ids.T if ids.dim() == 2 and ids.T.is_contiguous() else ids.contiguous()
    return xxhash.xxh3_64_intdigest(in_memory_order.numpy().data)


def anchor_of(ids: Tensor) -> Anchor:
    views = _anchors.setdefault(ids.untyped_storage(), {})
    view = ids.storage_offset(), ids.shape, ids.stride(), ids.dtype
    signature = digest(ids) if ids.is_cpu else None if ids.is_inference() else ids._version
    anchor = views.get(view)
    if anchor is None or anchor.signature != signature or (signature is None and not torch.equal(ids, anchor.copy)):
        if len(views) >= _MAX_VIEWS:
            views.clear()
        anchor = views[view] = Anchor(ids, signature)
    elif anchor.copy is not None:
        # Reading the answer would make the host wait, so an edit that the counter missed stops the device instead.
        torch._assert_async((ids == anchor.copy).all(), "ids on the GPU were edited through .data; pass a new tensor")
    return anchor
