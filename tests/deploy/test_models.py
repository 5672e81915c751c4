"""What an exported model takes, returns and refuses."""

import copy
import dataclasses
import enum
import re
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, dgl, dglnn, gather_and_sum, line_of, needs_dgl, random_graph
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

import gnnopt

W = 8


def inputs(nodes=12, edges=40):
    return torch.randn(nodes, W, dtype=torch.float64), torch.randint(nodes, (2, edges))


def assert_same(loaded, model, *args, given=None):
    ours, spec = pytree.tree_flatten(loaded(*(given or args)))
    theirs, their_spec = pytree.tree_flatten(model(*args))
    assert spec == their_spec and not any(getattr(x, "requires_grad", False) for x in ours)
    assert_close(ours, theirs)


def test_graphs_of_any_size(exported):
    layers = {"first": pyg.GCNConv(W, W), "norm": nn.BatchNorm1d(W), "second": pyg.GATConv(W, 2, heads=2)}
    model = Plain(lambda self, x, index: self.second(self.norm(self.first(x, index)), index), **layers).eval()
    loaded = exported(gnnopt.compile(model), *inputs())
    for nodes, edges in [
        (1, 0),
        (1, 1),
        (2, 1),
        (5, 0),
        (3000, 9000),
        *np.random.default_rng(0).integers(1, 60, (8, 2)),
    ]:
        assert_same(loaded, model, *inputs(nodes, edges))
    x, index = inputs()
    assert_same(loaded, model, x, index, given=(x.T.contiguous().T.requires_grad_(), EdgeIndex(index)))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close([loaded(x.clone(), **{"args[1]": index})], [loaded(x, index)])
    before = loaded(x, index)
    nn.init.ones_(model.second.bias)
    assert torch.equal(loaded(x, index), before)
    index[0, 0] = (index[0, 0] + 1) % len(x)
    assert not torch.equal(loaded(x, index), before)


def test_a_graph_stands_for_a_dglgraph(exported):
    needs_dgl()

    def forward(self, graph, x):
        graph.ndata["h"] = self.conv(graph, x * graph.ndata["scale"]).flatten(1)
        return graph.ndata["h"], dgl.mean_nodes(graph, "h")

    def arguments(*sizes):
        graph = dgl.batch([random_graph(n, 3 * n) for n in sizes])
        graph.ndata["scale"] = torch.rand(sum(sizes), 1, dtype=torch.float64)
        return graph, inputs(sum(sizes))[0]

    model = Plain(forward, conv=dglnn.GATConv(W, 2, 2)).eval()
    loaded = exported(model, *(example := arguments(5, 6)))
    assert "h" not in example[0].ndata
    assert_same(loaded, model, *arguments(4, 9, 3))
    graph, x = arguments(17)
    ours = gnnopt.Graph.from_dgl(graph)
    with pytest.raises(ValueError, match=r"'scale' in args\[0\].ndata"):
        loaded(ours, x)
    ours.ndata["scale"] = graph.ndata["scale"]
    assert_same(loaded, model, graph, x, given=(ours, x))
    with pytest.raises(ValueError, match=r"x.shape|args\[1\].shape\[0\] is 16"):
        loaded(ours, x[1:])
    with pytest.raises(TypeError, match=r"must be a gnnopt.Graph or a DGLGraph, not Tensor"):
        loaded(x, x)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(W, W).double()

    def forward(self, data):
        h = self.conv(data.x, data.edge_index, data.edge_weight)
        return pyg.global_mean_pool(h, data.batch, data.num_graphs), data.num_nodes


def test_an_object_is_read_by_its_attributes(exported):
    def batch(count, **more):
        return Batch.from_data_list([Data(*inputs(5 + i, 9), **more) for i in range(count)])

    loaded = exported(model := Pooled(), batch(2, y=1.0))
    for count in (1, 4):
        assert_same(loaded, model, data := batch(count))
    fields = {"x": data.x, "edge_index": data.edge_index, "batch": data.batch, "num_graphs": 4}
    for stand_in in (fields, SimpleNamespace(**fields)):
        assert_same(loaded, model, data, given=[stand_in])
    with pytest.raises(ValueError, match=r"data.edge_weight is None"):
        loaded(batch(2, edge_weight=torch.ones(9)))
    with pytest.raises(ValueError, match=r"data.batch is None"):
        loaded(Data(*inputs()))


