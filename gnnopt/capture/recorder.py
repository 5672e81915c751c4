"""Builds a functional fx graph from the operators that run on fake tensors."""

import itertools
import math
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from sympy.logic.boolalg import BooleanAtom
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from gnnopt.capture.copies import Copies
from gnnopt.capture.found_sizes import FoundSizes
from gnnopt.capture.interpreter.budget import OPERATOR
from gnnopt.capture.interpreter.machine import Machine
from gnnopt.capture.interpreter.reads import Ref, source_of
from gnnopt.capture.interpreter.signals import Site, Unsupported
from gnnopt.capture.lessons import Lessons
from gnnopt.capture.settings import Settings
from gnnopt.capture.sizes import Sizes
from gnnopt.compat import operators as private
from gnnopt.compat.fakes import quiet, symbolic_shape_rules
from gnnopt.compat.shape_cache import Fakes
from gnnopt.compat.state import is_autocast_on, without_autocast, without_dispatch_modes, without_function_modes
from gnnopt.compat.symbols import example_of, expr_of
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.graph.devices import common_device
from gnnopt.ir import ops
from gnnopt.ir.derived import Recipes
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, SymbolicEdges, arguments, is_static, value
from gnnopt.ir.recipe import Recipe, Source
from gnnopt.ir.registry import Role, entry_of
from gnnopt.ir.strides import Order, strides_for
from gnnopt.plan.terms import CALL

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SCATTERED = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_DERIVED = "something that the graph decides"
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default)


LOCK = threading.RLock()
"""torch's modes keep some state for the whole process, so threads take turns at fake tensors."""


def is_ids(tensor: Tensor) -> bool:
    return not tensor.dtype.is_floating_point and not tensor.dtype.is_complex and tensor.dim() > 0


