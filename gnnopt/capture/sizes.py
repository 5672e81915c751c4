"""Symbolic row counts.

Operators see sizes of at least two, so that none takes a shortcut for an empty or a single row. The model's own
branches on a size are answered from the real call and become guards, so `if g.num_edges() == 0` stays right.
"""

import functools
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import BooleanAtom

from gnnopt.capture.interpreter.machine import Machine
from gnnopt.capture.interpreter.reads import Ref, term_of
from gnnopt.capture.interpreter.signals import Restart, Unsupported
from gnnopt.capture.lessons import Lessons
from gnnopt.capture.problems import InReducer
from gnnopt.compat.symbols import Symbols, ToFloat, expr_of, python_source
from gnnopt.plan.checks import Change
from gnnopt.plan.terms import Formula, Term

_FREE_A_SIZE = "Use it only in shapes and arithmetic, not to count the turns of a loop or the items of a list."
_UNLIKELY_SIZE = 1009


@functools.lru_cache(4096)
def _template(expr: sympy.Basic, symbols: tuple[sympy.Basic, ...]) -> str:
    expr = expr.to_nnf() if isinstance(expr, sympy.Not) else expr
    return python_source(expr.xreplace({x: sympy.Symbol(f"{{{i}}}", integer=True) for i, x in enumerate(symbols)}))


@functools.lru_cache(4096)
def formula(expr: sympy.Basic, symbols: tuple[sympy.Basic, ...]) -> Formula:
    """A symbolic size or condition as a function of the symbols' values."""
    return Formula(_template(sympy.sympify(expr), symbols), len(symbols))


