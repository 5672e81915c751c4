"""Integer operators in floating point, with rounding that gradients pass through: for calibration and fine-tuning."""

from typing import Any

import torch
from torch import Tensor

from gnnopt.quant.codes import inverse
from gnnopt.quant.integer_op import IntegerOp
from gnnopt.quant.reference import column_codes, row_codes
from gnnopt.runtime.spmm import spmm_on

_SAMPLED_ROWS = 4096
_NARROWINGS = [0.85**step for step in range(14)]


def column_ranges(x: Tensor, bits: int) -> Tensor:
    """[scale, low] of each column: the narrowing of its extremes towards its median that leaves the least error."""
    x = x.detach()
    if not x.isfinite().all():
        raise ValueError("the calibration data, or a weight, holds NaN or infinity")
    sample = x[:: max(len(x) // _SAMPLED_ROWS, 1)]
    (low, high), middle = x.aminmax(dim=0), sample.median(0).values
    candidates, errors = [], []
    for share in _NARROWINGS:
        candidates.append(ranges := torch.stack([(high - low) * share / (2**bits - 1), torch.lerp(middle, low, share)]))
        # The sample may miss the extremes, and clipping them is not free.
        tails = torch.stack([low, high])
        errors.append(
            (_rounded(sample, ranges, bits) - sample).square().mean(0)
            + (_rounded(tails, ranges, bits) - tails).square().sum(0) / len(x)
        )
    return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0).expand(1, 2, -1))[0]


def _rounded(x: Tensor, ranges: Tensor, bits: int) -> Tensor:
    return column_codes(x, ranges[1], inverse(ranges[0]), bits) * ranges[0] + ranges[1]


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return x + (rounded - x).detach() if x.requires_grad else rounded


class Simulation:
    """An operator's codes travel as the numbers that they stand for. Each run calibrates afresh."""

    def __init__(self, bits: int, matrices: list[tuple[Tensor, bool]]) -> None:
        self.bits, self.matrices = bits, matrices
        """Each weight, and whether it is stored as [width out, width in]."""
        self.ranges: dict[int, Tensor] = {}

    def matrix(self, number: int) -> Tensor:
        weight, is_transposed = self.matrices[number]
        return weight.T if is_transposed else weight

    def run(self, op: IntegerOp, source: Tensor, **operands: Any) -> Tensor:
        y = source
        if op.weight is not None:
            matrix = self.matrix(op.weight)
            y = y @ _straight_through(matrix, _rounded(matrix, column_ranges(matrix, self.bits), self.bits))
        elif op.side:
            y = spmm_on(operands["graph"], y, side=op.side)
        y = y * operands["before"][:, None] if "before" in operands else y
        y = sum((operands[name] for name in ("bias", "addend") if name in operands), y)
        y = y.relu() if op.relu else y
        y = y * operands["after"][:, None] if "after" in operands else y
        if not y.detach().sum().isfinite():
            raise ValueError("the calibration data holds NaN or infinity, or leads to it")
        if op.ranges is not None:
            if not len(y):
                raise ValueError("the calibration data has no nodes")
            self.ranges[op.ranges] = column_ranges(y, self.bits)
            return _straight_through(y, _rounded(y, self.ranges[op.ranges], self.bits))
        if op.output == "rows":
            codes, scale, low = row_codes(y.detach(), self.bits)
            return _straight_through(y, codes * scale + low)
        return y
