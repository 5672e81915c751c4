"""A published potential through its own ASE calculator, eager and compiled: python benchmarks/published.py NAME

Its package must be importable; none is a dependency. Each contender has a process of its own, and gives energy,
forces and stress for wurtzite AlN, displaced afresh at each step. Times are wall times, with the neighbour list.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from ase.build import bulk

import gnnopt
import gnnopt.ase

TARGETS = {"mace": 15, "7net-0": 6, "7net-l3i5": None, "chgnet": 2.5}
_CELLS = {32: (2, 2, 2), 128: (4, 4, 2), 864: (6, 6, 6), 4000: (10, 10, 10)}
_STEPS = 6


def _mace() -> Any:
    """In the shape of MACE-OMAT-0, with random weights."""
    from mace import calculators, modules

    irreps, elements = importlib.import_module("e3nn.o3").Irreps, range(1, 90)
    first, later = (modules.interaction_classes[f"RealAgnosticDensity{x}InteractionBlock"] for x in ("", "Residual"))
    radial = {"r_max": 6.0, "num_bessel": 8, "num_polynomial_cutoff": 5, "radial_MLP": [64, 64, 64]}
    layers = {"interaction_cls_first": first, "interaction_cls": later, "num_interactions": 2, "correlation": 3}
    widths = {"max_ell": 3, "hidden_irreps": irreps("128x0e+128x1o"), "MLP_irreps": irreps("16x0e")}
    species = {"num_elements": len(elements), "atomic_numbers": [*elements], "atomic_energies": np.zeros(len(elements))}
    scales = {"avg_num_neighbors": 60.0, "atomic_inter_scale": 1.0, "atomic_inter_shift": 0.0}
    close = {"pair_repulsion": True, "distance_transform": "Agnesi"}
    model = modules.ScaleShiftMACE(
        **radial, **layers, **widths, **species, **scales, **close, gate=torch.nn.functional.silu
    )
    return calculators.MACECalculator(models=[model], device="cpu", default_dtype="float32")


def _calculator(name: str, how: str) -> Any:
    torch.manual_seed(0)
    if name == "mace":
        theirs = _mace()
    elif name == "chgnet":
        theirs = importlib.import_module("chgnet.model.dynamics").CHGNetCalculator(use_device="cpu")
    else:
        theirs = importlib.import_module("sevenn.calculator").SevenNetCalculator(name, device="cpu")
    if how == "compile" and name == "mace":
        theirs.models[0] = gnnopt.compile(theirs.models[0])
    elif how == "compile":
        theirs.model = gnnopt.compile(theirs.model)
    return gnnopt.ase.Calculator(theirs) if how == "calculator" else theirs


def _measure(name: str, how: str, count: int) -> dict[str, Any]:
    calculator, seconds = _calculator(name, how), []
    for seed in range(_STEPS):
        atoms = bulk("AlN", "wurtzite", a=3.11, c=4.98) * _CELLS[count]
        atoms.rattle(0.03, seed=seed)
        atoms.calc, start = calculator, time.perf_counter()
        forces, _ = atoms.get_forces(), atoms.get_stress()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    each = 1e6 * statistics.median(seconds[1:]) / count
    return {"first": seconds[0], "each": each, "peak": peak, "forces": forces.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("--atoms", type=int, choices=_CELLS, default=128)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=("eager", "compile", "calculator"), help="run this one here, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(_measure(options.name, options.only, options.atoms)))
        return

    def run(how: str, cache: str) -> dict[str, Any]:
        settings = {"GNNOPT_CACHE_DIR": cache, "OMP_NUM_THREADS": str(options.threads)}
        printed = subprocess.check_output([sys.executable, *sys.argv, "--only", how], env=os.environ | settings)
        return json.loads(next(x for x in printed.splitlines() if x.startswith(b"{")))

    eager = run("eager", "")
    print(f"eager: {eager['each']:,.0f} µs an atom, peak {eager['peak']:,.0f} MiB; target {TARGETS[options.name]}")
    for how in ("compile", "calculator"):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = run(how, cache), run(how, cache)
        error = np.linalg.norm(np.subtract(warm["forces"], eager["forces"])) / np.linalg.norm(eager["forces"])
        print(
            f"{how}: {warm['each']:,.0f} µs an atom, speed {eager['each'] / warm['each']:.1f}, "
            f"peak {cold['peak']:,.0f} MiB, "
            f"first call {cold['first']:.1f} s cold and {warm['first']:.1f} s warm, forces differ by {error:.1e}"
        )


if __name__ == "__main__":
    main()
