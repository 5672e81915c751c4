"""Which device a call runs on."""

from collections.abc import Iterable

import torch
from torch import Tensor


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
