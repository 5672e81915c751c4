"""Finds what a package's module takes and returns, from the values that pass in a few small crystals.

    args[0]["edge_vec"] equals positions[j] - positions[i] + shifts     ->   Argument(..., "vectors")
    returned["s"][0] / 160.2 equals the calculator's stress             ->   Result(..., scale=1 / 160.2)

No name or class plays a part. What is found is then tried on another crystal, against the package's own results.
"""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

from gnnopt.ase.adapter import Adapter, Argument, Path, Result, leaves, replaced
from gnnopt.ase.packages import NoDirectCall, Package, Seen, default_dtype
from gnnopt.ase.quantities import Neighbours, Quantities
from gnnopt.deploy.potential import RESULTS

MOVING: tuple[str, ...] = (
    "positions",
    "fractional",
    "cell",
    "volume",
    "edge_index",
    "unit_shifts",
    "shifts",
    "vectors",
)
MOVING += ("bonds", "bond_edges", "angles")
"""The quantities that change while the atoms stay the same."""
_FIXED = ("numbers", "count", "batch", "ptr", "pbc")
_SPACING = 2.3
"""In Å. It is about a bond's length, so a potential gives ordinary numbers."""
_ROUNDING = 1e-3
"""Relative to the largest number. Two orders of summation in float32 agree far better, and two formulas far worse."""
_SIXES = [(0, xy, xz, xy, 1, yz, xz, yz, 2) for yz, xz, xy in itertools.permutations((3, 4, 5))]


