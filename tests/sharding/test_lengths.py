"""A whole input means the same when it happens to be as long as the nodes, the edges, or one rank's share."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Plain, assert_close, randn
from sharded_cases import GRAPHS, added_up, gradients, mlp, pair, random_edges, total

import gnnopt

SHAPES = GRAPHS | {"as many nodes as edges": lambda: (random_edges(30, 30), 30)}


def score(h, src, dst):
    return (h[src] * h[dst]).sum(1)


def one_loss(self, h, index, pairs):
    labels = torch.cat([torch.ones(index.shape[1]), torch.zeros(pairs.shape[1])]).double()
    return F.binary_cross_entropy_with_logits(torch.cat([score(h, *index), score(h, *pairs)]), labels)


ANY_LENGTH = {
    "pairs": ("p", "", lambda self, h, i, p: score(h, *p) + self.two(torch.cat([h[p[0]], h[p[1]]], 1))[:, 0]),
    "another graph": ("p", "nodes", lambda self, h, i, p: total(self.one(h[p[0]] - h[p[1]]), p[1], h)),
    "queries": ("v", "nodes", lambda self, h, i, v: F.linear(h, v).softmax(1) @ v),
    "clusters": ("cv", "", lambda self, h, i, c, v: (total(h, c, v) + v).cumsum(0)),
}
FOR_EACH_EDGE = {
    "ranked pairs": ("p", "", lambda self, h, i, p: F.logsigmoid(score(h, *i) - score(h, *p)).mean()),
    "other tails": ("p", "edges", lambda self, h, i, p: self.two(torch.cat([h[i[0]], h[p[1]]], 1))),
    "one loss": ("p", "", one_loss),
}
"""The letters of the further arguments, the result's rows, and the model after one round of messages."""


def compare(name, graph, lengths):
    (letters, unit, head), (index, nodes) = (ANY_LENGTH | FOR_EACH_EDGE)[name], SHAPES[graph]()
    s, x = gnnopt.shard(index, num_nodes=nodes), randn(nodes, 3)
    counts = {"nodes": nodes, "edges": index.shape[1], "share": s.graph._part.lengths["nodes"][0], "other": 57}

    def forward(self, x, index, *others):
        return head(self, total(x[index[0]].sin(), index[1], x), index, *others)

    eager, compiled = pair(Plain(forward, one=mlp(3, 2, 2), two=mlp(6, 8, 2)))
    for count in map(counts.get, lengths):
        given = {"p": torch.randint(nodes, (2, count)), "v": randn(count, 3), "c": torch.zeros(nodes).long()}
        ours = compiled(x[s.nodes], s.graph, *((given | {"c": given["c"][s.nodes]})[k] for k in letters))
        theirs, rows = eager(x, index, *map(given.get, letters)), getattr(s, unit, ...)
        assert_close([ours], [theirs[rows]])
        seed = torch.randn_like(theirs)
        found = added_up(gradients([ours], [seed[rows]], [x, *compiled.parameters()]))
        assert_close(found, gradients([theirs], [seed], [x, *eager.parameters()]))


@pytest.mark.parametrize("name", ANY_LENGTH)
def test_a_length_that_agrees_by_chance_changes_nothing(ranks, name):
    ranks.run(2, compare, name, "random", ["edges", "nodes", "share", "other"])


@pytest.mark.parametrize("name", FOR_EACH_EDGE)
def test_one_negative_for_each_edge(ranks, name):
    ranks.run(2, compare, name, "random", ["edges"])


@pytest.mark.parametrize("graph", ["ring", "as many nodes as edges"])
def test_as_many_pairs_as_nodes_and_edges(ranks, graph):
    ranks.run(2, compare, "pairs", graph, ["edges"])


def drawn_in_the_model():
    def forward(x, index):
        tails = torch.randint_like(index[1], len(x)), torch.randint(len(x), (index.shape[1],))
        return [(score(x, index[0], tail), tail) for tail in tails]

    index, nodes = GRAPHS["random"]()
    s, x = gnnopt.shard(index, num_nodes=nodes), randn(nodes, 3)
    for scores, tails in gnnopt.compile(forward, backend="reference", strict=True)(x[s.nodes], s.graph):
        assert_close([scores], [score(x, index[0, s.edges], tails)])


def test_negatives_that_the_model_draws(ranks):
    ranks.run(2, drawn_in_the_model)


def test_a_single_rank_takes_no_input_for_its_nodes(ranks):
    ranks.run(1, compare, "queries", "random", ["nodes"])
