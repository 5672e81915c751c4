"""What makes an exported model an interatomic potential: the meaning of each argument and result, and its units."""

import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ARGUMENTS = {
    "numbers": "atomic_numbers atomic_number z",  # (atoms,)
    "species": "atom_types types",  # (atoms,): places in `elements`
    "one_hot": "node_attrs",  # (atoms, elements)
    "positions": "pos",  # (atoms, 3)
    "fractional": "frac_coords",  # (atoms, 3): positions = fractional @ cell
    "cell": "lattice",  # (3, 3): a row for each vector
    "volume": "cell_volume",  # ()
    "pbc": "",  # (3,)
    "count": "num_atoms",  # ()
    "batch": "",  # (atoms,): zeros
    "ptr": "",  # (2,): 0 and the count
    "edge_index": "pairs",  # (2, edges): each pair within the cutoff, both ways
    "unit_shifts": "",  # (edges, 3)
    "shifts": "",  # (edges, 3): unit_shifts @ cell
    "vectors": "edge_vec edge_vectors",  # (edges, 3): positions[edge_index[1]] - positions[edge_index[0]] + shifts
    "bonds": "",  # (edges,): the number that an edge shares with its reverse
    "bond_edges": "",  # (edges / 2,): each bond's first edge
    "angles": "",  # (angles, 5): an atom, then the bond and the edge of each of two edges that start there
}
"""Each quantity that a potential can be given, with the other names that it is recognised by."""
RESULTS = {
    "energy": "total_energy",
    "forces": "force",
    "stress": "",  # The derivative of the energy by strain, over the volume: (3, 3), or xx, yy, zz, yz, xz, xy
    "energies": "node_energy atomic_energies",
}
"""A tuple holds them in this order."""

ENERGY_UNITS = {"eV": 1.0, "Hartree": 27.211386245988, "kcal/mol": 0.04336410424180094, "kJ/mol": 0.010364269656262175}
LENGTH_UNITS = {"Angstrom": 1.0, "Bohr": 0.529177210903, "nm": 10.0}
_SYMBOLS = """
H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb Sr Y Zr Nb Mo
Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl
Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
SYMBOLS = _SYMBOLS.split()
NUM_ELEMENTS = len(SYMBOLS)

_PATH = re.compile(r"(\w+(?:\[\d+\])?)(?:\.(\w+)|\['(\w+)'\])?")


@dataclasses.dataclass(frozen=True)
class Potential:
    """Says that a model is an interatomic potential, and states what its names do not."""

    cutoff: float
    """In `length_unit`."""
    elements: Sequence[int] | None = None
    """The atomic numbers that it knows, in the order of its species."""
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The quantity that each argument takes, by its name or as `data.pos`."""
    results: Mapping[str, int | str] = dataclasses.field(default_factory=dict)
    """The position, key or attribute at which each result is returned."""
    energy_unit: str = "eV"
    length_unit: str = "Angstrom"
    angle_cutoff: float | None = None
    """Only shorter edges make `angles`."""

    def __post_init__(self) -> None:
        for name in ("cutoff", "angle_cutoff")[: 1 + (self.angle_cutoff is not None)]:
            object.__setattr__(self, name, length := float(getattr(self, name)))
            if not 0 < length <= self.cutoff < math.inf:
                raise ValueError(f"{name} must be a positive length, and angle_cutoff at most cutoff; it is {length}")
        if self.elements is not None:
            object.__setattr__(self, "elements", known := [operator.index(z) for z in self.elements])
            if not known or len(set(known)) < len(known) or not all(0 < z <= NUM_ELEMENTS for z in known):
                raise ValueError(f"elements must be distinct atomic numbers, not {known}")
        _require_among("an argument's quantity", self.arguments.values(), ARGUMENTS)
        _require_among("a result", self.results, RESULTS)
        _require_among("energy_unit", [self.energy_unit], ENERGY_UNITS)
        _require_among("length_unit", [self.length_unit], LENGTH_UNITS)

    def with_arguments(self, tensors: Iterable[str]) -> "Potential":
        """With a quantity for each of the tensors that a file reads."""
        found = {}
        for name in tensors:
            argument, field = path_of(name)
            stated = (self.arguments[x] for x in (name, f"{argument}.{field}", field) if x in self.arguments)
            if (quantity := next(stated, None) or _recognised(field or argument, ARGUMENTS)) is None:
                raise ValueError(
                    f"the potential reads {name}. Say what that is, as in arguments={{{name!r}: 'positions'}}, "
                    f"with one of: {', '.join(ARGUMENTS)}"
                )
            found[name] = quantity
        for needed, users in (("elements", {"species", "one_hot"}), ("angle_cutoff", {"angles"})):
            if (used := users & {*found.values()}) and getattr(self, needed) is None:
                raise ValueError(f"the potential takes {min(used)}, so its {needed} must be stated")
        return dataclasses.replace(self, arguments=found)

    def with_results(self, returned: Any) -> "Potential":
        """With the place of each result, from what one call has returned."""
        items = results_by_place(returned)
        found = dict(self.results)
        for place in () if found else items:
            if name := dict(enumerate(RESULTS)).get(place) if isinstance(place, int) else _recognised(place, RESULTS):
                found.setdefault(name, place)
        found = {name: place for name, place in found.items() if self.results or items[place] is not None}
        if "energy" not in found or any(items.get(place) is None for place in found.values()):
            raise ValueError(
                f"the potential returns {list(items)}. Say where among those its results are, "
                "as in results={'energy': 0, 'forces': 1}"
            )
        return dataclasses.replace(self, results=found)


def path_of(name: str) -> tuple[str, str]:
    """The argument, and its key or attribute if any, in `pos`, `data.pos` or `data['pos']`."""
    if not (match := _PATH.fullmatch(name)):
        raise ValueError(f"the potential reads {name}, but its tensors must be arguments, or fields of one")
    return match[1], match[2] or match[3] or ""


def results_by_place(returned: Any) -> dict[Any, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return {0: returned} if hasattr(returned, "shape") else vars(returned)


def _recognised(name: str, table: dict[str, str]) -> str | None:
    return next((quantity for quantity, others in table.items() if name in (quantity, *others.split())), None)


def _require_among(what: str, given: Iterable[str], table: Mapping[str, Any]) -> None:
    for name in given:
        if name not in table:
            raise ValueError(f"{what} must be one of {', '.join(table)}, not {name!r}")
