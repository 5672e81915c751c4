import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import assert_matches, needs_dgl, output_of, random_graph, start_python
from layers import build, inputs

import gnnopt
from gnnopt.kernels.cpu import cache
from gnnopt.kernels.cpu.toolchain import run_compiler

STEP = """
    import hashlib, torch, gnnopt, helpers, layers
    torch.manual_seed(0)
    model, args = layers.build("gat", attn_drop=0.5), layers.inputs("gat", helpers.random_graph(hub=1100))
    tensors = helpers.results(gnnopt.compile(model, strict=True), args)
    print(hashlib.sha256(b"".join(x.detach().numpy().tobytes() for x in tensors)).hexdigest())
"""


@pytest.fixture
def fresh_step(tmp_path, monkeypatch, work):
    """Runs a layer as a new process would, on a cache of its own, and returns how many files it built."""
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path / "cache"))

    def step():
        monkeypatch.setattr(cache, "_loaded", {})
        cache.shipped.cache_clear()
        work.clear()
        assert_matches(build("sage"), *inputs("sage", random_graph()))
        return work.count("build")

    return step


def test_a_warm_cache_builds_nothing(fresh_step):
    assert fresh_step() > 0
    assert fresh_step() == 0


@pytest.mark.parametrize("length", [0, 5000])
def test_truncated_entries_are_rebuilt(length, fresh_step, tmp_path, monkeypatch):
    built = fresh_step()
    (damaged := tmp_path / "damaged").mkdir()
    for path in (tmp_path / "cache").iterdir():
        (damaged / path.name).write_bytes(path.read_bytes()[:length])
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(damaged))
    assert (fresh_step(), fresh_step()) == (built, 0)


def test_a_cache_that_cannot_be_written(fresh_step, tmp_path):
    (tmp_path / "cache").write_text("A file stops root too, which permissions would not.")
    assert fresh_step() == fresh_step() > 0


@pytest.mark.slow
def test_eight_processes_share_an_empty_cache_and_agree_to_the_bit(tmp_path):
    needs_dgl()
    environment = os.environ | {"GNNOPT_CACHE_DIR": str(tmp_path), "OMP_WAIT_POLICY": "passive"}
    processes = [start_python(STEP, env=environment) for _ in range(8)]
    assert len({output_of(process) for process in processes}) == 1
    assert {path.suffix for path in tmp_path.iterdir()} <= {".so", ".plan"}


@pytest.mark.parametrize(
    ("variable", "setting", "cause"),
    [("PATH", "", "no C compiler was found"), ("CC", "no-such-cc", "cannot be run"), ("CC", "false", "failed")],
)
def test_without_a_compiler_one_warning_and_right_results(variable, setting, cause, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, setting)
    model = build("gat")
    with pytest.warns(gnnopt.FallbackWarning, match=f"{cause}.*Install gcc or clang") as caught:
        compiled = assert_matches(model, *inputs("gat", random_graph()))
        assert_matches(model.eval(), *inputs("gat", random_graph(9, 20)), compiled=compiled)
    assert len(caught) == 1


def test_a_build_does_not_wait_for_a_process_that_was_forked_meanwhile(tmp_path):
    """A loader's workers are forked while libraries are still built ahead, and may last as long as the job."""
    started = tmp_path / "started"
    command = ["sh", "-c", "touch started; until test -e forked; do sleep 0.01; done; wc -c"]
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(run_compiler, command, "x" * 10**6, tmp_path)
        while not started.exists():
            time.sleep(0.01)
        (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
        try:
            (tmp_path / "forked").touch()
            assert int(build.result(20)) == 10**6
        finally:
            worker.kill()
