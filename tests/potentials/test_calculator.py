"""Potentials in ASE, from files and from other packages' calculators."""

import copy
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data

import gnnopt

pytest.importorskip("vesin")
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators import calculator
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.neighborlist import neighbor_list
from ase.stress import full_3x3_to_voigt_6_stress

from gnnopt.ase.quantities import Neighbours, Quantities

CUTOFF, ELEMENTS = 3.5, [29, 1, 7, 13]


class Pairs(nn.Module):
    """It has no envelope, so a pair beyond the cutoff would change every result."""

    def __init__(self):
        super().__init__()
        self.species, self.radial = nn.Linear(4, 4).double(), nn.Linear(1, 4).double()

    def forward(self, one_hot, pairs, vectors, volume):
        vectors = vectors.detach().requires_grad_()
        h = self.species(one_hot)
        messages = h[pairs[1]] * self.radial(vectors.norm(dim=1, keepdim=True)).sin()
        energies = (h + 0.1 * torch.zeros_like(h).index_add(0, pairs[0], messages)).tanh().sum(1)
        (pull,) = torch.autograd.grad(energies.sum(), vectors)
        forces = pull.new_zeros(len(h), 3).index_add(0, pairs[0], pull).index_add(0, pairs[1], -pull)
        return energies.sum(), forces, vectors.detach().T @ pull / volume, energies


def arguments(atoms):
    first, second, vectors = neighbor_list("ijD", atoms, CUTOFF)
    one_hot = np.eye(4)[[ELEMENTS.index(z) for z in atoms.numbers]]
    arrays = one_hot, np.stack([first, second]), vectors, np.array(atoms.cell.complete().volume)
    return tuple(map(torch.tensor, arrays))


class Odd(nn.Module):
    """The same in a package's own terms: other names, signs, orders and units, and an energy for each atom."""

    def __init__(self):
        super().__init__()
        self.inner, self.reach = Pairs(), CUTOFF

    def forward(self, graph, *, task):
        one_hot = nn.functional.one_hot(graph.kind, 4).double()
        energy, forces, stress, _ = self.inner(one_hot, graph.links.T, -graph.back, graph.room[0])
        six = torch.stack([stress[i, j] for i, j in ((0, 0), (1, 1), (2, 2), (0, 1), (1, 2), (0, 2))])
        return {"e": (energy + graph.charge) / len(forces), "g": [-forces], "p": -six / units.GPa, "m": one_hot[:, 0]}


class Package(calculator.Calculator):
    implemented_properties = ("energy", "forces", "stress", "magmoms")

    def __init__(self, holder=SimpleNamespace, offsets=None):
        super().__init__()
        self.models, self.holder, self.offsets, self.calls = [Odd()], holder, offsets or {}, 0

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        self.calls += 1
        one_hot, pairs, vectors, volume = arguments(atoms)
        fields = {"kind": one_hot.argmax(1), "links": pairs.T, "back": -vectors, "room": volume[None]}
        graph = self.holder(**fields, charge=torch.tensor(float(atoms.info.get("charge", 0))))
        out = self.models[0].forward(graph, task="all")
        self.results = {
            "energy": out["e"].item() * len(atoms) + sum(self.offsets.get(z, 0) for z in atoms.numbers),
            "forces": -out["g"][0].numpy(),
            "stress": -out["p"].numpy()[[0, 1, 2, 4, 5, 3]] * units.GPa,
            "magmoms": out["m"].numpy(),
        }


def crystal(repeat=(2, 1, 1), seed=0):
    atoms = bulk("AlN", "wurtzite", a=3.11, c=4.98).repeat(repeat)
    atoms.rattle(0.05, seed=seed)
    return atoms


def changing():
    """One object, after each kind of change in turn."""
    yield (atoms := crystal())
    for seed, spread in enumerate([0.01, 0.1, 0.1, 0.5]):
        atoms.rattle(spread, seed=seed)
        yield atoms
    atoms.set_cell(atoms.cell * 0.9)
    yield atoms
    atoms.numbers[0] = 29
    yield atoms
    atoms.pbc[2] = False
    yield atoms
    del atoms[1]
    yield atoms
    atoms.positions[0] += 3 * atoms.cell[0]
    yield atoms
    yield molecule("NH3")


def assert_agrees(ours, theirs, atoms):
    for name in ("energy", "forces", "stress")[: 2 + (atoms.cell.rank == 3)]:
        theirs.reset()
        np.testing.assert_allclose(ours.get_property(name, atoms), theirs.get_property(name, atoms), atol=1e-9)


