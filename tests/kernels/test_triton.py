"""Generated Triton: run on the GPU if there is one and in the interpreter if not, and compiled for two chips."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    HAS_DGL,
    WITHOUT_INTERPRETER,
    Layer,
    any_graph,
    assert_close,
    assert_matches_on_triton,
    edge_softmax,
    fn,
    output_of,
    propagate,
    randn,
    results,
    start_python,
)
from layers import LAYERS, any_layer, build, inputs

import gnnopt
from gnnopt.graph.ends import End
from gnnopt.graph.structure import Structure
from gnnopt.graph.tasks import TASK_EDGES

tl = pytest.importorskip("triton.language")
from gnnopt.kernels.triton import blocks, modules  # noqa: E402


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    """Hubs then appear in graphs small enough to interpret."""
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 8)


def small(**options):
    return any_graph(12, 30, hub=20, **options)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("width", "heads", "dtype"), [(16, 4, torch.float32), (5, 3, torch.float64)])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_stock_layers(name, width, heads, dtype):
    assert_matches_on_triton(any_layer(name, 6, width, heads, dtype), *inputs(name, small(), 6, dtype))


MESSAGES = {
    "functions": lambda a, b: torch.stack([a.tanh(), F.elu(a - b), F.softplus(a * b), F.gelu(a + b), (a * b).sin()], 1),
    "powers": lambda a, b: (a * b) ** 5 + (a * b).abs() ** 1.5 + (a - b).square().add(1).rsqrt() + (a + b).sigmoid(),
    "reshape": lambda a, b: (a * b).view(-1, 2, 3).transpose(1, 2).reshape(-1, 6) * a,
    "slices": lambda a, b: torch.cat([(a * b)[:, 1:4], a[:, 4:] * b[:, :2], (a + b).sum(1, keepdim=True)], 1),
    "masks": lambda a, b: torch.where((a > b).view(-1, 2, 3)[:, 1], a[:, :3], -b[:, 3:]),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_operators_on_padded_rows(name):
    model = Layer(lambda self, g, x: propagate(g, x, lambda e: MESSAGES[name](e.src["x"], e.dst["x"]), fn.mean))
    assert_matches_on_triton(model, small(loops=False, isolated=1), randn(12, 6))


def attention(self, g, x, scores):
    g.edata["a"] = F.dropout(edge_softmax(g, scores), self.p)
    return propagate(g, x, lambda e: e.src["x"] * e.data["a"])


def test_softmax_takes_one_sweep_and_survives_extreme_scores():
    graph = small(loops=False, isolated=1)
    scores = 300 * randn(graph.num_edges(), 1).detach()
    scores[::3] = -torch.inf
    scores[graph.edges()[1] == 4] = -torch.inf
    model, args = Layer(attention, p=0), [x.to(DEVICE) for x in (randn(12, 3), scores)]
    ours, theirs = (gnnopt.compile(model, backend=backend) for backend in ("triton", "reference"))
    assert_close([ours(graph, *args)], [theirs(graph, *args)])
    assert [k.sweeps for k in gnnopt.explain(ours, graph, *args).kernels if k.direction == "forward"] == [1]


def test_dropout_draws_the_mask_of_the_reference():
    graph = small()
    model, args = Layer(attention, p=0.4), (graph, randn(12, 3).to(DEVICE), randn(graph.num_edges(), 3).to(DEVICE))
    runs = []
    for backend in ("triton", "reference"):
        torch.manual_seed(1)
        runs.append(results(gnnopt.compile(model, backend=backend), args))
    assert_close(*runs)


def test_second_derivatives():
    graph, model = small(), Layer(attention, p=0)
    args = [x.to(DEVICE) for x in (randn(12, 2), randn(graph.num_edges(), 1))]

    def penalty(backend):
        y = gnnopt.compile(model, backend=backend)(graph, *args)
        first = torch.autograd.grad(y.square().sum(), args, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), args)

    assert_close(penalty("triton"), penalty("reference"))


def test_offsets_widen_for_a_large_tensor():
    seen = []

    class Function:
        def __getitem__(self, grid):
            return lambda *args, INDEX, **_: seen.append(INDEX)

    for size in (2**20, 2**31):
        modules.launch(Function(), (1,), [torch.empty(size, device="meta")])
    assert seen == [tl.int32, tl.int64]


def test_wide_offsets_give_the_same_results(monkeypatch):
    monkeypatch.setattr(modules, "_NARROW_LIMIT", 0)
    assert_matches_on_triton(any_layer("edgeconv"), *inputs("edgeconv", small()))


def test_totals_span_several_blocks_of_a_program(monkeypatch):
    monkeypatch.setattr("gnnopt.kernels.triton.calls._MAX_SUMMING_PROGRAMS", 2)
    assert_matches_on_triton(any_layer("gatv2", 6, 32, 4), *inputs("gatv2", small(), 6))


def test_tasks_cover_every_edge_once_and_bound_a_hubs_work(monkeypatch):
    monkeypatch.undo()
    degrees = torch.tensor([0, 3, TASK_EDGES, TASK_EDGES + 1, 10**6, 7])
    tasks = End(torch.repeat_interleave(degrees).int(), len(degrees)).tasks()
    spans = sorted((first, first + edges) for _, first, edges, _, _ in torch.cat(tasks).tolist() if edges)
    assert [first for first, _ in spans] == [0, *(end for _, end in spans[:-1])]
    assert spans[-1][1] == degrees.sum()
    assert max(tasks.chunks[:, 2].max(), tasks.rows[:, 4].max()) == 1000


@pytest.mark.parametrize("name", ["gcn", "gat", "edgeconv", "gmm"])
def test_a_warm_step_on_a_cpu_graph_neither_reads_nor_fills_device_memory_from_the_host(name, monkeypatch):
    """The meta device stands in for a GPU: it holds no values, so reading one raises."""
    launched, operators = [], []
    monkeypatch.setattr(modules, "INTERPRETED", True)
    monkeypatch.setattr(modules, "launch", lambda function, grid, args, **_: launched.extend(args))
    # Only a new graph reads values, for these two.
    tasks = [x.to("meta") for x in End(torch.arange(120).int() // 10, 12).tasks()]
    monkeypatch.setattr(End, "tasks", lambda self, window: tasks)
    monkeypatch.setattr(Structure, "touched_rows", lambda *args: None)
    if name == "edgeconv":  # Each step reads one number, which tells whether an edge is too short for moved work.
        monkeypatch.setattr(torch.Tensor, "item", lambda x: 0)
    options = {"allow_zero_in_degree": True} | ({"attn_drop": 0.5} if name == "gat" else {})
    layer = build(name, **options) if HAS_DGL else any_layer(name)
    model = gnnopt.compile(layer.to("meta"), backend="triton", strict=True)
    graph, *tensors = inputs(name, small())
    tensors = [x.detach().to("meta").requires_grad_() for x in tensors]
    model(graph, *tensors).sum().backward()

    class Devices(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            operators.append({x.device.type for x in (*args, result) if isinstance(x, torch.Tensor)})
            return result

    with Devices():
        model(graph, *tensors).sum().backward()
    assert {x.device.type for x in launched if isinstance(x, torch.Tensor)} == {"meta"}
    assert {"meta"} in operators
    assert {"cpu", "meta"} not in operators


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_step_can_be_captured_in_a_cuda_graph():
    model = any_layer("gat", dtype=torch.float32)
    graph, x = inputs("gat", small(), dtype=torch.float32)
    compiled, on_device = gnnopt.compile(copy.deepcopy(model).cuda(), strict=True), x.detach().cuda()
    with torch.no_grad():
        compiled(graph, on_device)
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            y = compiled(graph, on_device)
        on_device.mul_(2)
        recording.replay()
        assert_close([y.cpu()], [model(graph, 2 * x)])


@pytest.mark.filterwarnings("ignore:.*no kernels for meta")
def test_mixed_devices_are_an_error_with_the_cure():
    with pytest.raises(ValueError, match=r"different devices, cpu and meta.*\.to\(\)"):
        gnnopt.compile(any_layer("gat"))(small(), randn(12, 10).to("meta"))


def test_a_row_too_wide_for_a_block_falls_back_aloud(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW", 4)
    model, graph, x = Layer(lambda self, g, x: propagate(g, x)), any_graph(5, 9), randn(5, 6)
    with pytest.warns(gnnopt.FallbackWarning, match="GPU kernel can hold"):
        assert_close([gnnopt.compile(model, backend="triton")(graph, x.to(DEVICE)).cpu()], [model(graph, x)])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_machine_code(capability):
    source = f"""
        import json, torch, gnnopt
        from helpers import HAS_DGL, any_graph
        from layers import LAYERS, any_layer, inputs
        from machine_code import compiling
        graph = any_graph(700, 300, hub=3000)
        try:
            gnnopt.compile(any_layer("gcn"), backend="triton")(*inputs("gcn", graph))
        except RuntimeError as error:
            print(error)
        with compiling({capability}) as binaries:
            for name in LAYERS.keys() - ({{"gin"}} if HAS_DGL else {{"gin", "dot"}}):
                model = gnnopt.compile(any_layer(name, 64, 16, 4, torch.float32), backend="triton", strict=True)
                model(*inputs(name, graph, 64, torch.float32)).sum().backward()
            for dtype in (torch.bfloat16, torch.float16)[: {capability == 90} * 2]:
                model = gnnopt.compile(any_layer("gcn", 64, 16, 4, dtype), backend="triton", strict=True)
                model(*inputs("gcn", graph, 64, dtype)).sum().backward()
            for width in (128, 256):
                for weight in (None, torch.rand(graph.num_edges())):
                    gnnopt.ops.spmm(graph, torch.randn(700, width), weight, method="tiles", backend="triton")
        marks = ("HMMA", "LDGSTS", "ATOM", " RED")
        print(json.dumps([(x.name, x.spilled_bytes, [mark for mark in marks if mark in x.sass]) for x in binaries]))
    """
    refusal, listing = output_of(start_python(source, env=WITHOUT_INTERPRETER)).splitlines()
    assert "TRITON_INTERPRET=1" in refusal
    binaries = json.loads(listing)
    assert {name for name, _, _ in binaries} == {"rows", "chunks_0", "multiply", "merge"}
    for name, spilled, marks in binaries:
        assert (spilled, marks) == (0, ["HMMA", "LDGSTS"] if name == "multiply" else [])
