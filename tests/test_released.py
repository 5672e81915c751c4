"""What each release stored still opens, and what it offered is still there."""

import inspect
import json
import pickle

import pytest
import torch
import typer.main
from helpers import DATA, assert_close, needs_dgl

import gnnopt
from gnnopt import function, models, ops
from gnnopt.cli import app

RELEASES = sorted(path for path in (DATA.parent / "released").glob("*") if path.is_dir())
each_release = pytest.mark.parametrize(
    "release",
    [pytest.param(path, id=path.name) for path in RELEASES]
    or [pytest.param(None, marks=pytest.mark.skip("released files are outside data, and ../shared is absent"))],
)


@each_release
def test_stored_files_give_their_recorded_results(release):
    needs_dgl()
    expected, graph, compiled, state = (
        torch.load(release / f"{name}.pt", weights_only=False)
        for name in ("expected", "graph", "compiled", "quantised")
    )
    assert_close([graph.src, graph.dst], [expected["src"], expected["dst"]])
    assert_close([compiled.eval()(graph, expected["x"])], [expected["compiled"]])
    quantised = gnnopt.quantize(models.GCN(16, 8, 4).eval(), (graph, expected["x"]), bits=4)
    quantised.load_state_dict(state)
    assert_close([quantised(graph, expected["x"])], [expected["quantised"]])


@each_release
def test_names_and_parameters_are_kept(release):
    homes = {"gnnopt": gnnopt, "ops": ops, "function": function, "models": models, "Graph": gnnopt.Graph}
    for name, parameters in json.loads((release / "surface.json").read_text()).items():
        home, member = name.split(".")
        if home == "cli":
            flags = {x for option in typer.main.get_command(app).commands[member].params for x in option.opts}
            assert flags >= set(parameters), name
            continue
        found = getattr(homes[home], member)
        if parameters:
            assert [x for x in inspect.signature(found).parameters if x in parameters] == parameters, name


def test_a_loaded_graph_is_found_where_old_pickles_name_it(tmp_path):
    (tmp_path / "edges.txt").write_text("a b\nb c\n")
    saved = pickle.dumps(gnnopt.load_graph(tmp_path / "edges.txt"), 2)
    old = saved.replace(b"gnnopt.io.files", b"gnnopt.graph.files")
    assert old != saved
    assert list(pickle.loads(old).node_ids) == ["a", "b", "c"]


def test_a_graph_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gnnopt.Graph, "__getstate__", lambda self: {"_format": 99})
        saved = pickle.dumps(gnnopt.Graph([0], [1], 2))
    with pytest.raises(ValueError, match="format 99; upgrade"):
        pickle.loads(saved)
