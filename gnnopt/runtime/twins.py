"""Second faces of a module. A twin shares the module's `__dict__`, so there is only ever one state.

Its class derives from the module's, so the model's own methods and `isinstance` work on it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from gnnopt.capture.snapshot import HOOK_TABLES, is_hooked

Run = Callable[[nn.Module, Any, Any], Any]
"""Calls a module's forward with arguments and keyword arguments."""


class Twin:
    """Calls `run` in place of forward. Hooks fire as usual, and are handed the real module."""

    __slots__ = ()
    _gnnopt_module: nn.Module
    _gnnopt_run: Run

    @property
    def forward(self) -> Callable[..., Any]:
        return functools.wraps(self._gnnopt_module.forward)(
            lambda *args, **kwargs: self._gnnopt_run(self._gnnopt_module, args, kwargs)
        )

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        module = self._gnnopt_module
        if not is_hooked(module):
            return self._gnnopt_run(module, args, kwargs)
        return nn.Module._call_impl(make_twin(_HookCaller, module, self._gnnopt_run), *args, **kwargs)


def _hook_table(name: str) -> property:
    def table(self: Twin) -> OrderedDict[int, Callable[..., Any]]:
        module = self._gnnopt_module
        hooks = vars(module)[name].items()
        return OrderedDict((key, lambda _, *args, hook=hook: hook(module, *args)) for key, hook in hooks)

    return property(table)


class _HookCaller(Twin):
    __slots__ = ()
    _forward_pre_hooks, _forward_hooks, _backward_pre_hooks, _backward_hooks = map(_hook_table, HOOK_TABLES)


class _EagerTwin(Twin):
    """Its children are twins too, so an eager forward reaches compiled children."""

    __slots__ = ()

    @property
    def _modules(self) -> dict[str, Any]:
        children = self._gnnopt_module._modules.items()
        return {name: None if child is None else eager_twin(child, self._gnnopt_run) for name, child in children}

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._gnnopt_module, name)
        return eager_twin(found, self._gnnopt_run) if isinstance(found, nn.Module) else found

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._gnnopt_module, name, original(item))


@functools.cache
def _twin_class(face: type, kind: type) -> type:
    namespace = {"__slots__": ("_gnnopt_module", "_gnnopt_run"), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (face, kind), namespace)


def make_twin(face: type, module: nn.Module, run: Run) -> Any:
    kind: type = type(module)
    twin: Any = object.__new__(_twin_class(face, kind))
    for name, item in (("__dict__", vars(module)), ("_gnnopt_module", module), ("_gnnopt_run", run)):
        object.__setattr__(twin, name, item)
    return twin


def eager_twin(module: nn.Module, run: Run) -> nn.Module:
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return make_twin(_EagerSequence, original(module), run)
    return make_twin(_EagerTwin, original(module), run)


class _EagerSequence(_EagerTwin):
    __slots__ = ()

    def __getitem__(self, index: Any) -> nn.Module:
        """A slice is a new container, which must be built from the real one."""
        return eager_twin(self._gnnopt_module[index], self._gnnopt_run)  # type: ignore[index]


def original(module: Any) -> Any:
    return module._gnnopt_module if isinstance(module, Twin) else module
