"""`gnnopt.compile` and the module that it returns."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from gnnopt.runtime.compiler import Compiler, Options
from gnnopt.runtime.faces import Face, make_face, original

M = TypeVar("M", bound=nn.Module)


def compile(model: M, *, backend: str = "auto", strict: bool = False, passes: Iterable[str] | None = None) -> M:
    """A module that computes what `model` does through generated kernels. It compiles at its first call.

    The two share all state: parameters, buffers, mode, attributes and hooks. `model` itself still runs eagerly.

    Args:
        backend: "auto" chooses by the tensors' device, "cpu" runs generated C, "triton" generated Triton, and
            "reference" plain torch.
        strict: raise `CaptureError` where part of the model would run eagerly, instead of warning.
        passes: a subset of ("reorder", "fuse", "recompute"); all by default.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return make_face(Compiled, original(model), Compiler(Options.checked(backend, strict, passes)).run_model)


def compiler_of(model: Any) -> Any:
    return model._gnnopt_run.__self__ if isinstance(model, Compiled) else None  # type: ignore[attr-defined]


def options_of(model: nn.Module) -> Options:
    return compiler.options if (compiler := compiler_of(model)) else Options()


class Compiled(Face):
    """A copy or a pickle holds the model and the options, and compiles afresh."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        options = options_of(self)  # type: ignore[arg-type]
        return _restore, (_FORMAT, self._gnnopt_module, options.backend, options.strict, options.passes)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return _restore(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))


_FORMAT = 1


def _restore(version: int, model: nn.Module, *options: Any) -> nn.Module:
    """Saved files name this function, so it must keep its place and go on reading every earlier version."""
    if version > _FORMAT:
        raise ValueError(f"this compiled model was saved in format {version}; upgrade gnnopt to load it")
    backend, strict, passes = options
    return compile(model, backend=backend, strict=strict, passes=passes)
