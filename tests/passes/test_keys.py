"""Any index is a graph."""

import pytest
import torch
from helpers import Plain, assert_close, assert_matches, assert_matches_on_triton, randn, results
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter

import gnnopt
from gnnopt import Domain


def total(messages, index, like):
    return torch.zeros_like(like).index_add(0, index[1], messages)


def arguments(nodes=30, edges=1200, kinds=5):
    """The first type has enough edges to be a hub."""
    kind = torch.randint(kinds, (edges,)) * (torch.rand(edges) < 0.1)
    return randn(nodes, 6), torch.randint(nodes, (2, edges)), kind, torch.randint(3, (nodes,)).sort().values


PROGRAMS = {
    "an edge type": lambda self, x, index, kind, batch: total(x[index[0]] * self.table[kind], index, x),
    "an embedding": lambda self, x, index, kind, batch: total((x[index[0]] + self.embedding(kind)).relu(), index, x),
    "four tables": lambda self, x, index, kind, batch: total(
        sum((x[index[0]] * self.table[(kind + i) % 5]).sin() for i in range(4)), index, x
    ),
    "a graph's row for each edge": lambda self, x, index, kind, batch: total(
        (x[index[0]] * pyg.global_add_pool(x, batch)[batch[index[0]]]).tanh() * x[index[1]], index, x
    ),
    "a batch vector": lambda self, x, index, kind, batch: total((x * self.table[batch]).sin()[index[0]], index, x),
    "types that features decide": lambda self, x, index, kind, batch: total(
        x[index[0]] * self.table[(x[index[0]] - x[index[1]]).norm(dim=1).clamp(max=4).long()], index, x
    ),
}


def model_of(function):
    return Plain(function, table=(5, 6), embedding=nn.Embedding(5, 6), fc=nn.Linear(6, 6))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.usefixtures("kernels_at_any_size")
def test_lookups_match_eager_and_are_not_captured_again(name, work):
    model = model_of(PROGRAMS[name])
    compiled = assert_matches(model, *arguments())
    work.clear()
    assert_matches(model, *arguments(50, 90), compiled=compiled)
    assert not work


@pytest.mark.parametrize("name", list(PROGRAMS)[:2])
def test_a_type_is_fused_like_a_node(name):
    report = gnnopt.explain(model_of(PROGRAMS[name]), *arguments())
    assert not report.materialised and not any(x.domain is Domain.EDGE for x in report.saved)
    assert [x.walks for x in report.kernels] == ["CSR", "CSC", "a table's rows"]
    assert_matches_on_triton(model_of(PROGRAMS[name]), *arguments(edges=200))


def test_batched_gradients_that_need_a_degree_and_a_table():
    def forward(self, x, index, kind, batch):
        return scatter(x[index[0]] * self.table[kind], index[1], dim_size=len(x), reduce="max").sin()

    model, args, seeds = model_of(forward), arguments(), randn(2, 30, 6).detach()
    both = gnnopt.compile(model, strict=True), model
    assert_close(*(torch.autograd.grad(f(*args), [args[0], model.table], seeds, is_grads_batched=True) for f in both))


def test_a_tables_gradient_repeats_on_any_number_of_threads():
    compiled, (x, *ids) = gnnopt.compile(model_of(PROGRAMS["an edge type"]).float()), arguments(edges=20_000)
    before, found = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(compiled, (x.float(), *ids))[2])
    torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize(("rows", "is_hoisted"), [(5, True), (5000, False)])
def test_a_function_of_a_table_is_computed_on_the_table_unless_that_is_larger(rows, is_hoisted):
    def forward(self, x, index, kind, batch):
        return total(x[index[0]] * self.fc(self.table[kind]).tanh(), index, x)

    model = Plain(forward, table=(rows, 6), fc=nn.Linear(6, 6))
    assert_matches(model, *arguments())
    assert (gnnopt.explain(model, *arguments()).edge_work == 12) == is_hoisted


def test_a_row_that_no_edge_names_spoils_no_gradient():
    model = model_of(lambda self, x, index, kind, batch: total(x[index[0]] * self.table[kind].log(), index, x))
    model.table.data.abs_()[4] = 0
    assert_matches(model, *arguments(kinds=4))


@pytest.mark.parametrize("name", ["an embedding", "a batch vector"])
@pytest.mark.usefixtures("kernels_at_any_size")
def test_an_id_out_of_range_is_named(name):
    compiled, (x, index, kind, batch) = assert_matches(model_of(PROGRAMS[name]), *arguments()), arguments()
    kind[3] = batch[3] = 7
    with pytest.raises(IndexError, match="7 is out of range for a size of 5"):
        compiled(x, index, kind, batch)
