import pytest
import torch
from c_library import Library

import gnnopt
from gnnopt.deploy import building as exporting
from gnnopt.deploy.loading import Loaded
from gnnopt.deploy.machines import Machine
from gnnopt.library import building, program


@pytest.fixture
def sources_only(monkeypatch):
    """A library is built from a file's sources, so the file needs no built kernels."""
    monkeypatch.setattr(exporting.Sources, "build", lambda self: None)
    monkeypatch.setattr(exporting, "for_triton", lambda *args: None)
    monkeypatch.setattr("gnnopt.deploy.writing.Loaded", _InPlainTorch)


class _InPlainTorch(Loaded):
    def __init__(self, manifest, entries):
        super().__init__(manifest, entries, Machine(torch.device("cpu")))


@pytest.fixture
def library(tmp_path, sources_only):
    def make(model, *args, name="model", **settings):
        if args:
            gnnopt.export(model, args, model := tmp_path / f"{name}.gnnopt")
        building.write_library(program.Program(program.opened(model)), name, tmp_path, building.Settings(**settings))
        return Library(tmp_path, name)

    return make
