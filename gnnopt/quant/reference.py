"""What a back end provides for quantised work, with the plain-torch version that the others must equal to the bit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.graph.structure import Side, Structure, opposite
from gnnopt.quant import ranges
from gnnopt.quant.codes import LEVEL_BITS, LEVELS, SMALLEST_RANGE, Codes, Epilogue, column_codes, lay_out, unpack


def row_codes(y: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and lows, with each row's least number at code 0 and its greatest at the top."""
    low, high = y.aminmax(dim=1, keepdim=True)
    span, top = high - low, torch.full_like(low, 2**bits - 1)
    codes = ((y - low) * torch.where(span > SMALLEST_RANGE, top / span, 0) + 0.5).floor().nan_to_num(0, 0, 0)
    return codes.minimum(top), torch.where(span.isfinite(), span / top, torch.nan), low


class Integers:
    def prepare(self, weights: Codes) -> Any:
        """A [width out, width in] matrix in the form that `linear` takes."""
        return weights.unsigned().double().T

    def quantise(self, x: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        r, c = epilogue.tables()
        y = (x.relu() if epilogue.relu else x) * r[3, :, None]
        if epilogue.output == "float":
            return y
        if epilogue.finds_ranges:
            return self.quantise(x, epilogue.within(*ranges.find(y, epilogue.bits)))
        if epilogue.ranges is None:
            codes, scale, low = row_codes(y, epilogue.bits)
            statistics = torch.stack([scale[:, 0], low[:, 0], codes.sum(1)])
        else:
            codes, statistics = column_codes(y, c[4], c[5], epilogue.bits), epilogue.ranges.clone()
            statistics[0].masked_fill_(~y.isfinite().all(0), torch.nan)
        return epilogue.result(lay_out(codes, "bytes", epilogue.bits), "bytes", statistics)

    def _finish(self, sums: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        by_row, c = epilogue.tables()
        r = by_row[:, :, None]
        y = r[0] * (c[0] * sums.float() + r[2] * c[1]) + r[1] * c[2] + c[3]
        return self.quantise(y if epilogue.addend is None else y + epilogue.addend, epilogue)

    # float64 holds these sums exactly.

    def linear(self, x: Codes, weights: Any, epilogue: Epilogue) -> Tensor | Codes:
        return self._finish(x.unsigned().double() @ weights, epilogue)

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        codes, device = F.pad(x.unsigned().double(), (0, 1), value=1), x.data.device
        theirs, own = graph.index(opposite(side), device), graph.index(side, device)
        levels = torch.zeros_like(theirs) if x.levels is None else x.levels[theirs]
        total = codes.new_zeros((epilogue.shape[0], codes.shape[1]), dtype=torch.float32)
        for level in sorted(levels.unique().tolist(), key=lambda level: -(level % LEVELS)):
            sums = codes.new_zeros(total.shape).index_add_(0, own[levels == level], codes[theirs[levels == level]])
            total += sums.float() * 2.0 ** (LEVEL_BITS * level)
        return self._finish(total[:, :-1], epilogue._replace(degree=total[:, -1]))

    def bit_product(self, a: Tensor, b: Tensor) -> Tensor:
        """The int64 product of two matrices' planes, both packed along the axis that is summed."""
        left, right = (unpack(x, 32 * x.shape[2]).double() for x in (a, b))
        return (left @ right.T).long()

    def tables(self, graph: Structure, side: Side, device: torch.device) -> tuple[Any, list[Tensor]] | None:
        """The key in the graph's cache, and the tensors, of what `aggregate` needs on a device other than the host."""
        return None