def test_an_object_with_private_parts_is_read_as_the_model_read_it(exported):
    def data(nodes):
        made = HeteroData()
        made["a"].x, made["a", "to", "a"].edge_index = inputs(nodes)
        return made

    model = Plain(lambda self, data: gather_and_sum(data["a"].x, data["a", "to", "a"].edge_index))
    assert_same(exported(model, data(5)), model, data(9))


class Mode(enum.Enum):
    ADD, SUBTRACT = 1, 2


Pair = namedtuple("Pair", "x index")


@dataclasses.dataclass
class Result:
    y: torch.Tensor
    rows: int


def test_numbers_containers_and_records(exported):
    def forward(self, pair, options, mode):
        y = checkpoint(gather_and_sum, pair.x, pair.index, use_reentrant=False) * options["scale"]
        options["y"] = y[: options["rows"]] if mode is Mode.ADD and options["name"] == "{0}'\n" else -y
        return Pair(y, pair.index), options, Result(self.table, len(y)), None

    model, options = Plain(forward, table=(3,)), {"scale": 0.5, "rows": 4, "name": "{0}'\n"}
    loaded = exported(model, Pair(*inputs()), options, Mode.ADD)
    pair, given = Pair(*inputs(20)), {**options, "scale": 3, "rows": np.int64(7), "more": "kept"}
    ours, theirs = loaded(pair, given, Mode.ADD), model(pair, dict(given), Mode.ADD)
    assert "y" not in options and "y" not in given and ours[1]["more"] == "kept" and ours[2].rows == 20
    assert_close([*ours[0], ours[0].x, ours[1]["y"], ours[2].y], [*theirs[0], theirs[0].x, theirs[1]["y"], model.table])
    with pytest.raises(ValueError, match=r"options\['name'\]|args\[1\]\['name'\]"):
        loaded(pair, {**given, "name": "other"}, Mode.ADD)
    with pytest.raises(ValueError, match=r"is <Mode.ADD"):
        loaded(pair, given, Mode.SUBTRACT)


def test_one_tensor_twice_in_the_example_may_be_two_later_and_arguments_are_not_changed(exported):
    model = Plain(lambda self, a, b, index: gather_and_sum(a.mul_(2), index) + b)
    x, index = inputs()
    before = x.clone()
    loaded, y = exported(model, x, x, index), torch.randn_like(x)
    assert_close([loaded(x, y, index), x], [model(x.clone(), y, index), before])


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.species, self.filter = nn.Embedding(4, W), nn.Sequential(nn.Linear(1, W), nn.SiLU(), nn.Linear(W, W))

    def forward(self, z, pos, edge_index):
        assert (z >= 0).all()
        with torch.enable_grad():
            pos.requires_grad_()
            length = (pos[edge_index[0]] - pos[edge_index[1]] + 0.1).norm(dim=1, keepdim=True)
            h = self.species(z)
            energy = (
                torch.zeros_like(h).index_add(0, edge_index[1], h[edge_index[0]] * self.filter(length)).tanh().sum(1)
            )
            return {"energy": energy, "forces": -torch.autograd.grad(energy, pos, torch.ones_like(energy))[0]}


def atoms(count):
    return torch.randint(4, (count,)), torch.randn(count, 3, dtype=torch.float64), inputs(count, 5 * count)[1]


def test_forces_in_any_mode_and_on_a_graph_too_large_for_one_subgraph(exported, monkeypatch):
    monkeypatch.setattr("gnnopt.runtime.executable.MAX_PASSED_ON", 2000)
    loaded = exported(model := Energy().double(), *atoms(9))
    for count, mode in [(5, torch.no_grad), (30, torch.inference_mode), (700, torch.enable_grad)]:
        with mode():
            given = [x.clone() for x in atoms(count)]
            ours = loaded(*given)
        assert not given[1].requires_grad
        assert_close(ours.values(), model(*(x.clone() for x in given)).values())
    assert all(x.grad is None and x.requires_grad for x in model.parameters())


