"""A graph's feature dictionaries during a trace."""

import copy
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.symbols import assume
from gnnopt.graph.devices import kept_on


class Features(MutableMapping[str, Tensor]):
    """The model's writes, over a real graph's features. Only the features that it reads become inputs."""

    def __init__(self, tracer: Tracer, base: Ref, rows: Any, unit: str, *, is_dgl: bool) -> None:
        self._tracer, self.base, self._rows, self._unit, self._is_dgl = tracer, base, rows, unit, is_dgl
        self.is_real = True
        """Whether the writes are meant for `base` itself, rather than for a local scope's copy of it."""
        self.is_empty = False
        self.writes: dict[str, Tensor | None] = {}
        """None marks a deletion."""

    def scoped(self, *, empty: bool = False) -> "Features":
        clone = copy.copy(self)
        clone.is_real = False
        clone.writes, clone.is_empty = ({}, True) if empty else (dict(self.writes), self.is_empty)
        return clone

    def become(self, real: Ref) -> None:
        self.base, self.is_real, self.is_empty, self.writes = real, True, False, {}

    def check_rows(self, tensor: Tensor, what: str) -> Tensor:
        """Tie the tensor's first size to the graph's count."""
        recorder = self._tracer.recorder
        with recorder.paused():
            if not isinstance(tensor, Tensor) or tensor.dim() == 0:
                raise TypeError(f"{what} must be a tensor with at least one dimension")
            rows, expected = recorder.sizes.actual(tensor.shape[0]), recorder.sizes.actual(self._rows)
            if rows != expected:
                message = f"{what} has {rows} rows of features, but the number of {self._unit} is {expected}"
                self._tracer.reject(sys.modules["dgl"].DGLError(message) if self._is_dgl else ValueError(message))
            assume(tensor.shape[0] == self._rows)
        return tensor

    def _stored(self, key: str) -> Tensor | None:
        tracer = self._tracer
        with tracer.recorder.for_real():
            if self.is_empty or not tracer.reader.expect("{1} in {0}", self.base, key):
                return None
            ref = tracer.reader.read("{0}[{1}]", self.base, key, path=f"the graph's feature {key!r}")
            if tracer.lessons.device.type != "cpu":
                ref = tracer.reader.read("{0}({1}, {2})", kept_on, ref, tracer.lessons.device, path=ref.path)
            if isinstance(self._rows, torch.SymInt):
                tracer.inputs.rows[ref.slot] = self._rows
            stored = tracer.tensor(ref)
        return stored.to(tracer.lessons.device)

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.writes[key] if key in self.writes else self._stored(key)
        if tensor is None:
            raise KeyError(key)
        return tensor

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.writes[key] = self.check_rows(tensor, f"the feature {key!r}")
        self._tracer.tick += 1

    def __delitem__(self, key: str) -> None:
        self[key]
        self.writes[key] = None
        self._tracer.tick += 1

    def __iter__(self) -> Iterator[str]:
        keys = () if self.is_empty else self._tracer.reader.expect("tuple({0})", self.base)
        return iter([key for key, tensor in ({key: key for key in keys} | self.writes).items() if tensor is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def copy_of(real: Any, empty: bool) -> Any:
    """Of a real graph's features, for a local scope."""
    if hasattr(real, "scoped"):
        return real.scoped(empty=empty)
    return type(real)(num_rows=real.num_rows) if empty else real.clone()


def write(real: Any, writes: dict[str, Tensor | None]) -> None:
    for key, tensor in writes.items():
        if tensor is None:
            real.pop(key, None)
        else:
            real[key] = tensor
