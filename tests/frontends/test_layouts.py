"""Neighbour tables, and edges on an axis other than the first."""

import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, randn
from torch import nn

import gnnopt

K, W = 4, 6


def table(nodes=11):
    return randn(nodes, W), torch.randint(nodes, (nodes, K))


def clouds(count=3):
    return randn(count, 7, W), torch.randint(7, (count, 7, K))


def batched(nodes=9):
    return randn(2, nodes, W), torch.randint(nodes, (2, 3 * nodes))


def by_pair(x, ids):
    return x[torch.arange(len(x))[:, None, None], ids]


def by_offset(x, ids):
    b, n, c = x.shape
    flat = (ids + torch.arange(b).view(-1, 1, 1) * n).view(-1)
    return x.reshape(b * n, -1)[flat, :].view(b, n, K, c)


def by_gather(x, ids):
    return x[:, None].expand(-1, x.shape[1], -1, -1).gather(2, ids[..., None].expand(-1, -1, -1, W))


def by_flat_gather(x, ids):
    return x.gather(1, ids.view(len(x), -1, 1).repeat(1, 1, W)).view(len(x), -1, K, W)


def edge_conv(pick):
    def forward(self, x, ids):
        other, own = pick(x, ids), x.unsqueeze(2).repeat(1, 1, K, 1)
        return self.net(torch.cat((other - own, own), 3).permute(0, 3, 1, 2).contiguous()).max(-1)[0]

    return Plain(forward, net=nn.Sequential(nn.Conv2d(2 * W, 8, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)))


def attention(self, x, ids):
    scores = torch.einsum("nc,nkc->nk", self.q(x), x[ids]).softmax(1)
    return torch.bmm(scores[:, None], x[ids]).squeeze(1)


def heads(self, x, ids):
    keys = self.q(x)[ids].view(len(x), K, 2, 3).transpose(1, 2)
    return ((x.view(-1, 2, 1, 3) @ keys.mT).softmax(-1) @ keys).flatten(1)


def crystal(self, x, ids):
    both = torch.cat([x.unsqueeze(1).expand(-1, K, -1), x[ids, :]], 2)
    gate, core = self.norm(self.lin(both).view(-1, 2 * W)).view(len(x), K, 2 * W).chunk(2, dim=2)
    return (gate.sigmoid() * F.softplus(core)).sum(1)


def over_a_batch(self, x, index):
    messages = self.lin(torch.cat([x[:, index[0]], x[:, index[1]]], -1)).relu()
    return torch.zeros_like(x).index_add(1, index[1], messages)


def channels_first(self, x, index):
    x = x.transpose(1, 2)
    return torch.zeros_like(x).index_add(2, index[1], self.conv(x.index_select(2, index[0])).tanh())


CASES = {
    **{
        name: (lambda name=name: Plain(lambda self, x, ids: getattr(x[ids].tanh(), name)(1)), table)
        for name in ("sum", "mean", "amax", "amin")
    },
    "max": (lambda: Plain(lambda self, x, ids: (x[ids] - x[:, None]).max(1, keepdim=True).values), table),
    "tied max": (lambda: Plain(lambda self, x, ids: (x - x.detach())[ids].max(1)[0]), table),
    "negative ids": (lambda: Plain(lambda self, x, ids: x[ids - len(x)].exp().sum((1, 2))), table),
    "embedding": (lambda: Plain(lambda self, x, ids: F.embedding(ids, x).sin().mean(1)), table),
    "attention": (lambda: Plain(attention, q=nn.Linear(W, W)), table),
    "heads": (lambda: Plain(heads, q=nn.Linear(W, W)), table),
    "crystal": (lambda: Plain(crystal, lin=nn.Linear(2 * W, 2 * W), norm=nn.BatchNorm1d(2 * W).eval()), table),
    **{
        pick.__name__: (lambda pick=pick: edge_conv(pick).eval(), clouds)
        for pick in (by_pair, by_offset, by_gather, by_flat_gather)
    },
    "a batch of features": (lambda: Plain(over_a_batch, lin=nn.Linear(2 * W, W)), batched),
    "channels first": (lambda: Plain(channels_first, conv=nn.Conv1d(W, W, 1)), batched),
    "PyG on a batch": (lambda: pyg.GCNConv(W, W).double(), batched),
}


