import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import output_of, start_python

from gnnopt.kernels.cpu.cache import call
from gnnopt.kernels.cpu.toolchain import find_toolchain

REFUSALS = {
    "any spelling": 'case "$*" in *-fopenmp*) echo "unsupported option" >&2; exit 1;; esac',
    "at linking": 'case "$*" in *"-fopenmp "*-shared*) echo "cannot find -lomp" >&2; exit 1;; esac',
    "nothing": "",
}


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    def refusing(what):
        (path := tmp_path / "compiler").write_text(f'#!/bin/sh\n{REFUSALS[what]}\nexec cc "$@"\n')
        path.chmod(0o755)
        monkeypatch.setenv("CC", str(path))
        return find_toolchain()

    return refusing


def team_library(toolchain, folder):
    toolchain.build(Path(__file__).with_name("team.c").read_text(), folder / "team.so")
    return ctypes.CDLL(str(folder / "team.so"))


def threads_that_visit(library, threads, count=100):
    visits, who = np.zeros(count + 2, np.int64), np.zeros(threads, np.int64)
    call(library.visit, threads, count, visits, who)
    assert visits.tolist() == [15] * count + [0, 0]
    return len(set(who.tolist()) - {0})


@pytest.mark.parametrize("refused", REFUSALS)
def test_each_task_is_done_once_by_as_many_threads_as_were_asked(refused, compiler, tmp_path):
    toolchain = compiler(refused)
    assert refused == "nothing" or not toolchain.has_openmp
    library = team_library(toolchain, tmp_path)
    for count in (0, 1, 2, 3, 7, 1000):
        assert [threads_that_visit(library, threads, count) for threads in (1, 3, 2, 5)] == [1, 3, 2, 5]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_pool_survives_a_lack_of_threads_several_callers_and_a_fork(compiler, tmp_path):
    library = team_library(compiler("any spelling"), tmp_path)
    for left, expected in ((0, 1), (1, 2), (100, 4)):
        ctypes.c_int.in_dll(library, "threads_left").value = left
        assert threads_that_visit(library, 4) == expected
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda count: threads_that_visit(library, 3, count), range(300))
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
                os._exit(threads_that_visit(library, 3))
            finally:
                os._exit(0)
        assert {3} <= set(found) <= {1, 3}
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.slow
def test_a_model_trains_on_several_threads_without_openmp_and_no_bit_changes(compiler):
    compiler("any spelling")
    source = """
        import psutil, torch, gnnopt
        from torch_geometric.nn import GATConv

        torch.manual_seed(0)
        model, x, index = GATConv(32, 16, heads=2), torch.randn(3000, 32), torch.randint(3000, (2, 30_000))
        index[1, :5000] = 0
        def step(model, threads):
            torch.set_num_threads(threads)
            y = model(x, index)
            return y, *torch.autograd.grad(y, model.lin.weight, y.detach())

        compiled, expected = gnnopt.compile(model, strict=True), step(model, 3)
        alone, before = step(compiled, 1), psutil.Process().threads()
        together, after = step(compiled, 3), psutil.Process().threads()
        torch.testing.assert_close(together, expected, rtol=1e-3, atol=1e-3)
        print(all(map(torch.equal, alone, together)), len({x.id for x in after} - {x.id for x in before}) >= 2)
    """
    assert output_of(start_python(source)) == "True True\n"
