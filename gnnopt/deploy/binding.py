"""Takes a call's arguments apart as the model did, and checks that they are of the kind that it was exported for."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gnnopt.capture.interpreter.script import CALL, Call, Slot, evaluator
from gnnopt.graph.graph import Graph
from gnnopt.graph.kinds import is_graph
from gnnopt.graph.structure import IdOutOfRange

ARGUMENTS, DEVICE = Slot(0), Slot(1)
ONE_GRAPH = "one node type and one edge type"


class Read:
    def __init__(self, template: str, operands: Sequence[Any]) -> None:
        self.template, self.operands = template, operands

    def __call__(self, call: Call) -> Any:
        given = [call.values[x.number] if type(x) is Slot else call if x is CALL else x for x in self.operands]
        return evaluator(self.template, len(given))(*given)


class Line(NamedTuple):
    """A read into `slot`, or with none a guard."""

    read: Read
    slot: int | None
    answer: Any
    name: str
    """Of what it reads, as the user would write it."""


class Mismatch(TypeError):
    """Its text follows the argument's name."""


def bind(lines: Iterable[Line], call: Call) -> None:
    for read, slot, answer, name in lines:
        try:
            found = read(call)
        except IdOutOfRange:
            raise
        except Mismatch as error:
            raise TypeError(f"{name} {error}") from None
        except (LookupError, AttributeError) as error:
            raise ValueError(f"the model reads {name}, which this call does not have") from error
        if slot is not None:
            call.values[slot] = found
        elif found != answer and repr(found) != repr(answer):
            raise ValueError(_difference(lines, call, read, name, found, answer))


def _difference(lines: Iterable[Line], call: Call, read: Read, name: str, found: Any, answer: Any) -> str:
    if not isinstance(answer, bool) or read.template == "{0}":
        return f"{name} is {found!r}, but the model was exported with {answer!r}"
    names = {line.slot: line.name for line in lines}
    slots = [x.number for x in read.operands if type(x) is Slot]
    sizes = [f"{names[x]} is {call.values[x]!r}" for x in slots if isinstance(call.values[x], numbers.Number)]
    here = f"here {' and '.join(sizes)}" if sizes else f"here it is {str(found).lower()}"
    return f"the model was exported for calls where `{name}` is {str(answer).lower()}, and {here}"


# What lines call


def tensor(x: Any, device: torch.device) -> Tensor:
    x = x.as_tensor() if isinstance(x, Tensor) and hasattr(x, "as_tensor") else x  # PyG's ids, in their wrapper.
    if type(x) not in (Tensor, nn.Parameter):
        raise Mismatch(f"must be a tensor, not {type(x).__name__}")
    if x.device != device:
        raise Mismatch(f"is on {x.device}, and the model on {device}. Move one of them with `to`")
    return x.detach() if x.requires_grad else x


def graph(x: Any, may_be_batch: bool) -> Any:
    if not is_graph(x):
        raise Mismatch(f"must be a gnnopt.Graph or a DGLGraph, not {type(x).__name__}")
    if not may_be_batch and x.batch_size > 1:
        raise Mismatch("is a batch, and the model was exported with a gnnopt.Graph, which is one graph")
    return x


_ACCEPTED: dict[Any, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    tuple: tuple | list,
    list: tuple | list,
    dict: Mapping,
}


def converted(x: Any, kind: type) -> Any:
    if not isinstance(x, _ACCEPTED.get(kind, kind)):
        raise Mismatch(f"must be {kind.__name__}, not {type(x).__name__}")
    return x if isinstance(x, kind) else kind(x)


def title(x: Any) -> str:
    """Tells classes, functions and members of enumerations apart, without their code."""
    return str(x) if isinstance(x, Enum) else getattr(x, "__qualname__", type(x).__name__)


def types_of(graph: Any) -> Any:
    if isinstance(graph, Graph) or (graph.is_homogeneous and not graph.is_block):
        return ONE_GRAPH
    return "a block" if graph.is_block else "a graph", tuple(graph.ntypes), tuple(graph.canonical_etypes)


def batch_sizes(graph: Any, method: str, name: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return getattr(graph, method)(None if types_of(graph) == ONE_GRAPH else name).to(device, dtype)


def field(x: Any, name: str) -> Any:
    """An attribute of an object such as PyG's `Data`, for which a dictionary may stand."""
    return x.get(name) if isinstance(x, dict) else getattr(x, name, None)


def fields(x: Any) -> list[str]:
    return sorted(map(str, x.keys() if hasattr(x, "keys") else getattr(x, "__dict__", ())))


def further_fields(x: Any, known: list[str]) -> list[str]:
    return [name for name in fields(x) if name not in known]


def are_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))
