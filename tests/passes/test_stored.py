import copy
import os

import pytest
import torch
from helpers import Plain, assert_matches, gather_and_sum, output_of, randn, results, start_python
from torch import nn
from torch_geometric import nn as pyg

import gnnopt
from gnnopt import disk, passes


@pytest.fixture
def optimised(tmp_path, monkeypatch):
    """Grows by one for each program that is fused. Kernels stay loaded, so the cache holds little but programs."""
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("gnnopt.passes.stored.MIN_NODES", 0)
    done, fold = [], passes.fold
    monkeypatch.setattr(passes, "fold", lambda program: (done.append(program), fold(program))[1])
    return done


def inputs(nodes=30, edges=200):
    return randn(nodes, 8), torch.randint(nodes, (2, edges))


def wide_mlp(self, x, index):
    return torch.zeros_like(x).index_add(0, index[1], self.mlp(x[index[0]] * x[index[1]]))


MODELS = {
    "derived values": lambda: pyg.GCNConv(8, 4).double(),
    "softmax and dropout": lambda: Plain(
        lambda self, x, index: self.conv(nn.functional.dropout(x), index), conv=pyg.GATConv(8, 4, heads=2)
    ),
    "statistics": lambda: Plain(lambda self, x, index: self.norm(gather_and_sum(x, index)), norm=nn.BatchNorm1d(8)),
    "relations": lambda: Plain(
        lambda self, x, index: self.conv(x, index, index.sum(0) % 5), conv=pyg.RGCNConv(8, 32, 5)
    ),
    "subgraphs": lambda: Plain(wide_mlp, mlp=nn.Sequential(nn.Linear(8, 9000), nn.Tanh(), nn.Linear(9000, 8))),
    "two stretches": lambda: Plain(
        lambda self, x, index: gather_and_sum((h := gather_and_sum(x, index)) * (h.sum().item() > -1e9), index)
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_stored_program_gives_the_same_bits_and_takes_other_graphs(name, optimised):
    model, args, found = MODELS[name](), inputs(), []
    for is_stored in (False, True):
        optimised.clear()
        compiled = gnnopt.compile(twin := copy.deepcopy(model), strict=True)
        torch.manual_seed(0)
        found.append([*results(compiled, args), *twin.buffers()])
        assert bool(optimised) != is_stored
    assert all(map(torch.equal, *found))
    assert_matches(twin, *inputs(70, 500), compiled=compiled)
    assert_matches(twin, *inputs(70, 0), compiled=compiled)


def scaled(factor=2.0, literal=(1.0, 2.0), side=0):
    def forward(self, x, index):
        message = x[index[side]] * factor * torch.tensor(literal * 4, dtype=x.dtype)
        return torch.zeros_like(x).index_add(0, index[1 - side], message)

    return Plain(forward)


@pytest.mark.parametrize("change", [{"factor": 3.0}, {"factor": -2.0}, {"literal": (1.0, 3.0)}, {"side": 1}])
def test_a_program_that_differs_is_not_mistaken_for_it(change, optimised):
    assert_matches(scaled(), *inputs())
    assert_matches(scaled(**change), *inputs())
    assert len(optimised) == 2


def test_sizes_count_to_the_nearest_power_of_two_and_so_do_the_passes_asked_for(optimised):
    counts = []
    for args, names in [
        (inputs(30, 200), None),
        (inputs(35, 290), None),
        (inputs(30, 900), None),
        (inputs(), ["fuse"]),
    ]:
        assert_matches(scaled(), *args, passes=names)
        counts.append(len(optimised))
    assert counts == [1, 1, 2, 3]


def test_a_damaged_entry_is_made_again_and_explain_needs_none(optimised):
    assert_matches(scaled(), *inputs())
    (path,) = [path for path in disk.entries() if path.suffix == disk.PROGRAM]
    path.write_bytes(path.read_bytes()[:-40])
    for _ in range(2):
        assert_matches(scaled(), *inputs())
    assert len(optimised) == 2
    assert gnnopt.explain(scaled(), *inputs()).kernels


@pytest.mark.slow
def test_another_process_finds_it(tmp_path):
    source = """
        import logging, torch, gnnopt, helpers
        from torch_geometric.nn import GIN
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("gnnopt").setLevel(logging.DEBUG)
        model = GIN(8, 8, 4, norm="batch_norm").double()
        helpers.assert_matches(model, helpers.randn(30, 8), torch.randint(30, (2, 200)))
    """
    logs = [
        output_of(start_python(source, env=os.environ | {"GNNOPT_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}))
        for seed in "12"
    ]
    assert [("program cache hit" in log, "fuse took" in log) for log in logs] == [(False, True), (True, False)]
