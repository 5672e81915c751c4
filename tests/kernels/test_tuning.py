"""Launch settings, and the search that chooses among them."""

import itertools
import json
import math

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DEVICE, WITHOUT_INTERPRETER, any_graph, assert_close, output_of, results, start_python
from torch import nn

import gnnopt
from gnnopt.graph.ends import End
from gnnopt.runtime import spmm

pytest.importorskip("triton")
from triton.runtime.errors import OutOfResources

from gnnopt.kernels.triton import modules, tuning
from gnnopt.kernels.triton.settings import OPTIONS, Settings

EACH = [Settings(**{name: option}) for name, options in OPTIONS.items() for option in options[1:]]
LAYERS = {
    "attention": (lambda: pyg.GATv2Conv(6, 16, 3, dropout=0.3), Settings(4, 4, 2, 2)),
    "maximum": (lambda: pyg.EdgeConv(nn.Linear(12, 64)), Settings(4, 2, 8, 4)),
    "mixture": (lambda: pyg.GMMConv(6, 64, 2, 3), Settings(4, 8, 4, 1)),
}


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 5)


@pytest.fixture
def launches(monkeypatch):
    """Grows by the source, rows and warps of each launch."""
    seen, launch = [], modules.launch

    def record(function, grid, args, **settings):
        seen.append((function.fn.__module__, settings["ROWS"], settings["num_warps"]))
        launch(function, grid, args, **settings)

    monkeypatch.setattr(modules, "launch", record)
    return seen


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_settings_change_at_most_the_order_of_sums(name, monkeypatch):
    (make, mixed), index = LAYERS[name], torch.stack(any_graph(10, 12, hub=6, loops=False, isolated=1).edges())
    args = [torch.randn(10, 6, requires_grad=True), index]
    args += [torch.rand(index.shape[1], 2, requires_grad=True)] * (name == "mixture")
    compiled, args = gnnopt.compile(make().to(DEVICE), backend="triton", strict=True), [x.to(DEVICE) for x in args]

    def run(settings):
        monkeypatch.setattr(tuning, "DEFAULT", settings)
        torch.manual_seed(1)
        return results(compiled, args)

    expected = run(Settings())
    assert_close(run(mixed), expected)
    if DEVICE == "cpu":  # On a GPU, Triton may lay out the rows of other source differently.
        assert all(map(torch.equal, run(Settings(unroll=mixed.unroll)), expected))


@pytest.mark.parametrize("settings", EACH, ids=str)
def test_each_option_gives_a_sum_the_same_bits(settings, monkeypatch):
    graph = gnnopt.Graph(*any_graph(9, 12, hub=7, loops=False).edges(), 9)
    x, weight = torch.randn(9, 40, device=DEVICE), torch.randn(graph.num_edges, device=DEVICE)
    expected = gnnopt.ops.spmm(graph, x, weight, method="csr", backend="triton")
    monkeypatch.setattr(tuning, "DEFAULT", settings)
    assert torch.equal(gnnopt.ops.spmm(graph, x, weight, method="csr", backend="triton"), expected)


def test_a_window_sorts_rows_only_among_their_neighbours():
    end = End(torch.repeat_interleave(torch.tensor([1, 2, 3, 1, 4, 0, 2])).int(), 7)
    assert end.tasks().rows[:, 0].tolist() == [4, 2, 1, 6, 0, 3, 5]
    assert end.tasks(3).rows[:, 0].tolist() == [2, 1, 0, 4, 3, 5, 6]


def cost(settings):
    return 10 + abs(math.log2(settings.unroll) - 1) + (settings.vector != 8) + settings.warps / 4 + settings.window


def test_the_search_finds_the_best_in_a_number_of_trials_that_adds_rather_than_multiplies():
    times = tuning.search(cost, math.inf)
    assert next(iter(times)) == min(itertools.starmap(Settings, itertools.product(*OPTIONS.values())), key=cost)
    assert len(times) == 1 + len(EACH)


def test_the_search_stops_at_its_deadline():
    tried = []
    times = tuning.search(lambda settings: tried.append(settings) or cost(settings), 3, clock=lambda: len(tried))
    assert list(times) == [Settings(), Settings(window=512), Settings(unroll=4)]


def test_a_gain_within_noise_and_a_block_that_does_not_fit_are_passed_over():
    def measure(settings):
        if settings.warps > 1:
            raise OutOfResources(2, 1, "shared memory")
        return 1 if settings == Settings() else 0.99

    assert next(iter(tuning.search(measure, math.inf))) == Settings()


