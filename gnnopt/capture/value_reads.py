"""What a trace does when Python, or a shape, needs a tensor's values.

Values that graphs and ids decide are computed for real: an integer becomes a symbol, and any other answer a guard.
"""

import dis
import sys
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt.capture.location import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import assume_index
from gnnopt.compat.tensors import pytree
from gnnopt.ir import ops
from gnnopt.ir.derived import Recipe, recipe

aten = torch.ops.aten


def _recipe(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Recipe | None:
    operands = pytree.tree_map(recorder.node, (list(args), kwargs))
    recipes = {x: recorder.recipe(x) for x in pytree.tree_leaves(operands) if isinstance(x, fx.Node)}
    if not all(recipes.values()):
        return None
    args, kwargs = pytree.tree_map_only(fx.Node, recipes.__getitem__, operands)
    return recipe(op, *args, **kwargs)


def ask(recorder: Recorder, op: Any, *args: Any) -> Any:
    """The Python value that `op` reads from tensors."""
    with recorder.paused():
        if (question := _recipe(recorder, op, args, {})) is None:
            if len(args) > 1 or args[0].dtype != torch.bool or (safe := _answer_that_avoids_raising()) is None:
                raise Unsupported("the model reads a tensor's value in Python, to branch on it or as a number")
            recorder.record(ops.check, ((recorder.node(args[0]), safe), {}), object(), effect=True)
            return safe
        source, answer = recorder.evaluate(question)
        if type(answer) is not int:
            recorder.sizes.conditions.answers.append((source, answer))
            return answer
        return recorder.integer(question, is_length=False)


def _answer_that_avoids_raising() -> bool | None:
    """If the model is at a branch of which one side only raises, as in an assertion: the truth that takes the other."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("torch.", "gnnopt.capture.")):
        frame = frame.f_back
    code = [x for x in dis.get_instructions(frame.f_code) if x.opname not in ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")]
    here = max(i for i, x in enumerate(code) if x.offset <= frame.f_lasti)
    # A call such as `.item()` comes just before its jump.
    jump = next((i for i in (here, here + 1, here + 2) if i < len(code) and "CALL" not in code[i].opname), None)
    if jump is None or not code[jump].opname.startswith("POP_JUMP") or "NONE" in code[jump].opname:
        return None

    def raises(offset: int) -> bool:
        ends = (
            x for x in code if x.offset >= offset and any(y in x.opname for y in ("JUMP", "RETURN", "RAISE", "FOR_"))
        )
        return next(ends).opname == "RAISE_VARARGS"

    jumps_on = code[jump].opname.endswith("TRUE")
    falling, jumping = raises(code[jump + 1].offset), raises(code[jump].argval)
    return None if falling == jumping else jumps_on == falling


def _length(x: Any, position: int, axis: int) -> int:
    return pytree.tree_leaves(x)[position].shape[axis]


def call_with_dynamic_shape(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Record an operator, such as `nonzero`, whose result's shape depends on its operands' values."""
    with recorder.paused():
        if (whole := _recipe(recorder, op, args, kwargs)) is None:
            raise Unsupported(f"the shape that {op} returns depends on a tensor's values", may_pass_no_message=True)
        reals, tree = pytree.tree_flatten(recorder.evaluate(whole)[1])
        fakes = []
        for position, real in enumerate(reals):
            axes = range(1 if op is aten.nonzero.default else real.dim())
            lengths = [recorder.integer(recipe(_length, whole, position, axis), is_length=True) for axis in axes]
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
