import json
import os
import signal
import threading
import time

import networkx as nx
import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from helpers import DATA, DEVICE, WITHOUT_INTERPRETER, any_graph, dataset, dgl, output_of, start_python
from torch_geometric.utils import k_hop_subgraph

import gnnopt
from gnnopt.graph.generate import power_law
from gnnopt.ops import bfs, k_hop, shortest_paths
from gnnopt.traversal.cpu import search as cpu
from gnnopt.traversal.search import traced
from gnnopt.traversal.workers import PATIENCE, Policy


def scipy_hops(graph, sources):
    matrix = scipy.sparse.csr_array((np.ones(graph.num_edges), (graph.src, graph.dst)), shape=(graph.num_nodes,) * 2)
    hops = scipy.sparse.csgraph.dijkstra(
        matrix, indices=None if sources is None else np.asarray(sources), unweighted=True
    )
    return torch.tensor(np.where(np.isinf(hops), -1, hops), dtype=torch.int32)


def make(seed):
    torch.manual_seed(seed)
    nodes = [1, 17, 64, 150][seed % 4]
    return gnnopt.Graph.from_dgl(any_graph(nodes, nodes * (1 + seed % 3), loops=False, hub=seed % 2 * 90))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("method", ["auto", "slices"])
def test_levels_equal_scipys_and_networkxs(seed, backend, method):
    graph = make(seed)
    sources, options = torch.randint(graph.num_nodes, (70,)), {"backend": backend, "method": method}
    expected = scipy_hops(graph, sources)
    assert torch.equal(bfs(graph, sources, **options), expected)
    for limit in (0, 2):
        assert torch.equal(bfs(graph, sources, max_hops=limit, **options), expected.where(expected <= limit, -1))
    network = nx.DiGraph(zip([*graph.src.tolist(), 0], [*graph.dst.tolist(), 0], strict=True))
    hops = bfs(graph, 0, **options).tolist()
    assert {i: x for i, x in enumerate(hops) if x >= 0} == nx.single_source_shortest_path_length(network, 0)


@pytest.mark.parametrize("seed", [0, 1, 3, 6])
def test_the_persistent_kernel(seed):
    graph = make(seed)
    hops, levels = traced(graph.to(DEVICE), 0, backend="triton", policy=Policy(3, 2))
    assert torch.equal(hops.cpu(), scipy_hops(graph, 0))
    assert [level.nodes for level in levels] == hops[hops >= 0].bincount().tolist()
    assert seed != 3 or {level.step for level in levels} == {"dense slices", "sparse slices"}
    assert torch.equal(bfs(graph.to(DEVICE), 0, max_hops=1, backend="triton"), hops.where(hops <= 1, -1))


