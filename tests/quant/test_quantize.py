import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import DEVICE, Plain, any_graph, dglnn
from layers import any_layer
from torch import nn

import gnnopt
from gnnopt.ops import bitmm
from gnnopt.quant.codes import pack, unpack


def two(first, second):
    return Plain(lambda self, g, x: self.b(g, self.a(g, x).relu()), a=first, b=second).float()


def gcn(first, last):
    return any_layer("gcn", first, last, 1, torch.float32)


def mlp(first, last):
    return nn.Sequential(nn.Linear(first, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, last))


MODELS = {
    "dgl gcn": lambda: two(dglnn.GraphConv(37, 20), dglnn.GraphConv(20, 5)),
    "dgl sage": lambda: two(dglnn.SAGEConv(37, 40, "mean"), dglnn.SAGEConv(40, 5, "mean")),
    "dgl gin": lambda: two(dglnn.GINConv(mlp(37, 20)), dglnn.GINConv(mlp(20, 5))),
    "pyg gcn": lambda: pyg.GCN(37, 20, 2, 5, dropout=0.5),
    "pyg sage": lambda: pyg.GraphSAGE(37, 20, 2, 5),
    "pyg gin": lambda: pyg.GIN(37, 20, 2, 5),
}


def example(name, nodes=45, edges=150, hub=0):
    graph, x = any_graph(nodes, edges, hub=hub), torch.randn(nodes, 37)
    return (graph, x) if name.startswith("dgl") else (x, torch.stack(graph.edges()))


def on_device(args):
    return [x.to(DEVICE) if isinstance(x, torch.Tensor) else x for x in args]


def using(backend, quantised):
    quantised = copy.deepcopy(quantised)
    quantised._backend = backend
    return quantised


@functools.cache
def made(name, bits):
    """Capturing is what takes the time, so tests that change nothing share these."""
    torch.manual_seed(0)
    model, args = MODELS[name](), example(name, hub=300)
    before = copy.deepcopy(model.state_dict())
    return model, before, args, gnnopt.quantize(model, args, bits=bits)


def error_of(name, bits):
    model, _, args, quantised = made(name, bits)
    expected = copy.deepcopy(model).eval()(*args)
    return (quantised(*args) - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_close_to_float_with_nothing_left_floating_and_the_original_untouched(name):
    model, before, args, quantised = made(name, 8)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert error_of(name, 8) < 0.02
    assert gnnopt.explain(quantised, *args).floating == []


def test_the_error_grows_as_bits_fall():
    assert error_of("dgl gcn", 8) < error_of("dgl gcn", 4) < min(error_of("dgl gcn", 2), 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_four_bits_are_close_to_float(name):
    assert error_of(name, 8) < error_of(name, 4) < 0.4


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("dgl gcn", 1),
        ("pyg sage", 8),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("dgl gcn", 2), ("dgl gcn", 8), ("pyg sage", 1), ("pyg sage", 2)]
        ),
    ],
)
def test_every_back_end_equals_the_integer_reference_to_the_bit(name, bits):
    model = two(gcn(37, 20), gcn(20, 5)) if name == "dgl gcn" else pyg.SAGEConv(37, 20)
    args, other = example(name, 8, 20), example(name, 140, 200, hub=270)
    reference = gnnopt.quantize(model, args, bits=bits, backend="reference")
    cpu, triton = using("cpu", reference), using("triton", reference)
    assert torch.equal(triton.to(DEVICE)(*on_device(args)).cpu(), reference(*args))
    assert torch.equal(cpu(*other), reference(*other))


def test_a_gcns_layers_exchange_codes():
    *_, args, quantised = made("pyg gcn", 8)
    with torch.no_grad():
        graph = quantised._compiler.whole(quantised.model.forward, args, {})[0].optimised.program.graph
    stages = [(x.target.kind, x.target.output) for x in graph.nodes if hasattr(x.target, "kind")]
    assert stages == [
        ("quantise", "rows"),
        ("linear", "columns"),
        ("aggregate", "rows"),
        ("linear", "columns"),
        ("aggregate", "float"),
    ]


def test_attention_stays_in_floating_point_and_is_listed():
    model, args = dglnn.GATConv(37, 4, 2), example("dgl")
    quantised = gnnopt.quantize(model, args)
    assert {x.name for x in gnnopt.explain(quantised, *args).floating} == {"edge_softmax", "to_nodes"}
    torch.testing.assert_close(quantised(*args), model(*args), atol=0.1, rtol=0)


