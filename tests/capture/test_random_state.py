"""Seeded models made of random kinds of state and effect, whose state changes between calls, against eager.

GNNOPT_MODELS=first:end runs other seeds.
"""

import collections
import contextlib
import copy
import io
import math
import os
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import dgl, fn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import SimpleConv

import gnnopt

SEEDS = range(*map(int, os.environ.get("GNNOPT_MODELS", "0:16").split(":")))
SETTINGS = {}


class Slotted:
    __slots__ = ("value",)


class Lazy:
    def __getattr__(self, name):
        return self.__dict__["table"][name]


def attribute(owner, name="value"):
    return lambda: getattr(owner, name), lambda x: setattr(owner, name, x)


def item(owner, key):
    return lambda: owner[key], lambda x: owner.__setitem__(key, x)


def nested(world):
    root = types.SimpleNamespace(a=[{"b": collections.OrderedDict(c=types.SimpleNamespace())}])
    return lambda: root.a[0]["b"]["c"].value, lambda x: root.a[0]["b"].update(c=types.SimpleNamespace(value=x))


def on_class(world):
    kind = type("Settings", (), {})
    return attribute(type("Child", (kind,), {})())[0], lambda x: setattr(kind, "value", x)


def cell(world):
    value = None

    def write(x):
        nonlocal value
        value = x

    return lambda: value, write


def default(world):
    def read(x=None):
        return x

    return read, lambda x: setattr(read, "__defaults__", (x,))


def method(world):
    kind = type("Patched", (), {})
    owner = kind()
    return lambda: owner.get(), lambda x: setattr(kind, "get", lambda self: x)


def array(world):
    table = np.zeros(3)
    return lambda: float(table[1:].sum()), lambda x: table.__setitem__(2, x)


def environment(world):
    name = f"GNNOPT_TEST_{len(world.writers)}"
    return lambda: float(os.environ.get(name, "0")), lambda x: os.environ.__setitem__(name, repr(x))


def in_tensor(world):
    tensor = torch.zeros((), dtype=torch.float64)
    return lambda: tensor, lambda x: tensor.data.fill_(x)


def by_getattr(world):
    owner = Lazy()
    owner.table = {}
    return lambda: owner.value, item(owner.table, "value")[1]


def by_length(world):
    items = []
    return lambda: sum(1 for _ in items) / 4, lambda x: items.__setitem__(slice(None), [0] * int(4 * abs(x)))


STATES = [
    *(nested, on_class, cell, default, method, array, environment, in_tensor, by_getattr, by_length),
    lambda world: attribute(world.model, f"value{len(world.writers)}"),
    lambda world: attribute(world.model.linear.weight, f"value{len(world.writers)}"),
    lambda world: attribute(Slotted()),
    lambda world: item(SETTINGS, len(world.writers)),
]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def by_dgl(world, h, number):
    with world.graph.local_scope() if world.is_scoped else contextlib.nullcontext():
        world.graph.ndata["h"] = h
        if number > 1:
            print("scope", sorted(world.graph.ndata))
        world.graph.update_all(fn.copy_u("h", "m"), fn.mean("m", "y"))
        return world.graph.ndata["y"]


def counted(world, h, number):
    world.model.calls += 1
    world.table["calls"] = world.table.get("calls", 0) + 1
    return h + world.model.calls % 2 + len(world.table) / 10


def recorded(world, h, number):
    world.log.append({"mean": h.mean(), "rows": len(h)})
    world.recent.appendleft(h.detach()[0])
    return h + len(world.recent)


def cached(world, h, number):
    if world.model.cache is None or number > 1.2:
        world.model.cache = h.detach().mean(0)
    return h - world.model.cache


def seeded(world, h, number):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        noise = torch.randn(4, dtype=h.dtype)
    return h + noise + torch.rand(4, generator=world.generator)


def hooked(world, h, number):
    if h.requires_grad:
        h.register_hook(lambda gradient: (world.log.append(gradient.sum()), gradient * 2)[1])
    return h


def guarded(world, h, number):
    try:
        with torch.no_grad():
            if h.sum().item() > number:
                raise ValueError(h.shape)
    except ValueError as error:
        world.log.append(tuple(error.args[0]))
        return -h
    return h


def averaged(world, h, number):
    world.model.average.mul_(0.5).add_(h.detach().mean(0))
    return h + world.model.average.clone()


def in_place(world, h, number):
    h = h * 1
    part = h[:, 1:3]
    if number > 1:
        print(len(part))
    h += number
    return h + part.sum(1, keepdim=True)


