"""Batch normalisation, as operators that a region can hold. Each is its reference implementation and shape rule."""

import torch
from torch import Tensor


def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """By the statistics of all rows, for each channel. Channels are a row's first axis."""
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0, eps)[0]


def standardise(x: Tensor, correction: float, inside: float, outside: float, least: float) -> Tensor:
    """`(x - mean) / max(sqrt(variance + inside) + outside, least)` for each column."""
    spread = (x.var(0, correction=correction) + inside).sqrt() if inside else x.std(0, correction=correction)
    return (x - x.mean(0)) / (spread + outside).clamp(min=least)


def moments(x: Tensor, normalised: Tensor) -> Tensor:
    """Each channel's mean and unbiased variance. The second operand only keeps it beside `normalise`."""
    return torch.stack(torch.var_mean(x.detach(), [0, *range(2, x.dim())])[::-1])


def track(mean: Tensor, variance: Tensor, latest: Tensor, momentum: float) -> None:
    """Update running statistics. As in torch, autograd does not count that as an edit."""
    mean.data.lerp_(latest[0], momentum)
    variance.data.lerp_(latest[1], momentum)
