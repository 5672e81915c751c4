"""Layers and whole models beside DGL, PyG and torch.compile, in training and in inference."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gnnopt
from suite.cases import WIDTH, Network, Row, dgl, edges_of, equal_layers, inputs, with_loops
from suite.race import MODES, Settings, check, milliseconds, seeded, step_of

PEERS = ("DGL", "PyG", "PyG sparse", "torch.compile")
OURS = ("gnnopt on DGL", "gnnopt on PyG")
NETWORKS = ("GraphConv", "SAGEConv", "GATConv", "GATv2Conv")


def by_destination(edges: gnnopt.Graph) -> Any:
    """Every library reads per-edge data fastest in this order, and a sparse adjacency needs it."""
    src, dst = with_loops(edges).edges()
    order = (dst * edges.num_nodes + src).argsort()
    return dgl.graph((src[order], dst[order]), num_nodes=edges.num_nodes)


def compare(what: str, models: Sequence[nn.Module], graph: Any, given: list[Tensor], mode: str, on: Settings) -> Row:
    """`models` are DGL's and PyG's. Their parameters differ in form, so between them only the rest is compared."""
    torch.compiler.reset()
    (x, *rest), (src, dst), count = given, graph.edges(), graph.num_nodes()
    offsets = F.pad(graph.in_degrees().cumsum(0), (1, 0))
    adjacency = torch.sparse_csr_tensor(offsets, src, torch.ones(len(src)), (count, count), check_invariants=False)
    dgl_args, pyg_args = (graph, *given), (x, torch.stack([src, dst]), *rest)
    contenders: dict[str, tuple[Any, Sequence[Any]]] = {
        "DGL": (lambda model: model, dgl_args),
        "PyG": (lambda model: model, pyg_args),
        "PyG sparse": (lambda model: model, (x, adjacency, *rest)),
        "torch.compile": (torch.compile, pyg_args),
        "gnnopt on DGL": (lambda model: gnnopt.compile(model, strict=True), dgl_args),
        "gnnopt on PyG": (lambda model: gnnopt.compile(model, strict=True), pyg_args),
    }
    steps, errors = {}, []
    references: dict[int, list[Tensor]] = {}
    for name, (prepare, args) in contenders.items():
        if name not in (*on.peers, "DGL", *OURS):
            continue
        library = 0 if args is dgl_args else 1
        steps[name] = step_of(prepare(model := copy.deepcopy(models[library])), args, mode)
        # torch.compile draws masks of its own, so results are compared without dropout.
        model.eval()
        found = seeded(steps[name])
        shared = 1 + (mode == "training" and x.requires_grad)
        errors.append(check(f"{what}: {name}", found, references.setdefault(library, found)))
        errors.append(check(f"{what}: {name}", found[:shared], references[0][:shared]))
        model.train(mode == "training")
        if name in ("torch.compile", *OURS):
            # The mode and PyG's cache have changed, and each compiler needs a call to catch up.
            steps[name]()
    times = milliseconds(steps, on.rounds)
    best = min(time for name, time in times.items() if name in PEERS)
    return {"mode": mode, **times, "against the best peer": best / times[OURS[0]], "error": max(errors)}


def layers(on: Settings) -> Iterator[Row]:
    for dataset in on.graphs or ("tolokers", "github"):
        graph = by_destination(edges_of(on.data, dataset))
        for name, mode in itertools.product(on.layers, MODES):
            row = compare(f"{name} on {dataset}", equal_layers(name), graph, inputs(name, graph), mode, on)
            yield {"layer": name, "graph": dataset, **row}


def models(on: Settings) -> Iterator[Row]:
    """The graph's own features and classes, where its file has them."""
    for dataset in on.graphs or ("amazon_computers",):
        graph, path = by_destination(edges_of(on.data, dataset)), on.data / f"{dataset}.npz"
        arrays = np.load(path) if path.is_file() else {}
        x = torch.tensor(arrays["feat"]).float() if "feat" in arrays else torch.randn(graph.num_nodes(), WIDTH)
        classes = int(arrays["label"].max()) + 1 if "label" in arrays else 10
        for name, mode in itertools.product([name for name in on.layers if name in NETWORKS], MODES):
            pairs = zip(
                equal_layers(name, x.shape[1], heads=8), equal_layers(name, WIDTH, classes, heads=1), strict=True
            )
            row = compare(f"{name} on {dataset}", [Network(*pair) for pair in pairs], graph, [x], mode, on)
            yield {"layer": name, "graph": dataset, **row}
