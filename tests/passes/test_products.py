"""Matrix products and batch statistics inside kernels."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WITHOUT_INTERPRETER,
    Plain,
    assert_close,
    assert_matches,
    assert_matches_on_triton,
    fenced,
    output_of,
    randn,
    results,
    start_python,
)
from torch import nn

import gnnopt
from gnnopt import Domain
from gnnopt.kernels.cpu.calls import CpuLauncher


def edge_mlp(self, x, index):
    messages = self.second(F.silu(self.first(x[index[0]] * x[index[1]])))
    return x.new_zeros(len(x), *messages.shape[1:]).index_add(0, index[1], self.norm(messages).tanh())


def mlp_model(given=24, hidden=30, out=26, norm=nn.LayerNorm):
    return Plain(edge_mlp, first=nn.Linear(given, hidden), second=nn.Linear(hidden, out), norm=norm(out))


def edges(nodes=40, count=300, hub=0):
    index = torch.randint(nodes - 2, (2, count + 2 * hub))
    index[0, :hub], index[1, hub : 2 * hub] = 0, 0
    return index


def products_in(report):
    return sum(x.source.count("dense->multiply") for x in report.kernels if x.direction == "forward")


@pytest.mark.parametrize("widths", [(24, 30, 26), (2, 600, 1), (133, 5, 140)])
def test_an_edge_mlp_is_one_kernel_and_equals_dense_float64(widths):
    model, x, index = mlp_model(*widths), randn(40, widths[0]), edges(hub=1100)

    def dense(x, index):
        counts = x.new_zeros(40, 40).index_put((index[1], index[0]), x.new_ones(()), accumulate=True)
        messages = model.norm(model.second(F.silu(model.first(x[:, None] * x)))).tanh()
        return (counts[:, :, None] * messages).sum(1)

    assert_close(results(gnnopt.compile(model, strict=True), (x, index)), results(model, (x, index), dense), 1e-8)
    report = gnnopt.explain(model, x, index)
    assert products_in(report) == 2 and sum(x.direction == "forward" for x in report.kernels) == 1
    assert not report.materialised


def test_what_is_stored_for_each_edge_is_reported():
    narrow, wide = (gnnopt.explain(mlp_model(width, width, width), randn(40, width), edges()) for width in (24, 96))
    assert not any(x.domain is Domain.EDGE for x in narrow.saved)
    assert [x.shape for x in wide.saved if x.name == "product"] == [(96,), (96,)]
    assert [x.shape for x in narrow.passed_on] == [(24,)] and "passed between kernels" in narrow.details()


def test_a_graph_too_large_for_that_runs_on_subgraphs(monkeypatch, work):
    monkeypatch.setattr("gnnopt.runtime.executable.MAX_PASSED_ON", 30 * 500)
    model = mlp_model()
    compiled = assert_matches(model, randn(40, 24), edges())
    large = randn(40, 24), edges(count=600)
    assert_matches(model, *large, compiled=compiled)
    assert work.count("capture") == 1
    report = gnnopt.explain(model, *large)
    assert not report.passed_on and any("too much memory" in x.rule for x in report.rewrites)


def test_rows_with_several_vectors_and_second_derivatives():
    model, index = mlp_model(), edges(8, 20)
    compiled = assert_matches(model, randn(8, 3, 24), index)
    assert torch.autograd.gradgradcheck(lambda x: compiled(x, index), [randn(8, 3, 24)], fast_mode=True)


def test_batched_gradients():
    model, x, index, seeds = mlp_model(norm=nn.BatchNorm1d), randn(40, 24), edges(), torch.randn(2, 40, 26).double()
    ours, theirs = (
        torch.autograd.grad(f(x, index), [x, model.first.weight], seeds, is_grads_batched=True)
        for f in (gnnopt.compile(model, strict=True), model)
    )
    assert_close(ours, theirs)


def test_the_number_of_threads_changes_no_bit():
    compiled = gnnopt.compile(mlp_model(norm=nn.BatchNorm1d).float(), strict=True)
    args, before, found = (randn(400, 24, dtype=torch.float32), edges(400, 9000, 1500)), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(compiled, args))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def node_mlp(self, x, index):
    h = self.second(self.norm(self.first(x)).relu()) + x
    return torch.zeros_like(h).index_add(0, index[1], h[index[0]])


def node_model():
    return Plain(node_mlp, first=nn.Linear(23, 37), norm=nn.BatchNorm1d(37), second=nn.Linear(37, 23))


@pytest.mark.parametrize(("nodes", "count"), [(50, 0), (7000, 2)])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_products_on_nodes_are_fused_once_there_are_enough(nodes, count):
    model, args = node_model(), (randn(nodes, 23), edges(nodes))
    assert_matches(model, *args)
    assert products_in(gnnopt.explain(model, *args)) == count


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_products_stay_inside_their_tensors(at_end, monkeypatch):
    monkeypatch.setattr("gnnopt.passes.products.MIN_NUMBERS", 0)
    monkeypatch.setattr(
        "gnnopt.kernels.sequence.empty", lambda shape, dtype, _: fenced(torch.empty(shape, dtype=dtype), at_end)
    )
    model = node_model()
    for parameter in model.parameters():
        parameter.data = fenced(parameter.data, at_end)
    assert_matches(model, fenced(randn(101, 23), at_end), edges(101))


@pytest.mark.parametrize(
    "options", [{}, {"affine": False, "momentum": 0.7}, {"track_running_stats": False}, {"momentum": None}]
)
def test_batch_statistics_and_running_averages(options):
    model = mlp_model(4, 5, 6, lambda width: nn.BatchNorm1d(width, **options))
    compiled = gnnopt.compile(copy.deepcopy(model))
    for count in (300, 70, 2, 0):
        args = randn(40, 4), edges(count=count)
        assert_close([*results(compiled, args), *compiled.buffers()], [*results(model, args), *model.buffers()], 1e-7)
    assert_close(results(compiled.eval(), args := (randn(40, 4), edges())), results(model.eval(), args))


def test_batch_norm_on_edges_stores_nothing_for_them():
    report = gnnopt.explain(mlp_model(4, 5, 6, nn.BatchNorm1d), randn(40, 4), edges())
    assert not report.materialised and not any(x.domain is Domain.EDGE for x in report.saved)


@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_mean_far_from_zero_does_not_cancel():
    def forward(self, x, index):
        return torch.zeros_like(x).index_add(0, index[1], self.norm(x[index[0]]))

    model, x, index = Plain(forward, norm=nn.BatchNorm1d(4)), (torch.randn(40, 4) + 1e4).double(), edges()
    assert_close([gnnopt.compile(copy.deepcopy(model).float())(x.float(), index)], [model(x, index)], 1e-5)


@pytest.mark.parametrize(("widths", "shape"), [((24, 30, 26), ()), ((70, 8, 66), (3,))])
def test_on_triton(widths, shape):
    model = mlp_model(*widths, norm=nn.LayerNorm if shape else nn.BatchNorm1d).float()
    assert_matches_on_triton(model, randn(40, *shape, widths[0], dtype=torch.float32), edges(count=100), tolerance=2e-4)


@pytest.mark.slow
def test_machine_code_uses_tensor_cores_and_no_atomic():
    source = """
        import json, torch, gnnopt
        from machine_code import compiling
        from passes.test_keys import PROGRAMS, arguments, model_of
        from passes.test_products import edges, mlp_model
        with compiling(90) as binaries:
            model = gnnopt.compile(mlp_model(32, 32, 32).float(), backend="triton", strict=True)
            model(torch.randn(40, 32, requires_grad=True), edges()).sum().backward()
            x, *ids = arguments()
            model = gnnopt.compile(model_of(PROGRAMS["an edge type"]).float(), backend="triton", strict=True)
            model(x.float(), *ids).sum().backward()
        print(json.dumps([("MMA" in x.sass, "ATOM" in x.sass or " RED" in x.sass, x.spilled_bytes) for x in binaries]))
    """
    products, atomics, spilled = zip(*json.loads(output_of(start_python(source, env=WITHOUT_INTERPRETER))), strict=True)
    assert sum(products) >= 2 and not any(atomics) and max(spilled) < 1024


@pytest.mark.parametrize(("nodes", "is_left"), [(50, True), (5000, False)])
def test_small_work_on_nodes_is_left_to_torch_and_explain_says_so(nodes, is_left):
    model, args = node_model(), (randn(nodes, 23), edges(nodes))
    assert_matches(model, *args)
    assert any("left to torch" in x.rule for x in gnnopt.explain(model, *args).rewrites) == is_left


def test_a_product_is_taken_in_the_layer_that_uses_it():
    def forward(self, x, e, index):
        for fc in self.filters:
            x = torch.zeros_like(x).index_add(0, index[1], x[index[0]] * fc(e)).softmax(1)
        return x

    model = Plain(forward, filters=nn.ModuleList(nn.Linear(30, 24) for _ in range(3)))
    assert not gnnopt.explain(model, randn(40, 24), randn(300, 30), edges()).materialised


@pytest.mark.usefixtures("launch_by_launch")
def test_a_gradient_for_features_alone_takes_none_for_matrices(monkeypatch):
    sources, call = [], CpuLauncher.call
    monkeypatch.setattr(
        CpuLauncher, "call", lambda self, i, *rest: (sources.append(self.sources[i]), call(self, i, *rest))
    )
    model, x, index = mlp_model(), randn(40, 24), edges()
    ours, theirs = (torch.autograd.grad(f(x, index).sum(), x) for f in (gnnopt.compile(model), model))
    assert_close(ours, theirs)
    assert sources and not any("add_outer" in source for source in sources)
