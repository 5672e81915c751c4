"""Work on edges that needs a library's matrix product: it runs over a bounded number of edges at a time.

Backward runs each subgraph's forward again, so nothing but the operands is saved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from gnnopt.compat.state import without_autocast, without_transforms
from gnnopt.compat.tensors import is_plain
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
MOST_KEPT = 2**24
"""Edges times width. Beyond this, a gradient keeps nothing for a second derivative, which computes it again."""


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
        tensors, wanted = ctx.saved_tensors, [i for i, flag in enumerate(ctx.needs_input_grad[3:]) if flag]
        gradients = partial(_gradients, ctx.work, ctx.body, ctx.subgraphs, wanted)
        is_large = sum(x.graph.num_edges for x in ctx.subgraphs) * ctx.work.width > MOST_KEPT
        if is_large and torch.is_grad_enabled() and all(x is None or is_plain(x) for x in incoming):
            return None, None, None, *_Later.apply(gradients, *tensors, *incoming)
        return None, None, None, *gradients(*tensors, *incoming)


def _gradients(work: SubgraphLoop, body: Body, pieces: list[Subgraph], wanted: list[int], *given: Any) -> list[Any]:
    """Of the operands, from those and then the results' gradients."""
    tensors, incoming = given[: len(work.operands)], given[len(work.operands) :]
    totals: list[Tensor | None] = [None] * len(tensors)
    is_differentiated = torch.is_grad_enabled()
    for number, subgraph in enumerate(pieces):
        # Only the gradients can be a batch of `torch.vmap`'s.
        with without_transforms():
            parts = work.parts(number, subgraph, tensors)
            if not is_differentiated:
                parts = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(parts)]
        with torch.enable_grad(), without_autocast(), without_transforms():
            results = zip(body([subgraph.graph, *parts]), incoming, work.results, strict=True)
            live = [(y, gradient, side) for y, gradient, side in results if gradient is not None and y.requires_grad]
        seeds = [subgraph.rows_of(side, gradient) for _, gradient, side in live]
        leaves, options = [parts[i] for i in wanted], {"allow_unused": True, "create_graph": is_differentiated}
        found = torch.autograd.grad([y for y, _, _ in live], leaves, seeds, **options) if live else ()
        for i, part in zip(wanted, found, strict=False):
            if part is not None:
                ids = subgraph.rows.get(work.operands[i])  # type: ignore[arg-type]
                totals[i] = _add(totals[i], 0 if ids is None else len(tensors[i]), ids, part)
    return totals


class _Later(torch.autograd.Function):
    """Records a function only once it is differentiated. Many models ask for that of their forces, and never use it."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., list[Any]], *given: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given)
        return tuple(function(*given))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        flags, is_differentiated = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), without_transforms():
            # Each has a node of its own, since one may have been computed from another.
            given: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            results = zip(ctx.function(*given), incoming, strict=True)
        live = [(y, seed) for y, seed in results if seed is not None and y is not None and y.requires_grad]
        leaves, options = list(compress(given, flags)), {"allow_unused": True, "create_graph": is_differentiated}
        found = iter(torch.autograd.grad([y for y, _ in live], leaves, [x for _, x in live], **options) if live else ())
        return None, *(next(found, None) if flag else None for flag in flags)
