"""Finds the values of a kernel that it loads as they are, with no arithmetic and no move between threads."""

from collections.abc import Container
from typing import NamedTuple

from gnnopt.graph.structure import Side, opposite
from gnnopt.ir.values import Op, Shape, Value
from gnnopt.kernels.plan import stored_as
from gnnopt.kernels.triton.blocks import strides


class View(NamedTuple):
    """Where a value's numbers lie in a row of `stored`. A dropout mask counts as stored: it is a hash of the place."""

    stored: Value
    steps: Shape
    start: int = 0
    through: str | None = None
    """The id that an edge looks the row up by, if it is not the kernel's own."""


def view_of(x: Value, reads: Container[Value], side: Side | None) -> View | None:
    if x in reads or x.op is Op.SURVIVES:
        return View(x, strides(x.shape))
    if x.op is Op.GATHER and x.attr != side:
        is_further = side and x.attr != opposite(side)
        return View(stored_as(x.args[0]), strides(x.shape), 0, f"{x.attr}_id" if is_further else "neighbour")
    if x.op not in (Op.GATHER, Op.DETACH, Op.SLICE, Op.RESHAPE) or not (view := view_of(x.args[0], reads, side)):
        return None
    if x.op is Op.SLICE:
        return view._replace(start=view.start + x.attr[1] * view.steps[x.attr[0]])
    steps = restrided(x.args[0].shape, view.steps, x.shape)
    return None if steps is None else view._replace(steps=steps)


def restrided(shape: Shape, steps: Shape, new: Shape) -> Shape | None:
    """The strides of a reshaped view, if it is contiguous or only axes of length one come and go."""
    long = [(size, step) for size, step in zip(shape, steps, strict=True) if size > 1]
    if long == [(size, step) for size, step in zip(shape, strides(shape), strict=True) if size > 1]:
        return strides(new)
    if [size for size, _ in long] != [size for size in new if size > 1]:
        return None
    return tuple(long.pop(0)[1] if size > 1 else 1 for size in new)
