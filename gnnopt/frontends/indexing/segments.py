"""Reductions over segments, and the operators of torch_scatter and torch_sparse, as gathers and scatters of rows.

Neither package is imported. Their operators are known by name where a model calls them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.operators import PACKETS, coo_to_csr
from gnnopt.compat.symbols import assume
from gnnopt.frontends.sparse.operators import REDUCTIONS, weighted_rows
from gnnopt.ir import ids, ops
from gnnopt.ir.recipe import recipe


def _require(condition: Any) -> None:
    if not condition:
        raise Unsupported("these segments are not whole rows, laid end to end")


def _vector(x: Tensor) -> tuple[Tensor, int]:
    """Ids or offsets that run along their last axis, and that axis."""
    _require(all(type(size) is int and size == 1 for size in x.shape[:-1]))
    return x.reshape(-1), x.dim() - 1


def _members(recorder: Recorder, offsets: Tensor, count: Any) -> Tensor:
    """Offsets may also leave rows out, which is rare enough to be left to torch."""
    with recorder.paused():
        operands = [recorder.node(x) for x in (offsets, count)]
        known = [recorder.recipe(x) if not isinstance(x, int) else x for x in operands]
    _require(known[0] is not None and recorder.expect(recipe(ids.covers, *known), "whether the offsets cover all rows"))
    return recorder.call(ids.members, offsets, count, "a segment's offsets")


def _reduced(recorder: Recorder, x: Tensor, groups: Tensor, count: Any, reduce: str, start: float = 0) -> Tensor:
    _require(x.is_floating_point())
    assume(x.shape[0] == groups.shape[0])
    return recorder.call(ops.scatter_rows, x.new_full((count, *x.shape[1:]), start), groups, x, reduce, False)


def _segment_reduce(
    recorder: Recorder,
    data: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    _require((offsets if lengths is None else lengths).dim() == 1 and axis in (0, -data.dim()) and not initial)
    offsets = F.pad(lengths.cumsum(0), (1, 0)) if offsets is None else offsets
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    _require(reduce in ("sum", "mean") or (reduce in ("amax", "amin") and initial is None))
    nothing = {"sum": 0, "mean": torch.nan if initial is None else 0, "amax": -torch.inf, "amin": torch.inf}[reduce]
    return _reduced(recorder, data, _members(recorder, offsets, data.shape[0]), offsets.shape[0] - 1, reduce, nothing)


def _winners(messages: Tensor, best: Tensor, groups: Tensor) -> Tensor:
    """The first row that reaches each extreme, or the number of rows."""
    count, column = messages.shape[0], [1] * (messages.dim() - 1)
    places = torch.arange(count, device=groups.device).view(count, *column)
    places = torch.where(messages.detach() == best.detach().index_select(0, groups), places, count)
    index = groups.view(count, *column).expand_as(places)
    return places.new_full(best.shape, count).scatter_reduce(0, index, places, "amin")


def _along(recorder: Recorder, reduce: str, x: Tensor, axis: int, groups: Tensor, count: Any) -> Any:
    x = x.movedim(axis, 0) if axis else x
    results = [_reduced(recorder, x, groups, count, REDUCTIONS[reduce])]
    results += [_winners(x, results[0], groups)] if reduce in ("max", "min") else []
    results = [y.movedim(0, axis).contiguous() if axis else y for y in results]
    return tuple(results) if results[1:] else results[0]


def _scatter(reduce: str, recorder: Recorder, x: Tensor, index: Tensor, dim: int, out: Any, size: Any) -> Any:
    _require(out is None and (index.dim() == 1 or index.shape[dim] == index.numel()))
    return _along(
        recorder, reduce, x, dim % x.dim(), index.reshape(-1), index.max().item() + 1 if size is None else size
    )


def _segment_coo(reduce: str, recorder: Recorder, x: Tensor, index: Tensor, out: Any, size: Any) -> Any:
    return _scatter(reduce, recorder, x, *_vector(index), out, size)


def _segment_csr(reduce: str, recorder: Recorder, x: Tensor, offsets: Tensor, out: Any) -> Any:
    _require(out is None)
    offsets, axis = _vector(offsets)
    return _along(recorder, reduce, x, axis, _members(recorder, offsets, x.shape[axis]), offsets.shape[0] - 1)


def _gather_coo(recorder: Recorder, x: Tensor, index: Tensor, out: Any) -> Tensor:
    _require(out is None)
    index, axis = _vector(index)
    return x.index_select(axis, index)


def _gather_csr(recorder: Recorder, x: Tensor, offsets: Tensor, out: Any) -> Tensor:
    _require(out is None)
    offsets, axis = _vector(offsets)
    assume(x.shape[axis] == offsets.shape[0] - 1)
    return x.index_select(axis, _members(recorder, offsets, offsets[-1].item()))


def _spmm(reduce: str, recorder: Recorder, *args: Any) -> Any:
    """The arguments between the values and the dense operand only hasten torch_sparse's backward."""
    offsets, columns, values, *_, x = args if reduce in ("max", "min") else args[1:]
    _require(x.dim() == 2 and (values is None or (values.dim() == 1 and values.dtype == x.dtype)))
    rows = _members(recorder, offsets, columns.shape[0])
    if reduce in ("sum", "mean"):
        return weighted_rows(recorder, (rows, columns), values, x, offsets.shape[0] - 1, reduce)
    messages = x.index_select(0, columns)
    return _along(
        recorder, reduce, messages if values is None else messages * values[:, None], 0, rows, offsets.shape[0] - 1
    )


def _offsets(recorder: Recorder, ordered: Tensor, count: Any, *, out_int32: bool = False) -> Tensor:
    return torch.searchsorted(ordered.contiguous(), torch.arange(count + 1, device=ordered.device), out_int32=out_int32)


_RULES: dict[str, Callable[..., Any]] = {
    **{f"torch_scatter.scatter_{x}": partial(_scatter, x) for x in ("max", "min")},
    **{f"torch_scatter.segment_{x}_coo": partial(_segment_coo, x) for x in ("sum", "mean", "max", "min")},
    **{f"torch_scatter.segment_{x}_csr": partial(_segment_csr, x) for x in ("sum", "mean", "max", "min")},
    "torch_scatter.gather_coo": _gather_coo,
    "torch_scatter.gather_csr": _gather_csr,
    **{f"torch_sparse.spmm_{x}": partial(_spmm, x) for x in ("sum", "mean", "max", "min")},
    "torch_sparse.ind2ptr": _offsets,
    "torch_sparse.ptr2ind": _members,
    "aten.segment_reduce": _segment_reduce,
}


class Segments(FrontEnd):
    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = function.value if isinstance(function, Ref) else function
        if type(target) in PACKETS:
            rule = _RULES.get(str(target).removesuffix(".default"))
        else:
            rule = _segment_reduce if target is torch.segment_reduce else _offsets if target is coo_to_csr else None
        if rule is None:
            return MISSING
        self.tracer.pin(function)
        return self.tracer.run(rule, (self.tracer.recorder, *args), kwargs)
