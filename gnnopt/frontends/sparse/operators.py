"""torch's functions of sparse matrices, by name. One that torch lacks for a layout is left for torch to refuse."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.problems import Problem
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.state import is_autocast_on
from gnnopt.compat.symbols import assume
from gnnopt.frontends.sparse.matrix import COO, CSC, CSR, Matrix
from gnnopt.ir import ops

REDUCTIONS = {"sum": "sum", "mean": "mean"} | {a + x: f"first_{x}" for a in ("", "a") for x in ("max", "min")}
DENSE_GRADIENT = Problem(
    "torch gives this sparse matrix a dense gradient",
    cure="torch.sparse.mm gives one for its entries alone, and is compiled.",
)


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported("this use of a sparse tensor needs the real one")


def _per_row(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(x.shape[0], *[1] * (like.dim() - 1))


def weighted_rows(recorder: Recorder, ends: Any, values: Tensor | None, x: Tensor, count: Any, reduce: str) -> Tensor:
    """For each of `count` rows, the reduction over its entries of the entry times its column's row of `x`."""
    messages = x.index_select(0, ends[1])
    messages = messages if values is None else messages * _per_row(values, x)
    return recorder.call(ops.scatter_rows, x.new_zeros(count, *x.shape[1:]), ends[0], messages, reduce, False)


def _product(a: Any, b: Any, reduce: str | None = None, *, is_masked: bool = False, ranks: Any = (2,)) -> Tensor:
    if not isinstance(a, Matrix):
        require(isinstance(b, Matrix) and a.dim() in ranks and a.dim() > 1 and reduce is None)
        return _product(b.transposed(), a.mT, is_masked=is_masked, ranks=ranks).mT.contiguous()
    require(isinstance(b, Tensor) and b.dim() in ranks and a.values.dim() == 1 and b.is_floating_point())
    require(reduce is None or (a.layout is CSR and b.is_cpu))
    if a.is_exposed and a.values.requires_grad and torch.is_grad_enabled() and not is_masked:
        raise Unsupported(DENSE_GRADIENT)
    a.is_used, values = True, a.values
    if is_autocast_on() and not reduce:
        with a.recorder.paused():
            dtype = (b.new_empty(1, 1) @ b.new_empty(1, 1)).dtype
        values, b = values.to(dtype), b.to(dtype)
    require(values.dtype == b.dtype)
    assume(a.sizes[1] == b.shape[0])
    return weighted_rows(a.recorder, a.rows_and_columns(), values, b, a.sizes[0], REDUCTIONS[reduce or "sum"])


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if factor == 1 else x * factor


def _added_product(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1, is_masked: bool = False) -> Tensor:
    require(isinstance(x, Tensor))
    product = _scaled(_product(a, b, is_masked=is_masked), alpha)
    return product if beta == 0 else _scaled(x, beta).expand_as(product) + product


