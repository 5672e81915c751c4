"""TorchScript's objects and its graphs."""

import re
from typing import Any

import torch

FUNCTIONS = (torch._C.ScriptFunction, torch._C.ScriptMethod)
GET_ATTRIBUTE = ("torch.jit._script", "RecursiveScriptModule.__getattr__")
"""The module and name of the function that finds what a scripted module holds."""

DTYPES = [
    getattr(torch, name)
    for name in [
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "half",
        "float",
        "double",
        "chalf",
        "cfloat",
        "cdouble",
        "bool",
    ]
]
DTYPES += [torch.qint8, torch.quint8, torch.qint32, torch.bfloat16]
"""In TorchScript a type is its position here."""
LAYOUTS = [torch.strided, torch.sparse_coo, torch.sparse_csr]
MEMORY_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]


def operator_of(node: Any) -> Any:
    """The ATen overload that a node of a graph calls, or None."""
    if node.schema() == "(no schema)":
        return None
    schema = torch._C.parse_schema(node.schema())
    space, name = schema.name.split("::")
    return getattr(getattr(getattr(torch.ops, space), name, None), schema.overload_name or "default", None)


def attribute_of(module: Any, name: str) -> Any:
    """Of the native module that a method belongs to."""
    return module.getattr(name)


def is_weight(module: Any, name: str) -> bool:
    """Whether the attribute of a scripted module, or of a native one, is a parameter or a buffer."""
    native = getattr(module, "_c", module)
    tables: Any = torch._C.BufferDict(native), torch._C.ParameterDict(native)
    return any(table.contains(name) for table in tables)


def has_method(module: Any, name: str) -> bool:
    native = vars(vars(module).get("_actual_script_module", module)).get("_c")
    return native is not None and native._has_method(name)


def described(function: Any) -> list[str]:
    """All that decides what it computes, but not where its source was."""
    graph = function.inlined_graph
    constants = (x.output().toIValue() for x in graph.findAllNodes("prim::Constant"))
    tensors = [str(x.tolist()) for x in constants if isinstance(x, torch.Tensor)]
    return [re.sub(r"___torch_mangle_\d+\.| #.*", "", str(x)) for x in (graph, function.schema)] + tensors


def types_tested(node: Any) -> list[Any]:
    """By a `prim::isinstance`."""
    return node.tys("types")
