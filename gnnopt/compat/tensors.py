"""What real tensors know and do beyond their public methods."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

pytree = _pytree
is_zero_tensor = Tensor._is_zerotensor
"""Such a tensor has no memory."""
assert_on_device = torch._assert_async
make_wrapper = Tensor._make_wrapper_subclass
"""A tensor of a given class and shape that has no memory."""


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, which a batched gradient or a tracer's tensor has not."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in _PLAIN and not is_wrapped


def is_wrapper(x: Any) -> bool:
    """Whether it is a tensor that only holds others, and turns each operator into operators on those."""
    return hasattr(type(x), "__tensor_flatten__")


def is_shared(tensor: Any) -> bool:
    """Whether something else holds the tensor or its memory. The caller must have it in one variable."""
    return tensor._use_count() > 1 or torch._C._storage_Use_Count(storage_of(tensor)) > 2


_PLAIN = (Tensor, torch.nn.Parameter)
