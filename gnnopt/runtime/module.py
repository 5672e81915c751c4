"""`gnnopt.compile` and the module that it returns."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from torch import nn

from gnnopt.runtime.options import Options
from gnnopt.runtime.proxies import Proxy, Transparent, compiled_function, compiled_method, make_proxy, original

M = TypeVar("M", bound=Callable[..., Any])


def compile(
    model: M,
    *,
    backend: str = "auto",
    strict: bool = False,
    passes: Iterable[str] | None = None,
    check_every: int | None = None,
    tolerance: float | None = None,
) -> M:
    """A module, or a function, that computes what `model` does through generated kernels. It compiles when called.

    A module and its compiled form share all state: parameters, buffers, mode, attributes and hooks. Each of its methods
    is compiled, not only `forward`. `model` itself still runs eagerly.

    Args:
        backend: "auto" chooses by the tensors' device, "cpu" runs generated C, "triton" generated Triton, and
            "reference" plain torch.
        strict: raise `CaptureError` where message passing would run eagerly, instead of warning.
        passes: a subset of ("reorder", "fuse", "recompute"); all by default.
        check_every: the first call and every nth also run eagerly, on a copy, and results or gradients that differ
            raise `RuntimeError`.
        tolerance: the relative error that a table may have, in its values and their derivatives, where it stands for
            a function under frozen weights. By default a table is exact to rounding.
    """
    check_callable(model)
    compiler = Deferred(Options.checked(backend, strict, passes, check_every, tolerance))
    if isinstance(model, nn.Module):
        compiled = make_proxy(Compiled, original(model), compiler.call)
        compiler.held = weakref.ref(compiled)
        return compiled
    function = compiled_function(uncompiled(model), compiler.call)
    vars(function)["_gnnopt_run"] = compiler.call
    return cast(M, function)


class Deferred:
    """Makes the compiler at the first call, since importing it takes far longer than `compile` should."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.held: Callable[[], nn.Module | None] = lambda: None

    @functools.cached_property
    def compiler(self) -> Any:
        from gnnopt.runtime.compiler import Compiler

        (made := Compiler(self.options)).held = self.held
        return made

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.compiler.call(function, args, kwargs)


def check_callable(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a torch.nn.Module, a function or a method, not {type(model).__name__}")


def uncompiled(model: Any) -> Any:
    if isinstance(model, MethodType) and isinstance(model.__self__, Proxy):
        return getattr(original(model.__self__), model.__name__)
    return model.__wrapped__ if _deferred_of(model) and not isinstance(model, Proxy) else original(model)


def compiler_of(model: Any) -> Any:
    return (deferred := _deferred_of(model)) and deferred.compiler


def _deferred_of(model: Any) -> Deferred | None:
    holder: Any = model.__self__ if isinstance(model, MethodType) and isinstance(model.__self__, Proxy) else model
    is_compiled = issubclass(type(holder), Compiled) or "_gnnopt_run" in getattr(holder, "__dict__", ())
    return holder._gnnopt_run.__self__ if is_compiled else None


def options_of(model: Any) -> Options:
    return deferred.options if (deferred := _deferred_of(model)) else Options()


class Compiled(Transparent):
    """A copy or a pickle holds the model and the options, and compiles afresh."""

    __slots__ = ()

    @staticmethod
    def _gnnopt_method(kind: type, name: str, function: FunctionType) -> Callable[..., Any]:
        return compiled_method(name, function)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        options = options_of(self)
        saved = self._gnnopt_module, options.backend, options.strict, options.passes
        if options.tolerance:
            return _restore, (3, *saved, options.check_every, options.tolerance)
        return _restore, (1, *saved) if options.check_every is None else (2, *saved, options.check_every)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return _restore(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._gnnopt_module, name, item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gnnopt_module, name)


_FORMAT = 3
"""The second adds `check_every` and the third `tolerance`. Each is written only where that is set."""


def _restore(version: int, model: nn.Module, *options: Any) -> nn.Module:
    """Saved files name this function, so it must keep its place and go on reading every earlier version."""
    if version > _FORMAT:
        raise ValueError(f"this compiled model was saved in format {version}; upgrade gnnopt to load it")
    return compile(
        model, **dict(zip(("backend", "strict", "passes", "check_every", "tolerance"), options, strict=False))
    )
