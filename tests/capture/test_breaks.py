"""What cannot be compiled is called for real, between plans that are."""

import contextlib
import itertools
import logging
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, gather_and_sum, line_of, randn, results
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import gnnopt
from gnnopt.capture import session
from gnnopt.ir import ops


def inputs(nodes=20):
    return randn(nodes, 4), torch.randint(nodes, (2, 4 * nodes))


def forward_sweeps(model, *args):
    report = gnnopt.explain(model, *args)
    assert not report.fallbacks
    return sum(kernel.direction == "forward" and kernel.sweeps > 0 for kernel in report.kernels)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("gnnopt_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) * 2)


twice.register_autograd(lambda ctx, gradient: 2 * gradient)


def in_inference_mode(self, h):
    with torch.inference_mode():
        scale = h.abs().mean()
    return h / scale.clone()


def on_a_device(self, h):
    with torch.device("cpu"):
        return h + torch.ones(4)


def edited_by_numpy(self, h):
    h = h.detach().clone()
    h.numpy()[0] = 5
    h += 1
    return h * self.linear.bias


def through_a_generator(self, h):
    return h * float(np.fromiter((row.item() for row in h.detach().sum(0)), float).max())


BETWEEN = {
    "function": lambda self, h: Reversal.apply(h).relu_(),
    "item": lambda self, h: h / h.abs().max().item(),
    "tolist": lambda self, h: h * sum(h.mean(0).tolist()),
    "branch": lambda self, h: h.sin() if h[0, 0] > 0 else h.cos(),
    "extension": lambda self, h: twice(h),
    "rnn": lambda self, h: self.rnn(h)[0],
    "mask": lambda self, h: h + h[h[:, 0] > h[:, 0].median()].sum(0),
    "script": lambda self, h: self.script(h),
    "inference": in_inference_mode,
    "device": on_a_device,
    "numpy": edited_by_numpy,
    "linalg": lambda self, h: h * torch.linalg.lstsq(h, h).solution.trace(),
}


def sandwich(between):
    def forward(self, x, index):
        h = gather_and_sum(self.linear(x), index).tanh()
        return gather_and_sum(between(self, h), index)

    return Plain(forward, linear=nn.Linear(4, 4), rnn=nn.GRU(4, 4), script=torch.jit.script(nn.Linear(4, 4)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", BETWEEN)
def test_message_passing_on_both_sides_stays_compiled(name, work):
    model = sandwich(BETWEEN[name])
    compiled = gnnopt.compile(model, strict=True)
    for nodes in (20, 31, 20, 45, 9, 33):
        assert_matches(model, *inputs(nodes), compiled=compiled, tolerance=1e-7)
    assert work.count("capture") == 1 + (name == "branch")
    assert forward_sweeps(model, *inputs()) == 2


def test_a_generator_that_native_code_consumes():
    model = sandwich(through_a_generator)
    compiled = gnnopt.compile(model, strict=True)
    assert_matches(model, *inputs(), compiled=assert_matches(model, *inputs(), compiled=compiled))


def test_a_neighbour_list_built_on_the_way(work):
    def forward(self, x, index):
        h = gather_and_sum(x, index)
        near = (torch.cdist(h, h) < 4).nonzero().T
        return gather_and_sum(h * (h[:, :1] + 1), near)

    model = Plain(forward)
    compiled = gnnopt.compile(model, strict=True)
    for nodes in (50, 30, 40):
        assert_matches(model, *inputs(nodes), compiled=compiled)
    assert work.count("capture") == 1
    assert forward_sweeps(model, *inputs()) == 2


def test_forces_by_autograd_inside_forward():
    def forward(self, x, index):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            offset = x[index[0]] - x[index[1]]
            energy = torch.zeros_like(x).index_add(0, index[1], (offset * self.w).sin()).square().sum()
            return energy, *torch.autograd.grad(energy, (x, offset), create_graph=self.training)

    model = Plain(forward, w=(4,))
    compiled = assert_matches(model, *inputs())
    assert_matches(model, *inputs(33), compiled=compiled)
    with torch.no_grad():
        args = inputs()
        assert_close(compiled.eval()(*args), model(*args))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_are_compiled(reentrant, work):
    def forward(self, x, index):
        for conv in self.convs:
            x = checkpoint(lambda h, conv=conv: F.dropout(conv(h, index).tanh(), 0.3), x, use_reentrant=reentrant)
        return checkpoint_sequential([torch.sin, torch.cos], 2, x, use_reentrant=reentrant)

    def gradients(function):
        torch.manual_seed(1)
        model.zero_grad()
        function(*args).square().sum().backward()
        return [x.grad for x in model.parameters()]

    model, args = Plain(forward, convs=nn.ModuleList(pyg.GATConv(4, 4) for _ in range(2))), inputs()
    compiled = gnnopt.compile(model, strict=True)
    for _ in range(2):
        work.clear()
        assert_close(gradients(compiled), gradients(model))
    assert not work
    assert forward_sweeps(model, *args) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda h, t: h / t,
        lambda h, t: h * math.exp(-t) + (1 - t),
        lambda h, t: h.abs().pow(t).clamp(max=2 * t),
        lambda h, t: F.leaky_relu(h, t),
        lambda h, t: F.dropout(h.contiguous(), t / 2),
        lambda h, t: F.softplus(h, beta=t),
        lambda h, t: h * torch.tensor([t]),
        lambda h, t: h * (h.shape[0] * t),
    ],
)
def test_a_number_that_keeps_changing_is_captured_twice(use, work):
    model = Plain(lambda self, x, index: gather_and_sum(use(gather_and_sum(x, index), self.temperature), index))
    compiled = gnnopt.compile(model, strict=True)
    for step in range(6):
        model.temperature = 0.9**step
        assert_matches(model, *inputs(), compiled=compiled, tolerance=1e-6)
    assert work.count("capture") <= 2


def test_printing_logging_and_warning_happen_at_each_call_from_the_models_line(capsys):
    def forward(self, x, index):
        h = gather_and_sum(x, index)
        print(f"{h.sum():.3f}", h[0], len(h), "%.2f" % h.mean().item())  # noqa: UP031
        logger.warning("step %d", next(self.steps))
        warnings.warn("careful", stacklevel=1)
        return gather_and_sum(h, index)

    def observed(wrap):
        records.clear()
        model = wrap(Plain(forward, steps=itertools.count()))
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always")
            for args in calls:
                model(*args)
        logged = [(x.getMessage(), x.pathname, x.lineno, x.funcName) for x in records]
        return capsys.readouterr().out, logged, [(str(x.message), x.filename, x.lineno) for x in caught]

    logger, handler, records = logging.Logger("model"), logging.Handler(), []
    handler.emit, calls = records.append, [inputs(nodes) for nodes in (20, 30, 25)]
    logger.addHandler(handler)
    assert observed(gnnopt.compile) == observed(lambda model: model)


def test_the_models_own_handlers_see_what_operators_raise():
    def forward(self, x, index):
        h = gather_and_sum(x, index)
        self.tries.append(h.sum().item())
        try:
            with torch.no_grad():
                factor = torch.linalg.cholesky(h.T @ h * self.sign.value)
        except RuntimeError:
            factor = torch.eye(4, dtype=x.dtype)
        finally:
            self.done += 1
        return gather_and_sum(h @ factor, index)

    model = Plain(forward, tries=[], done=0, sign=nn.Module())
    compiled = gnnopt.compile(model, strict=True)
    for sign in (1.0, -1.0, 1.0, -1.0):
        model.sign.value = torch.tensor(sign)
        assert_matches(model, *inputs(), compiled=compiled)
        assert torch.is_grad_enabled()
    assert len(model.tries) == model.done == 8


def test_an_error_after_an_opaque_call_leaves_what_eager_leaves():
    def forward(self, x, index):
        with torch.no_grad(), contextlib.ExitStack() as stack:
            stack.callback(self.log.append, "left")
            if gather_and_sum(x, index).sum().item() < self.limit:
                raise KeyError("too small")
        return gather_and_sum(x, index)

    model = Plain(forward, log=[], limit=-1e9)
    compiled = assert_matches(model, *inputs())
    model.limit = 1e9
    for _ in range(2):
        with pytest.raises(KeyError, match="too small"):
            compiled(*inputs())
    assert model.log == ["left"] * 4 and torch.is_grad_enabled()


def test_a_loop_that_runs_until_values_settle():
    def forward(self, x, index):
        while x.abs().max() > 0.5:
            x = gather_and_sum(x, index) / 20
        return x

    model = Plain(forward)
    compiled = gnnopt.compile(model, strict=True)
    for scale in (1, 300, 0.01, 20):
        x, index = inputs()
        assert_matches(model, (x * scale).detach().requires_grad_(), index, compiled=compiled)


@pytest.mark.parametrize(("limit", "reason"), [(3, "interrupted over 3 times"), (64, "a training loop")])
def test_a_training_loop_in_a_method_finishes_with_compiled_children(limit, reason, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(4, 2).double()
            self.optimiser = torch.optim.SGD(self.parameters(), 0.1)

        def forward(self, x, index):
            return self.conv(x, index)

        def fit(self, x, index):
            optimiser, losses = self.optimiser, []
            for _ in range(12):
                optimiser.zero_grad()
                loss = self(x, index).square().mean()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            return losses

    def trained(wrap):
        torch.manual_seed(1)
        model = wrap(Model())
        return torch.tensor(model.fit(*args) + model.fit(*args))

    monkeypatch.setattr(session, "MAX_BREAKS", limit)
    args = inputs()
    with pytest.warns(gnnopt.FallbackWarning, match=reason) as caught:
        assert_close([trained(gnnopt.compile)], [trained(lambda model: model)])
    assert len(caught) == 1


def test_message_passing_inside_an_opaque_call_is_reported_once():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, index):
            return gather_and_sum(x, index)

    def forward(self, x, index):
        for _ in range(2):
            x = Sum.apply(x.detach(), index)
        return x

    compiled = gnnopt.compile(Plain(forward))
    with pytest.warns(gnnopt.FallbackWarning, match="autograd.Function.*runs eagerly. Write") as caught:
        compiled(*inputs()), compiled(*inputs())
    assert [str(x.message).startswith(line_of(forward, "Sum.apply")) for x in caught] == [True]


def test_too_many_captures_name_what_keeps_changing():
    model = Plain(lambda self, x, index: gather_and_sum(x, index) * len({self.tag: 0}))
    compiled = gnnopt.compile(model, backend="reference")
    with pytest.warns(gnnopt.FallbackWarning, match=r"and self\.tag keeps changing") as caught:
        for step in range(20):
            model.tag = str(step)
            assert_matches(model, *inputs(), compiled=compiled)
    assert len(caught) == 1


@pytest.mark.parametrize("place", ["gnnopt.runtime.executable.optimise", "gnnopt.capture.session.hold_outputs"])
def test_a_fault_in_gnnopt_is_reported_as_one(place, monkeypatch):
    monkeypatch.setattr(place, lambda *args, **kwargs: [][0])
    model, args = sandwich(lambda self, h: h), inputs()
    with pytest.warns(gnnopt.FallbackWarning, match="fault in gnnopt, not in the model .IndexError.*report") as caught:
        compiled = gnnopt.compile(model)
        assert_close(results(compiled, args), results(model, args))
        compiled(*args)
    assert len([x for x in caught if x.category is gnnopt.FallbackWarning]) == 1


def test_explain_says_when_there_is_no_message_passing():
    assert "No message passing" in gnnopt.explain(nn.Linear(3, 2), torch.ones(3)).summary()
    assert "No message passing" not in gnnopt.explain(pyg.SimpleConv(), *inputs()).summary()


def test_ids_that_are_derived_before_an_opaque_call_are_sorted_once(monkeypatch):
    def forward(self, x, index):
        loops = torch.cat([index, torch.arange(len(x)).expand(2, -1)], 1)
        return gather_and_sum(gather_and_sum(x, loops) * x.sum().item(), loops)

    model, args, made = Plain(forward), inputs(), []
    compiled = assert_matches(model, *args)
    monkeypatch.setattr(ops.Structure, "__init__", lambda *args: made.append(args))
    assert_matches(model, *args, compiled=compiled)
    assert not made


def test_walking_over_parameters_and_buffers_is_no_break():
    def forward(self, x, index):
        x = x.to(next(self.parameters()).dtype) * dict(self.named_buffers())["scale"]
        return gather_and_sum(x, index), sum(weight.square().sum() for weight in self.parameters())

    model, args = Plain(forward, a=(3,), b=(2, 2)), (randn(5, 3), torch.randint(5, (2, 9)))
    model.register_buffer("scale", torch.rand(3))
    compiled = assert_matches(model, *args)
    model.scale, model.b = torch.rand(3), model.a
    assert_matches(model, *args, compiled=compiled)
    assert not gnnopt.explain(model, *args).breaks
