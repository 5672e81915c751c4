"""A device that is not the host, on a machine that has none: meta tensors, whose numbers lie in hidden host memory.

It refuses an operator that mixes devices, as a GPU does, and records all that crosses to or from the host.
"""

import contextlib
import copy
import sys
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gnnopt.compat.fakes import FakeTensor

FAR = torch.device("meta")
aten = torch.ops.aten
_MEMORY = WeakIdKeyDictionary()
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_NO_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_NO_KERNEL += (aten._unsafe_view, aten._local_scalar_dense)


def _waits(func, args, kwargs):
    """How often CUDA's version of an operator reads from the device."""
    if func.overloadpacket in _INDEXING:
        return sum(x is not None and x.dtype == torch.bool and x.is_meta for x in args[1])
    if func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
        return 0
    return 2 if func is aten.bincount.default else int(not _WAITING.isdisjoint(func.tags))


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.writes, self.operators, self.kernels = [], [], [], []
        """The numbers in each read from the device, and in each write to it; torch's kernels there, and Triton's."""

    def clear(self):
        for record in (self.reads, self.writes, self.operators, self.kernels):
            record.clear()

    @property
    def waits(self):
        """A write from the host's ordinary memory waits for the device's stream too."""
        return len(self.reads) + len(self.writes)

    @property
    def launches(self):
        return len(self.operators) + len(self.kernels)

    def near(self, x):
        if not isinstance(x, torch.Tensor) or not x.is_meta:
            return torch.device("cpu") if isinstance(x, torch.device) and x == FAR else x
        with _disable_current_modes():
            hidden = _MEMORY[x.untyped_storage()]
            return torch.empty(0, dtype=x.dtype).set_(hidden, x.storage_offset(), x.shape, x.stride())

    def _far(self, x):
        storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=FAR)
        _MEMORY[storage] = x.untyped_storage()
        return torch.empty(0, dtype=x.dtype, device=FAR).set_(storage, x.storage_offset(), x.shape, x.stride())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = kwargs.get("device")
        is_fake = FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if func.overloadpacket is aten.to and not is_fake:  # It comes whole from inside another mode.
            with self:
                return func.decompose(*args, **kwargs)
        if is_fake or func.is_view or (target != FAR and not any(x.is_meta for x in tensors)):
            return func(*args, **kwargs)
        if func is aten._to_copy.default and target not in (None, args[0].device):
            (self.writes if target == FAR else self.reads).append(args[0].numel())
        elif func is aten.copy_.default and args[0].device != args[1].device:
            (self.writes if args[0].is_meta else self.reads).append(args[1].numel())
        else:
            on_host = [x.numel() for x in tensors if not x.is_meta and x.dim()]
            assert not on_host or (func.overloadpacket in _INDEXING and args[0].is_meta), f"{func} mixes devices"
            self.writes += on_host
            self.operators += [func] * (func.overloadpacket not in _NO_KERNEL)
            self.reads += [1] * _waits(func, args, kwargs)
        near_args, near_kwargs = pytree.tree_map(self.near, (args, kwargs))
        result = func(*near_args, **near_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func.overloadpacket in _NO_KERNEL[:-2] and result.is_floating_point():
            result.fill_(1)  # For kernels that are only counted.
        return result if target not in (None, FAR) else pytree.tree_map_only(torch.Tensor, self._far, result)


def _through_host(make):
    """torch drops the data of a meta tensor."""

    def made(data, *args, **options):
        if options.get("device") != FAR or isinstance(data, torch.Tensor):
            return make(data, *args, **options)
        return make(data, *args, **{**options, "device": "cpu"}).to(FAR)

    return made


@contextlib.contextmanager
def far_device(*, runs_kernels=True):
    """Inside, tensors on `FAR` hold numbers, and Triton's interpreter runs kernels on them, unless they only count."""
    import gnnopt.profiling.explain  # noqa: F401
    from gnnopt.kernels.triton import modules

    traffic, launch, address, numpy = Traffic(), modules.launch, torch.Tensor.data_ptr, torch.Tensor.numpy

    def launch_far(function, grid, args, **settings):
        assert all(x.is_meta for x in args if isinstance(x, torch.Tensor))
        traffic.kernels.append(function)
        # What a mask keeps decides the work that follows.
        if runs_kernels or not any(x.is_floating_point() for x in args if isinstance(x, torch.Tensor)):
            args = [traffic.near(x) for x in args]
            with _disable_current_modes():
                launch(function, grid, args, **settings)

    @contextlib.contextmanager
    def without_other_modes():
        with _disable_current_modes(), traffic:
            yield

    users = [x for name, x in sys.modules.items() if name.startswith("gnnopt") and "without_dispatch_modes" in vars(x)]
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(modules, launch=launch_far, INTERPRETED=True),
            mock.patch.multiple(torch, tensor=_through_host(torch.tensor), as_tensor=_through_host(torch.as_tensor)),
            mock.patch.object(torch.Tensor, "data_ptr", lambda x: address(traffic.near(x))),
            mock.patch.object(
                torch.Tensor, "numpy", lambda x, force=False: numpy(x.cpu() if force else x, force=force)
            ),
            *(mock.patch.object(x, "without_dispatch_modes", without_other_modes) for x in users),
            traffic,
        ):
            stack.enter_context(patch)
        yield traffic


def moved(model):
    """A copy on `FAR`, with its numbers."""
    with torch.no_grad():
        memo = {id(x): x.to(FAR) for x in model.buffers()}
        memo |= {id(x): torch.nn.Parameter(x.to(FAR), x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, memo)
