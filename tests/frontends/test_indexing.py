"""PyG and plain torch."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import Plain, assert_close, assert_falls_back, assert_matches, gather_and_sum, randn, results
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import dropout_edge, to_dense_adj, to_dense_batch

import gnnopt
from gnnopt.graph import structure
from gnnopt.kernels.cpu import edges as native
from gnnopt.kernels.cpu.calls import CpuLauncher


def edges(nodes=20, count=90):
    return torch.randint(max(nodes, 1), (2, count))


def spread(index, like):
    return index.view(-1, 1).expand_as(like)


@pytest.fixture
def sorts(monkeypatch):
    """Grows each time that edges are grouped."""
    done, group = [], native.adjacency
    monkeypatch.setattr(native, "adjacency", lambda *args: (done.append(1), group(*args))[1])
    return done


GATHERS = [lambda x, i: x[i], lambda x, i: x.index_select(-2, i), lambda x, i: x.gather(0, i[:, None].repeat(1, 3))]
SCATTERS = {
    "index_add": lambda x, i, m: torch.zeros_like(x).index_add(0, i, m),
    "onto_features": lambda x, i, m: x.clone().index_add_(0, i, m),
    "scatter_add": lambda x, i, m: x.new_ones(x.shape).scatter_add_(0, spread(i, m), m),
    "index_put": lambda x, i, m: torch.zeros_like(x).index_put((i,), m, accumulate=True),
    **{
        f"{reduce} from {start}, {include}": lambda x, i, m, r=reduce, s=start, include=include: (
            x * 2 if s is None else torch.full_like(x, s)
        ).scatter_reduce(0, spread(i, m), m, r, include_self=include)
        for reduce, starts in {"mean": [0, None], "amax": [0, -math.inf], "amin": [0, 0.5]}.items()
        for start in starts
        for include in (False, True)
    },
}


@pytest.mark.parametrize("name", SCATTERS)
def test_each_spelling_with_ties_and_isolated_nodes(name):
    gather = GATHERS[len(name) % 3]
    model = Plain(lambda self, x, index: SCATTERS[name](x, index[1], gather(x, index[0]) * gather(x, index[1])))
    x = torch.randint(-2, 3, (20, 3)).double().requires_grad_()
    assert_matches(model, x, edges(18))
    assert gnnopt.explain(model, x, edges(18)).kernels


def test_torchs_maximum_passes_nan_on():
    x, index = randn(20, 3).detach(), edges(count=3000)
    index[1, :1500], x[7, 1] = 0, torch.nan
    assert_matches(pyg.SimpleConv("max"), x, index)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_bipartite_in_either_flow(flow, work):
    class Gate(pyg.MessagePassing):
        def forward(self, x, index):
            return self.propagate(index, x=x)

        def message(self, x_i, x_j):
            return x_j * (x_i - x_j).sigmoid()

    model = Gate("mean", flow=flow)
    compiled = gnnopt.compile(model, strict=True)
    for sources, targets in [(20, 7), (9, 30), (4, 4)]:
        # In the other flow, PyG itself needs as many of one as of the other.
        targets = targets if flow == "source_to_target" else sources
        index = torch.stack([torch.randint(sources, (50,)), torch.randint(targets, (50,))])
        assert_matches(model, (randn(sources, 3), randn(targets, 3)), index, compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize("build", [pyg.GCNConv, pyg.GATv2Conv, pyg.SAGEConv])
def test_two_hundred_sizes_compile_once(build, work):
    model = build(4, 3).double()
    compiled = assert_matches(model, randn(20, 4), edges())
    work.clear()
    for nodes, count in [(0, 0), (1, 0), (1, 3), (4, 4), (5, 1), (2, 2), *torch.randint(2, 50, (194, 2)).tolist()]:
        assert_matches(model, randn(nodes, 4), edges(nodes, count), compiled=compiled)
    assert not work


@pytest.mark.parametrize(("nodes", "count"), [(0, 0), (1, 0), (1, 1), (6, 0), (6, 1)])
def test_the_first_call_may_be_tiny(nodes, count):
    model = pyg.GATConv(4, 3).double()
    compiled = assert_matches(model, randn(nodes, 4), edges(nodes, count))
    assert_matches(model, randn(20, 4), edges(), compiled=compiled)


def two_layers():
    return Plain(lambda self, x, i: self.b(self.a(x, i).relu(), i), a=pyg.GCNConv(4, 4), b=pyg.GCNConv(4, 2))


@pytest.mark.usefixtures("launch_by_launch")
def test_derived_structure_is_built_once_for_all_layers_and_calls(sorts):
    model, x, index = two_layers(), randn(20, 4), edges()
    index[:, :9] = 3
    compiled = assert_matches(model, x, index)
    assert_matches(model, x, index[:], compiled=compiled)
    assert len(sorts) == 2


@pytest.mark.parametrize("edit", [lambda i: i.copy_(edges()), lambda i: i.data.fill_(1), lambda i: i.numpy().fill(2)])
@pytest.mark.parametrize("inference", [False, True])
def test_edits_in_place_are_seen(edit, inference):
    model = two_layers()
    with torch.inference_mode(inference):
        x, index, compiled = randn(20, 4), edges(), gnnopt.compile(model, strict=True)
        compiled(x, index)
        edit(index)
        assert_close([compiled(x, index)], [model(x, index)])


def test_no_dead_graph_is_kept(monkeypatch):
    made, make = [], structure.Structure.__init__
    monkeypatch.setattr(
        structure.Structure, "__init__", lambda self, *a: (made.append(weakref.ref(self)), make(self, *a))[1]
    )
    compiled, index = gnnopt.compile(two_layers(), strict=True), edges()
    compiled(randn(20, 4), index).sum().backward()
    assert made[0]() is not None
    del index
    gc.collect()
    assert [reference() for reference in made] == [None]


def test_id_types_and_layouts_give_the_same_bits():
    compiled, x, index = gnnopt.compile(two_layers(), strict=True), randn(20, 4), edges()
    for other in (index.int(), index.T.contiguous().T, index.repeat_interleave(2, 1)[:, ::2]):
        assert torch.equal(compiled(x, other), compiled(x, index))


@pytest.mark.parametrize("bad", [20, -1])
@pytest.mark.parametrize("build", [pyg.GCNConv, pyg.SAGEConv])
def test_an_id_out_of_range(bad, build):
    compiled, index = gnnopt.compile(build(4, 2).double(), strict=True), edges()
    compiled(randn(20, 4), index)
    index[:, 5] = torch.tensor([bad, 1])
    with pytest.raises(IndexError, match=f"{bad}.*20 nodes"):
        compiled(randn(20, 4), index)


def test_negative_ids_count_from_the_end_where_torch_lets_them():
    model = Plain(lambda self, x, i: torch.zeros_like(x).index_put((i[1],), x[i[0]], accumulate=True))
    compiled = assert_matches(model, randn(20, 3), edges())
    assert_matches(model, randn(20, 3), edges() - 10, compiled=compiled)


def test_attention_weights_and_their_index_are_the_callers_own():
    model = Plain(lambda self, x, i: self.conv(x, i, return_attention_weights=True), conv=pyg.GATConv(4, 2, 2))
    x, index = randn(20, 4), edges()
    compiled = assert_matches(model, x, index)
    compiled(x, index)[1][0].zero_()
    assert_matches(model, x, index, compiled=compiled)


def test_cached_and_lazy_layers():
    x, index = randn(20, 4), edges()
    for model in (pyg.GCNConv(4, 2, cached=True).double(), pyg.SAGEConv(-1, 2).double()):
        compiled = gnnopt.compile(model, strict=True)
        first = compiled(x, index)
        assert_close([first], [copy.deepcopy(model)(x, index)])
        assert_matches(model, x, edges(), compiled=compiled)


def test_batches_of_graphs_with_pooling_compile_once(work):
    def forward(self, data):
        x = self.conv(data.x, data.edge_index)
        return pyg.global_mean_pool(x, data.batch) + pyg.global_max_pool(x, data.batch)

    model = Plain(forward, conv=pyg.GINConv(nn.Linear(3, 3)))
    compiled = gnnopt.compile(model, strict=True)
    for first in (3, 4, 7, 2):
        work.clear()
        batch = Batch.from_data_list([Data(randn(n, 3).detach(), edges(n, 9)) for n in range(first, first + 4)])
        assert_matches(model, batch, compiled=compiled)
    assert not work


def test_a_size_that_is_passed_in_becomes_symbolic(work):
    model = Plain(lambda self, x, i, n: self.conv((x, x[:n]), i, size=(len(x), n)), conv=pyg.SAGEConv(3, 2))
    compiled = gnnopt.compile(model, strict=True)
    for targets in (5, 6, 7, 9, 12):
        work.clear()
        assert_matches(model, randn(20, 3), edges(targets), targets, compiled=compiled)
    assert not work


def test_edges_dropped_at_random_between_two_compiled_layers():
    def forward(self, x, index, batch):
        x = self.a(x, index).relu()
        return pyg.global_mean_pool(self.b(x, dropout_edge(index, 0.5)[0]), batch)

    model = Plain(forward, a=pyg.GATConv(4, 4), b=pyg.GCNConv(4, 2))
    args = randn(20, 4), edges(), torch.arange(20) // 7
    assert_matches(model, *args, compiled=assert_matches(model, *args))
    assert sum(k.direction == "forward" and k.walks == "CSR" for k in gnnopt.explain(model, *args).kernels) == 3


def test_nearest_neighbours_found_in_forward(work):
    def forward(self, x):
        for conv in (self.a, self.b):
            nearest = torch.cdist(x, x).topk(3, largest=False).indices.flatten()
            x = conv(x, torch.stack([nearest, torch.arange(x.shape[0]).repeat_interleave(3)]))
        return x

    model = Plain(forward, a=pyg.EdgeConv(nn.Linear(6, 5)), b=pyg.EdgeConv(nn.Linear(10, 2)))
    compiled = assert_matches(model, randn(20, 3))
    assert_matches(model, randn(20, 3), compiled=compiled)
    assert work.count("capture") == 1
    assert not [x for x in gnnopt.explain(model, randn(20, 3)).materialised if x.shape]


def test_a_graph_and_embeddings_that_the_model_holds():
    def forward(self, pairs):
        x = self.conv(self.table.weight, self.index, self.weight.sigmoid())
        return (x[pairs[0]] * x[pairs[1]]).sum(-1)

    model = Plain(forward, conv=pyg.GraphConv(20, 20), table=nn.Embedding(20, 20), weight=(90,))
    model.register_buffer("index", edges())
    assert_matches(model, edges(count=20))
    report = gnnopt.explain(model, edges(count=33))
    assert sum(kernel.direction == "forward" and kernel.sweeps > 0 for kernel in report.kernels) == 2
    assert report.saved and not [x for x in report.saved + report.materialised if x.domain.value == "edge" and x.shape]


def test_a_reduction_with_no_kernel_is_reported():
    assert_falls_back(pyg.SimpleConv("mul"), randn(20, 3), edges(), match="not a sum, mean, max or min")


def test_an_assertion_on_features_is_checked_at_each_call():
    def forward(self, x, index):
        if not (x < 50).all():
            raise AssertionError("too large")
        if x.isnan().any().item():
            raise ValueError("not a number")
        return self.conv(x, index)

    compiled = assert_matches(Plain(forward, conv=pyg.SAGEConv(3, 2)), randn(20, 3), edges())
    with pytest.raises(AssertionError, match="too large"):
        compiled(randn(20, 3) + 99, edges())


def test_a_size_passes_for_an_int(work):
    def forward(self, x, index):
        size = x.shape[0]
        return self.conv(x, index) * (2 if isinstance(size, int) else 3)

    model = Plain(forward, conv=pyg.SAGEConv(3, 2))
    compiled = assert_matches(model, randn(20, 3), edges())
    assert_matches(model, randn(31, 3), edges(), compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("build", [pyg.GCNConv, pyg.GATv2Conv])
@pytest.mark.slow
@pytest.mark.usefixtures("launch_by_launch")
def test_as_a_backend_of_torch_compile(build, dynamic, monkeypatch):
    torch.compiler.reset()
    model = build(4, 3).double()
    compiled, launches, launch = torch.compile(model, backend="gnnopt", dynamic=dynamic), [], CpuLauncher.call
    monkeypatch.setattr(CpuLauncher, "call", lambda *args: (launches.append(1), launch(*args))[1])
    for nodes in (20, 31):
        args = randn(nodes, 4), edges(nodes, 4 * nodes)
        launches.clear()
        assert_close(results(model, args, compiled), results(model, args))
        assert len(launches) >= 2, "forward and backward must each run a generated kernel"


def test_ids_that_are_made_from_an_earlier_poolings_result():
    model = Plain(lambda self, x: self.second(self.first(x).sin()), first=pyg.GraphNorm(3), second=pyg.GraphNorm(3))
    assert_matches(model, randn(9, 3), backend="reference")


@pytest.mark.parametrize("weights", ["none", "given", "gathered"])
def test_a_dense_adjacency_is_filled_with_no_graph_of_its_cells(weights, monkeypatch):
    def forward(self, x, index, batch, given):
        found = {"none": None, "given": given, "gathered": (x[index[0]] * x[index[1]]).sum(1)}[weights]
        h = to_dense_batch(gather_and_sum(x, index), batch)[0]
        return to_dense_adj(index, batch, found).to(x.dtype) @ h * torch.tensor([[2.0, 3.0]])

    counts, start = [], structure.Structure.__init__
    monkeypatch.setattr(structure.Structure, "__init__", lambda *args: (counts.extend(args[3:]), start(*args))[1])
    compiled = gnnopt.compile(model := Plain(forward), strict=True)
    for size in (40, 50, 3):
        batch, index = torch.arange(4).repeat_interleave(size), torch.randint(size, (2, 200))
        index += torch.randint(4, (200,)) * size
        assert_matches(model, randn(4 * size, 2), index, batch, randn(200), compiled=compiled)
    assert 0 < max(counts) <= 200
