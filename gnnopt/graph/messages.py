"""What message and reduce functions are given, and the arithmetic of DGL's built-in ones."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.state import is_autocast_on

_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "dot": operator.mul}
_ACROSS_TYPES: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(0)[0],
    "min": lambda x: x.min(0)[0],
}


class Batch(SimpleNamespace):
    """The argument of a user-written edge, node or reduce function."""

    def batch_size(self) -> Any:
        return self._size

    def __len__(self) -> int:
        return int(self._size)


class Lazy(Mapping[str, Tensor]):
    """Features that are transformed when first read."""

    def __init__(self, features: Mapping[str, Tensor], transform: Callable[[Tensor], Tensor]) -> None:
        self._features = features
        self._read = functools.cache(lambda key: transform(features[key]))

    def __getitem__(self, key: str) -> Tensor:
        return self._read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


def combine(op: str, a: Tensor, b: Tensor) -> Tensor:
    """A built-in binary message. DGL aligns feature axes from the right and keeps the rows first."""
    if a.dtype != b.dtype and not is_autocast_on():
        raise TypeError(f"{op} needs operands of one type, not {a.dtype} and {b.dtype}")
    rank = max(a.dim(), b.dim())
    a, b = (x if x.dim() == rank else x.reshape(x.shape[0], *(1,) * (rank - x.dim()), *x.shape[1:]) for x in (a, b))
    if op == "dot" and rank > 1 and a.shape[-1] != b.shape[-1]:
        raise ValueError(f"dot needs equal last dimensions, not {a.shape[-1]} and {b.shape[-1]}")
    result = _BINARY[op](a, b)
    return result.sum(-1, keepdim=True, dtype=result.dtype) if op == "dot" and rank > 1 else result


def merge_types(results: Sequence[tuple[int, Mapping[str, Tensor]]], reducer: Any) -> dict[str, Tensor]:
    """Combine what several relations, each with its position, have for one type of node."""
    if reducer == "stack":
        results = sorted(results, key=lambda result: result[0])
    elif not callable(reducer) and reducer not in _ACROSS_TYPES:
        raise ValueError(f"cross_reducer must be a function, 'stack' or one of {list(_ACROSS_TYPES)}, not {reducer!r}")
    elif len(results) == 1:
        return dict(results[0][1])

    def merged(parts: list[Tensor]) -> Tensor:
        if callable(reducer):
            return reducer(parts)
        if reducer == "sum" and all(x.shape == parts[0].shape for x in parts):
            return functools.reduce(operator.add, parts)
        return torch.stack(parts, 1) if reducer == "stack" else _ACROSS_TYPES[reducer](torch.stack(parts))

    keys: Iterable[str] = dict.fromkeys(key for _, result in results for key in result)
    return {key: merged([result[key] for _, result in results if key in result]) for key in keys}


def per_node(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(x.shape[0], *(1,) * (like.dim() - 1))
