"""PyG's `EdgeIndex` and `Index`: tensors that wrap plain ids, and keep what they know of them in attributes.

Their Python methods are interpreted like any other. For one of torch's operators a copy is made that wraps fake ids, so
that PyG's own dispatch decides what the result knows.
"""

import operator
import sys
from types import GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import MISSING, Unsupported
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.operators import is_tensor_function
from gnnopt.compat.tensors import make_wrapper, pytree
from gnnopt.plan.terms import Term

_MODULES = ("torch_geometric.edge_index", "torch_geometric.index")
_IDS = "_data"
_PRODUCTS = ("mm", "matmul", "__matmul__", "spmm", "_sparse_mm")


def _is_wrapper(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Tensor) and kind.__module__ in _MODULES


def _wrapping(kind: type, attributes: dict[str, Any]) -> Tensor:
    ids = attributes[_IDS]
    made: Tensor = make_wrapper(kind, ids.shape, strides=ids.stride(), dtype=ids.dtype, device=ids.device)
    vars(made).update(attributes)
    return made


class WrappedIds(FrontEnd):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._copies: list[tuple[Any, Tensor, dict[str, Any]]] = []
        """For the present operator: each original, its copy, and what that held at first."""

    def _holds(self, x: Any) -> bool:
        if not _is_wrapper(type(x.value if isinstance(x, Ref) else x)):
            return False
        self.tracer.type_of(x)
        if isinstance(x, Ref):
            x.varies = True  # Its sizes will differ in the next batch.
        return True

    def _is_in_pyg(self) -> bool:
        return bool(self.tracer.frames) and self.tracer.frames[-1].globals.get("__name__") in _MODULES

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, target = self.tracer, function.value if isinstance(function, Ref) else function
        if target is make_wrapper and _is_wrapper(kind := tracer.pin(args[0])):
            tracer.pin(function)
            return tracer.run(lambda size, **_: make_wrapper(kind, size, dtype=torch.int64), args[1:], kwargs)
        if target is Tensor.stride and self._is_in_pyg():
            return None  # It is only for the call above.
        if function is GetSetDescriptorType.__get__ and self._holds(args[1]) and args[0].__name__[0] != "_":
            return tracer.call(getattr, tracer.call(getattr, args[1], _IDS), args[0].__name__)
        if (
            target is torch.cat
            and args
            and type(args[0]) in (list, tuple)
            and args[0]
            and all(map(self._holds, args[0]))
        ):
            # PyG's rule asserts that sizes are plain numbers, which they seem only to the interpreter.
            names = tracer.namespace(vars(sys.modules[tracer.type_of(args[0][0]).__module__]))
            tracer.pin(function)
            return tracer.call(tracer.state.lookup(names, "_cat"), *args, **kwargs)
        if not args or not self._holds(args[0]):
            return MISSING
        if function is setattr:
            return tracer.call(operator.setitem, tracer.call(vars, args[0]), *args[1:])
        if (
            is_tensor_function(target)
            and target.__name__.strip("_i") in ("add", "sub")
            and type(args[1]) is torch.SymInt
        ):
            raise Unsupported("PyG shifts what it knows of ids only by a plain number")
        if is_tensor_function(target) and target.__name__ in _PRODUCTS:
            tracer.pin(function)
            return tracer.call(tracer.call(getattr, args[0], "matmul"), args[1], None, None, *args[2:], **kwargs)
        return MISSING

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tracer = self.tracer
        if (
            (module, name) == (pytree.__name__, "tree_map_only")
            and self._is_in_pyg()
            and tracer.frames[-1].code.co_name == "_cat"
        ):
            return [tracer.call(args[1], x) for x in args[2]]  # The operands of `_cat`, without hundreds of guards.
        # PyG has its sparse product in plain indexing too.
        if (module, name) == ("torch.autograd.function", "Function.apply"):
            if (owner := tracer.pin(args[0])).__module__ != _MODULES[0]:
                return MISSING
            names, args = owner.forward.__globals__, args[1:]
            return tracer.call(tracer.state.lookup(tracer.namespace(names), "_scatter_spmm"), *args)
        return MISSING

    def to_host(self, x: Any) -> Any:
        if not self._holds(x):
            return MISSING
        tracer = self.tracer
        attributes = {name: self._attribute(item) for name, item in tracer.pairs(tracer.call(vars, x))}
        with tracer.recorder.for_real():
            copy = _wrapping(tracer.type_of(x), attributes)
        self._copies.append((x, copy, attributes))
        return copy

    def _attribute(self, x: Any) -> Any:
        tracer = self.tracer
        if (kind := tracer.type_of(x)) is not tuple and issubclass(kind, tuple):
            return kind(*tracer.to_host(tracer.collect(x)))
        return tracer.to_host(x)

    def from_host(self, result: Any) -> Any:
        copies, self._copies = self._copies, []
        for _, copy, attributes in copies:
            if any(item is not attributes.get(name) for name, item in vars(copy).items()):
                raise Unsupported(f"a {type(copy).__name__} is changed in place")
        return next((x for x, copy, _ in copies if copy is result), result)

    def plan(self, builder: Builder, x: Any) -> Term | None:
        if not _is_wrapper(type(x)) or self.tracer.outside(x) is not None:
            return None
        return builder.once(x, lambda: builder.call(_wrapping, type(x), dict(vars(x))))
