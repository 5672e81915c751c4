"""Follows the functions that copy a tensor or share its memory, as its strides decide.

    flat = h.reshape(-1)
    flat.mul_(2)
    return h                    doubled only if h is contiguous

Stand-ins have their tensors' strides, so such code is traced as eager runs it. Where the answer shows, as here, the
trace holds only for those strides and for more than one row.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from gnnopt.compat.symbols import example_of
from gnnopt.compat.tensors import storage_of
from gnnopt.ir.strides import Order, order_for

if TYPE_CHECKING:
    from gnnopt.capture.recorder import Recorder

MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})


def order_of_fake(x: Tensor) -> Order:
    return order_for([example_of(size) for size in x.shape], [example_of(step) for step in x.stride()])


class _Pair(NamedTuple):
    original: Tensor
    result: Tensor
    earlier: set[int]
    """The ids of the tensors that shared the original's memory before."""


class Copies:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._pairs: dict[int, list[_Pair]] = {}
        """By the storage of either side."""
        self._affected: dict[int, _Pair] = {}
        """The tensors that a write has changed or not, as the strides decided."""
        self.strides_show = False

    def call(self, function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorder = self._recorder
        with recorder.paused():
            x = recorder.fake(x)
            earlier = set(recorder.sharing[storage_of(x)])
        result = function(x, *args, **kwargs)
        with recorder.paused():
            for storage in {storage_of(x), storage_of(result)}:
                self._pairs.setdefault(storage, []).append(_Pair(x, result, earlier))
        return result

    def note_write(self, x: Tensor) -> None:
        for pair in self._pairs.get(storage_of(x), ()):
            later = set(self._recorder.sharing[storage_of(pair.result)]) - pair.earlier
            self._affected.update(dict.fromkeys(later if id(x) in pair.earlier else pair.earlier, pair))
            if id(x) not in pair.earlier and storage_of(pair.original) in self._recorder.inputs:
                self.rely_on(pair.original)

    def note_read(self, x: object) -> None:
        if pair := self._affected.pop(id(x), None):
            self.rely_on(pair.original)

    def rely_on(self, x: Tensor) -> None:
        self.strides_show = True
        for size in x.shape:
            self._recorder.sizes.require_several(size)
