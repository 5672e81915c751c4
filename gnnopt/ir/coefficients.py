"""Tensors that a program holds: a mostly zero operand, such as Clebsch-Gordan coefficients, and a literal."""

from torch import Tensor, fx

MAX_TERMS = 2**13
"""The most nonzero coefficients that are written out."""
MAX_NUMBERS = 2**23
"""The most in one tensor, zeros included. Each call reads them all, for the guard."""
LEAST_CHANNELS = 8
"""How many numbers of a row a coefficient must multiply at once, for vectors to run along them."""


class Coefficients:
    """As a node's target it gives its tensor, which no operator edits."""

    __name__ = "coefficients"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __call__(self) -> Tensor:
        return self.tensor


def is_coefficients(node: fx.Node) -> bool:
    return isinstance(node.target, Coefficients)


def is_sparse(node: fx.Node) -> bool:
    """Whether it is coefficients that are few enough to write out."""
    return isinstance(node.target, Coefficients) and int(node.target.tensor.count_nonzero()) <= MAX_TERMS


def is_one_hot(x: Tensor) -> bool:
    """Whether each row has a single one, and zeros."""
    return bool((x.count_nonzero(1) == 1).all()) and bool((x.sum(1) == 1).all())


class Literal:
    """A tensor that the model writes out in its forward."""

    __name__ = "literal"

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __call__(self) -> Tensor:
        return self._tensor.clone()
