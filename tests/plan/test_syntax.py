import json
import random

import pytest
import torch

from gnnopt.plan.checks import Checks, Step, Test
from gnnopt.plan.decoding import Decoder
from gnnopt.plan.encoding import Encoder, Unstorable
from gnnopt.plan.syntax import template_of, tree_of
from gnnopt.plan.terms import Call, Slot, Term, evaluator


def expression(rng, depth):
    if not depth:
        return rng.choice(["{0}", "{1}", "3", "-2"])
    a, b, c = (f"({expression(rng, depth - 1)})" for _ in range(3))
    sign = rng.choice(["+", "-", "*", "==", "<", ">=", "and", "or"])
    forms = [f"{a} {sign} {b}", f"not {a}", f"max({a}, {b})", f"{a} if {b} else {c}", f"{a} < {b} <= {c}"]
    return rng.choice([*forms, f"[{a}, {b}][1]", f"math.floor({a} / 7)", f"dict(**{{{{'k': {a}}}}})['k']"])


@pytest.mark.parametrize("seed", range(20))
def test_a_template_means_the_same_after_being_stored(seed):
    template = expression(random.Random(seed), 3)
    again = template_of(json.loads(json.dumps(tree_of(template))))
    assert evaluator(again, 2)(5, -4) == evaluator(template, 2)(5, -4)


@pytest.mark.parametrize("tree", [["name", "eval"], ["attribute", 0, "a.b()"], ["lambda", 0], "print(1)"])
def test_a_tree_holds_nothing_but_the_operators(tree):
    with pytest.raises(ValueError, match="cannot hold"):
        template_of(tree)


def stored(x):
    (encoder := Encoder()).document("x", x)
    return Decoder(encoder.entries, {}, {}).document("x")


@pytest.mark.parametrize("answer", [1, True, 0.0, -0.0, float("nan"), "a", (1, 2), torch.Size([1, 2]), torch.int8])
def test_printed_guards_agree_with_their_steps(answer):
    others = [1, True, 1.0, 0.0, -0.0, float("nan"), "a", (1, 2), torch.Size([1, 2]), torch.int8]
    for test in (Test.IS,) if type(answer) in (bool, torch.dtype) else (Test.EQUALS, Test.LIKE):
        checks = stored(Checks(1, [step := Step(Term("{0}", [Slot(0)]), test, answer, "x")]))
        assert [not checks.miss(Call([x])) for x in others] == [step.accepts(x) for x in others]
        assert not checks.miss(Call([answer]))


def test_what_is_not_in_the_table_is_not_stored():
    with pytest.raises(Unstorable, match="expression"):
        stored(expression)
