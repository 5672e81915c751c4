"""The operators that move rows between ranks. Each one's gradient is another of them, so any order can be taken.

Inside a program, gradients are those of the sum of all ranks' results. So each rank holds a share of a whole value's
gradient, as it does of a parameter's.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_plain
from gnnopt.graph.allocation import ROOMY, empty
from gnnopt.graph.operators import accumulation_type
from gnnopt.sharding.part import Part
from gnnopt.sharding.ranks import RanksError


def crosses(what: str, count: Callable[..., int]) -> Callable[[Any], Any]:
    """Marks an operator that all ranks must run together. `count` gives the bytes that one sends, for `explain`."""

    def mark(operator: Any) -> Any:
        operator.bytes_moved = lambda *args: (what, count(*args))
        return operator

    return mark


def row_bytes(x: Tensor) -> int:
    return x.shape[1:].numel() * x.element_size()


def start(part: Part, rows: Tensor, *, is_return: bool, mark: int = 0) -> Callable[[], Tensor]:
    """Sends the boundary's rows to the halos, or the halo's back. Returns what waits for those that arrive."""
    if not is_plain(rows):
        raise RuntimeError("batched gradients cannot cross between ranks; take them one at a time")
    sent, received = (part.received, part.sent) if is_return else (part.sent, part.received)
    rows, into = rows.detach().contiguous(), rows.new_empty(sum(received), *rows.shape[1:])
    kind = f"rows of shape {list(rows.shape[1:])} and type {rows.dtype}"
    part.ranks.meet(f"{'returns' if is_return else 'sends'} {kind}{' in backward' * bool(mark)}", mark=mark)
    return part.ranks.swap(rows, sent, into, received)


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Part, rows: Tensor, is_return: bool, mark: int) -> Tensor:
        arrived = start(part, rows, is_return=is_return, mark=mark)()
        ctx.others = part, not is_return, part.ranks.meetings
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Swap.apply(ctx.others[0], gradient, *ctx.others[1:]), None, None


def swap(part: Part, rows: Tensor, *, is_return: bool, mark: int = 0) -> Tensor:
    """`start`, waited for at once, and with a gradient."""
    return _Swap.apply(part, rows, is_return, mark)


def boundary(part: Part, x: Tensor) -> Tensor:
    return x.index_select(0, part.on("boundary", x.device))


def halo(part: Part, x: Tensor) -> Tensor:
    return swap(part, boundary(part, x), is_return=False)


@crosses("halo rows", lambda part, x: sum(part.sent) * row_bytes(x))
def extend(part: Part, x: Tensor) -> Tensor:
    """The rows of a rank's own nodes, and then those of its halo."""
    return join(x, halo(part, x))


@crosses("sums for the halo's owners", lambda part, x: sum(part.received) * row_bytes(x))
def collect(part: Part, x: Tensor) -> Tensor:
    """The transpose of `extend`: each node's row, with those that other ranks hold for it added."""
    ours, theirs = x.split([len(part.ids["nodes"]), len(part.ids["halo"])])
    return ours.index_add(0, part.on("boundary", x.device), swap(part, theirs, is_return=True))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, halo: Tensor) -> Tensor:
        ctx.lengths, storage = (len(own), len(halo)), own.untyped_storage()
        shape, fits = (sum(ctx.lengths), *own.shape[1:]), storage.nbytes() == own.nbytes + halo.nbytes
        if not (storage in ROOMY and fits and own.is_contiguous() and not own.storage_offset()):
            return torch.cat([own, halo], out=empty(shape, own.dtype, own.device))
        ROOMY.discard(storage)
        both = own.detach().as_strided([math.prod(shape)], [1]).view(shape)
        both.data[len(own) :] = halo  # That is no edit of `own`, which backward may have kept.
        return both.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split(ctx.lengths)


def join(own: Tensor, halo: Tensor) -> Tensor:
    """With no copy of `own`, if it was made with room."""
    return _Join.apply(own, halo)


def padded(part: Part, x: Tensor) -> Tensor:
    return join(x, x.new_zeros(len(part.ids["halo"]), *x.shape[1:]))


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Part, x: Tensor) -> Tensor:
        ctx.part = part
        return x[: len(part.ids["nodes"])].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, padded(ctx.part, gradient)


def own(part: Part, x: Tensor) -> Tensor:
    """The transpose of `padded`."""
    return _Own.apply(part, x)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Part, x: Tensor, mark: int) -> Tensor:
        wide = accumulation_type(x.dtype) if x.is_floating_point() or x.is_complex() else torch.int64
        result = x.to(wide, copy=True, memory_format=torch.contiguous_format)
        kind = f"a tensor of shape {list(x.shape)} and type {x.dtype}"
        part.ranks.meet(f"adds up {kind}{' in backward' * bool(mark)}", mark=mark)
        part.ranks.add_up(result)
        ctx.part, ctx.mark = part, part.ranks.meetings
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Total.apply(ctx.part, gradient, ctx.mark), None


@crosses("a total over all ranks", lambda part, x: x.nbytes)
def total(part: Part, x: Tensor) -> Tensor:
    return _Total.apply(part, x, 0)


@crosses("the first rank's random numbers", lambda part, x: x.nbytes)
def firsts(part: Part, x: Tensor) -> Tensor:
    """The first rank's `x`, on all."""
    return total(part, x.masked_fill(x.new_full((), part.ranks.rank > 0, dtype=torch.bool), 0))


def share(part: Part, x: Tensor) -> Tensor:
    """Of a whole value, for a sum over the ranks."""
    return x / part.ranks.size


class _Once(torch.autograd.Function):
    """Outside a program, each rank holds all of a whole value's gradient. This is where it becomes a share."""

    @staticmethod
    def forward(ctx: Any, part: Part, x: Tensor) -> Tensor:
        ctx.part, ctx.mark = part, part.ranks.meetings
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ours = gradient.detach()
        mean = _Total.apply(ctx.part, share(ctx.part, ours.to(accumulation_type(ours.dtype))), ctx.mark)
        differs = bool((ours - mean).norm() > torch.finfo(ours.dtype).eps ** 0.5 * mean.norm())
        if any(flag for (flag,) in ctx.part.ranks.meet("compares a gradient", [differs])):
            raise RanksError(
                f"the ranks disagree on the gradient of a result of shape {list(ours.shape)} that each holds whole. "
                "Give it the same loss on every rank, and combine it with a rank's own rows only inside the model"
            )
        return None, _Share.apply(ctx.part, gradient)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Part, x: Tensor) -> Tensor:
        ctx.part, ctx.mark = part, part.ranks.meetings
        return share(part, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Once.apply(ctx.part, _Total.apply(ctx.part, share(ctx.part, gradient), ctx.mark))


def once(part: Part, x: Tensor) -> Tensor:
    """A whole result. Every rank gives it the same loss, which counts once."""
    return _Once.apply(part, x) if x.requires_grad and torch.is_grad_enabled() else x
