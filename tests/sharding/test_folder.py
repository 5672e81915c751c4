"""Cutting a graph, and the folder that `gnnopt partition` writes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Layer, assert_close, dgl, gather_and_sum, needs_dgl, propagate
from sharded_cases import pair
from typer.testing import CliRunner

import gnnopt
from gnnopt.cli import app
from gnnopt.graph.structure import Structure
from gnnopt.sharding import cutting, folder

STORED = Path(__file__).with_name("format1")
"""Two parts of `example()`, as the first format has them."""


def example():
    src = np.arange(50) * 7 % 20
    dst = (src + np.arange(50) % 3 + 1) % 20
    return {"src": src, "dst": dst, "num_nodes": 20, "x": np.arange(60.0).reshape(20, 3), "w": np.arange(50.0)}


def partition(*arguments):
    return CliRunner().invoke(app, ["partition", *map(str, arguments)])


@pytest.fixture
def file(tmp_path):
    np.savez(tmp_path / "g.npz", **example(), notes=np.zeros(7))
    return tmp_path / "g.npz"


def from_folder(path):
    def forward(self, graph):
        return propagate(graph, graph.ndata["x"], lambda e: e.src["x"] * e.data["w"][:, None])

    given = {name: torch.as_tensor(x) for name, x in example().items()}
    whole = gnnopt.Graph(given["src"], given["dst"], 20)
    whole.ndata["x"], whole.edata["w"] = given["x"], given["w"]
    (eager, compiled), s = pair(Layer(forward)), gnnopt.shard(path)
    sums = gnnopt.compile(gather_and_sum, backend="reference")(s.graph.ndata["x"], s.edge_index)
    expected = eager(whole), gather_and_sum(given["x"], torch.stack(whole.edges()))
    assert_close([compiled(s.graph), sums], [y[s.nodes] for y in expected])
    return s.nodes.tolist()


def test_a_stored_folder_of_the_first_format_opens(ranks):
    assert sorted(node for own in ranks.run(2, from_folder, STORED) for node in own) == list(range(20))


def test_ranks_load_what_the_command_wrote(ranks, file, tmp_path):
    result = partition(file, "--parts", 3, "--out", tmp_path / "new" / "shards")
    assert result.exit_code == 0 and "Node features: x. Edge features: w." in result.stdout, result.output
    assert "Left out 'notes'" in result.stderr
    ranks.run(3, from_folder, tmp_path / "new" / "shards")


def error_of_loading(path):
    with pytest.raises(Exception) as caught:
        gnnopt.shard(path)
    return str(caught.value)


def test_a_folder_that_does_not_fit_is_refused_on_every_rank(ranks, tmp_path):
    def damaged(name, change):
        change(copy := Path(shutil.copytree(STORED, tmp_path / name)))
        return copy

    cases = {
        "upgrade gnnopt": lambda x: (x / "shards.json").write_text('{"format": 2}'),
        "shards.json is damaged": lambda x: (x / "shards.json").write_text("{"),
        "it has no shards.json": lambda x: (x / "shards.json").unlink(),
        "part-1.npz is damaged": lambda x: (x / "part-1.npz").write_bytes((x / "part-1.npz").read_bytes()[:-40]),
        "to another rank": lambda x: shutil.copy(x / "part-0.npz", x / "part-1.npz"),
    }
    for i, (message, change) in enumerate(cases.items()):
        assert all(message in error for error in ranks.run(2, error_of_loading, damaged(str(i), change)))
    assert "holds 2 shards, but the process group has 1" in ranks.run(1, error_of_loading, STORED)[0]


def test_a_folder_that_holds_something_is_left_alone(file, tmp_path):
    result = partition(file, "--parts", 2, "--out", tmp_path)
    assert result.exit_code and "not an empty folder" in result.stderr and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("out", [".", "../here/", "../link", "../loose"])
def test_any_empty_folder_takes_the_shards_and_stays_itself(out, file, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir(0o750)
    (tmp_path / "link").symlink_to("here")
    (tmp_path / "loose").symlink_to("not/yet")
    monkeypatch.chdir(here)
    before = here.stat()[:2]
    assert not partition(file, "--parts", 2, "--out", out).exit_code
    assert sorted(os.listdir(out)) == ["part-0.npz", "part-1.npz", "shards.json"] and here.stat()[:2] == before


STOPPED = """
import os, signal, sys, numpy
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
from gnnopt.cli import app
save, number = numpy.savez, int(sys.argv.pop())
numpy.savez = lambda *args, **arrays: (save(*args, **arrays), os.kill(os.getpid(), number))
app()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "exists"),
    [(signal.SIGINT, True), (signal.SIGTERM, False), (signal.SIGKILL, True), (signal.SIGKILL, False)],
)
def test_an_interrupted_run_leaves_no_draft(stop, exists, file, tmp_path):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    before = sorted(tmp_path.rglob("*"))
    command = [sys.executable, "-c", STOPPED, "partition", file, "--parts", "2", "--out", out, str(int(stop))]
    assert subprocess.run(command, capture_output=True).returncode in (128 + stop, -stop)
    assert (sorted(tmp_path.rglob("*")) == before) == (stop != signal.SIGKILL)
    assert not partition(file, "--parts", 2, "--out", out).exit_code and not list(tmp_path.rglob(".*"))


