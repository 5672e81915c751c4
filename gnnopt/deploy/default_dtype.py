"""Runs a file's operators under the default type that it was written with. torch's own is shared by all threads."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.operators import schema_of
from gnnopt.compat.state import TorchDispatchMode
from gnnopt.compat.tensors import pytree


class _Default(TorchDispatchMode):
    """The default decides a result's type where that is real, and nothing that the operator is given says which."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = pytree.tree_leaves((args, kwargs))
        if any(isinstance(x, torch.dtype) or (isinstance(x, Tensor) and x.is_floating_point()) for x in given):
            return func(*args, **kwargs)
        takes_type = any(x.name == "dtype" and x.kwarg_only for x in schema_of(func).arguments)
        if torch.Tag.nondeterministic_seeded in func.tags:
            is_real = takes_type and func.overloadpacket.__name__ not in ("randint", "randperm", "randint_like")
            return func(*args, **kwargs | ({"dtype": self._dtype} if is_real else {}))
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.dtype == self._dtype:
            return result
        if takes_type:
            return func(*args, **kwargs | {"dtype": self._dtype})
        args = [x.to(self._dtype) if isinstance(x, Tensor) else x for x in args]
        return func(*args, **kwargs).to(self._dtype)


def with_default_dtype(dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if torch.get_default_dtype() == dtype else _Default(dtype)
