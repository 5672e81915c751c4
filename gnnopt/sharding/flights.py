"""An exchange in two steps, with other work between them. Backward takes them in the other order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.kernels.memory import empty
from gnnopt.sharding.collectives import boundary, crosses, row_bytes, start, swap
from gnnopt.sharding.part import Part


class Flight:
    def __init__(self, part: Part, is_fresh: bool) -> None:
        self.part, self.is_fresh, self.mark = part, is_fresh, 0
        self._arrivals: list[Callable[[], Tensor]] = []

    def depart(self, wait: Callable[[], Tensor]) -> None:
        self._arrivals[:] = [wait]

    def arrive(self) -> Tensor | None:
        return self._arrivals.pop()() if self._arrivals else None


class _Send(torch.autograd.Function):
    """Gives its operand back, and a token that makes autograd run `_Receive`'s backward first."""

    @staticmethod
    def forward(ctx: Any, flight: Flight, x: Tensor) -> tuple[Tensor, Tensor]:
        flight.depart(start(flight.part, boundary(flight.part, x), is_return=False))
        ctx.flight, ctx.shape, flight.mark = flight, x.shape, flight.part.ranks.meetings
        ctx.set_materialize_grads(False)
        return x.view_as(x), x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if (returned := ctx.flight.arrive()) is None:
            return None, gradient
        places = ctx.flight.part.on("boundary", returned.device)
        if gradient is None:
            gradient = returned.new_zeros(ctx.shape)
        elif torch.is_grad_enabled():
            return None, gradient.index_add(0, places, returned)
        elif not ctx.flight.is_fresh:
            gradient = empty(ctx.shape, gradient.dtype, gradient.device).copy_(gradient)
        return None, gradient.index_add_(0, places, returned)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, token: Tensor) -> Any:
        ctx.flight = flight
        return flight.arrive()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flight = ctx.flight
        if torch.is_grad_enabled():
            returned = swap(flight.part, gradient, is_return=True, mark=flight.mark)
            flight.depart(lambda: returned)
        else:
            flight.depart(start(flight.part, gradient, is_return=True, mark=flight.mark))
        return None, gradient.new_empty(0)


@crosses("halo rows", lambda part, x, _: sum(part.sent) * row_bytes(x))
def send(part: Part, x: Tensor, is_fresh: bool) -> tuple[Tensor, tuple[Flight, Tensor]]:
    """`is_fresh` says that nothing else will hold the gradient of the first result, which may then be added to."""
    own, token = _Send.apply(flight := Flight(part, is_fresh), x)
    return own, (flight, token)


def receive(sent: tuple[Flight, Tensor]) -> Tensor:
    """The halo's rows."""
    return _Receive.apply(*sent)