@pytest.mark.parametrize("holder", [SimpleNamespace, Data])
def test_a_package_gives_its_own_results_from_one_capture(holder, work):
    theirs = Package(holder)
    ours = gnnopt.ase.Calculator(theirs, backend="reference", strict=True)
    for atoms in changing():
        assert_agrees(ours, theirs, atoms)
    assert work.count("capture") == 1
    assert "forward" not in vars(theirs.models[0]) and all(x.requires_grad for x in theirs.models[0].parameters())


def test_later_steps_leave_the_package_out_and_notice_weights_and_info():
    theirs, atoms = Package(), crystal()
    ours = gnnopt.ase.Calculator(theirs)
    before, calls = ours.get_potential_energy(atoms), theirs.calls
    assert ours.get_potential_energy(crystal(seed=1)) != before and theirs.calls == calls
    atoms.info["charge"] = 2
    assert ours.get_potential_energy(atoms) == pytest.approx(before + 2)
    atoms.info["charge"] = 3
    assert ours.get_potential_energy(atoms) == pytest.approx(before + 3)
    with torch.no_grad():
        theirs.models[0].inner.radial.weight *= 2
    assert_agrees(ours, theirs, crystal(seed=2))
    np.testing.assert_array_equal(ours.get_magnetic_moments(atoms), theirs.get_magnetic_moments(atoms))


@pytest.mark.parametrize(
    "make",
    [lambda: Package(offsets={29: 1.0}), lambda: SumCalculator([Package(), EMT()])],
    ids=["for one element", "another term"],
)
def test_what_a_package_adds_outside_its_module_is_kept(make):
    theirs = make()
    ours = gnnopt.ase.Calculator(theirs, backend="reference")
    with pytest.warns(gnnopt.FallbackWarning, match="builds its own neighbour list"):
        for symbols in ("AlN", "CuN"):
            atoms = bulk(symbols, "rocksalt", a=4.3, cubic=True)
            atoms.rattle(0.05)
            energy, forces = ours.get_potential_energy(atoms), ours.get_forces(atoms)
            atoms.calc = theirs
            assert energy == pytest.approx(atoms.get_potential_energy()) and np.allclose(forces, atoms.get_forces())


def test_a_package_exports(tmp_path, few_kernels):
    gnnopt.ase.export(theirs := Package(Data), crystal(), tmp_path / "a")
    potential = gnnopt.load(tmp_path / "a").potential
    assert (potential.cutoff, potential.elements) == (CUTOFF, ELEMENTS)
    ours = gnnopt.ase.Calculator(tmp_path / "a")
    for atoms in changing():
        assert_agrees(ours, theirs, atoms)
    with pytest.raises(gnnopt.CaptureError, match="other energy"):
        gnnopt.ase.export(Package(offsets={29: 1.0}), crystal(), tmp_path / "a")


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_file_in_other_units(is_recorded, tmp_path, few_kernels):
    stated = {"cutoff": CUTOFF / units.Bohr, "elements": ELEMENTS, "length_unit": "Bohr", "energy_unit": "Hartree"}
    model, potential = Pairs(), gnnopt.Potential(**stated) if is_recorded else None
    gnnopt.export(model, arguments(crystal()), tmp_path / "a", potential=potential)
    ours = gnnopt.ase.Calculator(gnnopt.load(tmp_path / "a"), **{} if is_recorded else stated)
    for atoms in changing():
        one_hot, pairs, vectors, volume = arguments(atoms)
        wanted = model(one_hot, pairs, vectors / units.Bohr, volume / units.Bohr**3)
        energy, forces, stress, energies = (x.detach().numpy() * units.Hartree for x in wanted)
        np.testing.assert_allclose(ours.get_potential_energy(atoms), energy, 1e-6)
        np.testing.assert_allclose(ours.get_property("energies", atoms), energies, 1e-6)
        np.testing.assert_allclose(ours.get_forces(atoms), forces / units.Bohr, atol=1e-5)
        if atoms.cell.rank == 3:
            stress = full_3x3_to_voigt_6_stress(stress) / units.Bohr**3
            np.testing.assert_allclose(ours.get_stress(atoms), stress, atol=1e-5)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert twin.get_potential_energy(crystal()) == ours.get_potential_energy(crystal())
    broken, flat = crystal(), Atoms("N2", [[0, 0, 0], [1, 0, 0]], pbc=True)
    broken.positions[0, 0] = math.nan
    for atoms, words in [(bulk("Fe"), "not know Fe"), (broken, "finite"), (flat, "no vector"), (Atoms(), "no atoms")]:
        with pytest.raises(ValueError, match=words):
            ours.get_forces(atoms)
    if not is_recorded:
        with pytest.raises(ValueError, match="records no cutoff"):
            gnnopt.ase.Calculator(tmp_path / "a")
        with pytest.raises(ValueError, match="its elements must be stated"):
            gnnopt.ase.Calculator(tmp_path / "a", cutoff=3)


