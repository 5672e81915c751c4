"""A potential as a KIM API portable model, which LAMMPS runs as `pair_style kim`."""

import ctypes
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial.distance

from gnnopt.deploy.loading import Loaded
from gnnopt.deploy.potential import ENERGY_UNITS, LENGTH_UNITS, SYMBOLS, Potential
from gnnopt.kernels.cpu.cache import opened
from gnnopt.library import printing
from gnnopt.library.building import Build, Settings, write_files
from gnnopt.library.partial import Partial
from gnnopt.library.program import NoCForm

MAX_HOPS = 12
_Evaluate = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From species, positions, weights and which pairs are edges, to the energy and then the forces."""


def _kim_flags() -> list[str]:
    try:
        command = ["pkg-config", "--cflags", "--libs", "libkim-api"]
        return shlex.split(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError):
        raise FileNotFoundError(
            "pkg-config does not find libkim-api. Install the KIM API, which conda-forge's lammps brings, and put the "
            "folder of its libkim-api.pc in PKG_CONFIG_PATH"
        ) from None


def write_model(loaded: Loaded, potential: Potential, name: str, folder: Path, settings: Settings) -> tuple[Path, int]:
    """The model's file, and how many cutoffs away an atom can be felt."""
    if not potential.elements:
        raise ValueError("the file names no elements. Give them, as in --species Al,N")
    flags, program = _kim_flags(), Partial(loaded, potential)
    with Build(program, "potential", settings) as build:
        core = build.header + printing.text("potential.c")
        hops = hops_of(_evaluator(opened(build.linked(core))), potential)
        defines = {
            "NAME": printing.quoted(name),
            "HOPS": hops,
            "CUTOFF": potential.cutoff,
            "LENGTH_IN_ANGSTROMS": LENGTH_UNITS[potential.length_unit],
            "ENERGY_IN_EV": ENERGY_UNITS[potential.energy_unit],
        }
        elements = ", ".join(printing.quoted(SYMBOLS[z - 1]) for z in potential.elements)
        lines = [
            *(f"#define {x} {y}" for x, y in defines.items()),
            f"static const char *const elements[] = {{{elements}}};",
        ]
        model = build.linked("\n".join([core, *lines, printing.text("kim.c")]), flags)
    return write_files(folder, {f"{name}/libkim-api-portable-model.so": model})[0], hops


def _evaluator(library: ctypes.CDLL) -> _Evaluate:
    def evaluate(species: np.ndarray, positions: np.ndarray, weights: np.ndarray, is_edge: np.ndarray) -> np.ndarray:
        pairs, results = np.array(is_edge.nonzero(), np.int64, order="C"), np.zeros(1 + positions.size)
        arrays, message = (species, positions, weights.astype(np.float64)), ctypes.create_string_buffer(256)
        sizes = ctypes.c_int64(len(species)), ctypes.c_int64(pairs.shape[1])
        given = sizes[0], *(x.ctypes for x in arrays), sizes[1], pairs.ctypes, 1, results.ctypes, results[1:].ctypes
        if library.gnnopt_potential(*given, message):
            raise NoCForm(f"the potential refuses a cluster of atoms: {message.value.decode()}")
        return results

    return evaluate


def hops_of(evaluate: _Evaluate, potential: Potential) -> int:
    """Tries the potential on a rod of atoms. It must be a sum over them, each of which sees only so far."""
    random, slices = np.random.default_rng(0), MAX_HOPS + 3
    lattice = np.array([(0.8 * i, 0.45 * j, 0.45 * k) for i in range(slices) for j in range(2) for k in range(2)])
    positions = (lattice + random.uniform(-0.04, 0.04, lattice.shape)) * potential.cutoff
    species = random.integers(len(potential.elements or ()), size=len(positions))
    distances = scipy.spatial.distance.cdist(positions, positions)
    is_edge = (distances > 0) & (distances < potential.cutoff)
    away = scipy.sparse.csgraph.shortest_path(is_edge.astype(float), unweighted=True, indices=range(4)).min(0)
    whole, near, far = (evaluate(species, positions, x, is_edge) for x in (away >= 0, away == 0, away > 0))

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        return all(np.linalg.norm(x - y) <= 1e-4 * np.linalg.norm(y) for x, y in ((a[:1], b[:1]), (a[1:], b[1:])))

    if agree(near + far, whole):
        felt = int(away[near[1:].reshape(-1, 3).any(1)].max(initial=1))
        for hops in range(max(felt, 1), MAX_HOPS + 1):
            kept, inner = away <= hops, is_edge & (np.minimum.outer(away, away) < hops)
            part = evaluate(species[kept], positions[kept], (away == 0)[kept], inner[kept][:, kept])
            if agree(part, near[np.r_[True, kept.repeat(3)]]):
                return hops
    raise NoCForm(
        f"a KIM model's energy must be a sum over atoms, each of which depends on others within {MAX_HOPS} cutoffs. "
        "On a trial cluster this one's is not, as happens when it takes a mean over all atoms, or their number"
    )
