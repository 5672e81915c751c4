"""Integer operators in floating point, with rounding that gradients pass through: for the example and fine-tuning."""

from typing import Any

import torch
from torch import Tensor

from gnnopt.quant.codes import level_factors, rounded
from gnnopt.quant.integer_op import IntegerOp
from gnnopt.quant.ranges import find
from gnnopt.quant.reference import row_codes
from gnnopt.runtime.spmm import spmm_on

_SAMPLED_ROWS = 4096
_NARROWINGS = [0.85**step for step in range(14)]


def weight_ranges(x: Tensor, bits: int) -> Tensor:
    """[scale, low] of each column: the narrowing of its extremes towards its median that leaves the least error."""
    x = x.detach()
    if not x.isfinite().all():
        raise ValueError("a weight holds NaN or infinity")
    sample = x[:: max(len(x) // _SAMPLED_ROWS, 1)]
    (low, high), middle = x.aminmax(dim=0), sample.median(0).values
    candidates, errors = [], []
    for share in _NARROWINGS:
        candidates.append(ranges := torch.stack([(high - low) * share / (2**bits - 1), torch.lerp(middle, low, share)]))
        # The sample may miss the extremes, and clipping them is not free.
        tails = torch.stack([low, high])
        errors.append(
            (rounded(sample, ranges, bits) - sample).square().mean(0)
            + (rounded(tails, ranges, bits) - tails).square().sum(0) / len(x)
        )
    return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0).expand(1, 2, -1))[0]


def _straight_through(x: Tensor, result: Tensor) -> Tensor:
    return x + (result - x).detach() if x.requires_grad else result


class Simulation:
    """An operator's codes travel as the numbers that they stand for."""

    def __init__(self, bits: int, matrices: list[tuple[Tensor, bool]]) -> None:
        self.bits, self.matrices = bits, matrices
        """Each weight, and whether it is stored as [width out, width in]."""
        self.widths: dict[int, int] = {}
        """Of each output by columns."""
        self.device = torch.device("cpu")

    def matrix(self, number: int) -> Tensor:
        weight, is_transposed = self.matrices[number]
        return weight.T if is_transposed else weight

    def run(self, op: IntegerOp, source: Tensor, **operands: Any) -> Tensor:
        y, self.device = source, source.device
        if op.weight is not None:
            matrix = self.matrix(op.weight)
            y = y @ _straight_through(matrix, rounded(matrix, weight_ranges(matrix, self.bits), self.bits))
        elif op.side:
            y = spmm_on(operands["graph"], y, side=op.side)
        y = y * operands["before"][:, None] if "before" in operands else y
        y = sum((operands[name] for name in ("bias", "addend") if name in operands), y)
        y = y.relu() if op.relu else y
        y = y * operands["after"][:, None] if "after" in operands else y
        if not y.detach().sum().isfinite():
            raise ValueError("the example holds NaN or infinity, or leads to it")
        if op.ranges is not None:
            self.widths[op.ranges] = op.width
            ranges, levels = find(y.detach(), self.bits)
            factors = level_factors(levels)[:, None]
            return _straight_through(y, rounded(y.detach() * factors, ranges, self.bits) / factors)
        if op.output == "rows":
            codes, scale, low = row_codes(y.detach(), self.bits)
            return _straight_through(y, codes * scale + low)
        return y
