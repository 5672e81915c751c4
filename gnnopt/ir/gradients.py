"""Gradients that a program takes itself, such as forces. Autograd computes them, through each region's derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gnnopt.compat.state import will_be_used

_DEAD = "gnnopt.dead"


def track(x: Tensor) -> Tensor:
    """`requires_grad_()`, on a tensor of its own: a pass may have merged `x` with another value, or cached it."""
    return x.detach().requires_grad_()


vars(track)["is_view"] = True


def gradient(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    create_graph: bool,
    spent: Sequence[Tensor],
) -> Sequence[Tensor]:
    """`autograd.grad`. Nobody can ask for a gradient through the tensors in `spent` afterwards, so theirs are dead.

    The graph is always retained, since a region on its path may also hold work that is not.
    """
    found = torch.autograd.grad(outputs, inputs, seeds, True, create_graph, materialize_grads=True)
    for edge in (get_gradient_edge(x) for x in spent if x.requires_grad):
        edge.node.metadata[_DEAD, edge.output_nr] = True  # type: ignore[index]
    return found


def is_wanted(edge: tuple[Any, int]) -> bool:
    """During backward: whether anyone will see a gradient that is sent along one of `next_functions`."""
    step, number = edge
    return will_be_used(step) and (_DEAD, number) not in step.metadata


def last_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Any], *_: Any) -> Any:
    """Stands for `gradient`, of which nobody takes a gradient. Given seeds, torch would import SymPy."""
    totals = [(y if seed is None else y * seed.detach()).sum() for y, seed in zip(outputs, seeds, strict=True)]
    return torch.autograd.grad(totals, inputs, retain_graph=True, materialize_grads=True)