class Recorder:
    """Records one plan after another. `current` gives the stand-in for a fake tensor of an earlier one."""

    def __init__(
        self, vm: Machine, lessons: Lessons, current: Callable[[Tensor], Tensor], modes: Callable[["Recorder"], Any]
    ) -> None:
        self.vm, self.lessons, self._current = vm, lessons, current
        self.sizes = Sizes(vm, lessons)
        self.fake_mode = Fakes(self.sizes)
        saved = weakref.WeakMethod(self._note_saved)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved()(x), lambda x: x)  # type: ignore[misc]
        self._modes = self.fake_mode, *modes(self)
        self.recording = True
        self.mark: Any = None
        self.callbacks = 0
        """How many native calls on stand-ins are waiting for the model's code, as `update_all` does."""
        self._active: ExitStack | None = None
        self._lasting: dict[int, tuple[Any, Source]] = {}
        self._numbers = itertools.count()
        self._in_call: tuple[Site | None, int] = None, 0

    def begin(self, settings: Settings) -> None:
        self.settings, self.training = settings, settings.start.grad
        self.graph, self.recipes = fx.Graph(), Recipes()
        self.nodes: dict[int, tuple[Any, Node | Site | None]] = {}
        """Each object seen, kept alive so that its id stays its own. A site is the call that overwrote its memory."""
        self.sharing: dict[int, list[int]] = defaultdict(list)
        """By storage, the ids of the tensors among them."""
        self.inputs: dict[int, tuple[Tensor, Ref]] = {}
        """By storage."""
        self.written: dict[int, Site | None] = {}
        """The storage of each input that is changed, and the first call that does so."""
        self.volatile: set[Node] = set()
        self.saved: set[int] = set()
        """The storages that eager's autograd keeps for backward."""
        self.saves_after_writing = False
        self.views: dict[int, tuple[Any, Tensor, Any]] = {}
        """How each view that can be written through was made: the operator, the base, and the other operands."""
        self.copies = Copies(self)
        self._size_nodes: dict[Any, Node] = {}
        self._recipes: dict[Node, Recipe | None] = {}
        self.found = FoundSizes(self)

    @property
    def is_active(self) -> bool:
        return self._active is not None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, operators are recorded. Fake tensors stay out of the caller's modes and saved-tensor hooks."""
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def asking(self) -> Iterator[None]:
        """For the model's questions about shapes, and its arithmetic on them."""
        with LOCK, without_function_modes():
            self.sizes.in_model = True
            try:
                yield
            finally:
                self.sizes.in_model = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a return to the interpreter from code that runs while it is active."""
        self._leave()
        self.callbacks += 1
        try:
            yield
        finally:
            self.callbacks -= 1
            self._enter()

    def _enter(self) -> None:
        assert self._active is None
        self._active = stack = ExitStack()
        context: Any
        for context in (LOCK, quiet(), without_dispatch_modes(), torch.inference_mode(False), self._hooks):
            stack.enter_context(context)
        self.settings.apply(stack)
        for context in self._modes:
            stack.enter_context(context)
        self.sizes.in_model = True

    def _note_saved(self, x: Tensor) -> None:
        self.saved.add(storage_of(x))
        self.saves_after_writing |= bool(self.written or self.vm.state.effects)

    def _leave(self) -> None:
        assert self._active is not None
        self.sizes.in_model, stack, self._active = False, self._active, None
        stack.close()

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
        before, self.mark = self.mark, mark
        try:
            yield
        finally:
            self.mark = before

    def add_input(self, source: Source, stand_in: Any) -> Node:
        with self.graph.inserting_before():
            node = self.graph.placeholder(f"input{next(self._numbers)}")
        has_ids = isinstance(stand_in, SymbolicEdges) or (isinstance(stand_in, Tensor) and is_ids(stand_in))
        self.vm.budget.has_new_ids |= has_ids
        info(node).source = source
        info(node).derives = "ids" if has_ids else "size" if isinstance(stand_in, _SYMBOLIC) else ""
        self.bind(stand_in, node)
        return node

    def add_graph(self, edges: SymbolicEdges, source: Source) -> None:
        """It becomes an input of each plan that uses it."""
        self._lasting[id(edges)] = edges, source

    def add_tensor(self, ref: Ref, shape: list[Any], order: Order, *, is_parameter: bool, **options: Any) -> Tensor:
        """A stand-in for an input."""
        with self.for_real(), torch.inference_mode(False), self.fake_mode:
            fake = (
                torch.empty_strided(shape, strides_for(shape, order), **options)
                if order
                else torch.empty(shape, **options)
            )
            if is_parameter:
                fake = torch.nn.Parameter(fake, fake.requires_grad)
            elif fake.requires_grad:
                # No leaf, which could not be written in place.
                fake = fake.as_strided(shape, fake.stride()) if order else fake.clone()
            self.add_input(source_of(ref), fake)
            self.inputs[storage_of(fake)] = fake, ref
        return fake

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

    def evaluate(self, wanted: Recipe) -> Any:
        with self.for_real():
            return self.recipes.source(wanted)(self.vm.reader.call)

    def read(self, wanted: Recipe) -> Ref:
        """A derived value that may differ from call to call."""
        self.vm.budget.work += OPERATOR
        with self.for_real():
            ref = self.vm.reader.read("{0}({1})", self.recipes.source(wanted), CALL, path=_DERIVED, key=wanted)
        ref.varies = True
        return ref

    def expect(self, wanted: Recipe, about: str = _DERIVED) -> Any:
        """A derived value that must be the same on later calls."""
        with self.for_real():
            return self.vm.reader.expect("{0}({1})", self.recipes.source(wanted), CALL, about=about, key=wanted)

    def fake(self, x: Any) -> Any:
        return self._current(x) if isinstance(x, Tensor) and id(x) not in self.nodes else x

    def node(self, x: Any) -> Any:
        """An argument as the graph holds it."""
        if isinstance(x, _SYMBOLIC):
            return self._size_node(x)
        x = self.fake(x)
        if id(x) not in self.nodes:
            return self.add_input(self._lasting[id(x)][1], x) if id(x) in self._lasting else x
        if not isinstance(node := self.nodes[id(x)][1], fx.Node):
            if id(x) in self.views:
                op, base, rest = self.views[id(x)]
                return self.record(op, ((self.node(base), *rest), {}), x)
            raise Unsupported("a tensor is written in place, and then read through another view", site=node)
        return node

    def _size_node(self, size: Any) -> Any:
        expr = expr_of(size)
        if expr.is_number or isinstance(expr, BooleanAtom):
            return self.sizes.source(expr)(self.vm.reader.call)
        if not self.sizes.may_replace(expr):
            return self.found.node_for(expr, size)
        if expr not in self._size_nodes:
            self._size_nodes[expr] = self.add_input(self.sizes.source(expr), size)
        return self._size_nodes[expr]

    def bind(self, result: Any, node: Node) -> None:
        if isinstance(result, list | tuple):
            info(node).value = result
            for position, item in enumerate(result):
                if item is not None:
                    self.bind(item, self._add(operator.getitem, (node, position), {}))
            return
        if isinstance(result, Tensor) and id(result) not in self.nodes:
            self.sharing[storage_of(result)].append(id(result))
        self.nodes[id(result)] = result, node
        info(node).value = result

    def _add(self, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs, name=getattr(target, "__name__", "call"))
        info(node).where, info(node).mark = self.vm.where(), self.mark
        return node

    def operands(self, args: Any, kwargs: Any) -> Any:
        def operand(x: Any) -> Any:
            node = self.node(x)
            self.copies.note_read(x)
            if isinstance(x, Tensor) and self.training and not torch.is_grad_enabled() and x.is_floating_point():
                node, attached = self._add(aten.detach.default, (node,), {}), node
                info(node).value = value(attached)
            return node

        return map_aggregate((args, kwargs), operand)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an operator and record it whole."""
        if not self.recording:
            return target(*args, **kwargs)
        with self.paused():
            operands = self.operands(args, kwargs)
            args, kwargs = map_aggregate((args, kwargs), self.fake)
            with symbolic_shape_rules():
                result = target(*args, **kwargs)
                if target in (aten.matmul.default, aten.linear.default) and result.dim() > 2:
                    # Its shape rule gives a view of a tensor that was never recorded, which could not be written to.
                    result = private.unsafe_view.default(result, result.shape)
            if isinstance(result, Tensor) and any(result is x for x in args):
                result = aten.alias.default(result)
            if isinstance(result, Tensor) or pytree.tree_any(lambda x: isinstance(x, Tensor), result):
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
        with without_autocast():
            return self.call(op, edges, *args)

    def call_product(self, target: Callable[..., Tensor], *args: Any) -> Tensor:
        """Record an operator whole, after the casts that autocast would make inside it."""
        with self.paused():
            common_device(x for x in args if isinstance(x, Tensor))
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
        info(node).effect = effect = effect or (draws(target) and arguments(node).get("dropout_p") != 0)
        self.bind(result, node)
        self._charge(node, result)
        # If the call is refused after all, what it did cannot simply be left unused.
        self.vm.tick += effect
        return node

    def _charge(self, node: Node, result: Any) -> None:
        """One native call may make many operators, as a scripted function does."""
        vm, target = self.vm, node.args[0] if node.target is ops.on_copy else node.target
        self._in_call = vm.site, self._in_call[1] + 1 if self._in_call[0] == vm.site else 0
        place = (vm.frames[-1].code, vm.frames[-1].place) if vm.frames else None
        is_real = isinstance(result, Tensor) and result.is_floating_point()
        if target is aten.select.int and is_real and result.dim() > 1 and is_static(result.shape):
            vm.budget.meet(node.args)  # One of a stack of weights.
        is_computed = isinstance(result, Tensor) and not getattr(target, "is_view", False)
        vm.budget.operator(
            (place, getattr(target, "__name__", ""), self._in_call[1] * is_real),
            math.prod(map(example_of, result.shape)) if is_computed else 0,
            passes_messages=is_real and (target is ops.to_nodes or entry_of(target).role is Role.SCATTER),
        )

    def mark_volatile(self, buffer: Tensor) -> None:
        """Note an input that an operator updates without declaring it."""
        if (node := self.node(buffer)).op != "placeholder":
            raise Unsupported("running statistics are kept outside a buffer")
        self.volatile.add(node)
        self.written.setdefault(storage_of(buffer), self.vm.site)
        self.vm.tick += 1

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Run code on real tensors in the middle of a trace."""
        with self.paused(), without_dispatch_modes():
            yield

    def finish(self, results: list[Tensor]) -> None:
        """Write back to the inputs that were changed, and close the graph."""
        for x in results:
            self.copies.note_read(x)
        for storage in self.written:
            fake, _ = self.inputs[storage]
            placeholder = next(x for x in self.graph.find_nodes(op="placeholder") if value(x) is fake)
            if (latest := self.node(fake)) is placeholder:
                continue
            if placeholder not in self.volatile:
                # Backward may need what it held before.
                with self.graph.inserting_before(next(x for x in self.graph.nodes if x.op != "placeholder")):
                    before = self._add(aten.clone.default, (placeholder,), {})
                info(before).value, info(before).effect = fake, True
                placeholder.replace_all_uses_with(before, lambda user: user is not before)  # noqa: B023
            self.record(aten.copy_.default, ((placeholder, latest), {}), fake, effect=True)
            for key in set(self.sharing[storage]) - {id(fake)}:
                self.nodes[key] = self.nodes[key][0], self.written[storage]
        for node in self.volatile:
            info(node).is_volatile = True
            for user in node.users:
                info(user).effect = True
        self.graph.output([self.node(x) for x in results])
        # Sizes that turned out equal are one input, so that what is computed from them can be merged.
        first: dict[Any, Node] = {}
        for node in self._size_nodes.values():
            if first.setdefault(expr_of(value(node)), node) is not node:
                node.replace_all_uses_with(first[expr_of(value(node))])
        self._size_nodes = first


def draws(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
