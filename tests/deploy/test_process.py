"""A loaded file leaves its process alone, can be copied, and tells nothing of the machine that wrote it."""

import copy
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, dgl, gather_and_sum, needs_dgl
from torch_geometric.data import HeteroData

import gnnopt
from gnnopt import ops

pytestmark = pytest.mark.usefixtures("few_kernels")


def inputs(nodes=20):
    return torch.randn(nodes, 4), torch.randint(nodes, (2, 80))


def exported(model, args, folder):
    gnnopt.export(model, args, folder / "model.gnnopt")
    return gnnopt.load(folder / "model.gnnopt")


def test_the_writers_default_type_holds_without_changing_the_readers(tmp_path, monkeypatch):
    def model(x, index):
        degree = torch.bincount(index[1], minlength=len(x))
        made = [degree / 3, (degree + 1).sqrt(), degree * 0.1, torch.ones(len(x)), torch.arange(0, 1, 0.3)]
        return [gather_and_sum(x, index) * made[0][:, None], *made, torch.rand(3) * 0, torch.where(degree > 2, 0.1, 0)]

    loaded, args = exported(model, inputs(), tmp_path), inputs(30)
    expected, set_default = model(*args), torch.set_default_dtype
    monkeypatch.setattr(torch, "set_default_dtype", None)
    set_default(torch.float64)
    try:
        found = loaded(*args)
    finally:
        set_default(torch.float32)
    assert [x.dtype for x in found] == [torch.float32] * len(expected)
    assert_close(found, expected)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loaded_model_is_copied_after_its_file_has_gone(clone, tmp_path):
    loaded, args = exported(pyg.GCNConv(4, 3), inputs(), tmp_path), inputs(30)
    (tmp_path / "model.gnnopt").unlink()
    assert torch.equal(clone(loaded)(*args), loaded(*args))


def test_a_file_names_no_folder(tmp_path):
    def forward(self, x, index):
        if (x < -100).any():
            raise ValueError
        counts = torch.bincount(index[0, :1] * 0).tolist()
        return self.conv(x, index) * counts[0] if (index >= 0).all() else x

    exported(Plain(forward, conv=pyg.GATConv(4, 3)).float(), inputs(), tmp_path)
    folders = [Path(x).parent for x in (__file__, gnnopt.__file__, torch.__file__)] + [tmp_path, Path.home()]
    with zipfile.ZipFile(tmp_path / "model.gnnopt") as file:
        assert not [(x, y) for x in file.namelist() for y in folders if f"{y}/".encode() in file.read(x)]


def shop(users, items, order=1):
    data = HeteroData()
    for name, rows in [("user", users), ("item", items)][::order]:
        data[name].x = torch.randn(rows, 4)
    data["user", "buys", "item"].edge_index = index = torch.stack([torch.randint(n, (40,)) for n in (users, items)])
    data["item", "sells", "user"].edge_index = index.flip(0)
    return data


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, data: self.conv(data.x_dict, data.edge_index_dict),
        lambda self, data: gather_and_sum(data["user"].x, data["user", "item"].edge_index[:1].expand(2, -1)),
        lambda self, data: self.conv({x: data[x].x for x in data.node_types}, data.collect("edge_index")),
    ],
)
def test_hetero_data_is_exported(forward, tmp_path):
    conv = pyg.HeteroConv({x: pyg.SAGEConv(4, 3) for x in shop(2, 2).edge_types})
    model = Plain(forward, conv=conv).float()
    loaded, data = exported(model, (shop(9, 11),), tmp_path), shop(13, 7)
    assert_close([loaded(data)], [model(data)])
    del data["user"]
    with pytest.raises(ValueError, match=r"args\[0\]\._node_store_dict"):
        loaded(data)


def test_a_batch_stays_one_in_a_graph(tmp_path):
    needs_dgl()

    def readout(graph, x):
        with graph.local_scope():
            graph.ndata["h"] = x
            graph.update_all(dgl.function.copy_u("h", "m"), dgl.function.sum("m", "h"))
            return dgl.mean_nodes(graph, "h")

    batch, x = dgl.batch([dgl.rand_graph(n, 3 * n) for n in (5, 7, 9)]), torch.randn(21, 4)
    graph, expected = pickle.loads(pickle.dumps(gnnopt.Graph.from_dgl(batch))), readout(batch, x)
    one = gnnopt.Graph(graph.src, graph.dst, 21)
    models = [gnnopt.compile(readout, strict=True), *(exported(readout, (g, x), tmp_path) for g in (batch, one))]
    for model in models:
        assert_close([model(graph, x), model(one, x).shape[0]], [expected, 1])
    assert graph.to("cpu").batch_num_edges().tolist() == [15, 21, 27]
    assert ops.shortest_paths(graph).shape == (3, 9, 9)
