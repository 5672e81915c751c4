import pytest
import torch

import gnnopt
from gnnopt.deploy import building, machines


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Exports and loads, with kernels for this processor alone."""
    capability = torch.backends.cpu.get_cpu_capability()
    own = next(x for x in machines.instruction_sets() if capability.startswith(x.capability))
    monkeypatch.setattr(machines, "instruction_sets", lambda: [own])
    monkeypatch.setattr(building, "for_triton", lambda *args: None)

    def export(model, *args):
        gnnopt.export(model, args, tmp_path / "model.gnnopt")
        return gnnopt.load(tmp_path / "model.gnnopt")

    return export
