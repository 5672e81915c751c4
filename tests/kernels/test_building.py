"""Triton kernels are built side by side ahead of their launch, and large ones compile within their limits."""

import json
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DEVICE, ROOT, WITHOUT_INTERPRETER, any_graph, output_of, start_python

import gnnopt

pytest.importorskip("triton")
from gnnopt.kernels.triton import calls, modules

SCRIPT = ROOT / "scripts" / "compile_kernels.py"


def without_a_gpu(source, cache):
    """Returns what the source prints as JSON. Triton compiles for sm_90 there."""
    prelude = f"""
        import json, sys, threading, torch, triton, gnnopt
        sys.path.insert(0, {str(SCRIPT.parent)!r})
        from compile_kernels import stand_in_for_a_gpu
        from gnnopt.kernels.triton import building, calls, modules
        stand_in_for_a_gpu(90)
    """
    environment = WITHOUT_INTERPRETER | {"TRITON_CACHE_DIR": str(cache)}
    return json.loads(output_of(start_python(prelude + source, env=environment)))


@pytest.mark.parametrize("hub", [0, 6])
def test_builds_are_what_a_run_launches(hub, monkeypatch):
    foreseen, launched, run = [], [], calls.TritonLauncher.run

    def foresee(self, graph, tensors):
        for x in self.builds(graph):
            foreseen.append((getattr(modules.load_module(x.source), x.name), x.types, x.rows, x.warps))
        return run(self, graph, tensors)

    def launch(function, grid, args, ROWS, num_warps):
        launched.append((function, tuple(x.dtype for x in args[:-1]), ROWS, num_warps))

    monkeypatch.setattr("gnnopt.graph.tasks.TASK_EDGES", 5)
    monkeypatch.setattr(calls.TritonLauncher, "run", foresee)
    monkeypatch.setattr(modules, "launch", launch)
    model = gnnopt.compile(pyg.GATConv(4, 8, 2, dropout=0.5).to(DEVICE, torch.bfloat16), backend="triton", strict=True)
    index = torch.stack(any_graph(8, 4, hub=hub).edges()).to(DEVICE)
    model(torch.randn(8, 4).to(DEVICE, torch.bfloat16), index).sum().backward()
    assert foreseen == launched
    assert any(function.fn.__name__ == "chunks_0" for function, *_ in launched) == bool(hub)


@pytest.mark.slow
def test_kernels_are_built_on_other_threads_and_no_launch_builds_one(tmp_path):
    source = """
        import functools, os, torch_geometric.nn as pyg
        from helpers import any_graph
        from gnnopt.runtime import backends
        threads, launched, make = [], [], triton.compiler.ASTSource.make_ir
        meeting = threading.Barrier(2, timeout=60)

        def make_ir(*args):
            threads.append(threading.current_thread().name)
            if len(threads) <= 2:
                meeting.wait()
            return make(*args)

        def launch(function, grid, args, **settings):
            settings.update(modules.OPTIONS, INDEX=triton.language.int32)
            launched.append(function.run(*args, grid=grid, warmup=True, **settings).name)

        triton.compiler.ASTSource.make_ir, modules.launch, os.cpu_count = make_ir, launch, lambda: 2
        backends._triton = backends.on_triton
        model = gnnopt.compile(pyg.GATConv(4, 8), backend="triton", strict=True)
        model(torch.randn(9, 4), torch.stack(any_graph(9, 9, hub=200).edges()))
        print(json.dumps([threads, launched]))
    """
    threads, launched = without_a_gpu(source, tmp_path)
    assert {"chunks_0", "rows"} == set(launched)
    assert len(threads) == len(launched) and "MainThread" not in threads


@pytest.mark.slow
def test_a_build_that_fails_stops_no_other_and_fails_again_at_its_launch(tmp_path):
    source = """
        text = "import triton\\nimport triton.language as tl\\n@triton.jit\\n"
        text += "def rows(x, count, ROWS: tl.constexpr, INDEX: tl.constexpr):\\n"
        text += "    tl.store(x + tl.arange(0, ROWS), 1)\\n"
        bad, good = (building.Build(text, "rows", (torch.float32,), rows, 1) for rows in (3, 4))
        with triton.AsyncCompileMode(None):
            building.build_all([bad, good], torch.device("cpu"))
        try:
            bad.start()
        except triton.CompilationError as error:
            triton.compiler.ASTSource.make_ir = None
            print(json.dumps([str(error), good.start().name]))
    """
    error, name = without_a_gpu(source, tmp_path)
    assert "power of 2" in error and name == "rows"


@pytest.mark.slow
def test_machine_code_of_joined_rows(tmp_path):
    """Triton 3.6 fails on a gather along one axis to a longer result, which a row that stays whole would need."""
    source = """
        from helpers import any_graph
        from machine_code import compiling
        from gnnopt.kernels.triton import parts
        index, found = torch.stack(any_graph(50, 200).edges()), []

        def layer(x, index):
            a, b = x[index[0]], x[index[1]]
            return x.new_zeros(len(x), 256).index_add(0, index[1], torch.cat([(a * b).tanh(), (a - b).exp()], 1).tanh())

        for parts._GROWTH, parts._SPARE in ((parts._GROWTH, parts._SPARE), (0, 0)):
            with compiling(90) as binaries:
                x = torch.randn(50, 128, requires_grad=True)
                gnnopt.compile(layer, backend="triton", strict=True)(x, index).sum().backward()
            found.append([max(x.spilled_bytes for x in binaries), any("tt.gather" in x.ttgir for x in binaries)])
        print(json.dumps(found))
    """
    assert without_a_gpu(source, tmp_path) == [[0, False], [0, True]]


def run_script(data, *options):
    command = [sys.executable, SCRIPT, data, "--jobs", "1", "--scales", "1", "--capabilities", "90", *options]
    return subprocess.run(command, env=WITHOUT_INTERPRETER, capture_output=True, text=True)


@pytest.mark.slow
def test_machine_code_of_a_workload_is_within_its_limits_and_the_script_says_when_not(tmp_path):
    options = "--workloads", "egnn", "--keep", tmp_path
    run_script(tmp_path, *options)
    figures = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert figures and all(spilled <= 1024 and not error for _, spilled, _, error in figures)
    next(tmp_path.iterdir()).write_text(json.dumps([1, 1025, 0, ""]))
    result = run_script(tmp_path, *options)
    assert result.returncode == 1 and "egnn on sm_90" in result.stdout and "spilled=1025" in result.stdout


@pytest.mark.slow
def test_the_script_names_a_missing_graph(tmp_path):
    result = run_script(tmp_path, "--workloads", "pna")
    assert result.returncode == 2 and "proteins.npz" in result.stderr
