"""The state of torch in this thread: autocast, modes and transforms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import _symbolic_trace
from torch.utils import _device, _python_dispatch, checkpoint

TorchDispatchMode = _python_dispatch.TorchDispatchMode
push_mode = _python_dispatch._push_mode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
is_autocast_on = torch._C._is_any_autocast_enabled
set_grad_enabled = torch._C._set_grad_enabled
"""What `no_grad` and `enable_grad` call."""
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""During backward: its `retain_graph`."""
log_usage = torch._C._log_api_usage_once
RecomputationDone = checkpoint._StopRecomputationError
"""Raised inside a checkpointed function, once backward has all that it needs."""


def pop_mode(mode: TorchDispatchMode) -> bool:
    """If it is the innermost."""
    if is_on := _python_dispatch._get_current_dispatch_mode() is mode:
        _python_dispatch._pop_mode()
    return is_on


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def function_modes() -> tuple[Any, ...]:
    """The default device of each mode that only sets one, and None for any other."""
    count = torch._C._len_torch_function_stack()
    modes = map(torch._C._get_function_stack_at, range(count))
    return tuple(x.device if isinstance(x, _device.DeviceContext) else None for x in modes) if count else ()


def is_traced() -> bool:
    """Whether one of torch's own tracers is recording: jit.trace, fx, make_fx or export. Fake tensors count too."""
    if torch._C._is_tracing() or _symbolic_trace._is_fx_tracing_flag:
        return True
    if torch._C._len_torch_function_stack() and None in function_modes():
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def run_while_tracing(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True


@contextmanager
def without_transforms() -> Iterator[None]:
    """Nor the older `vmap` of `is_grads_batched`, which refuses to draw random numbers."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    older = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(older):
        yield


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_observed() -> bool:
    """Whether something watches each operator, or each tensor that backward keeps."""
    is_watched = (
        torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or torch.is_anomaly_enabled()
    )
    return bool(is_watched) or has_saved_tensor_hooks()


@contextmanager
def recomputing_to_the_end() -> Iterator[list[BaseException]]:
    """A checkpoint stops its recomputation at the last saved tensor. Inside, that signal is put in the list instead."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    signals: list[BaseException] = []

    def patient(x: torch.Tensor) -> Any:
        try:
            return x.detach() if signals else pack(x)
        except RecomputationDone as signal:
            signals.append(signal.with_traceback(None))
            return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(patient, unpack):
        yield signals


def will_be_used(step: Any) -> bool:
    """During backward: whether a gradient for this step of autograd is wanted, which with `autograd.grad` few are."""
    try:
        return step is not None and torch._C._will_engine_execute_node(step)
    except RuntimeError:
        return True  # It refuses to answer for a leaf whose gradient was asked for.


def is_query(function: Any) -> bool:
    """Whether it is one of torch's native functions that only report a setting."""
    name = function.__name__
    return getattr(torch._C, name, None) is function and bool(_QUERY.match(name))


_KEYS = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_KEYS.PROXY, _KEYS.FAKE, _KEYS.FUNCTIONAL)
_QUERY = re.compile(r"_?(is|get|are|has|cuda_get|mps_is|accelerator_get)_?(?!torch_function$|torch_function_[uv])")
