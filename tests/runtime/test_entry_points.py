"""Methods, functions, other tracers and `check_every`."""

import copy
import inspect
import itertools
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, gather_and_sum, randn, results
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune

import gnnopt
from gnnopt.kernels.cpu.calls import CpuLauncher
from gnnopt.runtime.module import options_of


def inputs(nodes=20, dtype=torch.float64):
    return randn(nodes, 4, dtype=dtype), torch.randint(nodes, (2, 80))


@pytest.fixture
def launches(monkeypatch):
    done, launch = [], CpuLauncher.call
    monkeypatch.setattr(CpuLauncher, "call", lambda *args: (done.append(1), launch(*args))[1])
    return done


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.linear = nn.Parameter(torch.randn(4, 4)), nn.Linear(4, 3)

    def encode(self, x, index):
        return gather_and_sum(x @ self.weight, index)

    def forward(self, x, index):
        return self.linear(self.encode(x, index))

    def training_step(self, batch, number):
        loss = self(*batch).square().mean()
        self.logged = {"loss": loss.detach(), "step": number}
        return loss

    def reset(self):
        nn.init.zeros_(self.weight)
        return self

    def weights(self):
        yield from self.parameters()


@pytest.mark.usefixtures("launch_by_launch")
def test_every_method_of_a_compiled_module(launches, work):
    model, args = Model().double(), inputs()
    compiled = gnnopt.compile(model, strict=True)
    for number, (name, given) in enumerate([("encode", args), *[("training_step", [args])] * 4]):
        given = [*given, number][:2]
        launches.clear()
        assert_close(results(model, given, getattr(compiled, name)), results(model, given, getattr(model, name)))
        assert launches
    assert work.count("capture") == 2
    assert inspect.signature(compiled.encode) == inspect.signature(model.encode)
    assert compiled.reset() is compiled and not model.weight.any()
    assert len(list(compiled.weights())) == 3
    assert gnnopt.explain(compiled.encode, *args).kernels


@pytest.mark.usefixtures("launch_by_launch")
def test_a_recommenders_own_method(launches):
    model, index = pyg.models.LightGCN(20, 4, 2).double(), inputs()[1]
    compiled = gnnopt.compile(model, strict=True)
    assert_close(results(model, [index], compiled.get_embedding), results(model, [index], model.get_embedding))
    assert launches


@pytest.mark.usefixtures("launch_by_launch")
def test_functions_bound_methods_and_decorated_methods(launches):
    class Decorated(Model):
        encode = gnnopt.compile(Model.encode, strict=True)

    model, args = Decorated().double(), inputs()
    expected = results(model, args, lambda *xs: Model.encode(model, *xs))
    for function in (
        model.encode,
        gnnopt.compile(Model.encode.__get__(model), strict=True),
        gnnopt.compile(lambda x, index: gather_and_sum(x @ model.weight, index), strict=True),
        gnnopt.compile(gnnopt.compile(model).encode),
    ):
        launches.clear()
        assert_close(results(model, args, function), expected)
        assert launches


def test_a_compiled_child_is_part_of_its_parents_program(work):
    model = Plain(lambda self, x, index: self.child(x, index).relu(), child=gnnopt.compile(Model()))
    assert not gnnopt.explain(model, *inputs()).breaks
    compiled = gnnopt.compile(model, strict=True)
    work.clear()
    compiled(*inputs())
    assert work.count("capture") == 1


def test_forward_may_be_wrapped_on_the_instance():
    model, args = Model().double(), inputs()
    compiled, expected = gnnopt.compile(model, strict=True), model(*args)
    inner = compiled.forward
    compiled.forward = lambda *args: 2 * inner(*args)
    assert_close([compiled(*args)], [2 * expected])


def test_a_model_may_make_modules_after_torch_compile_has_run(tmp_path, few_kernels):
    class Sliced(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x, index):
            for layer in self.layers[:-1]:
                x = nn.Tanh()(gather_and_sum(layer(x), index))
            return x

    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    model, args = Sliced().double(), inputs()
    gnnopt.export(model, args, tmp_path / "sliced")
    assert_close([gnnopt.load(tmp_path / "sliced")(*args)], [model(*args)])