@pytest.mark.parametrize("name", CASES)
def test_no_edge_value_reaches_memory(name, work):
    build, inputs = CASES[name]
    model = build()
    compiled = assert_matches(model, *inputs())
    for count in (5, 8):
        assert_matches(model, *inputs(count), compiled=compiled)
    # An axis other than the first is taken for a width until it changes.
    assert work.count("capture") == 1 + (inputs is batched)
    report = gnnopt.explain(model, *inputs())
    assert report.kernels and not [x for x in report.materialised if x.shape[1:] >= (W,)]


@pytest.mark.parametrize("pick", [by_pair, by_offset, by_gather, by_flat_gather])
def test_clouds_of_new_sizes_are_captured_only_once_more(pick, work):
    model = edge_conv(pick).eval()
    compiled = gnnopt.compile(model, strict=True)
    for points in (7, 9, 12, 10):
        assert_matches(model, randn(3, points, W), torch.randint(points, (3, points, K)), compiled=compiled)
    assert work.count("capture") == 2


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x[None].expand(len(ids), -1, -1).gather(1, ids[..., None].expand(-1, -1, x.shape[1])),
    ],
)
def test_a_width_that_changes_is_still_fused(pick):
    model = Plain(lambda self, x, ids: pick(x, ids).tanh().sum(1))
    compiled = gnnopt.compile(model, strict=True)
    for width in (3, 5, 6):
        x, ids = randn(11, width), torch.randint(11, (11, K))
        assert_matches(model, x, ids, compiled=compiled)
        with torch.profiler.profile() as run:
            compiled(x, ids)
        assert not {"aten::index", "aten::gather", "aten::index_select"} & {event.name for event in run.events()}


@pytest.mark.parametrize("pick", [by_pair, by_offset])
@pytest.mark.parametrize("count", [1, 3])
def test_batch_statistics(pick, count):
    ours, theirs, args = edge_conv(pick), edge_conv(pick), clouds(count)
    theirs.load_state_dict(ours.state_dict())
    compiled = gnnopt.compile(ours, strict=True)
    for _ in range(2):
        a, b = compiled(*args), theirs(*args)
        assert_close(*([y, *torch.autograd.grad(y.sin().sum(), args[0])] for y in (a, b)))
    assert a.stride() == b.stride()
    assert_close(ours.buffers(), theirs.buffers())


def test_on_triton():
    assert_matches_on_triton(edge_conv(by_pair).eval(), *clouds(2))
    assert_matches_on_triton(Plain(attention, q=nn.Linear(W, W)), *table())


def test_dropout_after_a_table_keeps_eagers_mask():
    assert_matches(Plain(lambda self, x, ids: F.dropout(by_pair(x, ids).sum(2).transpose(1, 2))), *clouds())


def test_nan_passes_through_a_maximum():
    x, ids = table()
    with torch.no_grad():
        x[3, 1] = torch.nan
        assert_matches(Plain(lambda self, x, ids: x[ids].max(1)[0]), x, ids)


def test_an_id_out_of_range_never_reads_another_cloud():
    (x, ids), compiled = clouds(), gnnopt.compile(Plain(lambda self, x, ids: by_pair(x, ids).sum(2)))
    ids[0, 0, 0] = 7
    with pytest.raises(IndexError, match="7 is out of range"):
        compiled(x, ids)


