"""ATen's private operators, and what any operator says of itself."""

import ctypes
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

to_copy = torch.ops.aten._to_copy
unsafe_view = torch.ops.aten._unsafe_view
softmax = torch.ops.aten._softmax
log_softmax = torch.ops.aten._log_softmax
safe_softmax = torch.ops.aten._safe_softmax
prelu = torch.ops.aten._prelu_kernel
attention_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
attention_layer = torch._native_multi_head_attention
encoder_layer = torch._transformer_encoder_layer_fwd
coo_to_csr = torch._convert_indices_from_coo_to_csr
device = torch.ops.prim.device.default
item = torch.ops.aten._local_scalar_dense


def schema_of(target: Any) -> Any:
    """None for what is not an ATen operator."""
    return getattr(target, "_schema", None)


def overload_name(operator: Any) -> str:
    return operator._overloadname


def unwrapped(target: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper, which costs a frame at each call."""
    return getattr(target, "_op", target)


TensorBase = torch._C.TensorBase
PACKETS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
FILLED_ON_USE = (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
"""`torch.ops` and what it holds. Their `__getattr__` keeps what it finds."""
_NAMESPACES = [getattr(torch._C, f"_{x}") for x in ("VariableFunctions", "nn", "linalg", "special", "fft", "sparse")]
_WRITTEN_IN_PYTHON = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch._jit_internal")


@functools.cache
def _native_functions(name: str) -> dict[int, Any]:
    return {id(x): x for space in _NAMESPACES if (x := getattr(space, name, None)) is not None}


def is_tensor_function(function: Any) -> bool:
    """Whether it is one of torch's functions or methods of tensors, whose work a dispatch mode sees."""
    kind = type(function)
    if kind is FunctionType:
        module = function.__globals__.get("__name__")
        # The private helpers of torch.nn.functional may return anything, and are followed as any Python is.
        if function.__name__.startswith("_") and module != "torch._tensor":
            return False
        return module in _WRITTEN_IN_PYTHON and (
            module != "torch._jit_internal" or hasattr(torch.nn.functional, function.__name__)
        )
    if kind is BuiltinFunctionType:
        return function.__name__ != "__new__" and id(function) in _native_functions(function.__name__)
    if kind in PACKETS:
        return str(function).startswith("aten.")
    return kind in (MethodDescriptorType, WrapperDescriptorType) and function.__objclass__ in (TensorBase, torch.Size)


@functools.cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether torch has fast products in this type of 16 bits, on this processor."""
    mkldnn = torch.ops.mkldnn
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(mkldnn, name)()


@functools.cache
def multiplies_on_tiles(dtype: torch.dtype) -> bool:
    """Whether torch's products in this type use AMX, which is several times as fast as any vectors."""
    return dtype == torch.bfloat16 and multiplies_natively(dtype) and torch.cpu._is_amx_tile_supported()


@functools.cache
def c_interface() -> ctypes.CDLL:
    """It has the `aoti_torch_` functions."""
    return ctypes.CDLL(torch._C.__file__)
