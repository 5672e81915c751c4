"""Statistics over all rows."""

from gnnopt.ir import movement as M
from gnnopt.ir import statistics
from gnnopt.ir import values as V
from gnnopt.ir.registry.entry import register
from gnnopt.ir.values import Op, Value


def _by_channel(x: Value, like: Value) -> Value:
    return V.reshape(x, (like.shape[0], *(1,) * (len(like.shape) - 1)))


def _centred(x: Value) -> tuple[Value, Value, Value, Value]:
    """The rows less their mean; then each channel's mean, variance and count.

    A first pass finds a constant near the mean, and a second takes both moments about it. So nothing cancels, and
    the totals of a derivative need only one pass.
    """
    channels = (x.shape[0], *(1,) * (len(x.shape) - 1))
    count = M.total(V.spread(V.const(1), x.domain)) * (x.size // x.shape[0])

    def mean(y: Value) -> Value:
        return V.sum_to(M.total(y), channels) / count

    shift = V.detach(mean(x))
    rest = mean(near := x - shift)
    return near - rest, shift + rest, mean(near * near) - rest * rest, count


def _normalise(out: V.Shape, x: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    centred, _, variance, _ = _centred(x)
    scale = 1 / V.apply(Op.SQRT, V.where(V.apply(Op.GT, 0, variance), 0, variance) + eps)
    y = centred * (scale if weight is None else scale * _by_channel(weight, x))
    return y if bias is None else y + _by_channel(bias, x)


def _standardise(out: V.Shape, x: Value, correction: float, inside: float, outside: float, least: float) -> Value:
    centred, _, variance, count = _centred(x)
    variance = V.where(V.apply(Op.GT, 0, variance), 0, variance) * (count / (count - correction)) + inside
    # torch's `std` has a zero gradient where a column is constant.
    is_flat = V.apply(Op.EQ, variance, 0)
    spread = V.where(is_flat, 0, V.apply(Op.SQRT, V.where(is_flat, 1, variance))) + outside
    return centred * (1 / V.where(V.apply(Op.GT, least, spread), least, spread))


def _moments(out: V.Shape, x: Value, _: Value) -> Value:
    _, mean, variance, count = _centred(x)
    rows = (V.reshape(y, (1, x.shape[0])) for y in (mean, variance * (count / (count - 1))))
    first, second = (V.pad(row, 0, place, 2) for place, row in enumerate(rows))
    return V.detach(first + second)


register(statistics.normalise, streams=(0,), lower=_normalise, takes_all_rows=True)
register(statistics.standardise, streams=(0,), lower=_standardise, takes_all_rows=True)
register(statistics.moments, streams=(0, 1), lower=_moments, takes_all_rows=True, is_summary=True)
