"""Symbolic sizes."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy import functions, printers
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

ToFloat = functions.ToFloat
assume = torch._check
"""Raises unless a condition holds, and from then on takes it for granted."""
assume_index = torch._check_index


def expr_of(size: Any) -> Any:
    """The sympy expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return size.node.expr


def example_of(size: Any) -> int:
    """The value with which a size is being traced. This adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def recast(size: torch.SymInt, kind: type[torch.SymInt]) -> Any:
    """The same size as an instance of another class."""
    return kind(size.node)


def log2(size: Any) -> Any:
    return torch.sym_float(size).__sym_log2__()


def python_source(expr: sympy.Basic) -> str:
    """It may name the modules `math` and `torch`."""
    return printers.PythonPrinter().doprint(expr)


class Symbols(ShapeEnv):
    """Operators call `evaluate_expr` for each question that they ask about sizes."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)

    def at_least_two(self, name: str, hint: int) -> Any:
        from torch._dynamo.source import ConstantSource  # Late: it imports Triton.

        # Not declared positive, or sympy would fold a comparison with zero before it could be intercepted.
        symbol = self.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC, positive=None)
        self.var_to_range[symbol] = ValueRanges(2, int_oo)
        return self.create_symintnode(symbol, hint=hint)

    def identify(self, equation: sympy.Eq) -> None:
        """Write one of two symbols for both from here on."""
        self._maybe_guard_rel(equation)

    def assumptions(self) -> list[sympy.Basic]:
        checks = [check.expr for checks in self.deferred_runtime_asserts.values() for check in checks]
        return [guard.expr for guard in self.guards] + checks

    def _get_user_frame(self) -> None:
        """torch wants it for its logs alone, and would import all of Inductor to find it."""
