"""The insides of a sparse tensor."""

import torch
from torch import Tensor

_MADE_FROM_VALUES = ("SparseCooTensor", "SparseCompressedTensor")
_SAME_ENTRIES = ("Coalesce", "ToSparse", "TBackward", "TransposeBackward")


def parts_of(matrix: Tensor) -> tuple[Tensor, ...]:
    """Its index tensors and then its values, which have its gradient if it is coalesced."""
    with torch.enable_grad():
        if matrix.layout is torch.sparse_coo:
            return matrix._indices(), matrix.values() if matrix.is_coalesced() else matrix._values()
        if matrix.layout is torch.sparse_csr:
            return matrix.crow_indices(), matrix.col_indices(), matrix.values()
        return matrix.ccol_indices(), matrix.row_indices(), matrix.values()


def hides_its_gradient(matrix: Tensor) -> bool:
    """Whether only the gradient of its stored entries goes anywhere, because it was built from their values."""
    step = matrix.grad_fn
    while step is not None and step.name().startswith(_SAME_ENTRIES):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(_MADE_FROM_VALUES) and not matrix.retains_grad
