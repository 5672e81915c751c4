"""Trains a small potential for copper, exports it, and runs molecular dynamics from the file through ASE.

    pip install 'gnnopt[ase]' && python examples/dynamics.py

The reference energies and forces are those of ASE's effective-medium theory. Only `Potential` and `train` need the
model's code: `gnnopt.ase.Calculator` works from the file alone.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators import calculator
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from torch import Tensor, nn

import gnnopt

CUTOFF, BASIS, WIDTH = 4.0, 12, 32


class Potential(nn.Module):
    """Continuous-filter convolutions. It returns the energy in eV, the forces, the stress and each atom's energy."""

    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.species = nn.Embedding(100, WIDTH)
        self.filters = nn.ModuleList(nn.Linear(BASIS, WIDTH) for _ in range(depth))
        self.updates = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(depth))
        self.out = nn.Linear(WIDTH, 1)

    def forward(
        self, numbers: Tensor, positions: Tensor, pairs: Tensor, shifts: Tensor, volume: Tensor
    ) -> tuple[Tensor, ...]:
        positions, strain = positions.detach().requires_grad_(), positions.new_zeros(3, 3, requires_grad=True)
        vectors = positions[pairs[1]] - positions[pairs[0]] + shifts
        length = (vectors + vectors @ strain).norm(dim=1, keepdim=True)
        basis = torch.exp(-4 * (length - torch.linspace(1.5, CUTOFF, BASIS, dtype=length.dtype)) ** 2)
        envelope = (torch.cos(length * math.pi / CUTOFF) + 1) / 2
        h = self.species(numbers)
        for filter_, update in zip(self.filters, self.updates, strict=True):
            h = h + update(torch.zeros_like(h).index_add(0, pairs[0], h[pairs[1]] * filter_(basis) * envelope))
        energy = (energies := self.out(h)).sum()
        by_position, by_strain = torch.autograd.grad(energy, (positions, strain), create_graph=self.training)
        return energy, -by_position, by_strain / volume, energies


def arguments(atoms: Atoms) -> tuple[Tensor, ...]:
    first, second, cells = neighbor_list("ijS", atoms, CUTOFF)
    arrays = atoms.numbers, atoms.positions, np.stack([first, second]), cells @ atoms.cell.array, atoms.cell.volume
    return tuple(torch.tensor(np.asarray(x)) for x in arrays)


def copper(cells: int, disorder: float, seed: int) -> Atoms:
    atoms = bulk("Cu", cubic=True).repeat(cells)
    atoms.rattle(disorder, seed=seed)
    return atoms


def train(steps: int) -> Potential:
    samples = []
    for seed in range(16):
        (atoms := copper(2, 0.03 + 0.01 * seed, seed)).calc = EMT()
        samples.append((arguments(atoms), atoms.get_potential_energy(), torch.tensor(atoms.get_forces())))
    (unseen, _, unseen_forces), potential = samples.pop(8), Potential().double()
    compiled, optimiser = gnnopt.compile(potential, strict=True), torch.optim.Adam(potential.parameters(), 0.01)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        given, true_energy, true_forces = samples[step % len(samples)]
        energy, forces, *_ = compiled(*given)
        optimiser.zero_grad()
        ((forces - true_forces).square().mean() + ((energy - true_energy) / len(forces)).square()).backward()
        optimiser.step()
        decay.step()
        if step % 100 == 0 or step == steps - 1:
            error = (compiled(*unseen)[1] - unseen_forces).square().mean().sqrt().item()
            print(f"step {step}: on an unseen crystal, the forces are off by {error:.3f} eV/Å")
    return potential.eval()


class Eager(calculator.Calculator):
    """To compare with."""

    implemented_properties = ["energy", "forces"]  # noqa: RUF012

    def __init__(self, model: Potential) -> None:
        super().__init__()
        self.model = model

    def calculate(self, atoms: Any = None, properties: Any = None, system_changes: Any = None) -> None:
        super().calculate(atoms)
        energy, forces, *_ = self.model(*arguments(atoms))
        self.results = {"energy": energy.item(), "forces": forces.numpy()}


def simulate(name: str, calc: calculator.Calculator, cells: int, steps: int) -> None:
    """At constant energy, from rest, in steps of 2 fs."""
    atoms, energies = copper(cells, 0.08, 100), []
    atoms.calc, start = calc, time.perf_counter()
    dynamics = VelocityVerlet(atoms, 2 * units.fs)
    dynamics.attach(lambda: energies.append(atoms.get_total_energy() / len(atoms)))
    dynamics.run(steps)
    drift = max(abs(energy - energies[0]) for energy in energies)
    print(
        f"{name}: {len(atoms)} atoms reach {atoms.get_temperature():.0f} K, the energy strays by at most "
        f"{drift:.6e} eV an atom, and a step takes {1000 * (time.perf_counter() - start) / (steps + 1):.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--file", type=Path, default=Path("copper.gnnopt"), help="where to export the potential")
    parser.add_argument("--training-steps", type=int, default=400)
    parser.add_argument("--steps", type=int, default=1000, help="of dynamics")
    parser.add_argument("--cells", type=int, default=3, help="along each side of the crystal")
    parser.add_argument("--eager", action="store_true", help="run the dynamics with the eager model too")
    options = parser.parse_args()
    torch.manual_seed(0)
    potential = train(options.training_steps)
    gnnopt.export(
        potential, arguments(copper(2, 0.1, 0)), options.file, potential=gnnopt.Potential(CUTOFF, elements=[29])
    )
    simulate(str(options.file), gnnopt.ase.Calculator(options.file), options.cells, options.steps)
    if options.eager:
        simulate("eager", Eager(potential), options.cells, options.steps)


if __name__ == "__main__":
    main()
