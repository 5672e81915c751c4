"""Finds the sums in a region that are sparse matrix products, and runs each on tiles or CSR as the graph suits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.structure import SIDES, Side, Structure
from gnnopt.ir import values as V
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.launch import Choice, KernelSummary, MakeCode
from gnnopt.kernels.plan import stored_as
from gnnopt.kernels.sequence import may_wait

METHODS = ("auto", "csr", "tiles")
MIN_DENSITY = 2.5
"""Tiles load a feature row once for each kept column, and CSR once for each edge. The margin pays for unfusing."""
MIN_WIDTH = 32
_UNDECIDED = object()


class TileKernel(NamedTuple):
    run: Callable[[Structure, Side, Tensor, Tensor | None], Tensor]
    source: str


class Product(NamedTuple):
    """`total` = the sum over edges of `gathered`, times a scalar `weight` if there is one."""

    total: Value
    gathered: Value
    weight: Value | None

    @classmethod
    def match(cls, total: Value) -> "Product | None":
        if total.op is not Op.EDGE_SUM or any(x.op in V.REDUCTIONS for x in V.walk(total.args)):
            return None
        term = total.args[0]
        for x, scale in (term.args, term.args[::-1]) if term.op is Op.MUL else [(term, None)]:
            weight = scale.args[0] if scale is not None and scale.op is Op.EXPAND else scale
            if (
                stored_as(x).op is Op.GATHER
                and {stored_as(x).attr, total.attr} == set(SIDES)
                and (weight is None or weight.size == 1)
            ):
                return cls(total, stored_as(x), weight and V.spread(weight, term.domain))
        return None


class Route(NamedTuple):
    """A product that runs on tiles, and the routes of the work before and after it. None stands for CSR throughout."""

    product: Product
    before: "Route | None"
    after: "Route | None"


class TilesOrCsr:
    """Runs like the region's own code. A product on tiles splits the region into what comes before it and after.

    Ordering a graph for tiles costs many products, so "auto" takes CSR the first time that it meets a graph. Under
    deterministic algorithms it chooses at once, and every call then gives the same bits.
    """

    def __init__(self, region: Region, make_code: MakeCode, tiles: TileKernel | None, method: str) -> None:
        self._region, self._make_code, self._tiles, self._method = region, make_code, tiles, method
        self._whole = make_code(region)
        self.sequence = self._whole.sequence
        self._values = V.walk(region.outputs)
        self._obstacles = {x: self._obstacle(x) for x in map(Product.match, self._values) if x}
        self._candidates = [product for product, obstacle in self._obstacles.items() if not obstacle]
        self._parts: dict[Product, tuple[TilesOrCsr, TilesOrCsr]] = {}

    def wanted(self) -> list[str]:
        return self._whole.wanted()

    def libraries(self) -> Any:
        return self._whole.libraries()  # type: ignore[attr-defined]

    def _obstacle(self, product: Product) -> str | None:
        if self._tiles is None:
            return "this back end has no tensor cores"
        if self._method != "auto":
            return "CSR was asked for" if self._method == "csr" else None
        if self._region.dtype == torch.float64:
            return "float64 gains nothing from tensor cores"
        if product.total.size < MIN_WIDTH:
            return f"the width, {product.total.size}, is under {MIN_WIDTH}"
        if sum(product.gathered in x.args for x in self._values) > 1:
            return "other work reads the same rows on each edge"
        return None

    def _choice(self, graph: Structure, product: Product) -> Choice:
        if reason := self._obstacles[product] or (None if graph.num_edges else "there are no edges"):
            return Choice("csr", reason)
        if self._method == "tiles":
            return Choice("tiles", "tiles were asked for")
        density = graph.ordering(product.total.attr, self._whole.device).density
        reason = f"the tile density is {density:.2f} edges per kept column, and tiles pay from {MIN_DENSITY}"
        if density < MIN_DENSITY:
            return Choice("csr", reason)
        return Choice("tiles", reason + ("" if self._chooses_at_once() else ", once the graph comes back"))

    def _chooses_at_once(self) -> bool:
        return self._method != "auto" or torch.are_deterministic_algorithms_enabled()

    def _is_ready(self, graph: Structure) -> bool:
        """Whether to choose for this graph now."""
        if self._chooses_at_once():
            return True
        if graph.cache.find(self._whole):
            return may_wait(self._whole.device)
        graph.cache.get(self._whole, lambda: "met")
        return False

    def _on_tiles(self, graph: Structure) -> Product | None:
        product = next((x for x in self._candidates if self._choice(graph, x).method == "tiles"), None)
        if product is not None and product not in self._parts:
            region, total = self._region, product.total
            operands = [product.gathered.args[0], *filter(None, [product.weight])]
            result = V.argument(len(region.inputs), total.domain, total.shape)
            # The tiles' kernel reads an input in its own type.
            given = region.typed_inputs
            before = region.like(given, [(x, given.get(stored_as(x), region.dtype)) for x in operands])
            rest = V.substitute(region.outputs, {total: result})
            types = [dtype for _, dtype in region.typed_outputs]
            after = region.like(given | {result: region.dtype}, list(zip(rest, types, strict=True)))
            first, second = (TilesOrCsr(part, self._make_code, self._tiles, self._method) for part in (before, after))
            self._parts[product] = first, second
        return product

    def route(self, graph: Structure) -> Route | None:
        """Each call counts as a meeting with the graph."""
        if not self._candidates:
            return None
        if (route := graph.cache.find(self, default=_UNDECIDED)) is _UNDECIDED:
            return graph.cache.get(self, lambda: self._chosen(graph)) if self._is_ready(graph) else None
        return route

    def _chosen(self, graph: Structure) -> Route | None:
        product = self._on_tiles(graph)
        return product and Route(product, *(part._chosen(graph) for part in self._parts[product]))

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.run_on(self.route(graph), graph, tensors)

    def run_on(self, route: Route | None, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        if route is None:
            return self._whole.run(graph, tensors)
        assert self._tiles
        (before, after), total = self._parts[route.product], route.product.total
        x, *weight = before.run_on(route.before, graph, tensors)
        y = self._tiles.run(graph, total.attr, x.view(-1, total.size), weight[0].view(-1) if weight else None)
        del x, weight
        return after.run_on(route.after, graph, [*tensors, y.view(-1, *total.shape)])

    def identity(self, route: Route | None) -> Any:
        """The generated source that runs on a route, and what it is given."""
        if route is None:
            return self._whole.sources, self._whole.sequence
        before, after = self._parts[route.product]
        return before.identity(route.before), after.identity(route.after)

    def summaries(self, graph: Structure) -> list[KernelSummary]:
        if (product := self._on_tiles(graph)) is None:
            return self._whole.summaries(graph)
        assert self._tiles
        before, after = self._parts[product]
        return [*before.summaries(graph), KernelSummary("tiles", 1, self._tiles.source), *after.summaries(graph)]

    def choices(self, graph: Structure) -> list[Choice]:
        """One for each sum over edges."""
        if (product := self._on_tiles(graph)) is not None:
            return [self._choice(graph, product), *self._parts[product][1].choices(graph)]
        fused = Choice("csr", "it is fused with other work on edges")
        sums = [x for x in self._values if x.op is Op.EDGE_SUM]
        return [self._choice(graph, x) if (x := Product.match(total)) else fused for total in sums]
