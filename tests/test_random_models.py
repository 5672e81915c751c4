"""Seeded random models with products, tables, batch statistics and selected rows, against eager float64.

Sizes are too small for any of those rewrites to pay, so their thresholds are lowered. GNNOPT_MODELS=first:end runs
other seeds.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Plain, assert_close, assert_matches_on_triton, randn, results
from torch import nn
from torch_geometric.utils import scatter, softmax

import gnnopt

SEEDS = range(*map(int, os.environ.get("GNNOPT_MODELS", "0:8").split(":")))
ACTIVATIONS = [torch.tanh, F.silu, F.softplus, F.gelu, torch.sin, F.leaky_relu]
STEPS = [
    "linear",
    "linear",
    "mlp",
    "mlp",
    "cat",
    "add",
    "mul",
    "norm",
    "layer",
    "table",
    "typed",
    "softmax",
    "reduce",
    "reduce",
    "dropout",
    "pool",
]


def forward(self, x, e, index, kind, batch, wanted):
    """Draws from a generator of its own, so that every call builds the same program."""
    rng, nodes, edges, norms = random.Random(self.seed), [x], [e], iter(self.norms)

    def recent(values):
        return values[-min(len(values), 1 + int(rng.expovariate(0.8)))]

    def operand(values):
        return recent(nodes)[index[rng.randrange(2)]] if values is edges and rng.random() < 0.4 else recent(values)

    def linear(a):
        layer = rng.choice(self.layers)
        return layer(a) if rng.random() < 0.7 else a @ layer.weight

    def reduced():
        name = rng.choice(["sum", "sum", "mean", "max"])
        return scatter(edges[-1], index[rng.choice([0, 1, 1, 1])], dim_size=x.shape[0], reduce=name)

    for _ in range(rng.randint(4, 12)):
        step, values = rng.choice(self.steps), nodes if rng.random() < 0.35 else edges
        a, b = operand(values), operand(values)
        if step == "linear":
            values.append(linear(a))
        elif step == "mlp":
            values.append(linear(rng.choice(ACTIVATIONS)(linear(a))))
        elif step == "cat":
            values.append(self.joined(torch.cat([a, b], -1)).tanh())
        elif step in ("add", "mul"):
            values.append(a + b if step == "add" else a * b.sigmoid())
        elif step == "norm":
            values.append(next(norms)(a))
        elif step == "layer":
            values.append(F.layer_norm(a, a.shape[-1:]))
        elif step == "table":
            rows = rng.choice([lambda t: t, torch.tanh, linear])(self.table[kind if values is edges else batch])
            values.append(a * rows if rng.random() < 0.5 else a + rows)
        elif step == "typed":
            values.append((a[:, None] @ self.matrices[kind if values is edges else batch])[:, 0])
        elif step == "softmax":
            edges.append(softmax(operand(edges).mean(1, keepdim=True), index[1], num_nodes=x.shape[0]) * operand(edges))
        elif step == "dropout":
            nodes.append(F.dropout(recent(nodes).contiguous(), self.dropout))
        elif step == "pool":
            nodes.append(recent(nodes) - scatter(recent(nodes), batch, dim_size=3, reduce="mean")[batch] / 2)
        else:
            nodes.append(reduced())
    edges.append(operand(edges) + nodes[-1][index[0]])
    out = reduced() + nodes[-1]
    return rng.choice([lambda: out[wanted], lambda: out[:2], lambda: out, lambda: (out, recent(edges))])()


def build(seed):
    rng = random.Random(-seed - 1)
    width = rng.choice([23, 24, 32, 37, 100])
    model = Plain(
        forward,
        seed=seed,
        steps=[x for x in STEPS if seed % 3 or x not in ("norm", "pool")],
        dropout=0.3,
        layers=nn.ModuleList(nn.Linear(width, width, bias=i > 0) for i in range(3)),
        joined=nn.Linear(2 * width, width),
        norms=nn.ModuleList(nn.BatchNorm1d(width, affine=i % 3 > 0) for i in range(12)),
        table=(3, width),
        matrices=(3, width, width),
    )
    model.matrices.data /= width**0.5
    return model, width, rng


def arguments(rng, width, nodes, edges):
    index = torch.randint(nodes - 1, (2, edges))
    index[rng.randrange(2), : rng.choice([0, edges * 9 // 10])] = 0
    ids = torch.randint(3, (edges,)), torch.randint(3, (nodes,)).sort().values, torch.randint(nodes, (4,))
    return randn(nodes, width), randn(edges, width), index, *ids


def twice(model, args):
    def gradients(*args):
        loss = torch.utils._pytree.tree_leaves(model(*args))[0].sin().sum() + args[0].square().sum()
        return torch.autograd.grad(loss, args[0], create_graph=True)

    return results(model, args, gradients)


def seeded(function, model, args):
    torch.manual_seed(0)
    found = [x if x is not None and x.abs().max() > 1e-9 else None for x in function(model, args)]
    return [*found, *(x.clone() for x in model.buffers()), torch.rand(1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model(seed, monkeypatch):
    monkeypatch.setattr("gnnopt.passes.products.MIN_NUMBERS", 0 if seed % 4 else 2**30)
    monkeypatch.setattr("gnnopt.passes.costs.REGION", 0 if seed % 6 else 2**30)
    monkeypatch.setattr("gnnopt.passes.used_rows.MIN_NUMBERS", 0)
    monkeypatch.setattr("gnnopt.kernels.cpu.expressions._MAX_VECTORS", 4 if seed % 5 else 128)
    monkeypatch.setattr("gnnopt.runtime.executable.MAX_PASSED_ON", 2**24 if seed % 7 else 10_000)
    torch.manual_seed(seed)
    model, width, rng = build(seed)
    if seed % 3 == 0:
        # What is tested below then comes from the disk.
        gnnopt.compile(copy.deepcopy(model), strict=True)(*arguments(random.Random(seed), width, 60, 90))
    compiled = gnnopt.compile(copy.deepcopy(model), strict=True)
    for nodes, edges in ((60, 90), (230, 1300)):
        args = arguments(rng, width, nodes, edges)
        assert_close(seeded(results, compiled, args), seeded(results, model, args), 1e-7)
    if seed % 4 == 1:
        assert_close(seeded(twice, compiled, args), seeded(twice, model, args), 1e-6)
    if seed % 5 == 2 and width < 64:
        model.dropout = 0
        args = [
            x.detach().float().requires_grad_() if x.is_floating_point() else x for x in arguments(rng, width, 20, 50)
        ]
        assert_matches_on_triton(model.float(), *args, tolerance=2e-3)
