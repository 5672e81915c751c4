"""The forms that one captured program takes, and the choice among them for a call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

Variant = Literal["usual", "large", "in_order", "captured"]
"""A large graph's products run over subgraphs. "in_order" also has no work moved, and "captured" has no kernels."""


def variant_for(edge_counts: Sequence[int], need_edges: Iterable[int], most_edges: float) -> Variant:
    """Moving work to nodes assumes that some edge exists, and with no edges at all there is nothing to gain."""
    if not edge_counts:
        return "usual"
    if not (most := max(edge_counts)):
        return "captured"
    if not all(edge_counts[i] for i in need_edges):
        return "in_order"
    return "large" if most > most_edges else "usual"


def snapshot(buffers: Iterable[Tensor], devices: Iterable[torch.device]) -> Callable[[], None]:
    """Returns what puts back these buffers, and the generators of these devices."""
    copies = [(buffer, buffer.clone()) for buffer in buffers]
    generators = [
        torch.cuda.default_generators[x.index] if x.type == "cuda" else torch.default_generator for x in devices
    ]
    states = [generator.get_state() for generator in generators]

    def undo() -> None:
        for buffer, before in copies:
            buffer.data.copy_(before)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return undo
