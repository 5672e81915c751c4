"""Triton kernels whose rows are computed in parts, and kernels that are split for their size.

GNNOPT_PROGRAMS=first:end runs other seeds of the random rows.
"""

import copy
import os
import random

import pytest
import torch
from dense import Dense
from helpers import DEVICE, Plain, any_graph, assert_close, assert_matches_on_triton, gather_and_sum, randn, results
from torch_geometric.utils import scatter, softmax

import gnnopt

pytest.importorskip("triton")
from gnnopt.kernels.triton import modules, parts, splitting


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 4)


def split_all(monkeypatch):
    """Each result gets a kernel of its own, and values on the way to it are stored."""
    monkeypatch.setattr(splitting, "MAX_EFFORT", 1)
    monkeypatch.setattr(splitting, "_LEAST_SPARED", 3)


def small():
    return any_graph(6, 6, hub=5, loops=False, isolated=1)


def index_of(graph):
    return torch.stack(graph.edges())


def summed(message):
    def forward(self, x, index):
        return scatter(message(self, x[index[0]], x[index[1]]), index[1], dim_size=len(x))

    return forward


def report(model, *args):
    compiled = gnnopt.compile(copy.deepcopy(model).to(DEVICE), backend="triton", strict=True)
    return gnnopt.explain(compiled, *(x.to(DEVICE) for x in args))


def moves_numbers(model, *args):
    return any("pick(" in x.source for x in report(model, *args).kernels)


def assert_matches_dense(message, dtype=torch.float64, width=6, **members):
    graph, model, x = small(), Plain(summed(message), **members), randn(6, width)
    dense, narrow = Dense(graph), copy.deepcopy(model).to(DEVICE, dtype)
    expected = results(model, [x], lambda x: dense.total(message(model, dense.at_src(x), dense.at_dst(x))))
    assert_close(results(model, (x, index_of(graph))), expected)
    args = x.detach().to(DEVICE, dtype).requires_grad_(), index_of(graph).to(DEVICE)
    found = results(gnnopt.compile(narrow, backend="triton", strict=True), args)
    assert_close([y.cpu() for y in found], expected, 5e-2 if dtype.itemsize == 2 else None)


def gated(self, a, b):
    scalar, along, carried = (torch.cat([a * b, a - b, b], 1).sin() * self.gain).chunk(3, 1)
    return torch.stack([scalar * carried, along.tanh()], 1)


JOINS = {
    "cat": lambda self, a, b: (torch.cat([a * b, a - b, b], 1) * self.gain).sin(),
    "chunks": gated,
    "a slice across a seam": lambda self, a, b: (torch.cat([a * b, a - b, b], 1) * self.gain).sin()[:, 4:15].exp(),
    "a sum across seams": lambda self, a, b: (torch.cat([a * b, a - b, b], 1) * self.gain).sin().sum(1)[:, None] * a,
}


@pytest.mark.parametrize("name", JOINS)
def test_joins_and_slices_move_no_number_between_threads(name):
    assert_matches_dense(JOINS[name], gain=(18,))
    assert not moves_numbers(Plain(summed(JOINS[name]), gain=(18,)), randn(6, 6), index_of(small()))


def test_a_row_of_too_many_parts_stays_whole(monkeypatch):
    monkeypatch.setattr(parts, "_GROWTH", 0)
    monkeypatch.setattr(parts, "_SPARE", 0)
    assert_matches_dense(gated, gain=(18,))
    assert moves_numbers(Plain(summed(gated), gain=(18,)), randn(6, 6), index_of(small()))


def through_a_matrix(self, a, b):
    first, second = (torch.cat([a * b, (a - b).sin()], 1) @ self.weight / 4).chunk(2, 1)
    return first * second.sigmoid()


@pytest.mark.parametrize("is_split", [False, True])
def test_a_product_takes_parts_of_its_matrix(is_split, monkeypatch):
    if is_split:
        split_all(monkeypatch)
    assert_matches_dense(through_a_matrix, torch.float32, 20, weight=(40, 36))
    model, x = Plain(summed(through_a_matrix), weight=(40, 36)).float(), randn(6, 20, dtype=torch.float32)
    assert any("dot(" in kernel.source for kernel in report(model, x, index_of(small())).kernels)


