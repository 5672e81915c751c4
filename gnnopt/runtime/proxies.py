"""Proxies of a module. A proxy shares the module's `__dict__`, so there is only ever one state.

Its class derives from the module's, so the model's own methods and `isinstance` work on it.
"""

import functools
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from gnnopt.compat.modules import CALL, HOOK_TABLES, call_with_hooks, is_hooked
from gnnopt.compat.state import run_while_tracing
from gnnopt.errors import FallbackWarning

Run = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function with arguments and keyword arguments."""


class Proxy:
    """Calls `run` in place of forward. Hooks fire as usual, and are handed the real module."""

    __slots__ = ()
    _gnnopt_module: nn.Module
    _gnnopt_run: Run

    @staticmethod
    def _gnnopt_method(kind: type, name: str, function: FunctionType) -> Callable[..., Any] | None:
        """What takes the place of one of the model's methods."""
        return compiled_method(name, function) if name == "forward" else None

    def __prepare_scriptable__(self) -> nn.Module:
        return self._gnnopt_module


class Transparent(Proxy):
    """A parametrisation gives the module a new class, and puts properties on that. Both must reach the real module."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._gnnopt_module)


def _call(proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
    module = proxy._gnnopt_module
    if torch.compiler.is_compiling():
        _warn_of_dynamo()
        return module(*args, **kwargs)
    if not is_hooked(module):
        return proxy._gnnopt_run(module.forward, args, kwargs)
    return call_with_hooks(make_proxy(_HookCaller, module, proxy._gnnopt_run), *args, **kwargs)


def _warn_of_dynamo() -> None:
    reason = "torch.compile or torch.export is tracing a compiled model, and takes the model's own code"
    warnings.warn(
        f'{reason}. To keep gnnopt\'s kernels, use torch.compile(model, backend="gnnopt").', FallbackWarning, 1
    )


run_while_tracing(_warn_of_dynamo)


def compiled_method(name: str, function: FunctionType) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        module = proxy._gnnopt_module
        own = MethodType(getattr(type(module), name), module)
        result = own(*args, **kwargs) if torch.compiler.is_compiling() else proxy._gnnopt_run(own, args, kwargs)
        return proxy if result is module else result

    return method


def compiled_function(function: Callable[..., Any], run: Run) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else run(function, args, kwargs)

    return compiled


def _hook_table(name: str) -> property:
    def table(self: Proxy) -> OrderedDict[int, Callable[..., Any]]:
        module = self._gnnopt_module
        hooks = vars(module)[name].items()
        return OrderedDict((key, lambda _, *args, hook=hook: hook(module, *args)) for key, hook in hooks)

    return property(table)


class _HookCaller(Proxy):
    __slots__ = ()

    @property
    def forward(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._gnnopt_run(self._gnnopt_module.forward, args, kwargs)


setattr(Proxy, CALL, _call)
for _name in HOOK_TABLES:
    setattr(_HookCaller, _name, _hook_table(_name))


@functools.cache
def _proxy_class(base: Any, kind: type) -> type:
    namespace: dict[str, Any] = {"__slots__": ("_gnnopt_module", "_gnnopt_run"), "__module__": kind.__module__}
    for name in dir(kind):
        is_models = name == "forward" or not (name.startswith("__") or hasattr(nn.Module, name))
        function = inspect.getattr_static(kind, name, None)
        if is_models and not hasattr(base, name) and isinstance(function, FunctionType):
            namespace |= {name: method} if (method := base._gnnopt_method(kind, name, function)) else {}
    return type(kind)(kind.__name__, (base, kind), namespace)


def make_proxy(base: Any, module: nn.Module, run: Run) -> Any:
    kind: type = type(module)
    proxy: Any = object.__new__(_proxy_class(base, kind))
    for name, item in (("__dict__", vars(module)), ("_gnnopt_module", module), ("_gnnopt_run", run)):
        object.__setattr__(proxy, name, item)
    return proxy


def original(module: Any) -> Any:
    return module._gnnopt_module if issubclass(type(module), Proxy) else module
