"""Compares a region's kernels with plain torch, on a small graph and on random numbers.

A derivative is given the checkpoints of its own side's forward pass, so that a maximum is one that some edge reaches.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.keyed import Keyed
from gnnopt.graph.structure import Structure
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.evaluate import evaluate
from gnnopt.ir.ids import within
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value

NODES, EDGES, HUB_EDGES = 83, 400, 150
_DRAWS = 3
"""A rounding can tip a comparison, so one draw that differs proves nothing."""
_TOLERANCES = {8: (1e-7, 1e-6), 4: (1e-3, 32), 2: (2e-2, 2**17)}
"""By the bytes in a number: a share of the result, and a multiple of the error that plain torch makes in float32."""
_KEEP_SIGNS = V.LAYOUT | V.IDENTITIES | V.REDUCTIONS | {Op.ADD, Op.MUL, Op.DIV, Op.WHERE, Op.GATHER, Op.TOTAL}


class Step(NamedTuple):
    """A region with its kernels. The next step's first inputs are some of this one's, and then its checkpoints."""

    region: Region
    run: Callable[[Structure, Sequence[Tensor]], list[Tensor]]
    kept: Sequence[int] = ()
    num_outputs: int = 0


def small_graph(bipartite: bool = False) -> Structure:
    """On each side it has a hub and nodes with no edge. Some edges are parallel."""
    generator, counts = torch.Generator().manual_seed(0), (NODES, NODES - 2 * bipartite)
    src, dst = (torch.randint(count - 2, (EDGES + 2 * HUB_EDGES,), generator=generator) for count in counts)
    src[:HUB_EDGES], dst[EDGES + HUB_EDGES :] = 1, 2
    return Structure(src, dst, *counts)


@functools.cache
def _keyed_graph(bipartite: bool) -> Structure:
    graph, generator = small_graph(bipartite), torch.Generator().manual_seed(1)
    keys = [(torch.randint(count - 1, (graph.num_edges,), generator=generator), count) for count in (4, 7, 19)]
    return Keyed(graph, keys, within)


def agrees(steps: Sequence[Step], device: torch.device, is_coarse: bool) -> bool:
    """Of the last step's results. `is_coarse` says that its kernels may round to 16 bits whatever its types."""
    regions, graph = [step.region for step in steps], _keyed_graph(steps[0].region.bipartite)
    types = [t for x in regions for t in (x.dtype, x.storage, *x.input_types, *x.output_types) if t]
    share, multiple = _TOLERANCES[2 if is_coarse else min(t.itemsize for t in types if t.is_floating_point)]

    def plain(dtype: torch.dtype) -> list[Step]:
        return [x._replace(run=functools.partial(evaluate, dataclasses.replace(x.region, dtype=dtype))) for x in steps]

    def is_close(ours: Tensor, exact: Tensor, rounded: Tensor) -> bool:
        known = rounded.isfinite() & exact.isfinite()
        ours, exact, rounded = (x[known].double() for x in (ours.cpu(), exact, rounded))
        if not len(exact):
            return True
        allowed = share * (exact.abs() + exact.abs().mean() + 0.01) + multiple * (rounded - exact).abs().max()
        return bool(((ours - exact).abs() <= allowed).all())

    def draw_agrees(seed: int) -> bool:
        ours = _results(steps, graph, seed, device)
        exact, rounded = (_results(plain(t), graph, seed, torch.device("cpu")) for t in (torch.float64, torch.float32))
        # Rounding to the kernel's type makes an overflow there no difference.
        return all(
            is_close(a, b, c.where(c.to(a.dtype).isfinite(), torch.inf))
            for x, a, b, c in zip(regions[-1].outputs, ours, exact, rounded, strict=True)
            if x.kind == "real"
        )

    return any(map(draw_agrees, range(_DRAWS)))


def _results(steps: Sequence[Step], graph: Structure, seed: int, device: torch.device) -> list[Tensor]:
    generator, tensors = torch.Generator().manual_seed(seed), list[Tensor]()
    for region, run, kept, num_outputs in steps:
        tensors += [x.to(device) for x in _drawn(region, graph, generator)[len(tensors) :]]
        outputs = run(graph, tensors)
        tensors = [*(tensors[i] for i in kept), *outputs[num_outputs:]]
    return outputs


def _drawn(region: Region, graph: Structure, generator: torch.Generator) -> list[Tensor]:
    """Inputs that keep results finite: small, and positive beneath a root, a logarithm or a division."""
    counts = {"edge": graph.num_edges, "node": graph.counts["dst"], **graph.counts}
    positive, matrices = set[Value](), set[Value]()
    for x in reversed(V.walk(region.outputs)):
        if x.op in (Op.SQRT, Op.LOG, Op.LOG1P, Op.POW) or (x in positive and x.op in _KEEP_SIGNS):
            positive.update(x.args)
        positive.update(x.args[1:] if x.op is Op.DIV else ())
        matrices.update(V.walk(x.args[1:]) if x.op is Op.PRODUCT else ())

    def drawn(x: Value, dtype: torch.dtype) -> Tensor:
        shape = x.shape if x.domain is Domain.NONE else (counts[x.domain.value], *x.shape)
        numbers = torch.randn(shape, generator=generator, dtype=torch.float64)
        if x.kind != "real":
            return numbers > 0 if x.kind == "mask" else (numbers.abs() * 2**58).long()
        numbers = (numbers.abs() + 1) / 2 if x in positive else numbers / 2
        return (numbers * (x.size**-0.25 if x in matrices else 1)).to(dtype)

    return [drawn(*typed) for typed in region.typed_inputs.items()]
