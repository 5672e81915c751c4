"""A published potential, with the weights in its wheel. `.ci/run` installs it."""

import numpy as np
import pytest

import gnnopt

pytestmark = pytest.mark.slow


def test_chgnet_compiled_and_exported(tmp_path, few_kernels, work):
    pytest.importorskip("vesin")
    dynamics = pytest.importorskip("chgnet.model.dynamics", reason="chgnet is not installed; see .ci/run")
    from ase.build import bulk

    def crystal(repeat, seed):
        atoms = bulk("AlN", "wurtzite", a=3.11, c=4.98).repeat(repeat)
        atoms.rattle(0.05, seed=seed)
        return atoms

    def assert_agrees(ours, atoms):
        for name in ("energy", "forces", "stress"):
            found, wanted = (np.ravel(x.get_property(name, atoms)) for x in (ours, theirs))
            wanted = wanted[[0, 4, 8, 5, 2, 1]] if len(wanted) == 9 and name == "stress" else wanted
            assert np.linalg.norm(found - wanted) < 1e-4 * np.linalg.norm(wanted), name

    theirs = dynamics.CHGNetCalculator(use_device="cpu")
    samples = [crystal((2, 2, 1), 0), crystal((2, 2, 1), 1), crystal((2, 1, 1), 2), bulk("Cu", cubic=True)]
    samples[-1].rattle(0.1)
    compiled = gnnopt.ase.Calculator(theirs, strict=True)
    for atoms in samples:
        assert_agrees(compiled, atoms)
    assert work.count("capture") == 1
    gnnopt.ase.export(theirs, samples[0], tmp_path / "chgnet")
    potential = gnnopt.load(tmp_path / "chgnet").potential
    assert (potential.cutoff, potential.angle_cutoff, potential.elements) == (6, 3, list(range(1, 95)))
    for atoms in samples:
        assert_agrees(gnnopt.ase.Calculator(tmp_path / "chgnet"), atoms)
