"""What the passes must know of a back end."""

from typing import NamedTuple

import torch


class Limits(NamedTuple):
    """What a back end's kernels can multiply a block of rows by."""

    numbers: int = 0
    """In the largest matrix."""
    dtypes: tuple[torch.dtype, ...] = ()
    widening: int = 0
    """In the largest that makes many numbers for each edge out of few, which no library could keep in the cache."""


NO_PRODUCTS = Limits()
