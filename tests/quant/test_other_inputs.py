"""A quantised model is as accurate on any graph and features as on its example."""

import copy
import functools

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DEVICE, Plain, dglnn, graph_of
from torch import nn

import gnnopt

NODES, WIDTH = 400, 24


def plain(reduce):
    """Two layers, each with self-loops."""

    def layer(x, index):
        src, dst = index
        degree = x.new_ones(len(x)).index_add(0, dst, x.new_ones(len(dst)))[:, None]
        x = x * degree.rsqrt() if reduce == "normalised" else x
        total = x + torch.zeros_like(x).index_add(0, dst, x[src])
        return total if reduce == "sum" else total / degree if reduce == "mean" else total * degree.rsqrt()

    def forward(self, x, index):
        return self.b(layer(layer(self.a(x), index).relu(), index))

    return Plain(forward, a=nn.Linear(WIDTH, 20, bias=False), b=nn.Linear(20, 12, bias=False)).float()


def two(layer):
    return Plain(lambda self, g, x: self.b(g, self.a(g, x).relu()), a=layer(WIDTH, 20), b=layer(20, 12)).float()


MODELS = {
    **{f"torch {reduce}": functools.partial(plain, reduce) for reduce in ("sum", "mean", "normalised")},
    "pyg sum": lambda: pyg.GraphSAGE(WIDTH, 20, 2, 12, aggr="sum", bias=False),
    "pyg mean": lambda: pyg.GraphSAGE(WIDTH, 20, 2, 12, bias=False),
    "pyg normalised": lambda: pyg.GCN(WIDTH, 20, 2, 12),
    "dgl sum": lambda: two(functools.partial(dglnn.GraphConv, norm="none")),
    "dgl mean": lambda: two(functools.partial(dglnn.SAGEConv, aggregator_type="mean", bias=False)),
    "dgl normalised": lambda: two(dglnn.GraphConv),
}


def arguments(name, degree=20, hub=0, change=lambda x: x, nodes=NODES):
    index = torch.randint(nodes, (2, int(degree * nodes) + hub))
    index[1, :hub] = 0
    x = change(torch.randn(nodes, WIDTH))
    if name.startswith("dgl"):
        return graph_of(*torch.cat([index, torch.arange(nodes).expand(2, -1)], 1), nodes), x
    return x, index


def scaled_rows(factor, count):
    return lambda x: torch.cat([x[:-count], factor * x[-count:]])


OTHERS = {
    **{f"degree {degree}": {"degree": degree} for degree in (0, 0.5, 2, 20, 200)},
    "a hub": {"degree": 2, "hub": 20_000},
    "a small graph": {"degree": 2, "nodes": 5},
    **{f"times {factor}": {"change": functools.partial(torch.mul, other=factor)} for factor in (1e-6, 0.1, 10, 1e6)},
    "shifted": {"change": lambda x: x + 10},
    "word counts": {"change": lambda x: (x > 1.3).float()},
    "one long row": {"degree": 2, "change": scaled_rows(1e4, 1)},
    "many long rows": {"degree": 1, "change": scaled_rows(1e3, 100)},
    "many short rows": {"degree": 1, "change": scaled_rows(1e-3, 100)},
    "rows of all lengths": {"degree": 2, "change": lambda x: x * 10 ** (4 * torch.rand(len(x), 1))},
}


def errors(quantised, model, args):
    """Against float64: of the whole result, and one that nine rows in ten stay below."""
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(*(x.double() if x is features(args) else x for x in args))
    misses, lengths = (quantised(*args) - expected).norm(dim=1), expected.norm(dim=1)
    return float(misses.norm() / lengths.norm()), float((misses / lengths.clamp(1e-30)).quantile(0.9))


def features(args):
    return next(x for x in args if torch.is_tensor(x) and x.is_floating_point())


@pytest.mark.parametrize(
    ("name", "bits"), [*((name, 8) for name in MODELS), ("torch sum", 4), ("pyg normalised", 4), ("dgl mean", 4)]
)
def test_other_degrees_and_magnitudes(name, bits):
    model = MODELS[name]().eval()
    quantised = gnnopt.quantize(model, example := arguments(name), bits=bits)
    assert gnnopt.explain(quantised, *example).floating == []
    found = {case: errors(quantised, model, arguments(name, **settings)) for case, settings in OTHERS.items()}
    # Rows of one level can differ 32-fold, so 4 bits promise nothing for the shortest of them.
    whole, of_rows = {8: (0.03, 0.08), 4: (0.4, torch.inf)}[bits]
    assert {case: x for case, x in found.items() if not (x[0] < whole and x[1] < of_rows)} == {}


def test_nothing_is_kept_from_the_example_or_an_earlier_call():
    model, name = MODELS["pyg normalised"]().eval(), "pyg"
    first, second = (gnnopt.quantize(model, arguments(name, **OTHERS[x]), bits=3) for x in ("degree 2", "times 10"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    x, index = arguments(name)
    first(x, index)
    assert torch.equal(first(x.mul_(100), index), second(x, index))


def test_every_back_end_and_way_to_run_agrees_on_rows_of_many_levels(tmp_path):
    model, args = plain("sum").eval(), arguments("torch", nodes=20, **OTHERS["rows of all lengths"])
    example = arguments("torch", nodes=20)
    reference, cpu, triton = (
        gnnopt.quantize(model, example, bits=4, backend=x) for x in ("reference", "cpu", "triton")
    )
    gnnopt.export(cpu, example, tmp_path / "model.gnnopt")
    expected = reference(*args)
    assert torch.equal(cpu(*args), expected)
    assert torch.equal(triton.to(DEVICE)(*(x.to(DEVICE) for x in args)).cpu(), expected)
    assert torch.equal(gnnopt.load(tmp_path / "model.gnnopt")(*args), expected)
    assert torch.equal(cpu.partition(*args, parts=4)(), expected)
    assert torch.equal(gnnopt.infer_nodes(cpu, [3, 19], *args), expected[[3, 19]])


def test_batches_refuse_to_run_with_the_ranges_of_an_earlier_state():
    args = arguments("pyg", nodes=20)
    quantised = gnnopt.quantize(pyg.GCNConv(WIDTH, 4), args)
    batches = quantised.partition(*args, parts=2)
    quantised.load_state_dict(quantised.state_dict())
    with pytest.raises(RuntimeError, match="call partition again"):
        batches()
