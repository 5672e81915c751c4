"""Builds a functional fx graph from the operators that run on fake tensors."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

from gnnopt.capture.guards import Call, Query, Source, evaluate
from gnnopt.capture.location import Unsupported, user_line
from gnnopt.capture.sizes import Sizes
from gnnopt.ir import ops
from gnnopt.ir.program import Node, SymbolicEdges, has_effect, value

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Recorder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.fake_mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
        self.graph = fx.Graph()
        self.sources: dict[Node, Source] = {}
        self.training = torch.is_grad_enabled()
        self.recording = True
        self.refusal: Unsupported | None = None
        """A reason to end the trace that arose where it could not be raised."""
        self._nodes: dict[int, tuple[Any, Node | None]] = {}
        """Each object seen, kept alive so that its id stays its own. No node means that its memory was overwritten."""
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._size_nodes: dict[Any, Node] = {}
        self._inputs: dict[int, tuple[Tensor, Node, bool]] = {}
        """By storage: an input, its placeholder, and whether the model may write to it."""
        self._volatile: set[Node] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self.recording, self.sizes.in_model
        self.recording = self.sizes.in_model = False
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.recording, self.sizes.in_model = before

    def add_input(self, source: Source, stand_in: Any) -> Node:
        with (
            self.graph.inserting_after(next(reversed(self.sources))) if self.sources else self.graph.inserting_before()
        ):
            node = self.graph.placeholder(f"input{len(self.sources)}")
        self.sources[node] = source
        self._bind(stand_in, node)
        return node

    def add_tensor(self, source: Source, real: Tensor, rows: Any = None, *, writable: bool = False) -> Tensor:
        """A fake twin of an input, with `rows` in place of its first size."""
        with self.paused(), self.fake_mode:
            if type(real) not in (Tensor, torch.nn.Parameter) or real.layout != torch.strided or real.is_nested:
                raise Unsupported(
                    f"only plain dense tensors can be compiled, not a {real.layout} {type(real).__name__}"
                )
            shape = real.shape if rows is None else (rows, *real.shape[1:])
            fake = torch.empty(shape, dtype=real.dtype, device=real.device, requires_grad=real.requires_grad)
            if isinstance(real, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, real.requires_grad)
            self._inputs[_storage(fake)] = fake, self.add_input(source, fake), writable and not real.requires_grad
        self._fakes.setdefault(id(real), (real, fake))
        return fake

    def fake(self, x: Any) -> Any:
        """A real tensor that the model reaches through a global or a closure is an input, by reference."""
        if not isinstance(x, Tensor) or isinstance(x, FakeTensor):
            return x
        if id(x) not in self._fakes:
            self.add_tensor(lambda call: x, x)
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
        if id(x) not in self._nodes:
            if isinstance(x, Tensor):
                raise Unsupported("a tensor was made outside torch's operators")
            return x
        if (node := self._nodes[id(x)][1]) is None:
            raise Unsupported("a tensor is used after an in-place write through another view of it")
        return node

    def _size_node(self, size: Any) -> Any:
        expr, conditions = size.node.expr, self.sizes.conditions
        if expr not in self._size_nodes:

            def source(call: Call) -> Any:
                return evaluate(expr, conditions.symbols, call.sizes + call.derived)

            self._size_nodes[expr] = self.add_input(source, size)
        return self._size_nodes[expr]

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, list | tuple):
            node.meta["val"] = result
            for position, item in enumerate(result):
                if item is not None:
                    self._bind(item, self._add(operator.getitem, (node, position), {}))
            return
        self._nodes[id(result)] = result, node
        with self.paused():
            # A separate tensor, since an in-place operator may later change this one's shape.
            node.meta["val"] = result.detach() if isinstance(result, Tensor) else result

    def _add(self, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs, name=getattr(target, "__name__", "call"))
        node.meta["where"] = user_line()
        return node

    def _operands(self, args: Any, kwargs: Any) -> Any:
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
            operands = self._operands(args, kwargs)
            args, kwargs = pytree.tree_map(self.fake, (args, kwargs))
            result = target(*args, **kwargs)
            if pytree.tree_any(lambda x: isinstance(x, Tensor), result):
                self.record(target, operands, result)
            return result

    def record(self, target: Any, operands: Any, result: Any, *, effect: bool = False) -> Node:
        node = self._add(target, *operands)
        node.meta["effect"] = effect or _draws(target)
        self._bind(result, node)
        return node

    def call_with_effect(self, target: Any, stand_in: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call to `target` that must run, in order. `stand_in` gives its fake result."""
        with self.paused():
            operands = self._operands(args, kwargs)
            result = stand_in()
            self.record(target, operands, result, effect=True)
            return result

    def call_in_place(self, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Record `op` as making a new value of `x`. Other views of its memory can no longer be read."""
        with self.paused():
            if not isinstance(x, FakeTensor):
                raise Unsupported("a tensor that is neither an argument nor an attribute is written in place")
            owner, _, writable = self._inputs.get(_storage(x), (x, None, True))
            if owner is not x or not writable:
                raise Unsupported("an argument or a parameter is written in place")
            if x.requires_grad and not torch.is_grad_enabled():
                raise Unsupported("a tensor that needs a gradient is written in place under no_grad")
            args, kwargs = pytree.tree_map(self.fake, (args, kwargs))
            operands, named = self._operands((x, *args), kwargs)
            pure = getattr(getattr(aten, op.overloadpacket.__name__[:-1], None), op._overloadname, None)
            if pure is None or torch.Tag.pointwise not in pure.tags or pure(x, *args, **kwargs).dtype != x.dtype:
                pure, operands = ops.on_copy, (op, *operands)
            op(x, *args, **kwargs)
            if torch.Tag.inplace_view not in op.tags:
                for key, (other, _) in self._nodes.items():
                    if isinstance(other, Tensor) and _storage(other) == _storage(x):
                        self._nodes[key] = other, None
            self.record(pure, (operands, named), x, effect=_draws(op))
            return x

    def mark_volatile(self, buffer: Tensor) -> None:
        """Note an input that an operator updates without declaring it."""
        if (node := self.node(buffer)).op != "placeholder":
            raise Unsupported("running statistics are kept outside a buffer")
        self._volatile.add(node)

    def ask(self, op: Any, *args: Any) -> Any:
        """The Python value of a tensor, which is allowed if graphs alone decide it."""
        with self.paused():
            operands = pytree.tree_map(self.node, args)
            question, sources = fx.Graph(), []
            needed = {x for x in operands if isinstance(x, fx.Node)}
            for node in reversed(self.graph.nodes):
                if node in needed:
                    needed.update(node.all_input_nodes)
            copies: dict[Node, Node] = {}
            for node in (node for node in self.graph.nodes if node in needed):
                if has_effect(node) or (
                    node.op == "placeholder" and not isinstance(value(node), (SymbolicEdges, *_SYMBOLIC))
                ):
                    raise Unsupported("the model reads a tensor's value in Python, to branch on it or as a number")
                copies[node] = question.node_copy(node, copies.__getitem__)
                copies[node].meta.clear()
                sources += [self.sources[node]] if node.op == "placeholder" else []
            question.output(question.call_function(op, fx.map_arg(operands, copies.__getitem__)))
            query, call, conditions = Query(question, sources), self.sizes.call, self.sizes.conditions
            with self.for_real():
                answer = query(call)
            if type(answer) is not int:
                conditions.answers.append((query, answer))
                return answer
            conditions.integers.append(query)
            call.derived += (answer,)
            integer = self.sizes.new(answer, answer, fixed=answer < 2)
            self.sizes.require_several(integer)
            return integer

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Run code on real tensors in the middle of a trace."""
        with (
            self.paused(),
            torch.utils._python_dispatch._disable_current_modes(),
            torch.set_grad_enabled(self.training),
        ):
            yield

    def finish(self, results: list[Any]) -> None:
        outputs = [self.node(x) for x in results]
        for fake, placeholder, _ in self._inputs.values():
            if (latest := self.node(fake)) is not placeholder:
                self.record(aten.copy_.default, ((placeholder, latest), {}), fake, effect=True)
                self._volatile.add(placeholder)
        for node in self._volatile:
            for user in node.users:
                user.meta["effect"] = True
        self.graph.output(outputs)


def _draws(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
