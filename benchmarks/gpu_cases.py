"""The cases of gpu.py. Each returns plain data, and raises if a result is wrong."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gnnopt
from gnnopt.graph.generate import power_law
from gnnopt.io.npz import read_npz
from gnnopt.kernels.products import MIN_DENSITY
from gnnopt.profiling.measure import Contender, relative_error
from gnnopt.profiling.steps import training_step

WIDTH = 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GAT": lambda: pyg.GATConv(WIDTH, 16, 4),
    "GATv2": lambda: pyg.GATv2Conv(WIDTH, 16, 4),
    "Transformer": lambda: pyg.TransformerConv(WIDTH, 16, 4),
    "EdgeConv": lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH)),
    "MoNet": lambda: pyg.GMMConv(WIDTH, WIDTH, 2, 3),
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "SAGE": lambda: pyg.SAGEConv(WIDTH, WIDTH),
}
TARGETED = list(LAYERS)[:5]
# In fp32 a few near-ties at a maximum or a kink fall the other way, and each moves a whole gradient.
TOLERANCES = {"float32": 5e-3, "float16": 5e-2, "bfloat16": 2e-1}


@functools.lru_cache(1)
def _graph(name: str) -> gnnopt.Graph:
    return read_npz(Path(name)) if name.endswith(".npz") else power_law(*map(int, name.split("x")))


def _small(device: str) -> gnnopt.Graph:
    return _graph("12x40" if device == "cpu" else "2000x60000")


def _check(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> float:
    """A gradient that is zero but for rounding, such as a key bias's, has no relative error to speak of."""
    largest = max(float(x.abs().max()) for x in theirs)
    pairs = [
        (a.to(b), b)
        for a, b in zip(ours, theirs, strict=True)
        if max(a.abs().max(), b.abs().max()) > 1e-4 * largest or a.isnan().any()
    ]
    if not (error := relative_error(*zip(*pairs, strict=True))) < tolerance:
        raise ValueError(f"the results differ by {error:.1e}")
    return error


def _arguments(name: str, graph: gnnopt.Graph, device: str, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    x = torch.randn(graph.num_nodes, WIDTH, device=device).to(dtype).requires_grad_()
    pseudo = [torch.rand(graph.num_edges, 2, device=device).to(dtype)] if name == "MoNet" else []
    return [x, torch.stack([graph.src, graph.dst]).to(device), *pseudo]


def layer_parity(device: str, name: str, dtype: str) -> dict[str, Any]:
    model = LAYERS[name]().to(device, getattr(torch, dtype))
    args = _arguments(name, _small(device), device, getattr(torch, dtype))
    exact = training_step(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in args])
    step = training_step(gnnopt.compile(model, backend="triton", strict=True), args)
    first = step()
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("error")
    second = step()
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("default")
    if not all(map(torch.equal, first, second)):
        raise ValueError("two runs differ")
    return {"relative_error": _check(first, exact(), TOLERANCES[dtype])}


def spmm_parity(device: str, method: str) -> dict[str, Any]:
    graph, runs = _small(device), []
    x, weight = torch.randn(graph.num_nodes, 130, device=device), torch.randn(graph.num_edges, device=device)
    for backend, dtype in (("triton", torch.float32), ("reference", torch.float64)):
        leaves = [y.to(dtype, copy=True).requires_grad_() for y in (x, weight)]
        options = {"backend": backend, "method": method if backend == "triton" else "csr"}
        outputs = [gnnopt.ops.spmm(graph, leaves[0], w, **options) for w in (None, leaves[1])]
        runs.append([*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, [x.to(dtype)] * 2)])
    return {"relative_error": _check(runs[0], runs[1], 1e-5)}


def _milliseconds(step: Callable[[], Any], device: str) -> float:
    """The median over at least 3 runs and 0.2 s, by CUDA events."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 200 and len(times) < 200):
        if device == "cpu":
            start = time.perf_counter()
            step()
            times.append(1000 * (time.perf_counter() - start))
            continue
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        step()
        after.record()
        after.synchronize()
        times.append(before.elapsed_time(after))
    return statistics.median(times)


def _peak_bytes(step: Contender, device: str) -> int | None:
    if device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def layer_speed(device: str, graph: str, name: str) -> dict[str, Any]:
    model, args = LAYERS[name]().to(device), _arguments(name, _graph(graph), device, torch.float32)
    torch.compiler.reset()
    models: dict[str, Any] = {"gnnopt": gnnopt.compile(model, backend="triton", strict=True), "pyg": model}
    if device != "cpu":
        models["torch.compile"] = torch.compile(model)
    figures: dict[str, Any] = {}
    ours = None
    for label, variant in models.items():
        try:
            step = training_step(variant, args)
            results = step()
            figures[label] = {"ms": _milliseconds(step, device), "bytes": _peak_bytes(step, device)}
        except torch.OutOfMemoryError:
            if ours is None:
                raise
            figures[label] = "out of memory"
            continue
        ours = ours or results
        _check(ours, results, TOLERANCES["float32"])
    mine, peers = figures["gnnopt"], [x for label, x in figures.items() if label != "gnnopt" and isinstance(x, dict)]
    if peers:
        figures["speed"] = min(x["ms"] for x in peers) / mine["ms"]
        figures["less_memory"] = mine["bytes"] and min(x["bytes"] for x in peers) / mine["bytes"]
    return figures


def spmm_speed(device: str, name: str, width: int) -> dict[str, Any]:
    graph, figures = _graph(name), {}
    x, ids = torch.randn(graph.num_nodes, width, device=device), torch.stack([graph.dst, graph.src]).to(device)
    matrix = (
        torch.sparse_coo_tensor(ids, x.new_ones(graph.num_edges), (len(x),) * 2, check_invariants=False)
        .coalesce()
        .to_sparse_csr()
    )
    # cuSPARSE at its best: the matrix made once, with 32-bit ids.
    parts = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
    matrix = torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)
    expected, density = matrix @ x, graph._structure.ordering("dst").density
    figures["cusparse_ms"] = _milliseconds(lambda: matrix @ x, device)
    # Tiles that could never be chosen are not worth a long conversion.
    for method in ("auto", "csr", "tiles")[: 3 if density > MIN_DENSITY / 2 else 2]:
        product = functools.partial(gnnopt.ops.spmm, graph, x, method=method, backend="triton")
        _check([product()], [expected], 1e-5)
        figures[f"{method}_ms"] = _milliseconds(product, device)
    speed = figures["cusparse_ms"] / figures["auto_ms"]
    return figures | {"density": density, "auto_speed": speed, "tiles_speed": speed if density >= MIN_DENSITY else None}
