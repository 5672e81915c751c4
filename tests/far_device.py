"""A device that is not the host, on a machine that has none: meta tensors, whose numbers lie in hidden host memory.

It refuses an operator that mixes devices, as a GPU does, and records all that crosses to or from the host.
"""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

FAR = torch.device("meta")
aten = torch.ops.aten
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.writes, self.operators = [], [], []
        """The numbers in each read from the device, and in each write to it; and all that ran there."""
        self._memory = {}

    def near(self, x):
        if not isinstance(x, torch.Tensor) or not x.is_meta:
            return torch.device("cpu") if isinstance(x, torch.device) and x == FAR else x
        with _disable_current_modes():
            hidden = self._memory[x.untyped_storage()._cdata][1]
            return torch.empty(0, dtype=x.dtype).set_(hidden, x.storage_offset(), x.shape, x.stride())

    def _far(self, x):
        storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=FAR)
        self._memory[storage._cdata] = storage, x.untyped_storage()
        return torch.empty(0, dtype=x.dtype, device=FAR).set_(storage, x.storage_offset(), x.shape, x.stride())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = kwargs.get("device")
        if target != FAR and not any(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        if func is aten._to_copy.default and target not in (None, args[0].device):
            (self.writes if target == FAR else self.reads).append(args[0].numel())
        elif func is aten.copy_.default and args[0].device != args[1].device:
            (self.writes if args[0].is_meta else self.reads).append(args[1].numel())
        else:
            assert all(x.is_meta or not x.dim() for x in tensors), f"{func} mixes devices"
            self.operators.append(func)
            by_mask = any(x.dtype == torch.bool for x in tensors[1:])
            self.reads += [1] * (by_mask if func is aten.index.Tensor else not _WAITING.isdisjoint(func.tags))
        near_args, near_kwargs = pytree.tree_map(self.near, (args, kwargs))
        result = func(*near_args, **near_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func.is_view:
            return func(*args, **kwargs)
        return result if target not in (None, FAR) else pytree.tree_map_only(torch.Tensor, self._far, result)


@contextlib.contextmanager
def far_device():
    """Inside, tensors on `FAR` hold numbers, and Triton's interpreter runs kernels on them."""
    from gnnopt.kernels.triton import modules

    traffic, launch = Traffic(), modules.launch

    def launch_far(function, grid, args, **settings):
        assert all(x.is_meta for x in args if isinstance(x, torch.Tensor))
        args = [traffic.near(x) for x in args]
        with _disable_current_modes():
            launch(function, grid, args, **settings)

    with mock.patch.object(modules, "launch", launch_far), traffic:
        yield traffic
