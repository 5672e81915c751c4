import json
import sys
import xml.etree.ElementTree as ET

import pytest
import torch
from helpers import ROOT, needs_dgl


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.slow
def test_the_command_writes_json(tmp_path, monkeypatch):
    needs_dgl()
    import run

    monkeypatch.setattr("suite.race.median_seconds", lambda steps, rounds: [1.0 + i for i in range(len(steps))])
    files = ["--json", tmp_path / "out.json"]
    options = ["--graphs", "50x400", "--layers", "GATConv", "--peers", "PyG", "PyG sparse", "--parts", "layers"]
    monkeypatch.setattr(sys, "argv", ["run.py", *map(str, [tmp_path, *files, *options, "ablation"])])
    run.main()
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert [(row["mode"], row["against the best peer"]) for row in parts["layers"]] == [
        ("training", 0.25),
        ("inference", 0.25),
    ]
    moved = {row["passes"]: row["counted MiB moved"] for row in parts["ablation"]}
    assert moved["no pass"] > moved["+ reorder"] > moved["+ fuse"] > 0


def test_the_chart_leaves_out_a_peer_that_fails(tmp_path):
    from suite import chart

    steps = [{"workload": "a", "eager": 90.0, "torch.compile": "fails", "gnnopt": 2.0}]
    chart.draw({"jobs": [{"job": "b", "cold": 0.7, "warm": 1.6}], "workloads": steps}, tmp_path / "out.svg")
    assert {"a", "b", "45", "0.7", "1.6"} <= set(ET.parse(tmp_path / "out.svg").getroot().itertext())


def test_a_contender_with_a_wrong_result_is_not_timed():
    from suite.race import race

    with pytest.raises(SystemExit, match="layer: wrong differs"):
        race("layer", {"right": lambda: [torch.ones(3)], "wrong": lambda: [torch.ones(3) * 1.1]}, 1)


@pytest.mark.usefixtures("launch_by_launch")
def test_bytes_are_counted_as_stated():
    from helpers import Layer, propagate, random_graph
    from suite.traffic import counted_bytes

    import gnnopt

    model, graph = gnnopt.compile(Layer(lambda self, g, x: propagate(g, x))), random_graph(30, 200, loops=False)
    x = torch.ones(30, 8)
    model(graph, x)
    assert counted_bytes(lambda: [model(graph, x)]) == 200 * (4 + 32) + 2 * x.nbytes


def test_the_workloads_part_gives_a_row_to_one_that_fails(tmp_path, monkeypatch):
    needs_dgl()
    from suite.race import Settings
    from suite.whole import workloads
    from workloads.catalogue import WORKLOADS, Workload

    for name, width in {"sound": 2, "broken": 3}.items():
        built = torch.nn.Linear(2, 2), lambda step, width=width: (torch.ones(3, width),)
        monkeypatch.setitem(WORKLOADS, name, Workload(lambda inputs, built=built: built, 1.5, 1))
    broken, sound = workloads(Settings(tmp_path, None, (), (), 1, (), ["broken", "sound"]))
    assert list(broken) == list(sound)
    assert (broken["speed"], sound["failure"], sound["target"]) == (None, None, 1.5)
    assert "RuntimeError" in broken["failure"]
    assert sound["speed"] == sound["eager"] / sound["gnnopt"]


def test_a_features_part_runs_its_script_with_the_flags_that_follow(monkeypatch):
    needs_dgl()
    import run

    commands = []
    monkeypatch.setattr(run.subprocess, "call", commands.append)
    monkeypatch.setattr(sys, "argv", ["run.py", "data", "--parts", *run.FEATURES, "--", "--parts", "one"])
    run.main()
    assert [x[1].stem for x in commands if x[1].exists() and x[-2:] == ["--parts", "one"]] == list(run.FEATURES)
