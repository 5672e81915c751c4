import copy
import json
import math
import re

import pytest
import torch
from helpers import Layer, propagate, randn, random_graph
from torch import nn

import gnnopt
from gnnopt.profiling import memory, run, stopwatch
from gnnopt.profiling.steps import Outcome, compare


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(run, "BURST_SECONDS", 0.0)


def test_a_model_with_dropout_and_buffers_is_compared_and_left_alone():
    def forward(self, graph, x):
        return self.norm(propagate(graph, x, lambda e: self.drop(e.src["x"])))

    model, args = Layer(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout()), (random_graph(), randn(30, 4))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    profile = gnnopt.profile(model, *args)
    assert profile.difference.in_eval_mode and profile.difference.relative < 1e-12
    assert profile.eager.backward.samples == profile.compiled.forward.samples == run.ROUNDS
    assert "in eval mode" in str(profile) and json.loads(json.dumps(profile.to_dict())) == profile.to_dict()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and torch.equal(generator, torch.get_rng_state())
    assert all(x.grad is None for x in (args[1], *model.parameters()))


def test_inference_with_a_fallback_and_keyword_arguments():
    class Branch(nn.Module):
        def forward(self, graph, *, x):
            return {"y": propagate(graph, x if x.sum() > 0 else -x)}

    graph = random_graph()
    with torch.no_grad():
        profile = gnnopt.profile(Branch(), graph, x=randn(30, 4))
    assert profile.eager.backward is None and profile.eager.forward.median > 0 and not graph.ndata
    assert re.search(r"Not compiled\n.*test_run.py:\d+: ", str(profile))


def test_time_goes_to_the_work_that_took_it_in_forward_or_backward(monkeypatch):
    """On a clock that only this model moves."""
    now = [0.0]

    def slowed(function, seconds):
        def run(*args):
            now[0] += seconds
            return function(*args)

        return run

    class Wait(torch.autograd.Function):
        forward = staticmethod(slowed(lambda ctx, x: x.clone(), 1))
        backward = staticmethod(slowed(lambda ctx, x: x, 2))

    def watched(self, runnable, node, function, *args):
        def product(*operands):
            return Wait.apply(slowed(function, 4)(*operands))

        return call(self, runnable, node, product if "linear" in str(node.target) else function, *args)

    call = stopwatch.Stopwatch._call
    monkeypatch.setattr(stopwatch.Stopwatch, "_call", watched)
    monkeypatch.setattr(stopwatch, "clock", lambda device: now[0])
    model = Layer(lambda self, graph, x: Wait.apply(self.lin(propagate(graph, x))), lin=nn.Linear(4, 4))
    profile = gnnopt.profile(model, random_graph(), randn(30, 4))
    step, eager = profile.compiled.seconds, profile.eager.seconds
    shares = {x.kind: x.seconds / step for x in profile.costs if x.seconds}
    assert shares == pytest.approx({"product": 0.7, "uncompiled": 0.3})
    assert profile.best_gain == pytest.approx(eager / (0.7 * step))
    assert profile.steps_to_repay == (math.ceil(profile.compile_seconds / (eager - step)) if eager > step else None)
    assert re.search(r"70% .* dense products on nodes .*test_run.py:\d+\n", str(profile))
    profile.steps_to_repay = 1
    assert "repaid after 1 step." in str(profile) and f"at most {profile.best_gain:.1f}x" in str(profile)


def test_peak_memory_counts_what_is_alive_at_once():
    def step():
        first, second = torch.empty(1000), torch.empty(500)
        del first
        return second, torch.empty(700)

    assert memory.peak_tensor_bytes(step, torch.device("cpu")) == 6000


def test_a_wrong_gradient_or_a_nan_shows_in_the_difference():
    def difference(output, gradient):
        expected = Outcome([torch.tensor([100.0, math.nan])], [torch.tensor([2.0]), None])
        ours = Outcome([torch.tensor(output)], [torch.tensor(gradient), torch.zeros(3)])
        found = compare(ours, expected, in_eval_mode=False)
        return found.absolute, found.relative

    assert difference([104.0, math.nan], [3.0]) == (4, 0.5)
    assert difference([100.0, math.nan], [math.nan]) == (None, None)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        gnnopt.profile(len)
    with pytest.raises(ValueError, match="memory_limit"):
        gnnopt.profile(nn.Linear(2, 2), torch.ones(2), memory_limit=0)