def random_step(rng, y):
    """Something that may be done to a tensor shaped like `y`."""
    a, b = (rng.randrange(y.dim()) for _ in range(2))
    order, keep = rng.sample(range(y.dim()), y.dim()), rng.random() < 0.5 or y.dim() < 3
    weight = torch.randn(y.shape[-1], 3, dtype=y.dtype)
    return rng.choice(
        [
            lambda y: y.permute(order),
            lambda y: y.transpose(a, b).contiguous(),
            lambda y: y.flatten(min(a, b), max(a, b)),
            lambda y: y.unsqueeze(a),
            lambda y: y.tanh() * y.mean(a, keepdim=True),
            lambda y: y.sum((a,) if a == b or not keep else (a, b), keepdim=keep),
            lambda y: y.max(a, keepdim=keep).values,
            lambda y: y.softmax(a),
            lambda y: y.log_softmax(a),
            lambda y: torch.cat([y, y.sin()], a),
            lambda y: torch.stack([y, y.cos()], a),
            lambda y: y.narrow(a, 0, 1) + y,
            lambda y: y.select(a, 0).unsqueeze(0),
            lambda y: y.chunk(2, a)[0],
            lambda y: y @ weight,
            lambda y: (y * y + 1).norm(dim=a, keepdim=keep),
            lambda y: y.cumsum(a),
            lambda y: y @ y.unsqueeze(0).mT.squeeze(0) if y.dim() > 1 else y,
            lambda y: y.expand(2, *y.shape) + 1,
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_work_on_a_table(seed):
    torch.manual_seed(seed)
    rng, steps = random.Random(seed), []
    pick, args = rng.choice(
        [
            (lambda x, ids: x[ids], table()),
            (lambda x, index: x[:, index[0]], batched()),
            *((pick, clouds(rng.choice([1, 2, 3]))) for pick in (by_pair, by_offset, by_gather, by_flat_gather)),
        ]
    )
    y = pick(*args)
    while len(steps) < 6 and y.numel() < 5000:
        steps.append(random_step(rng, y))
        y = steps[-1](y)

    def forward(self, *args):
        y = pick(*args)
        for step in steps:
            y = step(y)
        return y

    assert_matches(Plain(forward), *args, backend="reference")


def _total(messages, ids, like):
    return torch.zeros_like(like).index_add(0, ids, messages)


def reverse_bonds(self, x, index, other):
    """Chemprop's messages between directed bonds."""
    bonds = x[index[0]]
    for _ in range(2):
        bonds = ((_total(bonds, index[1], x)[index[0]] - bonds[other[0, : len(bonds)] % len(bonds)]) @ self.w).tanh()
    return _total(bonds, index[1], x)


def triplets(self, x, index, other):
    """DimeNet's, from bond to bond."""
    bonds, ends = (x[index[0]] * x[index[1]]) @ self.w, other % index.shape[1]
    return _total(_total(bonds[ends[0]].sin(), ends[1], bonds), index[1], x)


def masked_edges(self, x, index, other):
    src, dst = index[:, index[0] < index[1]]
    return _total(x[src] @ self.w, dst, x) * (x.shape[0] * 2)


@pytest.mark.parametrize("forward", [reverse_bonds, triplets, masked_edges])
def test_messages_between_edges_and_on_subsets(forward, work):
    def arguments(nodes, edges):
        return randn(nodes, 4), torch.randint(nodes, (2, edges)), torch.randint(1000, (2, 3 * edges))

    model = Plain(forward, w=(4, 4))
    assert_matches(model, *arguments(31, 77), compiled=assert_matches(model, *arguments(20, 50)))
    assert work.count("capture") == 1 and gnnopt.explain(model, *arguments(20, 50)).kernels


def test_a_reverse_bond_is_gathered_in_the_kernel_that_takes_the_product():
    def forward(self, x, index, reverse):
        bonds = (x[index[0]] * x[index[1]]).tanh()
        return _total(((_total(bonds, index[1], x)[index[0]] - bonds[reverse]) @ self.w).tanh(), index[1], x)

    model, args = Plain(forward, w=(32, 32)), (randn(600, 32), torch.randint(600, (2, 5000)), torch.randperm(5000))
    assert_matches(model, *args)
    with torch.no_grad():
        report = gnnopt.explain(model, *args)
    assert len(report.kernels) == 2
    assert not any("distribute" in x.rule for x in report.rewrites)
