"""A padded value, as its real rows beside a small tensor of the same form.

That tensor, for made-up sizes, holds the number `place * width + column` of each element. Any rearrangement is simply
run on it.
"""

from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, arguments, calls, extent, is_static, is_tensor, shape, value
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rowwise import is_pointwise
from gnnopt.passes.attention import NotFollowed

aten = torch.ops.aten


class Padded(NamedTuple):
    rows: Node
    """[real rows, width]"""
    filled: Node
    """The place of each."""
    numbers: Tensor


def counting(*sizes: int) -> Tensor:
    return torch.arange(torch.Size(sizes).numel(), device="cpu").view(sizes)


def _has_places(x: Node, like: Node) -> bool:
    return is_tensor(x) and not is_static(shape(x)) and shape(x)[:-1] == shape(like)[:-1] and is_static(shape(x)[-1:])


class Places:
    def __init__(self, program: Program) -> None:
        self.emit = program.emit
        self._small: dict[sympy.Symbol, int] = {}

    def small(self, size: Any) -> int:
        """Each symbol stands for another prime."""
        if isinstance(size := extent(size), int):
            return size
        for symbol in sorted(size.free_symbols - self._small.keys(), key=str):
            self._small[symbol] = sympy.prime(2 + len(self._small))
        return int(size.subs(self._small))

    def rearranged(self, node: Node, x: Padded) -> Padded:
        if calls(node, aten.reshape.default) or has_role(node, Role.RESHAPE):
            return x._replace(numbers=x.numbers.reshape([self.small(size) for size in shape(node)]))
        if calls(node, aten.select.int, aten.slice.Tensor):
            # A choice among places is right for the made-up sizes only, unless it drops spare places at the end.
            axis = arguments(node)["dim"] % x.numbers.dim()
            places = x.numbers // shape(x.rows)[1]
            drops_end = (
                calls(node, aten.slice.Tensor) and calls(node.args[0], ops.on_copy) and node.args[2] in (0, None)
            )
            if not (drops_end and arguments(node)["step"] == 1) and (
                len(node.all_input_nodes) > 1 or (places != places.narrow(axis, 0, 1)).any()
            ):
                raise NotFollowed
        if any(is_tensor(y) for y in node.all_input_nodes[1:]):
            raise NotFollowed
        args, kwargs = fx.map_arg((node.args[1:], node.kwargs), lambda size: self.small(value(size)))
        return x._replace(numbers=node.target(x.numbers, *args, **kwargs))

    def columns(self, x: Padded, numbers: Tensor) -> tuple[Node, Tensor]:
        """Each vector along the last axis must be the same run of one place's columns. Returns those, and its place."""
        width, length = shape(x.rows)[1], numbers.shape[-1]
        places, start = numbers[..., :1] // width, int(numbers.flatten()[0]) % width
        if start + length > width or not torch.equal(
            numbers, places * width + start + torch.arange(length, device="cpu")
        ):
            raise NotFollowed
        return (x.rows if length == width else self.emit(aten.slice.Tensor, x.rows, 1, start, start + length)), places

    def by_row(self, node: Node, padded: dict[Node, Padded]) -> Padded:
        operands, others = list(padded), [x for x in node.all_input_nodes if x not in padded]
        by_place = [x for x in others if is_pointwise(node) and is_tensor(node) and _has_places(x, node)]
        others = [x for x in others if x not in by_place]
        if not is_tensor(node) or not all(is_tensor(x) and is_static(shape(x)) for x in others):
            raise NotFollowed
        if is_pointwise(node) and len(node.all_input_nodes) == 1:
            return self._by_element(node, padded[operands[0]])
        is_product = calls(node, aten.linear.default, aten.matmul.default, aten.addmm.default) and not node.kwargs
        if is_product:
            is_addmm = calls(node, aten.addmm.default)
            matrix, biases = node.args[1 + is_addmm], node.args[:1] if is_addmm else node.args[2:]
            fits = operands == [node.args[is_addmm]] and matrix in others and len(shape(matrix)) == 2
            fits &= all(x is None or len(shape(x)) == 1 for x in biases)
        else:
            is_norm = calls(node, aten.layer_norm.default) and len(node.args[1]) == 1
            fits = (is_pointwise(node) or is_norm) and all(len(shape(x)) <= 1 for x in others)
        if not fits or any(shape(x)[:-1] != shape(node)[:-1] for x in operands) or not is_static(shape(node)[-1:]):
            raise NotFollowed
        rows, places = zip(*(self.columns(padded[x], padded[x].numbers) for x in operands), strict=True)
        if not all(torch.equal(x, places[0]) for x in places):
            raise NotFollowed
        if by_place and not torch.equal(places[0], counting(*places[0].shape)):
            raise NotFollowed
        real = dict(zip(operands, rows, strict=True)) | {
            x: self._taken(x, padded[operands[0]].filled) for x in by_place
        }
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: real.get(x, x))
        if calls(node, aten.addmm.default):
            result = self.emit(aten.add.Tensor, self.emit(aten.matmul.default, *args[1:]), args[0])
        else:
            result = self.emit(node.target, *args, **kwargs)
        width = shape(node)[-1]
        return padded[operands[0]]._replace(rows=result, numbers=places[0] * width + torch.arange(width, device="cpu"))

    def _taken(self, x: Node, filled: Node) -> Node:
        """The real rows of a tensor that was not followed, such as a mask."""
        flat = self.emit(ops.rows_first, x, tuple(range(len(shape(x)) - 1)))
        # A batch that is cut short has places beyond the last. It must get as far as the check that refuses it.
        ids = self.emit(aten.remainder.Scalar, filled, self.emit(ops.length_of, flat, 0, 0))
        return self.emit(aten.index_select.default, flat, 0, ids)

    def _by_element(self, node: Node, x: Padded) -> Padded:
        """In any layout, such as by heads."""
        places, columns = x.numbers // shape(x.rows)[1], x.numbers % shape(x.rows)[1]
        start, end = int(columns.min()), int(columns.max()) + 1
        if len(columns.unique()) < end - start:
            raise NotFollowed
        rows = x.rows if end - start == shape(x.rows)[1] else self.emit(aten.slice.Tensor, x.rows, 1, start, end)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: rows)
        return Padded(self.emit(node.target, *args, **kwargs), x.filled, places * (end - start) + columns - start)

    def in_order(self, x: Padded, numbers: Tensor) -> Node:
        """The real rows, of a matrix that must have one row for each place."""
        rows, places = self.columns(x, numbers)
        if not torch.equal(places.flatten(), torch.arange(len(numbers), device="cpu")):
            raise NotFollowed
        return rows

    def by_heads(self, x: Padded, order: list[int]) -> Node:
        """[real rows, heads, depth], if its axes in this order are the groups and heads, the places and the depth."""
        numbers = x.numbers.permute(order)
        count, (length, depth) = len((numbers // shape(x.rows)[1]).unique()), numbers.shape[-2:]
        heads = numbers.numel() // (count * depth)
        if count % length or heads * count * depth != numbers.numel():
            raise NotFollowed
        if numbers.shape[:-2] not in ((count // length, heads), (count // length * heads,)):
            raise NotFollowed
        rows = self.in_order(x, numbers.reshape(-1, heads, length, depth).transpose(1, 2).reshape(count, -1))
        return self.emit(ops.reshape_rows, rows, (heads, depth))
