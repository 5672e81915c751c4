"""Symbolic sizes."""

import functools
import math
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


@functools.lru_cache(4096)
def pattern_of(expr: sympy.Basic) -> tuple[sympy.Basic, tuple[sympy.Basic, ...]]:
    """The expression over numbered blanks, and the symbol that belongs in each."""
    symbols = tuple(sorted(expr.free_symbols, key=str))
    return expr.xreplace({x: _blank(i) for i, x in enumerate(symbols)}), symbols


def _blank(number: int) -> sympy.Symbol:
    return sympy.Symbol(f"blank{number}", integer=True)


def typical(size: Any) -> int:
    """A size with each of its symbols at the power of two nearest to its example. Choices made by it can be cached."""
    if not isinstance(size, torch.SymInt):
        return size
    return size.node.shape_env.typical(expr_of(size))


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
        self.examples: dict[sympy.Basic, int] = {}
        self._sizes: dict[Any, Any] = {}
        self._assumed_of: tuple[int, set[sympy.Basic]] = 0, set()

    def at_least_two(self, name: str, hint: int) -> Any:
        from torch._dynamo.source import ConstantSource  # Late: it imports Triton.

        # Not declared positive, or sympy would fold a comparison with zero before it could be intercepted.
        symbol = self.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC, positive=None)
        self.var_to_range[symbol] = ValueRanges(2, int_oo)
        self.examples[symbol] = hint
        return self.create_symintnode(symbol, hint=hint)

    def size_for(self, pattern: sympy.Basic, symbols: tuple[sympy.Basic, ...]) -> Any:
        """The reverse of `pattern_of`."""
        if (pattern, symbols) not in self._sizes:
            expr = pattern.xreplace({_blank(i): x for i, x in enumerate(symbols)})
            self._sizes[pattern, symbols] = self.create_symintnode(expr, hint=int(expr.xreplace(self.examples)))
        return self._sizes[pattern, symbols]

    def typical(self, expr: sympy.Basic) -> int:
        return int(expr.xreplace({x: 2 ** round(math.log2(self.examples[x])) for x in expr.free_symbols}))

    def describe(self) -> str:
        """All that is known of the symbols, and their typical values."""
        return str(
            [self.assumptions(), *((x, self.replace(x), self.var_to_range[x], self.typical(x)) for x in self.examples)]
        )

    def records_answers(self) -> bool:
        """Whether each answer that does not follow from what is known becomes an assumption."""
        return not self._suppress_guards_tls()

    def count_facts(self) -> int:
        """It grows with each new assumption."""
        return len(self.guards) + self.num_deferred_runtime_asserts + len(self.replacements)

    def is_free(self, symbol: sympy.Basic) -> bool:
        """Whether all that is known of it is that it is at least two."""
        if self._assumed_of[0] != (count := self.count_facts()):
            self._assumed_of = count, {x for assumption in self.assumptions() for x in assumption.free_symbols}
        return symbol not in self._assumed_of[1]

    def may_replace(self, relation: Any) -> bool:
        """Whether an assumption may make one of its symbols stand for another."""
        return True

    def _maybe_guard_rel(self, relation: Any) -> None:  # type: ignore[override]
        if self.may_replace(relation):
            super()._maybe_guard_rel(relation)

    def identify(self, equation: sympy.Eq) -> None:
        """Write one of two symbols for both from here on."""
        self._maybe_guard_rel(equation)

    def assumptions(self) -> list[sympy.Basic]:
        checks = [check.expr for checks in self.deferred_runtime_asserts.values() for check in checks]
        return [guard.expr for guard in self.guards] + checks

    def _get_user_frame(self) -> None:
        """torch wants it for its logs alone, and would import all of Inductor to find it."""
