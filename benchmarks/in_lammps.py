"""The copper potential of examples/dynamics.py in LAMMPS and in ASE: python benchmarks/in_lammps.py

It needs `lmp`, `mpirun` and KIM's headers, as in docs/library.md. Each rank, and ASE, has one thread.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import gnnopt.ase

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
_STEPS = 20


def in_lammps(folder: str, cells: int, ranks: int) -> tuple[float, float]:
    """A step's seconds, and the ghosts that each rank holds."""
    command = ["mpirun", "--allow-run-as-root", "-np", str(ranks), "lmp", "-in", str(EXAMPLES / "copper.lammps")]
    command += ["-var", "cells", str(cells), "-var", "steps", str(_STEPS)]
    settings = {"KIM_API_PORTABLE_MODELS_DIR": "models", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)
    seconds, ghosts = (float(re.findall(rf"{x} +([\d.e+-]+)", printed)[-1]) for x in ("Loop time of", "Nghost:"))
    return seconds / _STEPS, ghosts


def in_ase(folder: str, cells: int) -> float:
    atoms = bulk("Cu", cubic=True, a=3.61) * cells
    atoms.rattle(0.07, seed=0)
    atoms.calc = gnnopt.ase.Calculator(Path(folder, "copper.gnnopt"))
    (dynamics := VelocityVerlet(atoms, 2 * units.fs)).run(1)
    start = time.perf_counter()
    dynamics.run(_STEPS)
    return (time.perf_counter() - start) / _STEPS


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        training = [str(EXAMPLES / "dynamics.py"), "--training-steps", "100", "--steps", "1", "--cells", "2"]
        for arguments in (training, ["-m", "gnnopt", "library", "copper.gnnopt", "--kim", "-o", "models"]):
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        print("| Atoms | ASE, µs an atom | LAMMPS | Ghosts | On two ranks | Ghosts of each |\n" + "|---" * 6 + "|")
        for cells in (5, 10, 20):
            atoms, runs = 4 * cells**3, [in_lammps(folder, cells, ranks) for ranks in (1, 2)]
            columns = " | ".join(f"{1e6 * seconds / atoms:.1f} | {ghosts:,.0f}" for seconds, ghosts in runs)
            print(f"| {atoms:,} | {1e6 * in_ase(folder, cells) / atoms:.1f} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
