"""ATen's private operators, and what any operator says of itself."""

from collections.abc import Callable
from typing import Any

import torch

to_copy = torch.ops.aten._to_copy
unsafe_view = torch.ops.aten._unsafe_view
softmax = torch.ops.aten._softmax
log_softmax = torch.ops.aten._log_softmax
prelu = torch.ops.aten._prelu_kernel
item = torch.ops.aten._local_scalar_dense


def schema_of(target: Any) -> Any:
    """None for what is not an ATen operator."""
    return getattr(target, "_schema", None)


def overload_name(operator: Any) -> str:
    return operator._overloadname


def unwrapped(target: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper, which costs a frame at each call."""
    return getattr(target, "_op", target)