@pytest.mark.parametrize("name", [path.stem for path in sorted(DATA.glob("*.npz"))] or ["cora"])
def test_every_real_graph(name):
    data = dataset(name)
    graph = gnnopt.Graph(data["src"], data["dst"], int(data["num_nodes"]))
    expected = scipy_hops(graph, source := int(data["src"][len(data["src"]) // 3]))
    for method in ("auto", "slices"):
        assert torch.equal(bfs(graph, source, method=method), expected)


def test_every_step_on_random_graphs_with_any_number_of_workers():
    random, steps = np.random.default_rng(0), set()
    for nodes in (31, 32, 33, 511, 512, 513, 1025, 5000, 40_000):
        for degree in (2, 7, 30):
            src, dst = (nodes * random.random((2, nodes * degree)) ** 2).astype(int)
            graph, sources = gnnopt.Graph(random.permutation(nodes)[src], dst, nodes), random.choice(nodes, 3)
            for source, expected, most in zip(sources, scipy_hops(graph, sources), (1, 2, 5), strict=True):
                hops, levels = traced(graph, source, policy=Policy(most, 100))
                assert torch.equal(hops, expected)
                steps |= {level.step for level in levels}
    assert steps == {"push", "dense push", "pull"}


def test_many_sources_on_a_deep_graph():
    graph = gnnopt.Graph(torch.arange(699), torch.arange(1, 700), 700)
    assert torch.equal(bfs(graph, torch.arange(0, 700, 50)), scipy_hops(graph, np.arange(0, 700, 50)))


@pytest.fixture(scope="module")
def bulge():
    """A path into a large random graph, and a path out."""
    core, path = power_law(60_000, 900_000), torch.arange(60_000, 60_040)
    src, dst = torch.cat([core.src, path[:-1], core.dst[:1]]), torch.cat([core.dst, path[1:], path[20:21]])
    dst[core.num_edges + 19] = core.src[0]
    graph = gnnopt.Graph(src, dst, 60_040)
    return graph, scipy_hops(graph, 60_000)


@pytest.mark.parametrize("method", ["auto", "slices"])
@pytest.mark.parametrize("answer", ["prompt", "late", "refused"])
def test_workers_are_asked_for_and_released_and_no_answer_changes_the_result(bulge, method, answer, monkeypatch):
    threads = []

    def start(work):
        threads.append(threading.Timer(0.002 * (answer == "late") * len(threads), work))
        if answer != "refused":
            threads[-1].start()

    monkeypatch.setattr(cpu, "start_thread", start)
    for _ in range(5):
        hops, levels = traced(bulge[0], 60_000, method=method, policy=Policy(4, 5000))
        assert torch.equal(hops, bulge[1])
    workers = [level.workers for level in levels]
    assert (workers[0], max(workers), workers[-1]) == (1, 4, 1)
    last_busy = max(i for i, level in enumerate(levels) if level.load >= 5000)
    assert workers[last_busy + PATIENCE - 1] > 1
    for thread in threads * (answer != "refused"):
        thread.join(30)
        assert not thread.is_alive()


def test_an_interrupt_stops_a_search_and_its_workers(bulge, monkeypatch):
    threads = []

    def start(work):
        threads.append(threading.Thread(target=work))
        threads[-1].start()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(30)

    monkeypatch.setattr(cpu, "start_thread", start)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits none.
    with pytest.raises(KeyboardInterrupt):
        traced(bulge[0], 60_000, policy=Policy(2, 10_000))
    threads[0].join(30)
    assert not threads[0].is_alive()
    assert torch.equal(traced(bulge[0], 60_000, policy=Policy(1, 1))[0], bulge[1])


@pytest.mark.parametrize(
    ("error", "match", "arguments"),
    [
        (IndexError, "id 17, out of range", {"sources": 17}),
        (IndexError, "id -1, out of range", {"sources": torch.tensor([0, -1])}),
        (TypeError, "integers", {"sources": 0.5}),
        (ValueError, "at least 0", {"sources": 0, "max_hops": -1}),
        (ValueError, "an integer", {"sources": 0, "max_hops": np.float64(2)}),
        (ValueError, "an integer", {"sources": 0, "max_hops": True}),
        (ValueError, "unknown method", {"sources": 0, "method": "dfs"}),
    ],
)
def test_bad_arguments(error, match, arguments):
    with pytest.raises(error, match=match):
        bfs(make(1), **arguments)


@pytest.mark.parametrize("two", [np.int64(2), np.uint8(2), torch.tensor(2)])
def test_hops_of_any_integer_type(two):
    graph = make(3)
    assert torch.equal(bfs(graph, 0, max_hops=two), bfs(graph, 0, max_hops=2))
    assert torch.equal(k_hop(graph, 0, two).edges, k_hop(graph, 0, 2).edges)
    assert torch.equal(shortest_paths(graph, max_hops=two), shortest_paths(graph, max_hops=2))


def test_a_result_too_large_for_memory():
    graph = gnnopt.Graph([], [], 2_000_000)
    for search in (lambda: bfs(graph, torch.arange(2_000_000)), lambda: shortest_paths(graph)):
        with pytest.raises(MemoryError, match="GiB"):
            search()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("direction", "flow"), [("in", "source_to_target"), ("out", "target_to_source")])
@pytest.mark.parametrize("k", [0, 1, 4])
@pytest.mark.parametrize("sorted_by", ["src", "dst", None])
def test_k_hop_equals_pygs(backend, direction, flow, k, sorted_by):
    graph, seeds = power_law(900, 2500), torch.tensor([5, 70, 5])
    order = getattr(graph, sorted_by).argsort() if sorted_by else torch.randperm(graph.num_edges)
    graph = gnnopt.Graph(graph.src[order], graph.dst[order], 900)
    nodes, index, _, mask = k_hop_subgraph(seeds, k, torch.stack([graph.src, graph.dst]), True, 900, flow)
    found = k_hop(graph, seeds, k, direction=direction, backend=backend)
    assert torch.equal(found.nodes, nodes)
    assert torch.equal(found.edges, mask.nonzero()[:, 0])
    assert torch.equal(torch.stack([found.graph.src, found.graph.dst]), index)
    assert found.nodes[found.hops == 0].tolist() == [5, 70]


def test_a_few_edges_of_a_large_graph_come_in_order():
    src, dst = torch.randperm(50_000).repeat(2), torch.cat([torch.randperm(50_000), torch.randperm(50_000)])
    graph = gnnopt.Graph(src, dst, 50_000)
    found, expected = (k_hop(graph, 7, 3, backend=x) for x in ("cpu", "reference"))
    assert torch.equal(found.edges, expected.edges)
    assert torch.equal(found.nodes[found.graph.src], src[found.edges])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_shortest_paths_of_a_batch(backend):
    graphs = [any_graph(n, 2 * n, loops=False) for n in (5, 70, 1, 9)]
    hops = shortest_paths(dgl.batch(graphs), backend=backend)
    for graph, block in zip(map(gnnopt.Graph.from_dgl, graphs), hops, strict=True):
        padding = (0, 70 - graph.num_nodes) * 2
        assert torch.equal(block, torch.nn.functional.pad(scipy_hops(graph, None), padding, value=-1))
    with pytest.raises(ValueError, match="joins two graphs"):
        shortest_paths(graphs[1], [30, 40])


def test_machine_code():
    source = """
        import json, re, gnnopt
        from machine_code import compiling
        from gnnopt.kernels.triton import bit_mma
        bit_mma.run_checked = lambda key, device, run: run(True)
        found = []
        for capability in (80, 90):
            with compiling(capability) as binaries:
                gnnopt.ops.bfs(gnnopt.Graph([0], [1], 40), 0, backend="triton")
            found += [(x.spilled_bytes, "BMMA" in x.sass) for x in binaries]
        print(json.dumps(found))
    """
    assert json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER))) == [[0, True]] * 2
