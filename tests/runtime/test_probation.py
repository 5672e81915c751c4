"""A kernel has a trial on each kind of GPU, and one that fails costs a warning. The CPU stands in for a GPU."""

import contextlib
import copy
import random
import sys

import pytest
import torch
from helpers import (
    DEVICE,
    HAS_DGL,
    Layer,
    Plain,
    any_graph,
    assert_close,
    assert_matches,
    fn,
    propagate,
    randn,
    results,
)
from layers import any_layer, inputs

import gnnopt
from gnnopt import ops
from gnnopt.deploy import archive, machines
from gnnopt.deploy.loading import Loaded
from gnnopt.kernels.sequence import Launcher
from gnnopt.runtime import backends, probation, spmm, trial
from gnnopt.traversal import search

pytest.importorskip("triton")
from gnnopt.kernels.triton import modules
from gnnopt.quant import tried

pytestmark = pytest.mark.usefixtures("launch_by_launch")

interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="it gives CPU tensors to Triton's interpreter")
CUDA = torch.device("cuda", 0)


def as_a_new_process():
    probation._warned.clear()
    for function in (spmm._fused, search._engine, tried.tried_on):
        function.cache_clear()


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """Grows by one for each trial."""
    held, verdict = [], probation.Probation._verdict
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(probation, "kind_of", lambda device: "one card")
    monkeypatch.setattr(probation.Probation, "_verdict", lambda *args: (held.append(1), verdict(*args))[1])
    for name, size in {"NODES": 13, "EDGES": 30, "HUB_EDGES": 5}.items():
        monkeypatch.setattr(trial, name, size)
    monkeypatch.setattr(trial, "_keyed_graph", trial._keyed_graph.__wrapped__)
    as_a_new_process()
    yield held
    as_a_new_process()


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(gnnopt.FallbackWarning, match=match) as caught:
        yield
    assert sum(x.category is gnnopt.FallbackWarning for x in caught) == 1


def refuse(*args, **settings):
    raise RuntimeError("at 3:4: def kernel\nptxas fatal")


def skew_results(monkeypatch, is_hit=lambda: True):
    run = Launcher.run

    def skewed(*args):
        return [x * 1.2 if x.is_floating_point() and is_hit() else x for x in run(*args)]

    monkeypatch.setattr(Launcher, "run", skewed)


def case(name="gat", dtype=torch.float64):
    return any_layer(name, 4, 2, 2, dtype), *inputs(name, any_graph(8, 20), 4, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", ["sage", "gat", "edgeconv", "gmm"])
def test_sound_kernels_pass(name, dtype, trials):
    assert_matches(*case(name, dtype))
    assert len(trials) >= 2


@interpreted
def test_a_verdict_serves_later_processes_on_that_kind_of_device_only(trials, monkeypatch, tmp_path):
    def trials_in_a_new_process():
        as_a_new_process()
        trials.clear()
        model, *args = case("sage")
        assert_matches(model, *args, compiled=assert_matches(model, *args, backend="triton"))
        return len(trials)

    count = trials_in_a_new_process()
    assert count >= 2 and trials_in_a_new_process() == 0
    next(tmp_path.rglob("gnnopt-verdict-1.txt")).write_bytes(b"pas\xff")
    assert trials_in_a_new_process() == 1
    monkeypatch.setattr(probation, "kind_of", lambda device: "another card")
    assert trials_in_a_new_process() == count


def test_a_trial_leaves_the_generator_alone():
    model, *args = case()
    state = torch.get_rng_state()
    gnnopt.compile(model)(*args).sum().backward()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", ["gat", "edgeconv"])
def test_a_wrong_kernel_never_gives_the_result_and_is_remembered(name, is_backward, trials, monkeypatch):
    skew_results(monkeypatch, lambda: not is_backward or torch._C._current_graph_task_id() >= 0)
    model, *args = case(name)
    for has_trials in (True, False):
        as_a_new_process()
        trials.clear()
        with one_warning("differs from plain torch's.*gnnopt doctor"):
            assert_matches(model, *args, compiled=assert_matches(model, *args))
        assert bool(trials) == has_trials


@interpreted
def test_a_kernel_that_cannot_be_built_is_tried_again_by_the_next_process(monkeypatch):
    model, *args = case("sage")
    with monkeypatch.context() as patch, one_warning("RuntimeError: ptxas fatal. Its work runs in plain torch"):
        patch.setattr(modules, "launch", refuse)
        assert_matches(model, *args, compiled=assert_matches(model, *args, backend="triton"))
    as_a_new_process()
    assert_matches(model, *args, backend="triton")


@pytest.mark.parametrize("seed", range(8))
def test_a_launch_may_fail_at_any_point_of_a_step_with_second_derivatives(seed, monkeypatch):
    rng, run = random.Random(seed), Launcher.run
    reduce, left = rng.choice([fn.sum, fn.mean, fn.max]), [seed % 4]

    def forward(self, graph, x):
        y = propagate(graph, x, lambda e: (e.src["x"] * e.dst["x"] * self.w).sin(), reduce)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    def failing(*args):
        left[0] -= 1
        return (run if left[0] >= 0 else refuse)(*args)

    monkeypatch.setattr(probation, "kind_of", lambda device: None)
    monkeypatch.setattr(Launcher, "run", failing)
    model, args = Layer(forward, w=(3,)), (any_graph(9, 25, isolated=2, loops=False), randn(9, 3))
    with one_warning("ptxas fatal"):
        assert_matches(model, *args, compiled=assert_matches(model, *args))


def test_a_failure_in_a_backward_pass_that_the_model_drives_is_not_taken_for_eager_message_passing(monkeypatch):
    def forward(self, graph, x):
        y = propagate(graph, x, lambda e: (e.src["x"] * e.dst["x"]).sin())
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    monkeypatch.setattr(Launcher, "run", refuse)
    with one_warning("ptxas fatal"):
        assert_matches(Layer(forward), any_graph(9, 25), randn(9, 3))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_what_is_not_the_kernels_fault_is_raised_and_not_held_against_it(error, monkeypatch):
    def raising(*args):
        raise error

    model, *args = case("sage")
    compiled = gnnopt.compile(model)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Launcher, "run", raising)
        compiled(*args)
    assert_matches(model, *args, compiled=compiled)


