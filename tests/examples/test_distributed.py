import subprocess
import sys

import pytest
import torch
from helpers import ROOT, needs_dgl, output_of, start_python

EXAMPLE = ROOT / "examples" / "distributed.py"


@pytest.mark.slow
def test_two_ranks_reach_the_weights_of_one_eager_process(tmp_path):
    needs_dgl()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    commands = {"two": [*launcher, "--nproc-per-node", "2", EXAMPLE], "one": [sys.executable, EXAMPLE, "--eager"]}
    for name, command in commands.items():
        subprocess.run([*command, "--steps", "6", "--save", tmp_path / name], check=True, timeout=300)
    torch.testing.assert_close(torch.load(tmp_path / "two"), torch.load(tmp_path / "one"), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_rank_with_an_empty_relation_does_not_hang(tmp_path):
    needs_dgl()
    source = """
        import copy, datetime, torch, gnnopt
        import torch.distributed as dist
        from helpers import dgl, dglnn
        rank = {rank}
        limit = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", "file://{store}", rank=rank, world_size=2, timeout=limit)
        torch.manual_seed(0)
        layers = {{name: dglnn.GATConv(4, 2, 2, allow_zero_in_degree=True) for name in "rs"}}
        eager = dglnn.HeteroGraphConv(layers).double()
        compiled = gnnopt.compile(copy.deepcopy(eager), strict=True)
        wrapped = [torch.nn.parallel.DistributedDataParallel(model) for model in (compiled, eager)]
        torch.manual_seed(rank)
        for edges in (9, 9 * rank, 9):
            ends = {{("a", "r", "b"): torch.randint(5, (2, edges)), ("b", "s", "b"): torch.randint(5, (2, 12))}}
            graph = dgl.heterograph({{name: tuple(ids) for name, ids in ends.items()}}, {{"a": 5, "b": 5}})
            x = {{name: torch.randn(5, 4, dtype=torch.float64) for name in "ab"}}
            for model in wrapped:
                model(graph, x)["b"].square().sum().backward()
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in wrapped))
        print("same")
    """
    ranks = [start_python(source.format(rank=rank, store=tmp_path / "store")) for rank in range(2)]
    assert [output_of(process).strip() for process in ranks] == ["same"] * 2
