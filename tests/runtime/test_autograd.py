"""What a caller may do with a compiled model's results and arguments, as with eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, gather_and_sum, randn, results
from torch import nn

import gnnopt


def inputs(nodes=20, width=4):
    return randn(nodes, width), torch.randint(nodes, (2, 4 * nodes))


def both(model, use):
    """`use(function)` on the compiled model, twice, and on the eager one."""
    compiled = gnnopt.compile(model, strict=True)
    for _ in range(2):
        torch.manual_seed(1)
        ours = use(compiled)
        torch.manual_seed(1)
        assert_close(ours, use(model), 1e-7)


@pytest.mark.parametrize("stored", [False, True])
def test_a_result_that_is_used_further_has_eagers_gradient_and_hooks(stored):
    def forward(self, x, index):
        h = self.linear(x)
        messages = h[index[0]] * h[index[1]]
        y = torch.zeros_like(h).index_add(0, index[1], messages)
        if stored:
            self.last = h, messages
        return (y, None) if stored else (y, (h, messages))

    def use(function):
        y, returned = function(x, index)
        h, messages = returned or model.last
        messages.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(y.square().sum(), (h, messages, x))

    model, (x, index) = Plain(forward, linear=nn.Linear(4, 4)), inputs()
    both(model, use)


def test_results_share_memory_where_eagers_do():
    def forward(self, x, index):
        y = gather_and_sum(x, index)
        return y, y[:, :2].T, y.split(1, 1)[3], x[2:], y + 0, y + 0, y.detach()

    def use(function):
        x = inputs()[0] + 0
        outputs = function(x, index)
        with torch.no_grad():
            outputs[0].add_(5), x.mul_(2), outputs[4].zero_()
        return [y.detach() for y in outputs]

    index = inputs()[1]
    both(Plain(forward), use)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("build", [lambda: pyg.SimpleConv("max"), lambda: pyg.EdgeConv(nn.Linear(16, 8))])
def test_an_input_may_be_edited_after_the_call(build, needs_gradient):
    def use(function):
        h = x * 1 if needs_gradient else x.detach().clone()
        h += function(h, index)
        return torch.autograd.grad(h.square().sum() + x.sum(), [x, *model.parameters()])

    model, (x, index) = build().double(), inputs(width=8)
    both(model, use)


def test_a_result_may_be_edited_after_the_call():
    def forward(self, x, index):
        h = x * self.w
        return h, self.conv(h, index)

    def use(function):
        h, y = function(x, index)
        return torch.autograd.grad((h.mul_(2) + y).square().sum(), x)

    x, index = inputs()
    both(Plain(forward, w=(4,), conv=pyg.SimpleConv("max")), use)


def test_independent_results_take_a_backward_pass_each():
    def forward(self, x, index):
        shifted = x + 1
        return [gather_and_sum(shifted.sin() * w, index).tanh() for w in (self.a, self.b)]

    model, (x, index) = Plain(forward, a=(4,), b=(4,)), inputs()
    both(model, lambda function: [torch.autograd.grad(y.sum(), x)[0] for y in function(x, index)])


LAYERS = {
    "attention": lambda: pyg.GATv2Conv(4, 3, 2),
    "maximum": lambda: pyg.EdgeConv(nn.Linear(8, 3)),
    "edge MLP": lambda: pyg.EdgeConv(nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh()), "add"),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", LAYERS)
def test_batched_gradients(name):
    def use(function):
        y = function(x, index)
        seeds, leaves = torch.randn(3, *y.shape, dtype=y.dtype), [x, *model.parameters()]
        legacy = torch.autograd.grad(y, leaves, seeds, is_grads_batched=True, retain_graph=True)
        return legacy + torch.vmap(lambda seed: torch.autograd.grad(y, leaves, seed, retain_graph=True))(seeds)

    model, (x, index) = LAYERS[name]().double(), inputs()
    both(model, use)


def test_batched_gradients_through_tall_products_and_dropout():
    def use(function):
        y = function(x, index)
        return torch.autograd.grad(y, [x, *model.parameters()], torch.randn(2, *y.shape).to(y), is_grads_batched=True)

    model = Plain(lambda self, x, i: gather_and_sum(self.linear(F.dropout(x)).tanh(), i), linear=nn.Linear(64, 64))
    x, index = inputs(4200, 64)
    both(model, use)


def test_a_vectorised_hessian():
    model, (x, index) = pyg.GATConv(4, 2).double(), inputs(5)
    hessian = torch.autograd.functional.hessian
    both(model, lambda function: [hessian(lambda h: function(h, index).square().sum(), x, vectorize=True)])


def test_torch_func_gives_eagers_results_with_one_warning():
    def use(function):
        def loss(parameters, h):
            return torch.func.functional_call(function, parameters, (h, index)).square().sum()

        parameters = {name: 2 * p.detach() for name, p in model.named_parameters()}
        each = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, torch.stack([x, x + 1]).detach())
        return [loss(parameters, x), *each.values(), *torch.func.jvp(lambda h: function(h, index), (x,), (x,))]

    model, (x, index) = pyg.SAGEConv(4, 2).double(), inputs()
    with pytest.warns(gnnopt.FallbackWarning, match="torch.func") as caught:
        assert_close(use(gnnopt.compile(model)), use(model))
    assert len([x for x in caught if x.category is gnnopt.FallbackWarning]) == 1


@pytest.mark.parametrize(
    "difference",
    [lambda x, i: x[i[0]] - x[i[1]], lambda x, i: -x[i[1]] + x[i[0]], lambda x, i: x[i[0]] + (-x)[i[1]]],
)
@pytest.mark.parametrize("shape", ["clusters", "chain", "near"])
def test_a_product_of_differences_is_as_exact_as_eagers(shape, difference):
    def forward(self, x, index):
        h = self.norm(F.dropout(x[:, :1], 0.5))
        return torch.zeros(len(x), 64).to(x).index_add(0, index[1], self.linear(difference(x, index))) + 0 * h

    x, index = torch.randn(600, 8) * 0.1, torch.stack([torch.arange(599), torch.arange(1, 600)])
    if shape == "clusters":
        x[300:] += 1e5
        index = index[:, index[1] != 300]
    x += {"chain": torch.arange(600.0)[:, None] ** 2, "near": 1e5}.get(shape, 0)
    model = Plain(forward, linear=nn.Linear(8, 64, bias=False), norm=nn.BatchNorm1d(1))
    exact, eager = results(copy.deepcopy(model), (x.double(), index)), copy.deepcopy(model.float())
    found, states = [], []
    for net in (gnnopt.compile(model, strict=True), eager):
        torch.manual_seed(0)
        found.append(results(net, (x, index)))
        states.append([torch.rand(1), *net.buffers()])
    assert_close(*states)
    for ours, truth in zip(found[0][:2], exact[:2], strict=True):
        assert (ours - truth).norm() < 2e-5 * truth.norm()


def test_an_argument_that_is_changed_in_place_keeps_its_gradient():
    def use(function):
        h = x * 1
        y, same = function(h, index)
        assert same is h
        return [y, h, *torch.autograd.grad((y * h).sum(), [x, model.w])]

    model, (x, index) = Plain(lambda self, h, i: (gather_and_sum(h.mul_(self.w).relu_(), i), h), w=(4,)), inputs()
    both(model, use)


def test_two_arguments_that_share_memory():
    model = Plain(lambda self, a, b, index: gather_and_sum(a.add_(1) * b, index))
    compiled, (x, index) = gnnopt.compile(model, strict=True), inputs()
    for pair in (lambda y: (y, y.clone()), lambda y: (y, y), lambda y: (y, y[:])):
        assert_close(*([net(*pair(x.detach().clone()), index)] for net in (compiled, model)))


def test_weights_that_the_model_updates_itself():
    def forward(self, x, index):
        self.slow.data.mul_(0.9).add_(self.fast.data, alpha=0.1)
        with torch.no_grad():
            self.fast.clamp_(-0.5, 0.5)
        return gather_and_sum(x * self.slow * self.fast, index)

    model = Plain(forward, slow=(4,), fast=(4,))
    compiled, args = gnnopt.compile(copy.deepcopy(model), strict=True), inputs()
    for _ in range(3):
        assert_close(results(compiled, args), results(model, args))