def quantised(bits):
    def run(graph, x, backend):
        torch.manual_seed(0)
        return gnnopt.quantize(any_layer("gcn", 4, 4, 1, x.dtype), (graph, x), bits=bits, backend=backend)(graph, x)

    return run


OPERATORS = {
    "csr": lambda graph, x, backend: ops.spmm(graph, x, method="csr", backend=backend),
    "tiles": lambda graph, x, backend: ops.spmm(graph, x, method="tiles", backend=backend),
    "search": lambda graph, x, backend: ops.bfs(graph, 1, backend=backend),
    "bitmm": lambda graph, x, backend: ops.bitmm((x > 0).long(), (x < 1).long().T, 1, 1, backend=backend),
    "8 bits": quantised(8),
    "2 bits": quantised(2),
}


@interpreted
@pytest.mark.parametrize("fault", ["none", "launch", "result"])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "2 bits")) for x in OPERATORS])
def test_written_kernels_are_tried_and_fall_back_too(name, fault, trials, monkeypatch):
    def wrong(function, grid, args, **settings):
        before = [(x, x.clone()) for x in args if isinstance(x, torch.Tensor)]
        launch(function, grid, args, **settings)
        for x, old in before:
            if not x.is_floating_point() and name == "search" and x.shape == (8 * trial.NODES,):
                x[x > 1] += 1
            elif name != "search" and not torch.equal(x.nan_to_num(), old.nan_to_num()):
                x += 1

    graph, x, launch = any_graph(8, 20), torch.randn(8, 4), modules.launch
    expected = OPERATORS[name](graph, x, "reference")
    monkeypatch.setattr(modules, "launch", {"none": launch, "launch": refuse, "result": wrong}[fault])
    with contextlib.nullcontext() if fault == "none" else one_warning("ptxas" if "launch" in fault else "differs"):
        assert_close([OPERATORS[name](graph, x, "triton")], [expected])
    assert trials


@interpreted
@pytest.mark.parametrize("fault", ["none", "launch", "result", "untried launch"])
def test_an_exported_file_is_compared_at_its_first_call_and_its_state_advances_once(fault, tmp_path, monkeypatch):
    def forward(self, x, index):
        self.calls.add_(1)
        return torch.zeros_like(x).index_add(0, index[1], x[index[0]].sin()) * self.calls

    model, args = Plain(forward).eval(), (torch.randn(8, 4), torch.randint(8, (2, 20)))
    model.register_buffer("calls", torch.zeros(1))
    monkeypatch.setattr(machines, "instruction_sets", list(machines.instruction_sets()[-1:]).copy)
    gnnopt.export(copy.deepcopy(model), args, tmp_path / "m.gnnopt")
    manifest, entries = archive.read(tmp_path / "m.gnnopt")
    loaded = Loaded(manifest, entries, machines.Triton(entries, torch.device("cpu")))
    monkeypatch.setattr("gnnopt.deploy.loading._MOST_TRIED_EDGES", 19 if "untried" in fault else 20)
    if "launch" in fault:
        monkeypatch.setattr(modules, "launch", refuse)
    elif fault == "result":
        skew_results(monkeypatch)
    with contextlib.nullcontext() if fault == "none" else one_warning("ptxas" if "launch" in fault else "differs"):
        assert_close([loaded(*args) for _ in range(3)], [model(*args) for _ in range(3)])


def test_profile_does_not_hide_a_failed_kernel(monkeypatch):
    monkeypatch.setattr("gnnopt.profiling.run.BURST_SECONDS", 0.0)
    monkeypatch.setattr(Launcher, "run", refuse)
    with one_warning("ptxas fatal"):
        assert gnnopt.profile(*case("sage")).difference.relative < 1e-9


@pytest.mark.parametrize("reason", ["ROCm", "this GPU has 7.5", "Triton cannot be imported"])
def test_an_unfit_gpu_runs_gnnopts_own_plain_program(reason, monkeypatch):
    """DGL's operators are taken away, as its wheel has none for CUDA."""
    model, *args = case()
    expected, select = results(model, args), backends.select
    monkeypatch.setattr(torch.version, "hip", "6.4" if reason == "ROCm" else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5) if "7.5" in reason else (8, 0))
    assert "Triton" not in reason or probation.unfitness(CUDA) is None
    monkeypatch.setitem(sys.modules, "triton.language", None)
    monkeypatch.setattr(backends, "select", lambda backend, device, *more: select(backend, CUDA, *more))
    if HAS_DGL:
        monkeypatch.setattr("dgl.backend.pytorch.sparse._gspmm", refuse)
    with one_warning(f"{reason}.*plain torch"):
        compiled = gnnopt.compile(model, strict=True)
        for _ in range(2):
            assert_close(results(compiled, args), expected)
    with one_warning(reason):
        assert machines.machine_for({}, ["triton"], CUDA).back_end == "reference"
    for name in ("csr", "search", "bitmm"):
        with one_warning(reason):
            found = OPERATORS[name](args[0], args[1], "auto")
        assert_close([found], [OPERATORS[name](args[0], args[1], "reference")])
