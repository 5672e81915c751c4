import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from c_library import Failure
from helpers import DATA, ROOT, dglnn, needs_dgl, random_graph
from torch import nn
from torch_geometric import nn as pyg
from typer.testing import CliRunner

import gnnopt
from gnnopt.cli import app
from gnnopt.compat.sparse import parts_of
from gnnopt.library import building, program

HERE = Path(__file__).parent


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = pyg.GCNConv(4, 8), pyg.GATConv(8, 4, heads=2), nn.Linear(8, 3)

    def forward(self, x, edge_index, batch):
        h = self.second(self.first(x, edge_index).relu(), edge_index)
        return self.head(pyg.global_mean_pool(h, batch)).log_softmax(1)


def batch(nodes=30, edges=100, dtype=torch.float32):
    given = torch.randn(nodes, 4, dtype=dtype), torch.randint(nodes, (2, edges)), torch.arange(nodes) * 3 // nodes
    return dict(zip(("x", "edge_index", "batch"), given, strict=True))


def test_two_libraries_serve_any_size_from_several_threads_and_explain_bad_input(library):
    models = [Net().eval(), Net().double().eval()]
    built = [
        library(model, *batch(dtype=dtype).values(), name=name, openmp=name == "first")
        for model, dtype, name in zip(models, (torch.float32, torch.float64), ("first", "second"), strict=True)
    ]
    assert "const float *x; /* [x_count, 4] */" in built[0].header
    assert "double *output; /* [output_count, 3] */" in built[1].header
    sizes = [(3, 0), (1, 2), (30, 100), (900, 9000), (50, 4000)] * 3
    calls = [(i, batch(*size, dtype=models[i].head.bias.dtype)) for size in sizes for i in (0, 1)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda call: built[call[0]](threads=2, **call[1])["output"], calls)
        torch.testing.assert_close([*found], [models[i](**given).detach() for i, given in calls])

    for change, code, words in [
        ({"edge_index": torch.tensor([[0, 1], [1, 30]])}, 2, "the id 30, at place 1, is out of range for a size of 30"),
        ({"batch": torch.zeros(29)}, 1, "batch.shape[0]"),
        ({"x_count": -1}, 1, "x has a size of -1"),
    ]:
        with pytest.raises(Failure) as raised:
            built[0](**batch() | change)
        assert raised.value.args[0] == code and words in raised.value.args[1]


def test_any_text_in_a_name_stays_out_of_the_code(library):
    def model(int, data):
        h = data['*/ "x"\n'] * int
        return {"default": torch.zeros_like(h).index_add(0, data["9"][1], h[data["9"][0]]), "é": h.sum()}

    x, index, _ = batch().values()
    built = library(model, 0.5, {'*/ "x"\n': x, "9": index})
    found = built(v_int=3.0, data_x=x, data_9=index)
    torch.testing.assert_close([*found.values()], [*model(3.0, {'*/ "x"\n': x, "9": index}).values()])


def test_a_graphs_own_features_and_its_types_are_inputs(library):
    needs_dgl()

    class Typed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = dglnn.HeteroGraphConv({name: dglnn.SAGEConv(4, 4, "mean") for name in ("buys", "sells")})

        def forward(self, g):
            return self.conv(g, {name: g.nodes[name].data["h"] for name in g.ntypes})

    def graph(users, items):
        u, v = torch.randint(users, (40,)), torch.randint(items, (40,))
        edges = {("user", "buys", "item"): (u, v), ("item", "sells", "user"): (v[:30], u[:30])}
        made = gnnopt.import_dgl().heterograph(edges, {"user": users, "item": items})
        made.ndata["h"] = {name: torch.randn(made.num_nodes(name), 4) for name in made.ntypes}
        return made

    built, g = library(model := Typed(), graph(9, 12)), graph(20, 7)
    given = {f"g_nodes_{name}": g.num_nodes(name) for name in g.ntypes}
    given |= {f"g_ndata_{name}_h": g.nodes[name].data["h"] for name in g.ntypes}
    given |= {
        f"g_{name}_{side}": x for name in g.etypes for side, x in zip(("src", "dst"), g.edges(etype=name), strict=True)
    }
    torch.testing.assert_close(built(**given), {name: y.detach() for name, y in model(g).items()})


