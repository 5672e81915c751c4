import json
import re
import sys

import pytest
from helpers import needs_dgl, output_of, start_python

DGL_MODEL = """
    import dgl.function as fn
    from torch import nn

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8)

        def forward(self, g, x):
            with g.local_scope():
                g.ndata["x"] = x
                g.update_all(lambda e: {"m": self.fc(e.src["x"]).tanh()}, fn.sum("m", "y"))
                return g.ndata["y"]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            print("building")
            self.layers = nn.ModuleList([Gate(), Gate()])

        def forward(self, g, x):
            for layer in self.layers:
                x = layer(g, x)
            return x
"""


def test_prints_eager_beside_compiled(cli, tmp_path):
    needs_dgl()
    path = (tmp_path / "g.npz").rename(tmp_path / "[bold] my graph.npz")
    result = cli("profile", "GAT", "--graph", path)
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"{path}: 200 nodes, 3,000 edges\nEager baseline: DGL" in result.stdout
    assert re.search(r"\nbackward( +[\d.]+ m?s ± \d+%){2} +[\d.]+x\ntime .*\npeak memory", result.stdout)
    assert float(re.search(r"difference in results: (\S+) relative", result.stdout)[1]) < 1e-4
    assert re.search(r"\nedge_softmax +[\d,]+ x 8 x 1 +[\d.]+ KiB +yes +\S+networks.py:\d+\n", result.stdout)


def test_json_names_each_layers_edge_tensors_and_each_passes_share(cli, write):
    needs_dgl()
    path = write(DGL_MODEL)
    result = cli("profile", "model.py:Net", "--graph", "g.npz", "--no-self-loops", "--json", "--ablate")
    data = json.loads(result.stdout)
    assert (data["format"], data["width"], data["graph"]["edges"], result.stderr) == (1, 8, 3000, "building\n")
    assert [layer["name"] for layer in data["layers"]] == ["layers.0", "layers.1"]
    for layer in data["layers"]:
        tanh = next(x for x in layer["edge_tensors"] if x["name"] == "tanh")
        assert tanh == {"name": "tanh", "shape": [3000, 8], "bytes": 96000, "where": f"{path}:12", "saved": True}
    assert data["compiled"]["peak_bytes"] < 96000 < data["eager"]["peak_bytes"]
    assert [len(step["passes"]) for step in data["ablations"]] == [0, 1, 2, 3]
    assert sum(step["memory_share"] for step in data["ablations"][1:]) == pytest.approx(1)


def test_a_stock_pyg_layer_is_credited_to_its_factory(cli, write):
    path = write("from torch_geometric.nn import GCNConv\ndef make():\n    return GCNConv(5, 4)\n")
    write("a,b\nb,c\nc,a\nc,b\n", "edges.csv")
    data = json.loads(cli("profile", "model.py:make", "--graph", "edges.csv", "--json").stdout)
    largest = data["layers"][0]["edge_tensors"][0]
    assert (data["baseline"][:3], data["width"], largest["shape"], largest["where"]) == ("PyG", 5, [7, 4], f"{path}:2")


@pytest.mark.skipif(sys.platform != "linux", reason="memory can be limited on Linux only")
def test_an_eager_run_that_exhausts_memory_is_a_result(cli, write):
    write("""
        import torch
        class Sum(torch.nn.Module):
            def forward(self, x, edge_index):
                return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])
        def make():
            return Sum(), (torch.randn(100, 256, requires_grad=True), torch.randint(100, (2, 10**6)))
    """)
    result = cli("profile", "model.py:make", "--memory-limit", 400)
    assert result.exit_code == 0, result.stderr
    assert re.search(r"\ntime +out of memory +[\d.]+ m?s +-\n", result.stdout)
    assert re.search(r"index +1,000,000 x 256 +976.6 MiB +no +model.py:4\n", result.stdout)


def test_explain(cli, write):
    needs_dgl()
    write(DGL_MODEL)
    text = cli("explain", "model.py:Net", "--graph", "g.npz", "--source").stdout
    assert re.search(r"reorder: \w+  \(\S+model.py:12\)", text) and "Source of kernel 1" in text
    screen = cli("explain", "model.py:Net", "--graph", "g.npz").stdout
    assert "layers.0, layers.1 (Gate) at model.py:12: compiled" in screen and "Rewrites" not in screen
    data = json.loads(cli("explain", "model.py:Net", "--graph", "g.npz", "--json").stdout)
    assert data["format"] == 1 and data["report"]["kernels"] and not data["report"]["materialised"]


@pytest.mark.slow
def test_runs_without_dgl(cli):
    source = """
        sys.modules["dgl"] = None
        from gnnopt.profiling import run
        run.ROUNDS = 1
        from gnnopt.cli import app
        app(["profile", "gat", "--graph", "g.npz", "--json"])
    """
    data = json.loads(output_of(start_python(source)))
    assert "without DGL" in data["baseline"] and data["difference"]["relative"] < 1e-4
    assert data["report"]["kernels"] and not data["report"]["fallbacks"]
    assert data["layers"][0]["edge_tensors"][0]["shape"][1:] == [8, 8]
