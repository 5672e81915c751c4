"""Keeps optimised programs on disk, so that another process need not run the passes again.

The key is all that the passes can see: the program, what is assumed of its sizes and their orders of magnitude, the
settings, and gnnopt's own source. What belongs to one process, such as where an input comes from, is stored as its
place in the captured program. One that is read back can be run but not rewritten, since its values have no shapes.
"""

import copy
import dataclasses
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt import disk
from gnnopt.compat.fakes import FakeTensor
from gnnopt.compat.operators import schema_of
from gnnopt.compat.symbols import expr_of
from gnnopt.ir import values as V
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.program import Program, SymbolicEdges, extent
from gnnopt.ir.recipe import Derived, Recipe, recipe
from gnnopt.ir.recursion import closure
from gnnopt.ir.region import Region
from gnnopt.ir.runner import Runner
from gnnopt.log import logger

MIN_NODES = 64
"""A shorter program is optimised as quickly as it is found."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_THE_PROCESS = ("source", "where", "mark")
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, RecursionError)


def remembered(program: Program, settings: Any, optimise: Callable[[], Program]) -> Program:
    """What `optimise` makes of `program`, which it may change."""
    if len(program.graph.nodes) < MIN_NODES:
        return optimise()
    outside = _outside(program)
    try:
        described = (
            _version(),
            settings,
            program.may_not_suit,
            _rows(program.graph, _OF_THE_PROCESS),
            [x.slots for x in outside if type(x) is Recipe],
        )
        _KeyWriter(key := io.BytesIO()).dump(described)
        symbols: Any = program.fake_mode.shape_env
        path = disk.cache_directory() / f"{disk.key_for(key.getvalue() + symbols.describe().encode())}{disk.PROGRAM}"
    except (*_UNPICKLABLE, ImportError) as error:
        logger.debug("the program is not cached: %s", error)
        return optimise()
    if stored := disk.read(path):
        logger.debug("program cache hit: %s", path.stem)
        return _Reader(stored, outside).load()
    logger.debug("program cache miss: %s", path.stem)
    program = optimise()
    try:
        _Writer(file := io.BytesIO(), outside).dump(program)
    except _UNPICKLABLE as error:
        logger.debug("the program is not cached: %s", error)
    else:
        disk.write(path, file.getvalue())
    return program


@functools.cache
def _version() -> tuple[str, ...]:
    sources = (path.read_bytes() for path in sorted(Path(disk.__file__).parent.rglob("*.py")))
    return disk.key_for(b"".join(sources)), str(torch.__version__), sys.version


def _outside(program: Program) -> list[Any]:
    """The objects that an optimised program shares with the captured one, in an order that the key decides."""
    nodes = list(program.graph.nodes)
    leaves = program.recipes.of(program.graph.find_nodes(op="placeholder"), {}).values()
    metas = (getattr(info(node), name) for node in nodes for name in _OF_THE_PROCESS)
    return [
        program.fake_mode,
        program.recipes,
        program.carried,
        *leaves,
        *metas,
        *(x.target for x in nodes if x.op == "call_function"),
    ]


@dataclass(frozen=True)
class _Place:
    number: int


def _rows(graph: fx.Graph, hidden: Container[str] = ()) -> list[Any]:
    """A flat list, so that pickle does not recurse as deep as the program is long."""
    places: dict[fx.Node, Any] = {node: _Place(i) for i, node in enumerate(graph.nodes)}
    return [
        (
            node.op,
            node.target if node.op == "call_function" else node.op,
            fx.map_arg((node.args, node.kwargs), places.__getitem__),
            {key: x for key, x in vars(info(node)).items() if key not in hidden and x is not getattr(NodeInfo, key)},
        )
        for node in graph.nodes
    ]


def _graph(rows: list[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), []  # type: ignore[var-annotated]
    for op, target, operands, meta in rows:
        args, kwargs = fx.node.map_aggregate(operands, lambda x: nodes[x.number] if type(x) is _Place else x)
        nodes.append(graph.create_node(op, target, args, kwargs, f"step{len(nodes)}"))
        set_info(nodes[-1], NodeInfo(**meta))
    return graph


def _after(first: Any, make: Callable[..., Any], *args: Any) -> Any:
    """`first` lists the links of a chain in order, for the same reason."""
    return make(*args)


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _fields(x: Any) -> tuple[Any, ...]:
    return tuple(getattr(x, field.name) for field in dataclasses.fields(x))


def _recipe(target: Any, args: Any, kwargs: Any) -> Recipe:
    return recipe(target, *args, **kwargs)


class _KeyWriter(pickle.Pickler):
    """What it writes is only hashed. It depends on values, and not on which of them are one object."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, FakeTensor):
            return tuple, (x.dtype, x.device, x.requires_grad, tuple(x.shape), x.stride())
        if isinstance(x, Tensor):
            return tuple, (x.dtype, x.device, tuple(x.shape), x.tolist())
        if isinstance(x, _SYMBOLIC):
            return str, (_spelt(expr_of(x)),)
        if isinstance(x, SymbolicEdges):
            return tuple, _fields(x)
        return (_operator, (str(x),)) if schema_of(x) else NotImplemented


_spelt = functools.lru_cache(4096)(str)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, outside: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(x): i for i, x in enumerate(outside) if x is not None and x != ""}

    def persistent_id(self, x: Any) -> int | None:
        return self._places.get(id(x))

    def reducer_override(self, x: Any) -> Any:
        match x:
            case FakeTensor():
                return _blank, (x.dtype, x.device)
            case Tensor() | fx.Node() | Recipe(target=None):
                raise pickle.PicklingError(f"a {type(x).__name__} belongs to this process")
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return copy.copy, (extent(x) if isinstance(x, torch.SymInt) else expr_of(x),)
            case fx.Graph():
                return _graph, (_rows(x, ("mark",)),)
            case Runner():
                return Runner, (x.graph,)
            case V.Value():
                return V.make, (x.op, x.args, x.domain, x.shape, x.kind, x.attr)
            case Region():
                return _after, (V.walk(x.outputs), Region, *_fields(x))
            case Recipe():
                return _recipe, (x.target, x.args, x.kwargs)
            case Derived():
                steps = sorted(closure([x.wanted], "operands"), key=lambda step: step.serial)
                return _after, (steps, x.recipes.source, x.wanted)
            case Program():
                return Program, _fields(x)
        return (_operator, (str(x),)) if schema_of(x) else NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, outside: list[Any]) -> None:
        super().__init__(io.BytesIO(stored))
        self._outside = outside

    def persistent_load(self, place: int) -> Any:
        return self._outside[place]
