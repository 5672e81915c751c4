"""Outputs and gradients on shards are those of one eager process."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import test_random_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Layer, Plain, assert_close, needs_dgl, propagate, randn
from sharded_cases import (
    GRAPHS,
    OF_DGL,
    OTHERS,
    TARGETS,
    added_up,
    compare,
    compare_by_length,
    mlp,
    pair,
    setting,
    total,
    with_halo_padding,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import gnnopt
from gnnopt.graph import allocation
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.sharding import collectives


@pytest.mark.parametrize("name", TARGETS)
def test_on_four_three_and_two_ranks(ranks, name):
    for size in (4, 3, 2):
        ranks.run(size, compare, name, "random", 1, size < 4)


@pytest.mark.parametrize("name", [*OF_DGL, *OTHERS])
def test_other_ways_of_writing_a_model(ranks, name):
    if name in OF_DGL:
        needs_dgl()
    ranks.run(2, compare, name)


def test_kernels_serve_ranks_without_nodes_edges_or_halo(ranks):
    for again, graph in enumerate(GRAPHS):
        ranks.run(3, compare, "edge weights", graph, 1, bool(again), {"backend": "cpu"})


@pytest.mark.parametrize("graph", ["ranks without nodes", "ranks without edges"])
def test_totals_over_ranks_that_have_no_rows(ranks, graph):
    ranks.run(3, compare, "statistics", graph)


def test_one_rank(ranks):
    ranks.run(1, compare, "gcn with batch norm")


def test_gradients_of_the_third_order(ranks):
    ranks.run(2, compare, "both kinds of exchange", "random", 3)


def test_without_passes(ranks):
    ranks.run(2, compare, "mesh", "random", 1, False, {"passes": ()})


def random_model(seed, backend="reference"):
    torch.manual_seed(seed)
    model, width, rng = test_random_models.build(seed)
    model.dropout, args = 0, test_random_models.arguments(rng, width, 60, 190)
    with with_halo_padding() if seed % 2 else nullcontext():
        compare_by_length(model, args, args[2], 60, backend=backend)


@pytest.mark.parametrize("seed", test_random_models.SEEDS[: None if "GNNOPT_MODELS" in os.environ else 4])
def test_random_model(ranks, seed):
    ranks.run(2, random_model, seed)


def with_small_halo(name, *args):
    """Returns whether it had halo padding, and how often the halo was put in the room after a rank's rows."""
    with (
        with_halo_padding(),
        mock.patch.object(collectives._Own, "apply", wraps=collectives._Own.apply) as own,
        mock.patch.object(allocation.ROOMY, "discard", wraps=allocation.ROOMY.discard) as taken,
    ):
        compare(name, *args)
    return own.called, taken.called


def test_a_value_that_both_ends_read_is_padded_to_the_halo(ranks):
    assert ranks.run(2, with_small_halo, "both ends", "random", 2, False, {"backend": "cpu"}) == [(True, True)] * 2
    assert not ranks.run(2, with_small_halo, "edge weights")[0][0]


def on_subgraphs():
    eager, compiled = pair(Plain(lambda self, x, i: total(self.f(x[i[0]] * x[i[1]]), i[1], x), f=mlp(3, 300, 300)))
    index, x, s = setting()
    assert any(
        rewrite.kind is RewriteKind.SUBGRAPHS for rewrite in gnnopt.explain(compiled, x[s.nodes], s.graph).rewrites
    )
    ours, theirs = compiled(x[s.nodes], s.graph), eager(x, index)
    assert_close([ours], [theirs[s.nodes]])
    assert_close(added_up(torch.autograd.grad(ours.sum(), x)), torch.autograd.grad(theirs.sum(), x))


def test_an_edge_mlp_runs_on_subgraphs_of_a_shard(ranks):
    ranks.run(2, on_subgraphs)


def train_under_ddp():
    """The second step meets the edges and weights that the layer kept from the first."""
    network = Plain(
        lambda self, data: self.norm(self.conv(data.x, data.edge_index)),
        conv=pyg.GCNConv(3, 4, cached=True),
        norm=nn.BatchNorm1d(4),
    )
    (eager, compiled), (index, x, s), target = pair(network), setting(), randn(41, 4).detach()
    runs = [
        (nn.parallel.DistributedDataParallel(compiled), s.graph, s.nodes, dist.get_world_size()),
        (eager, index, slice(None), 1),
    ]
    for model, graph, rows, scale in runs:
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimiser.zero_grad()
            out = model(Data(x=x.detach()[rows], edge_index=graph))
            (F.mse_loss(out, target[rows], reduction="sum") * scale).backward()
            optimiser.step()
    assert_close(compiled.state_dict().values(), eager.state_dict().values())


def test_training_under_ddp(ranks):
    ranks.run(2, train_under_ddp)


class _Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Plain(lambda self, x: total(x[self.index[0]], self.index[1], x))

    def forward(self, x):
        return self.layer(x)

    def centred(self, h):
        return h - h.mean(0)


def without_the_graph_as_an_argument():
    (eager, compiled), (index, x, s) = pair(_Keeper()), setting()
    eager.layer.index, compiled.layer.index = index, s.graph
    ours = compiled(x[s.nodes])
    del compiled.layer.index
    assert_close([compiled.centred(ours)], [eager.centred(eager(x))[s.nodes]])


def test_a_graph_in_an_attribute_and_an_earlier_result_both_make_a_call_sharded(ranks):
    ranks.run(2, without_the_graph_as_an_argument)


def with_features():
    def forward(self, graph):
        return propagate(graph, graph.ndata["h"], lambda e: e.src["x"] * e.data["w"])

    graph = gnnopt.Graph.from_edge_index(*GRAPHS["random"]())
    graph.ndata["h"], graph.edata["w"] = randn(41, 3), randn(200, 1)
    (eager, compiled), s = pair(Layer(forward)), gnnopt.shard(graph)
    assert_close([compiled(s.graph)], [eager(graph)[s.nodes]])


def test_a_graph_brings_its_features(ranks):
    ranks.run(2, with_features)


def random_numbers():
    def forward(x, index):
        on_edges = F.dropout(x[index[0]] * 0 + 1, 0.5)
        return torch.rand_like(x), torch.rand(4), on_edges, total(on_edges, index[1], x)

    _, x, s = setting()
    own, whole, on_edges, sums = gnnopt.compile(forward, backend="reference")(x[s.nodes], s.graph)
    assert on_edges.sum() == sums.sum()
    return own[0].tolist(), on_edges[:20].tolist(), whole.tolist(), torch.rand(1).item()


def test_ranks_draw_apart_for_their_rows_and_alike_for_the_rest(ranks):
    first, second = ranks.run(2, random_numbers)
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True]


def checkpointed():
    def forward(x, index):
        return checkpoint(lambda h: total(h[index[0]].sin(), index[1], h), x, use_reentrant=False)

    index, x, s = setting()
    with pytest.warns(gnnopt.FallbackWarning, match="a checkpoint cannot span ranks"):
        ours = gnnopt.compile(forward, backend="reference")(x[s.nodes], s.graph)
    assert_close([ours], [forward(x, index)[s.nodes]])


def test_a_checkpoint_is_compiled_with_the_rest(ranks):
    ranks.run(2, checkpointed)
