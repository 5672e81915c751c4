"""Gradients that a model takes inside its own forward."""

import pytest
import torch
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, results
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
    assert bool(report.breaks) != grad, "only switching gradients on splits the call"


def one_after_the_other(self, pos, index):
    pos, strain = pos.detach().requires_grad_(), pos.new_zeros(3, 3, requires_grad=True)
    energy, _ = energy_of(self, moved := pos + pos @ strain, index)
    (forces,) = torch.autograd.grad(energy.sum(), moved, create_graph=True)
    (stress,) = torch.autograd.grad(
        (energy * self.factor).sum() if self.factor else energy.sum(), strain, create_graph=True
    )
    return [x if self.training else x.detach() for x in (energy, forces, stress)]


@pytest.mark.parametrize(("factor", "passes"), [(0, 1), (2, 2)])
@pytest.mark.parametrize("training", [True, False])
def test_one_backward_pass_for_each_output_and_a_graph_only_where_it_can_be_used(factor, passes, training, monkeypatch):
    model = Plain(one_after_the_other, radial=nn.Linear(1, 8)).train(training)
    model.factor, given, graphs = factor, atoms(), []
    compiled, run = assert_matches(model, *given), torch.autograd._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: (graphs.append(a[3]), run(*a, **k))[1])
    compiled(*given)
    assert graphs == [training] * passes


def with_angles(self, x, pairs, angles):
    """Bonds are the edges of one graph, and rows that another looks up."""
    vectors = x[pairs[0]] - x[pairs[1]]
    cosine = (vectors[angles[:, 0]] * vectors[angles[:, 1]]).sum(1, keepdim=True)
    h = x + torch.zeros_like(x).index_add(0, angles[:, 2], cosine * x[angles[:, 3]])
    return torch.zeros_like(h).index_add(0, pairs[0], (h[pairs[0]] * h[pairs[1]]).tanh() * vectors)


def test_edges_that_angles_look_up_are_still_edges():
    x, pairs = atoms()
    angles = torch.cat([torch.randint(pairs.shape[1], (50, 2)), torch.randint(len(x), (50, 2))], 1)
    assert_matches(model := Plain(with_angles), x, pairs, angles)
    recomputed = gnnopt.explain(model, x.requires_grad_(), pairs, angles).recomputed
    assert [value.domain for value in recomputed if value.name == "tanh"] == [gnnopt.Domain.EDGE]


def test_on_triton():
    assert_matches_on_triton(Plain(potential, radial=nn.Linear(1, 8)), *atoms())


def energy_of(self, pos, index):
    length = (pos[index[0]] - pos[index[1]]).norm(dim=1, keepdim=True)
    return pos.new_zeros(len(pos), 8).index_add(0, index[1], self.radial(length).sin()).tanh().sum(), length


def in_place(self, pos, index):
    pos.requires_grad_()
    energy, _ = energy_of(self, pos, index)
    return energy, *torch.autograd.grad(energy, pos, create_graph=True)


def by_attribute(self, pos, index):
    pos = pos.clone()
    pos.requires_grad = True
    energy, length = energy_of(self, pos, index)
    return pos, *torch.autograd.grad([energy], [length, pos], [torch.ones_like(energy) * 2], create_graph=True)


def for_a_weight(self, pos, index):
    energy, _ = energy_of(self, pos, index)
    return energy + torch.autograd.grad(energy, self.radial.weight, create_graph=True)[0].square().sum()


def twice(self, pos, index):
    pos = pos.detach().requires_grad_()
    (forces,) = torch.autograd.grad(energy_of(self, pos, index)[0], pos, create_graph=True)
    return torch.autograd.grad(forces.square().sum(), pos, create_graph=True)


def unused(self, pos, index):
    pos, other = pos.detach().requires_grad_(), pos.detach().requires_grad_()
    forces, nothing = torch.autograd.grad(energy_of(self, pos, index)[0], (pos, other), allow_unused=True)
    return forces * (1 if nothing is None else 2)


@pytest.mark.parametrize("forward", [in_place, by_attribute, for_a_weight, twice, unused])
def test_each_way_to_ask(forward):
    def observed(function, pos, index):
        model.zero_grad()
        outputs = [*y] if isinstance(y := function(pos := pos.clone(), index), tuple) else [y]
        if live := [y for y in outputs if y.requires_grad]:
            sum(y.square().sum() for y in live).backward()
        leaves = [pos, *model.parameters(), *(y for y in outputs if y.is_leaf)]
        return [*outputs, *(x.grad for x in leaves), pos.requires_grad]

    model = Plain(forward, radial=nn.Linear(1, 8))
    compiled = gnnopt.compile(model, strict=True)
    for args in (atoms(), atoms(14), atoms()):
        assert_close(observed(compiled, *args), observed(model, *args))


def test_positions_that_were_computed_outside_need_no_break():
    model, (pos, index) = Plain(in_place, radial=nn.Linear(1, 8)), atoms()
    compiled, pos = gnnopt.compile(model, strict=True), pos.requires_grad_()
    assert not gnnopt.explain(model, pos * 2, index).breaks
    ours, theirs = (results(model, [pos], lambda x, f=f: f(x * 2, index)) for f in (compiled, model))
    assert_close(ours, theirs)


def test_a_hook_on_the_positions_runs_once():
    model, (pos, index), seen = Plain(in_place, radial=nn.Linear(1, 8)), atoms(), []
    compiled = gnnopt.compile(model, strict=True)
    compiled(pos.requires_grad_(), index)
    pos.register_hook(lambda gradient: (seen.append(type(gradient)), gradient * 2)[1])
    assert_close(compiled(pos, index), model(pos, index))
    assert seen == [torch.Tensor] * 2
