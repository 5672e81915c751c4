"""Seeded random layers on random graphs, each back end against eager float64.

Every fourth also runs in float32, and every fourth gives second derivatives. Inputs have odd strides. Dropout falls on
nodes, where the mask is eager's.
 GNNOPT_PROGRAMS=first:end runs other seeds. Triton's interpreter is slow, so it takes only small graphs, and
past the seeds that always run, only a tenth of those.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import STRIDES, Layer, any_graph, assert_close, assert_matches_on_triton, edge_softmax, fn, randn, results
from torch_geometric.utils import scatter, softmax

import gnnopt
from gnnopt.switches import PASSES

SEEDS = range(*map(int, os.environ.get("GNNOPT_PROGRAMS", "0:16").split(":")))
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.neg,
    F.elu,
    F.leaky_relu,
    torch.detach,
    lambda x: x * 0.5 + 1,
    lambda x: x.sum(-1, keepdim=True),
    lambda x: x.mean(1, keepdim=True),
    lambda x: x[..., -1:],
    lambda x: x.softmax(-1),
    lambda x: x.flip(0),
]
BINARY = [torch.add, torch.add, torch.sub, torch.sub, torch.mul, torch.mul, lambda a, b: a / (b * b + 1)]


def mailbox_reducer(message, out):
    return lambda nodes: {out: (nodes.mailbox[message].softmax(1) * nodes.mailbox[message]).mean(1)}


def forward(self, g, index, x, e):
    """Draws from a generator of its own, so that every call builds the same program."""
    rng, nodes, edges = random.Random(self.seed), [x, x.sin()], [e]

    def recent(values):
        return values[-min(len(values), 1 + int(rng.expovariate(0.6)))]

    def gathered():
        g.ndata["x"], side = recent(nodes), rng.choice(["src", "dst"])
        if self.by_index:
            return g.ndata["x"][index[int(side == "dst")]]
        g.apply_edges(lambda batch: {"m": getattr(batch, side)["x"]})
        return g.edata["m"]

    def reduced():
        g.edata["m"], name = edges[-1], rng.choice(["sum", "sum", "mean", "max", "min"])
        if self.by_index:
            return scatter(edges[-1], index[rng.choice([0, 1, 1])], dim_size=x.shape[0], reduce=name)
        g.update_all(fn.copy_e("m", "m"), rng.choice([getattr(fn, name)] * 3 + [mailbox_reducer])("m", "y"))
        return g.ndata["y"]

    for _ in range(rng.randint(4, 14)):
        step = rng.choice(
            ["gather", "unary", "binary", "binary", "binary", "shared", "linear", "cat", "softmax", "reduce"]
        )
        values = nodes if rng.random() < 0.2 else edges
        a, b = (gathered() if values is edges and rng.random() < 0.5 else recent(values) for _ in range(2))
        if values is nodes and self.dropout:
            a = F.dropout(a, self.dropout)
        if step == "gather":
            edges.append(gathered())
        elif step == "unary":
            values.append(rng.choice(UNARY)(a))
        elif step == "binary":
            values.append(rng.choice(BINARY)(a, b))
        elif step == "shared":
            values.append(rng.choice(BINARY)(*rng.sample([a, rng.choice([self.bias, self.gain])], 2)))
        elif step == "linear" or (step == "cat" and a.shape[1] != b.shape[1]):
            values.append(F.linear(a, self.weight[:, : a.shape[-1]], self.bias))
        elif step == "cat":
            values.append(torch.cat([a, b], -1) @ self.weight.T[: a.shape[-1] + b.shape[-1]])
        elif step == "softmax" and self.by_index:
            edges.append(softmax(recent(edges), index[rng.choice([0, 1])], num_nodes=x.shape[0]))
        elif step == "softmax":
            edges.append(edge_softmax(g, recent(edges), norm_by=rng.choice(["src", "dst"])))
        else:
            nodes.append(reduced())
    return [reduced(), *rng.sample([recent(nodes), recent(edges)], rng.randint(0, 2))]


def seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


def second_derivatives(model, args):
    def gradients(*args):
        loss = sum(y.sin().sum() for y in model(*args)) + args[2].square().sum()
        return [x for x in torch.autograd.grad(loss, args[2:], create_graph=True, allow_unused=True) if x is not None]

    # A gradient that is zero by construction may be absent.
    return [x if x is not None and x.any() else None for x in results(model, args, gradients)]


def assert_as_accurate_in_float32(model, args, passes, exact):
    model, args = copy.deepcopy(model).float(), [*args[:2], *(x.detach().float().requires_grad_() for x in args[2:])]
    compiled = gnnopt.compile(model, strict=True, passes=passes)
    for ours, eager, truth in zip(seeded(results, compiled, args), seeded(results, model, args), exact, strict=True):
        assert (ours is None) == (truth is None)
        if truth is not None:
            assert (ours - truth).norm() <= 10 * (eager - truth).norm() + 1e-4 * (truth.norm() + 1)


@pytest.mark.parametrize("seed", [*SEEDS, 1090])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_random_program(seed, monkeypatch):
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 8)
    monkeypatch.setattr("gnnopt.ir.subgraph_loop._NUMBERS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("gnnopt.kernels.cpu.expressions._MAX_VECTORS", 64)
    rng = random.Random(-seed - 1)
    torch.manual_seed(seed)
    heads, width = rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 3, 5, 8, 13, 16, 70])
    nodes = rng.choice([3, 20, 90])
    graph = any_graph(
        nodes, rng.choice([2, 60, 300]), loops=False, hub=rng.choice([0, 0, 1100]), isolated=rng.choice([0, 1])
    )
    model = Layer(
        forward,
        seed=seed,
        dropout=0.3 * (seed % 3 == 0),
        by_index=seed % 2 == 1,
        weight=(width, 2 * width),
        bias=(width,),
        gain=(1, heads, 1),
    )
    model.weight.data /= width**0.5
    e = randn(graph.num_edges(), rng.choice([1, heads]), rng.choice([1, width]))
    args = graph, torch.stack(graph.edges()), randn(nodes, heads, width), e
    odd = random.Random(seed).choice(list(STRIDES.values())[:4])
    args = graph, *(odd(x.detach()).requires_grad_(x.requires_grad) for x in args[1:])
    passes = PASSES if rng.random() < 0.7 else rng.sample(PASSES, rng.randint(0, 2))
    expected = seeded(results, model, args)
    for backend in ("reference", "cpu"):
        compiled = gnnopt.compile(model, strict=True, backend=backend, passes=passes)
        assert_close(seeded(results, compiled, args), expected, 1e-7)
    if seed % 4 == 1:
        # By indexing only, since DGL's own second derivative through a softmax is wrong.
        assert_close(seeded(second_derivatives, compiled, args), seeded(second_derivatives, model, args), 1e-6)
    if seed % 8 in (2, 7):
        assert_as_accurate_in_float32(model, args, passes, expected)
    if graph.num_edges() <= 60 and nodes <= 20 and (seed < 16 or seed % 20 < 2):
        model.dropout = 0
        assert_matches_on_triton(model, *args, tolerance=1e-7)
