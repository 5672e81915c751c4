"""What a first call does only once, or not at all. Work is counted, never timed."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, gather_and_sum, randn
from torch import nn

import gnnopt
from gnnopt.capture.interpreter import calls
from gnnopt.kernels.cpu import cache, launch
from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.cpu.toolchain import Toolchain

TYPES = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]


def edges():
    return torch.randint(20, (2, 80))


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(-1, 4), pyg.SAGEConv(-1, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def fit(self, x, index):
        self.first(x, index)
        return [self(x, index) for _ in range(3)]


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.conv = nn.LazyLinear(4), pyg.GraphConv(4, 4)

    def encode(self, x, index):
        return self.conv(x, index)

    def forward(self, x, index):
        return self.encode(self.head(x), index)


@pytest.mark.parametrize("kind", ["layers", "method", "hetero"])
def test_the_first_call_of_a_lazy_model_captures_no_child(kind, work):
    model, args = Helped() if kind == "method" else Lazy(), (randn(20, 5), edges())
    if kind == "hetero":
        model = pyg.to_hetero(model, (["a", "b"], TYPES))
        args = {"a": randn(20, 5), "b": randn(20, 2)}, {x: edges() for x in TYPES}
    compiled = gnnopt.compile(model.double(), strict=True)
    first = compiled(*args)
    assert not work
    assert_close([first], [copy.deepcopy(model)(*args)])
    for _ in range(2):
        assert_matches(model, *args, compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.usefixtures("launch_by_launch")
def test_a_lazy_model_that_trains_within_one_call_is_still_compiled(monkeypatch):
    launches, call = [], CpuCode.call
    monkeypatch.setattr(CpuCode, "call", lambda *args: (launches.append(1), call(*args))[1])
    model, args = Lazy().double(), (randn(20, 5), edges())
    assert_close(gnnopt.compile(model).fit(*args), model.fit(*args))
    assert launches


def test_later_turns_of_a_loop_do_not_look_for_attributes_again(monkeypatch):
    def forward(self, x, index):
        for _ in range(self.turns):
            x = gather_and_sum(x, index) * self.weight
        return x

    entered, interpret = [], calls._interpret
    monkeypatch.setattr(
        calls, "_interpret", lambda *args: (entered.append(calls.name_of(args[1])), interpret(*args))[1]
    )
    model = Plain(forward, weight=nn.Parameter(randn(4)), turns=6)
    assert_matches(model, randn(20, 4), edges())
    assert entered.count("gather_and_sum") == 6
    assert entered.count("__getattr__") == 1


@pytest.mark.usefixtures("kernels_at_any_size")
def test_work_on_nodes_and_the_same_on_edges_share_a_build(monkeypatch, tmp_path):
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})

    def forward(self, x, index):
        h, e = gather_and_sum(x, index).cumsum(0), x[index[0]].cumsum(0)
        return [(y.tanh() * y).cumsum(0) for y in (h, e)], gather_and_sum(x, index).index_add(0, index[1], e)

    printed, print_kernel = set(), launch.print_kernel
    monkeypatch.setattr(launch, "print_kernel", lambda *xs, **named: printed.add(y := print_kernel(*xs, **named)) or y)
    built, build = [], Toolchain.build
    monkeypatch.setattr(
        Toolchain, "build", lambda self, source, *rest: built.append(source) or build(self, source, *rest)
    )
    model, args = Plain(forward), (randn(20, 4), edges())
    with torch.no_grad():
        assert_close(gnnopt.compile(model, strict=True)(*args), model(*args))
    assert len(printed) > sum(".sweeps = " in source for source in built) > 1
