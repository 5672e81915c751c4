"""Ways in which a trace can go silently wrong."""

import copy
import gc
import math
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    Layer,
    assert_close,
    assert_matches,
    dgl,
    dglnn,
    edge_softmax,
    fn,
    propagate,
    randn,
    random_graph,
    results,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import gnnopt
from gnnopt.graph.kinds import structure_of


@pytest.fixture
def args():
    return random_graph(), randn(30, 4)


def test_inner_no_grad_and_detach(args):
    def forward(self, g, x):
        with torch.no_grad():
            gate = propagate(g, F.linear(x, self.w)).tanh()
        return propagate(g, x * gate, lambda e: e.src["x"] * e.dst["x"].detach()) + x.data, gate

    compiled = assert_matches(Layer(forward, w=(4, 4)), *args)
    assert not compiled(*args)[1].requires_grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    x = x + 1
    x.register_hook(lambda gradient: 3 * gradient)
    return x


@pytest.mark.parametrize(
    ("reason", "step"),
    [
        ("autograd.Function", lambda self, g, x: self.conv(g, Reversal.apply(x))),
        ("hook on a tensor", lambda self, g, x: self.conv(g, hooked(x))),
        ("checkpoint", lambda self, g, x: checkpoint(self.conv, g, x, use_reentrant=False)),
    ],
)
def test_custom_backward_passes_are_kept_round_a_compiled_child(reason, step, args):
    model = Layer(step, conv=dglnn.GATConv(4, 2, 2))
    assert_matches(model, *args, compiled=assert_matches(model, *args))
    report = gnnopt.explain(model, *args)
    assert report.kernels and [reason in x.reason for x in report.breaks] == [True]


def test_an_attribute_write_happens_for_real(args):
    model = dglnn.SGConv(4, 2, cached=True).double()
    expected = copy.deepcopy(model)(*args)
    compiled = gnnopt.compile(model, strict=True)
    assert_close([compiled(*args)], [expected])
    assert type(model._cached_h) is torch.Tensor
    assert_close([compiled(args[0], randn(30, 4))], [expected])


def test_counters_and_lists_advance_once_per_call(args, work):
    def forward(self, g, x):
        self.calls += 1
        self.log.append(self.calls)
        return propagate(g, x) * self.calls

    model = Layer(forward, calls=0, log=[])
    compiled = gnnopt.compile(model, strict=True)
    outputs = [compiled(*args) for _ in range(20)]
    assert work.count("capture") == 2
    assert model.log == list(range(1, 21))
    assert_close([outputs[-1]], [20 * outputs[0]])


def test_a_write_through_a_closure_leaves_no_fake_tensor(args):
    model = Layer(
        lambda self, g, x: (setattr(model, "last", x + 1), setattr(model, "n", model.n + 1), propagate(g, x))[2], n=0
    )
    gnnopt.compile(model, strict=True)(*args)
    assert_close([model.last], [args[1] + 1])
    assert model.n == 1


def test_another_thread_sees_real_weights_and_real_softmax_during_a_trace(args):
    conv, seen = dglnn.GATConv(4, 2, 2).double(), []
    expected, original = conv(*args), dgl.ops.edge_softmax.__globals__["edge_softmax_internal"]

    def forward(self, g, x):
        thread = threading.Thread(target=lambda: seen.append(conv(*args)))
        thread.start()
        thread.join()
        return self.conv(g, x)

    assert_close([gnnopt.compile(Layer(forward, conv=conv), strict=True)(*args), *seen], [expected, expected])
    assert edge_softmax.__globals__["edge_softmax_internal"] is original


@pytest.mark.parametrize("path", ["", "conv", "conv.fc", "conv.leaky_relu"])
def test_hooks_fire_on_every_call_with_real_objects(path, args):
    model, calls = Layer(lambda self, g, x: self.conv(g, x).tanh(), conv=dglnn.GATConv(4, 2, 2)), []
    compiled, target = assert_matches(model, *args), model.get_submodule(path)
    handle = target.register_forward_hook(lambda module, _, y: (calls.append((module, type(y))), 2 * y)[1])
    for _ in range(2):
        assert_matches(model, *args, compiled=compiled)
    assert calls == [(target, torch.Tensor)] * 4
    assert gnnopt.explain(model, *args).kernels
    handle.remove()
    assert_matches(model, *args, compiled=compiled)


def test_pre_and_backward_hooks(args):
    model = Layer(lambda self, g, x: self.conv(g, self.fc(x)), conv=dglnn.GraphConv(4, 2), fc=nn.Linear(4, 4))
    model.conv.register_forward_pre_hook(lambda module, args: (args[0], args[1].sin()))
    model.fc.register_full_backward_hook(lambda module, into, out: (5 * into[0],))
    assert_matches(model, *args)


def test_a_hook_may_change_a_shape(args):
    model = Layer(lambda self, g, x: propagate(g, self.fc(x)), fc=nn.Linear(4, 4))
    model.fc.register_forward_hook(lambda module, _, y: y[:, :2])
    assert_matches(model, *args)


