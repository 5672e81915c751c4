"""Where a `torch.nn.Module` keeps its hooks, children and tensors, and how it is called."""

import operator
from typing import Any

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
CALL, CALL_OVERRIDE = "_call_impl", "_compiled_call_impl"
"""The method that runs hooks round forward, and the attribute that takes its place if it is set."""

_own_hooks = operator.attrgetter(*HOOK_TABLES)
_global_hooks = operator.attrgetter(*(f"_global{table}" for table in HOOK_TABLES))


def is_hooked(module: nn.Module) -> bool:
    return any(_own_hooks(module)) or any(_global_hooks(nn.modules.module))


def are_one_module(a: Any, b: Any) -> bool:
    """Whether they are modules that share all their state."""
    return issubclass(type(a), nn.Module) and issubclass(type(b), nn.Module) and vars(a) is vars(b)


def call_with_hooks(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return nn.Module._call_impl(module, *args, **kwargs)


def passed_by_checkpoint(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `torch.utils.checkpoint.checkpoint` hands to its function."""
    own = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
    return {name: x for name, x in kwargs.items() if name not in own}


def without_checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **passed_by_checkpoint(kwargs))
