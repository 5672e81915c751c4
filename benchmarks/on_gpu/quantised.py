"""The bit kernels, and a quantised GCN on partitioned batches as QGTC runs it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import subgraph

import gnnopt
from gnnopt.partition.batches import metis
from on_gpu.contest import Entrant, Figures, check, contest
from on_gpu.graphs import csr_matrix, edge_index, graph_on, small

_WIDTHS, _CLASSES = (128, 64), 16
_PART_NODES, _PER_BATCH = 256, 20


def _example(graph: gnnopt.Graph, layers: int) -> tuple[Any, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    model = pyg.GCN(*_WIDTHS, layers, _CLASSES).to(graph.device).eval().requires_grad_(False)
    return model, (torch.randn(graph.num_nodes, _WIDTHS[0], device=graph.device), edge_index(graph))


def bitmm_parity(device: str, a_bits: int, b_bits: int) -> Iterator[Figures]:
    a, b = torch.randint(2**a_bits, (19, 300)), torch.randint(2**b_bits, (300, 70))
    found = gnnopt.ops.bitmm(a.to(device), b.to(device), a_bits, b_bits, backend="triton")
    yield {"relative_error": check([found], [a @ b], 0)}


def quantised_parity(device: str, bits: int) -> Iterator[Figures]:
    """Whole and in batches, to the bit, against integers in plain torch."""
    model, args = _example(small(device), 2)
    ours, reference = (gnnopt.quantize(model, args, bits=bits, backend=x) for x in ("triton", "reference"))
    reference.load_state_dict(ours.state_dict())
    yield {"relative_error": check([ours(*args)], [expected := reference(*args)], 0)}
    yield {"batches_error": check([ours.partition(*args, parts=4, per_batch=2)()], [expected], 0)}


def quantised_speed(device: str, name: str, bits: int) -> Iterator[Figures]:
    """Each batch travels from pinned host memory, without its edges to other batches. The peers run in fp32."""
    graph = graph_on(device, name)
    (model, (x, index)), parts = _example(graph, 3), max(graph.num_nodes // _PART_NODES, 1)
    quantised = gnnopt.quantize(model, (x, index), bits=bits, backend="triton")
    batches = quantised.partition(x, index, parts=parts, per_batch=_PER_BATCH, drop_edges=True)
    batch_of = torch.from_numpy(metis(graph._structure, parts) // _PER_BATCH).to(device)
    looped, norms = gcn_norm(index, num_nodes=len(x))
    plain = pyg.GCN(*_WIDTHS, 3, _CLASSES, normalize=False).to(device).eval().requires_grad_(False)
    plain.load_state_dict(model.state_dict())

    def peer(forward: Callable[..., Tensor], describe: Callable[..., tuple[Tensor, ...]]) -> Entrant:
        parcels = []
        for own in ((batch_of == number).nonzero()[:, 0] for number in batch_of.unique()):
            edges = describe(*subgraph(own, looped, norms, relabel_nodes=True, num_nodes=len(x)), len(own))
            parcels.append((own, [y.cpu().pin_memory() if y.is_cuda else y for y in (x[own], *edges)]))

        def run() -> list[Tensor]:
            result = x.new_empty(len(x), _CLASSES)
            for own, parcel in parcels:
                result[own] = forward(*(y.to(device, non_blocking=True) for y in parcel))
            return [result]

        return Entrant.of(run)

    def as_list(index: Tensor, weights: Tensor, nodes: int) -> tuple[Tensor, ...]:
        return index, weights

    def as_csr(index: Tensor, weights: Tensor, nodes: int) -> tuple[Tensor, ...]:
        matrix = csr_matrix(index, nodes, weights)
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()

    def on_cusparse(h: Tensor, offsets: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
        matrix = torch.sparse_csr_tensor(offsets, columns, weights, (len(h),) * 2, check_invariants=False)
        for number, conv in enumerate(plain.convs):
            h = matrix @ conv.lin(h.relu() if number else h) + conv.bias
        return h

    torch.compiler.reset()
    peers = {"cusparse": lambda: peer(on_cusparse, as_csr), "pyg": lambda: peer(plain, as_list)}
    if device != "cpu":
        peers["torch.compile"] = lambda: peer(torch.compile(plain, dynamic=True), as_list)
    # At 8 bits the results are close, which shows that all run the same batches.
    yield from contest(device, Entrant.of(lambda: [batches()]), peers, 0.1 if bits == 8 else math.inf)
    yield {"batches": len(batches), "bytes_sent": batches.nbytes}