def test_changed_attributes_children_and_arguments_are_seen(args):
    def forward(self, g, x, scale=1):
        return self.act(self.conv(g, x)) * self.settings.factors[0] * float(self.table[0]) * scale

    settings = types.SimpleNamespace(factors=[1.0])
    model = Layer(forward, conv=dglnn.GATConv(4, 2, 2), act=nn.ReLU(), settings=settings, table=np.ones(2))
    compiled = assert_matches(model, *args)
    for change in [
        lambda: setattr(model.conv.leaky_relu, "negative_slope", 0.7),
        lambda: setattr(compiled, "act", nn.Tanh()),
        lambda: settings.factors.insert(0, 3.0),
        lambda: model.table.fill(2),
        lambda: setattr(model.conv, "activation", F.elu),
        lambda: setattr(model.conv, "attn_l", nn.Parameter(randn(1, 2, 2))),
        lambda: model.conv.attn_r.data.mul_(2),
        lambda: model.conv.fc.requires_grad_(False),
    ]:
        change()
        assert_matches(model, *args, compiled=compiled)
    assert_matches(model, *args, 5, compiled=compiled)


@pytest.mark.parametrize("source", ["python", "numpy", "own"])
def test_python_randomness_is_not_frozen(source, args):
    draw = {
        "python": lambda self: random.random(),
        "numpy": lambda self: np.random.rand(),
        "own": lambda self: self.rng.random(),
    }
    model = Layer(lambda self, g, x: self.conv(g, x) * draw[source](self), conv=dglnn.GraphConv(4, 2))

    def three_calls(function):
        random.seed(0), np.random.seed(0)
        model.rng = np.random.default_rng(0)
        return [function(*args) for _ in range(3)]

    assert_close(three_calls(gnnopt.compile(model, strict=True)), three_calls(model))


def test_torch_randomness_on_nodes_keeps_eagers_stream(args):
    def forward(self, g, x):
        torch.rand(3)
        return F.dropout(propagate(g, F.dropout(x, 0.5) + torch.randn_like(x)), 0.2) + torch.empty_like(x).uniform_()

    assert_matches(Layer(forward), *args)


