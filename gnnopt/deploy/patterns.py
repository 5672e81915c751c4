"""The pattern of a result, and filling it in."""

import functools
from collections import namedtuple
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from gnnopt.capture.interpreter.script import Call
from gnnopt.deploy.binding import Read


@dataclass
class Output:
    position: int


@dataclass
class Updated:
    """A dictionary that the model was given, and returns with more in it."""

    given: Read
    changes: dict[Any, Any]


@dataclass
class Record:
    """An instance of a class of the model's, which is not in the file."""

    name: str
    items: dict[str, Any]
    is_tuple: bool


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def filled(x: Any, call: Call, outputs: Sequence[Any]) -> Any:
    match x:
        case Output(position):
            return outputs[position]
        case Read():
            return x(call)
        case Updated(given, changes):
            return {**given(call), **filled(changes, call, outputs)}
        case Record(name, items, is_tuple):
            return (_named_tuple(name, tuple(items)) if is_tuple else SimpleNamespace)(**filled(items, call, outputs))
        case dict():
            return {key: filled(y, call, outputs) for key, y in x.items()}
        case tuple() | list():
            return type(x)(filled(y, call, outputs) for y in x)
    return x


def reads(x: Any) -> Iterator[Read]:
    if isinstance(x, Read):
        yield x
    parts = vars(x) if isinstance(x, Updated | Record) else x
    for part in parts.values() if isinstance(parts, dict) else parts if isinstance(parts, tuple | list) else ():
        yield from reads(part)
