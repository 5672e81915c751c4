"""A graph's node and edge types, and the views of its features by type."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, opposite


class Relation(NamedTuple):
    name: tuple[str, str, str]
    src: int
    dst: int
    """The positions of its node types."""
    edges: Any
    """A `Structure`, or its symbolic stand-in during capture."""
    is_reversed: bool = False

    def side(self, side: Side) -> Side:
        """What `edges` calls this end."""
        return opposite(side) if self.is_reversed else side

    def reversed(self) -> "Relation":
        return Relation(cast(Any, self.name[::-1]), self.dst, self.src, self.edges, not self.is_reversed)


@dataclass(frozen=True)
class Schema:
    ntypes: list[str]
    counts: list[Any]
    src_types: dict[str, int]
    dst_types: dict[str, int]
    """In a block, a name stands for one type among sources and another among destinations."""
    relations: list[Relation]
    device: torch.device
    idtype: torch.dtype = torch.int64
    is_block: bool = False

    @property
    def is_unibipartite(self) -> bool:
        return self.src_types != self.dst_types

    def node_type(self, name: str | None, side: Side | None = None) -> int:
        types = {"src": self.src_types, "dst": self.dst_types, None: self.dst_types | self.src_types}[side]
        if name is None and len(types if side else self.ntypes) == 1:
            return next(iter(types.values()))
        if name not in types:
            raise KeyError(f"{name!r} does not name one of the node types {sorted(types)}")
        return types[name]

    def edge_type(self, name: Any) -> int:
        found = [i for i, relation in enumerate(self.relations) if name in (None, relation.name, relation.name[1])]
        if len(found) != 1:
            raise KeyError(f"{name!r} does not name one of the edge types {[x.name for x in self.relations]}")
        return found[0]

    def only(self, relation: Relation) -> tuple["Schema", list[int]]:
        """The schema of one relation, and the positions here of its node types."""
        kept = list(dict.fromkeys((relation.src, relation.dst)))
        ntypes, counts, last = [self.ntypes[i] for i in kept], [self.counts[i] for i in kept], len(kept) - 1
        relations = [relation._replace(src=0, dst=last)]
        sides: dict[str, Any] = {"src_types": {ntypes[0]: 0}, "dst_types": {ntypes[last]: last}}
        return replace(self, ntypes=ntypes, counts=counts, relations=relations, **sides), kept


class ByType(MutableMapping[str, dict[Any, Tensor]]):
    """`ndata` or `edata` over several types: each feature is a dictionary by type."""

    def __init__(self, frames: Mapping[Any, MutableMapping[str, Tensor]], resolve: Callable[[Any], Any]) -> None:
        self._frames, self._resolve = frames, resolve

    def __getitem__(self, key: str) -> dict[Any, Tensor]:
        return {name: frame[key] for name, frame in self._frames.items() if key in frame}

    def __setitem__(self, key: str, tensors: dict[Any, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._resolve(name)[key] = tensor

    def __delitem__(self, key: str) -> None:
        for frame in self._frames.values():
            frame.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(key for frame in self._frames.values() for key in frame))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class View:
    """`graph.nodes` or `graph.edges`: indexed by type for its `data`, or called for its ids."""

    def __init__(self, frame: Callable[[Any], Any], ids: Callable[..., Any]) -> None:
        self._frame, self._ids = frame, ids

    def __getitem__(self, name: Any) -> SimpleNamespace:
        return SimpleNamespace(data=self._frame(name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ids(*args, **kwargs)
