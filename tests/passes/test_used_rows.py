"""Only the rows that are used: selections go back through the layers, and padding is skipped."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, dglnn, graph_of, randn, results
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import to_dense_batch

import gnnopt


@pytest.fixture(autouse=True)
def on_small_graphs(monkeypatch):
    monkeypatch.setattr("gnnopt.passes.used_rows.MIN_NUMBERS", 0)


def arguments(nodes=200, edges=400, seeds=4):
    return randn(nodes, 6), torch.randint(nodes, (2, edges)), torch.randint(nodes, (seeds,))


def is_pruned(model, args, words="only the rows"):
    return any(words in x.rule for x in gnnopt.explain(model, *args).rewrites)


def selected(select, net):
    return Plain(lambda self, x, index, ids: select(self.net(x, index), ids), net=net)


SELECTIONS = {
    "a slice": lambda y, ids: y[:5],
    "a slice of varying length": lambda y, ids: y[: len(ids)].log_softmax(1),
    "a slice from the end": lambda y, ids: y[-9::2],
    "the first of a split": lambda y, ids: y.split([len(ids), len(y) - len(ids)])[0],
    "two pieces of a split": lambda y, ids: torch.sub(*y.split([len(y) - 2 * len(ids), len(ids), len(ids)])[1:]),
    "ids": lambda y, ids: y[ids],
    "a mask": lambda y, ids: y[torch.zeros(len(y), dtype=torch.bool).index_fill(0, ids, True)],
    "two selections": lambda y, ids: (y[ids].tanh(), y[:2]),
    "pairs of nodes": lambda y, ids: (y[ids] * y[ids.flip(0) // 2]).sum(1),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_prune_and_keep_eagers_masks(name, work):
    model, args = selected(SELECTIONS[name], pyg.GraphSAGE(6, 7, 3, 5, dropout=0.5)), arguments()
    compiled = assert_matches(model, *args)
    assert_matches(model, *arguments(90, 700, 30), compiled=compiled)
    assert work.count("capture") == 1 and is_pruned(model, args)


@pytest.mark.parametrize("net", [pyg.GCN, pyg.GAT, pyg.GIN, pyg.EdgeCNN])
def test_other_layers(net):
    model, args = selected(SELECTIONS["ids"], net(6, 8, 2, jk="cat")), arguments()
    assert_matches(model, *args)
    assert is_pruned(model, args)


def test_dgl():
    def forward(self, graph, x, ids):
        return self.second(graph, F.elu(self.first(graph, x).flatten(1)))[ids]

    model = Plain(forward, first=dglnn.GATConv(6, 4, 2), second=dglnn.GraphConv(8, 3))
    x, index, ids = arguments()
    args = graph_of(*index, 200).add_self_loop(), x, ids
    assert_matches(model, *args)
    assert is_pruned(model, args)


def test_the_generator_moves_on_as_in_eager():
    model, args = selected(SELECTIONS["ids"], pyg.GraphSAGE(6, 70, 3, dropout=0.3)), arguments()
    states = []
    for function in (model, gnnopt.compile(model)):
        torch.manual_seed(1)
        function(*args)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_seeds_with_no_edges_and_ids_out_of_range():
    model = selected(SELECTIONS["ids"], pyg.GraphSAGE(6, 7, 2, dropout=0.5))
    compiled, (x, index, ids) = assert_matches(model, *arguments()), arguments()
    assert_matches(model, x, index // 2, ids // 2 + 100, compiled=compiled)
    with pytest.raises(IndexError, match="200 is out of range"):
        compiled(x, index, ids.index_fill(0, torch.tensor(1), 200))


@pytest.mark.parametrize(
    ("select", "options", "seeds"),
    [
        (lambda y, ids: torch.cat(y.split([4, len(y) - 4])[::-1]), {}, 4),
        (lambda y, ids: (y[ids], y), {}, 4),
        (SELECTIONS["ids"], {}, 900),
        (lambda y, ids: (y - y.mean(0))[ids], {}, 4),
    ],
)
def test_nothing_is_pruned_where_most_rows_are_needed(select, options, seeds):
    model, args = selected(select, pyg.GraphSAGE(6, 7, 2, **options)), arguments(seeds=seeds)
    assert_matches(model, *args)
    assert not is_pruned(model, args)


def test_batch_norm_sees_all_rows():
    model, args = selected(SELECTIONS["ids"], pyg.GraphSAGE(6, 7, 3, norm="batch_norm")), arguments()
    compiled = gnnopt.compile(copy.deepcopy(model), strict=True)
    assert_close([*results(compiled, args), *compiled.buffers()], [*results(model, args), *model.buffers()])


@pytest.mark.usefixtures("kernels_at_any_size")
def test_on_triton():
    assert_matches_on_triton(selected(SELECTIONS["ids"], pyg.GraphSAGE(6, 7, 2)), *arguments(60, 100))


def batch_of(*sizes):
    batch = torch.repeat_interleave(torch.tensor(sizes))
    return randn(len(batch), 8), torch.randint(len(batch), (2, 50)), batch


def padded(between, **options):
    def forward(self, x, index, batch):
        dense, mask = to_dense_batch(self.conv(x, index), batch, **options)
        return between(self, dense, mask)[mask]

    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    return Plain(forward, conv=pyg.GraphConv(8, 8), attention=attention, fc=nn.Linear(8, 8), norm=nn.LayerNorm(8))


def attend(self, x, mask):
    return self.attention(x, x, x, key_padding_mask=~mask, need_weights=False)[0]


def by_hand(self, x, mask):
    heads = self.fc(x).unflatten(2, (2, 4)).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None], scale=0.3)
    return y.transpose(1, 2).flatten(2)


PADDED = {
    "GPSConv": lambda: pyg.GPSConv(8, pyg.GraphConv(8, 8), heads=2, norm=None).double(),
    "a transformer block": lambda: padded(lambda self, x, mask: self.fc(self.norm(x + attend(self, x, mask))).relu()),
    "heads by hand": lambda: padded(by_hand),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_is_skipped(name, work):
    model, args = PADDED[name](), batch_of(3, 20, 1, 4, 2)
    compiled = assert_matches(model, *args)
    assert_matches(model, *batch_of(7, 7, 6), compiled=compiled)
    assert work.count("capture") == 1 and is_pruned(model, args, "real rows")


@pytest.mark.parametrize(
    "between",
    [
        lambda self, x, mask: self.attention(x, x, x, need_weights=False)[0],
        lambda self, x, mask: attend(self, x, mask | mask.roll(1, 1)),
        lambda self, x, mask: self.fc(x).cumsum(1),
        lambda self, x, mask: self.fc(x) + x[:, :1],
        lambda self, x, mask: self.fc(x).flip(1),
    ],
)
def test_work_that_sees_padding_or_other_places_stays(between):
    model, args = padded(between), batch_of(3, 20, 1, 4, 2)
    assert_matches(model, *args)
    assert not is_pruned(model, args, "real rows")


def test_graphs_of_one_size_keep_torchs_attention():
    assert not is_pruned(padded(attend), batch_of(7, 7, 6), "real rows")


def test_a_later_batch_that_is_cut_short():
    model = padded(attend, max_num_nodes=20)
    assert_matches(model, *batch_of(3, 25, 2), compiled=assert_matches(model, *batch_of(3, 20, 1, 4, 2)))


def test_either_end_of_a_pair_is_wanted_at_no_distance():
    """On a graph so dense that one hop reaches nearly all, only the last layer is pruned."""
    model, args = selected(SELECTIONS["pairs of nodes"], pyg.GCN(6, 8, 2)), arguments(100, 3000)
    assert_matches(model, *args)
    assert is_pruned(model, args, "over 1 hops")
