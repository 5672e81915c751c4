"""A weighted sum over edges: a region of one sum, written by hand rather than captured."""

import functools
import math
import warnings

import torch
from torch import Tensor

from gnnopt.errors import FallbackWarning
from gnnopt.graph.devices import common_device
from gnnopt.graph.operators import FLOATS, accumulation_type
from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.tiles import decode
from gnnopt.ir import movement as M
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.runtime import backends
from gnnopt.runtime.fused import Fused, fused


def spmm_on(
    structure: Structure,
    x: Tensor,
    weight: Tensor | None = None,
    method: str = "auto",
    backend: str = "auto",
    side: Side = "dst",
) -> Tensor:
    """Even an operator that changes nothing costs a microsecond or two, so the usual call makes none."""
    structure = structure if side == "dst" else structure.reversed()
    _check(structure, x, weight)
    shape, dtype, device = x.shape, x.dtype, x.device
    width = shape[1] if len(shape) == 2 else math.prod(shape[1:])
    tensors = [x if len(shape) == 2 else x.reshape(shape[0], width)]
    if weight is not None:
        tensors.append(weight if weight.dim() == 1 else weight.reshape(-1))
        dtype = dtype if weight.dtype is dtype else torch.promote_types(dtype, weight.dtype)
        device = device if weight.device == device else common_device(tensors)
    wide = accumulation_type(dtype)
    try:
        fused = _fused(backend, device, method, width, dtype, *[tensor.dtype for tensor in tensors])
    except backends.NoKernels as error:
        warnings.warn("{}. spmm runs in plain torch, slowly.{}".format(*error.args), FallbackWarning, stacklevel=2)
        fused = None
    if fused and width and structure.num_edges:
        (y,) = fused(structure, *tensors)
    else:
        y = _plain(structure, method, *(tensor.to(wide) for tensor in tensors))
    y = y if y.dtype is dtype else y.to(dtype)
    return y if len(shape) == 2 else y.view(structure.counts["dst"], *shape[1:])


def _check(graph: Structure, x: Tensor, weight: Tensor | None) -> None:
    for name, tensor in (("x", x),) if weight is None else (("x", x), ("weight", weight)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    if not (shape := x.shape) or shape[0] != graph.counts["src"]:
        raise ValueError(f"x needs a row for each of the {graph.counts['src']} nodes, but its shape is {list(shape)}")
    if weight is not None and weight.shape not in ((graph.num_edges,), (graph.num_edges, 1)):
        raise ValueError(
            f"weight needs a number for each of the {graph.num_edges} edges, not shape {list(weight.shape)}"
        )


@functools.cache
def _fused(
    backend: str, device: torch.device, method: str, width: int, dtype: torch.dtype, *given: torch.dtype
) -> Fused | None:
    chosen = backends.select(backend, device, method)
    if chosen is None or (method == "tiles" and backend != "triton" and device.type == "cpu"):
        return None
    x, weight = V.argument(0, Domain.SRC, (width,)), V.argument(1, Domain.EDGE, ())
    total = M.edge_sum(M.gather(x, "src") * weight if given[1:] else M.gather(x, "src"), "dst", Domain.DST)
    region = Region([x, weight][: len(given)], [total], accumulation_type(dtype), bipartite=True)
    region.input_types, region.output_types = list(given), [dtype]
    if reason := chosen.refusal(region):
        raise backends.NoKernels(reason, "")
    return fused(region, chosen)


def _plain(graph: Structure, method: str, x: Tensor, weight: Tensor | None = None) -> Tensor:
    rows, columns = graph.index("dst", x.device), graph.index("src", x.device)
    if method == "tiles":
        rows, columns = decode(tiles := graph.tiles("dst", x.device))
        weight = None if weight is None else weight[tiles.edge_ids]
    messages = x[columns] if weight is None else x[columns] * weight[:, None]
    return x.new_zeros(graph.counts["dst"], x.shape[1]).index_add(0, rows, messages)
