"""`gnnopt.ase.Calculator`."""

import copy
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from gnnopt.ase import learning
from gnnopt.ase.adapter import fetch
from gnnopt.ase.packages import NoDirectCall, Package, default_dtype, frozen
from gnnopt.ase.quantities import Neighbours, Quantities
from gnnopt.deploy.loading import Loaded, load
from gnnopt.deploy.potential import ENERGY_UNITS, LENGTH_UNITS, RESULTS, Potential, path_of, results_by_place
from gnnopt.errors import FallbackWarning
from gnnopt.runtime.module import compile


class Calculator(calculator.Calculator):
    """An ASE calculator that runs a compiled potential, and keeps its neighbour list between steps.

    Args:
        source: an exported potential, as a path or as `gnnopt.load` gives it; or another package's calculator, whose
            torch modules are then compiled. That calculator itself still runs eagerly.
        skin: in Å. Neighbours are searched for again when an atom has moved by half of it. It changes no result.
        options: for a file, fields of `gnnopt.Potential`, in place of those that it records. For a calculator, options
            of `gnnopt.compile`.
    """

    def __init__(self, source: Any, *, skin: float = 0.5, **options: Any) -> None:
        super().__init__()
        if not 0 <= skin < math.inf:
            raise ValueError(f"skin must be a length of zero or more, not {skin}")
        source = load(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(source, Loaded | calculator.BaseCalculator):
            raise TypeError(f"source must be an exported potential or an ASE calculator, not {type(source).__name__}")
        self._source = _File(source, skin, options) if isinstance(source, Loaded) else _Package(source, skin, options)
        self.implemented_properties = self._source.properties

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Packages read the charge and the spin from `info`, and other things from arrays that ASE does not compare."""
        return super().check_state(atoms, tol) or ["info"] * (not _are_alike(self.atoms, atoms))

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = ("energy",), system_changes: Any = None
    ) -> None:
        super().calculate(atoms)
        self.results = {}
        if self.atoms is None or not len(self.atoms):
            raise ValueError("there are no atoms")
        self.atoms.info = copy.deepcopy(self.atoms.info)  # ASE's copy would share an array that is then edited.
        self.results = self._source(self.atoms, properties or ("energy",))


def _are_alike(a: Atoms | None, b: Atoms) -> bool:
    """Whether they differ in no more than how they lie and move."""

    def rest(x: Atoms) -> dict[str, Any]:
        return x.arrays | {"positions": 0, "momenta": 0, "pbc": x.pbc, "info": x.info}

    return a is not None and bool(calculator.equal(rest(a), rest(b)))


def _as_results(tensors: dict[str, Any], atoms: Atoms, energy: float = 1.0, length: float = 1.0) -> dict[str, Any]:
    count, results = len(atoms), dict[str, Any]()
    shapes: dict[str, Any] = {"energy": [()], "energies": [(count,)], "forces": [(count, 3)], "stress": [(6,), (3, 3)]}
    for name, tensor in tensors.items():
        x = tensor.detach().cpu().double().numpy() * energy / length ** {"forces": 1, "stress": 3}.get(name, 0)
        if (shape := next((y for y in shapes[name] if np.empty(y).squeeze().shape == x.squeeze().shape), None)) is None:
            raise ValueError(f"the potential's {name} has the shape {x.shape}, for {count} atoms")
        results[name] = x.reshape(shape)
    results["energy"] = results["free_energy"] = float(results["energy"])
    if (stress := results.pop("stress", None)) is not None and atoms.cell.rank == 3:
        results["stress"] = stress if stress.ndim == 1 else full_3x3_to_voigt_6_stress(stress)
    return results


class _File:
    def __init__(self, model: Loaded, skin: float, stated: dict[str, Any]) -> None:
        if model.potential is None and "cutoff" not in stated:
            raise ValueError(
                "the file records no cutoff. Give one, as in Calculator(source, cutoff=5.0), "
                "or export the model with potential=gnnopt.Potential(cutoff=5.0)"
            )
        potential = dataclasses.replace(model.potential, **stated) if model.potential else Potential(**stated)
        self._model, self._types = model, model.tensors()
        self._potential = potential = potential.with_arguments(self._types)
        self._neighbours = Neighbours(potential.cutoff * LENGTH_UNITS[potential.length_unit], skin)
        self.properties = [*(potential.results or RESULTS), "free_energy"]

    def __call__(self, atoms: Atoms, properties: Sequence[str]) -> dict[str, Any]:
        potential, edges = self._potential, self._neighbours(atoms)
        taken, length = set(potential.arguments.values()), LENGTH_UNITS[potential.length_unit]
        if "edge_index" in taken and taken.isdisjoint(("unit_shifts", "shifts", "vectors")) and edges[1].any():
            raise ValueError("the potential takes neither shifts nor vectors, so the atoms cannot be periodic")
        quantities = Quantities(atoms, edges, potential.elements, potential.angle_cutoff, length)
        given: dict[str, Any] = dict.fromkeys(self._model.arguments)
        for name, quantity in potential.arguments.items():
            (argument, field), x = path_of(name), quantities.tensor(quantity, self._types[name]).to(self._model.device)
            given[argument] = (given[argument] or {}) | {field: x} if field else x
        items = results_by_place(returned := self._model(*given.values()))
        if not potential.results:
            self._potential = potential = potential.with_results(returned)
        results = {name: items[place] for name, place in potential.results.items()}
        return _as_results(results, atoms, ENERGY_UNITS[potential.energy_unit], length)


class _Package:
    """Calls the module directly where that is seen to give the package's results, and otherwise through the package.

    The package still makes the arguments for each new set of atoms. Later steps replace those that move.
    """

    def __init__(self, source: Any, skin: float, options: dict[str, Any]) -> None:
        self._package, self._skin, self._options = Package(source), skin, options
        self._forwards = [compile(x.forward, **options) for x in self._package.modules]
        self.properties = list(dict.fromkeys([*source.implemented_properties, "free_energy"]))
        self._is_direct = True
        self._interface: learning.Interface | None = None
        self._tried: dict[Any, tuple[set[int], set[str]]] = {}
        """For each kind of atoms: the elements that a direct call has been tried with, and the results that agreed."""
        self._atoms: Atoms | None = None

    def __call__(self, atoms: Atoms, properties: Sequence[str]) -> dict[str, Any]:
        try:
            if self._is_direct and not _are_alike(self._atoms, atoms):
                self._meet(atoms)
        except NoDirectCall as reason:
            self._is_direct, name = False, type(self._package.calculator).__name__
            message = f"{name} builds its own neighbour list at each step, since {reason}. Its modules are compiled."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        if not self._is_direct or not self._served >= set(properties) - {"free_energy"}:
            return self._package.calculate(atoms, self._forwards, properties)
        assert self._interface is not None
        quantities = Quantities(atoms, self._neighbours(atoms), None, self._interface.angle_cutoff)
        given = {name: x.to(self._device) for name, x in learning.tensors_for(self._adapter, quantities).items()}
        with default_dtype(self._default_dtype), torch.enable_grad(), frozen(self._adapter):
            results = self._compiled(self._template, given, torch.tensor(len(atoms)))
        return _as_results({name: x for name, x in results.items() if name in self._served}, atoms)

    def _meet(self, atoms: Atoms) -> None:
        """Atoms that the package refuses raise its own error, before any made-up ones do."""
        seen = self._package.watch(atoms, runs=False)
        if self._interface is None:
            interface = learning.learn(self._package, atoms)
            self._adapter = interface.adapter(seen, learning.MOVING)
            self._compiled: Callable[..., Any] = compile(self._adapter, **self._options)
            self._interface, self._neighbours = interface, Neighbours(interface.cutoff, self._skin)
        interface, elements = self._interface, set(atoms.numbers.tolist())
        kind = tuple(atoms.pbc), frozenset(atoms.info), frozenset(atoms.arrays) - {"momenta"}
        tried, agreed = self._tried.get(kind, (set(), set(RESULTS)))
        if not elements <= tried:
            trial = learning.watch_trial(self._package, learning.crystal(atoms, sorted(elements), 3, pbc=atoms.pbc))
            quantities = Quantities(
                trial.atoms, Neighbours(interface.cutoff)(trial.atoms), None, interface.angle_cutoff
            )
            template = learning.without(trial.template, interface.moving)
            agreed = agreed & learning.agreeing(self._adapter, template, trial, quantities)
            self._tried[kind] = tried | elements, agreed
        pairs = fetch(seen.template, next(x.path for x in interface.arguments if x.quantity == "edge_index"))
        if pairs.numel() < 2 * (Quantities(atoms, self._neighbours(atoms)).lengths < interface.cutoff - 1e-5).sum():
            raise NoDirectCall("it leaves out some pairs within its cutoff")
        self._template = learning.without(seen.template, interface.moving)
        self._device = pairs.device
        self._atoms, self._default_dtype, self._served = atoms, seen.default_dtype, agreed
