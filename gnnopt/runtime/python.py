"""Runs a method as Python, round compiled children.

def inference(self, loader):                  `self` is a proxy of the module,
    for batch in loader:
        out.append(self.conv(batch))          whose children are proxies too, and compile each for itself
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from gnnopt.capture.location import Author, author_of_code, is_installed
from gnnopt.compat.modules import CHILDREN
from gnnopt.runtime.proxies import Proxy, Run, Transparent, make_proxy, original
from gnnopt.runtime.watch import Watch


class InPython:
    """Serves one call. Each module has one proxy, so that the model's code can still tell its children apart."""

    def __init__(self, run: Run, held: Callable[[], nn.Module | None], watch: Watch | None) -> None:
        """`held` gives the compiled module that the user holds, if there is one."""
        self.held, self.watch = held, watch
        self._run = _Run(functools.partial(watch.aside, run) if watch else run, self)
        self._proxies: dict[int, nn.Module] = {}

    @property
    def saw_messages(self) -> bool:
        """Whether any were passed outside the compiled children."""
        return self.watch is not None and self.watch.saw_messages

    def __call__(self, caller: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_users(function.__func__ if type(function) is MethodType else function):
            args, kwargs = tuple(map(self.proxy, args)), {name: self.proxy(x) for name, x in kwargs.items()}
        if type(function) is not MethodType or not isinstance(function.__self__, nn.Module):
            function = self.proxy(function)
        elif _is_frameworks(function.__func__, original(function.__self__)):
            function = as_held(function, self.held())
        elif not issubclass(type(function.__self__), Proxy):
            function = MethodType(function.__func__, self.proxy(function.__self__))
        watch = self.watch
        return original(watch.run(caller, function, args, kwargs) if watch else caller(function, args, kwargs))

    def proxy(self, x: Any) -> Any:
        if not issubclass(type(x), nn.Module):
            return x
        if id(x := original(x)) not in self._proxies:
            base = _Sequence if isinstance(x, nn.Sequential | nn.ModuleList) else _Parent
            self._proxies[id(x)] = x if _is_torchs_layer(x) else make_proxy(base, x, self._run)
        return self._proxies[id(x)]


@dataclass(frozen=True)
class _Run:
    """What a proxy calls in place of forward."""

    run: Run
    python: InPython

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(function, args, kwargs)


def as_held(function: Any, held: nn.Module | None) -> Any:
    """The same method of the very object that the caller knows, which a trainer may compare with `self`."""
    is_its = held is not None and type(function) is MethodType and original(function.__self__) is original(held)
    return MethodType(function.__func__, held) if is_its else function


def _is_torchs_layer(module: nn.Module) -> bool:
    """None of them passes messages, so a proxy would only cost time."""
    forward = getattr(module.forward, "__func__", None)
    return not vars(module)[CHILDREN] and _package(forward) == "torch"


def _is_users(function: Any) -> bool:
    if type(function) is not FunctionType or is_installed(function.__code__.co_filename):
        return False
    return author_of_code(function.__code__, function.__globals__) is Author.USER


def _package(x: Any) -> str:
    return (getattr(x, "__module__", None) or "").partition(".")[0]


@functools.cache
def _is_inherited(function: Any, kind: type) -> bool:
    """From an installed package that is neither torch nor a library of layers."""
    if type(function := inspect.unwrap(function)) is not FunctionType or _package(function) == _package(kind):
        return False
    return (
        is_installed(function.__code__.co_filename)
        and author_of_code(function.__code__, function.__globals__) is Author.USER
    )


def _is_frameworks(function: Any, module: nn.Module) -> bool:
    """Whether a method comes from a package that gives the model no layer, as a trainer's base class does.

    Such code keeps tables of modules by their identity, so it must never meet a proxy.
    """
    kind: type = type(module)
    return _is_inherited(function, kind) and all(_package(type(x)) != _package(function) for x in module.modules())


class _Parent(Transparent):
    __slots__ = ()
    _gnnopt_run: _Run

    @staticmethod
    def _gnnopt_method(kind: type, name: str, function: FunctionType) -> Callable[..., Any] | None:
        if name == "forward" or not _is_inherited(function, kind):
            return Proxy._gnnopt_method(kind, name, function)

        @functools.wraps(function)
        def method(proxy: _Parent, /, *args: Any, **kwargs: Any) -> Any:
            module = proxy._gnnopt_module
            if not _is_frameworks(function, module):
                return function(proxy, *args, **kwargs)
            named = {key: original(x) for key, x in kwargs.items()}
            return as_held(MethodType(function, module), proxy._gnnopt_run.python.held())(*map(original, args), **named)

        return method

    def __getattr__(self, name: str) -> Any:
        return self._gnnopt_run.python.proxy(getattr(self._gnnopt_module, name))

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._gnnopt_module, name, original(item))

    def __eq__(self, other: object) -> Any:
        return self._gnnopt_module == original(other)

    def __hash__(self) -> int:
        return hash(self._gnnopt_module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._gnnopt_module.__reduce_ex__(protocol)


def _children(proxy: _Parent) -> dict[str, Any]:
    return {name: proxy._gnnopt_run.python.proxy(child) for name, child in vars(proxy)[CHILDREN].items()}


setattr(_Parent, CHILDREN, property(_children))


class _Sequence(_Parent):
    __slots__ = ()

    def __getitem__(self, index: Any) -> nn.Module:
        """A slice is a new container, which must be built from the real one."""
        return self._gnnopt_run.python.proxy(self._gnnopt_module[index])  # type: ignore[index]
