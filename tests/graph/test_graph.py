import pickle

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import dgl

from gnnopt import Graph
from gnnopt.graph.generate import power_law
from gnnopt.io.files import load_graph
from gnnopt.kernels.cpu.edges import CHUNK_EDGES, adjacency, divide
from gnnopt.kernels.cpu.toolchain import find_toolchain

SRC, DST = [0, 2, 2, 1, 2], [1, 0, 0, 1, 3]


def edges(graph):
    return list(zip(graph.src.tolist(), graph.dst.tolist(), strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Graph(SRC, DST, 5),
        lambda: Graph(np.array(SRC, np.uint8), np.array(DST, ">i8"), np.int64(5)),
        lambda: Graph.from_edge_index(torch.tensor([*zip(SRC, DST, strict=True)], dtype=torch.int32).T, 5),
        lambda: Graph.from_dgl(dgl.graph((SRC, DST), num_nodes=5)),
        lambda: Graph.from_scipy(scipy.sparse.coo_array(([1] * 5, (SRC, DST)), shape=(5, 5))),
        lambda: pickle.loads(pickle.dumps(Graph(SRC, DST, 5))),
    ],
)
def test_every_constructor_keeps_the_edges_in_order(make):
    graph = make()
    assert (edges(graph), graph.num_nodes, graph.num_edges) == (list(zip(SRC, DST, strict=True)), 5, 5)


def test_networkx():
    assert sorted(edges(Graph.from_networkx(nx.Graph([("b", "a"), ("a", "a")])))) == [(0, 1), (1, 0), (1, 1)]
    assert edges(Graph.from_networkx(nx.MultiDiGraph([(7, 3), (7, 3)]))) == [(0, 1), (0, 1)]


def test_the_ids_are_copied():
    src = torch.tensor(SRC, dtype=torch.int32)
    graph = Graph(src, DST, 5)
    src[0] = graph.src[1] = 99
    assert graph.src.tolist() == SRC


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 5], [0, 1], 5), ValueError, r"src\[1\] is node id 5, out of range"),
        (([0, 1], [-1, 1], 5), ValueError, r"dst\[0\] is node id -1"),
        (([0, 2**32], [0, 1], 5), ValueError, "node id 4294967296"),
        (([0, 1], [0], 5), ValueError, "2 ids but dst has 1"),
        (([0.5], [1], 5), TypeError, "must hold integers"),
        (([[0]], [[1]], 5), ValueError, "one-dimensional"),
        (([0], [0], 1.5), TypeError, "num_nodes must be an integer"),
        (([0], [0], 10**12), ValueError, "num_nodes must lie between"),
        ((np.broadcast_to(0, 2**31), [0], 1), ValueError, "the limit is"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        Graph(*arguments)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("side", ["src", "dst"])
def test_grouping_is_stable_and_work_covers_each_row_and_edge_once(seed, side):
    rng = np.random.default_rng(seed)
    graph = power_law(rng.choice([1, 3, 40, 3000]), rng.choice([0, 1, CHUNK_EDGES, CHUNK_EDGES + 1, 20_000]), seed)
    rows, others = (graph.src, graph.dst) if side == "src" else (graph.dst, graph.src)
    grouped, order = graph._structure.adjacency(side), rows.argsort(stable=True)
    assert grouped.edge_ids[: len(order)].tolist() == order.tolist()
    assert grouped.neighbours[: len(order)].tolist() == others[order].tolist()
    assert np.diff(grouped.offsets).tolist() == rows.bincount(minlength=graph.num_nodes).tolist()
    toolchain = find_toolchain()
    for ids in (torch.arange(len(rows)), order):
        native = adjacency(toolchain, Graph(others[ids], rows[ids], graph.num_nodes)._structure, "dst")
        assert all(map(np.array_equal, native[:2], grouped))
        assert ids[native.edge_ids[: len(ids)]].tolist() == order.tolist()
    work, tables = divide(toolchain, grouped.offsets), []
    starts = [(address - work.memory.ctypes.data) // 4 for address in work.addresses]
    for fields, count, room in zip((2, 3, 4), work.counts, np.split(work.memory, starts)[1:], strict=True):
        tables.append(room[: fields * count].reshape(count, fields))
    ranges, hubs, chunks = tables
    covered = [row for first, end in ranges for row in range(first, end)] + hubs[:, 0].tolist()
    assert sorted(covered) == list(range(graph.num_nodes))
    for row, first, end in hubs:
        pieces = [range(begin, stop) for _, _, begin, stop in chunks[first:end]]
        assert [j for piece in pieces for j in piece] == list(range(*grouped.offsets[row : row + 2]))
        assert all(0 < len(piece) <= CHUNK_EDGES for piece in pieces)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"src": SRC, "dst": DST}, "no array named num_nodes"),
        ({"src": SRC, "dst": DST, "num_nodes": 2}, "out of range"),
        ({"src": SRC, "dst": DST, "num_nodes": [5, 5]}, "one number"),
        ({"src": np.array(SRC, object), "dst": DST, "num_nodes": 5}, "pickled objects"),
    ],
)
def test_a_bad_archive_is_named_with_its_fault(arrays, message, tmp_path):
    np.savez(tmp_path / "g.npz", **arrays)
    with pytest.raises(ValueError, match=f"g.npz.*{message}"):
        load_graph(tmp_path / "g.npz")


def test_a_truncated_archive(tmp_path):
    np.savez(path := tmp_path / "g.npz", src=SRC, dst=DST, num_nodes=5)
    assert load_graph(path).num_edges == 5
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a readable"):
        load_graph(path)
