import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_matches, propagate, randn, random_graph

from gnnopt.graph.operators import FLOATS
from gnnopt.kernels.cpu.cache import shipped_for
from gnnopt.kernels.cpu.toolchain import find_toolchain
from gnnopt.runtime import dropout


@pytest.fixture
def draws(monkeypatch):
    for dtype in FLOATS:
        if not dropout.draws_as_torch(shipped_for(find_toolchain(), "dropout.c", dtype), dtype):
            pytest.skip("this build of torch draws its masks in another way")
    shapes, draw = [], dropout._draw
    monkeypatch.setattr(dropout, "_draw", lambda *args: shapes.append(args[2]) or draw(*args))
    return shapes


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("p", "earlier", "count"), [(0.5, 0, 312 * 60), (0.6, 1, 20_001), (1e-20, 623, 2**14)])
def test_values_gradients_and_the_generator_equal_torchs(dtype, p, earlier, count, draws):
    x, runs = torch.randn(count, dtype=dtype), []
    x[:40] = torch.nan
    for function in (lambda *args: dropout.dropout(find_toolchain(), *args), torch.dropout):
        torch.manual_seed(count)
        torch.rand(earlier)
        y = function(function(x.requires_grad_(), p, True), p, True)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        runs.append([y, first, *torch.autograd.grad(first.sum(), x), torch.get_rng_state(), torch.randn(3)])
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)
    assert len(draws) == 2


@pytest.mark.usefixtures("launch_by_launch")
def test_a_compiled_model_keeps_eagers_masks_in_any_layout(draws):
    def layer(self, g, x):
        return F.dropout(propagate(g, F.dropout(x, 0.4, inplace=False)).T, 0.2).T + F.dropout(x[:, :2], 0.5).sum()

    assert_matches(Layer(layer), random_graph(300, 900), randn(300, 64))
    assert draws == [(300, 64)]


def test_numbers_that_another_thread_took_are_not_used_again(draws, monkeypatch):
    draw, x = dropout._draw, torch.ones(2**15)
    monkeypatch.setattr(dropout, "_draw", lambda *args: (torch.rand(5), draw(*args))[1])
    torch.manual_seed(1)
    ours = dropout.dropout(find_toolchain(), x, 0.5, True)
    torch.manual_seed(1)
    torch.rand(5)
    assert torch.equal(ours, torch.dropout(x, 0.5, True))
