"""A training step on a graph that is split among ranks, each a process of one thread on this machine.

    python benchmarks/sharded.py ../shared/data [--parts speed memory cuts] [--models mesh gat]

speed   Two ranks beside one process on the whole graph, in turns. The target is 1.7x.
memory  The largest peak of four ranks, as a share of one process's. The target is at most 0.35.
cuts    The halo on 2 to 64 ranks, and from it a projection to 64 ranks and a billion edges.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_geometric import nn as pyg
from workloads.inputs import Inputs
from workloads.physics import MeshNet

import gnnopt
from gnnopt.graph.structure import Structure
from gnnopt.profiling.memory import peak_tensor_bytes
from gnnopt.sharding import cutting

GRAPHS = {"mesh": "copter2", "gat": "road_fla"}
SPEED, MEMORY = 1.7, 0.35
PROJECTED_RANKS, PROJECTED_EDGES = 64, 10**9
SURFACE = {"mesh": 2 / 3, "gat": 1 / 2}
"""The power of a part's size at which its boundary grows, in a volume and on a map."""
CPU = torch.device("cpu")


def build(name: str, inputs: Inputs) -> tuple[nn.Module, list[Tensor], Tensor, int]:
    """The model, its features of nodes and perhaps of edges, the edges and the number of nodes."""
    torch.manual_seed(0)
    index, nodes = inputs.edges(GRAPHS[name])
    if name == "mesh":
        return MeshNet(), [torch.randn(nodes, 11), torch.randn(index.shape[1], 4)], index, nodes
    return pyg.GAT(64, 64, 3, 16, heads=4), [torch.randn(nodes, 64)], index, nodes


def step(model: nn.Module, *args: Any) -> None:
    model.zero_grad()
    model(*args).square().sum().backward()


def steps(name: str, inputs: Inputs) -> tuple[Callable[[], None], Callable[[], None]]:
    """One on the whole graph, and one on this rank's shard under DDP."""
    model, features, index, nodes = build(name, inputs)
    s, compiled = gnnopt.shard(index, num_nodes=nodes), gnnopt.compile(model, strict=True)
    own = [*(x[rows] for x, rows in zip(features, (s.nodes, s.edges), strict=False)), s.graph]
    whole = gnnopt.compile(build(name, inputs)[0], strict=True)
    # A forward pass captures, builds the step's kernels, and caches what the graph decides.
    compiled(*own)
    if not dist.get_rank():
        whole(*features, index)
    return partial(step, whole, *features, index), partial(step, nn.parallel.DistributedDataParallel(compiled), *own)


def gathered(x: Any) -> list[Any]:
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, x)
    return found


def seconds(function: Callable[[], None] | None) -> float:
    """Until the last rank is done. One that has nothing to do sleeps."""
    dist.barrier()
    start = time.perf_counter()
    if function:
        function()
    dist.barrier()
    return time.perf_counter() - start


def speed(name: str, inputs: Inputs, rounds: int) -> str:
    alone, together = steps(name, inputs)
    times = [(seconds(None if dist.get_rank() else alone), seconds(together)) for _ in range(rounds)]
    ratios = [one / two for one, two in times]
    one, two, ratio = map(statistics.median, (*zip(*times, strict=True), ratios))
    return (
        f"one process {one:.2f} s, two ranks {two:.2f} s: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{'met' if ratio >= SPEED else 'MISSED'}"
    )


def memory(name: str, inputs: Inputs, rounds: int) -> str:
    alone, together = steps(name, inputs)
    most, one = max(gathered(peak_tensor_bytes(together, CPU))), 1 if dist.get_rank() else peak_tensor_bytes(alone, CPU)
    return (
        f"one process {one / 2**20:,.0f} MiB, a rank of four {most / 2**20:,.0f} MiB: {most / one:.3f}, "
        f"{'met' if most / one <= MEMORY else 'MISSED'}"
    )


def row_bytes(name: str, inputs: Inputs, rounds: int) -> int:
    """That a step moves for each row of the halo, there and back. A small part of the graph shows it."""
    model, features, index, nodes = build(name, Inputs(inputs.data, min(inputs.scale, 0.02)))
    index[0, ::100] = torch.randint(nodes, index[0, ::100].shape)  # So that it has a halo.
    s = gnnopt.shard(index, num_nodes=nodes)
    own = [x[rows] for x, rows in zip(features, (s.nodes, s.edges), strict=False)]
    sent = sum(gathered(sum(x.bytes for x in gnnopt.explain(model, *own, s.graph).exchanges)))
    return 2 * sent // sum(gathered(int((~torch.isin(index[0, s.edges].unique(), s.nodes)).sum())))


def _rank(rank: int, size: int, folder: str, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    result = function(*args)
    if not rank:
        Path(folder, "result").write_text(str(result))
    dist.destroy_process_group()


def on_ranks(size: int, function: Callable[..., Any], *args: Any) -> str:
    """The first rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (size, folder, function, args), size, start_method="fork")
        return Path(folder, "result").read_text()


def cuts(name: str, inputs: Inputs, each_row: int) -> str:
    """The projection grows the largest halo of 64 ranks as a surface does. The measured ones grow more slowly."""
    index, nodes = inputs.edges(GRAPHS[name])
    graph, lines = Structure(index[0], index[1], nodes, nodes), [f"{each_row:,} bytes a halo row"]
    for parts in (2, 4, 8, 16, 32, PROJECTED_RANKS):
        made = list(cutting.cuts(graph, cutting.owners(graph, parts), parts))
        halo, edges = (max(len(getattr(cut, unit)) for cut in made) for unit in ("halo", "edges"))
        lines.append(
            f"  {parts:2} ranks: halo up to {halo:,} rows, {halo * parts / nodes:.2%} of a rank's nodes, "
            f"{halo * each_row / 2**20:.2f} MiB a step; most edges {edges * parts / graph.num_edges:.3f}x the mean"
        )
    growth = PROJECTED_EDGES / graph.num_edges
    rows = halo * growth ** SURFACE[name]
    lines.append(
        f"  PROJECTION, {parts} ranks and {PROJECTED_EDGES:,} edges: halo {rows:,.0f} rows, "
        f"{rows * parts / (nodes * growth):.2%} of a rank's nodes, {rows * each_row / 2**20:,.1f} MiB a step; "
        f"the fullest rank has {edges * growth / graph.num_edges:.1f} times this graph's edges"
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with copter2.npz and road_fla.npz")
    parser.add_argument("--parts", nargs="+", choices=(parts := ["speed", "memory", "cuts"]), default=parts)
    parser.add_argument("--models", nargs="+", choices=list(GRAPHS), default=list(GRAPHS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="the share of each graph to take")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)  # Also so that no pool of threads exists at a fork.
    inputs = Inputs(options.data, options.scale)
    for part in options.parts:
        for name in options.models:
            args = name, inputs, options.rounds
            if part == "cuts":
                result = cuts(name, inputs, int(on_ranks(2, row_bytes, *args)))
            else:
                result = on_ranks(2, speed, *args) if part == "speed" else on_ranks(4, memory, *args)
            print(f"{part}, {name} on {GRAPHS[name]}: {result}", flush=True)


if __name__ == "__main__":
    main()
