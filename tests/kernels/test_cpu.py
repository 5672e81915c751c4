import platform
import shutil

import psutil
import pytest
import torch
from helpers import Layer, Plain, assert_matches, dgl, edge_softmax, fenced, fn, propagate, randn, random_graph, results
from layers import build, inputs

import gnnopt
from gnnopt.graph.structure import Structure
from gnnopt.ir import movement as M
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.runtime.backends import select


@pytest.mark.parametrize("name", ["gatv2", "edgeconv", "gmm"])
@pytest.mark.parametrize(("width", "heads"), [(1, 1), (7, 1), (3, 8), (25, 4), (367, 3)])
def test_widths(name, width, heads):
    graph = random_graph(12, 40, hub=1100)
    assert_matches(build(name, 4, width, heads), *inputs(name, graph, 4))


@pytest.mark.parametrize("compiler", ["cc -march=x86-64", "cc -mno-avx512f", "clang"])
@pytest.mark.parametrize("name", ["gatv2", "edgeconv"])
@pytest.mark.slow
def test_other_vector_sizes_and_compilers(compiler, name, monkeypatch):
    if ("-m" in compiler and platform.machine() != "x86_64") or not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CC", compiler)
    assert_matches(build(name, 4, 5, 3, torch.float32), *inputs(name, random_graph(), 4, torch.float32))
    if name == "edgeconv":
        model = Layer(lambda self, g, x: propagate(g, torch.dropout(x, 0.5, True)) @ self.w, w=(70, 70)).float()
        assert_matches(model, random_graph(4000), randn(4000, 70, dtype=torch.float32))


@pytest.mark.parametrize("reduce", [fn.sum, fn.max])
def test_the_number_of_threads_changes_no_bit(reduce):
    def layer(self, g, x):
        g.ndata["x"] = x
        g.apply_edges(lambda e: {"s": ((e.src["x"] + e.dst["x"]).tanh() * self.a).sum(-1, keepdim=True)})
        g.edata["a"] = edge_softmax(g, g.edata["s"])
        return propagate(g, x, lambda e: e.src["x"] * e.data["a"], reduce)

    model, args = Layer(layer, a=(6,)), (random_graph(500, 30_000, hub=5000), randn(500, 6))
    compiled, before, runs = gnnopt.compile(model, strict=True), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(results(compiled, args))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("width", [1, 3, 7, 19, 1030])
def test_kernels_stay_inside_their_tensors(width, at_end, monkeypatch):
    def layer(self, g, x, w):
        g.edata["w"] = w
        return propagate(g, x, lambda e: (e.src["x"] * e.dst["x"] + e.data["w"]).tanh(), fn.max)

    graph = dgl.graph(([0, 4, 4, 0], [4, 0, 4, 0]))
    args = graph, fenced(randn(5, width), at_end), fenced(randn(4, width), at_end)
    compiled, empty = assert_matches(model := Layer(layer), *args), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **kw: fenced(empty(*a, **kw), at_end))
    assert_matches(model, *args, compiled=compiled)


def shrunk(size):
    tensor = torch.zeros(3, 4)
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(2, 4),
        lambda: torch.zeros(3, 3),
        lambda: torch.zeros(3, 4, dtype=torch.int32),
        lambda: torch.zeros(3, 4, device="meta"),
        lambda: torch.zeros(3, 4).to_sparse(),
        lambda: shrunk(0),
        lambda: shrunk(8),
    ],
)
def test_a_launch_checks_its_tensors(make):
    x = V.argument(0, Domain.NODE, (4,))
    region = Region([x], [M.edge_sum(M.gather(x, "src"), "dst", Domain.NODE)], torch.float32, False)
    code, graph = select("cpu", torch.device("cpu"))(region), Structure([2], [0], 3, 3)
    assert code.run(graph, [torch.ones(3, 4)])[0].sum() == 4
    with pytest.raises(ValueError, match="kernel"):
        code.run(graph, [make()])


def test_the_last_rows_of_more_than_two_to_the_31_numbers():
    if psutil.virtual_memory().total < 12 * 2**30:
        pytest.skip("needs room to map 8 GiB, of which it touches a few pages")
    rows = 2**21 + 8
    x, block = torch.empty(rows, 1024), dgl.create_block(([rows - 1, rows - 2, 0], [0, 0, 1]), rows, 2)
    x[[0, -2, -1]] = picked = torch.randn(3, 1024)
    y = gnnopt.compile(Layer(lambda self, g, x: propagate(g, x)), strict=True)(block, x)
    assert torch.equal(y, torch.stack([picked[2] + picked[1], picked[0]]))


@pytest.mark.parametrize(("heads", "is_staged"), [(1, True), (3, True), (16, False)])
def test_narrow_functions_run_across_the_edges_of_a_block(heads, is_staged):
    def message(edges):
        mixed = (edges.src["x"] + edges.dst["x"]).tanh()
        gate = (mixed * edges.dst["x"]).sum(-1, keepdim=True).sigmoid()
        return mixed * ((mixed * gate).sum(-1, keepdim=True).square() + 1).log()

    model = Layer(lambda self, g, x: propagate(g, x, message))
    args = random_graph(20, 400, hub=1100, isolated=1, loops=False), randn(20, heads, 20, dtype=torch.float32)
    assert_matches(model, *args, tolerance=2e-4)
    assert all(("block" in kernel.source) == is_staged for kernel in gnnopt.explain(model, *args).kernels)


@pytest.mark.parametrize("function", [torch.log, torch.log1p, torch.erf, torch.sin, torch.cos])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_within_a_few_units_in_the_last_place(function, dtype):
    eps, tiny, most = (getattr(torch.finfo(dtype), name) for name in ("eps", "tiny", "max"))
    special = [0, -0.0, 1, -1, tiny / 9000, most, torch.inf, -torch.inf, torch.nan, 4096, 5000, 1e20]
    x = torch.randn(65524, dtype=dtype) * 10 ** torch.empty(65524).uniform_(-8, 4)
    x = torch.cat([torch.tensor(special, dtype=dtype), x]).view(-1, 16)
    model = Plain(lambda self, x, ids: torch.zeros_like(x).index_add(0, ids[1], function(x[ids[0]]) * 1))
    ours, exact = gnnopt.compile(model, strict=True)(x, torch.arange(len(x)).repeat(2, 1)), function(x.double())
    slack = eps / 1000 * (function in (torch.sin, torch.cos)) + 8 * eps * tiny
    torch.testing.assert_close(ours.double(), exact, rtol=3.4 * eps, atol=slack, equal_nan=True)
