import copy
import json

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import DEVICE, WITHOUT_INTERPRETER, Plain, any_graph, dgl, dglnn, output_of, start_python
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


@pytest.mark.parametrize("name", MODELS)
def test_close_to_float_with_nothing_left_floating_and_the_original_untouched(name):
    model, args = MODELS[name](), example(name, hub=300)
    before = copy.deepcopy(model.state_dict())
    quantised = {bits: gnnopt.quantize(model, args, bits=bits) for bits in (8, 4)}
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = model.eval()(*args)
    errors = [(module(*args) - expected).norm() / expected.norm() for module in quantised.values()]
    assert errors[0] < 0.02
    assert errors[0] < errors[1] < 0.4
    assert gnnopt.explain(quantised[8], *args).floating == []


@pytest.mark.parametrize("bits", [1, 2, 8])
@pytest.mark.parametrize("name", ["dgl gcn", "pyg sage"])
def test_every_back_end_equals_the_integer_reference_to_the_bit(name, bits):
    model = two(gcn(37, 20), gcn(20, 5)) if name == "dgl gcn" else MODELS[name]()
    args, other = example(name), example(name, 140, 200, hub=270 * (bits == 8))
    reference, cpu, triton = (
        gnnopt.quantize(model, args, bits=bits, backend=x) for x in ("reference", "cpu", "triton")
    )
    assert torch.equal(triton.to(DEVICE)(*on_device(args)).cpu(), reference(*args))
    for uses_torch in (False, True):
        cpu.to("cpu")._integers.uses_torch = uses_torch
        assert torch.equal(cpu(*other), reference(*other))


def test_rows_wider_than_a_block_and_several_tiles():
    model, args = two(gcn(37, 70), gcn(70, 80)), example("dgl", 135, 100)
    reference, triton = (gnnopt.quantize(model, args, bits=2, backend=x) for x in ("reference", "triton"))
    assert torch.equal(triton.to(DEVICE)(*on_device(args)).cpu(), reference(*args))


def test_a_gcns_layers_exchange_codes():
    quantised = gnnopt.quantize(MODELS["pyg gcn"](), args := example("pyg"), bits=2)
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
    model, args = MODELS["dgl gcn"](), example("dgl")
    target = model(*args).detach()
    tuned = gnnopt.quantize(model, args, bits=2, loss=lambda m: F.mse_loss(m(*args), target), steps=40)
    assert F.mse_loss(tuned(*args), target) < 0.8 * F.mse_loss(gnnopt.quantize(model, args, bits=2)(*args), target)


@pytest.mark.parametrize(
    ("name", "backend"), [("dgl gcn", "cpu"), ("pyg sage", "cpu"), ("pyg gin", "cpu"), ("pyg gcn", "triton")]
)
def test_batches_drop_no_edge_unless_asked(name, backend):
    args = example(name, 60, 50)
    quantised = gnnopt.quantize(MODELS[name](), args, bits=2, backend=backend)
    if backend == "triton":
        quantised, args = quantised.to(DEVICE), on_device(args)
    batches, whole = quantised.partition(*args, parts=6, per_batch=2), quantised(*args)
    dropped = quantised.partition(*args, parts=6, drop_edges=True)
    assert len(batches) == 3
    assert torch.equal(batches(), whole)
    assert 0 < (dropped() != whole).any(1).sum() < 60


def test_saving(tmp_path):
    args, path = example("pyg"), tmp_path / "model.pt"
    saved, other = (gnnopt.quantize(MODELS["pyg gcn"](), args, bits=3) for _ in range(2))
    state, before = saved.state_dict(), other(*args)
    assert state["format"].tolist() == [1, 3]
    assert state["matrices.0.planes"].shape == (3, 20, 2)
    assert not any(x.shape == (20, 37) for x in state.values())
    torch.save(state, path)
    (tmp_path / "cut.pt").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        other.load(tmp_path / "cut.pt")
    for change, message in [
        ({"format": torch.tensor([2, 3])}, "upgrade"),
        ({"features.1.ranges": torch.ones(1)}, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state | change)
    assert torch.equal(other(*args), before)
    assert torch.equal(other.load(path)(*args), saved(*args))
    assert torch.equal(copy.deepcopy(saved)(*args), saved(*args))


def test_format_one_is_read_as_written():
    graph, x = dgl.graph(([0, 1], [1, 0])), torch.tensor([[0.0, 3, 1], [3, 0, 0]])
    quantised = gnnopt.quantize(dglnn.GraphConv(3, 1, bias=False), (graph, x), bits=2)
    planes = torch.tensor([[[0b101]], [[0b110]]], dtype=torch.int32)  # The codes 1, 2 and 3.
    ranges = {"matrices.0.ranges": torch.tensor([[2.0], [-2]]), "features.0.ranges": torch.tensor([[5.0], [0]])}
    quantised.load_state_dict({"format": torch.tensor([1, 2]), "matrices.0.planes": planes, **ranges})
    assert quantised(graph, x).tolist() == [[0], [10]]


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_nan_is_refused_in_calibration_and_never_becomes_a_number(backend):
    model, (graph, x) = two(gcn(37, 20), gcn(20, 5)), example("dgl", 10, 20)
    device = DEVICE if backend == "triton" else "cpu"
    quantised = gnnopt.quantize(model, (graph, x), backend=backend).to(device)
    x[3, 5] = torch.nan
    assert quantised(graph, x.to(device)).cpu()[model(graph, x).isnan()].isnan().all()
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


def test_machine_code_holds_the_one_bit_and_the_byte_instruction():
    source = """
        import json, re, torch, gnnopt
        from helpers import any_graph
        from layers import any_layer
        from machine_code import compiling
        from gnnopt.kernels.triton import bit_mma
        bit_mma.run_checked = lambda key, device, run: run(True)
        args = any_graph(), torch.randn(30, 100)
        with compiling(80) as binaries:
            for bits in (2, 8):
                gnnopt.quantize(any_layer("gcn", 100, 64, 1).float(), args, bits=bits, backend="triton")(*args)

        def lanes(x):
            names = set(re.findall(r"elementwise_inline_asm.*-> tensor<\\w+, (#\\w+)>", x.ttgir))
            layout = r" = #ttg.blocked<{(sizePerThread = \\S+ threadsPerWarp = \\S+),"
            return [re.search(name + layout, x.ttgir)[1] for name in names]

        print(json.dumps([(x.name, x.spilled_bytes, "BMMA" in x.sass, "IMMA" in x.sass, lanes(x)) for x in binaries]))
    """
    kinds = {
        "quantise": [0, False, False, []],
        "byte_product": [0, False, True, []],
        "plane_product": [0, True, False, ["sizePerThread = [1], threadsPerWarp = [32]"]],
    }
    binaries = json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER)))
    assert [kinds[name] for name, *_ in binaries] == [facts for _, *facts in binaries]
    assert {name for name, *_ in binaries} == kinds.keys()
