"""Where a `torch.nn.Module` keeps its hooks, children and tensors, and how it is called."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
CALL, CALL_OVERRIDE = "_call_impl", "_compiled_call_impl"
"""The method that runs hooks round forward, and the attribute that takes its place if it is set."""
TORCHS_CALL = "_wrapped_call_impl"
"""The other name of torch's own `__call__`."""
DYNAMOS_TAG = "torch._dynamo.mutation_guard", "GenerationTracker.tag"
"""Once `torch.compile` has run, each new module is entered by this in a table that only Dynamo reads."""

torchs_call = getattr(nn.Module, TORCHS_CALL)
_take: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
_own_hooks = operator.attrgetter(*HOOK_TABLES)
_global_hooks = operator.attrgetter(*(f"_global{table}" for table in HOOK_TABLES))


def is_hooked(module: nn.Module) -> bool:
    return any(_own_hooks(module)) or any(_global_hooks(nn.modules.module))


def is_dynamos(module: nn.Module) -> bool:
    """Whether `torch.compile` made it."""
    return (type(module).__module__ or "").startswith("torch._dynamo")


def has_global_hooks() -> bool:
    return any(_global_hooks(nn.modules.module))


def intercept_calls(take: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """From now on `take` is handed each call of a module. The modules themselves do not change."""
    global _take
    _take = take
    nn.Module.__call__ = intercepted  # type: ignore[method-assign]


def intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Capture and Dynamo see torch's own call in its place."""
    if torch.compiler.is_dynamo_compiling():
        return torchs_call(module, *args, **kwargs)
    return _take(module, args, kwargs)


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
