"""A graph too large for the cache: with its ids shuffled, and in 16 bits. Both compare gnnopt with itself."""

import copy
import itertools
import time
from collections.abc import Iterator
from unittest import mock

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gnnopt
from gnnopt.kernels.cpu import locality
from gnnopt.profiling.measure import Contender, relative_error
from suite.cases import HEADS, WIDTH, Row, edges_of
from suite.race import Settings, check, milliseconds, step_of

MODELS = {
    "GAT": lambda: pyg.GAT(WIDTH, WIDTH, 3, heads=HEADS),
    "APPNP": lambda: pyg.Sequential(
        "x, index", [(nn.Linear(WIDTH, WIDTH), "x -> x"), (pyg.APPNP(10, 0.1), "x, index -> x")]
    ),
    "GCN": lambda: pyg.GCN(WIDTH, WIDTH, 3),
}
HALF_TARGETS = {"GAT": 1.05, "APPNP": 1.3}


def _cases(on: Settings) -> Iterator[tuple[Row, nn.Module, Tensor, Tensor]]:
    for dataset, name in itertools.product(on.graphs or ("cnr2000",), MODELS):
        edges = edges_of(on.data, dataset)
        x, index = torch.randn(edges.num_nodes, WIDTH), torch.stack([edges.src, edges.dst])
        yield {"model": name, "graph": dataset}, MODELS[name](), x, index


def _step(model: nn.Module, x: Tensor, index: Tensor) -> Contender:
    return step_of(gnnopt.compile(model, strict=True), (x, index), "training")


def _warmed(step: Contender) -> float:
    """Milliseconds in the call at which the graph is ordered."""
    for _ in range(locality.MEETINGS):
        start = time.perf_counter()
        step()
    return 1000 * (time.perf_counter() - start)


def order(on: Settings) -> Iterator[Row]:
    """The shuffled graph's edges are sorted by their new sources, so that their order keeps none of the file's."""
    for row, model, x, index in _cases(on):
        new = torch.randperm(len(x))
        shuffled = x[new.argsort()], new[index][:, new[index[0]].argsort(stable=True)]
        unordered = mock.patch.object(locality, "MIN_BYTES", float("inf"))(_step(model, *shuffled))
        steps = {
            "file's order": _step(model, x, index),
            "shuffled": _step(model, *shuffled),
            "left unordered": unordered,
        }
        expected = unordered()[0]
        _, ordering, _ = map(_warmed, steps.values())
        check(f"{row}", [steps["shuffled"]()[0], steps["file's order"]()[0]], [expected, expected[new]])
        times = milliseconds(steps, on.rounds)
        saved = times["left unordered"] - times["shuffled"]
        repaid = (ordering - times["shuffled"]) / saved if saved > 0 else None
        ratio = times["shuffled"] / times["file's order"]
        yield {**row, **times, "shuffled over file's": ratio, "target": 1.25, "steps that repay": repaid}


def halves(on: Settings) -> Iterator[Row]:
    for row, model, x, index in _cases(on):
        steps = {"float32": _step(model, x, index)}
        for dtype in (torch.bfloat16, torch.float16):
            steps[str(dtype).removeprefix("torch.")] = _step(copy.deepcopy(model).to(dtype), x.to(dtype), index)
        steps["autocast"] = _step(_Autocast(model), x, index)
        expected = steps["float32"]()[:1]
        for name, step in steps.items():
            _warmed(step)
            if not (error := relative_error([step()[0].float()], expected)) < 0.03:
                raise SystemExit(f"{row}: {name} differs by {error:.1e}")
        times = milliseconds(steps, on.rounds)
        speeds = {f"{name}, speed": times["float32"] / x for name, x in times.items() if name != "float32"}
        yield {**row, **times, **speeds, "bfloat16's target": HALF_TARGETS.get(row["model"])}


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x, index)
