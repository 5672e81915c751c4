"""Tensor products with constant, mostly zero coefficients."""

import json
import random

import pytest
import torch
from helpers import WITHOUT_INTERPRETER, Plain, assert_matches, assert_matches_on_triton, output_of, start_python
from torch import nn

import gnnopt
from gnnopt.ir import values as V
from gnnopt.kernels.cpu import launch
from gnnopt.kernels.cpu.nests import concatenated
from gnnopt.kernels.cpu.printer import print_kernel
from gnnopt.kernels.plan import edge_values


def coefficients(*shape):
    numbers = torch.randn(shape).mul(2).round().div(3).double()
    numbers *= torch.rand(shape) < 0.25
    numbers.view(-1)[0] = 0.5
    return numbers


def tensor_product(self, x, pos, index):
    with torch.enable_grad():
        pos = pos.detach().requires_grad_()
        offset = pos[index[0]] - pos[index[1]]
        angular, radial = self.angular(offset).sin(), self.radial(offset.square().sum(1, keepdim=True)).cos()
        if self.spelling == "one":
            message = torch.einsum("eui,ej,ijk,eu->euk", x[index[0]], angular, self.coupling, radial)
        elif self.spelling == "chain":
            message = torch.einsum("eui,eik->euk", x[index[0]], torch.einsum("ej,ijk->eik", angular, self.coupling))
            message = message * radial[..., None]
        else:
            outer = (x[index[0]][..., None] * angular[:, None, None]).flatten(2)
            message = (outer @ self.coupling.flatten(0, 1)) * radial[..., None]
        h = message.new_zeros(len(x), *message.shape[1:]).index_add(0, index[1], message)
        energy = torch.einsum("nuk,nul,kl->nu", h, h, self.on_nodes).mul(0.01).tanh().sum()
        return h, *torch.autograd.grad(energy, pos, create_graph=True)


def case(spelling="one", channels=16, sizes=(3, 5, 3)):
    members = {"angular": nn.Linear(3, sizes[1]), "radial": nn.Linear(1, channels), "spelling": spelling}
    model = Plain(tensor_product, **members)
    model.register_buffer("coupling", coefficients(*sizes))
    model.register_buffer("on_nodes", coefficients(sizes[2], sizes[2]))
    x = torch.randn(12, channels, sizes[0], dtype=torch.float64, requires_grad=True)
    return model, x, torch.randn(12, 3, dtype=torch.float64), torch.randint(12, (2, 40))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("kernels_at_any_size")
def test_random_products(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    sizes = tuple(choose([1, 2, 3, 5]) for _ in range(3))
    assert_matches(*case(["one", "chain", "outer"][seed % 3], choose([4, 8, 19, 32]), sizes))


@pytest.mark.parametrize("spelling", ["one", "chain", "outer"])
def test_zeros_are_skipped_and_no_product_is_stored(spelling):
    report = gnnopt.explain(*case(spelling))
    assert "without their zero coefficients" in str(report)
    assert not [x for x in report.saved if x.domain is gnnopt.Domain.EDGE and torch.Size(x.shape).numel() > 16]


@pytest.mark.parametrize("edit", [lambda x: x.add_(1), lambda x: x.data.add_(1), lambda x: x.numpy().fill(2)])
def test_coefficients_that_change(edit, work):
    model, *args = case(sizes=(3, 2, 2))
    compiled = assert_matches(model, *args, backend="reference")
    for _ in range(3):
        edit(model.coupling)
        assert_matches(model, *args, compiled=compiled)
    assert work.count("capture") == 2


@pytest.mark.usefixtures("kernels_at_any_size")
def test_on_triton():
    assert_matches_on_triton(*case(channels=8, sizes=(3, 2, 3)))


@pytest.mark.slow
def test_machine_code():
    source = """
        import json, torch, gnnopt
        from machine_code import compiling
        from passes.test_unroll import case
        torch.manual_seed(0)
        model, x, pos, index = case(sizes=(3, 2, 3))
        with compiling(90) as binaries:
            _, forces = gnnopt.compile(model.float(), backend="triton", strict=True)(x.float(), pos.float(), index)
            forces.sum().backward()
        print(json.dumps(["ATOM" in x.sass for x in binaries]))
    """
    atomics = json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER)))
    assert len(atomics) >= 3 and not any(atomics)


def convolution(self, x, pos, index):
    """Scalar paths come first in the message, and each path has weights of its own from one product."""
    with torch.enable_grad():
        pos = pos.detach().requires_grad_()
        offset = pos[index[0]] - pos[index[1]]
        angular = torch.stack([(offset * k).sum(1).sin() for k in range(1, x.shape[2] + 1)], 1) * 1.5
        weights = self.radial(offset.square()).split(x.shape[1], 1)
        source = (x * pos[:, None, :1].cos())[index[0]]
        outer = torch.einsum("eui,ej->euij", source, angular)
        parts = [source[..., 0] * weights[0] * angular[:, :1], source[..., 1] * weights[1]]
        for w, coupling in zip(weights[2:], (self.first, self.second), strict=True):
            parts.append(torch.einsum("euk,eu->euk", torch.einsum("euij,ijk->euk", outer, coupling), w).flatten(1))
        message = torch.cat(parts, 1)
        h = message.new_zeros(len(x), message.shape[1]).index_add(0, index[1], message) / 3
        return h, *torch.autograd.grad(h.sin().sum(), pos, retain_graph=True, create_graph=self.training)


def convolution_case(channels=16, size=5, edges=130):
    torch.manual_seed(0)
    model = Plain(convolution, radial=nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 4 * channels)))
    model.register_buffer("first", coefficients(size, size, size))
    model.register_buffer("second", coefficients(size, size, size + 2))
    x = torch.randn(12, channels, size, dtype=torch.float64, requires_grad=True)
    return model, x, torch.randn(12, 3, dtype=torch.float64), torch.randint(12, (2, edges))


@pytest.mark.parametrize("channels", [16, 19])
def test_a_convolution_of_several_paths(channels):
    assert_matches(*convolution_case(channels))


def test_a_convolution_on_triton():
    model, x, *args = convolution_case(8, 2, 10)
    assert_matches_on_triton(model.eval(), x, *args)


def test_the_derivative_of_a_convolution_costs_a_small_multiple(monkeypatch):
    costs = []

    def counted(kernel, *args, **options):
        values = edge_values(kernel.roots(), reads := set(kernel.reads))
        work = [x for x in values if x not in reads and (x.op in V.POINTWISE or x.op is V.Op.PERMUTE)]
        costs.append(sum(x.size for x in work if x.size > 8 and not concatenated(x, reads)))
        assert all(x.size <= 8 for x in kernel.writes if x.domain is gnnopt.Domain.EDGE)
        return print_kernel(kernel, *args, **options)

    monkeypatch.setattr(launch, "print_kernel", counted)
    model, x, *args = convolution_case(24)
    gnnopt.compile(model.double().eval().requires_grad_(False), strict=True)(x.detach(), *args)
    forward = next(cost for cost in costs if cost > 1000)
    assert forward < 24 * 150 and sum(costs) - forward <= 3 * forward


@pytest.mark.parametrize("training", [False, True])
def test_wide_weights_cut_a_large_graph_only_for_second_derivatives(training, monkeypatch):
    monkeypatch.setattr("gnnopt.runtime.executable.MAX_PASSED_ON", 1000)
    model, *args = convolution_case(24, 2, 40)
    assert any("subgraph" in x.rule for x in gnnopt.explain(model.train(training), *args).rewrites) == training
