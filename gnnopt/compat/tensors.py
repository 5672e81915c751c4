"""What real tensors know and do beyond their public methods."""

import torch
from torch import Tensor
from torch.utils import _pytree

pytree = _pytree
is_zero_tensor = Tensor._is_zerotensor
"""Such a tensor has no memory."""
assert_on_device = torch._assert_async
int8_product = torch._int_mm
has_vnni = torch.cpu._is_vnni_supported


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    return tensor._version
