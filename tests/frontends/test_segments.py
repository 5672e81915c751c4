"""Offsets, segment reductions, PyG's wrapped ids, and the extensions where they are installed."""

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, gather_and_sum, randn
from torch_geometric import EdgeIndex, Index
from torch_geometric.utils import softmax, to_dense_batch

import gnnopt


def segments(*lengths):
    lengths = torch.tensor(lengths or (3, 0, 5, 1, 4))
    return randn(int(lengths.sum()), 3), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def assert_whole(model, first, second, work):
    assert_matches(model, *second, compiled=assert_matches(model, *first))
    assert work.count("capture") == 1
    report = gnnopt.explain(model, *first)
    assert report.kernels and not report.breaks
    return report


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("by", ["offsets", "lengths"])
def test_segment_reduce(reduce, by, work):
    def forward(self, x, ptr):
        return torch.segment_reduce(x.sin(), reduce, **{by: ptr if by == "offsets" else ptr.diff()})

    assert_whole(Plain(forward), segments(), segments(2, 7, 2), work)


def test_offsets_that_leave_rows_out_are_left_to_torch():
    model, (x, ptr) = Plain(lambda self, x, ptr: torch.segment_reduce(x, "sum", offsets=ptr)), segments()
    with torch.no_grad():
        assert_matches(model, x, ptr[1:-1], compiled=assert_matches(model, x, ptr), strict=False)


def attention(self, x, ptr, index):
    weights = softmax(x[index[0]] * x[index[1]], ptr=ptr)
    return torch.zeros_like(x).index_add(0, index[1], weights * x[index[0]])


def sorted_edges(*lengths):
    _, ptr = segments(*lengths)
    dst = torch.repeat_interleave(ptr.diff())
    return randn(len(ptr) - 1, 3), ptr, torch.stack([torch.randint(len(ptr) - 1, dst.shape), dst])


def test_offsets_and_the_ids_that_agree_with_them_are_one_end(work):
    model = Plain(attention)
    assert not assert_whole(model, sorted_edges(), sorted_edges(2, 7, 2), work).materialised
    (x, ptr, index), compiled = sorted_edges(), assert_matches(model, *sorted_edges())
    assert_matches(model, x, ptr, index.flip(1), compiled=compiled)


def test_on_triton():
    assert_matches_on_triton(Plain(attention), *sorted_edges())


def test_a_padded_batch_and_attention_over_it(work):
    def forward(self, x, batch):
        padded, mask = to_dense_batch(x, batch)
        return pyg.global_add_pool(self.attend(padded, padded, padded, key_padding_mask=~mask)[0][mask], batch)

    first, second = ((x, torch.repeat_interleave(ptr.diff())) for x, ptr in (segments(3, 5, 2), segments(4, 9, 6, 2)))
    assert_whole(Plain(forward, attend=torch.nn.MultiheadAttention(3, 1, batch_first=True)), first, second, work)


def test_an_operator_with_out(work):
    def forward(self, x, index):
        h = x.new_empty(len(x), 6)
        torch.mul(x, 2, out=h[:, :3])
        values, _ = torch.sort(x, 1, out=(h[:, 3:], torch.empty(x.shape, dtype=torch.int64)))
        return gather_and_sum(h, index), values

    with torch.no_grad():
        assert_whole(Plain(forward), sorted_edges()[::2], sorted_edges(2, 7, 2)[::2], work)


def wrapped(nodes=9, edges=30, order="col"):
    index = EdgeIndex(torch.randint(nodes, (2, edges)), sparse_size=(nodes, nodes))
    return randn(nodes, 3, dtype=torch.float32), index.sort_by(order)[0] if order else index


@pytest.mark.parametrize("order", ["row", "col", None])
@pytest.mark.parametrize("layer", [pyg.GCNConv, pyg.SAGEConv, pyg.GATConv, pyg.GraphConv])
def test_edge_index(layer, order, work):
    model = layer(3, 4)
    compiled = gnnopt.compile(model, strict=True)
    for sizes in ((9, 30), (14, 50), (6, 21)):
        assert_matches(model, *wrapped(*sizes, order), compiled=compiled)
    assert work.count("capture") == 1
    report = gnnopt.explain(model, *wrapped(order=order))
    assert report.kernels and not report.breaks


def test_what_wrapped_ids_know_is_kept():
    def forward(self, x, index):
        rows, flipped = index[0], index.flip(0)
        return pyg.aggr.SumAggregation()(x[index[1]], rows), rows, flipped, index, index.get_sparse_size()

    x, index = wrapped(order="row")
    index.sparse_resize_(12, None)
    y, rows, flipped, same, size = gnnopt.compile(Plain(forward), strict=True)(x, index)
    assert len(y) == len(Plain(forward)(x, index)[0]) and same is index and size == index.sparse_size() == (12, 9)
    assert type(rows) is Index and (rows.dim_size, rows.is_sorted) == (12, True)
    assert type(flipped) is EdgeIndex and flipped.is_sorted_by_col and flipped.tolist() == index.tolist()[::-1]


def test_wrapped_ids_made_inside_or_changed_in_place():
    def forward(self, x, index):
        index += 1
        made = EdgeIndex(index.as_tensor()[:, index[0].argsort()], sort_order="row", sparse_size=(len(x), len(x)))
        return made.matmul(x, reduce="mean")

    x, ours = torch.randn(10, 3), wrapped()[1]
    theirs = ours.clone()
    assert_close([gnnopt.compile(Plain(forward), strict=True)(x, ours)], [Plain(forward)(x, theirs)])
    assert ours.tolist() == theirs.tolist() and ours.sparse_size() == (10, 10)


def test_an_operators_first_use_is_no_break(work, monkeypatch):
    monkeypatch.delitem(vars(torch.ops.aten), "segment_reduce", raising=False)
    model = Plain(lambda self, x, ptr: torch.ops.aten.segment_reduce.default(x.sin(), "sum", offsets=ptr))
    assert_whole(model, segments(), segments(2, 7, 2), work)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_torch_scatter(reduce, work):
    package = pytest.importorskip("torch_scatter")

    def forward(self, x, ptr, index):
        messages = package.gather_csr(x, ptr) * x[index[0]] + package.gather_coo(x, index[1])
        return (
            getattr(package, f"scatter_{reduce}")(messages, index[0], 0, dim_size=len(x)),
            getattr(package, f"segment_{reduce}_csr")(messages, ptr),
            getattr(package, f"segment_{reduce}_coo")(messages, index[1]),
        )

    assert_whole(Plain(forward), sorted_edges(), sorted_edges(2, 7, 2), work)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_torch_sparse(reduce):
    package = pytest.importorskip("torch_sparse")
    x, _, index = sorted_edges()
    adjacency = package.SparseTensor(row=index[1], col=index[0], sparse_sizes=(5, 5))
    model = Plain(lambda self, a, w, x: package.matmul(a.set_value(w, layout="coo"), x, reduce))
    assert_matches(model, adjacency, randn(13), x)
    assert gnnopt.explain(model, adjacency, randn(13), x).kernels
