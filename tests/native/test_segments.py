"""Whole steps in the machine: what they change, what they keep, and when torch's operators take over."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg

import gnnopt
from gnnopt.native import segments


class Net(nn.Module):
    def __init__(self, middle=lambda h: h):
        super().__init__()
        self.first = pyg.GINConv(pyg.MLP([4, 8, 8]), train_eps=True)
        self.second, self.head, self.middle = pyg.GCNConv(8, 8), pyg.MLP([8, 8, 3], norm="layer_norm"), middle

    def forward(self, x, index, batch):
        h = self.middle(F.dropout(self.first(x, index), 0.3, self.training))
        return self.head(pyg.global_mean_pool(self.second(h, index).relu(), batch)).log_softmax(1)


def batch(nodes=50):
    return torch.randn(nodes, 4).double(), torch.randint(nodes, (2, 4 * nodes)), torch.arange(nodes) * 5 // nodes


@pytest.fixture
def natives(monkeypatch):
    """Those of programs that have run. Work on ids has others."""
    monkeypatch.setattr("gnnopt.runtime.backends.native_on_cpu", lambda runner: None)
    made, call = [], segments.Native.__call__
    monkeypatch.setattr(segments.Native, "__call__", lambda *args: (made.extend({args[0]} - set(made)), call(*args))[1])
    return made


def runs(natives):
    return [x.runs for native in natives for x in native.segments]


def both(model, use, sizes=(50, 80, 23)):
    compiled = gnnopt.compile(copy.deepcopy(model.double()), strict=True)
    for nodes in sizes:
        given, found = batch(nodes), []
        for each in (model, compiled):
            torch.manual_seed(nodes)
            found.append([use(each, *given), *each.buffers(), torch.rand(1)])
        torch.testing.assert_close(*found)
    return compiled


def gradients(model, *given):
    return (y := model(*given)), torch.autograd.grad(y.sin().sum(), [*model.parameters()])


def test_a_step_on_fresh_batches_is_one_segment_with_eagers_masks_and_statistics(natives):
    both(Net(), gradients)
    assert runs(natives) == [3] and not natives[0].left


def test_an_operator_with_no_form_runs_between_two_segments(natives):
    both(Net(lambda h: h * (h * h + 1).lgamma().clamp(-1, 1)), gradients)
    assert runs(natives) == [3, 3] and [x.partition(":")[0] for x in natives[0].left] == ["lgamma"]


def test_a_stored_plan_runs_natively_too(natives, work):
    for _ in range(2):
        both(Net(torch.tanh), gradients, [50])
    assert runs(natives) == [1, 1] and work.count("capture") == 1


def test_a_second_derivative_repeats_no_effect_and_moves_later_calls_to_torch(natives):
    def use(model, x, *rest):
        (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_(), *rest).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*model.first.parameters()])

    both(Net(), use)
    assert runs(natives) == [1]


def test_a_retained_graph_serves_twice_and_a_freed_one_refuses():
    def use(model, *given):
        y, weights = model(*given).sin().sum(), [*model.parameters()]
        found = [torch.autograd.grad(y, weights, retain_graph=flag) for flag in (True, False)]
        with pytest.raises(RuntimeError, match="a second time"):
            y.backward()
        return found

    both(Net(), use)


def test_a_weight_edited_before_backward_is_refused_and_a_result_may_be_edited():
    model = gnnopt.compile(Net().double())
    y = model(*batch())
    with torch.no_grad():
        model.head.lins[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    both(
        pyg.GraphSAGE(4, 8, 2), lambda m, x, index, _: torch.autograd.grad(m(x, index).mul_(2).sum(), [*m.parameters()])
    )


def test_a_loss_that_is_kept_after_backward_holds_no_batch():
    model, given = gnnopt.compile(Net().double()), batch()
    model(*batch()).sum().backward()
    (loss := model(*given).sum()).backward()
    seen = [weakref.ref(x) for x in given]
    del given
    gc.collect()
    assert loss.grad_fn and not any(x() is not None for x in seen)


def test_a_large_graph_and_a_profiler_get_torchs_operators(natives, monkeypatch):
    model = gnnopt.compile(Net().double())
    with torch.autograd.profiler.profile():
        model(*batch())
    monkeypatch.setattr(segments, "MOST_NODES", 60)
    model(*batch(61))
    assert not natives


def test_threads_share_a_graphs_formats_and_any_number_gives_the_same_bits():
    model, given, found = gnnopt.compile(Net().eval().double()), batch(9000), []
    model(*batch(9000))
    threads = [threading.Thread(target=lambda: found.append(gradients(model, *given))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        torch.testing.assert_close(found, [gradients(model, *given)] * 4, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_torchs_attention_with_dropout_stays_in_one_segment(natives):
    def attend(h):
        mask = (places := torch.arange(len(h))) < places[:, None]
        return F.scaled_dot_product_attention(*[h[None, None]] * 3, mask, dropout_p=0.4)[0, 0]

    both(Net(attend), gradients)
    assert runs(natives) == [3] and not natives[0].left
