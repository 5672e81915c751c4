"""Symbolic row counts.

Operators see sizes of at least two, so that none takes a shortcut for an empty or a single row. The model's own
branches on a size are answered from the real call and become guards, so `if g.num_edges() == 0` stays right.
"""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from gnnopt.capture.guards import Call, Guards, evaluate


class Sizes(ShapeEnv):
    def __init__(self, call: Call, conditions: Guards, *, exact: bool) -> None:
        super().__init__(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.call, self.conditions, self.exact = call, conditions, exact
        self.in_model = False
        """Whether the model's own Python is running, rather than an operator or the compiler."""
        counts = call.sizes[: 3 * len(call.structures)]
        shift = 2 if min(counts) < 2 else 0
        # A single row that is no graph's count is there to be broadcast.
        self.of_call = [self.new(size, size + shift, fixed=size < 2 and size not in counts) for size in call.sizes]

    def new(self, size: int, hint: int, *, fixed: bool) -> Any:
        """The next symbol; or, if it is fixed, the size itself under a guard."""
        name = f"size{len(self.conditions.symbols)}"
        if fixed or self.exact:
            self.conditions.symbols += (symbol := sympy.Symbol(name, integer=True),)
            self.conditions.relations.append(sympy.Eq(symbol, size))
            return size
        from torch._dynamo.source import ConstantSource  # Late: it imports Triton.

        # Not declared positive, or sympy would fold a comparison with zero before it could be intercepted.
        symbol = self.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC, positive=None)
        self.var_to_range[symbol] = ValueRanges(2, int_oo)
        self.conditions.symbols += (symbol,)
        return self.create_symintnode(symbol, hint=hint)

    def actual(self, size: Any) -> Any:
        """A size in the real call. This adds no guard."""
        if not isinstance(size, torch.SymInt):
            return size
        return evaluate(size.node.expr, self.conditions.symbols, self.call.sizes + self.call.derived)

    def require_several(self, size: Any) -> None:
        """Record that an operator would act differently on fewer than two rows."""
        if isinstance(size, torch.SymInt):
            self.conditions.relations.append(size.node.expr >= 2)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.in_model:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        symbols, sizes = self.conditions.symbols, self.call.sizes + self.call.derived
        answer = evaluate(orig_expr, symbols, sizes)
        if isinstance(answer, bool):
            self.conditions.relations.append(orig_expr if answer else sympy.Not(orig_expr))
        else:
            self.conditions.relations += [sympy.Eq(x, evaluate(x, symbols, sizes)) for x in orig_expr.free_symbols]
        return sympy.sympify(answer)

    def collect_relations(self) -> None:
        """Add what the operators assumed."""
        assumed = [guard.expr for guard in self.guards]
        assumed += [check.expr for checks in self.deferred_runtime_asserts.values() for check in checks]
        assumed += [sympy.Eq(symbol, self.replace(symbol)) for symbol in self.conditions.symbols]
        relations = dict.fromkeys(self.conditions.relations + assumed)
        self.conditions.relations = [relation for relation in relations if relation is not sympy.true]
