"""Runs the integer kernels that an exported file brings. The earliest neither find ranges nor know of levels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.quant import ranges
from gnnopt.quant.backends import integers_for
from gnnopt.quant.codes import Codes, Epilogue
from gnnopt.quant.cpu.integer import CpuIntegers


class _Earliest(CpuIntegers):
    def _find_ranges(self, function: Any, epilogue: Epilogue, args: Sequence[Any], levels: Tensor | None) -> Any:
        first, second = epilogue.halves()
        y = self._run(function, first, *args)
        found, own = ranges.find(y, epilogue.bits)
        return self.quantise(y, second.within(found, own))

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        if x.levels is not None and x.levels.any():
            return integers_for("auto", epilogue.device).aggregate(x, graph, side, epilogue)
        return super().aggregate(x, graph, side, epilogue)


def brought_integers(toolchain: Toolchain) -> CpuIntegers:
    assert toolchain.prebuilt
    return (CpuIntegers if hasattr(toolchain.prebuilt("integer"), "quantise_by_columns") else _Earliest)(toolchain)