def crystal(like: Atoms, elements: Sequence[int], seed: int, *, pbc: Any = True, larger: bool = False) -> Atoms:
    """A few atoms with no symmetry, so that no two quantities are equal by chance."""
    random, grid = np.random.default_rng(seed), np.array([max(2, -(-len(elements) // 2)) + larger, 2, 1])
    sites = (np.indices(tuple(grid)).reshape(3, -1).T + 0.5 + random.uniform(-0.12, 0.12, (grid.prod(), 3))) / grid
    cell = _SPACING * grid[:, None] * (np.eye(3) + random.uniform(-0.08, 0.08, (3, 3)))
    atoms = Atoms(numbers=np.resize(elements, len(sites)), scaled_positions=sites, cell=cell, pbc=pbc, info=like.info)
    atoms.arrays = {name: x[np.arange(len(atoms)) % len(x)] for name, x in like.arrays.items()} | atoms.arrays
    return atoms


def watch_trial(package: Package, atoms: Atoms, *, runs: bool = True) -> Seen:
    try:
        return package.watch(atoms, runs=runs)
    except NoDirectCall:
        raise
    except Exception as error:
        raise NoDirectCall(f"it fails on a small crystal ({type(error).__name__}: {error})") from error


@dataclass
class Interface:
    arguments: list[Argument]
    results: dict[str, Result]
    cutoff: float
    angle_cutoff: float | None
    moving: list[Path]
    """The other values that change as atoms move. They are left out."""
    varying: list[Path]
    """Those that differ from one set of atoms to another."""

    def adapter(self, seen: Seen, quantities: Sequence[str]) -> Adapter:
        return Adapter(seen.module, [x for x in self.arguments if x.quantity in quantities], self.results)


def without(template: Any, paths: Sequence[Path]) -> Any:
    present = dict(leaves(template))
    return replaced(template, [(path, None) for path in paths if path in present])


def tensors_for(adapter: Adapter, quantities: Quantities) -> dict[str, Tensor]:
    return {
        name: quantities.tensor(name, dtype) for name, dtype in {x.quantity: x.dtype for x in adapter.arguments}.items()
    }


def learn(package: Package, like: Atoms) -> Interface:
    elements = np.unique(like.numbers)[:4].tolist()
    both = [watch_trial(package, crystal(like, elements, seed, larger=bool(seed))) for seed in range(2)]
    moved = watch_trial(package, crystal(like, elements, 2), runs=False)
    held = (*leaves(both[0].template), *leaves(vars(package.calculator)), *leaves(vars(both[0].module)))
    lengths = sorted({float(x) for _, x in held if _is_number(x) and 1 < x < 20})
    for edges in _common(*map(_edges, both)):
        given = [Quantities(seen.atoms, _read_edges(seen, *edges)) for seen in both]
        if cutoff := _only([x for x in lengths if all(map(partial(_is_whole, x), given, both))]):
            break
    else:
        raise NoDirectCall("its module is not given all pairs of atoms within a cutoff that it holds")
    angle_cutoff = _only(_common(*map(partial(_angle_cutoffs, [x for x in lengths if x <= cutoff]), given, both)))
    for quantities in given:
        quantities.angle_cutoff = angle_cutoff
    arguments = list({x.path: x for x in _common(*map(_arguments, both, given))[::-1]}.values())[::-1]  # The first fit.
    results = {name: result for name in RESULTS if (result := _result(name, both))}
    if missing := [x for x in ("energy", "forces") if x in both[0].results and x not in results]:
        raise NoDirectCall(f"its module does not return the {missing[0]} that it gives")
    known = {x.path for x in arguments}
    moving, varying = ([x for x in _differing(both[0], other) if x not in known] for other in (moved, both[1]))
    return Interface(arguments, results, cutoff, angle_cutoff, moving, list(dict.fromkeys(varying + moving)))


def agreeing(adapter: Adapter, template: Any, seen: Seen, quantities: Quantities) -> set[str]:
    """The results in which a direct call equals the package's."""
    try:
        with default_dtype(seen.default_dtype), torch.enable_grad(), torch.jit.optimized_execution(False):
            ours = adapter(template, tensors_for(adapter, quantities), quantities.count)
    except Exception as error:
        raise NoDirectCall(
            f"its module needs more than atoms and their pairs ({type(error).__name__}: {error})"
        ) from error
    agree = {
        name for name, x in ours.items() if name in seen.results and _is_close(x.numpy(), _wanted(name, seen), 1e-6)
    }
    if differing := [x for x in ("energy", "forces") if x in ours and x not in agree]:
        raise NoDirectCall(f"its module alone gives other {differing[0]} than it does")
    return agree


def _common(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    others = set(second)
    return [x for x in first if x in others]


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) or (isinstance(x, Tensor) and not x.dim() and not x.is_complex())


def _only(lengths: list[float]) -> float | None:
    """The one length among them, which may be there in two precisions."""
    return min(lengths, key=lambda x: len(repr(x))) if lengths and lengths[-1] - lengths[0] < 1e-5 else None


def _is_close(a: np.ndarray, b: np.ndarray, least: float = 0.0, rounding: float = _ROUNDING) -> bool:
    return a.shape == b.shape and bool((np.abs(a * 1.0 - b) <= least + rounding * np.abs(b).max(initial=0)).all())


def arrays(tree: Any) -> dict[Path, np.ndarray]:
    return {path: x.detach().cpu().double().numpy() for path, x in leaves(tree) if isinstance(x, Tensor)}


def _differing(a: Seen, b: Seen) -> Iterator[Path]:
    others = dict(leaves(b.template))
    for path, x in leaves(a.template):
        y: Any = others.get(path)
        if not (torch.equal(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else np.array_equal(x, y)):
            yield path


# Arguments


def _edges(seen: Seen) -> Iterator[tuple[Path, tuple[Path, str, int]]]:
    """Each array that could be the pairs, with each that could tell their images apart."""
    given = arrays(seen.template)
    for (pairs, ids), (path, x) in itertools.product(given.items(), repeat=2):
        is_ids = np.isin(ids, range(len(seen.atoms))).all()
        if is_ids and x.shape[1:] == (3,) and ids.shape in ((2, len(x)), (len(x), 2)):
            for images in itertools.product([path], ("unit_shifts", "shifts", "vectors"), (1, -1)):
                yield pairs, images


def _read_edges(seen: Seen, pairs: Path, images: tuple[Path, str, int]) -> tuple[np.ndarray, np.ndarray]:
    (path, quantity, sign), given, atoms = images, arrays(seen.template), seen.atoms
    ids, x = given[pairs].astype(int), sign * given[path]
    ids = ids if len(ids) == 2 else ids.T
    x = x - atoms.positions[ids[1]] + atoms.positions[ids[0]] if quantity == "vectors" else x
    return ids, (x if quantity == "unit_shifts" else atoms.cell.scaled_positions(x)).round().astype(int)


def _rows(x: np.ndarray) -> np.ndarray:
    return x[np.lexsort(x.T)]


def _is_whole(cutoff: float, given: Quantities, seen: Seen) -> bool:
    """Whether the edges are just those within the cutoff."""
    if not 0 <= cutoff - given.lengths.max() < 1:
        return False
    ids, shifts = Neighbours(cutoff)(seen.atoms)
    return np.array_equal(_rows(np.hstack([ids.T, shifts])), _rows(np.hstack([given.edge_index.T, given.unit_shifts])))


def _angle_cutoffs(lengths: list[float], given: Quantities, seen: Seen) -> list[float]:
    """Those of the lengths that give its angles. Bonds take the package's numbers, so that they can be compared."""
    found, first = set(), np.minimum(np.arange(len(given.reverse)), given.reverse)
    for x in arrays(seen.template).values():
        if x.shape == first.shape and (x == x[first]).all() and np.array_equal(np.unique(x), range(len(x) // 2)):
            given.bonds, given.bond_edges = x.astype(int), np.unique(x, return_index=True)[1]
    for x, length in itertools.product(arrays(seen.template).values(), lengths):
        if x.shape[1:] == (5,) and len(x):
            trial = Quantities(seen.atoms, (given.edge_index, given.unit_shifts), angle_cutoff=length)
            trial.bonds = given.bonds
            found |= {length} if np.array_equal(_rows(trial.angles), _rows(x)) else set()
    return sorted(found)


def _arguments(seen: Seen, given: Quantities) -> Iterator[Argument]:
    tensors, values = dict(leaves(seen.template)), arrays(seen.template)
    for quantity in MOVING + _FIXED:
        ours = np.asarray(getattr(given, quantity))
        for path, x in values.items():
            plain = Argument(path, quantity, tensors[path].dtype, tensors[path].requires_grad)
            if quantity == "angles":
                forms = [(plain, _rows(x))] if x.shape == ours.shape and len(x) else []
                ours = _rows(ours)
            elif x.shape != ours.shape and x.size == ours.size and quantity in ("cell", "volume", "count", "pbc"):
                forms = [(plain._replace(shape=x.shape), x.reshape(ours.shape))]
            else:
                forms = [(plain, x), (plain._replace(is_negated=True), -x), (plain._replace(is_transposed=True), x.T)]
            if quantity in _FIXED and (
                plain.dtype.is_floating_point or (plain.dtype == torch.bool) != (quantity == "pbc")
            ):
                continue  # Zeros and ones may be anything.
            yield from (form for form, y in forms if _is_close(y, ours, rounding=1e-6))


# Results


def _wanted(name: str, seen: Seen) -> np.ndarray:
    x = np.asarray(seen.results[name], float)
    return voigt_6_to_full_3x3_stress(x) if name == "stress" else x.reshape(()) if name == "energy" else x


def _result(name: str, both: list[Seen]) -> Result | None:
    """The first that fits, and one that needs no scale before any that does."""
    if name not in both[0].results:
        return None
    wanted, fitting = [_wanted(name, seen) for seen in both], []
    returned = [arrays(seen.returned) for seen in both]
    for path in (x for x in returned[0] if x in returned[1]):
        sizes = [x[path].size for x in returned]
        orders: Any = _SIXES if name == "stress" and sizes == [6, 6] else [None] * (sizes == [x.size for x in wanted])
        for order, is_per_atom in itertools.product(orders, (False, True)[: 1 + (name == "energy")]):
            plain = Result(path, 1.0, is_per_atom, order)
            made = (plain.made_from(name, seen.returned, len(seen.atoms)).double().cpu().numpy() for seen in both)
            ours, theirs = (np.concatenate([np.ravel(x) for x in parts]) for parts in (made, wanted))
            scale = float(ours @ theirs / (ours @ ours)) if ours.any() else 0.0
            scale = round(scale) if abs(abs(scale) - 1) < 1e-5 else scale
            if scale and _is_close(ours * scale, theirs, rounding=1e-5):
                fitting.append(plain._replace(scale=scale))
    return min(fitting, key=lambda x: x.scale != 1, default=None)
