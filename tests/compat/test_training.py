import pytest
import torch
from torch import nn

from gnnopt.compat import modules, training


@pytest.mark.parametrize("places", [training.LOADING, training.BACKWARD])
def test_a_loop_goes_through_each_place(places, monkeypatch):
    met = []
    for owner, name in places:
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *xs, real=real, name=name, **named: met.append(name) or real(*xs, **named)
        )
    weight = torch.ones(1, requires_grad=True)
    for x in torch.utils.data.DataLoader(torch.ones(1)):
        (x * weight).backward()
        torch.autograd.grad(x * weight, weight)
    assert set(met) == {name for _, name in places} and met.count(places[-1][1]) == 2


def test_the_nodes_of_one_stretch_of_forward_are_found():
    seen = []
    before = torch.ones(1, requires_grad=True).exp()
    first = training.next_node_number()
    result = before.sin() * before
    assert sorted(x.name() for x in training.nodes_since(first, [result])) == ["MulBackward0", "SinBackward0"]
    before.register_hook(lambda _: seen.append(training.is_in_backward()))
    result.backward()
    assert seen == [True] and not training.is_in_backward()


def test_a_call_is_intercepted_and_can_still_be_made(monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", nn.Module.__call__)
    assert modules.torchs_call is nn.Module.__call__
    modules.intercept_calls(lambda module, args, kwargs: -modules.torchs_call(module, *args, **kwargs))
    assert nn.Identity()(input=3) == -3
