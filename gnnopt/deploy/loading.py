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

from gnnopt.compat.state import without_autocast
from gnnopt.deploy import archive, binding
from gnnopt.deploy.contents import kinds_for
from gnnopt.deploy.default_dtype import with_default_dtype
from gnnopt.deploy.machines import Machine, machine_for
from gnnopt.deploy.migration import Format1
from gnnopt.deploy.potential import Potential
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir import gradients
from gnnopt.kernels.sequence import may_wait
from gnnopt.plan.decoding import Decoder
from gnnopt.plan.plan import Plan
from gnnopt.plan.programs import Programs, Routine, Run, Variant
from gnnopt.plan.terms import Call
from gnnopt.runtime.probation import DIFFERED, KernelFailed, Probation

_OUT_OF_RANGE = ("out of range", "out of bounds", "must be smaller than num_classes", "must be non-negative")
"""How torch's operators speak of a wrong id."""
_MOST_TRIED_EDGES = 2**20
"""Plain torch stores a row for each edge, which on a larger graph may not fit."""


def load(path: str | os.PathLike[str]) -> "Loaded":
    """The model that `gnnopt.export` wrote to `path`. The file holds native code: trust it as you would a library.

    Raises `ValueError` if the file is truncated, damaged or of a newer format.
    """
    return Loaded(*archive.read(path))


class _Programs(Programs):
    """Each variant is read when it is first needed. One that the file lacks gives way to the next plainer."""

    def __init__(self, decoder: Decoder, machine: Machine, limits: dict[str, Any] | None, counts: Any) -> None:
        self._decoder, self._machine, self._routines = decoder, machine, dict[str, Routine]()
        self._probation, self._tried = Probation(machine.device), set[Routine]()
        if limits:
            self.edge_counts, self.need_edges = counts, limits["need edges"]
            self.most_edges = limits["most edges"] or math.inf

    def variant(self, name: Variant, call: Call) -> Routine:
        if name not in self._routines:
            choices = [f"{self._machine.back_end}/{x}.json" for x in (name, "in_order") if name != "captured"]
            entry = next(filter(self._decoder.entries.__contains__, choices), "captured.json")
            self._routines[name] = routine = self._decoder.document(entry)
            routine.may_stop |= self._machine.back_end == "triton"
        return self._routines[name]

    def __call__(self, call: Call, run: Run | None = None) -> Sequence[Any]:
        if self._machine.back_end != "triton":
            return super().__call__(call)
        kernels = partial(super().__call__, run=partial(self._run_after_trial, call))
        return self._probation.run(kernels, partial(self.run_variant, "captured"), call)

    def _run_after_trial(self, call: Call, routine: Routine, inputs: list[Any]) -> Sequence[Any]:
        """A file holds no regions to try one by one, so the caller's own arguments serve, and no verdict is stored."""
        is_due = self._probation.has_trials and routine not in self._tried and may_wait(self._machine.device)
        if is_due and sum(count(call) for count in self.edge_counts) <= _MOST_TRIED_EDGES:
            for ours, theirs in zip(*(_aside(x, call) for x in (routine, self.variant("captured", call))), strict=True):
                if isinstance(ours, Tensor) and ours.is_floating_point() and ours.numel():
                    slack = 1e-4 + 0.05 * float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
                    if not torch.allclose(ours, theirs, 0, slack, equal_nan=True):
                        raise KernelFailed(DIFFERED)
            self._tried.add(routine)
        return routine.run(inputs)


def _aside(routine: Routine, call: Call) -> Sequence[Any]:
    """A run that leaves the model's state and the generators as they were."""
    inputs = [x.clone() if isinstance(x, Tensor) else x for x in routine.inputs(call)]
    with contextlib.ExitStack() as undoing:
        undoing.callback(routine.snapshot(inputs))
        return routine.run(inputs)


class Loaded:
    """Is called as the model was, on graphs of any size. It changes no argument, and its results need no gradient."""

    def __init__(self, manifest: dict[str, Any], entries: Mapping[str, bytes], machine: Machine | None = None) -> None:
        self._manifest, self._entries = manifest, entries
        self._machine = machine = machine or machine_for(entries, manifest["back ends"], torch.device("cpu"))
        operators = machine.operators | {gradients.gradient: gradients.last_gradient}
        decoder = (Format1 if manifest["format"] == 1 else Decoder)(entries, kinds_for(machine), operators)
        with torch.inference_mode(False):
            checks, writes, counts, self._takes_gradients, self._default_dtype = decoder.document("plan.json")
        self._programs = _Programs(decoder, machine, manifest["back ends"].get(machine.back_end), counts)
        self._plan = Plan(checks, writes, programs=self._programs)
        self.arguments: list[str] = manifest["arguments"]
        self.device = machine.device
        self.potential = Potential(**manifest["potential"]) if "potential" in manifest else None

    def tensors(self) -> dict[str, torch.dtype | None]:
        """Each that it reads from its arguments, by a name such as `pos` or `data.pos`, with its type if fixed."""
        steps = self._plan.checks.steps
        types = {x.name: x.answer for x in steps if x.slot is None and x.term.template == "{0}.dtype"}
        return {x.name: types.get(f"{x.name}.dtype") for x in steps if x.term.operands[0] is binding.tensor}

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
        call = Call([(*args, *map(kwargs.get, names[len(args) :])), self._machine.device])
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._takes_gradients),
            without_autocast(),
            with_default_dtype(self._default_dtype),
        ):
            try:
                if miss := self._plan.checks.miss(call, explained=True):
                    call.values += map(miss.values.get, range(2, max(miss.values, default=0) + 1))
                    raise binding.explained(miss, self._plan.checks.steps)
                outputs = [x.detach() if isinstance(x, Tensor) else x for x in self._programs(call)]
            except (IndexError, RuntimeError) as error:
                if not isinstance(error, IndexError) and not any(words in str(error) for words in _OUT_OF_RANGE):
                    raise
                raise IdOutOfRange(f"{str(error).rstrip('.')}{self._ids(call)}") from None
        return self._plan.conclude(call, outputs)

    def _ids(self, call: Call) -> str:
        given = {x.name: call.values[x.slot] for x in self._plan.checks.steps if x.slot and x.slot < len(call.values)}
        return "".join(
            f". {name} runs from {int(x.min())} to {int(x.max())}"
            for name, x in given.items()
            if isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) and x.numel() and not x.is_sparse
        )


def _restore(file: bytes, device: str) -> Loaded:
    """Pickles name this function. The file that they hold has the version."""
    loaded = Loaded(*archive.unpacked(io.BytesIO(file), "this pickled model"))
    return loaded if device == "cpu" else loaded.to(device)
