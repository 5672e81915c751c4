"""All that a potential can be given, computed from atoms and their neighbours. `deploy/potential.py` lists it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from vesin import NeighborList

Edges = tuple[np.ndarray, np.ndarray]
"""`edge_index` and `unit_shifts`."""


class Neighbours:
    """Searches again when an atom has moved by half the skin. The pairs in the skin are never given out."""

    def __init__(self, cutoff: float, skin: float = 0.0) -> None:
        self._cutoff, self._skin = cutoff, skin
        self._list: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Neighbours, (self._cutoff, self._skin)

    def __call__(self, atoms: Atoms) -> Edges:
        if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
            raise ValueError("the positions or the cell are not finite")
        if (atoms.pbc & ~atoms.cell.array.any(1)).any():
            raise ValueError("the atoms are periodic along an axis for which the cell has no vector")
        self._list = self._list or NeighborList(
            cutoff=self._cutoff, full_list=True, sorted=True, skin=self._skin, n_threads=torch.get_num_threads()
        )
        pairs, shifts = self._list.compute(atoms.positions, atoms.cell.complete().array, atoms.pbc.tolist(), "PS")
        return np.ascontiguousarray(pairs.T), shifts


class Quantities:
    """Lengths are in multiples of `unit` Å."""

    def __init__(
        self,
        atoms: Atoms,
        edges: Edges,
        elements: Sequence[int] | None = None,
        angle_cutoff: float | None = None,
        unit: float = 1.0,
    ) -> None:
        self.numbers, self.pbc, self.count = atoms.numbers, atoms.pbc, len(atoms)
        self.positions, self.cell = atoms.positions / unit, atoms.cell.complete().array / unit
        self.volume = abs(np.linalg.det(self.cell))
        self.batch, self.ptr = np.zeros(len(atoms), int), np.array([0, len(atoms)])
        self.edge_index, self.unit_shifts = edges
        self.elements, self.angle_cutoff = elements, angle_cutoff
        if elements is not None and len(unknown := np.setdiff1d(self.numbers, elements)):
            known = ", ".join(chemical_symbols[z] for z in elements)
            raise ValueError(f"the potential does not know {chemical_symbols[unknown[0]]}. It knows {known}")

    def tensor(self, name: str, dtype: torch.dtype | None) -> torch.Tensor:
        return torch.tensor(np.asarray(getattr(self, name), order="C"), dtype=dtype)

    @property
    def one_hot(self) -> np.ndarray:
        return self.numbers[:, None] == np.array(self.elements)

    @property
    def species(self) -> np.ndarray:
        return self.one_hot.argmax(1)

    @property
    def fractional(self) -> np.ndarray:
        return np.linalg.solve(self.cell.T, self.positions.T).T

    @cached_property
    def shifts(self) -> np.ndarray:
        return self.unit_shifts @ self.cell

    @cached_property
    def vectors(self) -> np.ndarray:
        first, second = (self.positions.take(ids, 0) for ids in self.edge_index)
        return second - first + self.shifts

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.sqrt(np.einsum("ex,ex->e", self.vectors, self.vectors))

    @cached_property
    def reverse(self) -> np.ndarray:
        """For each edge, the one that runs the other way."""
        reach = int(np.abs(self.unit_shifts).max(initial=0))
        shape = (self.count,) * 2 + (2 * reach + 1,) * 3
        forth = np.ravel_multi_index((*self.edge_index, *(reach + self.unit_shifts.T)), shape)
        back = np.ravel_multi_index((*self.edge_index[::-1], *(reach - self.unit_shifts.T)), shape)
        reverse = np.empty_like(forth)
        reverse[back.argsort()] = forth.argsort()
        return reverse

    @cached_property
    def _is_short(self) -> np.ndarray:
        return np.maximum(self.lengths, self.lengths[self.reverse]) < (self.angle_cutoff or 0)

    @cached_property
    def bond_edges(self) -> np.ndarray:
        """Bonds in angles come last. A model that counts its bonds from its angles then takes one path on all calls."""
        first = np.flatnonzero(np.arange(len(self.reverse)) < self.reverse)
        is_centre = np.bincount(self.edge_index[0, self._is_short], minlength=self.count) > 1
        in_angle = self._is_short[first] & is_centre[self.edge_index[:, first]].any(0)
        return first[in_angle.argsort(kind="stable")]

    @cached_property
    def bonds(self) -> np.ndarray:
        bonds = np.empty_like(self.reverse)
        bonds[self.bond_edges] = bonds[self.reverse[self.bond_edges]] = np.arange(len(self.bond_edges))
        return bonds

    @property
    def angles(self) -> np.ndarray:
        short = np.flatnonzero(self._is_short)
        short = short[self.edge_index[0, short].argsort(kind="stable")]
        centres = self.edge_index[0, short]
        starts, degrees = np.searchsorted(centres, centres), np.bincount(centres)[centres]
        first = short.repeat(degrees)
        second = short[np.arange(len(first)) + (starts - degrees.cumsum() + degrees).repeat(degrees)]
        first, second = first[first != second], second[first != second]
        return np.stack([self.edge_index[0, first], self.bonds[first], first, self.bonds[second], second], 1)
