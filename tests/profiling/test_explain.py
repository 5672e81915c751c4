import json
import pickle
import re

import torch
import torch_geometric.nn as pyg
from helpers import randn
from torch import Tensor, nn

import gnnopt
from gnnopt.profiling.report import Exchange
from gnnopt.profiling.screen import LayerSummary, lines, listed

INDEX = torch.randint(50, (2, 2000), generator=torch.Generator().manual_seed(0))


def line_of(text):
    with open(__file__) as file:
        return f"{__file__}:{next(i for i, line in enumerate(file, 1) if line.strip().startswith(text))}"


class Own(pyg.MessagePassing):
    def __init__(self):
        super().__init__(aggr="softmax")
        self.lin = nn.Linear(4, 4)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_j: Tensor) -> Tensor:
        return self.lin(x_j)


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        return torch.zeros_like(x).index_add(0, index[1], x[index[0]])


class Opaque(nn.Module):
    def forward(self, x, index):
        return Spread.apply(x, index)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.convs = Own(), nn.ModuleList(pyg.SimpleConv() for _ in range(3))
        self.opaque, self.head = Opaque(), nn.Linear(4, 2048)

    def forward(self, x, index):
        x = self.own(x, index).tanh()
        for conv in self.convs:
            x = conv(x, index).relu()
        x = self.opaque(x, index)
        return self.head(x)


def test_the_first_screen_has_each_layer_at_the_users_line():
    report = gnnopt.explain(Net().double(), randn(50, 4), INDEX)
    layers = {x.name: x for x in report.layers}
    assert list(layers) == ["own", "convs.0", "convs.1", "convs.2", "opaque", "(model)"]
    assert [x.status for x in report.layers] == ["compiled"] * 4 + ["not compiled", "compiled"]
    starts = {"own": "return self.propagate", "convs.1": "x = conv(", "opaque": "return Spread"}
    assert all(layers[name].where == line_of(start) for name, start in starts.items())
    assert (
        "moved work from edges to nodes" in layers["own"].done and "autograd.Function" in layers["opaque"].problems[0]
    )
    costliest = max(report.layers, key=lambda x: x.share)
    assert (costliest.costliest, costliest.costliest_where) == ("dense products", line_of("return self.head"))

    screen = report.summary()
    assert screen.count("(SimpleConv)") == 1 and "convs.0 to convs.2 (SimpleConv)" in screen
    assert "4 compiled, 1 not compiled" in screen and len(screen.splitlines()) <= 25 and repr(report) == screen
    assert str(report).startswith(screen.rpartition("\n")[0]) and report.details() in str(report)
    assert "nodes x 4" in report.details() and "none x" not in report.details()
    data = report.to_dict()
    assert set(re.findall(r'where": "([^"]+):', json.dumps(data))) == {__file__}
    assert json.loads(json.dumps(data)) == data == pickle.loads(pickle.dumps(report)).to_dict()


def test_a_layer_that_gets_no_kernel_is_not_called_compiled(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    (layer,) = gnnopt.explain(pyg.SimpleConv(), randn(50, 4), INDEX).layers
    assert layer.status == "partly compiled" and "no-such-cc" in layer.problems[0]


def test_a_screen_that_is_full_keeps_problems_and_the_costliest():
    layers = [
        LayerSummary(f"layer{i}", f"Kind{i}", "m.py:1", "compiled", ("fused",), (), 0, "work", "m.py:2", i / 800)
        for i in range(1, 40)
    ]
    layers.append(LayerSummary("last", "Odd", "m.py:3", "not compiled", (), ("m.py:3: it is odd",), 0, "", "", 0))
    screen = lines(layers, [])
    assert len(screen) <= 24 and all(x in "\n".join(screen) for x in ("layer39 ", "it is odd", "Not shown: layer1 to"))
    assert listed(["a.1", "a.3", "a.4"]) == "a.1, a.3, a.4"


def test_an_operator_that_moves_bytes_between_ranks_is_listed(monkeypatch):
    def layer(x, index):
        return torch.zeros_like(x).index_add(0, index[1], x.cumsum(0)[index[0]])

    arguments = randn(5, 3), torch.tensor([[0, 1, 2], [1, 2, 3]])
    assert not gnnopt.explain(layer, *arguments).exchanges
    monkeypatch.setattr(torch.ops.aten.cumsum.default, "bytes_moved", lambda x, dim: ("rows", x.nbytes), raising=False)
    report = gnnopt.explain(layer, *arguments)
    where = f"{__file__}:{layer.__code__.co_firstlineno + 1}"
    assert report.exchanges == [Exchange(where, "rows", 120)] and "0.1 KiB of rows" in report.summary()
    assert json.loads(json.dumps(report.to_dict()))["exchanges"] == [{"where": where, "what": "rows", "bytes": 120}]
