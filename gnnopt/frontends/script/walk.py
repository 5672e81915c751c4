"""Walks a TorchScript graph, and asks the interpreter to make each call. Sizes so stay symbolic, as in Python code."""

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.tracer import Tracer
from gnnopt.compat import script
from gnnopt.compat.modules import BUFFERS
from gnnopt.compat.operators import schema_of

_AS_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{
        x: getattr(operator, x)
        for x in ["add", "sub", "mul", "neg", "pow", "floordiv", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{x: getattr(math, x) for x in ["sqrt", "exp", "log", "floor", "ceil", "sin", "cos"]},
    **{f"__{x}__": getattr(operator, f"__{x}__") for x in ["and", "or", "xor", "not", "contains", "getitem"]},
    **{"div": operator.truediv, "remainder": operator.mod, "add_": operator.iadd, "_set_item": operator.setitem},
    **{"len": len, "abs": abs, "min": min, "max": max, "sum": sum, "list": list, "copy": list, "str": str},
    **{"Int": int, "Float": float, "Bool": bool, "TupleIndex": operator.getitem},
}
"""Where no operand is a tensor."""
_METHODS = ("append", "extend", "insert", "pop", "format", "get", "keys", "values", "items", "update")
_OF_TENSORS: dict[str, Callable[..., Any]] = {
    **{x: getattr(Tensor, x) for x in ["size", "dim", "numel", "item", "is_floating_point"]},
    **{"len": len, "Int": int, "Float": float, "Bool": bool, "ScalarImplicit": Tensor.item},
    **{"IntImplicit": int, "FloatImplicit": float},
}
_FIELDS = ("device", "is_cuda", "is_cpu", "is_sparse", "is_nested", "requires_grad", "shape", "data")
_ENUMS: dict[str, list[Any]] = {
    "dtype": script.DTYPES,
    "layout": script.LAYOUTS,
    "memory_format": script.MEMORY_FORMATS,
}
_TYPES: dict[str, type] = {
    **{"TensorType": Tensor, "IntType": int, "FloatType": float, "BoolType": bool, "StringType": str},
    **{"NoneType": type(None), "ListType": list, "DictType": dict, "TupleType": tuple},
}


class _Boxed:
    """A size that a traced function holds in a tensor."""

    def __init__(self, number: Any) -> None:
        self.number = number


def call_script(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    graph, parameters = function.inlined_graph, function.schema.arguments
    given = [*args]
    if hasattr(function, "owner"):
        given.insert(0, tracer.reader.read("{0}.owner", function, path="the scripted module"))
    named = dict(kwargs)
    for parameter in parameters[len(given) :]:
        if parameter.name not in named and not parameter.has_default_value():
            raise Unsupported(f"the arguments do not fit {function.name}")
        given.append(named.pop(parameter.name, parameter.default_value))
    if named or len(given) != len(parameters):
        raise Unsupported(f"the arguments do not fit {function.name}")
    walk = _Walk(tracer)
    (result,) = walk.block(graph, [walk.entering(x, y.type()) for x, y in zip(given, graph.inputs(), strict=True)])
    return result


class _Walk:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.call = tracer, tracer.call
        self.values: dict[int, Any] = {}

    def entering(self, x: Any, kind: Any) -> Any:
        """TorchScript copies the containers that it is given, and converts numbers."""
        if kind.kind() == "OptionalType":
            return None if self.tracer.same(x, None) else self.entering(x, kind.getElementType())
        if kind.kind() == "TensorType" and not issubclass(self.tracer.type_of(x), Tensor):
            raise Unsupported("TorchScript is given something else where it takes a tensor")
        convert = {"ListType": list, "DictType": dict, "FloatType": float}.get(kind.kind())
        return x if convert is None or (convert is float and self.tracer.type_of(x) is float) else self.call(convert, x)

    def block(self, block: Any, args: list[Any]) -> list[Any]:
        self.values.update(zip((x.unique() for x in block.inputs()), args, strict=True))
        for node in block.nodes():
            operands, outputs = [self.values[x.unique()] for x in node.inputs()], list(node.outputs())
            space, name = node.kind().split("::")
            if space == "prim" and (special := getattr(self, f"_{name.lower()}", None)):
                results = special(node, *operands)
            else:
                result = self._operator(node, name, operands)
                results = self.tracer.collect(result) if len(outputs) > 1 else [result][: len(outputs)]
            self.values.update(zip((x.unique() for x in outputs), results, strict=True))
        return [self._unboxed(self.values[x.unique()]) for x in block.outputs()]

    def _unboxed(self, x: Any) -> Any:
        return self.call(torch.full, (), x.number) if isinstance(x, _Boxed) else x

    def _operator(self, node: Any, name: str, operands: list[Any]) -> Any:
        tracer, kinds = self.tracer, [x.type().kind() for x in node.inputs()]
        if operands and isinstance(operands[0], _Boxed) and (found := self._of_sizes(node, name, operands)) is not None:
            return found
        operands = [self._unboxed(x) for x in operands]
        if name in ("__is__", "__isnot__"):
            return tracer.same(*operands) == (name == "__is__")
        if name == "warn":
            return self.call(warnings.warn, operands[0])
        if name in ("__range_length", "__derive_index"):
            return self._of_range(name, *map(tracer.index, operands))
        if kinds[:1] == ["TensorType"]:
            if name in _OF_TENSORS or name in _FIELDS:
                result = (
                    self.call(_OF_TENSORS[name], *operands)
                    if name in _OF_TENSORS
                    else self.call(getattr, *operands, name)
                )
                return self.call(list, result) if tracer.type_of(result) is torch.Size else result
            if name in _ENUMS:
                return _ENUMS[name].index(tracer.pin(self.call(getattr, *operands, name)))
        elif kinds[:1] == ["ListType"] and name == "slice":
            return self.call(operator.getitem, operands[0], slice(*operands[1:]))
        elif name in _METHODS:
            result = self.call(self.call(getattr, operands[0], name), *operands[1:])
            return (
                operands[0]
                if name == "append"
                else self.call(list, result)
                if name in ("keys", "values", "items")
                else result
            )
        elif name in _AS_IN_PYTHON and ("TensorType" not in kinds or kinds[0] in ("ListType", "DictType")):
            result = self.call(_AS_IN_PYTHON[name], *operands)
            return operands[0] if name == "_set_item" else result
        if name == "device":
            return torch.device(tracer.pin(operands[0]))
        if (target := script.operator_of(node)) is None or node.kind().startswith("prim::"):
            raise Unsupported(f"TorchScript's {node.kind()} cannot be followed")
        args, kwargs = [], {}
        for parameter, x in zip(schema_of(target).arguments, operands, strict=True):
            if parameter.name in _ENUMS and tracer.type_of(x) is int:
                x = _ENUMS[parameter.name][tracer.pin(x)]
            kwargs.update({parameter.name: x}) if parameter.kwarg_only else args.append(x)
        if name == "tensor":
            return self.call(torch.tensor, *args, **kwargs)
        return self.call(tracer.constant(target), *args, **kwargs)

    def _of_sizes(self, node: Any, name: str, operands: list[Any]) -> Any:
        """Tracing writes arithmetic on sizes as operators on tensors."""
        if name in ("Int", "ScalarImplicit"):
            return operands[0].number
        function = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "floor_divide": operator.floordiv}
        other = operands[1].number if operands[1:] and isinstance(operands[1], _Boxed) else None
        if other is None and operands[1:] and type(constant := list(node.inputs())[1].toIValue()) is Tensor:
            other = constant.item() if not constant.dim() and constant.dtype == torch.int64 else None
        if name not in function or other is None or operands[2:] not in ([], [1]):
            return None
        return _Boxed(self.call(function[name], operands[0].number, other))

    @staticmethod
    def _of_range(name: str, a: int, b: int, step: int) -> int:
        return len(range(a, b, step)) if name == "__range_length" else b + a * step

    # The nodes of the namespace `prim`. Each returns a list of results.

    def _constant(self, node: Any) -> list[Any]:
        if node.output().type().kind() == "FunctionType":
            return [None]
        if not isinstance(x := node.output().toIValue(), Tensor):
            return [x]
        constant = Ref(x, None, "a constant", key=("constant", self.tracer.tick, node.output().unique()))
        constant.home = BUFFERS
        return [constant]

    def _getattr(self, node: Any, owner: Any) -> list[Any]:
        name = node.s("name")
        if not isinstance(owner, Ref) or not hasattr(owner.value, "getattr"):
            return [self.call(getattr, owner, name)]
        if node.output().type().kind() in ("ListType", "DictType") and any(
            use.user.kind()
            in (
                "aten::append",
                "aten::_set_item",
                "aten::extend",
                "aten::add_",
                "aten::pop",
                "aten::insert",
                "aten::update",
            )
            for use in node.output().uses()
        ):
            raise Unsupported("TorchScript changes a container that its module holds")
        key = "attribute", owner.key, name
        found = self.tracer.reader.read(
            "{0}({1}, {2})", script.attribute_of, owner, name, path=f"{owner.path}.{name}", key=key
        )
        found.home = BUFFERS * script.is_weight(owner.value, name)
        return [found]

    def _if(self, node: Any, condition: Any) -> list[Any]:
        return self.block(list(node.blocks())[not self.tracer.truth(condition)], [])

    def _loop(self, node: Any, count: Any, condition: Any, *carried: Any) -> list[Any]:
        (body,), state = node.blocks(), list(carried)
        for turn in range(self.tracer.index(count)):
            if not self.tracer.truth(condition):
                break
            condition, *state = self.block(body, [turn, *state])
        return state

    def _listconstruct(self, node: Any, *items: Any) -> list[Any]:
        return [[self._unboxed(x) for x in items]]

    def _tupleconstruct(self, node: Any, *items: Any) -> list[Any]:
        if "NamedTuple" in str(node.output().type()):
            raise Unsupported("TorchScript makes a named tuple")
        return [tuple(self._unboxed(x) for x in items)]

    def _dictconstruct(self, node: Any, *items: Any) -> list[Any]:
        return [{self.tracer.as_key(key): self._unboxed(x) for key, x in zip(items[::2], items[1::2], strict=True)}]

    def _listunpack(self, node: Any, items: Any) -> list[Any]:
        return self.tracer.unpack(items, node.outputsSize(), None)

    _tupleunpack = _listunpack

    def _unchecked_cast(self, node: Any, x: Any) -> list[Any]:
        return [x]

    def _isinstance(self, node: Any, x: Any) -> list[Any]:
        return [any(self._is_a(x, kind) for kind in script.types_tested(node))]

    def _is_a(self, x: Any, kind: Any) -> bool:
        if (name := kind.kind()) == "ClassType" and self.tracer.type_of(x) in (Tensor, *_TYPES.values()):
            return False
        if name not in _TYPES:
            raise Unsupported(f"TorchScript tests for a {kind}")
        if not issubclass(self.tracer.type_of(x), _TYPES[name]):
            return False
        if name in ("ListType", "DictType", "TupleType"):
            raise Unsupported("TorchScript tests for the type of a container's items")
        return name != "IntType" or self.tracer.type_of(x) is not bool

    def _uninitialized(self, node: Any) -> list[Any]:
        return [None]

    def _numtotensor(self, node: Any, number: Any) -> list[Any]:
        if self.tracer.type_of(number) is int:
            return [_Boxed(number)]
        return [
            self.call(
                torch.scalar_tensor, number, dtype=torch.float64 if self.tracer.type_of(number) is float else torch.bool
            )
        ]

    def _print(self, node: Any, *items: Any) -> list[Any]:
        raise Unsupported("TorchScript prints")

    def _raiseexception(self, node: Any, *parts: Any) -> list[Any]:
        raise Unsupported("TorchScript raises an error")
