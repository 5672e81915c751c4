"""A potential built from e3nn's own modules, whose code is generated and scripted."""

import pytest
import torch
from frontends.test_polynomials import typed_case
from helpers import assert_close, assert_matches
from torch import nn

o3, e3nn_layers = pytest.importorskip("e3nn.o3"), pytest.importorskip("e3nn.nn")


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        features, self.harmonics = o3.Irreps("16x0e + 16x1o"), o3.SphericalHarmonics([0, 1], normalize=True)
        paths = [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]
        self.product = o3.TensorProduct(
            features,
            self.harmonics.irreps_out,
            features,
            [(*path, "uvu", True) for path in paths],
            shared_weights=False,
            internal_weights=False,
        )
        self.radial = e3nn_layers.FullyConnectedNet([1, 8, self.product.weight_numel], torch.nn.functional.silu)
        self.embed, self.mix = nn.Embedding(3, features.dim), o3.Linear(features, features)

    def forward(self, species, pos, index):
        pos = pos.detach().requires_grad_()
        offset, h = pos[index[0]] - pos[index[1]], self.embed(species)
        messages = self.product(h[index[0]], self.harmonics(offset), self.radial(offset.norm(dim=1, keepdim=True)))
        energy = self.mix(torch.zeros_like(h).index_add(0, index[1], messages)).square().sum()
        return energy, -torch.autograd.grad(energy, pos, create_graph=self.training)[0]


def atoms(count):
    src = torch.randint(count, (5 * count,))
    index = torch.stack([src, (src + torch.randint(1, count, src.shape)) % count])
    return torch.randint(3, (count,)), torch.randn(count, 3, dtype=torch.float64), index


def test_it_is_compiled_whole_and_exported(exported, work):
    model = Potential().double()
    compiled = assert_matches(model, *atoms(12))
    work.clear()
    assert_matches(model, *atoms(30), compiled=compiled)
    assert not work
    loaded, given = exported(model.eval(), *atoms(12)), atoms(25)
    assert_close(loaded(*given), model(*given))


def test_an_exported_model_checks_its_one_hot_rows(exported):
    model, *args = typed_case()
    loaded, (_, x, kinds, index) = exported(model, args[0].detach(), *args[1:]), typed_case(count=30)
    assert_close(loaded(x.detach(), kinds, index), model(x, kinds, index))
    with pytest.raises(ValueError, match="is_one_hot"):
        loaded(x.detach(), kinds * 0.5, index)
