"""How values lie in Triton's blocks: an axis of rows, then the value's own axes, each padded to a power of two.

Padding holds anything. It is masked where it could matter: in loads, stores and sums.
"""

import math
from collections.abc import Iterable

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Shape, Value

MAX_ROW = 2**16
"""The most numbers in one padded row, which a block holds whole."""
MAX_MATRIX = 2**12
"""The most numbers in a matrix that `tl.dot` multiplies by, which lies in shared memory with its gradient."""
MIN_DOT = 16
"""The least length of each axis of a `tl.dot`."""
WARP = 32


def padded(shape: Shape) -> Shape:
    return tuple(1 << (size - 1).bit_length() for size in shape)


def padded_size(x: Value) -> int:
    return math.prod(padded(x.shape))


def refusal(region: Region) -> str | None:
    values = V.walk(region.outputs)
    if any(x.op is Op.PRODUCT and x.args[1].size > MAX_MATRIX for x in values):
        return f"a matrix has more than the {MAX_MATRIX:,} numbers that a GPU kernel can multiply by"
    widest = max(values, key=padded_size)
    if padded_size(widest) <= MAX_ROW:
        return None
    return f"a row of shape {list(widest.shape)} is more than the {MAX_ROW:,} numbers that a GPU kernel can hold"


def strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def same_padding(a: Shape, b: Shape) -> bool:
    """Whether reshaping one padded block gives the other."""

    def runs(shape: Shape) -> list[int]:
        # An axis that needs no padding merges into the one before it.
        merged = [1]
        for size in shape:
            if (size,) == padded((size,)):
                merged[-1] *= size
            elif merged == [1]:
                merged = [size]
            else:
                merged.append(size)
        return merged

    return runs(a) == runs(b)


def tuple_of(items: Iterable[object]) -> str:
    parts = list(map(str, items))
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def block(x: Value) -> str:
    return tuple_of(["1" if x.domain is Domain.NONE else "ROWS", *padded(x.shape)])


def per_row(name: str, shape: Shape) -> str:
    """A number for each row, ready to broadcast over values of that shape."""
    return f"{name}[:{', None' * len(shape)}]" if shape else name