def by_fields(data):
    vectors = data["pos"][data["edge_index"][1]] - data["pos"][data["edge_index"][0]] + data["offsets"]
    return {"count": vectors.new_ones(()), "energy": vectors.square().sum()}


def test_fields_are_recognised_or_stated_and_the_sign_of_shifts_is_checked(tmp_path, few_kernels):
    first, second, cells = neighbor_list("ijS", atoms := crystal(), CUTOFF)
    arrays = {"pos": atoms.positions, "edge_index": np.stack([first, second]), "offsets": cells @ atoms.cell.array}
    data, path = {name: torch.tensor(x) for name, x in arrays.items()}, tmp_path / "a"
    with pytest.raises(ValueError, match=r"reads data\['offsets'\]. Say what"):
        gnnopt.export(by_fields, (data,), path, potential=gnnopt.Potential(CUTOFF))
    potential = gnnopt.Potential(CUTOFF, arguments={"offsets": "shifts"})
    with pytest.raises(ValueError, match="other sign"):
        gnnopt.export(by_fields, (data | {"offsets": -data["offsets"]},), path, potential=potential)
    assert not path.exists()
    gnnopt.export(by_fields, (data,), path, potential=potential)
    atoms = crystal((2, 2, 1))
    energy = gnnopt.ase.Calculator(path).get_potential_energy(atoms)
    assert energy == pytest.approx((neighbor_list("d", atoms, CUTOFF) ** 2).sum())


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnnopt.Potential(-1),
        lambda: gnnopt.Potential(math.nan),
        lambda: gnnopt.Potential(3, angle_cutoff=4),
        lambda: gnnopt.Potential(3, elements=[1, 1]),
        lambda: gnnopt.Potential(3, arguments={"x": "velocities"}),
        lambda: gnnopt.Potential(3, energy_unit="erg"),
        lambda: gnnopt.ase.Calculator(Package(), skin=-1),
        lambda: gnnopt.ase.Calculator(EMT()),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize("seed", range(6))
def test_kept_neighbours_are_those_of_a_fresh_search(seed):
    random, neighbours = np.random.default_rng(seed), Neighbours(3.0, skin=0.6)
    atoms = Atoms("H9", random.uniform(-3, 8, (9, 3)), cell=np.diag([2.5, 5, 7]) + random.uniform(-1, 1, (3, 3)))
    for step in range(40):
        atoms.positions += random.normal(0, 0.08, (len(atoms), 3))
        match step % 7:
            case 0:
                atoms.pbc = random.random(3) < 0.7
            case 2:
                atoms.set_cell(atoms.cell * random.uniform(0.97, 1.03), scale_atoms=bool(step % 2))
            case 4:
                atoms.wrap()
            case 6:
                atoms += Atoms("H", random.uniform(0, 5, (1, 3)))
        ids, shifts = edges = neighbours(atoms)
        wanted = np.column_stack(neighbor_list("ijS", atoms, 3.0))
        assert sorted(np.hstack([ids.T, shifts]).tolist()) == sorted(wanted.tolist())
        given = Quantities(atoms, edges, angle_cutoff=2.2)
        short = np.flatnonzero(given.lengths < 2.2)
        bonds = given.bonds
        angles = [
            [ids[0, a], bonds[a], a, bonds[b], b] for a in short for b in short if a != b and ids[0, a] == ids[0, b]
        ]
        assert sorted(given.angles.tolist()) == sorted(angles)
        assert np.allclose(given.vectors[given.bond_edges[bonds]] ** 2, given.vectors**2)
        assert not angles or given.angles[:, 1].max() == len(given.bond_edges) - 1


def test_a_model_that_treats_one_graph_apart_exports_for_one_graph(tmp_path, few_kernels):
    def model(x, index, cell, head):
        return torch.zeros_like(x).index_add(0, index[1], x[index[0]] @ cell.view(-1, 3, 3).sum(0)) + head.sum()

    def given(nodes):
        return torch.randn(nodes, 3), torch.randint(nodes, (2, 4 * nodes)), torch.randn(3, 3), torch.ones(1).long()

    gnnopt.export(model, given(8), tmp_path / "a")
    torch.testing.assert_close(gnnopt.load(tmp_path / "a")(*(other := given(13))), model(*other))
