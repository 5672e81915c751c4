"""Symmetric contractions with a weight for each element, and other products with a one-hot operand."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WITHOUT_INTERPRETER,
    Plain,
    assert_matches,
    assert_matches_on_triton,
    output_of,
    start_python,
)
from passes.test_unroll import coefficients
from torch import nn

import gnnopt

POLYNOMIAL, LOOKUP = "sparse polynomial", "taken as a lookup"


def pooled(x, index):
    return torch.zeros_like(x).index_add(0, index[1], x[index[0]])


def horner(self, x, kinds, index):
    x = pooled(x, index) * 0.3
    cubic, square, linear = (torch.einsum("ne,ekc->nkc", kinds, w) for w in self.weights)
    out = torch.einsum("nkcl,aijlk->ncaij", torch.einsum("nkc,ncl->nkcl", cubic, x), self.u3)
    out = torch.einsum("ncj,ncaij->ncai", x, out + torch.einsum("nkc,aijk->ncaij", square, self.u2))
    return torch.einsum("nci,ncai->nca", x, out + torch.einsum("nkc,aik->ncai", linear, self.u1))


def with_forces(self, x, kinds, index):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy = horner(self, x, kinds, index).sin().sum()
        return energy, *torch.autograd.grad(energy, x, create_graph=True)


def atoms(count=12, elements=3):
    return F.one_hot(torch.randint(elements, (count,)), elements).double(), torch.randint(count, (2, 3 * count))


def symmetric(forward=horner, channels=8, size=3, results=2, paths=4):
    model = Plain(forward, weights=nn.ParameterList(torch.randn(3, k, channels) for k in (paths, 2, 1)))
    for degree, k in ((3, paths), (2, 2), (1, 1)):
        numbers = coefficients(results, *[size] * degree, k)
        numbers.view(-1)[1:4] = 0
        model.register_buffer(f"u{degree}", numbers)
    # Paths that are the same, or nothing, once the order of the factors is forgotten.
    model.u3[..., -1] = model.u3[..., 0].transpose(1, 2) * 2
    model.u3[..., 1] = model.u3[..., 0] - model.u3[..., 0].transpose(1, 3)
    model.u3[0, 0, 0, 0, 0] = 1
    return model, torch.randn(12, channels, size, dtype=torch.float64, requires_grad=True), *atoms()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("kernels_at_any_size")
def test_random_polynomials(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    sizes = choose([2, 8, 19]), choose([3, 4]), choose([1, 2, 3]), choose([3, 5])
    case = symmetric([horner, with_forces][seed % 2], *sizes)
    assert_matches(*case)
    assert POLYNOMIAL in str(gnnopt.explain(*case))


@pytest.mark.parametrize(
    ("equation", "fires"),
    [
        ("nci,ncj,ija->nca", True),
        ("nci,ncj,ijk,nk->nc", True),
        ("nci,ncj,ijk,ck->nc", True),
        ("nci,ncj,nck,ijk->nc", True),
        ("nci,ndj,ija->ncda", False),
        ("nci,ncj,ija->nac", False),
        ("nci,ncj,ija->na", False),
        ("nci,ncj,ija->ncia", False),
        ("nci,ncj,ija->nc", False),
    ],
)
def test_other_spellings(equation, fires):
    def forward(self, x, index):
        x = pooled(x, index)
        operands = {"ija": self.u, "ijk": self.u, "nk": x[:, 0].cos(), "ck": self.weight}
        return torch.einsum(equation, *(operands.get(names, x) for names in equation.split("->")[0].split(",")))

    torch.manual_seed(0)
    model = Plain(forward, weight=nn.Parameter(torch.randn(8, 3)))
    model.register_buffer("u", coefficients(3, 3, 3))
    case = model, torch.randn(12, 8, 3, dtype=torch.float64, requires_grad=True), atoms()[1]
    assert_matches(*case, backend="reference")
    assert (POLYNOMIAL in str(gnnopt.explain(*case))) == fires


def test_a_polynomial_that_cancels_is_zero():
    model = Plain(lambda self, x, index: torch.einsum("nci,ncj,ija->nca", *[pooled(x, index)] * 2, self.u))
    model.register_buffer("u", torch.zeros(3, 3, 2, dtype=torch.float64))
    model.u[0, 1, 0], model.u[1, 0, 0] = 1, -1
    x = torch.randn(12, 8, 3, dtype=torch.float64)
    assert not gnnopt.compile(model, strict=True)(x, atoms()[1]).any()


@pytest.mark.usefixtures("kernels_at_any_size")
def test_no_dense_intermediate_is_kept():
    torch.manual_seed(0)
    report = gnnopt.explain(*symmetric(size=5))
    assert max(torch.Size(x.shape).numel() for x in report.saved if x.domain is gnnopt.Domain.NODE) <= 8 * 5


def test_coefficients_that_change():
    model, *args = symmetric()
    compiled = assert_matches(model, *args, backend="reference")
    model.u3.data[0, 1, 2, 0] += 1
    assert_matches(model, *args, compiled=compiled)


@pytest.mark.usefixtures("kernels_at_any_size")
def test_on_triton():
    torch.manual_seed(0)
    assert_matches_on_triton(*symmetric(results=1, paths=3))


@pytest.mark.slow
def test_machine_code():
    source = """
        import json, torch, gnnopt
        from frontends.test_polynomials import symmetric
        from machine_code import compiling
        torch.manual_seed(0)
        model, x, kinds, index = symmetric(channels=32)
        with compiling(90) as binaries:
            compiled = gnnopt.compile(model.float(), backend="triton", strict=True)
            compiled(x.float(), kinds.float(), index).sum().backward()
        print(json.dumps(["ATOM" in x.sass for x in binaries]))
    """
    atomics = json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER)))
    assert len(atomics) >= 2 and not any(atomics)


def typed(self, x, kinds, index):
    x = pooled(x, index)
    if not kinds.is_floating_point():
        is_compared = self.spelling == "outer"
        kinds = (kinds[:, None] == torch.arange(20) if is_compared else F.one_hot(kinds, 20)).to(x.dtype)
    if self.spelling == "whole":
        return torch.einsum("nui,ne,uev->nvi", x, kinds, self.weight)
    if self.spelling == "matrices":
        return torch.einsum("nuv,nui->nvi", torch.einsum("ne,uev->nuv", kinds * 0.25, self.weight), x)
    if self.spelling == "outer":
        return torch.einsum("neu,uev->nv", torch.einsum("ne,nu->neu", kinds, x[..., 0]), self.weight)
    return torch.einsum("nez,uev->nzvu", kinds[..., None], self.weight) * x[:, :1, :1, None]


def typed_case(spelling="whole", count=12):
    model = Plain(typed, weight=nn.Parameter(torch.randn(24, 20, 18)), spelling=spelling)
    return model, torch.randn(count, 24, 3, dtype=torch.float64, requires_grad=True), *atoms(count, 20)


@pytest.mark.parametrize("spelling", ["whole", "matrices", "outer", "table"])
def test_a_one_hot_operand_is_looked_up(spelling):
    assert_matches(*(case := typed_case(spelling)))
    report = gnnopt.explain(*case)
    assert LOOKUP in str(report) and ("a typed product" in str(report)) == (spelling != "table")


def test_one_hot_rows_that_the_model_makes():
    model, x, kinds, index = typed_case()
    assert_matches(model, x, kinds.argmax(1), index)
    assert LOOKUP in str(gnnopt.explain(model, x, kinds.argmax(1), index))


def test_a_comparison_may_match_no_class():
    model, x, _, index = typed_case("outer")
    assert_matches(model, x, torch.arange(12) * 3 - 5, index)
    assert LOOKUP in str(gnnopt.explain(model, x, torch.arange(12), index))


@pytest.mark.parametrize("row", [(0, 0), (1, 1), (0.5, 0.5), (2, -1), (2, 0), (-1, 0)])
def test_rows_that_are_not_one_hot(row, work):
    model, x, kinds, index = typed_case()
    compiled = assert_matches(model, x, kinds, index, backend="reference")
    kinds.data[3] = F.pad(torch.tensor(row), (0, 18))
    for given in (kinds, atoms(12, 20)[0], kinds):
        assert_matches(model, x, given, index, compiled=compiled)
    assert work.count("capture") == 2


def test_a_one_hot_operand_that_needs_a_gradient_is_multiplied():
    model, x, kinds, index = typed_case()
    assert_matches(model, x, kinds.requires_grad_(), index, backend="reference")
    assert LOOKUP not in str(gnnopt.explain(model, x, kinds, index))


@pytest.mark.usefixtures("kernels_at_any_size")
def test_too_many_terms_are_left_to_the_library(monkeypatch):
    monkeypatch.setattr("gnnopt.ir.coefficients.MAX_TERMS", 12)
    torch.manual_seed(0)
    assert_matches(*(case := symmetric(size=4)))
    assert POLYNOMIAL in str(gnnopt.explain(*case))


@pytest.mark.parametrize("edges", [0, 1, 30])
def test_a_batch_of_one_with_an_id_and_a_cell(edges, work):
    def forward(self, x, head, cell, index):
        return pooled(x, index) * self.scales[head] + cell.view(-1, 3, 3).sum((0, 1))

    def given(count, edges):
        x, cell = torch.randn(count, 3, dtype=torch.float64), torch.randn(3, 3, dtype=torch.float64)
        return x, torch.tensor([1]), cell, torch.randint(count, (2, edges))

    model = Plain(forward, scales=nn.Parameter(torch.randn(2, 3)))
    compiled = assert_matches(model, *given(12, edges))
    assert_matches(model, *given(20, 50), compiled=compiled)
    assert work.count("capture") == 1 + (edges < 2)