def test_fine_tuning_lowers_the_error_at_two_bits():
    model, _, args, untuned = made("dgl gcn", 2)
    target = model(*args).detach()
    tuned = gnnopt.quantize(model, args, bits=2, loss=lambda m: F.mse_loss(m(*args), target), steps=25)
    assert F.mse_loss(tuned(*args), target) < 0.8 * F.mse_loss(untuned(*args), target)


@pytest.mark.parametrize(
    ("name", "backend"), [("dgl gcn", "cpu"), ("pyg sage", "cpu"), ("pyg gin", "cpu"), ("pyg gcn", "triton")]
)
def test_batches_drop_no_edge_unless_asked(name, backend):
    nodes = 60 if backend == "cpu" else 18
    args = example(name, nodes, nodes * 5 // 6)
    if backend == "triton":
        quantised, args = gnnopt.quantize(pyg.GCNConv(37, 5), args, bits=2, backend=backend).to(DEVICE), on_device(args)
    else:
        quantised = made(name, 2 if name == "dgl gcn" else 8)[-1]
    batches, whole = quantised.partition(*args, parts=6, per_batch=2), quantised(*args)
    dropped = quantised.partition(*args, parts=nodes // 9, drop_edges=True)
    assert len(batches) == 3
    assert torch.equal(batches(), whole)
    assert 0 < (dropped() != whole).any(1).sum() < nodes


def test_nan_is_refused_in_the_example_and_never_becomes_a_number():
    model, (graph, x) = two(gcn(37, 20), gcn(20, 5)), example("dgl", 8, 16)
    quantised = gnnopt.quantize(model, (graph, x))
    x[3, 5] = torch.nan
    for backend, device in (("cpu", "cpu"), ("reference", "cpu"), ("triton", DEVICE)):
        result = using(backend, quantised).to(device)(graph, x.to(device))
        assert result.cpu()[model(graph, x).isnan()].isnan().all()
    with pytest.raises(ValueError, match="NaN"):
        gnnopt.quantize(model, (graph, x))


@pytest.mark.parametrize("bits", [0, 9, 4.0, True])
def test_bits_out_of_range(bits):
    with pytest.raises(ValueError, match="from 1 to 8"):
        gnnopt.quantize(MODELS["dgl gcn"](), example("dgl"), bits=bits)


def test_sums_that_could_overflow(monkeypatch):
    graph = any_graph(4, 300)
    with pytest.raises(OverflowError, match="34,000"):
        gnnopt.quantize(dglnn.GraphConv(34_000, 2), (graph, torch.randn(4, 34_000)))
    monkeypatch.setattr("gnnopt.quant.integer_op.MAX_SUM", 255 * 20)
    with pytest.raises(OverflowError, match="edges"):
        gnnopt.quantize(dglnn.GraphConv(3, 2), (graph, torch.randn(4, 3)))(graph, torch.randn(4, 3))


def test_a_model_that_cannot_be_captured_whole_is_refused():
    model = Plain(lambda self, g, x: self.conv(g, x if x.sum() > 0 else -x), conv=dglnn.GraphConv(37, 2)).float()
    with pytest.raises(gnnopt.CaptureError, match="whole model"):
        gnnopt.quantize(model, example("dgl"))


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize(
    ("rows", "length", "columns", "bits"),
    [(1, 1, 1, (1, 1)), (9, 131, 67, (3, 5)), (3, 40, 2, (8, 8)), (2, 0, 3, (2, 2))],
)
def test_bitmm_is_exact(backend, rows, length, columns, bits):
    a, b = torch.randint(2 ** bits[0], (rows, length)), torch.randint(2 ** bits[1], (columns, length)).T
    assert torch.equal(unpack(pack(a, bits[0]), length).long(), a)
    operands = on_device((a, b)) if backend == "triton" else (a, b)
    assert torch.equal(bitmm(*operands, *bits, backend=backend).cpu(), a @ b)


def test_bitmm_passes_32_bits_and_refuses_what_does_not_fit():
    a = torch.full((1, 40_000), 255)
    assert bitmm(a, a.T, 8, 8).item() == 40_000 * 255**2
    for bad in (a, -a):
        with pytest.raises(ValueError, match="255, which does not fit in 7"):
            bitmm(bad, a.T, 7, 8)
