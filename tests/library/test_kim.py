"""A potential's part of a cluster, and the same in LAMMPS, where `lmp` is on the path."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.spatial.distance
import torch
from helpers import ROOT
from torch import nn
from typer.testing import CliRunner

import gnnopt
from gnnopt.cli import app
from gnnopt.kernels.cpu.cache import opened
from gnnopt.library import building, kim, printing, program
from gnnopt.library.partial import Partial

POTENTIAL = gnnopt.Potential(2.0, [13, 7])


class Model(nn.Module):
    def __init__(self, total, depth=2):
        super().__init__()
        self.table, self.filter, self.total, self.depth = nn.Embedding(20, 8), nn.Linear(1, 8), total, depth

    def energies(self, numbers, pos, pairs):
        length = (pos[pairs[1]] - pos[pairs[0]]).norm(dim=1, keepdim=True)
        h, weights = self.table(numbers), self.filter(length) * (2 - length) ** 2
        for _ in range(self.depth):
            h = (h + torch.zeros_like(h).index_add(0, pairs[0], h[pairs[1]] * weights) / 4).tanh()
        return h.sum(1)

    def forward(self, numbers, pos, pairs, batch):
        energy = self.total(self.energies(numbers, pos := pos.detach().requires_grad_(), pairs), batch)
        return energy, -torch.autograd.grad(energy.sum(), pos)[0]


def cluster(count):
    positions = np.random.default_rng(count).uniform(0, 1.2 * count ** (1 / 3), (count, 3))
    distances = scipy.spatial.distance.cdist(positions, positions)
    return np.arange(count) % 2, positions, (distances > 0) & (distances < 2)


def tensors(species, positions, is_edge):
    return torch.tensor([13, 7])[species], torch.tensor(positions), torch.tensor(np.array(is_edge.nonzero()))


def evaluator(model, path):
    gnnopt.export(model.double(), (*tensors(*cluster(20)), torch.arange(20) // 7), path, potential=POTENTIAL)
    loaded = program.opened(path)
    with building.Build(Partial(loaded, loaded.potential), "potential", building.Settings()) as build:
        return kim._evaluator(opened(build.linked(build.header + printing.text("potential.c"))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "total",
    [lambda e, batch: e.sum(), lambda e, batch: e.new_zeros(int(batch.max()) + 1).index_add(0, batch, e * 1.0)],
    ids=["sum", "by batch"],
)
def test_ghosts_shape_the_energy_and_add_none(total, tmp_path, sources_only):
    evaluate = evaluator(model := Model(total, depth=3), tmp_path / "model.gnnopt")
    assert kim.hops_of(evaluate, POTENTIAL) == 3
    for count in (1, 40):
        (species, positions, is_edge), is_own = cluster(count), np.arange(count) % 3 == 0
        numbers, pos, pairs = tensors(species, positions, is_edge)
        energy = model.energies(numbers, pos.requires_grad_(), pairs)[is_own].sum()
        expected = torch.cat([energy.view(1), -torch.autograd.grad(energy, pos)[0].flatten()]).detach()
        np.testing.assert_allclose(evaluate(species, positions, is_own, is_edge), expected, atol=1e-10)


@pytest.mark.slow
def test_an_energy_that_is_no_sum_over_atoms_is_refused(tmp_path, sources_only):
    with pytest.raises(program.NoCForm, match="must be a sum over atoms"):
        kim.hops_of(evaluator(Model(lambda e, batch: e.mean()), tmp_path / "model.gnnopt"), POTENTIAL)


@pytest.mark.slow
def test_lammps_on_one_and_two_ranks_matches_ase_and_conserves_energy(tmp_path, monkeypatch):
    if not all(map(shutil.which, ("lmp", "mpirun", "pkg-config"))):
        pytest.skip("LAMMPS with KIM is not on the path: see docs/library.md")
    import ase.calculators.fd
    import ase.units

    monkeypatch.chdir(tmp_path)
    training = ["--training-steps", "100", "--steps", "1", "--cells", "2"]
    subprocess.run([sys.executable, ROOT / "examples" / "dynamics.py", *training], check=True)
    result = CliRunner().invoke(
        app, ["library", "copper.gnnopt", "--kim", "-o", "models", "--species", "Cu", "--cutoff", "4"]
    )
    assert "influence distance is 2 x 4 Angstrom" in result.output
    settings = {"KIM_API_PORTABLE_MODELS_DIR": "models", "OMP_NUM_THREADS": "1"}
    for ranks, steps in ((1, 0), (2, 1000)):
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks), "lmp", "-var", "cells", "3"]
        command += ["-var", "steps", str(steps), "-in", str(ROOT / "examples" / "copper.lammps")]
        printed = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True).stdout
        rows = np.array(
            [row for row in map(str.split, printed.splitlines()) if len(row) == 10 and row[0].isdigit()], float
        )
        dump = np.loadtxt("start.dump", skiprows=9)
        atoms = ase.Atoms("Cu108", dump[:, 1:4], cell=[3 * 3.61] * 3, pbc=True)
        atoms.calc = gnnopt.ase.Calculator("copper.gnnopt", cutoff=4.0)
        np.testing.assert_allclose(rows[0, 2], atoms.get_potential_energy(), rtol=1e-9)
        np.testing.assert_allclose(dump[:, 4:], atoms.get_forces(), atol=1e-9)
        stress = ase.calculators.fd.calculate_numerical_stress(atoms)
        np.testing.assert_allclose(rows[0, 4:], -stress / ase.units.bar, rtol=1e-5, atol=0.1)
        assert rows[-1, 0] == steps and np.ptp(rows[:, 3]) / 108 < 5e-4
