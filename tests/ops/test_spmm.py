import copy

import numpy as np
import pytest
import torch
from helpers import DEVICE, any_graph, assert_close, dataset, graph_of, randn, results
from layers import any_layer
from torch import nn

import gnnopt
from gnnopt.graph import tiles as T
from gnnopt.ops import spmm

PATHS = [(backend, method) for backend in ("cpu", "triton", "reference") for method in ("csr", "tiles")]


@pytest.fixture(autouse=True)
def short_work(monkeypatch):
    monkeypatch.setattr(T, "UNIT_TILES", 2)
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 8)


def dense(graph, x, weight=None):
    weight = torch.ones(graph.num_edges) if weight is None else weight
    matrix = torch.zeros(len(x), len(x), dtype=torch.float64)
    return torch.tensordot(matrix.index_put((graph.dst, graph.src), weight.double(), accumulate=True), x.double(), 1)


def run(graph, *tensors, backend, method):
    device = DEVICE if backend == "triton" else "cpu"
    return spmm(graph, *(x.to(device) for x in tensors), backend=backend, method=method).cpu()


def communities(groups=4, size=16):
    """Dense blocks under shuffled node ids."""
    src, dst = torch.block_diag(*(torch.rand(groups, size, size) < 0.8)).nonzero().T
    shuffle = torch.randperm(groups * size)
    return gnnopt.Graph(shuffle[src], shuffle[dst], groups * size)


@pytest.mark.parametrize(("backend", "method"), PATHS)
@pytest.mark.parametrize(("shape", "weighted"), [((), True), ((2, 5), False), ((130,), True)])
def test_results_and_gradients_have_fp32_accuracy(backend, method, shape, weighted):
    graph = gnnopt.Graph.from_dgl(any_graph(37, 90, loops=False, hub=45, isolated=2))
    args = [graph, randn(37, *shape, dtype=torch.float32), randn(graph.num_edges, dtype=torch.float32)][: 2 + weighted]
    ours = results(nn.Module(), args, lambda *args: run(*args, backend=backend, method=method))
    assert ours[0].dtype == torch.float32
    assert_close(ours, results(nn.Module(), args, dense), 2e-6)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_second_derivatives_on_tiles(backend):
    graph = gnnopt.Graph([0, 1, 1, 2, 2], [1, 2, 2, 0, 2], 3)
    product = lambda x, weight: run(graph, x, weight, backend=backend, method="tiles")  # noqa: E731
    assert torch.autograd.gradgradcheck(product, (randn(3, 2), randn(5)), fast_mode=True)


@pytest.mark.parametrize(("backend", "method"), PATHS)
def test_infinity_and_nan_reach_only_their_neighbours(backend, method):
    graph, x = gnnopt.Graph.from_dgl(any_graph(20, 40)), torch.randn(20, 3)
    x[0, 0], x[5, 1] = torch.inf, torch.nan
    expected = torch.zeros_like(x).index_add(0, graph.dst, x[graph.src])
    assert_close([run(graph, x, backend=backend, method=method)], [expected])


@pytest.mark.parametrize(("backend", "method"), PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_rounded_once(backend, method, dtype):
    graph, x = communities(2), torch.randint(256, (32, 4)).to(dtype)
    assert torch.equal(run(graph, x, backend=backend, method=method), dense(graph, x).to(dtype))


@pytest.mark.parametrize(("backend", "method"), PATHS)
@pytest.mark.parametrize(("nodes", "width"), [(0, 3), (4, 3), (4, 0)])
def test_nothing_to_sum(backend, method, nodes, width):
    y = run(gnnopt.Graph([], [], nodes), x := randn(nodes, width), backend=backend, method=method)
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [torch.zeros_like(x)] * 2)


@pytest.mark.parametrize(
    ("error", "match", "change"),
    [
        (ValueError, "each of the 3 nodes", {"x": torch.ones(2, 4)}),
        (ValueError, "each of the 2 edges", {"weight": torch.ones(3)}),
        (TypeError, "floating-point", {"x": torch.ones(3, 4, dtype=torch.int64)}),
        (TypeError, "gnnopt.Graph", {"graph": torch.eye(3)}),
        (ValueError, "unknown method", {"method": "coo"}),
        (ValueError, "unknown backend", {"backend": "cuda"}),
        (ValueError, "different devices", {"weight": torch.ones(2, device="meta")}),
    ],
)
def test_bad_arguments(error, match, change):
    with pytest.raises(error, match=match):
        spmm(**{"graph": gnnopt.Graph([0, 1], [1, 2], 3), "x": torch.ones(3, 4)} | change)


