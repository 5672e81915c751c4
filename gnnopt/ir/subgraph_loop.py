"""Work on edges that needs a library's matrix product: it runs over a bounded number of edges at a time.

Backward runs each subgraph's forward again, so nothing but the operands is saved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from gnnopt.compat.state import without_autocast, without_transforms
from gnnopt.graph.operators import accumulation_type
from gnnopt.graph.structure import Side, Structure
from gnnopt.graph.subgraphs import Subgraph, subgraphs
from gnnopt.ir.runner import Runner

if TYPE_CHECKING:
    from gnnopt.ir.program import Program

Whose = Side | Literal["shared", "seed"] | None
"""Whose rows a tensor has: those of the nodes on a side, or of the edges if None."""
Body = Callable[[Sequence[Any]], Sequence[Tensor]]

# A CPU wants a subgraph's values in its cache; a GPU wants enough work for each launch.
_NUMBERS = {"cpu": 2**21, "cuda": 2**26}
_MIN_EDGES = 256


@dataclass(eq=False)
class SubgraphLoop:
    """As a node's target it takes the graph and then the operands."""

    program: "Program"
    """From one subgraph and its rows of the operands to its rows of the results."""
    operands: list[Whose]
    results: list[Side | None]
    side: Side
    whole_rows: bool
    """False if the subgraphs' results simply add up, so that a hub may be cut."""
    width: int
    """The most numbers that any value has for one edge."""

    def __post_init__(self) -> None:
        self.__name__ = "subgraph_loop"

    def __call__(self, graph: Structure, *tensors: Tensor) -> Sequence[Tensor]:
        return self.run(Runner(self.program.graph), graph, *tensors)

    def run(self, body: Body, graph: Structure, *tensors: Tensor) -> Sequence[Tensor]:
        return _Function.apply(self, body, graph, *tensors)

    def subgraphs(self, graph: Structure, device: torch.device) -> list[Subgraph]:
        # A power of two, so that layers of similar widths share their subgraphs.
        edges = max(_NUMBERS.get(device.type, 2**21) >> (self.width - 1).bit_length(), _MIN_EDGES)
        return subgraphs(graph, self.side, edges, self.whole_rows, device)

    def parts(self, number: int, subgraph: Subgraph, tensors: Sequence[Tensor]) -> list[Tensor]:
        def part(role: Whose, x: Tensor) -> Tensor:
            if role == "seed":
                return x ^ (number * 0x1E3779B97F4A7C15 % 2**62)
            return subgraph.rows_of(role, x)

        return [part(role, x) for role, x in zip(self.operands, tensors, strict=True)]


def _add(total: Tensor | None, rows: int, ids: Tensor | None, part: Tensor) -> Tensor:
    """Ids do not repeat within a subgraph, so the sum is the same on every run."""
    part = part.to(accumulation_type(part.dtype))
    if ids is None:
        return part if total is None else total + part
    return (part.new_zeros((rows, *part.shape[1:])) if total is None else total).index_add_(0, ids, part)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: SubgraphLoop, body: Body, graph: Structure, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.work, ctx.body, ctx.subgraphs = work, body, work.subgraphs(graph, tensors[0].device)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        totals: list[Any] = [None] * len(work.results)
        for number, subgraph in enumerate(ctx.subgraphs):
            results = body([subgraph.graph, *work.parts(number, subgraph, tensors)])
            for i, (side, part) in enumerate(zip(work.results, results, strict=True)):
                totals[i] = _add(
                    totals[i], graph.counts[side] if side else graph.num_edges, subgraph.rows.get(side), part
                )
        return tuple(total.to(part.dtype) for total, part in zip(totals, results, strict=True))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        work, tensors, is_differentiated = ctx.work, ctx.saved_tensors, torch.is_grad_enabled()
        wanted = [i for i, flag in enumerate(ctx.needs_input_grad[3:]) if flag]
        totals: list[Tensor | None] = [None] * len(tensors)
        for number, subgraph in enumerate(ctx.subgraphs):
            # Only the gradients can be a batch of `torch.vmap`'s.
            with without_transforms():
                parts = work.parts(number, subgraph, tensors)
                if not is_differentiated:
                    parts = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(parts)]
            with torch.enable_grad(), without_autocast(), without_transforms():
                results = zip(ctx.body([subgraph.graph, *parts]), incoming, work.results, strict=True)
                live = [
                    (y, gradient, side) for y, gradient, side in results if gradient is not None and y.requires_grad
                ]
            seeds = [subgraph.rows_of(side, gradient) for _, gradient, side in live]
            leaves, options = [parts[i] for i in wanted], {"allow_unused": True, "create_graph": is_differentiated}
            found = torch.autograd.grad([y for y, _, _ in live], leaves, seeds, **options) if live else ()
            for i, part in zip(wanted, found, strict=False):
                if part is not None:
                    ids = subgraph.rows.get(work.operands[i])
                    totals[i] = _add(totals[i], 0 if ids is None else len(tensors[i]), ids, part)
        return None, None, None, *totals