TRACERS = {
    "make_fx": lambda model, args: make_fx(model)(*args),
    "make_fx on fakes": lambda model, args: make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*args),
    "export": lambda model, args: torch.export.export(model, args).module(),
    "strict export": lambda model, args: torch.export.export(model, args, strict=True).module(),
    "compile": lambda model, args: torch.compile(model, backend="eager", fullgraph=True),
    "trace": lambda model, args: torch.jit.trace(model, args),
    "script": lambda model, args: torch.jit.script(model),
    "fx": lambda model, args: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", TRACERS)
def test_other_tracers(name, nested):
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, index):
            return self.inner(x, index)

    torch.compiler.reset()
    model = Model().double()
    compiled = assert_matches(model, *inputs())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = TRACERS[name](Outer(compiled) if nested else compiled, inputs())
        args = inputs()
        assert_close([traced(*args)], [model(*args)])
    assert len([x for x in caught if x.category is gnnopt.FallbackWarning]) <= 1


@pytest.mark.parametrize("through_compiled", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda module: parametrizations.spectral_norm(module).eval(),
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        lambda module: parametrizations.weight_norm(module.linear),
        lambda module: parametrize.remove_parametrizations(parametrizations.weight_norm(module), "weight"),
    ],
)
def test_parametrisations_after_the_first_call(change, through_compiled):
    model = Model().double()
    compiled = assert_matches(model, *inputs())
    change(compiled if through_compiled else model)
    assert_matches(model, *inputs(), compiled=compiled)
    assert_close([compiled.weight], [model.weight])


def test_checked_calls_advance_state_and_generators_once():
    def forward(self, x, index):
        self.calls += 1
        self.seen.append(random.random())
        messages = F.dropout(self.norm(x.mul_(2))[index[0]], 0.5 * self.on_edges)
        return F.dropout(torch.zeros_like(x).index_add(0, index[1], messages), 0.2)

    def run(wrap, on_edges):
        torch.manual_seed(0), random.seed(0)
        model = Plain(forward, calls=0, seen=[], norm=nn.BatchNorm1d(4), on_edges=on_edges)
        function, (x, index) = wrap(model), inputs()
        outputs = [function(x := x.detach(), index) for _ in range(4)]
        return [*outputs, x, *model.buffers(), model.calls, model.seen, torch.rand(1), random.random()]

    for every, on_edges in ((2, False), (1, True)):
        ours = run(lambda model, every=every: gnnopt.compile(model, strict=True, check_every=every), on_edges)
        assert_close(ours, run(lambda model: model, on_edges))


@pytest.mark.usefixtures("kernels_at_any_size")
@pytest.mark.usefixtures("launch_by_launch")
def test_a_check_names_the_first_module_that_differs(monkeypatch):
    def forward(self, x, index):
        return self.last(self.block(self.first(x, index), index), index)

    def spoil(code, position, graph, rows, buffers):
        launch(code, position, graph, rows, buffers)
        if buffers[-1].shape[1:] == (5,) and next(calls) >= 2:
            buffers[-1].mul_(1.01)

    block = Plain(lambda self, x, index: self.conv(x, index).relu(), conv=pyg.GCNConv(4, 5))
    model = Plain(forward, first=pyg.GCNConv(4, 4), block=block, last=pyg.GCNConv(5, 2))
    compiled, launch, calls = gnnopt.compile(model, check_every=4), CpuLauncher.call, itertools.count()
    model.double()
    monkeypatch.setattr(CpuLauncher, "call", spoil)
    with torch.no_grad():
        for _ in range(3):
            compiled(*inputs())
        with pytest.raises(RuntimeError, match=r"differ in the module 'block\.conv\.aggr_module' \(SumAggregation\)"):
            compiled(*inputs())


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "2"])
def test_check_every_must_count_calls(bad):
    with pytest.raises(ValueError, match="check_every"):
        gnnopt.compile(Model(), check_every=bad)


def test_check_every_is_saved_and_costs_other_files_nothing():
    checked = gnnopt.compile(Model(), check_every=7)
    assert (
        options_of(pickle.loads(pickle.dumps(checked))).check_every
        == options_of(copy.deepcopy(checked)).check_every
        == 7
    )
    assert gnnopt.compile(Model()).__reduce_ex__(4)[1][0] == 1
