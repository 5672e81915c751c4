"""benchmarks/gpu.py, on the GPU if there is one and in the interpreter if not."""

import json
import os
import sys
import time
import warnings
from argparse import Namespace
from importlib import import_module

import pytest
import torch
from helpers import DATA, DEVICE, ROOT, dataset

import gnnopt

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def figures_of(module, function, *args):
    from on_gpu.worker import Case, execute

    found = {}
    execute(Case(getattr(import_module(f"on_gpu.{module}"), function), args), DEVICE, found.update)
    return found


@pytest.mark.slow
def test_the_command_outlives_a_failing_case(tmp_path, monkeypatch):
    import gpu

    options = ["--device", DEVICE, "--parts", "layers", "--layers", "EdgeConv", "--graphs", "missing.npz", "10x30"]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *options, "--json", str(tmp_path / "gpu.json")])
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    written = json.loads((tmp_path / "gpu.json").read_text())
    failed, last = written["results"]
    assert "missing.npz" in failed["error"]
    assert last["arguments"] == ["10x30", "EdgeConv"]
    best = min(last[peer]["ms"] for peer in ("pyg", "torch.compile") if peer in last)
    assert written["speed"] == pytest.approx(best / last["gnnopt"]["ms"])


def test_parity_comes_first_and_each_kernel_and_workload_has_a_case():
    import gpu

    from gnnopt.kernels.triton.settings import OPTIONS

    chosen = {"layers": list(gpu.layers.LAYERS), "workloads": list(gpu.WORKLOADS)}
    options = Namespace(data=None, graphs=None, scale=None, **chosen)
    cases = [case for part in gpu.PARTS for case in gpu.cases_of(part, options)]
    assert cases == sorted(cases, key=lambda case: not case.is_parity)
    kinds = {"layer", "spmm", "quantised", "search"}
    assert {x.function.__name__ for x in cases} >= {f"{x}_{y}" for x in kinds for y in ("parity", "speed")}
    assert len({x.args[0] for x in cases if x.function.__name__ == "workload_speed"}) == len(gpu.WORKLOADS) >= 15
    for name, values in OPTIONS.items():
        assert {getattr(settings, name) for settings in gpu.layers.MIXED} >= set(values[1:])


@pytest.mark.parametrize(
    "case",
    [
        ("layers", "layer_parity", "SAGE", "float16"),
        ("products", "spmm_parity", "tiles"),
        ("products", "spmm_speed", "32x100x16", 32),
        ("quantised", "bitmm_parity", 1, 2),
        ("quantised", "quantised_speed", "16x40x8", 8),
        ("search", "search_parity", 100),
        ("search", "search_speed", "10x20"),
    ],
    ids=lambda case: case[1],
)
@pytest.mark.slow
def test_cases_agree_with_their_references(case):
    if case[1] == "quantised_speed":
        pytest.importorskip("pymetis")
    found = figures_of(*case)
    assert found.keys().isdisjoint({"error", "fallbacks"}), found
    assert found["relative_error"] < 0.05
    assert ("speed" in found) == case[1].endswith("speed")


def test_generated_communities_are_dense_enough_for_tiles():
    from on_gpu.graphs import graph_on

    from gnnopt.kernels.products import MIN_DENSITY

    assert graph_on("cpu", "2000x100000x128")._structure.ordering("dst").density > MIN_DENSITY


def test_a_peer_that_fails_or_differs_leaves_gnnopts_figure():
    from on_gpu.contest import Entrant, contest

    def entrant(number):
        return Entrant.of(lambda: [torch.full((3,), number)])

    def refuse():
        raise torch.OutOfMemoryError("too large")

    found = {}
    with pytest.raises(ValueError, match="differ"):
        for figures in contest("cpu", entrant(1.0), {"large": refuse, "wrong": lambda: entrant(2.0)}, 1e-3):
            found |= figures
    assert "ms" in found["gnnopt"]
    assert found["large"] == {"failure": "OutOfMemoryError: too large"}
    assert "speed" not in found


@pytest.mark.parametrize("fault", ["the process died", "out of time"])
def test_a_peer_that_dies_or_hangs_leaves_gnnopts_figure(fault, monkeypatch):
    from on_gpu import worker

    def serve(connection, device):
        connection.send({"gnnopt": {"ms": 1}, "running": "peer"})
        time.sleep(60) if fault == "out of time" else os._exit(1)

    forking = worker.multiprocessing.get_context("fork")
    monkeypatch.setattr(worker.multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setattr(worker, "_serve", serve)
    written = []
    if fault == "out of time":
        monkeypatch.setattr(worker, "time", Namespace(monotonic=lambda: 1000 * len(written)))
    worker.Worker("cpu").run(None, 60, result := {}, lambda: written.append(dict(result)))
    assert written == [{"gnnopt": {"ms": 1}}]
    assert result == {"gnnopt": {"ms": 1}, "peer": {"failure": fault}}


def test_a_workloads_fallbacks_are_recorded_and_missing_data_is_named(tmp_path, monkeypatch):
    from workloads.catalogue import WORKLOADS, Workload

    def make(inputs):
        return torch.nn.Linear(2, 2), lambda step: (inputs.tensor(torch.ones(3, 2)),)

    def falling_back(model, backend):
        warnings.warn("model.py:1: this runs eagerly", gnnopt.FallbackWarning, 1)
        return model

    monkeypatch.setitem(WORKLOADS, "plain", Workload(make, 1, 1))
    monkeypatch.setattr("workloads.catalogue.compiled", falling_back)
    found = figures_of("whole", "workload_speed", "plain", "", 1)
    assert (found["fallbacks"], found["relative_error"]) == (["model.py:1: this runs eagerly"], 0)
    assert figures_of("whole", "workload_speed", "gps", str(tmp_path), 1) == {"not_run": "DATA_DIR lacks proteins.npz"}


def test_each_workload_trains_and_scales():
    from workloads import catalogue
    from workloads.inputs import Inputs

    dataset("proteins")
    for name in catalogue.WORKLOADS:
        model, batch = catalogue.build(name, Inputs(DATA, 0.02, DEVICE))
        *_, gradient = catalogue.outcome(model, batch(0))
        assert gradient.isfinite().all() and gradient.any(), name
    (once, nodes), (twice, more) = (Inputs(DATA, scale).edges("copter2", 100) for scale in (1, 2))
    assert (more, twice.tolist()) == (2 * nodes, torch.cat([once, once + nodes], 1).tolist())
    _, index, _, batch = Inputs(DATA, 10).small_graphs(0, 128)
    assert batch[-1] == 1279
    assert torch.equal(*batch[index])
