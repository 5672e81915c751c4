"""Formats are built where the kernels run, and the host learns only a few numbers of a graph."""

import pickle

import numpy as np
import pytest
import torch
from helpers import DEVICE, any_graph, assert_close

import gnnopt
from gnnopt.graph.structure import SIDES, IdOutOfRange, Structure
from gnnopt.graph.subgraphs import subgraphs
from gnnopt.graph.tasks import chunks_of
from gnnopt.traversal.slices import slices_of

pytest.importorskip("triton")
from far_device import FAR, far_device

from gnnopt.quant.triton.integer import TritonIntegers

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="the stand-in for a device needs Triton's interpreter")


@pytest.fixture(autouse=True)
def short_work(monkeypatch):
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 8)
    monkeypatch.setattr("gnnopt.graph.tiles.UNIT_TILES", 2)
    with far_device():
        chunks_of(torch.ones(1, dtype=torch.int32).to(FAR))  # It sends a table, once in a process.


def ends(hub=60):
    return any_graph(150, 200, hub=hub, loops=False, isolated=2).edges()


FORMATS = {
    "adjacency": lambda graph, on: [graph.grouped(side, on) for side in SIDES],
    "tasks": lambda graph, on: [graph.end("dst", on).tasks(window) for window in (0, 16)],
    "degrees": lambda graph, on: [graph.degree(side, torch.float32, on) for side in SIDES],
    "index": lambda graph, on: [graph.index("src", on), graph.reversed().index("src", on)],
    "touched rows": lambda graph, on: graph.touched_rows(SIDES, on),
    "tiles": lambda graph, on: graph.tiles("dst", on),
    "bit tiles": lambda graph, on: TritonIntegers().tables(graph, "dst", on)[1],
    "slices": slices_of,
    "subgraphs": lambda graph, on: [(x.rows, x.graph.ids("src", on)) for x in subgraphs(graph, "dst", 100, True, on)],
}


def on_host(nest):
    return [x.cpu() if isinstance(x, torch.Tensor) else x for x in torch.utils._pytree.tree_leaves(nest)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_device_builds_the_hosts_format_and_no_id_crosses(name):
    src, dst = ends()
    expected = on_host(FORMATS[name](Structure(src, dst, 150, 150), CPU))
    with far_device() as traffic:
        moved = src.to(FAR), dst.to(FAR)
        traffic.writes.clear()
        built = FORMATS[name](Structure(*moved, 150, 150), FAR)
        assert max(traffic.reads) <= (32 if name == "subgraphs" else 4)
        assert traffic.writes == []
        assert_close(on_host(built), expected)
    assert_close(
        on_host(FORMATS[name](Structure(src.to(DEVICE), dst.to(DEVICE), 150, 150), torch.device(DEVICE))), expected
    )


@pytest.mark.parametrize("seed", range(6))
def test_grouping_equals_the_counting_sort(seed):
    torch.manual_seed(seed)
    graph = Structure(torch.randint(9, (7 * seed**2,)), torch.randint(30, (7 * seed**2,)), 11, 31)
    for side in SIDES:
        for ours, theirs in zip(graph.grouped(side, torch.device(DEVICE)), graph.adjacency(side), strict=True):
            assert ours.dtype == torch.int32
            assert ours.tolist() == theirs[: len(ours)].tolist()


@interpreted
@pytest.mark.parametrize("hub", [0, 60])
def test_a_step_on_a_new_graph_waits_for_a_few_numbers_and_the_next_for_none(hub):
    (src, dst), x = ends(hub), torch.randn(150, 4)
    with far_device() as traffic:
        graph, far = gnnopt.Graph(src.to(FAR), dst.to(FAR), 150), x.to(FAR).requires_grad_()
        traffic.writes.clear()
        for _ in range(2):
            y = gnnopt.ops.spmm(graph, far, backend="triton")
            (gradient,) = torch.autograd.grad(y, far, far.detach())
            assert (traffic.reads, traffic.writes) == ([4, 4, 4], [])
        sums = [torch.zeros_like(x).index_add(0, a, x[b]) for a, b in ((dst, src), (src, dst))]
        assert_close([y.cpu(), gradient.cpu()], sums)


@interpreted
def test_a_graph_on_the_host_sends_only_its_ids():
    graph = gnnopt.Graph(*ends(), 150)
    with far_device() as traffic:
        x = torch.ones(150, 4, device=FAR, requires_grad=True)
        gnnopt.ops.spmm(graph, x, backend="triton").sum().backward()
    assert traffic.writes == [graph.num_edges] * 2


@pytest.mark.parametrize(
    ("src", "dst", "error", "message"),
    [
        ([0, 3], [0, 1], IdOutOfRange, r"src\[1\] is node id 3"),
        ([0, 1], [5, 1], IdOutOfRange, r"dst\[0\] is node id 5"),
        ([0, 1], [1, -1], IdOutOfRange, "node id -1"),
        ([2**32, 1], [1, 1], IdOutOfRange, "node id 4294967296"),
        ([0, 1], [1], ValueError, "2 ids but dst has 1"),
        ([0.0], [1.0], TypeError, "must hold integers"),
    ],
)
def test_bad_ids_on_a_device_raise_as_on_the_host(src, dst, error, message, monkeypatch):
    numpy = torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, force=False: numpy(x.cpu()))
    with far_device(), pytest.raises(error, match=message):
        Structure(torch.tensor(src).to(FAR), torch.tensor(dst).to(FAR), 3, 5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_on_a_device_are_copied_and_pickle_as_the_hosts_do(dtype):
    src, dst = (x.to(dtype) for x in ends())
    with far_device():
        given = src.to(FAR)
        graph = Structure(given, dst.to(FAR), 150, 150)
        given.fill_(10**6)
        assert np.array_equal(graph.ends["src"], src)
        assert pickle.dumps(graph) == pickle.dumps(Structure(src, dst, 150, 150))
