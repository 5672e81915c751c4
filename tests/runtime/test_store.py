"""Plans on disk: another compiler, or another process, checks their guards and runs."""

import copy
import os
import sys

import pytest
import torch
from helpers import Plain, assert_matches, gather_and_sum, output_of, randn, results, start_python
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_geometric import nn as pyg

import gnnopt
from gnnopt import disk
from gnnopt.kernels.cpu import cache, launch
from gnnopt.runtime.module import compiler_of


@pytest.fixture
def captures(tmp_path, monkeypatch, work):
    """Gives the captures since it was last asked. Kernels stay loaded, so the cache holds little but plans."""
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path))

    def count():
        found, work[:] = work.count("capture"), []
        return found

    return count


def inputs(nodes=30, edges=200):
    return randn(nodes, 8), torch.randint(nodes, (2, edges))


def wide_mlp(self, x, index):
    return torch.zeros_like(x).index_add(0, index[1], self.mlp(x[index[0]] * x[index[1]]))


def gather_and_sum_typed(x: torch.Tensor, index: torch.Tensor):
    return torch.zeros_like(x).index_add(0, index[1], x[index[0]])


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
    "a checkpoint": lambda: Plain(lambda self, *args: checkpoint(gather_and_sum, *args, use_reentrant=False)),
    "a scripted function": lambda: Plain(lambda self, *args: self.f(*args), f=torch.jit.script(gather_and_sum_typed)),
    "writes": lambda: Plain(
        lambda self, x, index: self.seen.append({"h": (h := gather_and_sum(x, index)).shape, 1: lambda: x}) or h,
        seen=[],
    ),
    "singletons": lambda: Plain(
        lambda self, *args: self.seen.append([NotImplemented, ...]) or gather_and_sum(*args), seen=[]
    ),
    "a break": lambda: Plain(
        lambda self, x, index: gather_and_sum((h := gather_and_sum(x, index)) * (h.sum().item() > -1e9), index)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_plan_gives_the_same_bits_with_no_printing_and_takes_other_graphs(name, captures, monkeypatch):
    model, args, found = MODELS[name](), inputs(), []
    for is_stored in (False, True):
        with monkeypatch.context() as patch:
            if is_stored:
                patch.setattr(launch, "print_kernel", None)
            compiled = gnnopt.compile(twin := copy.deepcopy(model) if "script" not in name else model, strict=True)
            torch.manual_seed(0)
            found.append([*results(compiled, args), *twin.buffers()])
        assert bool(captures()) != is_stored
    assert all(map(torch.equal, *found))
    assert_matches(twin, *inputs(70, 500), compiled=compiled)
    assert not captures()
    assert_matches(twin, *inputs(70, 0), compiled=compiled)


@pytest.mark.parametrize("sizes", [(30, 0), (1, 1)])
def test_a_graph_too_small_for_kernels_gives_the_same_bits_from_a_stored_plan(sizes, captures):
    model, (x, index) = pyg.GAT(8, 64, 2, act="gelu", norm="layer_norm"), inputs(*sizes)
    args, found = (x.detach().float().requires_grad_(), index), []
    model.convs[0].add_self_loops = model.convs[1].add_self_loops = False
    for is_stored in (False, True):
        torch.manual_seed(0)
        found.append(results(gnnopt.compile(model, strict=True), args))
        assert bool(captures()) != is_stored
    assert all(map(torch.equal, *found))


def scaled(factor=2.0, literal=(1.0, 2.0), side=0):
    def forward(self, x, index):
        message = x[index[side]] * factor * torch.tensor(literal * 4, dtype=x.dtype)
        return torch.zeros_like(x).index_add(0, index[1 - side], message)

    return Plain(forward)


@pytest.mark.parametrize("change", [{"factor": 3.0}, {"factor": -2.0}, {"literal": (1.0, 3.0)}, {"side": 1}])
def test_a_model_that_differs_is_not_mistaken_for_it(change, captures):
    assert_matches(scaled(), *inputs())
    assert_matches(scaled(**change), *inputs())
    assert captures() == 2


def test_sizes_count_within_a_factor_of_two_and_so_do_the_passes_asked_for(captures):
    calls = [(inputs(30, 200), None), (inputs(35, 290), None), (inputs(30, 900), None), (inputs(), ["fuse"])]
    assert [(assert_matches(scaled(), *args, passes=names), captures())[1] for args, names in calls] == [1, 0, 1, 1]


def test_a_branch_after_a_stored_plan_is_captured_from_there_and_stored(captures):
    def forward(self, x, index):
        self.log.append("before")
        h = gather_and_sum(x * self.scale, index)
        return gather_and_sum(h.sin() if (h.sum() * 0 + self.sign).item() > 0 else h.cos(), index)

    for sign, expected in [(1, 1), (-1, 1), (1, 0), (-1, 0)]:
        model = Plain(forward, log=[], scale=(8,), sign=torch.tensor(sign))
        assert_matches(model, *inputs())
        assert (captures(), model.log) == (expected, ["before"] * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_plan_is_found_in_the_mode_that_it_was_made_in(mode, captures):
    model, args = scaled(), inputs()
    for expected in (1, 0):
        with mode():
            torch.testing.assert_close(gnnopt.compile(model, strict=True)(*args), model(*args))
        assert captures() == expected


def test_tied_weights_are_told_from_separate_ones(captures):
    def forward(self, x, index):
        return gather_and_sum(x, index) * sum(weight.sum() for weight in self.parameters())

    tied, apart = (Plain(forward, a=(8,), b=(8,)) for _ in range(2))
    apart.c, tied.c = tied.a, tied.a
    for model in (apart, tied, apart):
        assert_matches(model, *inputs())


def test_a_weight_that_is_a_key_stays_the_live_one(captures):
    def forward(self, x, index):
        return sum(gather_and_sum(x * weight, index) * scale for weight, scale in {self.a: 2, self.b: 3}.items())

    for expected in (1, 0):
        assert_matches(Plain(forward, a=(8,), b=(8,)), *inputs())
        assert captures() == expected


def test_what_ran_eagerly_is_reported_again(captures):
    def forward(self, x, index):
        return torch.ones_like(x).index_reduce(0, index[1], x[index[0]], "prod")

    for expected in (1, 0):
        with pytest.warns(gnnopt.FallbackWarning, match="not a sum"):
            gnnopt.compile(Plain(forward))(*inputs())
        assert captures() == expected


def test_whatever_is_damaged_or_gone_is_made_again(captures, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    assert_matches(scaled(), *inputs())
    for number, path in enumerate(disk.entries()):
        if path.suffix == disk.PLAN:
            path.write_bytes(path.read_bytes()[:-40]) if number % 2 else path.unlink()
            assert_matches(scaled(), *inputs())
    for path in (x for x in disk.entries() if x.suffix == disk.KERNEL):
        path.unlink()
    cache._loaded.clear(), captures()
    assert_matches(scaled(), *inputs())
    assert not captures()
    assert gnnopt.explain(scaled(), *inputs()).kernels


@pytest.mark.slow
def test_another_process_finds_it_unless_the_model_or_its_library_was_edited(tmp_path):
    source = f"""
        import logging, torch, gnnopt, helpers
        from torch_geometric.nn import GIN, GATConv
        sys.path.insert(0, {str(tmp_path)!r})
        sys.dont_write_bytecode = True
        import model
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("gnnopt").setLevel(logging.INFO)
        layers = helpers.Plain(model.forward, first=GIN(8, 8, 2, norm="batch_norm"), second=GATConv(8, 8))
        helpers.assert_matches(layers, helpers.randn(30, 8), torch.randint(30, (2, 200)))
    """
    model = """def forward(self, x, index):
        import library, torch
        return self.second(torch.ops.aten.sin(library.scaled(self.first(x, index))), index) * {}"""
    library = "import torch\nFACTOR = {}\ndef scaled(x):\n    return x.{}() * FACTOR\n{}"
    patch = "torch.nn.functional.leaky_relu = lambda x, *args: x.tanh()"
    versions = [(1, 2, "sin", ""), (1, 2, "sin", ""), (3, 2, "sin", ""), (1, 4, "sin", ""), (1, 2, "cos", "")]
    captured = []
    for seed, (factor, *parts) in enumerate([*versions, (1, 2, "sin", patch), versions[0]]):
        (tmp_path / "model.py").write_text(model.format(factor))
        (tmp_path / "library.py").write_text(library.format(*parts))
        settings = {"GNNOPT_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": str(seed)}
        captured.append("capturing" in output_of(start_python(source, env=os.environ | settings)))
    assert captured == [True, False, True, True, True, True, False]


@pytest.mark.slow
def test_a_set_of_names_is_walked_in_each_processs_own_order(tmp_path):
    source = """
        import torch, helpers
        def forward(self, x, index):
            return torch.cat([helpers.gather_and_sum(x, index) * ord(name) for name in set("abcdef")])
        helpers.assert_matches(helpers.Plain(forward), helpers.randn(30, 8), torch.randint(30, (2, 200)))
        print("equal")
    """
    for seed in "12":
        settings = {"GNNOPT_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        assert output_of(start_python(source, env=os.environ | settings)).split() == ["equal"]


@pytest.mark.parametrize("passes_messages", [False, True])
def test_a_method_that_only_walks_a_set_of_results_leaves_a_plan_that_any_process_can_use(captures, passes_messages):
    class Model(nn.Module):
        def forward(self, x, index):
            return {"sum": (h := gather_and_sum(x, index)), "square": h * h}

        def predict(self, x, index):
            found, results = {}, self.forward(x.tanh(), index)
            for name in {"sum", "square"} & results.keys():
                found[name] = gather_and_sum(results[name], index) if passes_messages else 2 * results[name]
            return found

    def guards_a_hash(compiled):
        recordings = compiler_of(compiled).recordings
        plans = [x for f in (model.predict, model.forward) for some in recordings(f).roots.values() for x in some]
        assert sum(x.passes_messages for x in plans) == 1
        return any(y is hash for x in plans for step in x.checks.steps for y in step.term.operands)

    model, args = Model(), inputs()
    for count in (2 - passes_messages, 0):
        found, expected = (compiled := gnnopt.compile(model, strict=True)).predict(*args), model.predict(*args)
        torch.testing.assert_close(list(found.values()), list(expected.values()))
        assert captures() == count and guards_a_hash(compiled) == passes_messages


def test_a_function_left_to_python_stays_there_with_its_warning_until_the_script_changes(
    captures, tmp_path, monkeypatch
):
    class Driver(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GraphConv(8, 8).double()

        def forward(self, x, index):
            for (batch,) in DataLoader([x, x]):
                x = x + self.conv(batch, index)
            return x

    def run():
        torch.manual_seed(0)
        with pytest.warns(gnnopt.FallbackWarning, match="compiled one by one"):
            assert_matches(Driver(), *inputs(), strict=False)
        return captures()

    (script := tmp_path / "train.py").write_text("")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    assert run() and not run()
    script.write_text("# mended")
    assert run()
