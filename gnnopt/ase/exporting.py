"""`gnnopt.ase.export`."""

import contextlib
import inspect
import os
import warnings
from typing import Any

import numpy as np
from ase import Atoms

from gnnopt.ase import learning
from gnnopt.ase.adapter import Argument, Path, fetch, standing_alone
from gnnopt.ase.packages import NoDirectCall, Package, Seen, default_dtype
from gnnopt.ase.quantities import Neighbours, Quantities
from gnnopt.deploy import writing
from gnnopt.deploy.potential import ARGUMENTS, NUM_ELEMENTS, Potential
from gnnopt.errors import CaptureError


def export(calculator: Any, atoms: Atoms, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the potential of another package's calculator to a file that needs none of that package.

    `atoms` is a periodic example of the usual size. The file serves any number of atoms, of all the elements that the
    calculator takes. `options` are those of `gnnopt.export`.
    """
    if not isinstance(atoms, Atoms) or len(atoms) < 2 or not atoms.pbc.all():
        raise ValueError("the example must be ase.Atoms, at least two of them, and periodic along all three axes")
    package = Package(calculator)
    try:
        seen, interface = package.watch(atoms, runs=False), learning.learn(package, atoms)
        alone = _each_element(package, atoms)
        elements, arguments = _species(alone, interface.varying)
        interface.arguments += arguments
        adapter, template = interface.adapter(seen, list(ARGUMENTS)), learning.without(seen.template, interface.varying)

        def quantities(x: Atoms) -> Quantities:
            return Quantities(x, Neighbours(interface.cutoff)(x), elements, interface.angle_cutoff)

        for some in np.array_split(elements, -(-len(elements) // 16)):
            trial = learning.watch_trial(package, learning.crystal(atoms, some.tolist(), 3))
            agreed = learning.agreeing(adapter, template, trial, quantities(trial.atoms))
            adapter.results = {name: x for name, x in adapter.results.items() if name in agreed}
    except NoDirectCall as reason:
        raise CaptureError(f"this {type(calculator).__name__} cannot be exported, since {reason}") from reason.__cause__
    given = learning.tensors_for(adapter, quantities(atoms))
    model: Any = standing_alone(adapter, template, list(given))
    model.__signature__ = inspect.Signature([inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in given])
    potential = Potential(interface.cutoff, elements, angle_cutoff=interface.angle_cutoff)
    with default_dtype(seen.default_dtype):
        writing.export(model, tuple(given.values()), path, potential=potential, **options)


def _each_element(package: Package, like: Atoms) -> dict[int, Seen]:
    """A calculation for each element that the package does not refuse, in whatever way it does that."""
    found = {}
    for z in range(1, NUM_ELEMENTS + 1):
        dimer = Atoms(numbers=[z, z], positions=[[1, 1, 1], [3, 1, 1]], cell=[20] * 3, pbc=True, info=like.info)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            found[z] = package.watch(dimer)
    if missing := set(like.numbers.tolist()) - found.keys():
        raise NoDirectCall(f"it fails on two atoms of element {min(missing)}")
    return found


def _species(alone: dict[int, Seen], paths: list[Path]) -> tuple[list[int], list[Argument]]:
    """The elements in the model's order, and the arguments that give each atom's place among them."""
    orders, arguments, first = [], [], next(iter(alone.values()))
    values = [learning.arrays(seen.template) for seen in alone.values()]
    for path in (x for x in paths if all(x in y and y[x].shape[:1] == (2,) for y in values)):
        rows, like = np.stack([x[path][0] for x in values]), fetch(first.template, path)
        places = rows if rows.ndim == 1 else rows.argmax(1)
        is_one_hot = rows.ndim == 2 and np.array_equal(rows, places[:, None] == np.arange(len(alone)))
        if (is_one_hot or (rows.ndim == 1 and not like.is_floating_point())) and sorted(places) == [*range(len(alone))]:
            orders.append(np.array(list(alone))[places.argsort()].tolist())
            arguments.append(Argument(path, "one_hot" if is_one_hot else "species", like.dtype, like.requires_grad))
    return orders[0] if orders else list(alone), arguments
