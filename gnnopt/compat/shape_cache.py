"""Fake tensors that remember what each operator made of each set of shapes.

torch works out a symbolic shape in Python, at a millisecond or more for an operator, and its own cache costs as much.
Here a symbol of which nothing is assumed counts only by its place, so `relu` of `[size3, 64]` also answers for
`[size7, 64]`: a loop over relations, each with its own number of edges, is worked out once.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from gnnopt.compat.operators import device as _DEVICE
from gnnopt.compat.symbols import Symbols, expr_of, pattern_of

_PLAIN = frozenset({type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_INDEX = torch.ops.aten.index.Tensor
"""It reads the values of a mask only."""
_PYTHON_RULES = torch._C.DispatchKey.PythonDispatcher


class _Unusual(Exception):
    """An operand or a result that is more than a shape."""


class _Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    is_view: bool


class _Operands:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.places: dict[Any, int] = {}
        self.tensors: list[Tensor] = []

    def key(self, x: Any) -> Any:
        if (kind := type(x)) in _PLAIN:
            return kind, x
        if kind is FakeTensor:
            self.tensors.append(x)
            return self.layout(x)
        if isinstance(x, list | tuple):
            return tuple([self.key(item) for item in x])
        if kind is float:
            return repr(x)
        if kind is torch.SymInt:
            return self.size(x)
        raise _Unusual

    def layout(self, x: Any) -> tuple[Any, ...]:
        if x.constant is not None or x.layout is not torch.strided or x.dtype.is_complex or x.is_neg():
            raise _Unusual
        shape, strides = (tuple([self.size(n) for n in sizes]) for sizes in (x.shape, x.stride()))
        return x.dtype, x.fake_device, shape, strides, self.size(x.storage_offset())

    def size(self, n: Any) -> Any:
        if type(n) is int:
            return n
        pattern, symbols = pattern_of(expr_of(n))
        if not symbols:
            return int(pattern)
        is_free, places = self._symbols.is_free, self.places
        return pattern, tuple([places.setdefault(x, len(places)) if is_free(x) else x for x in symbols])


class Fakes(FakeTensorMode):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__(shape_env=symbols, allow_non_fake_inputs=True)
        self.cache_enabled = False
        self.symbols = symbols
        self._known: dict[Hashable, tuple[Any, list[_Result | None]]] = {}
        """Each result's container, and its items. None stands for the first operand, written in place."""
        self._blanks: dict[Hashable, Tensor] = {}

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor:
            return args[0].device
        args = _with_plain_axes(func, args)
        if not _depends_on_shapes_alone(func) or not self.symbols.records_answers():
            return super().dispatch(func, types, args, kwargs)
        operands = _Operands(self.symbols)
        try:
            given = operands.key((args, list(kwargs.items()) if kwargs else None))
        except _Unusual:
            return super().dispatch(func, types, args, kwargs)
        if func is _INDEX and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]):
            return super().dispatch(func, types, args, kwargs)
        key = func, given, torch.get_default_dtype(), torch._C._dispatch_tls_is_dispatch_key_included(_PYTHON_RULES)
        if known := self._known.get(key):
            made = [self._make(x, operands) for x in known[1]]
            return known[0](made) if known[0] else made[0]
        facts = self.symbols.count_facts()
        result: Any = super().dispatch(func, types, args, kwargs)
        if self.symbols.count_facts() != facts:
            return result
        container = type(result) if type(result) in (list, tuple) else None
        if not func._schema.is_mutable:
            if (results := _described(result if container else [result], operands)) is not None:
                self._known[key] = container, results
        elif result is args[0] and operands.layout(result) == given[0][0]:
            self._known[key] = None, [None]
        return result

    def _make(self, result: _Result | None, operands: _Operands) -> Tensor:
        if result is None:
            return operands.tensors[0]
        free = list(operands.places)

        def size(n: Any) -> Any:
            if type(n) is int:
                return n
            return self.symbols.size_for(n[0], tuple([free[x] if type(x) is int else x for x in n[1]]))

        shape, strides, offset = [size(n) for n in result.shape], [size(n) for n in result.strides], size(result.offset)
        with in_kernel_invocation_manager(self):
            if result.is_view:
                return FakeTensor(self, operands.tensors[0].as_strided(shape, strides, offset), result.device)
            # A copy of a blank has memory of its own, with no symbolic arithmetic.
            key = result.dtype, *[n if type(n) is int else expr_of(n) for n in (*shape, *strides)]
            if key not in self._blanks:
                with self.symbols.suppress_guards():
                    self._blanks[key] = torch.empty_strided(shape, strides, dtype=result.dtype, device="meta")
            return FakeTensor(self, torch._lazy_clone(self._blanks[key]), result.device)


def _with_plain_axes(func: Any, args: Any) -> Any:
    """Counts a norm's axes from the start. Otherwise torch 2.11's rule keeps one that has length one."""
    if func is torch.ops.aten.linalg_vector_norm.default and len(args) > 2 and args[2]:
        rank = args[0].dim()
        return *args[:2], [axis + rank if -rank <= axis < 0 else axis for axis in args[2]], *args[3:]
    return args


@functools.cache
def _depends_on_shapes_alone(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace not in ("aten", "prims"):
        return False
    schema = func._schema
    written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    makes_tensors = bool(schema.returns) and all("Tensor" in str(x.type) for x in schema.returns)
    return makes_tensors and written in ([], ["self"]) and (func is _INDEX or _READ_VALUES.isdisjoint(func.tags))


def _described(results: Sequence[Any], operands: _Operands) -> list[_Result | None] | None:
    """None unless each is a new tensor, with memory of its own or as a view of the only operand."""
    count = len(operands.places)
    described: list[_Result | None] = []
    given = [x.untyped_storage()._cdata for x in operands.tensors]
    fresh = set()
    for x in results:
        if type(x) is not FakeTensor or any(x is y for y in operands.tensors):
            return None
        try:
            dtype, device, shape, strides, offset = operands.layout(x)
        except _Unusual:
            return None
        if (storage := x.untyped_storage()._cdata) in given:
            if len(given) > 1 or dtype != operands.tensors[0].dtype:
                return None
        elif offset != 0 or storage in fresh:
            return None
        fresh.add(storage)
        described.append(_Result(dtype, device, shape, strides, offset, storage in given))
    return described if len(operands.places) == count else None