MESSAGES = [
    lambda world, h, number: torch.zeros_like(h).index_add(0, world.index[1], h[world.index[0]] * number) / 4,
    lambda world, h, number: world.model.conv(h, world.index),
    lambda world, h, number: checkpoint(lambda x: world.model.plain(x.sin(), world.index), h, use_reentrant=False),
    by_dgl,
]
STEPS = [
    *(counted, recorded, cached, seeded, hooked, guarded, averaged, in_place),
    lambda world, h, number: h * number,
    lambda world, h, number: h.tanh() if number > 1 else h.sin(),
    lambda world, h, number: h / math.sqrt(len(h) + abs(float(number))),
    lambda world, h, number: world.model.norm(world.model.linear(h)),
    lambda world, h, number: F.dropout(h.contiguous(), 0.3, world.model.training),
    lambda world, h, number: h + random.random() + np.random.rand() + world.rng.normal(),
    lambda world, h, number: (print(f"{h.sum():.5f} {number:.3f}", tuple(h.shape)), h)[1],
    lambda world, h, number: h.cos() if h[0, 0] > 0 else Halved.apply(h),
    lambda world, h, number: h + next(world.counter),
]
HOOKS = [
    lambda world, read: world.model.linear.register_forward_hook(lambda m, xs, y: (world.log.append(y), y * read())[1]),
    lambda world, read: world.model.conv.register_forward_pre_hook(
        lambda m, xs: print(type(xs[0]), f"{xs[0][0, 0]:.5f}")
    ),
    lambda world, read: world.model.conv.register_message_forward_hook(lambda m, xs, y: y * read()),
    lambda world, read: world.model.conv.register_aggregate_forward_hook(lambda m, xs, y: world.table.update(last=y)),
    lambda world, read: world.model.linear.register_full_backward_hook(lambda m, xs, ys: world.log.append(ys[0].sum())),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1)
        self.conv, self.plain = SimpleConv("mean"), SimpleConv("sum")
        self.calls, self.cache, self.unread = 0, None, 0
        self.register_buffer("average", torch.zeros(4))

    def forward(self, h, world):
        for step, read in world.steps:
            h = step(world, h, read())
        return h


def story(seed, wrap, *, starts_again=False):
    """All that can be observed of some calls, with changes between them. It may compile anew for each call."""
    rng = random.Random(seed)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    world = types.SimpleNamespace(
        model=Model().double(), writers=[], log=[], table={}, recent=collections.deque(maxlen=2)
    )
    world.rng, world.generator, world.counter = np.random.default_rng(seed), torch.Generator(), iter(range(999))
    world.is_scoped = rng.random() < 0.5

    def new_state():
        read, write = rng.choice(STATES)(world)
        write(rng.uniform(0.5, 1.5))
        world.writers.append(write)
        return read

    steps = [*rng.choices(MESSAGES, k=rng.randint(1, 2)), *rng.choices(STEPS, k=rng.randint(1, 4))]
    world.steps = [(step, new_state()) for step in rng.sample(steps, len(steps))]
    function, seen, handles = wrap(world.model), [], []
    for _ in range(5):
        nodes, function = rng.choice([6, 6, 9, 14]), wrap(world.model) if starts_again else function
        world.index, x = (
            torch.randint(nodes, (2, 3 * nodes)),
            torch.randn(nodes, 4, dtype=torch.float64).requires_grad_(),
        )
        world.graph = dgl.graph(tuple(world.index), num_nodes=nodes)
        with contextlib.redirect_stdout(io.StringIO()) as out, torch.set_grad_enabled(rng.random() < 0.85):
            y = function(x, world)
            leaves = [x, *world.model.parameters()]
            gradients = torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True) if y.requires_grad else ()
        state = [world.log, world.table, list(world.recent), world.model.state_dict(), dict(world.graph.ndata)]
        draws = [random.random(), np.random.rand(), world.rng.random(), torch.rand(1), world.model.calls]
        seen.append(
            plain([y, gradients, out.getvalue().replace("-0.00000", "0.00000"), state, draws, world.model.cache])
        )
        world.model.unread = object()
        for write in rng.sample(world.writers, rng.randint(0, 2)):
            write(rng.uniform(0.5, 1.5))
        change = rng.random()
        if change < 0.25:
            handles.append(rng.choice(HOOKS)(world, new_state()))
        elif change < 0.35 and handles:
            handles.pop().remove()
        elif change < 0.45:
            world.model.train(not world.model.training)
    return seen


def plain(x):
    """A copy in which each tensor, which must be a real one, says whether it needs a gradient."""
    if isinstance(x, torch.Tensor):
        assert type(x) is torch.Tensor
        return [x.detach().clone(), x.requires_grad]
    if isinstance(x, dict):
        return {key: plain(y) for key, y in x.items()}
    if isinstance(x, str):
        return {x: 0}
    return [plain(y) for y in x] if isinstance(x, list | tuple) else copy.copy(x)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model(seed, monkeypatch):
    for number in range(12):
        monkeypatch.setenv(f"GNNOPT_TEST_{number}", "0")
    backend = "cpu" if seed % 8 == 0 else "reference"
    expected = story(seed, lambda model: model)
    found = story(seed, lambda model: gnnopt.compile(model, strict=True, backend=backend))
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_stored_plans_notice_every_change(seed, monkeypatch):
    """Between two compilers, as between two processes, methods are replaced and state changes."""
    for number in range(12):
        monkeypatch.setenv(f"GNNOPT_TEST_{number}", "0")
    expected = story(seed, lambda model: model)
    for starts_again in (True, False):
        found = story(seed, lambda x: gnnopt.compile(x, strict=True, backend="reference"), starts_again=starts_again)
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)
