"""Interatomic potentials, trained on forces."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from workloads.inputs import Built, Inputs
from workloads.physics import mlp, total

_PATHS = [(a, b, c) for a in range(3) for b in range(3) for c in range(abs(a - b), min(a + b, 2) + 1, 2)]


class Potential(nn.Module):
    """Energies, and forces as their gradient, so that training differentiates twice."""

    frequencies: Tensor

    def __init__(self, width: int, basis: int = 16) -> None:
        super().__init__()
        self.species, self.out = nn.Embedding(8, width), mlp(width, width // 2, 1)
        self.register_buffer("frequencies", torch.arange(1, basis + 1) * math.pi / 5)

    def interact(
        self, h: Tensor, basis: Tensor, envelope: Tensor, direction: Tensor, src: Tensor, dst: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def forward(self, species: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        pos = pos.detach().requires_grad_()
        offset = pos[edge_index[1]] - pos[edge_index[0]]
        length = offset.norm(dim=1, keepdim=True)
        basis, envelope = torch.sin(length * self.frequencies) / length, (torch.cos(length * math.pi / 5) + 1) / 2
        h = self.interact(self.species(species), basis, envelope, offset / length, *edge_index)
        energy = pyg.global_add_pool(self.out(h), batch)
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=self.training)[0]


class SchNet(Potential):
    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__(width)
        self.filters = nn.ModuleList(mlp(16, width, width, act=nn.Softplus) for _ in range(depth))
        self.values = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(width, width, width, act=nn.Softplus) for _ in range(depth))

    def interact(
        self, h: Tensor, basis: Tensor, envelope: Tensor, direction: Tensor, src: Tensor, dst: Tensor
    ) -> Tensor:
        for filter_, value, update in zip(self.filters, self.values, self.updates, strict=True):
            h = h + update(total(value(h)[src] * filter_(basis) * envelope, dst, h))
        return h


def schnet_forces(inputs: Inputs) -> Built:
    """SchNet."""
    return SchNet(), lambda step: inputs.atoms(step, 8, 80)


class PaiNN(Potential):
    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__(width)
        self.filters = nn.ModuleList(nn.Linear(16, 3 * width) for _ in range(depth))
        self.values = nn.ModuleList(mlp(width, width, 3 * width) for _ in range(depth))
        self.mixes = nn.ModuleList(nn.Linear(width, 2 * width, bias=False) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(2 * width, width, 3 * width) for _ in range(depth))

    def interact(
        self, h: Tensor, basis: Tensor, envelope: Tensor, direction: Tensor, src: Tensor, dst: Tensor
    ) -> Tensor:
        v = h.new_zeros(len(h), 3, h.shape[1])
        for filter_, value, mix, update in zip(self.filters, self.values, self.mixes, self.updates, strict=True):
            scalar, along, carried = (value(h)[src] * filter_(basis) * envelope).chunk(3, 1)
            h = h + total(scalar, dst, h)
            v = v + total(along[:, None] * direction[:, :, None] + carried[:, None] * v[src], dst, v)
            p, q = mix(v).chunk(2, 2)
            a, b, c = update(torch.cat([h, (p.square().sum(1) + 1e-8).sqrt()], 1)).chunk(3, 1)
            h, v = h + a + b * (p * q).sum(1), v + c[:, None] * q
        return h


def painn_forces(inputs: Inputs) -> Built:
    """PaiNN, with a scalar and a vector for each channel."""
    return PaiNN(), lambda step: inputs.atoms(step, 8, 80)


def harmonics(direction: Tensor) -> list[Tensor]:
    """Real spherical harmonics of degrees 0, 1 and 2."""
    x, y, z = direction.unbind(1)
    second = [x * y, y * z, (3 * z * z - 1) / 12**0.5, x * z, (x * x - y * y) / 2]
    return [torch.ones_like(x)[:, None], 3**0.5 * direction, 15**0.5 * torch.stack(second, 1)]


def coupling(a: int, b: int, c: int) -> Tensor:
    """The mean over the sphere of three harmonics' product: a constant, mostly zero."""
    turn = torch.arange(20_000, dtype=torch.float64)
    z, angle = (2 * turn + 1) / len(turn) - 1, turn * math.pi * (3 - 5**0.5)
    y = harmonics(torch.stack([(1 - z * z).sqrt() * angle.cos(), (1 - z * z).sqrt() * angle.sin(), z], 1))
    mean = torch.einsum("ni,nj,nk->ijk", y[a], y[b], y[c]) / len(turn)
    return mean.where(mean.abs() > 1e-2, 0).float()


class TensorProductNet(Potential):
    def __init__(self, width: int = 32, depth: int = 3) -> None:
        super().__init__(width)
        for i, path in enumerate(_PATHS):
            self.register_buffer(f"coupling{i}", coupling(*path))
        self.radials = nn.ModuleList(mlp(16, 32, len(_PATHS) * width) for _ in range(depth))
        self.mixes = nn.ParameterList(torch.randn(len(_PATHS), width, width) / width**0.5 for _ in range(depth))

    def interact(
        self, h: Tensor, basis: Tensor, envelope: Tensor, direction: Tensor, src: Tensor, dst: Tensor
    ) -> Tensor:
        y, features = harmonics(direction), {0: h[:, :, None]}
        for radial, mix in zip(self.radials, self.mixes, strict=True):
            weights = (radial(basis) * envelope).chunk(len(_PATHS), 1)
            new: dict[int, Tensor] = {}
            for i, (a, b, c) in enumerate(_PATHS):
                if a in features:
                    m = torch.einsum("eui,ej,ijk->euk", features[a][src], y[b], getattr(self, f"coupling{i}"))
                    summed = total(m * weights[i][:, :, None], dst, h)
                    new[c] = new.get(c, 0) + torch.einsum("nuk,uv->nvk", summed, mix[i])
            features = {c: F.silu(x) if c == 0 else x * new[0].sigmoid() for c, x in new.items()}
        return features[0][:, :, 0]


def nequip_forces(inputs: Inputs) -> Built:
    """Tensor-product convolutions up to degree 2, as in NequIP and MACE."""
    return TensorProductNet(), lambda step: inputs.atoms(step, 4, 80)
