"""Calls a package's module with quantities in their standard form, and returns results in ASE's.

Capture follows this module as it does a model, so an exported file holds these steps too.
"""

import copy
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Path = tuple[Any, ...]
"""The keys, positions and attributes that lead to a value."""

_MAX_DEPTH = 5


def _has_items(x: Any) -> bool:
    return hasattr(x, "__getitem__")


def leaves(x: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts: Any
    if type(x) in (nn.ModuleList, nn.ModuleDict):
        parts = dict(x.named_children())
    elif isinstance(x, Tensor | nn.Module | type | ModuleType) or len(path) == _MAX_DEPTH:
        parts = None
    elif isinstance(x, list | tuple):
        parts = dict(enumerate(x))
    elif _has_items(x):
        keys = getattr(x, "keys", None)
        parts = keys and {key: x[key] for key in (keys() if callable(keys) else keys)}
    else:
        parts = getattr(x, "__dict__", None)
    if not parts:
        yield path, x
    for key, part in (parts or {}).items():
        yield from leaves(part, (*path, key))


def fetch(x: Any, path: Path) -> Any:
    for key in path:
        x = x[key] if _has_items(x) else getattr(x, key)
    return x


def replaced(x: Any, changes: list[tuple[Path, Any]]) -> Any:
    """A copy of all that holds a change."""
    kind: Any = type(x)
    made = list(x) if isinstance(x, tuple) else copy.copy(x) if _has_items(x) else kind.__new__(kind)
    if not _has_items(x):
        vars(made).update(vars(x))
    for key in {path[0]: None for path, _ in changes}:
        inner = [(path[1:], item) for path, item in changes if path[0] == key]
        part = replaced(fetch(x, (key,)), inner) if inner[0][0] else inner[0][1]
        if _has_items(x):
            made[key] = part
        else:
            vars(made)[key] = part
    return getattr(kind, "_make", tuple)(made) if isinstance(x, tuple) else made


class Argument(NamedTuple):
    path: Path
    quantity: str
    dtype: torch.dtype
    requires_grad: bool
    shape: tuple[int, ...] | None = None
    """If it is not the quantity's own."""
    is_transposed: bool = False
    is_negated: bool = False

    def made_from(self, x: Tensor) -> Tensor:
        x = x.T.contiguous() if self.is_transposed else x if self.shape is None else x.reshape(self.shape)
        x = (-x if self.is_negated else x).to(self.dtype)
        return x.detach().requires_grad_() if self.requires_grad else x


class Result(NamedTuple):
    path: Path
    scale: float
    is_per_atom: bool = False
    order: tuple[int, ...] | None = None
    """Where a stress of six numbers has each of a matrix's nine."""

    def made_from(self, name: str, returned: Any, count: int | Tensor) -> Tensor:
        x = fetch(returned, self.path).detach()
        if self.order:
            x = torch.stack([x.reshape(6)[i] for i in self.order])
        x = x.reshape({"energy": (), "energies": (-1,), "forces": (-1, 3), "stress": (3, 3)}[name])
        x = x * count if self.is_per_atom else x
        return x if self.scale == 1 else x * self.scale


class Adapter(nn.Module):
    def __init__(self, module: nn.Module, arguments: list[Argument], results: dict[str, Result]) -> None:
        super().__init__()
        self.module, self.arguments, self.results = module, arguments, results

    def forward(self, template: Any, given: dict[str, Tensor], count: int | Tensor) -> dict[str, Tensor]:
        """The template is a call's `args` and `kwargs`, and supplies whatever is not given."""
        changes = [(x.path, x.made_from(given[x.quantity])) for x in self.arguments]
        args, kwargs = replaced(template, changes)
        returned = self.module.forward(*args, **kwargs)
        return {name: result.made_from(name, returned, count) for name, result in self.results.items()}


def standing_alone(adapter: Adapter, template: Any, names: list[str]) -> Callable[..., dict[str, Tensor]]:
    """A function of the named quantities alone."""
    per_atom = next(i for i, name in enumerate(names) if name in ("numbers", "species", "one_hot", "positions"))

    def potential(*given: Tensor) -> dict[str, Tensor]:
        return adapter(template, dict(zip(names, given, strict=True)), given[per_atom].shape[0])

    return potential
