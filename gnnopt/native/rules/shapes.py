"""ATen's operators that make, view or join tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gnnopt.native import maps
from gnnopt.native import tensors as T
from gnnopt.native.maps import cast, computed
from gnnopt.native.rules.numbers import applied
from gnnopt.native.rules.table import rule
from gnnopt.native.steps import NoForm, Var, type_of

_MAX_PARTS = 4096


@dataclass
class Parts:
    """Results whose number only a run decides. Each is made when it is asked for."""

    part: Callable[[int], Var]


@rule(operator.getitem)
def _getitem(whole: Any, position: Any) -> Any:
    if isinstance(whole, Var) or type(position) is not int or not 0 <= position < _MAX_PARTS:
        raise NoForm
    if (part := whole.part(position) if isinstance(whole, Parts) else whole[position]) is None:
        raise NoForm("this one of its results")
    return part


def _plain(layout: Any = None, device: Any = None, is_pinned: Any = None, *rest: Any) -> None:
    """Refuses the options of a new tensor that the machine cannot give."""
    is_laid_out = torch.channels_last in rest or torch.channels_last_3d in rest
    if layout not in (None, torch.strided) or is_pinned or is_laid_out or torch.device(device or "cpu").type != "cpu":
        raise NoForm("a tensor of this layout or device")


def _default_type(*numbers: Any) -> torch.dtype:
    types = {x.dtype if isinstance(x, Var) else type_of(x) for x in numbers}
    return torch.get_default_dtype() if torch.float64 in types else torch.int64 if torch.int64 in types else torch.bool


@rule("full.default")
def _full(shape: Any, number: Any, dtype: Any, *options: Any) -> Var:
    _plain(*options)
    return T.full(shape, number, dtype or _default_type(number))


for _name, _number in {"zeros": 0.0, "ones": 1.0, "empty": 0.0}.items():
    _first = "empty.memory_format" if _name == "empty" else f"{_name}.default"
    rule(_first)(lambda shape, *options, n=_number: _full(shape, n, *options))
    rule(f"new_{_name}")(lambda x, shape, dtype, *options, n=_number: _full(shape, n, dtype or x.dtype, *options))
    rule(f"{_name}_like")(lambda x, dtype, *options, n=_number: _full(x, n, dtype or x.dtype, *options))
rule("new_full")(lambda x, shape, number, dtype, *options: _full(shape, number, dtype or x.dtype, *options))
rule("full_like")(lambda x, number, dtype, *options: _full(x, number, dtype or x.dtype, *options))
rule("scalar_tensor")(lambda number, dtype, *options: _full([], number, dtype or torch.get_default_dtype(), *options))


@rule("copy", "fill", "zero")
def _overwritten(x: Var, source: Any = 0, *_: Any) -> Var:
    y, zeros = T.expand(cast(source, x.dtype), x), T.full(x, 0, x.dtype)
    return y.detach().derived([x, y], lambda g: [zeros, g])


@rule("arange.start_step")
def _arange(start: Any, end: Any, step: Any, dtype: Any, *options: Any) -> Var:
    _plain(*options)
    if (kind := _default_type(start, end, step)) != torch.int64 or type(step) is not int or step < 1:
        raise NoForm("a range that does not rise by whole steps")
    if start == 0 and step == 1:
        return cast(T.arange(end), dtype or kind)
    count = maps.number(("div", ("add", ("sub", end, start), step - 1), step))
    return computed(("add", ("mul", T.arange(count), step), start), dtype or kind)


rule("arange.default")(lambda end, *options: _arange(0, end, 1, *options))
rule("arange.start")(lambda start, end, *options: _arange(start, end, 1, *options))


@rule("eye.default")
def _eye(count: Any, dtype: Any, *options: Any) -> Var:
    _plain(*options)
    return computed(("eq", T.as_column(ids := T.arange(count), 2), ids), dtype or torch.get_default_dtype())


@rule("_to_copy")
def _to_copy(x: Var, dtype: Any, *options: Any) -> Var:
    _plain(*options)
    return T.kept(cast(x, dtype or x.dtype))


@rule("transpose.int")
def _transpose(x: Var, first: int, second: int) -> Var:
    axes = list(range(x.rank))
    axes[x.axis(first)], axes[x.axis(second)] = x.axis(second), x.axis(first)
    return T.arrange(x, axes)


@rule("repeat")
def _repeat(x: Var, times: Sequence[T.Size]) -> Var:
    x = T.arrange(x, [-1] * (len(times) - x.rank) + list(range(x.rank)))
    for axis, count in enumerate(times):
        if count != 1:
            before, after = (shape := T.sizes(x))[:axis], shape[axis + 1 :]
            wide = T.expand(T.unsqueeze(x, axis), [*before, count, shape[axis], *after])
            x = T.reshape(wide, [*before, T.product_of([count, shape[axis]]), *after])
    return x


@rule("split_with_sizes")
def _split_with_sizes(x: Var, lengths: Sequence[T.Size], dim: int) -> list[Var]:
    ends: list[Any] = [0]
    for length in lengths:
        ends.append(ends[-1] + length if type(length) is type(ends[-1]) is int else applied("add", [ends[-1], length]))
    x = maps.provided(x, computed(("eq", ends[-1], T.size(x, dim))), "BAD_SIZE", "the parts do not make up the whole")
    return [T.narrow(x, dim, ends[i], ends[i + 1]) for i in range(len(lengths))]


@rule("flip")
def _flip(x: Var, dims: Sequence[int]) -> Var:
    for dim in dims:
        x = T.take(x, computed(("sub", ("sub", T.size(x, dim), 1), T.arange(T.size(x, dim)))), dim)
    return x


@rule("constant_pad_nd")
def _pad(x: Var, widths: Sequence[T.Size], number: Any) -> Var:
    for axis, both in zip(range(x.rank - 1, -1, -1), zip(widths[::2], widths[1::2], strict=True), strict=False):
        shape: list[Any] = T.sizes(x)
        before, after = (T.full([*shape[:axis], width, *shape[axis + 1 :]], number, x.dtype) for width in both)
        x = T.cat([before, x, after], axis)
    return x


@rule("cat.default")
def _cat(parts: Sequence[Var], dim: int) -> Var:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in parts])
    return T.cat([cast(x, dtype) for x in parts], dim)


@rule("diagonal.default")
def _diagonal(x: Var, offset: int, first: int, second: int) -> Var:
    if offset:
        raise NoForm("a diagonal with an offset")
    x = T.arrange(
        x, [*(i for i in range(x.rank) if i not in (x.axis(first), x.axis(second))), x.axis(first), x.axis(second)]
    )
    *others, rows, columns = T.sizes(x)
    ids = computed(("mul", T.arange(applied("min", [rows, columns])), ("add", columns, 1)))
    return T.take(T.reshape(x, [*others, T.product_of([rows, columns])]), ids, -1)


rule("alias", "lift_fresh")(lambda x: x)
rule("clone")(lambda x, layout: _to_copy(x, None, None, None, None, layout))
rule("detach")(Var.detach)
rule("view.default", "reshape", "_unsafe_view")(T.reshape)
rule("expand")(lambda x, shape, _: T.expand(x, shape))
rule("permute")(lambda x, dims: T.arrange(x, [x.axis(dim) for dim in dims]))
rule("t")(lambda x: T.arrange(x, range(x.rank)[::-1]))
rule("unsqueeze")(T.unsqueeze)
rule("squeeze.dim")(lambda x, dim: T.squeeze(x, [dim]))
rule("squeeze.dims")(T.squeeze)
rule("slice.Tensor")(lambda x, dim, start, end, step: T.narrow(x, dim, start, end, _step(step)))
rule("select.int")(T.select)
rule("slice_scatter")(lambda x, part, dim, start, end, step: T.paste(x, part, dim, start, end, _step(step)))
rule("select_scatter")(lambda x, part, dim, index: T.paste(x, T.unsqueeze(part, x.axis(dim)), dim, index, None, 0))
rule("stack.default")(lambda parts, dim: _cat([T.unsqueeze(x, dim) for x in parts], dim))
rule("unbind.int")(lambda x, dim: Parts(functools.partial(T.select, x, dim)))
rule("split.Tensor")(
    lambda x, n, dim: Parts(lambda i: T.narrow(x, dim, applied("mul", [n, i]), applied("mul", [n, i + 1])))
)


def _step(step: Any) -> int:
    if type(step) is not int or step < 1:
        raise NoForm("a slice whose step varies")
    return step
