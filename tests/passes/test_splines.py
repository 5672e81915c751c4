"""Functions of one number become tables: when that is safe, how exact they are, and what happens where none fits."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gnnopt
from gnnopt.ir import splines
from gnnopt.ir.rewrites import RewriteKind


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("gnnopt.passes.splines.MIN_WORK", 0)


def bessel(self, r, first, second):
    envelope = torch.where(r < 4.3, (1 - (r / 4.3) ** 2) ** 2, torch.zeros_like(r))
    return (self.frequencies * r[:, None]).sin() / r[:, None] * envelope[:, None]


def by_element(self, r, first, second):
    return (self.frequencies * (r / (self.radii[first] + self.radii[second]))[:, None]).cos()


class Potential(nn.Module):
    def __init__(self, basis=bessel, activation=nn.SiLU, **grad_options):
        super().__init__()
        self.basis, self.grad_options = basis, grad_options
        self.register_buffer("frequencies", torch.arange(1.0, 9))
        self.register_buffer("radii", torch.linspace(1, 2, 5))
        self.radial = nn.Sequential(nn.Linear(8, 64), activation(), nn.Linear(64, 24))
        self.embedding, self.head = nn.Embedding(5, 16), nn.Linear(16, 1)

    def energy(self, z, pos, index):
        src, dst = index
        r = (pos[dst] - pos[src]).norm(dim=1)
        weights, gates = self.radial(self.basis(self, r, z[src], z[dst])).split([16, 8], 1)
        h = self.embedding(z)
        h = h.index_add(0, dst, h[src] * weights * gates.tanh().sum(1, keepdim=True))
        return self.head(F.silu(h)).sum()

    def forward(self, z, pos, index):
        energy = self.energy(z, pos := pos.detach().requires_grad_(), index)
        return energy, -torch.autograd.grad(energy, pos, **self.grad_options)[0]


def atoms(count=40, dtype=torch.float32, scale=4.0):
    src = torch.randint(count, (8 * count,))
    index = torch.stack([src, (src + torch.randint(1, count, src.shape)) % count])
    return torch.randint(5, (count,)), torch.rand(count, 3).to(dtype) * scale, index


def has_table(model, *args):
    return any(x.kind is RewriteKind.TABULATED for x in gnnopt.explain(model, *args).rewrites)


def errors(found, model, z, pos, index):
    exact = copy.deepcopy(model).double()(z, pos.double(), index)
    return [float(((x - y).norm() / y.norm()).detach()) for x, y in zip(found, exact, strict=True)]


@pytest.fixture
def notes(monkeypatch):
    """Counts the lines of the log that hold a text."""
    lines = []
    monkeypatch.setattr(splines.logger, "info", lambda text, *args, **_: lines.append(text % args))
    return lambda text: sum(text in x for x in lines)


@pytest.mark.parametrize("basis", [bessel, by_element])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_forces_are_exact_to_rounding_as_the_range_grows(basis, dtype, notes):
    model = Potential(basis).to(dtype)
    compiled = gnnopt.compile(model, strict=True)
    for count, scale in [(40, 2.0), (70, 5.0), (25, 0.5)]:
        given = atoms(count, dtype, scale)
        assert errors(compiled(*given), model, *given)[1] < 100 * torch.finfo(dtype).eps
        torch.testing.assert_close(compiled(*given), model(*given), rtol=1e-4, atol=1e-4)
    assert notes("has grown") > 1 and not notes("not looked up")


def test_the_earlier_calls_change_no_bit():
    model, given = Potential(by_element), atoms()
    fresh, used = gnnopt.compile(model), gnnopt.compile(model)
    used(*atoms(scale=9.0))
    torch.testing.assert_close(fresh(*given), used(*given), rtol=0, atol=0)


def test_triton_prints_it_too():
    pytest.importorskip("triton")
    model, given = Potential(), atoms(12)
    compiled = gnnopt.compile(model, backend="triton", strict=True)
    assert max(errors(compiled(*given), model, *given)) < 1e-5 and has_table(compiled, *given)


def test_a_tolerance_gives_a_smaller_table_within_it():
    model, given = Potential(), atoms()
    assert 1e-6 < errors(gnnopt.compile(model, tolerance=1e-2)(*given), model, *given)[1] < 1e-2


@pytest.mark.parametrize(
    ("tolerance", "error"), [(0, ValueError), (1, ValueError), (torch.nan, ValueError), ("a", TypeError)]
)
def test_a_bad_tolerance_is_refused(tolerance, error, tmp_path):
    with pytest.raises(error, match="tolerance"):
        gnnopt.compile(Potential(), tolerance=tolerance)
    with pytest.raises(error, match="tolerance"):
        gnnopt.export(Potential(), atoms(), tmp_path / "file", tolerance=tolerance)


def test_a_pickle_keeps_the_tolerance():
    torch.save(compiled := gnnopt.compile(Potential(), tolerance=1e-2), file := io.BytesIO())
    loaded, given = torch.load(io.BytesIO(file.getvalue()), weights_only=False), atoms()
    torch.testing.assert_close(loaded(*given), compiled(*given), rtol=0, atol=0)


def test_a_weight_edited_through_its_data_is_noticed_and_one_that_keeps_changing_is_left(notes):
    model, given = Potential(), atoms()
    compiled = gnnopt.compile(model, strict=True)
    for _ in range(8):
        model.radial[0].weight.data.mul_(1.05)
        assert max(errors(compiled(*given), model, *given)) < 1e-5
    assert notes("has grown") == 4 and notes("keep changing") == 4


@pytest.mark.parametrize("options", [{"create_graph": True}, {"retain_graph": True}])
def test_no_table_where_the_weights_can_still_be_trained(options):
    model, given = Potential(**options).double(), atoms(dtype=torch.float64)
    assert not has_table(model, *given)
    results = (sum(x.square().sum() for x in each(*given)) for each in (model, gnnopt.compile(model, tolerance=0.1)))
    torch.testing.assert_close(*(torch.autograd.grad(x, [*model.parameters()]) for x in results))


def test_backward_after_the_models_own_raises_as_in_eager():
    for model in (Potential(), gnnopt.compile(Potential())):
        with pytest.raises(RuntimeError, match="a second time"):
            model(*atoms())[0].backward()


def test_an_energy_that_the_caller_may_differentiate_twice_needs_a_tolerance():
    model, (z, pos, index) = Potential().requires_grad_(False), atoms()
    assert has_table(model.energy, z, pos, index)
    assert not has_table(model.energy, z, pos.requires_grad_(), index)
    loose = gnnopt.compile(model.energy, tolerance=1e-5)
    assert has_table(loose, z, pos, index)
    slopes = (torch.autograd.grad(each(z, pos, index), pos) for each in (model.energy, loose))
    torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_needs_no_frozen_flag(mode, notes):
    model, given = Potential(), atoms()
    with mode():
        torch.testing.assert_close(gnnopt.compile(model.energy)(*given), model.energy(*given), rtol=1e-5, atol=1e-4)
    assert notes("has grown") == 1


def test_a_tolerance_keeps_the_table_where_the_model_returns_its_basis():
    class Keeping(Potential):
        def forward(self, *given):
            return *super().forward(*given), self.kept

    def basis(self, *given):
        self.kept = bessel(self, *given)
        return self.kept

    assert has_table(gnnopt.compile(Keeping(basis), tolerance=1e-3), *atoms())


def gated_by_its_own_result(self, r, *_):
    rows = (self.frequencies * r[:, None]).sin()
    return torch.where(self.radial(rows).sum(1, keepdim=True) > 0, rows, rows * 0.5)


def undefined_nearby(self, r, *_):
    return (self.frequencies * r[:, None] ** 0.9).sin()


@pytest.mark.parametrize("basis", [gated_by_its_own_result, undefined_nearby])
def test_awkward_functions_get_tables_too(basis, notes):
    model, given = Potential(basis), atoms(200, scale=2.0)
    assert max(errors(gnnopt.compile(model, strict=True)(*given), model, *given)) < 1e-5
    assert notes("has grown") and not notes("not looked up")


def test_a_second_table_may_depend_on_the_first(notes):
    class Moving(Potential):
        def energy(self, z, pos, index):
            return super().energy(z, pos * super().energy(z, pos, index).tanh().mul(0.1).add(1), index)

    model, given = Moving(), atoms()
    assert max(errors(gnnopt.compile(model, strict=True)(*given), model, *given)) < 1e-5 and notes("has grown") == 2


def test_check_every_accepts_it():
    model, given = Potential(), atoms()
    assert max(errors(gnnopt.compile(model, check_every=1)(*given), model, *given)) < 1e-5


def test_a_kink_is_never_taken_in():
    assert not has_table(Potential(activation=nn.ReLU), *atoms())


def test_a_jump_on_one_number_is_kept():
    def basis(self, r, *_):
        return torch.where((r == 1.0)[:, None], 7.0, (self.frequencies * r[:, None]).sin())

    model, (z, pos, index) = Potential(basis), atoms()
    pos[index[0, 0]], pos[index[1, 0]] = torch.zeros(3), torch.eye(3)[0]
    assert max(errors(gnnopt.compile(model)(z, pos, index), model, z, pos, index)) < 1e-5
    assert has_table(model, z, pos, index)


@pytest.mark.parametrize("place", [None, 1e6, torch.nan])
def test_an_argument_with_no_polynomial_is_computed(place, notes):
    model, (z, pos, index) = Potential(), atoms()
    compiled = gnnopt.compile(model, strict=True)
    odd = pos.clone()
    odd[index[0, 0]] = pos[index[1, 0]] if place is None else place
    for x in (pos, odd, pos):
        torch.testing.assert_close(
            compiled(z, x, index)[0], model(z, x, index)[0], rtol=1e-4, atol=1e-4, equal_nan=True
        )
    assert notes("not looked up") == 1


def test_a_table_has_a_largest_size(monkeypatch, notes):
    monkeypatch.setattr(splines, "MAX_BYTES", 2**14)
    model, given = Potential(by_element), atoms()
    assert max(errors(gnnopt.compile(model)(*given), model, *given)) < 1e-5 and notes("too large") == 1


def test_a_stored_plan_fits_its_own_table(work, notes):
    for model in (Potential(), Potential()):
        given = atoms()
        assert max(errors(gnnopt.compile(model)(*given), model, *given)) < 1e-5
    assert work.count("capture") == 1 and notes("has grown") == 2


@pytest.mark.slow
def test_a_file_has_the_table_and_the_function_and_a_library_takes_the_function(tmp_path, notes):
    model, given = Potential(by_element), atoms(60)
    gnnopt.export(model, atoms(), path := tmp_path / "potential.gnnopt")
    loaded = gnnopt.load(path)
    assert max(errors(loaded(*given), model, *given)) < 1e-5 and not notes("not looked up")
    far = atoms(scale=1e5)
    assert loaded(*far)[1].isfinite().all() and notes("not looked up") == 1
    done = subprocess.run(
        [sys.executable, "-m", "gnnopt", "library", path, "-o", tmp_path], capture_output=True, text=True, check=True
    )
    assert "slower" not in done.stderr
