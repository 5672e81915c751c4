"""The machine's steps as a graph, and its derivative.

    y = x.emit("take", ids)                                   a `Var` that a `Step` gives
    y.derived([x], lambda g: [put(zeros, ids, g)])            and how to emit the steps of its gradient

Only a value's type and rank are known. Sizes are values like any other, so they may depend on a tensor's contents.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from gnnopt.ir.recursion import closure

MAX_RANK = 8
TYPES = {torch.bool: "?", torch.int32: "i", torch.int64: "q", torch.float32: "f", torch.float64: "d"}
"""In the machine's order, each with its code in `struct`."""
CODES = {dtype: i for i, dtype in enumerate(TYPES)}
FAILURES = ("BAD_SIZE", "BAD_ID", "NO_MEMORY", "CHECK_FAILED", "UNSUITED")
"""From one on."""
_serials = itertools.count()


class NoForm(Exception):
    """The machine cannot compute this operator with these operands."""


class Symbol(NamedTuple):
    """An address among a step's attributes. The library is a kernel, or one of the package's by its `library_name`."""

    library: Any
    name: str


TORCH = Symbol(None, "torch")
"""A `torch_t` of ids.c."""


@dataclass(eq=False)
class Step:
    name: str
    """"input" for a value that is given."""
    operands: Sequence["Var"] = ()
    attributes: Sequence[int | Symbol | str] = ()
    count: int = 1
    """Of its results."""
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class Origin:
    """How some results came from operands that need gradients."""

    operands: Sequence["Var"]
    count: int
    backward: Callable[..., Sequence["Var | None"]]
    """From a gradient or None for each result."""
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False, frozen=True)
class Var:
    step: Step
    position: int
    dtype: torch.dtype
    rank: int
    is_number: bool = False
    """Whether it is a Python number, whose type gives way to a tensor's."""
    origin: tuple[Origin, int] | None = None

    def __post_init__(self) -> None:
        if self.dtype not in TYPES or self.rank > MAX_RANK:
            raise NoForm(f"a tensor of {self.dtype} with {self.rank} axes")

    @property
    def key(self) -> tuple[Step, int]:
        return self.step, self.position

    def emit(self, name: str, *others: "Var", attributes: Sequence[Any] = (), **changes: Any) -> "Var":
        """A step on this and the others. The result is of the same kind, but for `changes`."""
        step = Step(name, (self, *others), attributes)
        return Var(step, 0, changes.get("dtype", self.dtype), changes.get("rank", self.rank))

    def derived(self, operands: Sequence["Var"], backward: Callable[..., Sequence["Var | None"]]) -> "Var":
        return with_origin([self], operands, backward)[0]

    def detach(self) -> "Var":
        return replace(self, origin=None) if self.origin else self

    def tracked(self) -> "Var":
        """As a leaf that needs a gradient."""
        return replace(self, origin=(Origin((), 1, lambda _: ()), 0))

    def axis(self, dim: int) -> int:
        if not self.rank:
            raise NoForm("an axis of a single number")
        return dim % self.rank


def given(dtype: torch.dtype, rank: int, is_number: bool = False) -> Var:
    return Var(Step("input"), 0, dtype, rank, is_number)


def word_of(number: float, dtype: torch.dtype) -> int:
    """The bytes of a number, as an attribute."""
    number = (
        torch.tensor(number, dtype=torch.float64, device="cpu").float().item() if dtype == torch.float32 else number
    )
    try:
        packed = struct.pack(
            f"<{TYPES[dtype]}", number if dtype.is_floating_point or dtype == torch.bool else int(number)
        )
    except (KeyError, struct.error, OverflowError, ValueError):
        raise NoForm(f"{number} as {dtype}") from None
    return int.from_bytes(packed.ljust(8, b"\0"), "little", signed=True)


def type_of(number: Any) -> torch.dtype:
    if type(number) not in (bool, int, float):
        raise NoForm(f"a {type(number).__name__}")
    return {bool: torch.bool, int: torch.int64, float: torch.float64}[type(number)]


def constant(x: Any, dtype: torch.dtype | None = None) -> Var:
    """A `Var` stays as it is."""
    if isinstance(x, Var):
        return x
    own = type_of(x)
    step = Step("constant", (), (CODES.get(dtype or own, 0), 0, word_of(x, dtype or own)))
    return Var(step, 0, dtype or own, 0, dtype is None)


def with_origin(results: Sequence[Var], operands: Sequence[Var], backward: Callable[..., Any]) -> list[Var]:
    if not any(x.origin for x in operands):
        return list(results)
    origin = Origin(operands, len(results), backward)
    return [replace(y, origin=(origin, i)) if y.dtype.is_floating_point else y for i, y in enumerate(results)]


def without_derivative(*operands: Var) -> None:
    if any(x.origin for x in operands):
        raise NoForm("its derivative")


def before(origin: Origin) -> list[Origin]:
    return [x.origin[0] for x in origin.operands if x.origin]


def gradients(
    seeds: Sequence[tuple[Var, Var]], inputs: Sequence[Var], add: Callable[[Var, Var], Var]
) -> list[Var | None]:
    """Of each input that the (output, gradient) pairs reach. They have no derivatives themselves."""
    found: dict[tuple[Origin, int], Var] = {}

    def contribute(x: Var, gradient: Var | None) -> None:
        if x.origin and gradient is not None:
            found[x.origin] = add(found[x.origin], gradient.detach()) if x.origin in found else gradient.detach()

    for y, gradient in seeds:
        contribute(y, gradient)
    last = {origin for origin, _ in found}
    origins, useful = (
        sorted(closure(last, before) | last, key=lambda x: x.serial),
        {x.origin[0] for x in inputs if x.origin},
    )
    between = []
    for origin in origins:
        if not useful.isdisjoint(before(origin)):
            useful.add(origin)
            between.append(origin)
    for origin in reversed(between):
        if any(incoming := [found.get((origin, i)) for i in range(origin.count)]):
            wanted = [bool(x.origin and x.origin[0] in useful) for x in origin.operands]
            backward = origin.backward
            parts = backward(*incoming, wanted=wanted) if is_region(origin) else backward(*incoming)
            for x, part in zip(origin.operands, parts, strict=True):
                contribute(x, part)
    return [found.get(x.origin) if x.origin else None for x in inputs]


def of_region(backward: Any) -> Any:
    """One launch gives several gradients, so it is also told which are `wanted`."""
    backward.is_region = True
    return backward


def is_region(origin: Origin) -> bool:
    return hasattr(origin.backward, "is_region")
