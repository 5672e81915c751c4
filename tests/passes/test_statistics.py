"""Batch statistics that are written by hand fuse as batch norm's do."""

import copy

import pytest
import torch
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, randn, results

import gnnopt
from gnnopt.ir.domain import Domain

EPS = 1e-3


def arguments(edges=200):
    return randn(30, 6), torch.randint(30, (2, edges))


def on_edges(norm):
    def forward(self, x, index):
        return torch.zeros_like(x).index_add(0, index[1], norm(self, x[index[0]] * x[index[1]]).tanh())

    return Plain(forward, w=(6,), b=(6,))


def both_at_once(self, e):
    variance, mean = torch.var_mean(e, 0, keepdim=True)
    return (e - mean) * (self.w * torch.rsqrt(variance + EPS)) + self.b


def by_sums(self, e):
    centred = e - e.sum(0) / len(e)
    return centred * (1 / ((centred * centred).sum(0) / (len(e) - 1) + EPS) ** 0.5)


def by_heads(self, e):
    e = e.view(-1, 2, 3)
    return ((e - e.mean(0)) / e.std(0, unbiased=False)).flatten(1)


SPELLINGS = {
    "var": lambda self, e: self.w * (e - e.mean(0)) / (e.var(0, unbiased=False) + EPS).sqrt() + self.b,
    "std": lambda self, e: (e - e.mean(0)[None]) / (e.std(0, keepdim=True) + EPS),
    "squares": lambda self, e: (e - e.mean(0)) * ((e - e.mean(0)).square().mean(0) + EPS).pow(-0.5),
    "raw moments": lambda self, e: (e - e.mean(0)) / torch.sqrt((e * e).mean(0) - e.mean(0) ** 2 + EPS),
    "a least deviation": lambda self, e: (e - e.mean(0)) / e.std(0).clamp(min=1.0),
    "a least variance": lambda self, e: (e - e.mean(0)) * e.var(0).clamp_min(1.1).rsqrt(),
    "var_mean": both_at_once,
    "sums": by_sums,
    "heads": by_heads,
}


def is_fused(model, args):
    report = gnnopt.explain(model, *args)
    assert any("batch statistics" in x.rule for x in report.rewrites) == (not report.materialised)
    return not report.materialised and not any(x.domain is Domain.EDGE for x in report.saved)


@pytest.mark.parametrize("name", SPELLINGS)
def test_nothing_is_stored_for_an_edge(name):
    model, args = on_edges(SPELLINGS[name]), arguments()
    assert_matches(model, *arguments(7), compiled=assert_matches(model, *args))
    assert is_fused(model, args)


@pytest.mark.parametrize(
    "norm",
    [
        lambda self, e: (e - e.mean(0)) / (e.var(0) + EPS),
        lambda self, e: (e - e.mean(0).detach()) / e.std(0),
        lambda self, e: (e - e.mean(0)) / e.sin().std(0),
        lambda self, e: (e - e.mean(0).flip(0)) / e.std(0),
        lambda self, e: (e - e.sum(0) / (len(e) - 1)) / e.std(0),
    ],
)
def test_other_formulas_stay(norm):
    model, args = on_edges(norm), arguments()
    assert_matches(model, *args)
    assert not is_fused(model, args)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("unbiased", [True, False])
def test_running_averages_and_few_rows(unbiased):
    def norm(self, e):
        mean, variance = e.mean(0), e.var(0, unbiased=unbiased)
        self.mean.lerp_(mean.detach(), 0.1)
        with torch.no_grad():
            self.variance.mul_(0.9).add_(0.1 * variance)
        return (e - mean) / (variance + EPS).sqrt()

    model = on_edges(norm)
    for name in ("mean", "variance"):
        model.register_buffer(name, torch.ones(6).double())
    compiled = gnnopt.compile(copy.deepcopy(model), strict=True)
    assert is_fused(model, arguments())
    for args in map(arguments, (200, 2, 1, 0)):
        assert_close([*results(compiled, args), *compiled.buffers()], [*results(model, args), *model.buffers()])


def test_a_constant_column_float32_and_triton():
    model, (x, index) = on_edges(SPELLINGS["std"]), arguments(60)
    x.data[:, 0] = 0
    exact = results(model, (x, index))
    assert_matches_on_triton(model, x, index)
    assert_close(results(gnnopt.compile(model.float()), (x.detach().float().requires_grad_(), index)), exact)
