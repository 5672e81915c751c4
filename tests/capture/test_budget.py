"""Code that cannot repay its capture runs as Python, round compiled children. Work is counted, never timed."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_matches, dgl, dglnn, gather_and_sum, line_of, needs_dgl, randn
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.nn.models import tgn

import gnnopt
from gnnopt.capture import session
from gnnopt.capture.interpreter import reads
from gnnopt.capture.interpreter.budget import LIMIT
from gnnopt.kernels.cpu.calls import CpuLauncher


def inputs(nodes=20, edges=80):
    return randn(nodes, 4), torch.randint(nodes, (2, edges))


@pytest.fixture
def spent(monkeypatch):
    """The work of each attempt that records."""
    amounts, run = [], session._Attempt.to_the_end

    def counted(attempt):
        is_recording = attempt._session.is_recording
        try:
            return run(attempt)
        finally:
            amounts.append(attempt.budget.work * (is_recording and attempt.reader.is_recording))

    monkeypatch.setattr(session._Attempt, "to_the_end", counted)
    return amounts


@pytest.fixture
def launches(monkeypatch):
    done, launch = [], CpuLauncher.call
    monkeypatch.setattr(CpuLauncher, "call", lambda *args: (done.append(1), launch(*args))[1])
    return done


def both(make, use, calls=3):
    """Checks the compiled model's results against the eager one's, and returns its warnings."""
    found = []
    for wrap in (lambda model: model, gnnopt.compile):
        torch.manual_seed(0), random.seed(0)
        model = wrap(make().double())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found.append([use(model) for _ in range(calls)])
    assert_close(*found)
    return [str(x.message) for x in caught if x.category is gnnopt.FallbackWarning]


def over_nodes(self, x, index):
    h = self.conv(x, index)
    return torch.stack([h[i % 20] * 2 for i in range(5000)])


def after_a_break(self, x, index):
    h, total = self.conv(x, index), 0
    print(end="")
    for i in range(2000):
        total = total + h[i % 20]
    return total


def drawing(self, x, index):
    h, kept = self.conv(x, index), []
    for i in range(index.shape[1]):
        if random.random() < 0.5:
            kept.append(i)
    return self.conv(h, index[:, kept])


def over_graphs(self, x, index):
    return sum(self.conv(x, index + 0).sum(0) for index in self.graphs)


def by_id(self, x, index):
    return self.conv(x, index) * sum(self.table[i] for i in index[0].tolist())


@pytest.mark.parametrize("forward", [over_nodes, after_a_break, drawing, over_graphs, by_id])
@pytest.mark.usefixtures("launch_by_launch")
def test_a_long_loop_is_found_out_early_and_its_children_stay_compiled(forward, spent, launches):
    def make():
        graphs = [inputs()[1] for _ in range(100)]
        return Plain(forward, conv=pyg.GraphConv(4, 4), graphs=graphs, table=dict.fromkeys(range(500), 0.5))

    def use(model):
        del launches[:]
        return model(*inputs(500, 250) if forward is by_id else inputs())

    messages = both(make, use)
    assert sum(spent) < 5 * LIMIT
    assert launches
    assert len(messages) <= 1
    assert all("more small steps" in x and "loop" in x for x in messages)


def test_only_the_function_with_the_loop_is_left_to_python():
    def count(x):
        total = 0
        for i in range(30_000):
            total += i % 3
        return total

    model = Plain(lambda self, x, index: gather_and_sum(gather_and_sum(x, index) / count(x), index))
    assert_matches(model, *inputs())
    report = gnnopt.explain(model, *inputs())
    assert [x.where for x in report.breaks] in ([line_of(count, "total +=")], [line_of(count, "for i")])
    assert not report.fallbacks


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.APPNP(40, 0.1),
        lambda: pyg.GCN(4, 4, 24),
        lambda: Plain(lambda self, x, index: self.net(x, index) + self.net(-x, index), net=pyg.GAT(4, 4, 8)),
    ],
    ids=["hops", "layers", "twice"],
)
def test_deep_models_are_within_the_budget(make):
    report = gnnopt.explain(gnnopt.compile(make().double(), backend="reference"), *inputs())
    assert report.passes_messages
    assert not report.breaks + report.fallbacks


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda loader: (x for x in loader)])
@pytest.mark.usefixtures("launch_by_launch")
def test_a_loop_over_a_loader_captures_its_child_once(wrap, work, launches):
    def infer(self, loader):
        results = []
        for item in wrap(loader):
            results.append(self.conv(*(item[1] if wrap is enumerate else item)).relu())
        return torch.cat(results)

    kind = type("Model", (nn.Module,), {"infer": infer})

    def make():
        (model := kind()).conv = pyg.GraphConv(4, 4)
        return model

    messages = both(make, lambda model: model.infer(DataLoader([inputs(n) for n in range(5, 25)], batch_size=None)))
    assert [("loops over a loader" in x, "loop as tensor" in x) for x in messages] == [(True, False)]
    assert work.count("capture") == 2
    assert len(launches) >= 60


@pytest.mark.parametrize("is_own", [True, False])
def test_a_training_loop_captures_its_child_once(is_own, work):
    def fit(self, optimiser, x, index):
        optimiser = optimiser or torch.optim.Adam(self.parameters())
        for _ in range(12):
            optimiser.zero_grad()
            self.conv(x, index).square().sum().backward()
            optimiser.step()
        return self.conv(x, index)

    def make():
        (model := type("Model", (nn.Module,), {"fit": fit})()).conv = pyg.GraphConv(4, 4)
        return model

    messages = both(make, lambda model: model.fit(None if is_own else torch.optim.Adam(model.parameters()), *inputs()))
    assert ["training loop" in x for x in messages] == [True]
    assert work.count("capture") == 2


def test_an_averaged_model_is_no_optimiser():
    assert_matches(torch.optim.swa_utils.AveragedModel(pyg.GraphConv(4, 4).double()), *inputs())


def test_a_loop_over_numpys_integers_is_no_loader():
    def forward(self, x, index):
        for _ in np.arange(3):
            x = gather_and_sum(x, index)
        return x

    assert_matches(Plain(forward), *inputs())


def test_a_dgl_loader_in_a_local_scope_with_an_error_handled():
    needs_dgl()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = dglnn.SAGEConv(4, 4, "mean")

        def infer(self, graph, x):
            sampler = dgl.dataloading.MultiLayerFullNeighborSampler(1)
            with graph.local_scope(), torch.no_grad():
                graph.ndata["h"], out = x * 2, torch.zeros(graph.num_nodes(), 4, dtype=x.dtype)
                for src, dst, (block,) in dgl.dataloading.DataLoader(graph, graph.nodes(), sampler, batch_size=7):
                    try:
                        graph.ndata["absent"]
                    except KeyError:
                        out[dst] = self.conv(block, graph.ndata["h"][src])
            return out, len(graph.ndata), torch.is_grad_enabled()

    assert len(both(Model, lambda model: model.infer(dgl.graph(tuple(inputs()[1]), num_nodes=20), randn(20, 4)))) == 1


def test_giving_up_inside_a_message_function_repeats_nothing():
    def forward(self, graph, x):
        def message(edges):
            self.drawn += [random.random() for _ in range(40)]
            return {"m": edges.src["h"] * 2}

        graph.ndata["h"] = x
        graph.update_all(message, gnnopt.function.sum("m", "y"))
        return graph.ndata["y"], len(self.drawn)

    both(lambda: Plain(forward, drawn=[]), lambda model: model(gnnopt.Graph(*inputs()[1], 20), randn(20, 4)))


def test_edges_that_are_handed_out_have_the_features_just_written():
    def unfollowed(edges):
        return {"m": locals()["edges"].src["h"] * 2}

    def forward(self, graph, x):
        graph.ndata["h"] = x.sin()
        graph.update_all(unfollowed, gnnopt.function.sum("m", "y"))
        return graph.ndata["y"]

    both(lambda: Plain(forward), lambda model: model(gnnopt.Graph(*inputs()[1], 20), randn(20, 4)))


def test_a_memory_kept_in_python_stops_being_captured(spent):
    def make():
        return tgn.TGNMemory(500, 2, 4, 4, tgn.IdentityMessage(2, 4, 4), tgn.LastAggregator())

    def use(memory):
        src, dst = torch.randint(500, (2, 100))
        state = memory.float()(torch.cat([src, dst]).unique())[0]
        memory.update_state(src, dst, torch.randperm(100), torch.randn(100, 2))
        memory.detach()
        return state

    both(make, use, calls=6)
    assert sum(spent) < 6 * LIMIT


def test_scikit_learn_is_one_opaque_call():
    linear = pytest.importorskip("sklearn.linear_model")

    def forward(self, x, index):
        h = gather_and_sum(x, index)
        return h * float(linear.Ridge().fit(h.detach().numpy(), np.arange(20)).intercept_)

    assert len(gnnopt.explain(Plain(forward), *inputs()).breaks) <= 4


def test_a_hook_that_is_put_on_and_taken_off_is_captured_once(work):
    def use(model):
        with model.conv.register_forward_hook(lambda module, args, result: result * 2):
            return model(*inputs()) + 1

    assert not both(lambda: Plain(lambda self, *args: self.conv(*args), conv=pyg.GraphConv(4, 4)), use, calls=20)
    assert work.count("capture") == 1


def test_changing_edge_types_get_the_cure():
    types = [("a", f"to{i}", "a") for i in range(5)]

    def use(model):
        return model({"a": randn(20, 4)}, {x: inputs()[1] for x in random.sample(types, 3)})["a"]

    messages = both(lambda: pyg.HeteroConv({x: pyg.SAGEConv(4, 4) for x in types}), use, calls=30)
    assert ["same keys" in x for x in messages] == [True]


def test_a_costly_capture_that_fixes_a_size_is_repeated_only_once_it_has_been_repaid(work, monkeypatch):
    monkeypatch.setattr("gnnopt.runtime.recordings.LIMIT", 10)
    model = Plain(lambda self, x, index: gather_and_sum(x, index) / len([0] * len(x)))
    compiled = gnnopt.compile(model, backend="reference")
    with pytest.warns(gnnopt.FallbackWarning, match="captured once.*turns of a loop"):
        for nodes in (10, 11, 12):
            assert_matches(model, *inputs(nodes), compiled=compiled)
    assert work.count("capture") == 1
    for nodes in (*[10] * 25, 11, 11):
        assert_matches(model, *inputs(nodes), compiled=compiled)
    assert work.count("capture") == 2


def test_in_python_children_keep_their_identity_and_can_be_copied():
    def forward(self, x, index):
        for _ in DataLoader([x], batch_size=None):
            assert self.conv is self.conv
            assert self.weights[self.conv] == 2
            self.best.append(copy.deepcopy(self.conv))
        return self.conv(x, index)

    conv = pyg.GraphConv(4, 4).double()
    model = Plain(forward, conv=conv, weights={conv: 2}, best=[])
    with pytest.warns(gnnopt.FallbackWarning, match="loader"):
        compiled = gnnopt.compile(model)
        compiled(*inputs()), compiled(*inputs())
    assert [type(x) for x in model.best] == [pyg.GraphConv] * 2


def test_a_list_of_one_length_and_a_tensor_of_tensors_leave_sizes_free(work):
    def forward(self, x, index):
        (h,) = gather_and_sum(x, index).split(torch.bincount(index[0, :1] * 0).mul(len(x)).tolist())
        return h * torch.tensor([x.sum(), x.mean()]).sum()

    compiled = gnnopt.compile(model := Plain(forward), strict=True)
    for nodes in (10, 11, 12):
        assert_matches(model, *inputs(nodes), compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.usefixtures("launch_by_launch")
def test_a_batch_of_one_graph_leaves_the_other_sizes_free(work, launches):
    def forward(self, x, index):
        sizes = torch.bincount(torch.zeros(len(x), dtype=torch.long))
        return [gather_and_sum(x, index) * size for size in sizes]

    compiled = gnnopt.compile(model := Plain(forward), strict=True)
    for nodes in (10, 11, 12):
        assert_matches(model, *inputs(nodes), compiled=compiled)
    assert work.count("capture") == 1
    assert launches


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_capture_frees_the_steps_from_a_constant_buffer(dtype):
    def forward(self, x, index):
        table = self.table.double()
        for _ in range(30):
            table = table / table.sum(0)
        return gather_and_sum(x * (table @ self.weight).mean(0), index)

    model = Plain(forward, weight=nn.Parameter(randn(300, 4)))
    model.register_buffer("table", torch.randint(1, 9, (300, 300), dtype=dtype))
    with torch.profiler.profile(profile_memory=True) as run, torch.no_grad():
        gnnopt.compile(model, backend="reference")(*inputs())
    events = sorted((x.start_ns(), x.nbytes()) for x in run.profiler.kineto_results.events() if x.name() == "[memory]")
    assert torch.tensor([size for _, size in events]).cumsum(0).max() < 8 * 300 * 300 * 8


def test_eval_inside_a_call_takes_guards_in_proportion_and_still_sees_a_shared_module(monkeypatch):
    def forward(self, x, index):
        self.first.eval()
        return gather_and_sum(self.second(self.first(x)), index)

    counts, checks = [], reads.Log.checks
    monkeypatch.setattr(reads.Log, "checks", lambda log: (counts.append(len(log.steps)), checks(log))[1])
    model = Plain(forward, first=nn.Sequential(*(nn.Dropout(1.0) for _ in range(100))), second=nn.Dropout(1.0))
    compiled, given = gnnopt.compile(model, strict=True), inputs()
    assert not compiled(*given).any() and max(counts) < 60 * 100
    model.train().second = model.first[50]
    assert_close([compiled(*given)], [gather_and_sum(*given)])