def _sampled_product(a: Any, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Matrix:
    require(isinstance(a, Matrix) and a.layout is CSR and left.dim() == right.dim() == 2 and a.values.dim() == 1)
    require(a.values.dtype == left.dtype == right.dtype)
    for one, other in zip((*a.sizes, left.shape[1]), (left.shape[0], right.shape[1], right.shape[0]), strict=True):
        assume(one == other)
    rows, columns = a.rows_and_columns()
    products = _scaled((left.index_select(0, rows) * right.t().index_select(0, columns)).sum(1), alpha)
    return a.with_values(products + _scaled(a.values, beta))


def _softmax(a: Matrix, dim: int, dtype: torch.dtype | None = None, *, log: bool = False) -> Matrix:
    require(a.layout is COO and (dim := dim + len(a.shape) * (dim < 0)) in (0, 1))
    a = a.coalesced()
    groups, x = a.rows_and_columns()[1 - dim], a.values.to(dtype or a.values.dtype)

    def over_group(y: Tensor, reduce: str) -> Tensor:
        start = y.new_zeros(a.sizes[1 - dim], *y.shape[1:])
        return a.recorder.call(ops.scatter_rows, start, groups, y, reduce, False).index_select(0, groups)

    weights = (shifted := x - over_group(x.detach(), "amax")).exp()
    total = over_group(weights, "sum")
    return a.with_values(shifted - total.log() if log else weights / total)


def _times(a: Any, b: Any) -> Matrix:
    a, b = (a, b) if isinstance(a, Matrix) else (b, a)
    if not isinstance(b, Tensor):
        require(not isinstance(b, Matrix))
        return a.with_values(a.values * b)
    # A scale for each row or each column.
    require(a.layout is COO and a.is_coalesced and a.values.dim() == 1)
    require(not b.requires_grad and (b.dim() == 1 or (b.dim() == 2 and 1 in [x for x in b.shape if type(x) is int])))
    axis = int(b.dim() == 1 or (type(b.shape[0]) is int and b.shape[0] == 1))
    assume(b.numel() == a.sizes[axis])
    return a.with_values(a.values * b.reshape(-1).index_select(0, a.rows_and_columns()[axis]))


def _divided(a: Any, b: Any) -> Matrix:
    require(isinstance(a, Matrix) and a.layout is COO and not isinstance(b, Tensor | Matrix))
    return a.with_values(a.values / b)


def _transposed(a: Matrix, dim0: int = 0, dim1: int = 1) -> Matrix:
    require({dim0 % len(a.shape), dim1 % len(a.shape)} == {0, 1})
    return a.transposed()


def _reversed(a: Matrix) -> Matrix:
    require(a.layout is COO and len(a.shape) == 2)
    return a.transposed()


def _count(a: Matrix) -> Any:
    require(a.is_raw)
    return a.values.shape[0]


def _cast(name: str, a: Any, *args: Any, **kwargs: Any) -> Matrix:
    given = [x.values if isinstance(x, Matrix) else x for x in (a, *args)]
    values = getattr(given[0], name)(*given[1:], **kwargs)
    if not isinstance(a, Matrix) or values is a.values:
        return a if isinstance(a, Matrix) else values
    require(values.device == a.values.device)
    return a.with_values(values)


def _copied(name: str, a: Matrix) -> Matrix:
    return a.with_values(getattr(a.values, name)())


def _part(layouts: tuple[torch.layout, ...], position: int, a: Matrix, *, is_raw: bool = False) -> Tensor:
    require(a.layout in layouts and a.is_raw and (is_raw or a.is_coalesced))
    a.is_used = True
    return a.values.detach() if is_raw and position < 0 else (*a.stored, a.values)[position]


def _is_coalesced(a: Matrix) -> bool:
    require(a.layout is COO)
    return a.is_coalesced


def _marked(a: Matrix, flag: bool) -> Matrix:
    require(_is_coalesced(a) == flag or a.site is not None)
    a.is_coalesced = flag
    return a


def _coalesced(a: Matrix) -> Matrix:
    require(a.layout is COO)
    return a.coalesced()


def _converted(a: Matrix, *, layout: torch.layout | None = None) -> Matrix:
    return a.converted(layout or COO)


def _values(values: Any, dtype: Any, device: Any, stored: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    require(all(isinstance(x, Tensor) for x in (values, *stored)) and not any(options.values()))
    require(device is None or torch.empty(0, device=device).device == values.device)
    require(all(x.device == values.device and x.dtype in (torch.int32, torch.int64) for x in stored))
    return values.to(dtype or values.dtype)


def _sizes(size: Any, values: Tensor) -> tuple[Any, Any]:
    require(tuple(size[2:]) == values.shape[1:] and len(size) >= 2)
    return size[0], size[1]


def _coo(
    recorder: Recorder,
    indices: Tensor,
    values: Tensor,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    is_coalesced: bool | None = None,
    **options: Any,
) -> Matrix:
    values = _values(values, dtype, device, (indices,), options)
    require(indices.dim() == 2 and indices.shape[0] == 2 and not _are_invariants_checked())
    sizes = [x.max().item() + 1 for x in indices] if size is None else _sizes(size, values)
    made = Matrix(recorder, COO, sizes, (indices.long(),), values)
    made.is_coalesced = bool(is_coalesced)
    return made


def _compressed(layout: torch.layout, recorder: Recorder, *args: Any, **options: Any) -> Matrix:
    names = ("crow_indices", "col_indices") if layout is CSR else ("ccol_indices", "row_indices")
    given = [*args, *(options.pop(name, None) for name in (*names, "values", "size")[len(args) :])]
    offsets, others, values, size = given
    values = _values(values, options.pop("dtype", None), options.pop("device", None), (offsets, others), options)
    require(offsets.dim() == others.dim() == 1 and size is not None and not _are_invariants_checked())
    return Matrix(recorder, layout, _sizes(size, values), (offsets, others), values)


def _are_invariants_checked() -> bool:
    return torch.sparse.check_sparse_tensor_invariants.is_enabled()


def _spellings(names: str, rule: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), rule)


CONSTRUCTORS: dict[str, Callable[..., Matrix]] = {
    "sparse_coo_tensor": _coo,
    "sparse_csr_tensor": partial(_compressed, CSR),
    "sparse_csc_tensor": partial(_compressed, CSC),
}
FIELDS: dict[str, Callable[[Matrix], Any]] = {
    **{name: operator.attrgetter(name) for name in ("shape", "layout")},
    **{
        name: operator.attrgetter(f"values.{name}")
        for name in ("dtype", "device", "requires_grad", "is_cpu", "is_cuda", "is_meta", "is_nested")
    },
    "ndim": lambda a: len(a.shape),
    "is_sparse": lambda a: a.layout is COO,
    "is_sparse_csr": lambda a: a.layout is CSR,
    **dict.fromkeys(("T", "mT"), _reversed),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_spellings("mm spmm dsmm", _product),
    **_spellings("matmul __matmul__", partial(_product, ranks=(1, 2))),
    "mv": partial(_product, ranks=(1,)),
    "_sparse_mm": partial(_product, is_masked=True),
    "addmm": _added_product,
    "_sparse_addmm": partial(_added_product, is_masked=True),
    "sparse_sampled_addmm": _sampled_product,
    "_sparse_softmax": _softmax,
    "_sparse_log_softmax": partial(_softmax, log=True),
    **_spellings("mul __mul__ __rmul__", _times),
    **_spellings("div __truediv__", _divided),
    **_spellings("t transpose", _transposed),
    **{name: partial(_cast, name) for name in ("to", "float", "double", "half", "bfloat16", "type_as")},
    **{name: partial(_copied, name) for name in ("detach", "clone", "neg", "__neg__")},
    "size": lambda a, dim=None: a.shape if dim is None else a.shape[dim],
    "__len__": lambda a: a.sizes[0],
    "dim": lambda a: len(a.shape),
    "sparse_dim": lambda a: 2,
    "dense_dim": lambda a: a.values.dim() - 1,
    "_nnz": _count,
    "is_floating_point": lambda a: a.values.is_floating_point(),
    "indices": partial(_part, (COO,), 0),
    "_indices": partial(_part, (COO,), 0, is_raw=True),
    "values": partial(_part, (COO, CSR, CSC), -1),
    "_values": partial(_part, (COO,), -1, is_raw=True),
    "crow_indices": partial(_part, (CSR,), 0),
    "col_indices": partial(_part, (CSR,), 1),
    "ccol_indices": partial(_part, (CSC,), 0),
    "row_indices": partial(_part, (CSC,), 1),
    "is_coalesced": _is_coalesced,
    "_coalesced_": _marked,
    "coalesce": _coalesced,
    **_spellings("to_sparse to_sparse_coo", _converted),
    "to_sparse_csr": partial(_converted, layout=CSR),
    "to_sparse_csc": partial(_converted, layout=CSC),
}
