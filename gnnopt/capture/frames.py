"""A graph's feature dictionaries during a trace."""

import copy
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.guards import Call
from gnnopt.capture.location import BadInput
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.snapshot import tensor_type
from gnnopt.graph.graph import Graph


class Frame(MutableMapping[str, Tensor]):
    """The model's writes, over the real graph's features. Only the features that it reads become inputs."""

    def __init__(self, recorder: Recorder, graph: int, name: str, rows: Any) -> None:
        self._recorder, self._graph, self._name, self._rows = recorder, graph, name, rows
        self._read: dict[str, Tensor | None] = {}
        self.writes: dict[str, Tensor | None] = {}
        """None marks a deletion."""

    def scoped(self) -> "Frame":
        clone = copy.copy(self)
        clone.writes = dict(self.writes)
        return clone

    def check_rows(self, tensor: Tensor, what: str) -> Tensor:
        """Tie the tensor's first size to the graph's count."""
        recorder = self._recorder
        with recorder.paused():
            if not isinstance(tensor, Tensor) or tensor.dim() == 0:
                raise TypeError(f"{what} must be a tensor with at least one dimension")
            rows, expected = recorder.sizes.actual(tensor.shape[0]), recorder.sizes.actual(self._rows)
            if rows != expected:
                unit = "edges" if self._name == "edata" else "nodes"
                real = recorder.sizes.call.snapshot.graphs[self._graph]
                error = ValueError if isinstance(real, Graph) else sys.modules["dgl"].DGLError
                raise BadInput(error(f"{what} has {rows} rows of features, but the number of {unit} is {expected}"))
            torch._check(tensor.shape[0] == self._rows)
        return tensor

    def _stored(self, key: str) -> Tensor | None:
        if key not in self._read:
            graph, name, call = self._graph, self._name, self._recorder.sizes.call

            def kind(call: Call) -> Any:
                column = call.frame(graph, name).get(key)
                return tensor_type(column, any_rows=True) if isinstance(column, Tensor) else type(column)

            with self._recorder.for_real():
                self._recorder.sizes.conditions.answers.append((kind, kind(call)))
                real = call.frame(graph, name).get(key)
            if real is not None:
                real = self._recorder.add_tensor(lambda call: call.frame(graph, name)[key], real, self._rows)
            self._read[key] = real
        return self._read[key]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.writes[key] if key in self.writes else self._stored(key)
        if tensor is None:
            raise KeyError(key)
        return tensor

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.writes[key] = self.check_rows(tensor, f"{self._name}[{key!r}]")

    def __delitem__(self, key: str) -> None:
        self[key]
        self.writes[key] = None

    def __iter__(self) -> Iterator[str]:
        graph, name = self._graph, self._name
        keys = list(self._recorder.sizes.call.frame(graph, name))
        self._recorder.sizes.conditions.answers.append((lambda call: list(call.frame(graph, name)), keys))
        return iter([key for key, tensor in ({key: key for key in keys} | self.writes).items() if tensor is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)