def test_wrong_arguments_are_named(exported):
    loaded, (z, pos, index) = exported(Energy().double(), *atoms(9)), atoms(6)
    assert_close(loaded(z, edge_index=index, pos=pos).values(), loaded(z, pos, index).values())
    for given, kind, text in [
        ((z, pos[:, :2], index), ValueError, "pos.shape[1] is 2, but the model was exported with 3"),
        (
            (z, pos.float(), index),
            ValueError,
            "pos.dtype is torch.float32, but the model was exported with torch.float64",
        ),
        ((z, pos, index.T), ValueError, "edge_index.shape[0]"),
        ((z, pos, index + 6), IndexError, f"edge_index runs from {index.min() + 6} to {index.max() + 6}"),
        ((z + 4, pos, index), IndexError, f"z runs from {z.min() + 4} to {z.max() + 4}"),
        ((z, pos.numpy(), index), TypeError, "pos must be a tensor, not ndarray"),
        ((z, pos.to("meta"), index), TypeError, "pos is on meta, and the model on cpu"),
        ((z, pos), TypeError, "the arguments (z, pos, edge_index)"),
        ((z - 9, pos, index), ValueError, "test_models.py:"),
    ]:
        with pytest.raises(kind, match=re.escape(text)):
            loaded(*given)


@pytest.mark.parametrize("bits", [8, 2])
def test_a_quantised_model_gives_the_same_bits(exported, bits):
    x, index = inputs(50, 300)
    quantised = gnnopt.quantize(pyg.models.GCN(W, 16, 2, 4).eval(), (x.float(), index), bits=bits)
    loaded, (x, index) = exported(quantised, x.float(), index), inputs(80, 500)
    assert torch.equal(loaded(x.float(), index), quantised(x.float(), index))


def test_a_sparse_adjacency_and_a_graph_that_the_model_holds(exported):
    x, index = inputs()
    graph = gnnopt.Graph(*index, len(x))

    def forward(self, adjacency, x):
        with self.graph.local_scope():
            self.graph.ndata["x"] = torch.sparse.mm(adjacency, x)
            self.graph.update_all(gnnopt.function.copy_u("x", "m"), gnnopt.function.max("m", "y"))
            return self.graph.ndata["y"]

    def adjacency(edges):
        weights = torch.rand(edges, dtype=x.dtype)
        return torch.sparse_coo_tensor(inputs(edges=edges)[1], weights, (12, 12), check_invariants=True).coalesce()

    model = Plain(forward, graph=graph)
    assert_same(exported(model, adjacency(30), x), model, adjacency(50), x)


def test_training_mode_warns_and_the_model_is_left_alone(exported):
    model = Plain(lambda self, x, index: F.dropout(self.norm(gather_and_sum(x, index)), 0.5), norm=nn.BatchNorm1d(W))
    example, state, generator = inputs(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.warns(UserWarning, match="training mode"):
        loaded = exported(model, *example)
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state)
    ours = loaded(*example)
    torch.set_rng_state(generator)
    assert_close([ours], [model(*example)])


def reads_a_value(self, x, index):
    y = gather_and_sum(x, index)
    return y if y.sum().item() > 0 else -y


def remembers(self, x, index):
    self.h = gather_and_sum(x if self.h is None else x + self.h, index)
    return self.h


def counts(self, x, index):
    self.calls += 1
    return gather_and_sum(x, index) * self.calls


def test_what_cannot_be_exported_says_why_and_leaves_the_old_file(exported, tmp_path):
    (path := tmp_path / "model.gnnopt").write_text("older")
    for model, text in [
        (Plain(reads_a_value), re.escape(line_of(reads_a_value, ".item()"))),
        (Plain(remembers, h=None), "each call changes"),
        (Plain(counts, calls=0), "each call changes"),
        (pyg.GCNConv(W, W, cached=True).double(), "keeps what it makes of edge_index"),
        (pyg.GCNConv(-1, W).double(), "lazy parameters"),
        (Plain(lambda self, x, index: (gather_and_sum(x, index), len(x) * 2)), "a number that it computes from sizes"),
        (Plain(lambda self, x, index: (gather_and_sum(x, index), self)), "it returns a Plain"),
    ]:
        with pytest.raises(gnnopt.CaptureError, match=text):
            exported(model, *inputs())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        exported(pyg.GCNConv(3, W).double(), *inputs())
    with pytest.raises(TypeError, match="must be a tuple"):
        gnnopt.export(model, inputs()[0], path)
    assert path.read_text() == "older" and list(tmp_path.iterdir()) == [path]
