"""Every layout operator as one loop nest: result[a + i·s] (+)= operand[b + i·t] over a box of indices i."""

import math
from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gnnopt.ir.values import Op, Shape, Value


class Nest(NamedTuple):
    box: Shape
    result_start: int
    result_strides: Shape
    operand_start: int
    operand_strides: Shape

    def elements(self) -> tuple[list[int], list[int]]:
        """The result's and the operand's element at each point."""
        points = np.indices(self.box).reshape(len(self.box), -1).T
        result = self.result_start + points @ self.result_strides
        return result.tolist(), (self.operand_start + points @ self.operand_strides).tolist()


def _strides(shape: Shape) -> Shape:
    """Zero on an axis of one element, which broadcasts or sums it."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def nest(x: Value) -> Nest:
    operand = x.args[0].shape
    ours, theirs = _strides(x.shape), _strides(operand)
    if x.op is Op.PERMUTE:
        return Nest(x.shape, 0, ours, 0, tuple(theirs[axis] for axis in x.attr))
    if x.op is Op.SLICE:
        return Nest(x.shape, 0, ours, x.attr[1] * theirs[x.attr[0]], theirs)
    if x.op is Op.PAD:
        return Nest(operand, x.attr[1] * ours[x.attr[0]], ours, 0, theirs)
    return Nest(operand if x.op is Op.SUM else x.shape, 0, ours, 0, theirs)


def offset_of(x: Value) -> int | None:
    """Where a slice lies in its operand, or an operand in its padding, if it lies there in one piece."""
    if x.op not in (Op.SLICE, Op.PAD) or math.prod(x.shape[: x.attr[0]]) > 1:
        return None
    return x.attr[1] * math.prod(x.shape[x.attr[0] + 1 :])


def concatenated(x: Value, given: Container[Value]) -> list[tuple[int, Value]]:
    """The parts and their offsets, if `x` is a sum of padded parts that do not overlap."""
    parts, pending = [], [x]
    while pending:
        if (y := pending.pop()).op not in (Op.ADD, Op.PAD, Op.RESHAPE) or y in given:
            return []
        if y.op is not Op.PAD:
            pending += y.args
        elif (start := offset_of(y)) is None:
            return []
        else:
            parts.append((start, y.args[0]))
    parts.sort(key=lambda part: part[0])
    return parts if all(start + part.size <= after for (start, part), (after, _) in pairwise(parts)) else []


def loops(x: Value, result: str, operand: str) -> list[str]:
    """C for a layout operator between two rows in memory."""
    box, result_start, result_strides, operand_start, operand_strides = nest(x)
    axes = [axis for axis, size in enumerate(box) if size > 1]

    def element(pointer: str, start: int, strides: Shape) -> str:
        terms = [f"i{axis}" if strides[axis] == 1 else f"i{axis} * {strides[axis]}" for axis in axes if strides[axis]]
        return f"({pointer})[{' + '.join([*terms, str(start)] if start or not terms else terms)}]"

    target = element(result, result_start, result_strides)
    source = element(operand, operand_start, operand_strides)
    heads = [f"for (int i{axis} = 0; i{axis} < {box[axis]}; i{axis}++)" for axis in axes]
    lines = [f"memset({result}, 0, {x.size} * sizeof(real));"] if x.op in (Op.SUM, Op.PAD) else []
    if not axes:
        return [*lines, f"{target} = {source};"]
    lines += [f"{head} {{" for head in heads[:-1]] or ["{"]
    if x.op is Op.SUM and not result_strides[axes[-1]]:
        lines += ["real sum = 0;", "#pragma omp simd reduction(+ : sum)", f"{heads[-1]} sum += {source};"]
        lines.append(f"{target} += sum;")
    else:
        lines += ["#pragma omp simd", f"{heads[-1]} {target} {'+=' if x.op == 'sum' else '='} {source};"]
    return lines + ["}"] * max(len(heads) - 1, 1)
