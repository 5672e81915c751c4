"""Functions that generated kernels call. They avoid libdevice, which Triton's interpreter cannot run."""

import triton
import triton.language as tl


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    # Near zero, dividing by log(y) cancels the rounding of y.
    y = tl.exp(x)
    return tl.where(y == 1, x, tl.where(tl.abs(x) < 0.5, (y - 1) * x / tl.log(y), y - 1))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    y = 1 + x
    return tl.where(y == 1, x, tl.where(tl.abs(x) < 0.5, tl.log(y) * x / (y - 1), tl.log(y)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    y = expm1(tl.where(x > 20, 20, x) * 2)
    return y / (y + 2)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.where(exponent == 0, 1, tl.exp(tl.log(tl.abs(x)) * exponent))
    is_even, is_whole = tl.floor(exponent * 0.5) * 2 == exponent, tl.floor(exponent) == exponent
    return tl.where((x >= 0) | is_even, size, tl.where(is_whole, -size, float("nan")))


@triton.jit
def nearest_bfloat16(x: tl.tensor) -> tl.tensor:
    """The interpreter's own conversion truncates."""
    bits = x.to(tl.uint32, bitcast=True)
    nearest = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
    return (nearest >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def survives(seed_address: tl.tensor, edge: tl.tensor, column: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    """The dropout hash, equal to the one in ir/ops.py."""
    seed = tl.load(seed_address)
    key = _mix(edge.to(tl.uint32) ^ seed.to(tl.uint32))
    bits = _mix((column.to(tl.uint32) * 0x9E3779B9 + key) ^ (seed >> 32).to(tl.uint32))
    return (bits >> 8) >= THRESHOLD


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    M: tl.constexpr = a.shape[0]
    K: tl.constexpr = a.shape[1]
    N: tl.constexpr = b.shape[1]
    if min(K, N, M) < 16:
        return tl.sum(a[:, :, None] * b[None, :, :], 1)
    elif N >= M and N >= K:
        G: tl.constexpr = min(8, N // 8)
        columns = tl.permute(tl.reshape(b, (K, G, N // G)), (1, 0, 2))
        y = tl.dot(tl.broadcast_to(a[None, :, :], (G, M, K)), columns, input_precision="tf32x3")
        return tl.reshape(tl.permute(y, (1, 0, 2)), (M, N))
    elif M >= K:
        G: tl.constexpr = min(8, M // 16)  # type: ignore[no-redef]
        y = tl.dot(tl.reshape(a, (G, M // G, K)), tl.broadcast_to(b[None, :, :], (G, K, N)), input_precision="tf32x3")
        return tl.reshape(y, (M, N))
    else:
        G: tl.constexpr = min(8, K // 16)  # type: ignore[no-redef]
        parts = tl.permute(tl.reshape(a, (M, G, K // G)), (1, 0, 2))
        return tl.sum(tl.dot(parts, tl.reshape(b, (G, K // G, N)), input_precision="tf32x3"), 0)


@triton.jit
def pick(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The numbers at those places of each flattened row.

    The block is flattened too. Along one of several axes, Triton 3.6 cannot gather more numbers than it is given, and
    every version shuffles each register of the source for each of the result.
    """
    ROWS: tl.constexpr = x.shape[0]
    starts = tl.arange(0, ROWS)[:, None] * (x.numel // ROWS)
    flat = tl.reshape(starts + tl.reshape(places, (ROWS, places.numel // ROWS)), (places.numel,))
    return tl.reshape(tl.gather(tl.reshape(x, (x.numel,)), flat, 0), places.shape)
