"""`--device`, on a stand-in for a GPU, and doctor's comparison of kernels."""

import json

import pytest
import torch
from helpers import DEVICE, needs_dgl

from gnnopt.cli import samples
from gnnopt.kernels.sequence import Launcher
from gnnopt.runtime import backends, probation, spmm

pytest.importorskip("triton")
from far_device import far_device

pytestmark = pytest.mark.usefixtures("launch_by_launch")

DGL_MODEL = """
    import gnnopt
    gnnopt.import_dgl()
    from dgl.nn import GraphConv
    def make(): return GraphConv(4, 4)
"""
OWN_ARGUMENTS = """
    import torch
    class Net(torch.nn.Linear):
        def forward(self, given):
            x, index = given["x"], given["index"]
            assert x.is_meta and index.is_meta and x.requires_grad and self.weight.is_meta
            return torch.zeros_like(x).index_add(0, index[1], super().forward(x)[index[0]])
    def make(): return Net(4, 4), ({"x": torch.randn(9, 4, requires_grad=True), "index": torch.randint(9, (2, 30))},)
"""


@pytest.fixture
def far(monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the stand-in for a device needs Triton's interpreter")
    select = backends.select
    monkeypatch.setattr(backends, "select", lambda name, *more: select("triton" if name == "auto" else name, *more))
    with far_device(runs_kernels=False) as traffic:
        yield traffic


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
@pytest.mark.parametrize("command", ["profile gat", "explain gat", "quantize gcn --graph g.npz", "doctor"])
def test_a_device_that_torch_cannot_use_is_one_line(command, name, cli):
    result = cli(*command.split(), "--device", name)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and f"cannot use {name!r}" in result.stderr


def test_a_built_in_model_is_profiled_on_the_device_though_dgl_cannot_go_there(cli, far):
    result = cli("profile", "gat", "--graph", "g.npz", "--device", "meta", "--json")
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["device"] == "meta" and found["baseline"].startswith("plain torch") and far.kernels
    assert not found["report"]["fallbacks"] and "tl.load" in found["report"]["kernels"][0]["source"]


def test_a_dgl_model_on_such_a_device_is_explained_but_has_no_baseline(cli, write, far):
    needs_dgl()
    arguments = f"{write(DGL_MODEL)}:make", "--graph", "g.npz", "--device", "meta"
    assert "1 compiled" in cli("explain", *arguments).stdout and far.kernels
    assert "this DGL runs only on the CPU" in cli("profile", *arguments).stderr


def test_a_factorys_own_arguments_move_too(cli, write, far):
    assert "1 compiled" in cli("explain", f"{write(OWN_ARGUMENTS)}:make", "--device", "meta").stdout and far.kernels


def test_a_search_on_a_device_gives_the_hosts_levels(cli):
    def sizes(*more):
        return [x["nodes"] for x in json.loads(cli("bfs", "g.npz", "--source", 3, "--json", *more).stdout)["levels"]]

    with far_device() as traffic, pytest.warns(UserWarning, match="no kernels for meta"):
        assert sizes("--device", "meta") == sizes() and traffic.writes


def checks(cli, *arguments):
    result = cli("doctor", "--json", *arguments)
    return result.exit_code, json.loads(result.stdout)["checks"]


@pytest.mark.slow
def test_doctor_compares_every_kind_of_kernel(cli):
    code, found = checks(cli, "--device", DEVICE)
    assert code == 0 and all(found[name]["status"] == "ok" for name in samples.SAMPLES if "tiles" not in name)


@pytest.mark.parametrize("kind", [None, "a card"])
def test_doctor_finds_a_wrong_kernel_whatever_verdict_is_stored(kind, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probation, "kind_of", lambda device: kind)
    monkeypatch.setattr(probation, "_warned", set())
    monkeypatch.setattr(spmm, "_fused", spmm._fused.__wrapped__)
    monkeypatch.setattr(samples, "SAMPLES", {x: samples.SAMPLES[x] for x in ("sums", "spmm on CSR", "search")})
    assert checks(cli, "--device", "cpu")[0] == 0
    run = Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *args: [x * 1.1 for x in run(*args)])
    code, found = checks(cli, "--device", "cpu")
    assert code == 1 and [found[name]["status"] for name in samples.SAMPLES] == ["fault", "fault", "ok"]
    assert ("a kernel failed" if kind else "relative error") in found["sums"]["detail"]


def test_doctor_says_why_a_device_has_no_kernels(cli):
    with far_device():
        code, found = checks(cli, "--device", "meta")
    assert code == 0 and "no kernels for meta" in found["kernels"]["detail"]
    assert torch.cuda.is_available() or "sums" not in checks(cli)[1]
