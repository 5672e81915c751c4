"""Gives tensors and numbers from outside their stand-ins. Rows are free, and so is an axis that has changed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.problems import Problem
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.modules import BUFFERS
from gnnopt.ir.strides import order_of
from gnnopt.plan.guards import are_apart

_ID_TYPES = (torch.int32, torch.int64)
_PLAIN_IDS = "Pass the graph as a plain edge_index."


class Inputs:
    def __init__(self, recorder: Recorder, shape_of: Callable[..., Ref]) -> None:
        self._recorder, self._vm, self._shape_of = recorder, recorder.vm, shape_of
        self._history = recorder.lessons.history
        self._met: dict[Any, set[Any]] = {}
        self.like: dict[int | None, Sequence[Any]] = {}
        """By slot: the symbolic shape that a tensor had in an earlier plan."""
        self.rows: dict[int | None, Any] = {}
        """By slot: the count that a graph's feature must have."""
        self.candidates: list[Any] = []
        """The symbolic sizes that opaque calls were given, which their results may well have too."""

    def begin(self) -> None:
        self._fakes: dict[int, tuple[Ref, Tensor]] = {}
        self.arrays: list[Ref] = []
        """NumPy's that the plan has read. They may share a tensor's memory."""

    def varies(self, ref: Ref) -> bool:
        return self._vm.reader.recall(("varies", self._vm.tick, ref.key), lambda: ref.varies or self._has_changed(ref))

    def _has_changed(self, ref: Ref) -> bool:
        key, history = (ref.path, self._vm.where()), self._history
        self._met.setdefault(key, set()).add(text := repr(ref.value))
        if text not in history.known.get(key, (text,)):
            history.varying.add(key)
        return key in history.varying

    def remember(self) -> None:
        for key, texts in self._met.items():
            self._history.known.setdefault(key, texts)

    def tensor(self, ref: Ref) -> Tensor:
        first, fake = self._fakes.get(id(ref.value), (None, None))
        with self._recorder.for_real():
            if first is None or fake is None or not self._vm.same(ref, first):
                fake = self._vm.move(self._stand_in(ref), ref)
                self._fakes[id(ref.value)] = ref, fake
        return fake

    def _stand_in(self, ref: Ref) -> Tensor:
        kind, expect = self._vm.type_of(ref), self._vm.reader.expect
        if kind not in (Tensor, nn.Parameter):
            raise Unsupported(Problem(f"only plain tensors can be compiled, not a {kind.__name__}", cure=_PLAIN_IDS))
        if not expect("{0}.layout is {1} and not {0}.is_nested", ref, torch.strided):
            raise Unsupported(Problem("only dense tensors can be compiled", cure=_PLAIN_IDS))
        dtype, requires_grad = expect("{0}.dtype", ref), expect("{0}.requires_grad", ref)
        device = torch.device("cpu") if expect("{0}.is_cpu", ref) else expect("{0}.device", ref)
        is_fixed = kind is nn.Parameter or BUFFERS in ref.home
        if is_fixed:
            self._vm.budget.meet(id(ref.value))
        real = self._shape_of(ref, is_fixed=is_fixed)
        shape = list(expect("{0}", real)) if is_fixed else self._shape(ref, real, dtype)
        order = expect("{0}({1})", order_of, ref, about=f"the layout in memory of {ref.path}")
        options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return self._recorder.add_tensor(ref, shape, order, is_parameter=kind is nn.Parameter, **options)

    def _shape(self, ref: Ref, real: Ref, dtype: torch.dtype) -> list[Any]:
        reader, sizes = self._vm.reader, self._recorder.sizes
        rank, before = reader.expect("len({0})", real), self.like.get(ref.slot, ())
        # Two rows of ids are an edge_index.
        rows = int(
            rank == 2 and ref.slot not in self.rows and dtype in _ID_TYPES and reader.expect("{0}[0] == 2", real)
        )
        shape = []
        for axis in range(rank):
            size = reader.read("{0}[{1}]", real, axis, path=f"{real.path} along axis {axis}")
            size.varies = False
            known = [before[axis]] if len(before) == rank else self.candidates * ref.varies
            known = [self.rows[ref.slot]] if ref.slot in self.rows and not axis else known
            symbols = (x for x in known if isinstance(x, torch.SymInt) and sizes.actual(x) == size.value)
            if (same := next(symbols, None)) is not None and sizes.equals(same, size):
                shape.append(same)
            elif len(before) == rank and type(before[axis]) is int:
                shape.append(self._vm.pin(size))
            elif axis == rows:
                shape.append(sizes.rows(size) if dtype.is_floating_point else sizes.count(size))
            else:
                shape.append(sizes.rows(size) if self.varies(size) else self._vm.pin(size))
        return shape

    def check_writes(self) -> None:
        """A change is copied back at the end, so no other input may share its memory."""
        recorder = self._recorder
        if recorder.written:
            written = [recorder.inputs[storage][1] for storage in recorder.written]
            others = [ref for storage, (_, ref) in recorder.inputs.items() if storage not in recorder.written]
            others += self.arrays
            template = "{0}({1}, " + "".join(f"{{{i + 2}}}, " for i in range(len(written + others))) + ")"
            if not self._vm.reader.expect(template, are_apart, len(written), *written, *others, about="shared memory"):
                site = next(iter(recorder.written.values()))
                raise Unsupported("a tensor that shares its memory with another input is written in place", site=site)
