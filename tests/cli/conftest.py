import sys
import textwrap

import numpy as np
import pytest
from typer.testing import CliRunner

from gnnopt.cli import app
from gnnopt.profiling import run as profiling


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in a folder of its own, which holds a small graph, with one brief round of timing."""
    monkeypatch.setattr(profiling, "ROUNDS", 2)
    monkeypatch.setattr(profiling, "BURST_SECONDS", 0.0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    src, dst = np.random.default_rng(0).integers(200, size=(2, 3000))
    np.savez("g.npz", src=src, dst=dst, num_nodes=200)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def write(tmp_path):
    def write_source(source, name="model.py"):
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip())
        return tmp_path / name

    return write_source