@pytest.mark.parametrize("vectors", [7, 33])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_product_of_many_vectors_in_a_row_takes_few_rows(vectors, monkeypatch):
    def launch(function, grid, args, **settings):
        rows.extend([settings["ROWS"]] * ("dot" in function.fn.__globals__))
        real(function, grid, args, **settings)

    def forward(self, x, index):
        return gather_and_sum(self.linear(x.tanh()).sin(), index)

    rows, real = [], modules.launch
    monkeypatch.setattr(modules, "launch", launch)
    monkeypatch.setattr("gnnopt.passes.products.MIN_NUMBERS", 0)
    model, x, index = Plain(forward, linear=torch.nn.Linear(32, 40)), randn(6, vectors, 32), index_of(small())
    compiled = gnnopt.compile(copy.deepcopy(model).to(DEVICE, torch.float32), backend="triton", strict=True)
    found = results(compiled, (x.detach().to(DEVICE, torch.float32).requires_grad_(), index.to(DEVICE)))
    assert_close([y.cpu() for y in found], results(model, (x, index)))
    assert set(rows) == {4 if vectors == 7 else 1}


def deep(self, a, b):
    return sum((((a * self.gain[i]).sin() * b).tanh() * (a - b)).sum(1, keepdim=True) * b for i in range(3))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_only_a_kernel_over_the_limit_is_split(dtype, monkeypatch):
    args = Plain(summed(deep), gain=(3, 16)), randn(6, 16), index_of(small())
    whole = report(*args)
    split_all(monkeypatch)
    pieces = report(*args)
    assert len(pieces.kernels) > len(whole.kernels)
    assert pieces.passed_on and not whole.passed_on
    assert_matches_dense(deep, dtype, 16, gain=(3, 16))


def test_results_that_would_spill_together_get_kernels_of_their_own(monkeypatch):
    def message(self, a, b):
        return sum((a * gain).sin() * b for gain in (self.first, self.second, self.third))

    members = dict.fromkeys(("first", "second", "third"), (32,))
    args = Plain(summed(message), **members), randn(6, 32), index_of(small())
    whole = report(*args).kernels
    monkeypatch.setattr(splitting, "MAX_REGISTERS", 8)
    assert len(report(*args).kernels) > len(whole)
    assert_matches_dense(message, width=32, **members)


def random_rows(self, x, e, index):
    """Draws from a generator of its own, so that every call builds the same program."""
    rng, nodes, edges = random.Random(self.seed), [x], [e, x[index[0]] * x[index[1]]]

    def fitted(a, width):
        a = torch.cat([a] * -(-width // a.shape[1]), 1)
        return a.narrow(1, rng.randint(0, a.shape[1] - width), width)

    def reduced(a):
        return scatter(a, index[rng.choice([0, 1, 1])], dim_size=len(x), reduce=rng.choice(["sum", "mean", "max"]))

    steps = [
        lambda a, b: torch.cat([a, b.sin()], 1),
        lambda a, b: fitted(a, rng.randint(1, 7)).tanh(),
        lambda a, b: a * fitted(b, a.shape[1]),
        lambda a, b: a + fitted(self.bias, a.shape[1]),
        lambda a, b: torch.where(fitted(b, a.shape[1]) > 0.1, a, a.sin()),
        lambda a, b: torch.stack([a, fitted(b, a.shape[1])], rng.choice([1, 2])).flatten(1),
        lambda a, b: (fitted(a, 6).view(-1, 2, 3) * fitted(b, 3)[:, None]).sum(rng.choice([1, 2])),
        lambda a, b: fitted(a, 6).view(-1, 3, 2).transpose(1, 2).flatten(1),
        lambda a, b: a * b.sum(1, keepdim=True),
    ]
    for _ in range(rng.randint(5, 9)):
        values, draw = nodes if rng.random() < 0.2 else edges, rng.random()
        if draw < 0.1:
            edges.append(edges[-1] * fitted(reduced(edges[-1]), edges[-1].shape[1])[index[rng.choice([0, 1])]])
        elif draw < 0.2:
            edges.append(softmax(edges[-1], index[1], num_nodes=len(x)))
        else:
            values.append(rng.choice(steps)(values[-1], rng.choice(values)))
    return torch.cat([reduced(edges[-1]), nodes[-1]], 1).sin(), rng.choice(edges[1:])


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("GNNOPT_PROGRAMS", "0:6").split(":"))))
def test_random_rows(seed, monkeypatch):
    if seed % 2:
        split_all(monkeypatch)
    torch.manual_seed(seed)
    index = index_of(small())
    model = Plain(random_rows, seed=seed, bias=(1, 5))
    assert_matches_on_triton(model, randn(6, 4), randn(index.shape[1], 3), index, tolerance=1e-7)
