"""Gradients that a model takes inside its own forward."""

import pytest
import torch
from helpers import Plain, assert_matches, assert_matches_on_triton
from torch import nn

import gnnopt


def potential(self, pos, index):
    with torch.enable_grad():
        pos, strain = pos.detach().requires_grad_(), torch.zeros(3, 3, dtype=pos.dtype, requires_grad=True)
        moved = pos + pos @ strain
        length = (moved[index[0]] - moved[index[1]]).norm(dim=1, keepdim=True)
        h = pos.new_zeros(len(pos), 8).index_add(0, index[1], self.radial(length).sin())
        energy = torch.zeros_like(h).index_add(0, index[1], h[index[0]] / (1 + length)).tanh().sum()
        forces, stress = torch.autograd.grad(energy, (pos, strain), create_graph=self.training, retain_graph=True)
    return energy, -forces, stress


def atoms(count=9):
    src = torch.randint(count, (4 * count,))
    return torch.randn(count, 3, dtype=torch.float64), torch.stack([src, (src + 1 + src.flip(0) % 4) % count])


@pytest.mark.parametrize(("training", "grad"), [(True, True), (False, True), (False, False)])
def test_forces_and_stress(training, grad, work):
    model = Plain(potential, radial=nn.Linear(1, 8)).train(training)
    with torch.set_grad_enabled(grad):
        assert_matches(model, *atoms(14), compiled=assert_matches(model, *atoms()))
        assert work.count("capture") == 1
        report = gnnopt.explain(model, *atoms())
    assert report.kernels and not report.fallbacks


def test_on_triton():
    assert_matches_on_triton(Plain(potential, radial=nn.Linear(1, 8)), *atoms())
