"""The functions that a file may name. Files outlive releases, so each keeps its name here and its arguments."""

import importlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.operators import schema_of

_OURS = {
    "binding": "gnnopt.deploy.binding",
    "graph": "gnnopt.graph.operators",
    "gradients": "gnnopt.ir.gradients",
    "hops": "gnnopt.ir.hops",
    "ids": "gnnopt.ir.ids",
    "kinds": "gnnopt.graph.kinds",
    "ops": "gnnopt.ir.ops",
    "padding": "gnnopt.ir.padding",
    "slices": "gnnopt.ir.slices",
    "sparse": "gnnopt.compat.sparse",
    "statistics": "gnnopt.ir.statistics",
    "strides": "gnnopt.ir.strides",
    "typed": "gnnopt.ir.typed",
}
_HOMES = _OURS | {name: name for name in ("builtins", "operator", "math", "torch", "numpy")}


def named(name: str) -> Any:
    home, _, rest = name.partition(".")
    return operator.attrgetter(rest)(torch.ops.aten if home == "aten" else importlib.import_module(_HOMES[home]))


def name_of(x: Any) -> str | None:
    if schema_of(x) or isinstance(x, torch.dtype | torch.layout | torch.memory_format):
        return str(x) if str(x).startswith(("aten.", "torch.")) else None
    spellings = [getattr(x, attribute, "") for attribute in ("__qualname__", "__name__")]
    homes = [home for home, module in _OURS.items() if module == getattr(x, "__module__", None)] or list(_HOMES)
    for name in (f"{home}.{spelling}" for home in homes for spelling in spellings):
        try:
            if named(name) is x:
                return name
        except AttributeError:
            continue
    return None


def last_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Any], *_: Any) -> Any:
    """Stands for `gradients.gradient`, of which nobody takes a gradient. Given seeds, torch would import SymPy."""
    totals = [(y if seed is None else y * seed.detach()).sum() for y, seed in zip(outputs, seeds, strict=True)]
    return torch.autograd.grad(totals, inputs, retain_graph=True, materialize_grads=True)
