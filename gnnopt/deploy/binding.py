"""Takes a call's arguments apart as the model did, and checks that they are of the kind that it was exported for."""

import functools
import numbers
from collections import namedtuple
from collections.abc import Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.graph.graph import Graph
from gnnopt.graph.kinds import is_graph
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.plan.checks import Miss, Step
from gnnopt.plan.terms import Slot, Term, calling

ARGUMENTS, DEVICE = Slot(0), Slot(1)
ONE_GRAPH = "one node type and one edge type"


class Mismatch(TypeError):
    """Its text follows the argument's name."""


def explained(miss: Miss, steps: Sequence[Step]) -> Exception:
    """Why a call is not of the kind that the model was exported for."""
    step, name = miss.step, miss.step.name
    if isinstance(miss.error, Mismatch):
        return TypeError(f"{name} {miss.error}")
    if isinstance(miss.error, LookupError | AttributeError) and not isinstance(miss.error, IdOutOfRange):
        return ValueError(f"the model reads {name}, which this call does not have")
    if miss.error:
        return miss.error
    if not isinstance(step.answer, bool) or step.term.template == "{0}":
        return ValueError(f"{name} is {miss.found!r}, but the model was exported with {step.answer!r}")
    names = {x.slot: x.name for x in steps}
    slots = [x.number for x in step.term.operands if type(x) is Slot]
    sizes = [f"{names[x]} is {miss.values[x]!r}" for x in slots if isinstance(miss.values[x], numbers.Number)]
    here = f"here {' and '.join(sizes)}" if sizes else f"here it is {str(miss.found).lower()}"
    return ValueError(f"the model was exported for calls where `{name}` is {str(step.answer).lower()}, and {here}")


def term_for(x: Any) -> Any:
    """What makes a container of terms and constants afresh."""
    if type(x) is dict:
        return calling(dict, term_for([*x.items()]))
    if type(x) not in (tuple, list):
        return x
    items = "".join(f"{{{i}}}, " for i in range(len(x)))
    return Term(f"({items})" if type(x) is tuple else f"[{items}]", [*map(term_for, x)])


# What a file's terms call


def tensor(x: Any, device: torch.device) -> Tensor:
    x = x.as_tensor() if isinstance(x, Tensor) and hasattr(x, "as_tensor") else x  # PyG's ids, in their wrapper.
    if type(x) not in (Tensor, nn.Parameter):
        raise Mismatch(f"must be a tensor, not {type(x).__name__}")
    if x.device != device:
        raise Mismatch(f"is on {x.device}, and the model on {device}. Move one of them with `to`")
    return x.detach() if x.requires_grad else x


def graph(x: Any) -> Any:
    if not is_graph(x):
        raise Mismatch(f"must be a gnnopt.Graph or a DGLGraph, not {type(x).__name__}")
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


def input(x: Any, needs_gradient: bool, is_copied: bool) -> Any:
    """As a program takes it. One that the program writes to is copied, if it is the caller's."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.is_inference():
        x = x.clone()
    x = x.detach().requires_grad_() if needs_gradient else x
    return x.clone() if is_copied else x


def updated(given: Mapping[Any, Any], changes: dict[Any, Any]) -> dict[Any, Any]:
    """A dictionary that the model was given, and returns with more in it."""
    return {**given, **changes}


def record(name: str, items: dict[str, Any], is_tuple: bool) -> Any:
    """An instance of a class of the model's, which is not in the file."""
    return (_named_tuple(name, tuple(items)) if is_tuple else SimpleNamespace)(**items)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
