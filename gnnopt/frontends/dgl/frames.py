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
from gnnopt.compat.symbols import assume
from gnnopt.graph.graph import Graph


class Frame(MutableMapping[str, Tensor]):
    """The model's writes, over the real graph's features. Only the features that it reads become inputs."""

    def __init__(self, recorder: Recorder, place: tuple[int, str, int], rows: Any, device: torch.device) -> None:
        self._recorder, self.place, self._rows, self._device = recorder, place, rows, device
        self._read: dict[str, Tensor | None] = {}
        self._is_empty = False
        self.writes: dict[str, Tensor | None] = {}
        """None marks a deletion."""

    def scoped(self, *, empty: bool = False) -> "Frame":
        clone = copy.copy(self)
        clone.writes, clone._is_empty = ({}, True) if empty else (dict(self.writes), self._is_empty)
        return clone

    def check_rows(self, tensor: Tensor, what: str) -> Tensor:
        """Tie the tensor's first size to the graph's count."""
        recorder = self._recorder
        with recorder.paused():
            if not isinstance(tensor, Tensor) or tensor.dim() == 0:
                raise TypeError(f"{what} must be a tensor with at least one dimension")
            rows, expected = recorder.sizes.actual(tensor.shape[0]), recorder.sizes.actual(self._rows)
            if rows != expected:
                unit = "edges" if self.place[1] == "_edge_frames" else "nodes"
                real = recorder.sizes.call.snapshot.graphs[self.place[0]]
                error = ValueError if isinstance(real, Graph) else sys.modules["dgl"].DGLError
                raise BadInput(error(f"{what} has {rows} rows of features, but the number of {unit} is {expected}"))
            assume(tensor.shape[0] == self._rows)
        return tensor

    def _stored(self, key: str) -> Tensor | None:
        if self._is_empty:
            return None
        if key not in self._read:
            place, call = self.place, self._recorder.sizes.call

            def kind(call: Call) -> Any:
                column = call.frame(*place).get(key)
                return tensor_type(column, 0) if isinstance(column, Tensor) else type(column)

            with self._recorder.for_real():
                self._recorder.sizes.conditions.answers.append((kind, kind(call)))
                real = call.frame(*place).get(key)
            if real is not None:
                real = self._recorder.add_tensor(lambda call: call.frame(*place)[key], real, {0: self._rows})
            self._read[key] = real
        return None if (stored := self._read[key]) is None else stored.to(self._device)

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.writes[key] if key in self.writes else self._stored(key)
        if tensor is None:
            raise KeyError(key)
        return tensor

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.writes[key] = self.check_rows(tensor, f"the feature {key!r}")

    def __delitem__(self, key: str) -> None:
        self[key]
        self.writes[key] = None

    def __iter__(self) -> Iterator[str]:
        place, keys = self.place, []
        if not self._is_empty:
            keys = list(self._recorder.sizes.call.frame(*place))
            self._recorder.sizes.conditions.answers.append((lambda call: list(call.frame(*place)), keys))
        return iter([key for key, tensor in ({key: key for key in keys} | self.writes).items() if tensor is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)
