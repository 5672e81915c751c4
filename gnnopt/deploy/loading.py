"""`gnnopt.load` and the callable that it returns."""

import contextlib
import io
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.script import Call
from gnnopt.compat.state import without_autocast
from gnnopt.deploy import archive, binding, patterns
from gnnopt.deploy.decoding import Decoder, Input
from gnnopt.deploy.default_dtype import with_default_dtype
from gnnopt.deploy.machines import Machine, machine_for
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir.ops import Unsuited
from gnnopt.kernels.sequence import may_wait
from gnnopt.runtime.probation import DIFFERED, KernelFailed, Probation
from gnnopt.runtime.variants import snapshot, variant_for

_OUT_OF_RANGE = ("out of range", "out of bounds", "must be smaller than num_classes", "must be non-negative")
"""How torch's operators speak of a wrong id."""
_MOST_TRIED_EDGES = 2**20
"""Plain torch stores a row for each edge, which on a larger graph may not fit."""


def load(path: str | os.PathLike[str]) -> "Loaded":
    """The model that `gnnopt.export` wrote to `path`. The file holds native code: trust it as you would a library.

    Raises `ValueError` if the file is truncated, damaged or of a newer format.
    """
    return Loaded(*archive.read(path))


class Loaded:
    """Is called as the model was, on graphs of any size. It changes no argument, and its results need no gradient."""

    def __init__(self, manifest: dict[str, Any], entries: Mapping[str, bytes], machine: Machine | None = None) -> None:
        self._manifest, self._entries = manifest, entries
        self._machine = machine or machine_for(entries, manifest["back ends"], torch.device("cpu"))
        self._decoder, self._programs = Decoder(entries, self._machine), dict[str, Any]()
        with torch.inference_mode(False):
            self._lines, self._edge_counts, self._result, *settings = self._decoder.document("call.json")
        self._slots, self._takes_gradients, self._default_dtype = settings
        self._probation, self._tried = Probation(self._machine.device), set[str]()

    def to(self, device: torch.device | str) -> "Loaded":
        """The same file on another device."""
        machine = machine_for(self._entries, self._manifest["back ends"], torch.empty(0, device=device).device)
        return Loaded(self._manifest, self._entries, machine)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the file."""
        return _restore, (archive.packed(self._manifest, self._entries), str(self._machine.device))

    def __repr__(self) -> str:
        return f"<exported model({', '.join(self._manifest['arguments'])}) on {self._machine.device}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = self._manifest["arguments"]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(f"the model was exported with the arguments ({', '.join(names)}), and was given {given}")
        call = Call([(*args, *map(kwargs.get, names[len(args) :])), self._machine.device, *[None] * self._slots])
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._takes_gradients),
            without_autocast(),
            with_default_dtype(self._default_dtype),
        ):
            try:
                binding.bind(self._lines, call)
                outputs = [x.detach() if isinstance(x, Tensor) else x for x in self._run(call)]
            except (IndexError, RuntimeError) as error:
                if not isinstance(error, IndexError) and not any(words in str(error) for words in _OUT_OF_RANGE):
                    raise
                raise IdOutOfRange(f"{str(error).rstrip('.')}{self._ids(call)}") from None
        return patterns.filled(self._result, call, outputs)

    def _ids(self, call: Call) -> str:
        given = {line.name: call.values[line.slot] for line in self._lines if line.slot}
        return "".join(
            f". {name} runs from {int(x.min())} to {int(x.max())}"
            for name, x in given.items()
            if isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) and x.numel() and not x.is_sparse
        )

    def _run(self, call: Call) -> Sequence[Any]:
        if self._machine.back_end != "triton":
            return self._run_kernels(call)
        return self._probation.run(self._run_kernels, partial(self._run_program, "captured.json"), call)

    def _run_kernels(self, call: Call) -> Sequence[Any]:
        back_end, choices = self._machine.back_end, []
        if limits := self._manifest["back ends"].get(back_end):
            counts = [count(call) for count in self._edge_counts]
            variant = variant_for(counts, limits["need edges"], limits["most edges"] or math.inf)
            choices = [f"{back_end}/{name}.json" for name in (variant, "in_order") if variant != "captured"]
        for name in filter(self._entries.__contains__, choices):
            is_due = self._probation.has_trials and name not in self._tried and sum(counts) <= _MOST_TRIED_EDGES
            try:
                return (self._try if is_due and may_wait(self._machine.device) else self._run_program)(name, call)
            except Unsuited:
                continue
        return self._run_program("captured.json", call)

    def _try(self, name: str, call: Call) -> Sequence[Any]:
        """A file holds no regions to try one by one, so the caller's own arguments serve, and no verdict is stored."""
        outputs = self._run_program(name, call, is_undone=True)
        for ours, theirs in zip(outputs, self._run_program("captured.json", call, is_undone=True), strict=True):
            if isinstance(ours, Tensor) and ours.is_floating_point() and ours.numel():
                slack = 1e-4 + 0.05 * float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
                if not torch.allclose(ours, theirs, 0, slack, equal_nan=True):
                    raise KernelFailed(DIFFERED)
        self._tried.add(name)
        return self._run_program(name, call)

    def _run_program(self, name: str, call: Call, *, is_undone: bool = False) -> Sequence[Any]:
        """A run that raises leaves the model's state as it was."""
        if name not in self._programs:
            self._programs[name] = self._decoder.document(name)
        wanted, run, may_stop, draws = self._programs[name]
        inputs = [x.source and _taken(x, call) for x in wanted]
        inputs = [x.clone() if is_undone and isinstance(x, Tensor) else x for x in inputs]
        if not may_stop and self._machine.back_end != "triton":
            return run(inputs)
        volatile = [tensor for x, tensor in zip(wanted, inputs, strict=True) if x.is_volatile]
        with contextlib.ExitStack() as undoing:
            undoing.callback(snapshot(volatile, [self._machine.device] * draws))
            outputs = run(inputs)
            if not is_undone:
                undoing.pop_all()
            return outputs


def _restore(file: bytes, device: str) -> Loaded:
    """Pickles name this function. The file that they hold has the version."""
    loaded = Loaded(*archive.unpacked(io.BytesIO(file), "this pickled model"))
    return loaded if device == "cpu" else loaded.to(device)


def _taken(wanted: Input, call: Call) -> Any:
    assert wanted.source
    x = wanted.source(call)
    if isinstance(x, Tensor) and x.is_floating_point() and x.is_inference():
        x = x.clone()
    x = x.detach().requires_grad_() if wanted.needs_gradient else x
    return x.clone() if wanted.is_copied else x
