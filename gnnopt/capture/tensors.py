"""Follows torch's functions and a tensor's attributes. One is recorded only if all that it does is seen or known."""

import operator
from types import BuiltinFunctionType, GetSetDescriptorType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnopt.capture.gradients import DRIVES_AUTOGRAD, require_gradient
from gnnopt.capture.interpreter.calls import name_of
from gnnopt.capture.interpreter.objects import Later
from gnnopt.capture.interpreter.reads import Ref, source_of
from gnnopt.capture.interpreter.signals import MISSING, Unsupported
from gnnopt.capture.modes import Probability
from gnnopt.capture.problems import Problem
from gnnopt.capture.value_reads import real_number
from gnnopt.compat import operators as private
from gnnopt.compat.fakes import FakeTensor
from gnnopt.compat.state import is_query
from gnnopt.compat.symbols import example_of
from gnnopt.compat.tensors import is_wrapper, pytree
from gnnopt.graph.operators import accumulation_type

if TYPE_CHECKING:
    from gnnopt.capture.tracer import Tracer

_FIELDS = frozenset(
    [
        "shape",
        "ndim",
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "itemsize",
        "names",
        "T",
        "mT",
        "H",
        "mH",
        "real",
        "imag",
        "data",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "is_mps",
        "is_xpu",
        "is_xla",
        "is_sparse",
        "is_sparse_csr",
        "is_nested",
        "is_quantized",
        "is_mkldnn",
    ]
)
_ANSWERS = frozenset(
    [
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "element_size",
        "type",
        "get_device",
        "is_floating_point",
        "is_complex",
        "is_signed",
        "is_contiguous",
        "is_same_size",
        "result_type",
        "promote_types",
        "can_cast",
        "broadcast_shapes",
        "item",
        "tolist",
        "equal",
        "is_nonzero",
        "__bool__",
        "__contains__",
        "__setitem__",
    ]
)
"""The functions that may return something other than tensors."""
_QUERIES = frozenset({"shape", "ndim", "dtype", "device", "size", "dim", "is_floating_point"})
"""A stand-in answers these by itself."""
_NEED_REAL_TENSORS = {
    name: reason
    for reason, names in {
        "a hook on a tensor needs the real tensor": "register_hook retain_grad register_post_accumulate_grad_hook",
        DRIVES_AUTOGRAD: "backward detach_",
        "a tensor's contents leave torch": "numpy __array__ __dlpack__ data_ptr untyped_storage storage",
        "a tensor is printed": "__repr__ __format__",
        "the result depends on a tensor's memory": "as_strided as_strided_ set_ resize_ resize_as_ share_memory_ "
        "stride pin_memory record_stream as_subclass __deepcopy__ __reduce_ex__ __hash__ from_file frombuffer",
        "a recurrent layer runs as torch has it": "lstm gru rnn_tanh rnn_relu",
    }.items()
    for name in names.split()
}
_ARITHMETIC = "add sub mul div truediv true_divide pow multiply divide subtract rsub lt le gt ge"
_TAKE_TENSORS = frozenset(
    {form.format(name) for name in _ARITHMETIC.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")}
    | {"__rdiv__", "clamp", "clip", "clamp_min", "clamp_max", "where", "lerp", "masked_fill"}
)
"""Where a number may just as well be a tensor with no dimension."""
_IN_NUMPY = (torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.from_numpy, torch.asarray)
_OVERRIDE_TESTS = tuple(getattr(torch.overrides, f"has_torch_function{x}") for x in ("", "_unary", "_variadic"))


def follow(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is GetSetDescriptorType.__get__ and getattr(args[0], "__objclass__", None) is private.TensorBase:
        return _field(tracer, args[0].__name__, args[1])
    if function is setattr and issubclass(tracer.type_of(args[0]), Tensor) and tracer.pin(args[1]) == "requires_grad":
        require_gradient(tracer, args[0], args[2])
        return None
    if function is setattr and isinstance(args[0], Tensor) and tracer.outside(args[0]) is None:
        raise Unsupported("a tensor's attribute is assigned")
    if type(function) is BuiltinFunctionType and function.__module__ in ("builtins", "_operator"):
        return MISSING
    if isinstance(function, Ref):
        if not private.is_tensor_function(function.value):
            return MISSING
        function = tracer.pin(function)
    if type(function) is BuiltinFunctionType:
        if function in _OVERRIDE_TESTS:
            tensors = tracer.collect(args[0]) if function is _OVERRIDE_TESTS[0] else args
            return any(_overrides(tracer, tracer.type_of(x)) for x in tensors)
        if (result := tracer.settings.follow(function, args)) is not MISSING:
            return result
        if is_query(function) and not kwargs:
            return tracer.pin(tracer.compute(function, args, {}, each_call=True))
    if function is torch.Size:
        return tracer.run(function, args, kwargs)
    return _operator(tracer, function, args, kwargs) if private.is_tensor_function(function) else MISSING


def _overrides(tracer: "Tracer", kind: type) -> bool:
    return kind not in (Tensor, nn.Parameter) and tracer.class_attribute(kind, "__torch_function__") is not MISSING


def _field(tracer: "Tracer", name: str, x: Any) -> Any:
    ref = tracer.outside(x)
    if name not in _FIELDS:
        raise Unsupported(f"a tensor's {name} needs the real tensor")
    if ref is not None and name not in ("shape", "T", "mT", "H", "mH", "real", "imag"):
        # `.data` has a version counter of its own, which no operator's result would have.
        is_plain = tracer.type_of(ref) in (Tensor, nn.Parameter)
        if is_plain and not (name in ("data", "requires_grad") and tracer.is_written(ref)):
            return tracer.reader.read("{0}.data", ref) if name == "data" else tracer.reader.expect(f"{{0}}.{name}", ref)
    return tracer.run(operator.attrgetter(name), (x,), {}, is_query=name in _QUERIES)


def _operator(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if getattr(function, "__objclass__", None) is torch.Size:
        return tracer.run(function, args, kwargs, is_query=True)
    if name == "numpy" and len(args) == 1 and not kwargs and _becomes_array(tracer, args[0]):
        return Later(function, args[0], Problem(_NEED_REAL_TENSORS[name], tracer.where()))
    if name in _NEED_REAL_TENSORS:
        raise Unsupported(_NEED_REAL_TENSORS[name])
    if name == "requires_grad_":
        return require_gradient(tracer, *args, **kwargs)
    if tracer.truth(kwargs.get("requires_grad", False)):
        if function in _FROM_DATA[1:]:
            raise Unsupported(DRIVES_AUTOGRAD)
        return require_gradient(tracer, _operator(tracer, function, args, kwargs | {"requires_grad": False}))
    if name in ("__len__", "__iter__"):
        length = tracer.run(lambda x: x.shape[0], args, {}, is_query=True)
        if name == "__len__":
            return length
        if tracer.sizes.actual(length) != example_of(length):
            tracer.try_exact_sizes()  # Or the loop would take turns that the model does not.
        return tracer.call(iter, tracer.call(Tensor.unbind, *args))
    if name in ("item", "__float__", "__int__", "__index__"):
        return _number(tracer, name, args[0])
    leaves = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Ref)] if function in _FROM_DATA else []
    if any(tracer.type_of(x) is np.ndarray or _is_varying(tracer, x) for x in leaves):
        return tracer.compute(function, args, kwargs)
    if any(_is_varying(tracer, x) for x in (*args, *kwargs.values())):
        function, args, kwargs = _with_inputs(tracer, function, args, kwargs)
    if name in _QUERIES and not any(isinstance(x, torch.SymInt) for x in (*args, *kwargs.values())):
        return tracer.run(function, args, kwargs, is_query=True)
    result = tracer.run(function, args, kwargs)
    made = [result] if isinstance(result, Tensor) else [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
    if (
        not made
        and not isinstance(result, Ref)
        and name not in _ANSWERS
        and result is not NotImplemented
        and not isinstance(result, list | tuple)
    ):
        raise Unsupported(f"{name_of(function)} needs real tensors")
    if any(id(x) not in tracer.recorder.nodes and not is_wrapper(x) for x in made):
        raise Unsupported(f"{name_of(function)} makes a tensor outside torch's operators")
    return result


def _becomes_array(tracer: "Tracer", x: Any) -> bool:
    """Whether `numpy()` cannot raise."""
    is_made = type(x) is FakeTensor and tracer.outside(x) is None and x.layout is torch.strided
    return is_made and x.is_cpu and x.dtype in _IN_NUMPY and not (x.requires_grad or x.is_neg())


def _number(tracer: "Tracer", name: str, x: Any) -> Any:
    fake = tracer.to_host(x)
    if (
        fake.is_floating_point()
        and name != "__index__"
        and (ref := tracer.run(real_number, (tracer.recorder, fake), {})) is not None
    ):
        number = ref
    else:
        number = tracer.run(Tensor.item, (fake,), {})
    return (
        number
        if name == "item"
        else tracer.call({"__float__": float, "__int__": int}.get(name, operator.index), number)
    )


def _is_varying(tracer: "Tracer", x: Any) -> bool:
    if not isinstance(x, Ref) or not isinstance(x.value, int | float | np.floating) or isinstance(x.value, bool):
        return False
    return tracer.inputs.varies(x) and tracer.is_atom(tracer.type_of(x))


def _leaky_relu(input: Tensor, negative_slope: Tensor, inplace: bool = False) -> Tensor:
    result = input * torch.where(input > 0, 1, negative_slope).to(input.dtype)
    return input.copy_(result) if inplace else result


def _with_inputs(tracer: "Tracer", function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The same call with each number that varies as an input, where the function allows. An integer is left a size."""
    tensors = [tracer.to_host(x) for x in args if issubclass(tracer.type_of(x), Tensor)]
    like = next((x for x in tensors if x.dtype != torch.bool), None)

    def converted(x: Any, keyword: str = "") -> Any:
        if not _is_varying(tracer, x) or like is None:
            return x
        if function in (F.dropout, torch.dropout):
            tracer.recorder.add_input(source_of(tracer.compute(float, (x,), {})), rate := Probability(x.value))
            return rate
        dtype = torch.result_type(like, 1 if tracer.type_of(x) is int else 1.0)
        if (
            not dtype.is_floating_point
            or keyword == "alpha"
            or not (function.__name__ in _TAKE_TENSORS or function is F.leaky_relu)
        ):
            return x
        dtype = accumulation_type(dtype) if like.dim() and like.is_floating_point() else dtype
        return tracer.compute(torch.scalar_tensor, (x,), {"dtype": dtype, "device": like.device})

    args, kwargs = tuple(map(converted, args)), {name: converted(x, name) for name, x in kwargs.items()}
    return _leaky_relu if function is F.leaky_relu else function, args, kwargs
