"""Records an in-place operator as functional ones, so that no program ever writes to a value."""

from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.recorder import SCATTERED, Recorder, draws, is_ids
from gnnopt.compat.operators import schema_of
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node
from gnnopt.ir.rowwise import is_pointwise_operator
from gnnopt.plan.guards import is_ordinary

aten = torch.ops.aten


def call_in_place(recorder: Recorder, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Record `op` as making a new value of `x`, and of the tensors that it is a slice or a reshaping of."""
    with recorder.paused():
        x = recorder.fake(x)
        recorder.copies.note_write(x)
        root: Tensor = x
        while id(root) in recorder.views:
            root = recorder.views[id(root)][1]
        if storage_of(x) in recorder.inputs:
            owner, ref = recorder.inputs[storage_of(x)]
            with recorder.for_real():
                is_plain = recorder.vm.reader.expect("{0}({1})", is_ordinary, ref)
            if owner is not root or not is_plain or is_ids(owner) or torch.Tag.inplace_view in op.tags:
                raise Unsupported("a parameter, ids or the shape of an input is changed in place")
            recorder.written.setdefault(storage_of(x), recorder.vm.site)
        if x.requires_grad and not torch.is_grad_enabled():
            raise Unsupported("a tensor that needs a gradient is written in place under no_grad")
        args, kwargs = pytree.tree_map(recorder.fake, (args, kwargs))
        operands, named = recorder.operands((x, *args), kwargs)
        pure = _pure_form(op)
        if pure is None or not is_pointwise_operator(pure) or pure(x, *args, **kwargs).dtype != x.dtype:
            pure, operands = ops.on_copy, (op, *operands)
        chain = _bases(recorder, x)
        if torch.Tag.inplace_view in op.tags:
            # Earlier nodes keep the shape that it had.
            for node in (node for node in recorder.graph.nodes if info(node).value is x):
                info(node).value = x.detach()
        recorder.vm.tick += 1
        op(x, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            # Its shape is no longer the one that its views, or its own recipe, were made for.
            recorder.views = {key: view for key, view in recorder.views.items() if key != id(x) and view[1] is not x}
            chain = []
        else:
            for key in recorder.sharing[storage_of(x)]:
                recorder.nodes[key] = recorder.nodes[key][0], recorder.vm.site
        written = recorder.record(pure, (operands, named), x, effect=draws(op))
        for view_op, base, before, rest in chain:
            operands = (before, written, *rest) if view_op in SCATTERED else (before, written)
            written = recorder.record(SCATTERED.get(view_op, ops.reshaped_like), (operands, {}), base)
        return x


def written_to(out: Any, result: Any) -> Any:
    """`f(..., out=out)`, given the result of `f(...)`."""
    for x, y in zip(pytree.tree_leaves(out), pytree.tree_leaves(result), strict=True):
        is_cast = x.dtype != y.dtype and (x.is_floating_point() or y.is_floating_point())
        if is_cast or y.requires_grad or x.requires_grad or x.shape != y.shape:
            raise Unsupported("the tensor given as `out` is not of the result's shape and type")
        x.copy_(y)
    return out if isinstance(result, Tensor) else type(result)(out)


def _bases(recorder: Recorder, x: Tensor) -> list[tuple[Any, Tensor, Node, Any]]:
    """The tensors that a write to `x` also changes, nearest first, each with how the last was made from it."""
    chain = []
    while id(x) in recorder.views:
        op, x, rest = recorder.views[id(x)]
        chain.append((op, x, recorder.node(x), rest))
    return chain


def _pure_form(op: Any) -> Any:
    """The overload that takes what an in-place one does. Their names do not always agree."""

    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(overload).arguments]

    packet: Any = getattr(aten, op.overloadpacket.__name__[:-1], None)
    overloads = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    return next((overload for overload in overloads if parameters(overload) == parameters(op)), None)