def assert_tiles_hold(graph):
    tiles = graph._structure.tiles("dst")
    rows, columns = T.decode(tiles)
    assert np.array_equal(np.sort(tiles.edge_ids), np.arange(graph.num_edges))
    assert np.array_equal(rows, graph.dst.numpy()[tiles.edge_ids])
    assert np.array_equal(columns, graph.src.numpy()[tiles.edge_ids])
    assert (tiles.units[:, 2] - tiles.units[:, 1]).max() <= T.UNIT_TILES


@pytest.mark.parametrize("seed", range(20))
def test_tiles_hold_each_edge_once(seed):
    torch.manual_seed(seed)
    assert_tiles_hold(gnnopt.Graph.from_dgl(any_graph(1 + 7 * seed, 40 * seed, hub=seed % 3 * 100, loops=seed % 2)))


def test_tiles_of_a_web_graph():
    data = dataset("cnr2000")
    assert_tiles_hold(graph := gnnopt.Graph(data["src"], data["dst"], int(data["num_nodes"])))
    exact = graph.num_edges / len(graph._structure.tiles("dst").columns)
    assert graph._structure.ordering("dst").density == pytest.approx(exact, rel=0.1)


def test_reordering_finds_shuffled_communities():
    edges = communities(40)._structure
    stored = T._density(edges.grouped("dst", torch.device("cpu")), torch.arange(640))
    assert edges.ordering("dst").density > 3 * stored


def test_the_compiler_chooses_for_each_graph_and_says_why():
    model, x = any_layer("gcn", 32, 32, 1, torch.float32), randn(64, 32, dtype=torch.float32)
    blocks = communities()
    graphs = {"tiles": graph_of(blocks.src, blocks.dst, 64), "csr": any_graph(64, 20)}
    compiled, on_device = gnnopt.compile(copy.deepcopy(model).to(DEVICE), backend="triton"), x.to(DEVICE)
    for method, graph in graphs.items():
        for _ in range(2):
            assert_close([y.cpu() for y in results(compiled, (graph, on_device))], results(model, (graph, x)))
        report = gnnopt.explain(compiled, graph, on_device)
        assert [(x.direction, x.method) for x in report.aggregations] == [("forward", method), ("backward", method)]
        assert "tile density" in report.aggregations[0].reason
        assert ("tiles" in [kernel.walks for kernel in report.kernels]) == (method == "tiles")


@pytest.fixture
def history(monkeypatch):
    """Grows by each ordering of a graph and each kernel that runs."""
    from gnnopt.kernels.triton import modules

    events, launch = [], modules.launch
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 128)
    monkeypatch.setattr("gnnopt.graph.structure.best_ordering", lambda x: events.append("order") or T.best_ordering(x))
    monkeypatch.setattr(modules, "launch", lambda f, *a, **kw: events.append(f.fn.__name__) or launch(f, *a, **kw))
    return events


def test_only_a_graph_that_comes_back_is_ordered(history):
    graph, x = communities(2), torch.randn(32, 32)
    for seen in (communities(2), graph, communities(2), graph, graph):
        assert_close([run(seen, x, backend="triton", method="auto")], [dense(seen, x)])
    assert history == ["rows", "rows", "rows", "order", "multiply", "multiply"]


def test_no_graph_is_ordered_while_a_cuda_graph_is_recorded(history, monkeypatch):
    graph, x = communities(2), torch.randn(32, 32)
    for may_wait in (True, False, True, False):
        monkeypatch.setattr("gnnopt.kernels.products.may_wait", lambda device, answer=may_wait: answer)
        run(graph, x, backend="triton", method="auto")
    assert history == ["rows", "rows", "order", "multiply", "multiply"]


def test_under_deterministic_algorithms_the_first_call_has_the_bits_of_the_next(history, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    graph, x = communities(2), torch.randn(32, 32)
    assert torch.equal(*(run(graph, x, backend="triton", method="auto") for _ in range(2)))
    assert history == ["order", "multiply", "multiply"]