@pytest.fixture
def timings(monkeypatch, tmp_path, launches):
    """A timer under which more warps are faster. Grows by one for each timing."""
    timed = []

    def milliseconds(run):
        run()
        timed.append(launches[-1])
        return 1 / launches[-1][2]

    monkeypatch.setattr(tuning, "timer_for", lambda device: tuning.Timer("stand-in", milliseconds))
    monkeypatch.setattr(tuning, "MIN_NUMBERS", 16 * 16)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GNNOPT_TUNING_SECONDS", "inf")
    yield timed
    spmm._fused.cache_clear()


def warps_of_a_sum(launches, edges=20, as_new_process=False):
    if as_new_process:
        spmm._fused.cache_clear()
    graph, x = gnnopt.Graph(torch.arange(edges) % 7, torch.arange(edges) % 8, 8), torch.randn(8, 16)
    y = gnnopt.ops.spmm(graph, x.to(DEVICE), backend="triton")
    assert_close([y.cpu()], [torch.zeros_like(x).index_add(0, graph.dst, x[graph.src])])
    return launches[-1][2]


def test_a_kernel_is_searched_once_for_graphs_of_a_size_and_remembered_on_disk(timings, launches):
    assert (warps_of_a_sum(launches, 15, as_new_process=True), timings) == (1, [])
    assert warps_of_a_sum(launches) == 4
    # Eight numbers a thread is this kernel's default, and is not timed twice.
    assert (searched := len(timings)) == len(EACH)
    assert [warps_of_a_sum(launches, 22), warps_of_a_sum(launches, as_new_process=True)] == [4, 4]
    assert len(timings) == searched
    warps_of_a_sum(launches, 40)
    assert len(timings) == 2 * searched


@pytest.mark.parametrize("damage", ['{"warps": 2', '{"warps": 3}', '{"warps": 2.0}', '{"lanes": 2}', "[]"])
def test_a_damaged_entry_is_searched_for_again(damage, timings, tmp_path):
    best = tuning.best_settings("kernel", "card", cost)
    (entry,) = tmp_path.glob("*/gnnopt-settings-*")
    entry.write_text(damage)
    assert tuning.best_settings("kernel", "card", cost) == best == Settings(**json.loads(entry.read_text()))
    assert tuning.best_settings("kernel", "another card", lambda settings: 1) == Settings()


def test_what_keeps_the_default(timings, launches, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "timer_for", lambda device: None)
        assert warps_of_a_sum(launches, as_new_process=True) == 1
    assert warps_of_a_sum(launches) == 4
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert warps_of_a_sum(launches) == 1
    monkeypatch.setenv("GNNOPT_TUNING_SECONDS", "0")
    assert warps_of_a_sum(launches, as_new_process=True) == 1
    for text in ("-1", "nan", "soon"):
        monkeypatch.setenv("GNNOPT_TUNING_SECONDS", text)
        with pytest.raises(ValueError, match="GNNOPT_TUNING_SECONDS must be"):
            warps_of_a_sum(launches, as_new_process=True)


@pytest.mark.slow
def test_machine_code_follows_the_settings():
    source = """
        import json, re, torch, gnnopt, torch_geometric.nn as pyg
        from machine_code import compiling
        from gnnopt.kernels.triton import tuning
        from gnnopt.kernels.triton.settings import OPTIONS, Settings

        def facts(step, **settings):
            tuning.DEFAULT = Settings(**settings)
            with compiling(90) as binaries:
                step()
            last = binaries[-1]
            warps = int(re.search(r'num-warps" = (\\d+)', last.ttgir)[1])
            return [sum(x.spilled_bytes for x in binaries), last.first_loop().count("LDG.E.128"), warps]

        graph, x = gnnopt.Graph([0, 1], [1, 2], 3), torch.randn(3, 64, requires_grad=True)
        product = lambda: gnnopt.ops.spmm(graph, x, method="csr", backend="triton")
        found = {f"{name}={y}": facts(product, **{name: y}) for name in OPTIONS for y in OPTIONS[name][1:]}
        monet = gnnopt.compile(pyg.GMMConv(64, 64, 2, 3), backend="triton", strict=True)
        step = lambda: monet(x, torch.stack([graph.src, graph.dst]), torch.rand(2, 2)).sum().backward()
        print(json.dumps(found | {"monet": facts(step, vector=4)}))
    """
    # Spilled bytes, 128-bit loads in one step of the edge loop, and warps.
    assert json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER))) == {
        "window=512": [0, 2, 1],
        **{f"unroll={n}": [0, 2 * n, 1] for n in (2, 4, 8)},
        **{f"vector={n}": [0, n // 4, 1] for n in (2, 4, 8)},
        **{f"warps={n}": [0, 2, n] for n in (2, 4)},
        "monet": [0, 1, 1],
    }
