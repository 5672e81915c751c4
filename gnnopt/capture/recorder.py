"""Builds a functional fx graph from the operators that run on fake tensors."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sympy.logic.boolalg import BooleanAtom
from torch import Tensor, fx

from gnnopt.capture.location import Unsupported, user_line
from gnnopt.capture.patches import tracing
from gnnopt.capture.sizes import Sizes
from gnnopt.capture.snapshot import is_ids
from gnnopt.compat.fakes import FakeTensor, FakeTensorMode
from gnnopt.compat.state import is_autocast_on, without_autocast, without_dispatch_modes, without_function_modes
from gnnopt.compat.symbols import expr_of
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.ir import ops
from gnnopt.ir.derived import Recipe, Recipes, Source
from gnnopt.ir.program import Node, SymbolicEdges, value

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SCATTERED = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default)


class Recorder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.fake_mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
        self.fake_mode.cache_enabled = False  # With symbolic sizes, an entry costs more to make than it saves.
        self.graph = fx.Graph()
        self.recipes = Recipes()
        self.on_message: Callable[[], None] = lambda: None
        self.training = torch.is_grad_enabled()
        self.recording = True
        self.refusal: Unsupported | None = None
        """A reason to end the trace that arose where it could not be raised."""
        self.nodes: dict[int, tuple[Any, Node | None]] = {}
        """Each object seen, kept alive so that its id stays its own. No node means that its memory was overwritten."""
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._size_nodes: dict[Any, Node] = {}
        self.inputs: dict[int, tuple[Tensor, Node, bool]] = {}
        """By storage: an input, its placeholder, and whether the model may write to it."""
        self._volatile: set[Node] = set()
        self.views: dict[int, tuple[Any, Tensor, Any]] = {}
        """How each view that can be written through was made: the operator, the base, and the other operands."""
        self._recipes: dict[Node, Recipe | None] = {}
        self._integers: dict[Recipe, Any] = {}
        self._mark: Any = None
        self._numbers = itertools.count()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self.recording, self.sizes.in_model
        self.recording = self.sizes.in_model = False
        try:
            with without_function_modes():
                yield
        finally:
            self.recording, self.sizes.in_model = before

    @contextmanager
    def marking(self, mark: Any) -> Iterator[None]:
        before, self._mark = self._mark, mark
        try:
            yield
        finally:
            self._mark = before

    def add_input(self, source: Source, stand_in: Any) -> Node:
        with self.graph.inserting_before():
            node = self.graph.placeholder(f"input{next(self._numbers)}")
        has_ids = isinstance(stand_in, SymbolicEdges) or (isinstance(stand_in, Tensor) and is_ids(stand_in))
        node.meta.update(source=source, derives="ids" if has_ids else "size" * isinstance(stand_in, _SYMBOLIC))
        self._bind(stand_in, node)
        return node

    def add_tensor(self, source: Source, real: Tensor, sizes: dict[int, Any], *, writable: bool = False) -> Tensor:
        """A fake stand-in of an input, with `sizes` by axis in place of its own."""
        with self.paused(), self.fake_mode:
            if type(real) not in (Tensor, torch.nn.Parameter) or real.layout != torch.strided or real.is_nested:
                raise Unsupported(
                    f"only plain dense tensors can be compiled, not a {real.layout} {type(real).__name__}"
                )
            shape = [sizes.get(axis, size) for axis, size in enumerate(real.shape)]
            fake = torch.empty(shape, dtype=real.dtype, device=real.device, requires_grad=real.requires_grad)
            if isinstance(real, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, real.requires_grad)
            self.inputs[storage_of(fake)] = fake, self.add_input(source, fake), writable and not real.requires_grad
        self._fakes.setdefault(id(real), (real, fake))
        return fake

    def add_ids(self, source: Source) -> Tensor:
        """A vector of ids that a graph holds."""
        with self.for_real():
            real = source(self.sizes.call)
        with self.paused():
            length = self.new_integer(lambda call: len(source(call)), len(real), is_length=False)
        return self.add_tensor(source, real, {0: length})

    def add_pooling(self, members: Tensor, groups: Any) -> SymbolicEdges:
        """The graph with an edge for each of `members`, to the group that it names."""
        with self.paused():
            edges = SymbolicEdges({"src": groups, "dst": groups}, members.shape[0], bipartite=False, is_pooling=True)
            self.record(ops.make_graph, self.operands((members, members, groups, groups), {}), edges)
        return edges

    def recipe(self, node: Node) -> Recipe | None:
        if node not in self._recipes:
            self.recipes.of([x for x in self.graph.nodes if x not in self._recipes], self._recipes)
        return self._recipes[node]

    def evaluate(self, wanted: Recipe) -> tuple[Source, Any]:
        """The source of a derived value, and the value in this call."""
        source = self.recipes.source(wanted)
        with self.for_real():
            return source, source(self.sizes.call)

    def integer(self, wanted: Recipe, *, is_length: bool) -> Any:
        if wanted not in self._integers:
            self._integers[wanted] = self.new_integer(*self.evaluate(wanted), is_length=is_length)
        return self._integers[wanted]

    def new_integer(self, source: Source, answer: int, *, is_length: bool) -> Any:
        """A symbol for a derived integer. Like a graph's count, a tensor's length may turn out to be 0 or 1."""
        sizes = self.sizes
        sizes.conditions.integers.append(source)
        sizes.call.derived += (answer,)
        integer = sizes.new(answer, answer + (sizes.shift or 2 * (answer < 2)), fixed=answer < 2 and not is_length)
        if not is_length:
            sizes.require_several(integer)
        return integer

    def fake(self, x: Any) -> Any:
        """A real tensor that the model reaches through a global or a closure is an input, by reference."""
        if not isinstance(x, Tensor) or isinstance(x, FakeTensor):
            return x
        if id(x) not in self._fakes:
            self.add_tensor(lambda call: x, x, {})
            self.sizes.conditions.answers.append(
                (lambda call: (x.shape, x.dtype, x.requires_grad), (x.shape, x.dtype, x.requires_grad))
            )
        return self._fakes[id(x)][1]

    def node(self, x: Any) -> Any:
        """An argument as the graph holds it."""
        if isinstance(x, _SYMBOLIC):
            return self._size_node(x)
        if self.refusal:
            raise self.refusal
        x = self.fake(x)
        if id(x) not in self.nodes:
            if isinstance(x, Tensor):
                raise Unsupported("a tensor was made outside torch's operators")
            return x
        if (node := self.nodes[id(x)][1]) is None:
            if id(x) in self.views:
                op, base, rest = self.views[id(x)]
                return self.record(op, ((self.node(base), *rest), {}), x)
            raise Unsupported("a tensor is used after an in-place write through another view of it")
        return node

    def _size_node(self, size: Any) -> Any:
        expr = expr_of(size)
        if expr.is_number or isinstance(expr, BooleanAtom):
            return self.sizes.conditions.source(expr)(self.sizes.call)
        if expr not in self._size_nodes:
            self._size_nodes[expr] = self.add_input(self.sizes.conditions.source(expr), size)
        return self._size_nodes[expr]

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, list | tuple):
            node.meta["val"] = result
            for position, item in enumerate(result):
                if item is not None:
                    self._bind(item, self._add(operator.getitem, (node, position), {}))
            return
        self.nodes[id(result)] = result, node
        node.meta["val"] = result

    def _add(self, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs, name=getattr(target, "__name__", "call"))
        node.meta.update(where=user_line(), mark=self._mark)
        return node

    def operands(self, args: Any, kwargs: Any) -> Any:
        def operand(x: Any) -> Any:
            node = self.node(x)
            if isinstance(x, Tensor) and self.training and not torch.is_grad_enabled() and x.is_floating_point():
                node, attached = self._add(aten.detach.default, (node,), {}), node
                node.meta["val"] = value(attached)
            return node

        return pytree.tree_map(operand, (args, kwargs))

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an operator and record it whole."""
        if not self.recording:
            return target(*args, **kwargs)
        with self.paused():
            operands = self.operands(args, kwargs)
            args, kwargs = pytree.tree_map(self.fake, (args, kwargs))
            result = target(*args, **kwargs)
            if isinstance(result, Tensor) and any(result is x for x in args):
                result = aten.alias.default(result)
            if pytree.tree_any(lambda x: isinstance(x, Tensor), result):
                self.record(target, operands, result)
            if (target in SCATTERED or target in _RESHAPES) and torch.is_grad_enabled() == self.training:
                self.views[id(result)] = target, args[0], operands[0][1:]
            return result

    def call_on_graph(self, op: Callable[..., Tensor], edges: SymbolicEdges, *args: Any) -> Tensor:
        if isinstance(x := args[0], Tensor):
            if not x.is_floating_point() and op is not ops.to_edges:
                raise Unsupported(f"messages are {x.dtype}, and kernels compute in floating point")
            with self.paused():
                for size in x.shape[1:]:
                    int(size)  # Kernels are specialised on widths.
            self.on_message()
            if x.is_cuda and x.dtype == torch.float32 and torch.is_autocast_enabled("cuda"):
                args = (x.to(torch.get_autocast_dtype("cuda")), *args[1:])  # As DGL does, on a GPU only.
        with without_autocast():
            return self.call(op, edges, *args)

    def call_product(self, target: Callable[..., Tensor], *args: Any) -> Tensor:
        """Record an operator whole, after the casts that autocast would make inside it."""
        if is_autocast_on():
            with self.paused():
                dtype = target(*map(self.fake, args)).dtype
            is_cast = target is not aten.layer_norm.default or dtype == torch.float32
            args = tuple(
                x.to(dtype) if is_cast and isinstance(x, Tensor) and x.is_floating_point() else x for x in args
            )
        with without_autocast():
            return self.call(target, *args)

    def record(self, target: Any, operands: Any, result: Any, *, effect: bool = False) -> Node:
        node = self._add(target, *operands)
        node.meta["effect"] = effect or draws(target)
        self._bind(result, node)
        return node

    def call_with_effect(self, target: Any, stand_in: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call to `target` that must run, in order. `stand_in` gives its fake result."""
        with self.paused():
            operands = self.operands(args, kwargs)
            result = stand_in()
            self.record(target, operands, result, effect=True)
            return result

    def mark_volatile(self, buffer: Tensor) -> None:
        """Note an input that an operator updates without declaring it."""
        if (node := self.node(buffer)).op != "placeholder":
            raise Unsupported("running statistics are kept outside a buffer")
        self._volatile.add(node)

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Run code on real tensors in the middle of a trace."""
        with (
            self.paused(),
            tracing(None),
            without_dispatch_modes(),
            torch.set_grad_enabled(self.training),
        ):
            yield

    def finish(self, results: list[Any]) -> None:
        outputs = [self.node(x) for x in results]
        for fake, placeholder, _ in self.inputs.values():
            if (latest := self.node(fake)) is not placeholder:
                self.record(aten.copy_.default, ((placeholder, latest), {}), fake, effect=True)
                self._volatile.add(placeholder)
        for node in self._volatile:
            for user in node.users:
                user.meta["effect"] = True
        self.graph.output(outputs)
        # Sizes that turned out equal are one input, so that what is computed from them can be merged.
        first: dict[Any, Node] = {}
        for node in self._size_nodes.values():
            if first.setdefault(expr_of(value(node)), node) is not node:
                node.replace_all_uses_with(first[expr_of(value(node))])
        self._size_nodes = first


def draws(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
