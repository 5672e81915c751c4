"""PyG's layers, forward and backward."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gnnopt
from gnnopt.kernels.triton import tuning
from gnnopt.kernels.triton.settings import Settings
from gnnopt.profiling.steps import training_step
from on_gpu.contest import TOLERANCES, Entrant, Figures, check, contest
from on_gpu.graphs import edge_index, graph_on, small

WIDTH = 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GAT": lambda: pyg.GATConv(WIDTH, 16, 4),
    "GATv2": lambda: pyg.GATv2Conv(WIDTH, 16, 4),
    "Transformer": lambda: pyg.TransformerConv(WIDTH, 16, 4),
    "EdgeConv": lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH)),
    "MoNet": lambda: pyg.GMMConv(WIDTH, WIDTH, 2, 3),
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "SAGE": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "EdgeMLP": lambda: pyg.EdgeConv(
        nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)), "mean"
    ),
}
TARGETED = list(LAYERS)[:5]
MIXED = [Settings(512, 2, 2, 2), Settings(0, 4, 4, 4), Settings(512, 8, 8, 1)]
"""Among them, every option of every launch setting."""


def _example(name: str, graph: gnnopt.Graph, dtype: torch.dtype) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    x = torch.randn(graph.num_nodes, WIDTH, device=graph.device).to(dtype).requires_grad_()
    pseudo = [torch.rand(graph.num_edges, 2, device=graph.device).to(dtype)] if name == "MoNet" else []
    return LAYERS[name]().to(graph.device, dtype), [x, edge_index(graph), *pseudo]


@contextlib.contextmanager
def _never_waiting() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def layer_parity(device: str, name: str, dtype: str) -> Iterator[Figures]:
    """Against float64. On a GPU, a warm step must also repeat bit for bit and never wait for the device."""
    model, args = _example(name, small(device), getattr(torch, dtype))
    exact = training_step(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in args])()
    step = training_step(gnnopt.compile(model, backend="triton", strict=True), args)
    yield {"relative_error": check(step(), exact, TOLERANCES[dtype])}
    if device != "cpu":
        check(second := step(), exact, TOLERANCES[dtype])
        # EdgeConv reads back one check, of whether moving its product to the nodes keeps eager's accuracy.
        with contextlib.nullcontext() if name == "edge" else _never_waiting():
            third = step()
        if not all(map(torch.equal, second, third)):
            raise ValueError("two runs differ")


def settings_parity(device: str, name: str, settings: Settings | None) -> Iterator[Figures]:
    """Under those launch settings, or with None under those that a search finds."""
    change: dict[str, Any] = {"DEFAULT": settings} if settings else {"MIN_NUMBERS": 0}
    with mock.patch.multiple(tuning, **change):
        yield from layer_parity(device, name, "float32")


def layer_speed(device: str, graph: str, name: str) -> Iterator[Figures]:
    model, args = _example(name, graph_on(device, graph), torch.float32)
    torch.compiler.reset()
    peers = {"pyg": lambda: Entrant.of(training_step(model, args))}
    if device != "cpu":
        peers["torch.compile"] = lambda: Entrant.of(training_step(torch.compile(model), args))
    ours = Entrant.of(training_step(gnnopt.compile(model, backend="triton", strict=True), args))
    yield from contest(device, ours, peers, TOLERANCES["float32"])
