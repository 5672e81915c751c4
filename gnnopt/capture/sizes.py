"""Symbolic row counts.

Operators see sizes of at least two, so that none takes a shortcut for an empty or a single row. The model's own
branches on a size are answered from the real call and become guards, so `if g.num_edges() == 0` stays right.
"""

from collections.abc import Container
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import BooleanAtom

from gnnopt.capture.guards import Call, Guards, formula
from gnnopt.capture.location import Unsupported
from gnnopt.capture.patches import note_fixed_size
from gnnopt.capture.snapshot import is_ids
from gnnopt.compat.symbols import Symbols, ToFloat, expr_of

_UNLIKELY_SIZE = 1009


class Sizes(Symbols):
    def __init__(self, call: Call, conditions: Guards, varying: Container[int], *, exact: bool) -> None:
        super().__init__()
        self.call, self.conditions, self.exact = call, conditions, exact
        self.in_model = False
        """Whether the model's own Python is running, rather than an operator or the compiler."""
        self.could_be_looser = False
        """Whether a size was fixed that another trace might keep symbolic."""
        self._degrees: set[Any] = set()
        counts = call.counts + [x.shape[axis] for x, axis in call.snapshot.batched if is_ids(x)]
        self.shift = 2 if min(counts, default=2) < 2 else 0
        first_integer = len(call.sizes) - len(call.snapshot.integers)
        self.of_call = []
        for position, size in enumerate(call.sizes):
            # A single row that is no graph's count is there to be broadcast. An integer is a setting until it varies.
            fixed = size < 2 and size not in counts
            if position >= first_integer:
                fixed = size < 2 or position - first_integer not in varying
            self.of_call.append(self.new(size, size + self.shift, fixed=fixed))
            if position >= first_integer:
                self.require_several(self.of_call[-1])

    def new(self, size: int, hint: int, *, fixed: bool) -> Any:
        """The next symbol; or, if it is fixed, the size itself under a guard."""
        name = f"size{len(self.conditions.symbols)}"
        if fixed or self.exact:
            self.conditions.symbols += (symbol := sympy.Symbol(name, integer=True),)
            self.conditions.relations.append(sympy.Eq(symbol, size))
            return size
        made = self.at_least_two(name, hint)
        self.conditions.symbols += (expr_of(made),)
        return made

    def new_degree(self) -> Any:
        """The length of a mailbox, which has no one value in a call."""
        degree = self.at_least_two(f"degree{len(self._degrees)}", _UNLIKELY_SIZE)
        self._degrees.add(expr_of(degree))
        return degree

    def _value(self, expr: Any) -> Any:
        self._refuse_degrees(expr)
        return formula(expr, self.conditions.symbols)(*self.call.sizes, *self.call.derived)

    def _refuse_degrees(self, expr: Any) -> None:
        if self._degrees & expr.free_symbols:
            raise Unsupported("the reducer branches on the size of its mailbox, or needs it as a plain number")

    def actual(self, size: Any) -> Any:
        """A size in the real call. This adds no guard."""
        return self._value(expr_of(size)) if isinstance(size, torch.SymInt) else size

    def require_several(self, size: Any) -> None:
        """Record that an operator would act differently on fewer than two rows."""
        if isinstance(size, torch.SymInt):
            self._refuse_degrees(expr_of(size))
            self.conditions.relations.append(expr_of(size) >= 2)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if orig_expr.is_integer and orig_expr.free_symbols:
            self.could_be_looser |= note_fixed_size()
        if self._degrees & orig_expr.free_symbols:
            certain = orig_expr.xreplace({x: sympy.Dummy(integer=True, positive=True) for x in self._degrees}).replace(
                ToFloat, lambda x: x
            )
            if isinstance(certain, BooleanAtom):
                return certain
        if not self.in_model:
            answer = super().evaluate_expr(orig_expr, *args, **kwargs)
            for guard in self.guards[-1:]:
                self._refuse_degrees(guard.expr)
            return answer
        if isinstance(answer := self._value(orig_expr), bool):
            self.conditions.relations.append(relation := orig_expr if answer else sympy.Not(orig_expr))
            if isinstance(relation, sympy.Eq) and all(side.is_Symbol for side in relation.args):
                # Two sizes that the model finds equal are one from here on, so that their rows can be fused.
                self.identify(relation)
        else:
            self.conditions.relations += [sympy.Eq(x, self._value(x)) for x in orig_expr.free_symbols]
        return sympy.sympify(answer)

    def collect_relations(self) -> None:
        """Add what the operators assumed."""
        assumed = self.assumptions() + [sympy.Eq(x, self.replace(x)) for x in self.conditions.symbols]
        relations = dict.fromkeys(self.conditions.relations + assumed)
        self.conditions.relations = [relation for relation in relations if relation is not sympy.true]
        known = set(self.conditions.symbols)
        self.conditions.relations = [x for x in self.conditions.relations if x.free_symbols <= known]
