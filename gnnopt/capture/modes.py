"""The two torch modes that feed a recorder: one sees the model's calls, the other the ATen operators beneath."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gnnopt.capture import products
from gnnopt.capture.attention import NativeLayers
from gnnopt.capture.copies import MAY_COPY
from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.value_reads import ask, call_with_dynamic_shape, require, to_list, without_masks
from gnnopt.capture.writes import call_in_place, written_to
from gnnopt.compat import operators as private
from gnnopt.compat.fakes import DynamicOutputShapeException, FakeTensor, symbolic_shape_rules
from gnnopt.compat.operators import schema_of
from gnnopt.compat.state import TorchDispatchMode, is_autocast_on
from gnnopt.ir.coefficients import Literal

aten = torch.ops.aten


class Probability(float):
    """A rate of dropout that is an input of the program."""


def modes(recorder: Recorder) -> tuple[Any, ...]:
    return Operators(recorder), Calls(recorder)


class Calls(TorchFunctionMode):
    """Keeps whole the functions that passes match."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._whole: dict[Any, Callable[..., Any]] = {
            F.linear: lambda input, weight, bias=None: recorder.call_product(aten.linear.default, input, weight, bias),
            F.layer_norm: self._layer_norm,
            F.batch_norm: _batch_norm,
            F.cosine_similarity: _cosine_similarity,
            F.dropout: self._dropout,
            F.one_hot: self._one_hot,
            F.multi_head_attention_forward: _attention,
            Tensor.tolist: partial(to_list, recorder),
            Tensor.data_ptr: _address,
            torch.einsum: partial(products.einsum, recorder),
            torch.tensordot: partial(products.tensordot, recorder),
            Tensor.contiguous: _contiguous,
            Tensor.is_contiguous: self._is_contiguous,
            torch.tensor: _tensor,
            torch.gru_cell: self._gru_cell,
            torch.lstm_cell: self._lstm_cell,
            torch.dropout: lambda input, p, train: self._dropout(input, p, train),
            **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), self._matmul),
        }
        self._whole |= NativeLayers(self._whole[F.linear], self._layer_norm).functions()
        # As TorchScript calls them.
        self._whole |= {
            aten.linear.default: self._whole[F.linear],
            aten.matmul.default: self._matmul,
            aten.dropout.default: self._dropout,
            aten.contiguous.default: _contiguous,
            aten.layer_norm.default: lambda *args: self._layer_norm(*args[:5]),
            aten.batch_norm.default: lambda x, w, b, mean, var, *rest: _batch_norm(x, mean, var, w, b, *rest[:3]),
            aten.einsum.default: lambda equation, operands, path=None: products.einsum(recorder, equation, operands),
            aten.tensordot.default: lambda a, b, *dims: products.tensordot(recorder, a, b, dims),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if not recorder.recording:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        before, recorder.sizes.in_model = recorder.sizes.in_model, False
        try:
            if name in ("squeeze", "squeeze_", "batch_norm", "__iter__", "unbind") and args[0].dim():
                dims = [*args[1:], *kwargs.values()]
                if name == "batch_norm" and func is F.batch_norm and kwargs.get("training") is False:
                    pass  # With running statistics, one row is as good as many.
                elif (
                    not name.startswith("squeeze")
                    or dims in ([], [0], [-args[0].dim()])
                    or not isinstance(dims[0], int)
                ):
                    recorder.sizes.require_several(args[0].shape[0])
            call, out = self._whole.get(func, func), kwargs.get("out")
            if name.partition(".")[0] in MAY_COPY and args:
                call = partial(recorder.copies.call, call)
            kwargs = {key: x for key, x in kwargs.items() if key != "out"}
            return call(*args, **kwargs) if out is None else written_to(out, call(*args, **kwargs))
        finally:
            recorder.sizes.in_model = before

    def _matmul(self, input: Tensor, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return NotImplemented
        return self._recorder.call_product(aten.matmul.default, input, other)

    def _layer_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        return self._recorder.call_product(aten.layer_norm.default, input, list(normalized_shape), weight, bias, eps)

    def _one_hot(self, tensor: Tensor, num_classes: Any = -1) -> Tensor:
        """On stand-ins it is a comparison, which would give zeros for an id that eager refuses."""
        rows = F.one_hot(tensor, num_classes)
        require(self._recorder, ((tensor >= 0) & (tensor < rows.shape[-1])).all())
        return rows

    def _is_contiguous(self, x: Tensor, *args: Any, **kwargs: Any) -> bool:
        with self._recorder.paused():
            self._recorder.copies.rely_on(x := self._recorder.fake(x))
            return x.is_contiguous(*args, **kwargs)

    # torch's own cells fix the number of rows, and write through views.

    def _gru_cell(self, x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
        linear = self._whole[F.linear]
        (reset, keep, new), hidden = linear(x, w_x, b_x).chunk(3, 1), linear(h, w_h, b_h).chunk(3, 1)
        new = (new + hidden[2] * (reset + hidden[0]).sigmoid()).tanh()
        return (h - new) * (keep + hidden[1]).sigmoid() + new

    def _lstm_cell(self, x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
        linear = self._whole[F.linear]
        admit, keep, new, emit = (linear(x, w_x, b_x) + linear(state[0], w_h, b_h)).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return emit.sigmoid() * cell.tanh(), cell

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if isinstance(p, Probability):
            result = self._recorder.call(aten.dropout.default, input, p, True) if training else input
            return input.copy_(result) if inplace else result
        if not 0 <= p <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
        if not training or p == 0:
            return input
        result = self._recorder.call(aten.dropout.default, input, float(p), True)
        return input.copy_(result) if inplace else result


def _contiguous(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Always a new object, so that which tensors are one never depends on their sizes."""
    return aten.alias.default(y) if (y := x.contiguous(*args, **kwargs)) is x else y


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With fixed statistics it is row-wise, and can be moved and fused."""
    if training or input.dim() < 2 or running_mean is None or running_mean.dtype != input.dtype:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    def by_channel(x: Tensor) -> Tensor:
        return x.view(-1, *[1] * (input.dim() - 2))

    y = (input - by_channel(running_mean)) * by_channel((running_var + eps).rsqrt() * (1 if weight is None else weight))
    return y if bias is None else y + by_channel(bias)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """torch's own clamps the norms in place, out of autograd's sight."""
    if eps < 0 or x1.dtype != x2.dtype or not x1.is_floating_point() or is_autocast_on():
        return F.cosine_similarity(x1, x2, dim, eps)

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, True)
        return x / (norm + (eps - norm.detach()).clamp_min(0))

    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (unit(x1) * unit(x2)).sum(dim)


def _tensor(data: Any, **options: Any) -> Tensor:
    """`torch.tensor` would fix any size among its numbers, and read the value of any tensor."""
    items = data if isinstance(data, list | tuple) else ()
    if items and all(isinstance(x, Tensor) and not x.dim() and x.dtype == items[0].dtype for x in items):
        device = options.get("device") or torch.get_default_device()
        return torch.stack([x.detach() for x in items]).to(device, options.get("dtype"))
    if torch.SymInt not in (kinds := set(map(type, items))) or kinds - {torch.SymInt, int}:
        return torch.tensor(data, **options)
    return torch.stack([torch.full((), number, **options) for number in data])


def _attention(*args: Any, **kwargs: Any) -> Any:
    """No mode sees the products inside it, and torch 2.11's native ones fix the sizes of a batch."""
    with symbolic_shape_rules():
        return F.multi_head_attention_forward(*args, **kwargs)


def _address(x: Tensor) -> int:
    raise Unsupported("a tensor's contents leave torch")


class Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is private.device and type(args[0]) is FakeTensor:
            return args[0].device  # Autograd asks this twice for each operator.
        recorder, kwargs = self._recorder, kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        if not recorder.recording:
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prim"):
            raise Unsupported(f"{func} is an extension's operator")
        with recorder.paused():
            if func.namespace == "prim":
                return func(*args, **kwargs)
            self._note_few_rows(func, args)
        if func in (private.item.default, aten.is_nonzero.default, aten.equal.default):
            return ask(recorder, func, *args)
        if func is aten.lift_fresh.default:
            with recorder.paused():
                result = func(*args)
                recorder.record(Literal(args[0]), ((), {}), result)
                return result
        written = [a.name for a in schema_of(func).arguments if a.alias_info and a.alias_info.is_write]
        if written == ["self"] and isinstance(args[0], Tensor):
            return call_in_place(recorder, func, *args, **kwargs)
        if written or not schema_of(func).returns:
            raise Unsupported(f"{func} writes to its arguments or only has a side effect")
        if "batch_norm" in func.__name__ and args[3] is not None and args[5]:
            recorder.mark_volatile(args[3])
            recorder.mark_volatile(args[4])
        if func in (aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default):
            # Passes know torch's own, which also takes any layout and any number of rows.
            results = recorder.call(aten.native_batch_norm.default, *args)
            return (*results, results[1])[: len(schema_of(func).returns)]
        if func is aten.index.Tensor:
            args = (args[0], without_masks(recorder, *args))
        if func is aten.convolution.default:
            # Its shape rule asks about the batch's size only to choose among torch's kernels.
            with recorder.sizes.suppress_guards():
                return recorder.call(func, *args, **kwargs)
        try:
            return recorder.call(func, *args, **kwargs)
        except DynamicOutputShapeException:
            return call_with_dynamic_shape(recorder, func, *args, **kwargs)

    def _note_few_rows(self, func: Any, args: Any) -> None:
        """A slice with fixed bounds is cut short, and an index fails, where there are fewer rows than was assumed."""
        if func is aten.select.int or (
            func is aten.slice.Tensor and any(type(x) is int and 0 < abs(x) < 2**62 for x in args[2:])
        ):
            self._recorder.sizes.require_several(args[0].shape[args[1]])
