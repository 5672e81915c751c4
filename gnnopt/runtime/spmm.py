"""A weighted sum over edges: a region of one sum, written by hand rather than captured."""

import functools
import warnings

import torch
from torch import Tensor

from gnnopt.errors import FallbackWarning
from gnnopt.graph.operators import FLOATS, accumulation_type
from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.tiles import decode
from gnnopt.ir import movement as M
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.runtime import backends
from gnnopt.runtime.fused import Fused


def spmm_on(
    structure: Structure,
    x: Tensor,
    weight: Tensor | None = None,
    method: str = "auto",
    backend: str = "auto",
    side: Side = "dst",
) -> Tensor:
    structure = structure if side == "dst" else structure.reversed()
    tensors = _checked(structure, x, weight)
    device = backends.common_device(tensors)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    wide, width = accumulation_type(dtype), x.shape[1:].numel()
    tensors[0] = x.reshape(len(x), width)
    try:
        fused = _fused(backend, device, method, wide, width, weight is not None)
    except backends.NoKernels as error:
        warnings.warn("{}. spmm runs in plain torch, slowly.{}".format(*error.args), FallbackWarning, stacklevel=2)
        fused = None
    if fused and width and structure.num_edges:
        (y,) = fused(structure, *tensors)
    else:
        y = _plain(structure, method, *(tensor.to(wide) for tensor in tensors))
    return y.to(dtype).view(len(y), *x.shape[1:])


def _checked(graph: Structure, x: Tensor, weight: Tensor | None) -> list[Tensor]:
    for name, tensor in {"x": x, "weight": x if weight is None else weight}.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    if x.shape[:1] != (graph.counts["src"],):
        raise ValueError(f"x needs a row for each of the {graph.counts['src']} nodes, but its shape is {list(x.shape)}")
    if weight is None:
        return [x]
    if weight.shape not in ((graph.num_edges,), (graph.num_edges, 1)):
        raise ValueError(
            f"weight needs a number for each of the {graph.num_edges} edges, not shape {list(weight.shape)}"
        )
    return [x, weight.reshape(-1)]


@functools.cache
def _fused(
    backend: str, device: torch.device, method: str, dtype: torch.dtype, width: int, weighted: bool
) -> Fused | None:
    chosen = backends.select(backend, device, method)
    if chosen is None or (method == "tiles" and backend != "triton" and device.type == "cpu"):
        return None
    x, weight = V.argument(0, Domain.SRC, (width,)), V.argument(1, Domain.EDGE, ())
    message = M.gather(x, "src") * weight if weighted else M.gather(x, "src")
    region = Region([x, weight][: 1 + weighted], [M.edge_sum(message, "dst", Domain.DST)], dtype, bipartite=True)
    if reason := chosen.refusal(region):
        raise backends.NoKernels(reason, "")
    return Fused(region, chosen)


def _plain(graph: Structure, method: str, x: Tensor, weight: Tensor | None = None) -> Tensor:
    rows, columns = graph.index("dst", x.device), graph.index("src", x.device)
    if method == "tiles":
        tiles = graph.tiles("dst")
        rows, columns, edges = (torch.from_numpy(ids).to(x.device) for ids in (*decode(tiles), tiles.edge_ids))
        weight = None if weight is None else weight[edges]
    messages = x[columns] if weight is None else x[columns] * weight[:, None]
    return x.new_zeros(graph.counts["dst"], x.shape[1]).index_add(0, rows, messages)
