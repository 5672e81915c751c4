"""The throwaway copy of a module tree that a trace runs, and the side effects that it watches for."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.capture.location import Unsupported, forward_line
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.snapshot import BOOKKEEPING, GENERATORS, Snapshot, is_ids, map_integers
from gnnopt.compat.modules import BUFFERS, CALL_OVERRIDE, PARAMETERS, is_hooked, refresh_weights
from gnnopt.compat.tensors import pytree, version_of
from gnnopt.errors import CaptureError
from gnnopt.graph.kinds import is_graph
from gnnopt.ir.program import extent, is_static


class Clone:
    """The module and its arguments, with fake tensors and stand-in graphs."""

    def __init__(
        self,
        recorder: Recorder,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        device: torch.device,
        stand_in_for: Callable[..., Any],
    ) -> None:
        self._recorder, self._root = recorder, module
        snapshot = recorder.sizes.call.snapshot
        self._running: list[nn.Module] = []
        self._root_passes_messages = False
        self._hooked_layer: nn.Module | None = None
        self._generators = [random, np.random, *(x for x in snapshot.opaque if isinstance(x, GENERATORS))]
        self.assignments: dict[tuple[int, str], Any] = {}
        """What the model leaves in attributes, by the position of their module among the leaves."""
        recorder.on_message = self._note_message

        sizes = iter(recorder.sizes.of_call)
        self.graphs = [stand_in_for(recorder, i, sizes, device) for i in range(len(snapshot.graphs))]
        memo = {id(x): x for x in snapshot.opaque}
        memo.update((id(real), graph) for real, graph in zip(snapshot.graphs, self.graphs, strict=True))
        rows = {id(x): {axis: next(sizes)} for x, axis in snapshot.batched}
        modules = {}
        for position, x in enumerate(snapshot.leaves):
            if isinstance(x, Tensor):
                memo[id(x)] = recorder.add_tensor(
                    _leaf(position), x, rows.get(id(x), {}), writable=position < snapshot.num_owned
                )
            elif isinstance(x, nn.Module):
                modules[position] = x
                memo[id(x)] = object.__new__(type(x))
        for position, real in modules.items():
            state = {name: item for name, item in vars(real).items() if name not in BOOKKEEPING}
            vars(memo[id(real)]).update(vars(nn.Module()) | copy.deepcopy(state, memo))
            if isinstance(real, nn.RNNBase):
                refresh_weights(memo[id(real)])
            vars(memo[id(real)])[CALL_OVERRIDE] = self._watcher(position, real, memo[id(real)])
        self._cloneds = {position: memo[id(real)] for position, real in modules.items()}
        self.module, args, kwargs = copy.deepcopy((module, args, kwargs), memo)
        self.args, self.kwargs = map_integers(lambda _: next(sizes), args, kwargs)

    def _note_message(self) -> None:
        self._root_passes_messages |= self._running[-1] is self._root

    def run(self) -> Any:
        with self._recorder.paused():
            before = Snapshot(self.module, self.args, self.kwargs)
        attributes = {position: _attributes(cloned) for position, cloned in self._cloneds.items()}
        with self._watching(self._root, self.module):
            result = self.module.forward(*self.args, **self.kwargs)
        for position, cloned in self._cloneds.items():
            for name, item in _changes(attributes[position], cloned):
                self.assignments[position, name] = item
                setattr(cloned, name, attributes[position][name]) if name in attributes[position] else delattr(
                    cloned, name
                )
        with self._recorder.paused():
            after = Snapshot(self.module, self.args, self.kwargs)
        if not before.same_as(after):
            raise Unsupported("the model changes an object that it holds or is given", forward_line(self._root))
        if self._hooked_layer is not None:
            reason = "a child that passes messages has a hook, which needs the real graph"
            raise Unsupported(reason, forward_line(self._root), passes_no_message=not self._root_passes_messages)
        return result

    def _watcher(self, position: int, real: nn.Module, cloned: nn.Module) -> Callable[..., Any]:
        """What calling the cloned does, in place of running hooks."""

        def call(*args: Any, **kwargs: Any) -> Any:
            # torch's recurrent modules hand their weights to the library in ways that no operator shows.
            if (is_hooked(real) or isinstance(real, nn.RNNBase)) and self._recorder.recording:
                with self._recorder.paused():
                    sees_graph = any(map(_is_structure, Snapshot(nn.Module(), args, kwargs).leaves))
                if not sees_graph:
                    return self._call_for_real(position, real, cloned, args, kwargs)
                self._hooked_layer = real
            with self._watching(real, cloned):
                return cloned.forward(*args, **kwargs)

        return call

    @contextmanager
    def _watching(self, real: nn.Module, cloned: nn.Module) -> Iterator[None]:
        attributes, states = _attributes(cloned), [_state(generator) for generator in self._generators]
        self._running.append(real)
        try:
            yield
        finally:
            self._running.pop()
            moved = [(g, state) for g, state in zip(self._generators, states, strict=True) if _state(g) != state]
            for generator, state in moved:
                _restore(generator, state)
        if moved:
            raise Unsupported("the model draws from Python's or NumPy's random generator", forward_line(real))
        for name, item in _changes(attributes, cloned):
            if not _can_replay(attributes.get(name), item):
                raise Unsupported(f"the model assigns its attribute {name!r}", forward_line(real))

    def _call_for_real(self, position: int, real: nn.Module, cloned: nn.Module, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        target = _HookedCall(forward_line(real))

        def stand_in() -> list[Any]:
            versions = [version_of(x) for x in tensors]
            results, target.tree = pytree.tree_flatten(cloned.forward(*args, **kwargs))
            if versions != [version_of(x) for x in tensors] or not all(isinstance(x, Tensor) for x in results):
                raise Unsupported("a hooked child works in place, or returns more than tensors")
            target.types = [([extent(size) for size in x.shape], x.dtype) for x in results]
            return [x.clone() for x in results]

        handle = object()
        recorder.add_input(_leaf(position), handle)
        return pytree.tree_unflatten(recorder.call_with_effect(target, stand_in, handle, *args, **kwargs), target.tree)


class _HookedCall:
    """Calls a real child, hooks and all, from inside a program."""

    __name__ = "hooked_child"

    def __init__(self, where: str) -> None:
        self._where = where
        self.tree: Any = None
        self._autocast = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
        self.types: list[tuple[list[Any], torch.dtype]] = []

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        with ExitStack() as stack:
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            results, tree = pytree.tree_flatten(module(*args, **kwargs))
        if tree != self.tree or not all(_fits(x, *kind) for x, kind in zip(results, self.types, strict=True)):
            raise CaptureError(f"{self._where}: a hook changed the shape or type of a child's result")
        return results


def _fits(x: Any, sizes: list[Any], dtype: torch.dtype) -> bool:
    if not isinstance(x, Tensor) or x.dtype != dtype or x.dim() != len(sizes):
        return False
    return all(size == real for size, real in zip(sizes, x.shape, strict=True) if is_static((size,)))


def _leaf(position: int) -> Callable[[Any], Any]:
    return lambda call: call.snapshot.leaves[position]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **vars(module)[BUFFERS], **vars(module)[PARAMETERS]}


def _is_structure(x: Any) -> bool:
    return is_graph(x) or (isinstance(x, Tensor) and is_ids(x) and x.dim() == 2)


def _changes(before: dict[str, Any], module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in _attributes(module).items() if name not in before or _differs(before[name], x)]


def _can_replay(old: Any, new: Any) -> bool:
    """Tensors and flags can be stored after each call. A number that moves would need a new trace every time."""
    kinds: tuple[type, ...] = (Tensor, bool, str, type(None), *((int, float) if old is None else ()))
    return all(isinstance(x, kinds) and not isinstance(x, nn.Parameter) for x in pytree.tree_leaves(new))


def _differs(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state() if hasattr(generator, "get_state") else generator.getstate())


def _restore(generator: Any, state: bytes) -> None:
    """So that the eager run which follows draws what it would have drawn."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.set_state if hasattr(generator, "set_state") else generator.setstate)(pickle.loads(state))
