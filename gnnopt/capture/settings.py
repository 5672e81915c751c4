"""torch's grad mode and autocast during a trace. The model changes a copy, and each change is repeated afterwards."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gnnopt.capture.interpreter.signals import MISSING, Unsupported
from gnnopt.compat.state import function_modes, is_autocast_on, log_usage, set_grad_enabled

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

_DEVICES = ("cpu", "cuda")
_GETTERS: dict[Any, Callable[..., Any]] = {
    set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
}
# Autocast counts its depth only to know when to empty its cache, and emptying it early does no harm.
_IGNORED = (torch.autocast_increment_nesting, torch.autocast_decrement_nesting, log_usage)


class _Start(NamedTuple):
    grad: bool
    dtype: torch.dtype
    autocast: tuple[Any, ...]
    devices: tuple[Any, ...]


def _now() -> tuple[Any, ...]:
    devices = _DEVICES if is_autocast_on() else ()
    autocast = (
        tuple((x, torch.get_autocast_dtype(x)) for x in devices if torch.is_autocast_enabled(x)) if devices else ()
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, function_modes()


class Settings:
    def __init__(self, vm: "Machine") -> None:
        self._vm = vm
        self.start = _Start(*vm.reader.expect("{0}()", _now, about="grad mode, autocast or a default of torch"))
        autocast = dict(self.start.autocast)
        self._values: dict[tuple[Any, ...], Any] = {
            (torch.is_grad_enabled,): self.start.grad,
            **{(torch.is_autocast_enabled, device): device in autocast for device in _DEVICES},
            **{(torch.get_autocast_dtype, device): dtype for device, dtype in autocast.items()},
        }

    def follow(self, function: Any, args: tuple[Any, ...]) -> Any:
        """For one of torch's native functions."""
        vm = self._vm
        if function in _IGNORED:
            return 0
        if function is torch.clear_autocast_cache:
            return vm.state.defer(function)
        if function in _GETTERS:
            *place, setting = vm.plain(args)
            if function is set_grad_enabled and setting > self.start.grad:
                raise Unsupported("the model switches gradients on")
            if bool(place) != (function in (torch.set_autocast_enabled, torch.set_autocast_dtype)):
                raise Unsupported("autocast is set for no named device")
            self._values[_GETTERS[function], *place] = setting
            return vm.state.defer(function, *place, setting)
        if function is is_autocast_on:
            return any(self._values[torch.is_autocast_enabled, device] for device in _DEVICES)
        if function is torch.is_autocast_enabled and not args:
            args = ("cuda",)
        return self._values.get((function, *vm.plain(args)), MISSING) if function in _GETTERS.values() else MISSING

    def apply(self, stack: ExitStack) -> None:
        """Make the copy real, until the stack is closed. Autocast's cache must not come to hold a fake tensor."""
        values = self._values | {(torch.is_autocast_cache_enabled,): False}
        for setter, getter in _GETTERS.items():
            for (_, *place), setting in (entry for entry in values.items() if entry[0][0] is getter):
                if (before := getter(*place)) != setting:
                    stack.callback(partial(setter, *place, before))
                    setter(*place, setting)
        if (dtype := torch.get_default_dtype()) != self.start.dtype:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(self.start.dtype)
