"""Operators that tie a padded batch to its real rows. None has a shape rule: the pass that emits one gives it."""

import torch
from torch import Tensor

from gnnopt.graph.structure import MAX_COUNT, Structure, checked_later
from gnnopt.ir.ops import Unsuited


def same_places(taken: Tensor, filled: Tensor) -> bool:
    """Raises unless the rows that are taken from a padded tensor are those that were put there, in their order."""
    if not (len(filled) and taken.shape == filled.shape and (taken == filled).all() & _are_rising(filled)):
        raise Unsuited
    return True


def _are_rising(places: Tensor) -> Tensor:
    """A tensor, so that a device is waited for only once."""
    return (places[0] >= 0) & (places.diff() > 0).all()


def provided(x: Tensor, holds: bool) -> Tensor:
    return x


def pairs_within(filled: Tensor, mask: Tensor) -> Structure:
    """An edge between any two rows of a group.

    `mask` [groups, heads or 1, places or 1, places] must hide all else from a real row, and only that.
    """
    groups, length = mask.shape[0], mask.shape[-1]
    if not (len(filled) and mask.numel()):
        raise Unsuited
    is_valid, filled = _are_rising(filled) & (filled[-1] < groups * length), filled.clamp(0, groups * length - 1)
    hidden = mask.new_full((groups * length,), -torch.inf).index_fill_(0, filled, 0)
    group = filled // length
    counts = group.new_zeros(groups).index_add_(0, group, torch.ones_like(group))
    is_right = mask == hidden.view(groups, 1, 1, length)
    if mask.shape[2] > 1:
        is_right |= hidden.view(groups, 1, length, 1) != 0
    if not 0 < (total := int(counts.square().sum() * (is_valid & is_right.all()))) <= MAX_COUNT:
        raise Unsuited
    sizes = counts.index_select(0, group)
    dst = torch.repeat_interleave(sizes, output_size=total)
    shifts = (counts.cumsum(0) - counts).index_select(0, group) - (sizes.cumsum(0) - sizes)
    src = torch.arange(len(dst), device=dst.device) + shifts.index_select(0, dst)
    return checked_later(src, dst, len(filled), len(filled))