def test_an_operator_with_no_c_form_is_named_and_nothing_is_written(tmp_path, sources_only):
    gnnopt.export(lambda x: x.lgamma() * 2, (torch.rand(5, 3),), tmp_path / "m.gnnopt")
    result = CliRunner().invoke(app, ["library", str(tmp_path / "m.gnnopt"), "-o", str(tmp_path / "out")])
    assert result.exit_code == 1 and "error: the operator lgamma has no C form" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_file_of_format_1_gives_its_forces(library):
    path = ROOT / "tests" / "deploy" / "format1" / "forces.gnnopt"
    given = {"x": torch.randn(12, 32), "pos": torch.randn(12, 3), "index": torch.randint(12, (2, 50))}
    torch.testing.assert_close([*library(path)(**given).values()], [*gnnopt.load(path)(**given)], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_example_classifies_as_python_does(tmp_path, sources_only, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gnnopt.export(model := gnnopt.models.GCN(16, 16, 16).eval(), (random_graph(), torch.randn(30, 16)), "gcn.gnnopt")
    assert CliRunner().invoke(app, ["library", "gcn.gnnopt", "-o", "build"]).exit_code == 0
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-Ibuild", "-Lbuild", "-lgcn", "-Wl,-rpath,build"]
    subprocess.run(["cc", ROOT / "examples" / "classify.c", *flags, "-o", "classify"], check=True)
    printed = subprocess.run(["./classify"], capture_output=True, text=True, check=True).stdout
    e, i = torch.arange(36), torch.arange(12 * 16)
    scores = model(gnnopt.Graph((e // 3 + e % 3 + 11) % 12, e // 3, 12), (i * i % 23 / 11 - 1).view(12, 16))
    assert printed.splitlines() == [f"node {node}: class {c}" for node, c in enumerate(scores.argmax(1).tolist())]


@pytest.mark.slow
def test_sanitizers_find_nothing_over_bad_graphs_and_failed_allocations(tmp_path, sources_only, monkeypatch):
    flags = [
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc",
    ]
    gnnopt.export(Net().eval(), tuple(batch().values()), path := tmp_path / "model.gnnopt")
    monkeypatch.setenv("CC", " ".join(["cc", "-O1", *flags]))
    building.write_library(program.Program(program.opened(path)), "model", tmp_path, building.Settings(openmp=False))
    linking = [f"-I{tmp_path}", f"-L{tmp_path}", "-lmodel", f"-Wl,-rpath,{tmp_path}", "-rdynamic"]
    subprocess.run(["cc", *flags, HERE / "fuzz.c", *linking, "-o", tmp_path / "fuzz"], check=True)
    limits = {"ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=200"}
    done = subprocess.run([tmp_path / "fuzz"], capture_output=True, text=True, env=os.environ | limits)
    assert done.returncode == 0, done.stderr[-3000:]
    assert min(map(int, done.stdout.split()[:4])) > 30


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rgcn", "light_gcn", "gps", "painn_forces"])
def test_a_workloads_library_matches_eager(name, library, monkeypatch):
    if not DATA.exists():
        pytest.skip("the workloads need outside data in ../shared/data")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from workloads import catalogue, inputs

    model, batches = catalogue.build(name, inputs.Inputs(DATA, 0.3 if name == "light_gcn" else 0.1))
    built, given = library(model.eval(), *batches(0)), {}
    code = type(model).forward.__code__
    for key, x in zip(code.co_varnames[1:], args := batches(1), strict=False):
        parts = {f"{key}_part_{i}": y for i, y in enumerate(parts_of(x))} if x.layout != torch.strided else {key: x}
        given |= parts | {f"{key}_shape_{i}": size for i, size in enumerate(x.shape)}
    found = built(**{key: x for key, x in given.items() if key in built.inputs})
    for ours, theirs in zip(found.values(), torch.utils._pytree.tree_leaves(model(*args)), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
