"""Models other than stock DGL layers, compiled beside their peers on the CPU: python benchmarks/dropin.py DATA_DIR

DATA_DIR holds tolokers.npz and github.npz. The method is in docs/performance.md.
"""

import argparse
import copy
import itertools
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_geometric.nn as pyg
from suite.cases import WIDTH, dgl, dglnn
from suite.race import check
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax, to_torch_csr_tensor

import gnnopt
from gnnopt.graph.sources import power_law, read_npz
from gnnopt.runtime.measure import Step, median_seconds, training_step

PYG: dict[str, Callable[[], nn.Module]] = {
    "GCNConv": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "GATv2Conv": lambda: pyg.GATv2Conv(WIDTH, 16, 4),
    "EdgeConv": lambda: pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU())),
}


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        src, dst = index
        message = self.gate(torch.cat([x[src], x[dst]], 1)).sigmoid() * self.value(x[src])
        return torch.zeros_like(x).index_add(0, dst, message)


class DistanceKernel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.scale = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.tensor(0.05))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        (src, dst), h = index, self.embed(x)
        weight = torch.exp(-self.scale * (h[src] - h[dst]).square().sum(1, keepdim=True))
        return scatter(weight * h[src], dst, dim_size=len(x), reduce="mean")


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(WIDTH, 2 * WIDTH), nn.Parameter(torch.randn(4, 16) / 4)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        (src, dst), (key, query) = index, self.project(x).view(-1, 2, 4, 16).unbind(1)
        weight = softmax(((key[src] * query[dst]).tanh() * self.score).sum(-1), dst, num_nodes=len(x))
        return scatter(weight.unsqueeze(-1) * key[src], dst, dim_size=len(x))


def race(name: str, steps: list[Step], rounds: int, checked: list[Step] | None = None) -> list[float]:
    """Milliseconds for each step. The first is eager and the last gnnopt's; they, or `checked`, must agree."""
    results = [step() for step in steps]
    results = [step() for step in checked] if checked else results
    check(name, results[-1], results[0])
    return [1000 * seconds for seconds in median_seconds(steps, rounds)]


def show(name: str, times: list[float | None], ratio: float, target: float) -> None:
    cells = ["-" if time is None else f"{time:.1f}" for time in times]
    print(f"| {name} | {' | '.join(cells)} | {ratio:.1f}x ({target:g}x{', missed' * (ratio < target)}) |", flush=True)


def heading(*names: str) -> None:
    print(f"\n| {' | '.join(names)} | gnnopt, ms | Speed (target) |\n" + "|---" * (len(names) + 2) + "|")


def library_layers(data: Path, rounds: int) -> None:
    heading("PyG layer", "Eager", "torch.compile", "Sparse adjacency")
    for (name, build), dataset in itertools.product(PYG.items(), ["tolokers", "github"]):
        torch.compiler.reset()
        graph, model = read_npz(data / f"{dataset}.npz"), build()
        x, index = torch.randn(graph.num_nodes, WIDTH, requires_grad=True), torch.stack([graph.src, graph.dst])
        steps = [
            training_step(m, (x, index)) for m in (model, torch.compile(model), gnnopt.compile(model, strict=True))
        ]
        steps.insert(2, training_step(model, (x, to_torch_csr_tensor(index.flip(0), size=len(x)))))
        times = race(name, steps, rounds)
        show(f"{name}, {dataset}", [*times], min(times[:2]) / times[-1], 8)


def own_layers(data: Path, rounds: int) -> None:
    heading("Own layer, 300,000 edges", "Eager")
    graph = power_law(15_000, 300_000)
    args = torch.randn(graph.num_nodes, WIDTH, requires_grad=True), torch.stack([graph.src, graph.dst])
    for model in (Gate(), DistanceKernel(), Attention()):
        name = type(model).__name__
        times = race(name, [training_step(m, args) for m in (model, gnnopt.compile(model, strict=True))], rounds)
        show(name, [*times], times[0] / times[1], 5)


class Sampled(nn.Module):
    """Two layers. Each call makes its graphs anew from the next sample's ids, so that no format is ever reused."""

    def __init__(self, layers: nn.Module, samples: list[Any], x: Tensor) -> None:
        super().__init__()
        self.layers, self.samples, self.x, self.calls = layers, samples, x, 0

    def forward(self) -> Tensor:
        sample = self.samples[self.calls % len(self.samples)]
        self.calls += 1
        if isinstance(self.layers.first, pyg.MessagePassing):
            graphs = [(torch.stack(ends), targets) for ends, _, targets in sample]
        else:
            graphs = [dgl.create_block((src.clone(), dst.clone()), *counts) for (src, dst), *counts in sample]
        return self.layers(graphs, self.x[: sample[0][1]])


class TwoLayers(nn.Module):
    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.first, self.second = build(), build()

    def forward(self, graphs: list[Any], x: Tensor) -> Tensor:
        for layer, graph in zip((self.first, self.second), graphs, strict=True):
            x = layer((x, x[: graph[1]]), graph[0]) if isinstance(graph, tuple) else layer(graph, x)
            x = x.flatten(1).relu()
        return x


def fresh_graphs(data: Path, rounds: int) -> None:
    heading("Fresh sample at each step", "Eager")
    layers: dict[str, Callable[[], nn.Module]] = {
        "DGL GraphConv": lambda: dglnn.GraphConv(WIDTH, WIDTH),
        "DGL SAGEConv": lambda: dglnn.SAGEConv(WIDTH, WIDTH, "mean"),
        "DGL GATConv": lambda: dglnn.GATConv(WIDTH, 16, 4),
        "PyG SAGEConv": lambda: pyg.SAGEConv(WIDTH, WIDTH),
        "PyG GATConv": lambda: pyg.GATConv(WIDTH, 16, 4),
    }
    for name, build in layers.items():
        runs = []
        for dataset in ("tolokers", "github"):
            edges, model = read_npz(data / f"{dataset}.npz"), TwoLayers(build)
            graph, sampler = dgl.graph((edges.src, edges.dst)), dgl.dataloading.NeighborSampler([15, 10])
            batches = [
                sampler.sample_blocks(graph, seeds)[2] for seeds in torch.randperm(graph.num_nodes())[:8192].split(1024)
            ]
            samples = [[(b.edges(), b.num_src_nodes(), b.num_dst_nodes()) for b in blocks] for blocks in batches]
            x, compiled = torch.randn(graph.num_nodes(), WIDTH), gnnopt.compile(model, strict=True)
            steps = [training_step(Sampled(m, samples, x), ()) for m in (model, compiled)]
            for step in steps * len(samples):
                step()
            # Two layers with a kink between them are compared in float64, where no near-tie falls the other way.
            exact = copy.deepcopy(model).double()
            checked = [
                training_step(Sampled(m, samples, x.double()), ()) for m in (exact, gnnopt.compile(exact, strict=True))
            ]
            runs.append(race(name, steps, rounds, checked))
        times = [statistics.geometric_mean(column) for column in zip(*runs, strict=True)]
        show(name, [*times], times[0] / times[1], 1.5 if "GAT" in name else 1)


PARTS = {"pyg": library_layers, "own": own_layers, "sampled": fresh_graphs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if missing := [name for name in ("tolokers.npz", "github.npz") if not (options.data / name).is_file()]:
        parser.error(f"{options.data} has no {' or '.join(missing)}")
    warnings.filterwarnings("ignore", "Sparse")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in options.parts:
        torch.manual_seed(0)
        PARTS[part](options.data, options.rounds)


if __name__ == "__main__":
    main()
