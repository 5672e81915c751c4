"""What crosses between ranks, and when."""

import pytest
import torch
from helpers import Plain, randn
from sharded_cases import GRAPHS, pair, total
from torch import nn

import gnnopt
from gnnopt.sharding.ranks import Ranks

LAYERS = {
    "a narrowing product's result": (lambda self, x, i: total(self.narrow(x[i[0]]), i[1], x), [2]),
    "a widening product's operand": (lambda self, x, i: total(self.widen(x[i[0]]).relu(), i[1], x), [6]),
    "one value for all its uses": (
        lambda self, x, i: total((x[i[0]] * x[i[1]]).sum(1, True) * self.widen(x)[i[0]], i[1], x) + x[i[0]].sum(),
        [6],
    ),
    "nothing for what the graph decides": (
        lambda self, x, i: total(x[i[1]] * total(torch.ones(i.shape[1], 1), i[1], x)[i[0]], i[1], x),
        [],
    ),
}


def exchanges(name):
    _, compiled = pair(Plain(LAYERS[name][0], narrow=nn.Linear(6, 2), widen=nn.Linear(6, 9)))
    index, nodes = GRAPHS["random"]()
    s = gnnopt.shard(index, num_nodes=nodes)
    report = gnnopt.explain(compiled, randn(nodes, 6)[s.nodes], s.graph)
    src, dst = (torch.isin(ids, s.nodes) for ids in index)
    rows = len(index[0, src & ~dst].unique())
    assert all(x.where.startswith(__file__) for x in report.exchanges)
    return [x.bytes / (8 * rows) for x in report.exchanges if x.what == "halo rows"]


@pytest.mark.parametrize("name", LAYERS)
def test_the_narrowest_value_crosses_once(ranks, name):
    assert ranks.run(2, exchanges, name) == [LAYERS[name][1]] * 2


def events():
    _, compiled = pair(Plain(lambda self, x, i: total(self.widen(x)[i[0]].relu(), i[1], x), widen=nn.Linear(6, 9)))
    index, nodes = GRAPHS["random"]()
    s, log, swap = gnnopt.shard(index, num_nodes=nodes), [], Ranks.swap
    x = randn(nodes, 6)[s.nodes]
    compiled(x, s.graph)

    def logged(*args):
        wait = swap(*args)
        log.append("send")
        return lambda: (log.append("wait"), wait())[1]

    class Products(gnnopt.compat.state.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__ and any(len(s.nodes) in y.shape for y in args) and log[-1:] != ["own rows"]:
                log.append("own rows")
            return func(*args, **(kwargs or {}))

    with pytest.MonkeyPatch.context() as patch, Products():
        patch.setattr(Ranks, "swap", logged)
        compiled(x, s.graph).sum().backward()
    return log


def test_a_ranks_own_rows_are_worked_on_while_the_halo_travels_each_way(ranks):
    assert ranks.run(2, events) == [["send", "own rows", "wait"] * 2] * 2
