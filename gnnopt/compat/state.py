"""The state of torch in this thread: autocast, modes and transforms."""

import torch
from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
is_autocast_on = torch._C._is_any_autocast_enabled
set_grad_enabled = torch._C._set_grad_enabled
"""What `no_grad` and `enable_grad` call."""


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
