"""What a trace does when Python, or a shape, needs a tensor's values.

Values that graphs and ids decide are computed for real: an integer becomes a symbol, and any other answer a guard.
"""

import math
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt.capture.interpreter.bytecode import truth_that_avoids_raising
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.problems import OperatorRaised, ReadsValue
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.scalars import from_scalars
from gnnopt.compat import operators as private
from gnnopt.compat.symbols import assume_index
from gnnopt.compat.tensors import pytree
from gnnopt.ir import ops
from gnnopt.ir.recipe import Recipe, recipe

aten = torch.ops.aten

_MAX_LISTED = 256


def _recipe(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Recipe | None:
    operands = pytree.tree_map(recorder.node, (list(args), kwargs))
    nodes = [x for x in pytree.tree_leaves(operands) if isinstance(x, fx.Node)]
    recipes = {x: recorder.recipe(x) or from_scalars(recorder, x) for x in nodes}
    if not all(recipes.values()):
        return None
    args, kwargs = pytree.tree_map_only(fx.Node, recipes.__getitem__, operands)
    return recipe(op, *args, **kwargs)


def ask(recorder: Recorder, op: Any, *args: Any) -> Any:
    """The Python value that `op` reads from tensors."""
    with recorder.paused():
        if (question := _recipe(recorder, op, args, {})) is None:
            if op is private.item.default and args[0].dtype in (torch.int32, torch.int64):
                return recorder.found.integer(recorder.node(args[0]))
            frame = recorder.vm.frames[-1]
            safe = truth_that_avoids_raising(frame.code, frame.place)
            if len(args) > 1 or args[0].dtype != torch.bool or safe is None:
                raise Unsupported(ReadsValue())
            recorder.record(ops.check, ((recorder.node(args[0]), safe), {}), object(), effect=True)
            return safe
        if op is private.item.default and not args[0].is_floating_point() and args[0].dtype != torch.bool:
            return recorder.sizes.integer(recorder.read(question))
        return recorder.expect(question, f"what {_short(recorder)} asks of the graph")


def require(recorder: Recorder, condition: Tensor) -> None:
    """What an operator takes for granted. Where it fails, the model's own code runs, and raises."""
    with recorder.paused():
        if (question := _recipe(recorder, private.item.default, (condition,), {})) is None:
            recorder.record(ops.check, ((recorder.node(condition), True), {}), object(), effect=True)
        elif not recorder.expect(question, f"whether the ids at {_short(recorder)} are in range"):
            raise Unsupported(OperatorRaised("an id is out of range"))


def to_list(recorder: Recorder, x: Tensor) -> Any:
    """The lengths are fixed, and the integers are symbols."""
    reader = recorder.vm.reader

    def listed(ref: Ref, depth: int) -> Any:
        if depth:
            count = reader.expect("len({0})", ref, about=f"the length of the list at {_short(recorder)}")
            return [listed(reader.read("{0}[{1}]", ref, i), depth - 1) for i in range(count)]
        return recorder.vm.pin(ref) if x.dtype == torch.bool else recorder.sizes.integer(ref)

    with recorder.paused():
        is_short = math.prod(map(recorder.sizes.actual, x.shape)) <= _MAX_LISTED
        if x.is_floating_point() or not is_short or not (whole := _recipe(recorder, ops.as_list, (x,), {})):
            raise Unsupported(ReadsValue())
        return listed(recorder.read(whole), x.dim())


def _short(recorder: Recorder) -> str:
    """An exported file keeps these words, and must not name the writer's folders."""
    return PurePath(recorder.vm.where()).name


def real_number(recorder: Recorder, x: Tensor) -> Ref | None:
    """The number in a floating-point tensor that graphs and ids decide."""
    with recorder.paused():
        question = _recipe(recorder, private.item.default, (x,), {})
    return None if question is None else recorder.read(question)


def call_with_dynamic_shape(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Record an operator, such as `nonzero`, whose result's shape depends on its operands' values."""
    with recorder.paused():
        if (whole := _recipe(recorder, op, args, kwargs)) is None:
            return recorder.found.call(op, recorder.operands(args, kwargs))
        reals, tree = pytree.tree_flatten(recorder.evaluate(whole))
        fakes = []
        for position, real in enumerate(reals):
            axes = range(1 if op is aten.nonzero.default else real.dim())
            lengths = [
                recorder.sizes.length(recorder.read(recipe(ops.length_of, whole, position, axis))) for axis in axes
            ]
            with recorder.fake_mode:
                fakes.append(torch.empty((*lengths, *real.shape[len(lengths) :]), dtype=real.dtype, device=real.device))
        result = pytree.tree_unflatten(fakes, tree)
        recorder.record(op, pytree.tree_map(recorder.node, (args, kwargs)), result)
        return result


def without_masks(recorder: Recorder, x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """Indices with each boolean mask replaced by the positions that it keeps."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            result.append(index)
            continue
        with recorder.paused():
            for axis, size in enumerate(index.shape, len(result)):
                assume_index(size == x.shape[axis], lambda: "a mask's shape does not match the tensor's")
        kept = call_with_dynamic_shape(recorder, aten.nonzero.default, index)
        result += [recorder.call(aten.select.int, kept, 1, axis) for axis in range(index.dim())]
    return result
