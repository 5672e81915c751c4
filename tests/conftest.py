import gc
import os
import uuid

import pytest
import torch

from gnnopt.capture.session import Session
from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError
from gnnopt.native.steps import NoForm

if not torch.cuda.is_available():
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:
    # Workers share the cores, and OpenMP threads that spin while they wait would starve each other.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory):
    """One for each run, which its workers share."""
    root = tmp_path_factory.getbasetemp()
    os.environ.setdefault("GNNOPT_CACHE_DIR", str((root.parent if IS_WORKER else root) / "kernels"))


def pytest_collection_finish():
    """Otherwise each full collection walks all that torch, DGL and PyG imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    """For tests of kernels on nodes. On graphs as small as tests have, the cost model leaves that work to torch."""
    monkeypatch.setattr("gnnopt.passes.costs.REGION", 0)


@pytest.fixture(autouse=True)
def faults_of_rules_show(monkeypatch):
    monkeypatch.setattr("gnnopt.native.segments.TOLERATED", (NoForm, ToolchainError))


@pytest.fixture
def launch_by_launch(monkeypatch):
    """For a test that watches Python launch each kernel, as it does on a large graph."""
    monkeypatch.setattr("gnnopt.native.segments.Native.suits", lambda *args: False)


@pytest.fixture(autouse=True)
def own_plans(monkeypatch):
    """A test finds the plans that it has stored itself, since others move thresholds that no key holds."""
    salt = uuid.uuid4().hex
    monkeypatch.setattr("gnnopt.disk.version", lambda: salt)


@pytest.fixture
def no_stored_plans(monkeypatch):
    """For a test that compiles one model twice, and changes gnnopt itself in between."""
    monkeypatch.setattr("gnnopt.disk.version", lambda: uuid.uuid4().hex)


@pytest.fixture
def work(monkeypatch):
    """Grows by one entry for each capture and each run of the C compiler."""
    done = []

    def counted(name, function):
        return lambda *args: (done.append(name), function(*args))[1]

    monkeypatch.setattr(Session, "trace", counted("capture", Session.trace))
    monkeypatch.setattr(Toolchain, "build", counted("build", Toolchain.build))
    return done


@pytest.fixture
def few_kernels(monkeypatch):
    """Export builds for the plainest instruction set alone."""
    from gnnopt.deploy import building, machines

    plainest = machines.instruction_sets()[-1:]
    monkeypatch.setattr(machines, "instruction_sets", lambda: plainest)
    monkeypatch.setattr(building, "for_triton", lambda *args: None)