def test_an_integer_from_the_graph_is_a_symbolic_input(work):
    def forward(self, g, x):
        most = g.in_degrees().max().item()
        return propagate(g, x) / most, x.new_ones(most + 1)

    model = Layer(forward)
    compiled = gnnopt.compile(model, strict=True)
    for edges in (100, 400, 900):
        assert_matches(model, random_graph(edges=edges), randn(30, 4), compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize(
    "scale",
    [
        lambda g, x: int(g.in_degrees().max()),
        lambda g, x: g.in_degrees().double().mean().item(),
        lambda g, x: math.log(g.num_edges() + 1),
        lambda g, x: len(x),
        lambda g, x: x.shape[0] ** -0.5,
        lambda g, x: 2 if g.num_edges() == 0 else 3 if g.num_nodes() == 1 else 4 if g.num_edges() > 100 else 5,
        lambda g, x: x[:, 0].squeeze().dim() + x[:2].sum(),
    ],
)
def test_python_numbers_from_the_graph_are_never_stale(scale):
    model = Layer(lambda self, g, x: propagate(g, x) * scale(g, x))
    compiled = gnnopt.compile(model, strict=True)
    for nodes, edges in [(30, 200), (20, 50), (1, 3), (5, 0), (30, 200)]:
        assert_matches(model, random_graph(nodes, edges, loops=False), randn(nodes, 4), compiled=compiled)


def test_an_integer_from_an_argument_is_symbolic(args, work):
    def forward(self, g, x, batch):
        return x.new_zeros(int(batch.max()) + 1, 2).index_add(0, batch, self.conv(g, x))

    model = Layer(forward, conv=dglnn.GraphConv(4, 2))
    compiled = gnnopt.compile(model, strict=True)
    for graphs in (3, 5, 9):
        assert_matches(model, *args, torch.arange(30) % graphs, compiled=compiled)
    assert work.count("capture") == 1


def test_scalars_from_the_mailbox_size_follow_each_degree(args):
    def forward(self, g, x):
        g.ndata["x"] = x
        g.update_all(fn.copy_u("x", "m"), lambda n: {"y": n.mailbox["m"].mean(1) * np.log(n.mailbox["m"].size(1) + 1)})
        return g.ndata["y"]

    assert_matches(Layer(forward), *args)


@pytest.mark.parametrize("inference", [False, True])
def test_an_edit_to_the_ids_that_no_version_counter_sees(inference):
    with torch.inference_mode(inference):
        src, dst = torch.randint(30, (2, 200)).clone().unbind()
        graph, x = dgl.graph((src, dst), num_nodes=30), torch.randn(30, 4, dtype=torch.float64)
        compiled = gnnopt.compile(Layer(lambda self, g, x: propagate(g, x)), strict=True)
        compiled(graph, x)
        src.numpy()[:] = src.numpy()[::-1].copy()
        assert_close([compiled(graph, x)], [torch.zeros_like(x).index_add(0, dst, x[src])])
        src.numpy()[7] = 10**9
        with pytest.raises(ValueError, match=r"src\[7\].*out of range"):
            compiled(graph, x)


def test_in_place_operators(args):
    def forward(self, g, x):
        h = F.relu(self.fc(x), inplace=True) + 0
        h += x
        g.ndata["h"] = h
        g.ndata["h"] *= 2
        return F.dropout(propagate(g, h + 0).unsqueeze_(1), 0.5, inplace=True)

    assert_matches(Layer(forward, fc=nn.Linear(4, 4)), *args)


def test_writes_through_views(args):
    def forward(self, g, x):
        h = x.clone()
        pairs, last = h.view(-1, 2, 2), h[:, 3]
        h[:, :2] = 0
        pairs[:, 1][:, 1] *= x[:, 0]
        return propagate(g, h), last + pairs.sum((1, 2))

    assert_matches(Layer(forward), *args)


def test_a_write_through_an_unknown_view(args):
    def forward(self, g, x):
        h = x.clone()
        h.T.mul_(2)
        return propagate(g, h)

    assert_matches(Layer(forward), *args)


def test_a_write_to_an_argument_reaches_the_caller(args):
    x = torch.ones(30, 4, dtype=torch.float64)
    gnnopt.compile(Layer(lambda self, g, x: propagate(g, x.mul_(2))), strict=True)(args[0], x)
    assert (x == 2).all()


def test_batch_norm_updates_its_buffers(args):
    def forward(self, g, x):
        before = self.norm.running_mean + 0
        return self.norm(propagate(g, x)) + before * self.norm.running_var

    model = Layer(forward, norm=nn.BatchNorm1d(4))
    twin, compiled = copy.deepcopy(model), gnnopt.compile(model, strict=True)
    for mode in (True, True, False):
        assert_close([compiled.train(mode)(*args)], [twin.train(mode)(*args)])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_literals_and_global_tensors(args):
    outside = randn(4)
    model = Layer(lambda self, g, x: propagate(g, x * outside) + torch.tensor([1.0, 2, 3, 4]).add_(1))
    compiled = assert_matches(model, *args)
    outside.data.add_(1)
    assert_close(*(results(m, (*args, outside), lambda g, x, _, m=m: m(g, x)) for m in (compiled, model)))


def test_a_size_that_keeps_being_fixed_stops_capturing(work):
    model = Layer(
        lambda self, g, x: self.conv(g, x) / len([0] * len(x)) + propagate(g, x[:, :2]), conv=dglnn.GraphConv(4, 2)
    )
    compiled = gnnopt.compile(model)
    with pytest.warns(gnnopt.FallbackWarning, match="captured .* times, and the size of graph keeps changing"):
        for nodes in range(10, 40):
            assert_matches(model, random_graph(nodes), randn(nodes, 4), compiled=compiled)
    assert work.count("capture") <= 16 + 1


def test_a_compiled_model_keeps_no_graph_or_input_alive():
    compiled = gnnopt.compile(Layer(lambda self, g, x: self.conv(g, x) + g.ndata["f"], conv=dglnn.GraphConv(4, 4)))
    graph, x = random_graph(), randn(30, 4)
    graph.ndata["f"] = feature = randn(30, 4)
    compiled(graph, x).sum().backward()
    references = [weakref.ref(item) for item in (graph, x, feature, structure_of(graph))]
    del graph, x, feature
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_editing_a_view_of_what_the_graph_alone_decides_spoils_no_later_call():
    def layer(self, g, x):
        degrees = g.in_degrees().to(x).sqrt()[:, None]
        g.edata["w"] = edge_softmax(g, torch.ones(g.num_edges(), 2, dtype=x.dtype))
        return propagate(g, x) * degrees, degrees.expand(-1, 3), g.edata["w"][:, 1:]

    model, args = Layer(layer), (random_graph(), randn(30, 4))
    compiled = gnnopt.compile(model, strict=True)
    for view in compiled(*args)[1:]:
        view[:, 0] = -1
    assert_matches(model, *args, compiled=compiled)


@pytest.mark.parametrize("from_features", [False, True])
def test_one_hot_refuses_an_id_that_eager_refuses(from_features):
    def model(kinds, index):
        x = torch.nn.functional.one_hot(kinds.long(), 4).float()
        return torch.zeros_like(x).index_add(0, index[1], x[index[0]])

    compiled, index = gnnopt.compile(model, strict=True), torch.randint(9, (2, 30))
    kinds = torch.randint(4, (9,)).to(torch.float32 if from_features else torch.int64)
    assert torch.equal(compiled(kinds, index), model(kinds, index))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(kinds + 4, index)
