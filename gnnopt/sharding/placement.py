"""A program over one rank's rows as it is being built, and where each of the whole graph's values lies in it."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.location import user_line
from gnnopt.capture.problems import Problem
from gnnopt.compat import operators as private
from gnnopt.compat.symbols import expr_of
from gnnopt.compat.tensors import pytree
from gnnopt.ir import ops
from gnnopt.ir.info import Derives, NodeInfo, info, set_info
from gnnopt.ir.program import Node, Program, calls, extent, has_effect, is_tensor, op_name, shape, value
from gnnopt.ir.recipe import Recipe, Source
from gnnopt.ir.recursion import shallow
from gnnopt.sharding import part as parts
from gnnopt.sharding.axes import NEW, RESHAPES, SAME_NUMBERS, Axes, call_of, follows, is_random
from gnnopt.sharding.derived import SharedRecipes
from gnnopt.sharding.inputs import EITHER, ShardedCall

aten = torch.ops.aten

Layout = tuple[Hashable, ...]
"""The runs of rows along a split axis, in order. Each is a unit, a `Times`, or the mask that chose it."""
NODES, EDGES, WITH_HALO = ("nodes",), ("edges",), ("nodes", "halo")


class Times(NamedTuple):
    """As `flatten` makes: these rows `outer` times over, with `inner` consecutive ones for each."""

    outer: Any
    rows: Layout
    inner: int


class Placed(NamedTuple):
    node: Node
    axis: int = 0
    layout: Layout = ()
    """Empty for a whole value."""
    into: Layout = ()
    """For the places of selected rows, which are numbered on this rank alone: the rows that they lie among."""


class Placement:
    def __init__(self, fake_mode: Any, call: ShardedCall) -> None:
        self.call, self.program = call, Program(fx.Graph(), fake_mode, SharedRecipes())
        self.output: Node = self.program.graph.output([])
        self.placed: dict[Node, Any] = {}
        """By each node of the whole graph's program. One with several results may have a list."""
        self.conditions: list[tuple[Source, Any]] = []
        """The answers that the program rests on. All ranks get the same."""
        self.layouts: dict[Any, Layout] = {}
        """By the symbolic length that some split value has."""
        self.met: set[tuple[Any, Layout]] = set()
        """The length, symbolic or fixed, and the rows of each split value."""
        self.fillers: dict[Layout, tuple[Node, Any]] = {}
        """A graph and a side that have these rows."""
        self.counts: dict[Layout, Node] = {}
        self.subject = ""
        """What a refusal calls the work that is being placed."""
        self.part = self.input(lambda call: call.part, parts.Part, "ids")
        self._sizes: dict[Any, Node] = {}
        self._splits: dict[tuple[Node, int, Layout], Node] = {}
        self._recipes: dict[Node, Recipe | None] = {}

    def turn_to(self, subject: str, where: str, branch: int | None) -> None:
        """What is emitted or refused from now on is credited to this work."""
        self.subject = subject
        set_info(self.output, NodeInfo(where=where, branch=branch))

    def refuse(self, reason: str) -> NoReturn:
        if any(layout == (EITHER,) for _, layout in self.met):
            reason += ". Each node has one edge, so an input's lengths do not show which it holds; pass it whole"
        raise GiveUp(Problem(reason, info(self.output).where or user_line()))

    # Emitting

    def input(self, source: Source, stand_in: Any, derives: Derives = "") -> Node:
        with self.program.graph.inserting_before():
            node = self.program.graph.placeholder("input")
        set_info(node, NodeInfo(stand_in, source=source, derives=derives))
        return node

    def copied_input(self, old: Node, stand_in: Any) -> Node:
        set_info(node := self.input(info(old).source, stand_in), info(old), value=stand_in)
        return node

    def emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self.program.emit(target, *args, **kwargs)

    def emit_on_part(self, result: Any, target: Callable[..., Any], *args: Any) -> Node:
        return self.program.emit_as(result, target, self.part, *args)

    def copied(self, old: Node, result: Any, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.program.graph.call_function(target, tuple(args), dict(kwargs), name=op_name(old))
        set_info(node, info(old), value=result)
        return node

    def resized(self, result: Any, axis: int, length: Any) -> Any:
        """Stand-ins with another length along one axis, given as a node or a number."""
        length = value(length) if isinstance(length, fx.Node) else length

        def resize(x: Tensor) -> Tensor:
            sizes = (length if i == axis else size for i, size in enumerate(x.shape))
            return self.program.stand_in(sizes, x.dtype, x.device)

        return pytree.tree_map_only(Tensor, resize, result)

    def on_rows(self, x: Node, rows: Layout, operands: dict[Node, Node]) -> Node:
        """The same row-wise work on other rows, with some operands replaced by those that have them."""
        args, kwargs = fx.map_arg((x.args, x.kwargs), lambda y: operands.get(y, y))
        return self.copied(x, self.resized(value(x), 0, self.count(rows)), x.target, args, kwargs)

    def note(self, old: Node, placed: Any) -> None:
        self.placed[old] = placed
        if isinstance(placed, Placed) and placed.layout and is_tensor(old):
            self.met.add((length := shape(old)[placed.axis], placed.layout))
            if not isinstance(length, int):
                self.layouts.setdefault(length, placed.layout)

    # Sizes and questions

    def count(self, layout: Layout) -> Node:
        """Of this rank's rows. Its example is the largest on any rank, so that all optimise alike."""
        if layout not in self.counts and len(layout) > 1:
            self.counts[layout] = self.emit(operator.add, self.count(layout[:-1]), self.count(layout[-1:]))
        elif layout not in self.counts and isinstance(run := layout[0], Times):
            outer = (
                int(run.outer)
                if run.outer.is_Integer
                else self.input(self._source(run.outer), self.program.new_size(2), "size")
            )
            self.counts[layout] = self.emit(
                operator.mul, self.emit(operator.mul, self.count(run.rows), run.inner), outer
            )
        elif layout not in self.counts:
            unit = str(layout[0])
            size = self.program.new_size(max(self.call.lengths[unit]))
            self.counts[layout] = self.input(lambda call: call.lengths[unit][call.part.ranks.rank], size, "size")
        return self.counts[layout]

    def size(self, size: Any) -> Any:
        """One of the whole graph's, as an operand."""
        if isinstance(key := extent(size), int):
            return key
        if key not in self._sizes:
            self._sizes[key] = self.input(self._source(size), size, "size")
        return self._sizes[key]

    def _source(self, size: Any) -> Source:
        sizes: Any = self.program.fake_mode.shape_env
        return sizes.source(expr_of(size) if isinstance(size, torch.SymInt) else size)

    def expect(self, source: Source) -> Any:
        self.conditions.append((source, answer := source(self.call)))
        return answer

    def is_as_many(self, size: Any, layout: Layout) -> bool:
        """Whether it is the number of all nodes, or of all edges."""
        source = self._source(size)
        return self.expect(lambda call: source(call) == call.part.totals[layout[0]])

    def are_equal(self, *sizes: Any) -> bool:
        if extent(sizes[0]) == extent(sizes[1]):
            return True
        first, second = map(self._source, sizes)
        return self.expect(lambda call: first(call) == second(call))

    def layout_for(self, size: Any) -> Layout:
        """How so many rows are split, if any are."""
        return self.layouts.get(extent(size)) or next((x for x in (NODES, EDGES) if self.is_as_many(size, x)), ())

    def source_of(self, node: Node) -> Source | None:
        """If graphs, ids and sizes decide the value."""
        found = self.program.recipes.of([x for x in self.program.graph.nodes if x.op != "output"], self._recipes)[node]
        return found and self.program.recipes.source(found)

    def ask(self, target: Callable[..., Any], *args: Any) -> Any:
        """What such a function of the part returns; None if it could differ from call to call."""
        source = self.source_of(self.emit_on_part(None, target, *args))
        return source and self.expect(source)

    # Operands

    def own_ids(self, layout: Layout, device: torch.device) -> Node:
        """The whole graph's number for each row."""
        if not all((unit,) in (NODES, EDGES) for unit in layout):
            self.refuse("this needs the place of each row among all ranks', which only nodes and edges have")
        result = self.program.stand_in([value(self.count(layout))], torch.int64, device)
        return self.emit_on_part(result, parts.own_ids, layout, device)

    def numbers(self, old: Node) -> Node:
        node, _, _, into = self.placed[old]
        if not into:
            return node
        ids = self.emit(aten.index.Tensor, self.own_ids(into, value(node).device), [node])
        return self.cast(ids, value(node).dtype)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value(x).dtype == dtype else self.emit(private.to_copy.default, x, dtype=dtype)

    def is_split(self, old: Any) -> bool:
        return isinstance(old, fx.Node) and bool(getattr(self.placed[old], "layout", ()))

    def whole(self, old: Any) -> Any:
        """An operand, or a nest of them."""

        def one(x: Node) -> Node:
            if not isinstance(self.placed[x], Placed) or self.is_split(x):
                self.refuse(f"{self.subject} needs all ranks' rows at once")
            return self.placed[x].node

        return fx.map_arg(old, one)

    @shallow
    def split(self, old: Node, axis: int, layout: Layout) -> Node:
        """This rank's rows of a value. Those of a whole one are computed alone, where that can be done."""
        if self.is_split(old):
            if self.placed[old][1:3] != (axis, layout):
                self.refuse(f"{self.subject} pairs rows that are split between the ranks in different ways")
            return self.numbers(old)
        if (old, axis, layout) not in self._splits:
            self._splits[old, axis, layout] = self._own_rows(old, axis, layout)
        return self._splits[old, axis, layout]

    def _own_rows(self, old: Node, axis: int, layout: Layout) -> Node:
        result = value(old)
        if calls(old, ops.filled) and not axis:
            if layout in self.fillers:
                return self.emit(ops.filled, *self.fillers[layout], *old.args[2:])
            sizes = [self.count(layout), *result.shape[1:]]
            return self.emit(aten.full.default, sizes, old.args[3], dtype=result.dtype, device=result.device)
        is_repeatable = old.op == "call_function" and not has_effect(old) and not is_random(old)
        if is_repeatable and (call_of(old)[0] in NEW or not any(map(self._is_shared, old.all_input_nodes))):
            packet, given = call_of(old)
            if packet is aten.arange and (given.get("start", 0), given.get("step", 1)) == (0, 1):
                return self.cast(self.own_ids(layout, result.device), result.dtype)
            if (axes := follows(old, axis)) is not None:
                return self.along(old, axis, layout, axes).node
        return self.own_part(self.whole(old), axis, layout)

    def own_part(self, whole: Node, axis: int, layout: Layout) -> Node:
        return self.emit(aten.index_select.default, whole, axis, self.own_ids(layout, value(whole).device))

    def _is_shared(self, old: Node) -> bool:
        return self.is_split(old) or not isinstance(self.placed[old], Placed)

    def along(self, old: Node, axis: int, layout: Layout, axes: Axes) -> Placed:
        """The same operator on this rank's range of an axis. `axes` is what `follows` gave."""
        (packet, given), count = call_of(old), self.count(layout)
        result = self.resized(value(old), axis, count)
        keeps_places = len(axes) == 1 and (packet in SAME_NUMBERS or packet in RESHAPES or packet in _PICK)
        into = self.placed[next(iter(axes))].into if keeps_places and not _is_real(result) else ()
        operands = {x: self.placed[x].node if into else self.split(x, i, layout) for x, i in axes.items()}

        def sizes() -> list[Any]:
            return [count if i == axis else self.size(size) for i, size in enumerate(value(old).shape)]

        if packet in RESHAPES or packet is aten.expand:
            target = aten.expand.default if packet is aten.expand else aten.reshape.default
            x = next(iter(operands.values())) if operands else self.whole(old.args[0])
            if not axis and packet is not aten.expand and not any(axes.values()) and _has_fixed_rows(result):
                return Placed(
                    self.copied(old, result, ops.reshape_rows, (x, tuple(result.shape[1:])), {}), 0, layout, into
                )
            return Placed(self.copied(old, result, target, (x, sizes()), {}), axis, layout, into)

        def operand(x: Node) -> Node:
            # `new_zeros` reads only the type.
            return operands[x] if x in operands else self.placed[x].node if packet in NEW else self.whole(x)

        args, kwargs = fx.map_arg((old.args, old.kwargs), operand)
        args = list(args)
        if packet in NEW:
            args[list(given).index("size")] = sizes()
        elif packet is aten.repeat and not axes:
            args[1] = [count if i == axis else times for i, times in enumerate(args[1])]
        elif packet is aten.native_group_norm:
            args[3] = count
        elif packet is ops.rows_back and old.args[2] == (axis,):
            args[1] = [count]
        return Placed(self.copied(old, result, old.target, args, kwargs), axis, layout, into)

    def all_of(self, nodes: list[Node]) -> Node:
        return functools.reduce(functools.partial(self.emit, aten.add.Tensor), nodes)


_PICK = (aten.select, aten.unbind, aten.expand, aten.t, ops.reshape_rows, ops.expand_rows)


def _is_real(result: Any) -> bool:
    return any(x.dtype not in (torch.int32, torch.int64) for x in pytree.tree_leaves(result))


def _has_fixed_rows(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape[1:])