def test_named_nodes_are_listed_beside_the_shards(tmp_path):
    (tmp_path / "g.csv").write_text('source,target\nann,"b, jr"\n"b, jr",cy\n')
    result = partition(tmp_path / "g.csv", "--parts", 4, "--out", tmp_path / "out", "--json")
    assert sum(part["nodes"] for part in json.loads(result.stdout)["parts"]) == 3
    assert (tmp_path / "out" / "node_ids.csv").read_text() == 'node,id\n0,ann\n1,"b, jr"\n2,cy\n'


def test_features_of_a_dgl_file(tmp_path):
    needs_dgl()
    graph = dgl.graph(([2, 0, 1], [0, 1, 2]))
    graph.ndata["h"], graph.edata["h"] = torch.arange(3.0), torch.arange(3) + 5
    dgl.save_graphs(str(tmp_path / "g.bin"), [graph])
    assert not partition(tmp_path / "g.bin", "--parts", 2, "--out", tmp_path / "out").exit_code
    for rank in range(2):
        cut, by_node, by_edge = folder.read_part(tmp_path / "out", folder.read_index(tmp_path / "out"), rank)
        assert (by_node["h"].tolist(), (by_edge["h"] - 5).tolist()) == (cut.nodes.tolist(), cut.edges.tolist())


@pytest.mark.parametrize("with_metis", [True, False])
def test_random_cuts_cover_the_graph_in_parts_of_unequal_length(with_metis, monkeypatch):
    if with_metis:
        pytest.importorskip("pymetis")
    monkeypatch.setattr(cutting, "has_metis", lambda: with_metis)
    rng = np.random.default_rng(0)
    for trial in range(150):
        nodes, parts, degree = rng.integers(1, 60), int(rng.integers(2, 6)), rng.integers(4)
        dst = np.arange(nodes).repeat(degree) if trial % 2 else rng.integers(nodes, size=nodes * degree)
        graph = Structure(src := rng.integers(nodes, size=len(dst)), dst, int(nodes), int(nodes))
        cuts = list(cutting.cuts(graph, owner := cutting.owners(graph, parts), parts))
        for rank, cut in enumerate(cuts):
            assert all(map(np.array_equal, cut, cutting.cut(graph, owner, rank, parts)))
            assert np.array_equal(cut.edges, np.flatnonzero(np.isin(dst, cut.nodes)))
            assert set(cut.halo) == set(src[cut.edges]) - set(cut.nodes)
        assert sorted(np.concatenate([cut.nodes for cut in cuts])) == list(range(nodes))
        assert len({len(cut.nodes) for cut in cuts}) > 1 and (len({len(cut.edges) for cut in cuts}) > 1 or not degree)


def test_metis_cuts_less_than_ranges(monkeypatch):
    pytest.importorskip("pymetis")
    ring = np.random.default_rng(0).permutation(400)
    graph, halos = Structure(ring, np.roll(ring, 1), 400, 400), []
    for with_metis in (True, False):
        monkeypatch.setattr(cutting, "has_metis", lambda: with_metis)  # noqa: B023
        halos.append(sum(len(cut.halo) for cut in cutting.cuts(graph, cutting.owners(graph, 4), 4)))
    assert halos[0] < 20 < 200 < halos[1]
