"""An exchange in two steps, with other work between them. Backward takes them in the other order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.graph.allocation import empty
from gnnopt.sharding.collectives import boundary, crosses, row_bytes, start, swap
from gnnopt.sharding.part import Part


class Transfer:
    def __init__(self, part: Part, is_fresh: bool) -> None:
        self.part, self.is_fresh, self.mark = part, is_fresh, 0
        self._pending: list[Callable[[], Tensor]] = []

    def begin(self, wait: Callable[[], Tensor]) -> None:
        self._pending[:] = [wait]

    def wait(self) -> Tensor | None:
        return self._pending.pop()() if self._pending else None


class _Send(torch.autograd.Function):
    """Gives its operand back, and a token that makes autograd run `_Receive`'s backward first."""

    @staticmethod
    def forward(ctx: Any, transfer: Transfer, x: Tensor) -> tuple[Tensor, Tensor]:
        transfer.begin(start(transfer.part, boundary(transfer.part, x), is_return=False))
        ctx.transfer, ctx.shape, transfer.mark = transfer, x.shape, transfer.part.ranks.meetings
        ctx.set_materialize_grads(False)
        return x.view_as(x), x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if (returned := ctx.transfer.wait()) is None:
            return None, gradient
        places = ctx.transfer.part.on("boundary", returned.device)
        if gradient is None:
            gradient = returned.new_zeros(ctx.shape)
        elif torch.is_grad_enabled():
            return None, gradient.index_add(0, places, returned)
        elif not ctx.transfer.is_fresh:
            gradient = empty(ctx.shape, gradient.dtype, gradient.device).copy_(gradient)
        return None, gradient.index_add_(0, places, returned)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, token: Tensor) -> Any:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        transfer = ctx.transfer
        if torch.is_grad_enabled():
            returned = swap(transfer.part, gradient, is_return=True, mark=transfer.mark)
            transfer.begin(lambda: returned)
        else:
            transfer.begin(start(transfer.part, gradient, is_return=True, mark=transfer.mark))
        return None, gradient.new_empty(0)


@crosses("halo rows", lambda part, x, _: sum(part.sent) * row_bytes(x))
def send(part: Part, x: Tensor, is_fresh: bool) -> tuple[Tensor, tuple[Transfer, Tensor]]:
    """`is_fresh` says that nothing else will hold the gradient of the first result, which may then be added to."""
    own, token = _Send.apply(transfer := Transfer(part, is_fresh), x)
    return own, (transfer, token)


def receive(sent: tuple[Transfer, Tensor]) -> Tensor:
    """The halo's rows."""
    return _Receive.apply(*sent)
