"""Keeps all that is derived from a graph, for as long as the graph or its ids last unchanged."""

import contextlib
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gnnopt.compat.tensors import assert_on_device, version_of

T = TypeVar("T")

_MAX_VIEWS = 64
_AS_IT_IS = contextlib.nullcontext()
_by_storage: WeakIdKeyDictionary = WeakIdKeyDictionary()
_by_contents: WeakValueDictionary[Any, "Cache"] = WeakValueDictionary()


class Cache:
    """An entry under a string or a tuple stays. One under any other object goes when that object does."""

    def __init__(self) -> None:
        self.token = object()
        """Stands for the owner in another's stamp, which must not keep it alive."""
        self._named: dict[Hashable, Any] = {}
        self._owned: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def _entries(self, key: Hashable) -> MutableMapping[Any, tuple[Any, Any]]:
        return self._named if isinstance(key, str | tuple) else self._owned

    def find(self, key: Hashable, stamp: Any = None, default: Any = None) -> Any:
        """The stamp names whatever else the entry was derived from."""
        entry = self._entries(key).get(key)
        return entry[1] if entry is not None and entry[0] == stamp else default

    def get(self, key: Hashable, build: Callable[[], T], stamp: Any = None) -> T:
        entries = self._entries(key)
        if (entry := entries.get(key)) is not None and entry[0] == stamp:
            return entry[1]
        # A tensor first made during inference must still serve a later training step.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
            built = stamp, build()
        # Of two threads that built it, both take the first's, since kernels may hold its address.
        if (entry := entries.setdefault(key, built))[0] != stamp:
            entry = entries[key] = built
        return entry[1]

    def forget(self, key: Hashable) -> None:
        self._entries(key).pop(key, None)


def digest(ids: Tensor) -> int:
    """No version counter sees an edit through `.data` or NumPy, so ids on the CPU are known by their contents."""
    in_memory_order = ids.T if ids.dim() == 2 and ids.T.is_contiguous() else ids.contiguous()
    return xxhash.xxh3_64_intdigest(in_memory_order.numpy().data)


def _cache_for(ids: Tensor, signature: Any) -> Cache:
    """On the CPU, a copy shares the cache of its original for as long as anything holds that."""
    if not ids.is_cpu:
        return Cache()
    return _by_contents.setdefault((signature, ids.shape, ids.stride(), ids.dtype), Cache())


def cache_of(ids: Tensor) -> Cache:
    views = _by_storage.setdefault(ids.untyped_storage(), {})
    view = ids.storage_offset(), ids.shape, ids.stride(), ids.dtype
    signature = digest(ids) if ids.is_cpu else None if ids.is_inference() else version_of(ids)
    known, copy, cache = views.get(view, (None, None, None))
    if cache is None or known != signature or (signature is None and not torch.equal(ids, copy)):
        if len(views) >= _MAX_VIEWS:
            views.clear()
        views[view] = signature, None if ids.is_cpu else ids.clone(), (cache := _cache_for(ids, signature))
    elif copy is not None:
        # Reading the answer would make the host wait, so an edit that the counter missed stops the device instead.
        assert_on_device((ids == copy).all(), "ids on the GPU were edited through .data; pass a new tensor")
    return cache
