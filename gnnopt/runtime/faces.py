"""Second faces of a module. A face shares the module's `__dict__`, so there is only ever one state.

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

from gnnopt.compat.modules import CALL, CHILDREN, HOOK_TABLES, call_with_hooks, is_hooked
from gnnopt.compat.state import run_while_tracing
from gnnopt.errors import FallbackWarning

Run = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function with arguments and keyword arguments."""


class Face:
    """Calls `run` in place of forward. Hooks fire as usual, and are handed the real module."""

    __slots__ = ()
    _gnnopt_module: nn.Module
    _gnnopt_run: Run
    _gnnopt_has_methods = False
    """Whether the model's other methods go through `run` too."""

    def __prepare_scriptable__(self) -> nn.Module:
        return self._gnnopt_module


def _call(face: Face, /, *args: Any, **kwargs: Any) -> Any:
    module = face._gnnopt_module
    if torch.compiler.is_compiling():
        _warn_of_dynamo()
        return module(*args, **kwargs)
    if not is_hooked(module):
        return face._gnnopt_run(module.forward, args, kwargs)
    return call_with_hooks(make_face(_HookCaller, module, face._gnnopt_run), *args, **kwargs)


def _warn_of_dynamo() -> None:
    reason = "torch.compile or torch.export is tracing a compiled model, and takes the model's own code"
    warnings.warn(
        f'{reason}. To keep gnnopt\'s kernels, use torch.compile(model, backend="gnnopt").', FallbackWarning, 1
    )


run_while_tracing(_warn_of_dynamo)


def _method(name: str, function: FunctionType) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(face: Face, /, *args: Any, **kwargs: Any) -> Any:
        module = face._gnnopt_module
        own = MethodType(getattr(type(module), name), module)
        result = own(*args, **kwargs) if torch.compiler.is_compiling() else face._gnnopt_run(own, args, kwargs)
        return face if result is module else result

    return method


def compiled_function(function: Callable[..., Any], run: Run) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else run(function, args, kwargs)

    return compiled


def _hook_table(name: str) -> property:
    def table(self: Face) -> OrderedDict[int, Callable[..., Any]]:
        module = self._gnnopt_module
        hooks = vars(module)[name].items()
        return OrderedDict((key, lambda _, *args, hook=hook: hook(module, *args)) for key, hook in hooks)

    return property(table)


class _HookCaller(Face):
    __slots__ = ()

    @property
    def forward(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._gnnopt_run(self._gnnopt_module.forward, args, kwargs)


class _EagerFace(Face):
    """Its children are faces too, so an eager forward reaches compiled children."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._gnnopt_module, name)
        return eager_face(found, self._gnnopt_run) if isinstance(found, nn.Module) else found

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._gnnopt_module, name, original(item))


def _children(face: Face) -> dict[str, Any]:
    children = vars(face)[CHILDREN].items()
    return {name: None if child is None else eager_face(child, face._gnnopt_run) for name, child in children}


setattr(Face, CALL, _call)
setattr(_EagerFace, CHILDREN, property(_children))
for _name in HOOK_TABLES:
    setattr(_HookCaller, _name, _hook_table(_name))


@functools.cache
def _face_class(base: Any, kind: type) -> type:
    namespace: dict[str, Any] = {"__slots__": ("_gnnopt_module", "_gnnopt_run"), "__module__": kind.__module__}
    for name in dir(kind):
        is_models = base._gnnopt_has_methods and not name.startswith("__") and not hasattr(nn.Module, name)
        function = inspect.getattr_static(kind, name, None)
        if (is_models or name == "forward") and not hasattr(base, name) and isinstance(function, FunctionType):
            namespace[name] = _method(name, function)
    return type(kind)(kind.__name__, (base, kind), namespace)


def make_face(base: Any, module: nn.Module, run: Run) -> Any:
    kind: type = type(module)
    face: Any = object.__new__(_face_class(base, kind))
    for name, item in (("__dict__", vars(module)), ("_gnnopt_module", module), ("_gnnopt_run", run)):
        object.__setattr__(face, name, item)
    return face


def eager_face(module: nn.Module, run: Run) -> nn.Module:
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return make_face(_EagerSequence, original(module), run)
    return make_face(_EagerFace, original(module), run)


class _EagerSequence(_EagerFace):
    __slots__ = ()

    def __getitem__(self, index: Any) -> nn.Module:
        """A slice is a new container, which must be built from the real one."""
        return eager_face(self._gnnopt_module[index], self._gnnopt_run)  # type: ignore[index]


def original(module: Any) -> Any:
    return module._gnnopt_module if isinstance(module, Face) else module
