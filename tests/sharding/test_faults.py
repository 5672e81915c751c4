"""Whatever goes wrong, every rank raises, and none gives a wrong answer."""

import os
import pickle
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import Plain, assert_close, gather_and_sum, line_of
from sharded_cases import GRAPHS, pair, setting
from torch import nn

import gnnopt


def compiled(function):
    return gnnopt.compile(function, backend="reference")


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


class _Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


UNSHARDABLE = {
    "cumsum": lambda x, i: x.cumsum(0),
    "sort": lambda x, i: x.sort(0).values,
    "roll": lambda x, i: x.roll(1, 0),
    "argmax": lambda x, i: x.argmax(0),
    "attention": lambda x, i: (x @ x.T).softmax(1) @ x,
    "distances": lambda x, i: x[:, None] - x[None],
    "reshape": lambda x, i: x.reshape(3, -1),
    "repeat": lambda x, i: x.repeat(2, 1),
    "far ids": lambda x, i: x[(i[0] * 7 + 3) % len(x)],
    "unique": lambda x, i: i.unique(dim=1),
    "item": lambda x, i: x * x.sum().item(),
    "numpy": lambda x, i: torch.from_numpy(x.detach().numpy()),
    "function": lambda x, i: _Twice.apply(x),
    "mask of values": lambda x, i: x[x[:, 0] > 0],
}


def unshardable():
    _, x, s = setting()
    return {name: error_of(compiled(f), x[s.nodes], s.graph) for name, f in UNSHARDABLE.items()}


def test_what_cannot_be_sharded_raises_with_its_line(ranks):
    for errors in ranks.run(2, unshardable):
        for name, function in UNSHARDABLE.items():
            line = f"{__file__}:{function.__code__.co_firstlineno}"
            assert re.fullmatch(f"CaptureError: {re.escape(line)}: .*. This cannot run on a shard", errors[name]), name


def outside_compiled_code():
    _, x, s = setting()
    graph, own = gnnopt.shard(gnnopt.Graph.from_edge_index(*GRAPHS["random"]())).graph, x[s.nodes]
    uses = [
        lambda: gather_and_sum(own, s.graph),
        graph.in_degrees,
        graph.edges,
        lambda: compiled(lambda x: gather_and_sum(x, s.graph))(own),
        lambda: compiled(lambda: graph.in_degrees() + 1)(),
        lambda: gnnopt.ops.bfs(graph, 0),
    ]
    others = [
        lambda: gnnopt.compile(gather_and_sum, check_every=1)(own, s.graph),
        lambda: pickle.dumps(s.graph),
        lambda: gnnopt.shard(s.graph),
        lambda: compiled(lambda x, i, g: gather_and_sum(x, i) * g.in_degrees()[:, None])(own, s.graph, graph),
    ]
    return [[error_of(use) for use in kind] for kind in (uses, others)]


def test_a_shard_never_runs_eagerly(ranks):
    uses, others = ranks.run(2, outside_compiled_code)[0]
    for error in uses:
        assert re.match(r"CaptureError: .*tests.*\.py:\d+: .* outside compiled code", error), error
    for error, cause in zip(others, ["check_every", "cannot be saved", "already a shard", "two graphs"], strict=True):
        assert cause in error


def _scaled(self, x, index):
    return self.linear(gather_and_sum(x, index)) * self.scale


def disagreeing():
    """After each error the group still works."""
    rank, (index, x, s) = dist.get_rank(), setting()
    (eager, model), own = pair(Plain(_scaled, linear=nn.Linear(3, 3), scale=2)), x[s.nodes]
    errors = {
        "edges": error_of(gnnopt.shard, index[:, rank:]),
        "order": error_of(gnnopt.shard, index.roll(rank, 1)),
        "bad graph": error_of(gnnopt.shard, index - 100 * rank),
        "program": error_of(pair(Plain(_scaled, linear=nn.Linear(3, 3), scale=rank + 2))[1], own, s.graph),
        "rows": error_of(model, own[1:], s.graph),
        "width": error_of(pair(Plain(_scaled, linear=nn.Linear(3 + rank, 3), scale=2))[1], own, s.graph),
    }
    assert_close([model(own, s.graph)], [eager(x, index)[s.nodes]])
    first, second = model(own, s.graph), model(own, s.graph)
    errors["backward"] = error_of((first, second)[rank].sum().backward)
    pooled = compiled(lambda x, i: gather_and_sum(x, i).sum(0))(own, s.graph)
    errors["loss"] = error_of((pooled * (rank + 1)).sum().backward)
    picker = compiled(lambda x, i, ids: x[ids])
    picker(own, s.graph, torch.arange(4))
    errors["ids"] = error_of(picker, own, s.graph, torch.arange(4).roll(rank))
    model.linear.weight.data += 1e-3 * rank
    errors["weights"] = error_of(model, own, s.graph)
    return errors


def test_ranks_that_disagree_are_told_so(ranks):
    expected = {
        "edges": "disagree on the graph: rank 0 has 39 nodes and 200 edges, and rank 1 has 39 nodes and 199 edges",
        "order": "disagree on the graph: .* in another order",
        "bad graph": "IdOutOfRange|ValueError",
        "program": re.escape(line_of(_scaled, "return")) + ": the ranks disagree on the program",
        "rows": r"has the shapes .* Pass x\[shard.nodes\]",
        "width": "Error: .*(shape|dim)",
        "backward": "out of step: rank 0 returns rows .* for another call or layer",
        "loss": "disagree on the gradient",
        "ids": "disagree on the values of ids",
        "weights": "disagree on the values of .*linear.*weight",
    }
    for errors in ranks.run(2, disagreeing):
        for name, pattern in expected.items():
            assert re.search(pattern, errors[name]), errors[name]


def one_raises():
    _, x, s = setting()
    model = compiled(lambda x, i: gather_and_sum(gather_and_sum(x, i), i))
    model(x[s.nodes], s.graph)
    with (
        mock.patch("gnnopt.sharding.collectives.empty", side_effect=MemoryError("full"))
        if dist.get_rank() == 2
        else nullcontext()
    ):
        error = error_of(model, x[s.nodes], s.graph)
    return error, error_of(model, x[s.nodes], s.graph)


def test_a_rank_that_raises_in_mid_call_tells_the_others(ranks):
    told = "RanksError: rank 2 raised MemoryError: full", "no error"
    assert ranks.run(3, one_raises) == [told, told, ("MemoryError: full", "no error")]


def one_dies():
    _, x, s = setting()
    out = compiled(gather_and_sum)(x[s.nodes], s.graph)
    if dist.get_rank() == 1:
        os._exit(1)
    return error_of(out.sum().backward)


def test_a_rank_that_dies_brings_the_others_down(ranks):
    first, _, third = ranks.run(3, one_dies, timeout=60, dying=[1])
    assert first.startswith("RanksError: another rank has died") and third.startswith("RanksError: another rank")


def one_is_silent():
    ranks = gnnopt.sharding.ranks.current()
    return dist.get_rank() or error_of(ranks.meet, "waits")


def test_a_rank_that_never_comes_costs_the_groups_timeout(ranks):
    ranks.run(2, error_of, int)  # Both have loaded this file, so they meet the short timeout of the next group.
    assert "did not answer within the group's timeout" in ranks.run(2, one_is_silent, timeout=3)[0]


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        gnnopt.shard(torch.tensor([[0], [1]]))
