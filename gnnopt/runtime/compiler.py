"""Decides, for each call of each module, between a stored program, a new capture and eager execution."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gnnopt.capture.guards import Call, Guards, has_one_relation
from gnnopt.capture.location import forward_line, user_line
from gnnopt.capture.modes import unsupported_mode
from gnnopt.capture.snapshot import Snapshot
from gnnopt.capture.trace import Failure, capture
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.graph.graph import Graph
from gnnopt.kernels.cpu.toolchain import ToolchainError
from gnnopt.kernels.launch import Backend
from gnnopt.passes import PASSES
from gnnopt.runtime.backends import cpu_backend
from gnnopt.runtime.executable import Executable
from gnnopt.runtime.twins import eager_twin

BACKENDS = ("auto", "cpu", "triton", "reference")
MAX_CAPTURES = 16

_capture_lock = threading.RLock()


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    strict: bool = False
    passes: tuple[str, ...] = PASSES

    @classmethod
    def checked(cls, backend: str, strict: bool, passes: Iterable[str] | None) -> "Options":
        if backend not in BACKENDS:
            raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
        if backend == "triton":
            raise NotImplementedError("this release has no Triton back end; use backend='cpu' or 'reference'")
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r}")
        if isinstance(passes, str) or not isinstance(passes, Iterable | None):
            raise TypeError(f"passes must be a collection of names such as ('fuse',), not {passes!r}")
        passes = PASSES if passes is None else tuple(passes)
        if unknown := [name for name in passes if name not in PASSES]:
            raise ValueError(f"unknown pass {unknown[0]!r} in passes; choose from {', '.join(PASSES)}")
        return cls(backend, strict, passes)


Outcome = Executable | Failure


class _Captures:
    """One module's outcomes so far."""

    def __init__(self) -> None:
        self.history: list[Outcome] = []
        self._by_key: dict[Any, list[Outcome]] = {}
        self._named: list[Any] = []
        """The objects whose ids are in the keys."""

    def find(self, key: Any, call: Call) -> Outcome | None:
        return next((outcome for outcome in self._by_key.get(key, ()) if outcome.guards.hold(call)), None)

    def add(self, key: Any, outcome: Outcome, snapshot: Snapshot) -> None:
        if len(self.history) < MAX_CAPTURES:
            self.history.append(outcome)
            self._by_key.setdefault(key, []).append(outcome)
            self._named += snapshot.opaque


class Compiler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._captures: WeakKeyDictionary[nn.Module, _Captures] = WeakKeyDictionary()
        self._reported: set[tuple[str, str]] = set()
        self._saw_graph = False

    def run_model(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        result = self.run(model, args, kwargs)
        if not self._saw_graph:
            reason = "no module was given a DGL graph or a gnnopt.Graph, so there is nothing to compile"
            self.fall_back(forward_line(model), reason)
        return result

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call the module's forward."""
        snapshot = Snapshot(module, args, kwargs)
        if not snapshot.graphs:
            return self._run_eagerly(module, args, kwargs)
        self._saw_graph = True
        reason = unsupported_mode()
        if not all(map(has_one_relation, snapshot.graphs)):
            reason = "the graph has several node or edge types"
        if reason:
            self.fall_back(user_line(), reason)
            return self._run_eagerly(module, args, kwargs)

        call = Call(snapshot)
        key = (snapshot.key, torch.is_grad_enabled(), torch.get_default_dtype())
        captures = self._captures.get(module) or self._captures.setdefault(module, _Captures())
        outcome = captures.find(key, call)
        if outcome is None:
            outcome = self._capture(module, args, kwargs, call, captures)
            if isinstance(outcome, Failure) and outcome.error is not None:
                result = self._run_after_error(module, args, kwargs, snapshot, outcome.error)
                captures.add(key, replace(outcome, error=None), snapshot)
                self.fall_back(outcome.where, outcome.reason)
                return result
            captures.add(key, outcome, snapshot)
        if isinstance(outcome, Executable):
            return self.execute(outcome, call)
        if not outcome.quiet:
            self.fall_back(outcome.where, outcome.reason)
        return self._run_eagerly(module, args, kwargs)

    def execute(self, executable: Executable, call: Call) -> Any:
        return executable(call)

    def _capture(self, module: nn.Module, args: Any, kwargs: Any, call: Call, captures: _Captures) -> Outcome:
        if len(captures.history) >= MAX_CAPTURES:
            if isinstance(captures.history[-1], Failure):
                return captures.history[-1]
            reason = f"it was captured {MAX_CAPTURES} times: an attribute, argument or fixed size keeps changing"
            return Failure(forward_line(module), reason, Guards())
        # The caller's dispatch modes, such as a FLOP counter, are for real operators only.
        with _capture_lock, _disable_current_modes():
            trace = capture(module, args, kwargs, call)
            if isinstance(trace, Failure):
                return trace
            return Executable(trace, self.options.passes, self._backend(call))

    def _run_after_error(self, module: nn.Module, args: Any, kwargs: Any, snapshot: Snapshot, error: Exception) -> Any:
        """The trace raised. If eager execution raises too, the fault is in the call and its own error says so best."""
        try:
            if any(isinstance(graph, Graph) for graph in snapshot.graphs):
                raise error
            return self._run_eagerly(module, args, kwargs)
        except Exception as fault:
            if not hasattr(fault, "__notes__"):
                structures = Call(snapshot).structures
                graphs = [f"a graph of {g.counts['src']} nodes and {g.num_edges} edges" for g in structures]
                tensors = [f"a tensor of {len(x)} rows" for x in snapshot.batched]
                fault.add_note(f"The module was given {', '.join(graphs + tensors)}.")
            raise

    def _run_eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run the module's own code as it is, and give each child its chance."""
        forward = vars(module).get("forward")
        return (
            forward(*args, **kwargs) if forward else type(module).forward(eager_twin(module, self.run), *args, **kwargs)
        )

    def _backend(self, call: Call) -> Backend | None:
        if self.options.backend == "reference":
            return None
        if device := next((x.device for x in call.snapshot.leaves if isinstance(x, Tensor) and not x.is_cpu), None):
            if self.options.backend == "cpu":
                raise ValueError(f"backend='cpu' was given a tensor on {device}")
            self.fall_back(user_line(), f"there are no kernels for {device.type}", "It runs in plain torch.")
            return None
        try:
            return cpu_backend()
        except ToolchainError as error:
            cure = "The model runs in plain torch, slowly. Install gcc or clang with OpenMP, or name one in CC."
            self.warn("gnnopt", str(error), cure)
            return None

    def fall_back(self, where: str, reason: str, consequence: str = "This module runs eagerly.") -> None:
        if self.options.strict:
            raise CaptureError(f"{where}: {reason}. Without strict=True: {consequence.lower()}")
        self.warn(where, reason, consequence)

    def warn(self, where: str, reason: str, consequence: str) -> None:
        if (where, reason) not in self._reported:
            self._reported.add((where, reason))
            file, _, line = where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (where, 0)
            warnings.warn_explicit(f"{where}: {reason}. {consequence}", FallbackWarning, *place)