class Sizes(Symbols):
    def __init__(self, vm: Machine, lessons: Lessons) -> None:
        super().__init__()
        self._vm, self._few, self.exact = vm, lessons.few, lessons.exact
        self.in_model = False
        """Whether the model's own Python is asking, rather than an operator or the compiler."""
        self.has_few = False
        self._lessons = lessons
        self._degrees: set[Any] = set()
        self._refs: dict[sympy.Basic, Ref] = {}
        self._symbols: dict[int | None, Any] = {}
        self._relations: list[sympy.Basic] = []

    def detach(self) -> None:
        """Programs keep their symbols, which must not keep a call's tensors and graphs."""
        self.in_model = False
        del self._vm

    def count(self, ref: Ref) -> Any:
        """Of a graph's nodes or edges, or of ids. If one is under two, all sizes are traced as if two larger."""
        is_new = ref.value < 2 and ref.value not in self._few and not self._lessons.fixes_few
        if is_new and self._vm.reader.is_recording:
            self._few.add(ref.value)
            raise Restart
        return self.length(ref)

    def rows(self, ref: Ref) -> Any:
        """A single row that is no graph's count is there to be broadcast."""
        return self._fixed(ref) if ref.value < 2 and ref.value not in self._few else self.length(ref)

    def integer(self, ref: Ref) -> Any:
        """Under two it is most likely a flag or an axis. But a file must serve a batch of one graph too."""
        reader = self._vm.reader
        if reader.call.arguments and int not in reader.call.fixed_kinds and reader.expect("{0} >= 0", ref):
            return self.length(ref)
        if ref.value < 2:
            return self._fixed(ref)
        self.require_several(integer := self.length(ref))
        return integer

    def length(self, ref: Ref) -> Any:
        if self.exact or (self._lessons.fixes_few and ref.value < 2 and not self._few):
            return self._fixed(ref)
        if ref.slot not in self._symbols:
            self.has_few |= ref.value < 2
            made = self.at_least_two(f"size{len(self._refs)}", ref.value + 2 * bool(self._few or ref.value < 2))
            self._symbols[ref.slot], self._refs[expr_of(made)] = made, ref
        return self._symbols[ref.slot]

    def try_fixing_few(self) -> None:
        """Before all sizes are fixed, which leaves nothing to optimise. A file must take a batch of any size."""
        if self.has_few and not (self.exact or self._lessons.fixes_few or self._vm.reader.call.arguments):
            self._lessons.fixes_few = True
            self._few.clear()
            raise Restart from None

    def _fixed(self, ref: Ref) -> int:
        self.has_few |= 0 <= ref.value < 2
        if ref.value < 2:
            return self._vm.pin(ref)
        return self._vm.reader.expect("{0}", ref, about=Change(ref.path, _FREE_A_SIZE, is_size=True))

    def _spelt(self, expr: Any) -> tuple[Any, ...]:
        """A template and its arguments."""
        self._refuse_degrees(expr := sympy.sympify(expr))
        symbols = tuple(sorted(expr.free_symbols, key=str))
        return _template(expr, symbols), *(self._refs[x] for x in symbols)

    def source(self, expr: Any) -> Term:
        symbols = tuple(sorted(sympy.sympify(expr).free_symbols, key=str))
        if not self._degrees.isdisjoint(symbols):
            return term_of("None")  # It is rewritten away with the mailbox.
        return term_of(formula(expr, symbols).template, *(self._refs[x] for x in symbols))

    def as_ref(self, size: Any) -> Ref:
        """For arithmetic that symbols cannot do."""
        ref = self._vm.reader.read(*self._spelt(expr_of(size)), path="a size")
        ref.varies = True
        return ref

    def equals(self, size: Any, ref: Ref) -> bool:
        template, *refs = self._spelt(expr_of(size))
        return self._vm.reader.expect(f"({template}) == {{{len(refs)}}}", *refs, ref, about=ref.path)

    def mentions_degree(self, size: Any) -> bool:
        return not self._degrees.isdisjoint(expr_of(size).free_symbols)

    def new_degree(self) -> Any:
        """The length of a mailbox, which has no one value in a call."""
        degree = self.at_least_two(f"degree{len(self._degrees)}", _UNLIKELY_SIZE)
        self._degrees.add(expr_of(degree))
        return degree

    def _value(self, expr: Any) -> Any:
        template, *refs = self._spelt(expr)
        return self._vm.reader.evaluate(template, tuple(refs))

    def _refuse_degrees(self, expr: Any) -> None:
        if self._degrees & expr.free_symbols:
            raise Unsupported(
                InReducer("the reducer branches on the size of its mailbox, or needs it as a plain number")
            )

    def actual(self, size: Any) -> Any:
        """A size in the real call. This adds no guard."""
        return self._value(expr_of(size)) if isinstance(size, torch.SymInt) else size

    def require_several(self, size: Any) -> None:
        """Record that an operator would act differently on fewer than two rows."""
        if isinstance(size, torch.SymInt):
            self._refuse_degrees(expr_of(size))
            self._relations.append(expr_of(size) >= 2)

    def records_answers(self) -> bool:
        return not self.in_model and super().records_answers()

    def is_free(self, symbol: sympy.Basic) -> bool:
        return symbol not in self._degrees and super().is_free(symbol)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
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
            self._relations.append(relation := orig_expr if answer else sympy.Not(orig_expr))
            if isinstance(relation, sympy.Eq) and all(side.is_Symbol for side in relation.args):
                # Two sizes that the model finds equal are one from here on, so that their rows can be fused.
                self.identify(relation)
        else:
            self._relations += [sympy.Eq(x, self._value(x)) for x in orig_expr.free_symbols]
        return sympy.sympify(answer)

    def free(self) -> list[tuple[int, int]]:
        """The slot and the value of each size that has a symbol."""
        return [(ref.slot, ref.value) for ref in self._refs.values() if ref.slot is not None]

    def _change(self, relation: Any) -> Change | str:
        is_fixed = isinstance(relation, sympy.Eq) and relation.lhs.is_Symbol and relation.rhs.is_number
        return Change(self._refs[relation.lhs].path, _FREE_A_SIZE, is_size=True) if is_fixed else ""

    def guard(self) -> bool:
        """Add all that was assumed to the guards. Returns whether it holds for the real call."""
        assumed = self.assumptions() + [sympy.Eq(x, self.replace(x)) for x in self._refs]
        relations = [x for x in dict.fromkeys(self._relations + assumed) if x is not sympy.true]
        guards = [(self._spelt(x), self._change(x)) for x in relations if x.free_symbols <= self._refs.keys()]
        try:
            return all(self._vm.reader.expect(*spelt, about=about) for spelt, about in guards)
        except ArithmeticError:
            return False
