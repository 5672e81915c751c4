"""Models other than stock DGL layers: PyG's defaults, layers of one's own, and sampled graphs."""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax, to_torch_csr_tensor

import gnnopt
from gnnopt.graph.generate import power_law
from gnnopt.profiling.measure import Contender
from gnnopt.profiling.steps import training_step
from suite.cases import WIDTH, Row, dgl, dglnn, edges_of
from suite.race import Settings, race

_GRAPHS = ("tolokers", "github")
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


def library_layers(on: Settings) -> Iterator[Row]:
    for (name, build), dataset in itertools.product(PYG.items(), on.graphs or _GRAPHS):
        torch.compiler.reset()
        graph, model = edges_of(on.data, dataset), build()
        x, index = torch.randn(graph.num_nodes, WIDTH, requires_grad=True), torch.stack([graph.src, graph.dst])
        steps = {
            "eager": training_step(model, (x, index)),
            "torch.compile": training_step(torch.compile(model), (x, index)),
            "sparse adjacency": training_step(model, (x, to_torch_csr_tensor(index.flip(0), size=len(x)))),
            "gnnopt": training_step(gnnopt.compile(model, strict=True), (x, index)),
        }
        times = race(name, steps, on.rounds, checked=_eager_and_compiled(model, lambda m: m, (x, index)))
        speed = min(times["eager"], times["torch.compile"]) / times["gnnopt"]
        yield {"layer": name, "graph": dataset, **times, "speed": speed, "target": 8}


def _eager_and_compiled(model: nn.Module, wrap: Callable[[Any], Any], args: Any) -> dict[str, Contender]:
    models = {"eager": model, "gnnopt": gnnopt.compile(model, strict=True)}
    return {name: training_step(wrap(x), args) for name, x in models.items()}


def own_layers(on: Settings) -> Iterator[Row]:
    graph = power_law(15_000, 300_000)
    args = torch.randn(graph.num_nodes, WIDTH, requires_grad=True), torch.stack([graph.src, graph.dst])
    for model in (Gate(), DistanceKernel(), Attention()):
        times = race(name := type(model).__name__, _eager_and_compiled(model, lambda m: m, args), on.rounds)
        yield {"layer": name, **times, "speed": times["eager"] / times["gnnopt"], "target": 5}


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


def fresh_graphs(on: Settings) -> Iterator[Row]:
    layers: dict[str, Callable[[], nn.Module]] = {
        "DGL GraphConv": lambda: dglnn.GraphConv(WIDTH, WIDTH),
        "DGL SAGEConv": lambda: dglnn.SAGEConv(WIDTH, WIDTH, "mean"),
        "DGL GATConv": lambda: dglnn.GATConv(WIDTH, 16, 4),
        "PyG SAGEConv": lambda: pyg.SAGEConv(WIDTH, WIDTH),
        "PyG GATConv": lambda: pyg.GATConv(WIDTH, 16, 4),
    }
    for name, build in layers.items():
        runs = []
        for dataset in on.graphs or _GRAPHS:
            edges, model = edges_of(on.data, dataset), TwoLayers(build)
            graph, sampler = dgl.graph((edges.src, edges.dst)), dgl.dataloading.NeighborSampler([15, 10])
            batches = [
                sampler.sample_blocks(graph, seeds)[2] for seeds in torch.randperm(graph.num_nodes())[:8192].split(1024)
            ]
            samples = [[(b.edges(), b.num_src_nodes(), b.num_dst_nodes()) for b in blocks] for blocks in batches]
            x = torch.randn(graph.num_nodes(), WIDTH)
            steps = _eager_and_compiled(model, partial(Sampled, samples=samples, x=x), ())
            for step in [*steps.values()] * len(samples):
                step()
            # Two layers with a kink between them are compared in float64, where no near-tie falls the other way.
            exact = _eager_and_compiled(
                copy.deepcopy(model).double(), partial(Sampled, samples=samples, x=x.double()), ()
            )
            runs.append(race(name, steps, on.rounds, checked=exact))
        times = {who: statistics.geometric_mean(run[who] for run in runs) for who in runs[0]}
        yield {"layer": name, **times, "speed": times["eager"] / times["gnnopt"], "target": 1.5 if "GAT" in name else 1}
