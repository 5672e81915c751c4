"""Watches an eager forward pass for the time that each layer takes and the edge tensors that it makes."""

import contextlib
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.capture.location import user_line
from gnnopt.capture.recorder import is_ids
from gnnopt.compat.state import TorchDispatchMode
from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.graph.kinds import is_graph
from gnnopt.ir.registry import Role, entry_of
from gnnopt.profiling.memory import is_out_of_memory
from gnnopt.profiling.results import EdgeTensor, Layer
from gnnopt.profiling.steps import clock

_REPEATS = 3


def survey(model: nn.Module, args: Any, kwargs: Any, device: torch.device) -> list[Layer]:
    """The modules that are handed a graph, in order. If memory runs out, what was asked for until then."""
    watcher = _Watcher(model, device)
    with watcher.hooked():
        try:
            with watcher, torch.autograd.graph.saved_tensors_hooks(watcher.note_saved, lambda x: x):
                model(*args, **kwargs)
            totals = defaultdict(list)
            for _ in range(_REPEATS):
                watcher.seconds.clear()
                model(*args, **kwargs)
                for module, seconds in watcher.seconds.items():
                    totals[module].append(seconds)
            for module, samples in totals.items():
                watcher.layers[module].forward_seconds = statistics.median(samples)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    for layer, tensor in watcher.made:
        if tensor.shape[0] in watcher.edge_counts | (watcher.scattered - watcher.node_counts):
            layer.edge_tensors.append(tensor)
    for layer in watcher.layers.values():
        layer.edge_tensors.sort(key=lambda tensor: -tensor.bytes)
    return [layer for module, layer in watcher.layers.items() if layer.edge_tensors or module not in watcher.parents]


def _dense(items: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(items) if isinstance(x, Tensor) and x.layout == torch.strided]


def _operator_name(func: Any) -> str:
    """DGL's kernels fill an empty tensor, so there the name is that of the outermost call into DGL's core."""
    name, frame = func.overloadpacket.__name__, sys._getframe(1)
    for outer, _ in traceback.walk_stack(frame):
        module = outer.f_globals.get("__name__") or ""
        if module.startswith("dgl.") and not module.startswith("dgl.nn."):
            name = "index_select" if outer.f_code.co_name == "__getitem__" else outer.f_code.co_name
        elif module.split(".")[0] not in ("torch", "contextlib") and module != __name__:
            break
    return name


class _Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._model, self._device = model, device
        self._names = {module: name or "(model)" for name, module in model.named_modules()}
        self.layers: dict[nn.Module, Layer] = {}
        self.parents: set[nn.Module] = set()
        self.seconds: dict[nn.Module, float] = defaultdict(float)
        self.edge_counts: set[int] = set()
        self.scattered: set[int] = set()
        self.node_counts: set[int] = set()
        """Nodes are gathered and scattered too, by an embedding and a pooling."""
        self.made: list[tuple[Layer, EdgeTensor]] = []
        self._running: list[tuple[nn.Module, float]] = []
        self._gathered: set[int] = set()
        self._by_memory: dict[int, EdgeTensor] = {}

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        graphs = [x for x in pytree.tree_leaves((args, kwargs)) if is_graph(x)]
        ids = [x for x in _dense((args, kwargs)) if is_ids(x) and x.dtype != torch.bool]
        counts = [graph.number_of_edges(etype) for graph in graphs for etype in graph.canonical_etypes]
        counts += [x.shape[1] for x in ids if x.dim() == 2 and len(x) == 2]
        self.edge_counts.update(counts)
        if counts or len(ids) > 1 or module is self._model:
            self.layers.setdefault(module, Layer(self._names[module], type(module).__name__))
            self.parents.update(parent for parent, _ in self._running)
            self._running.append((module, clock(self._device)))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._running and self._running[-1][0] is module:
            self.seconds[module] += clock(self._device) - self._running.pop()[1]

    def note_saved(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (made := self._by_memory.get(storage_of(tensor))):
            made.saved = True
        return tensor.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            if is_out_of_memory(error):
                self._note_refused(func, args, kwargs or {})
            raise
        self._note(func, args, result)
        return result

    def _note_refused(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        """The tensor that did not fit is the one most worth naming."""
        # Not every operator can run without data.
        with contextlib.suppress(RuntimeError):
            args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            self._note(func, args, func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs)))

    def _note(self, func: Any, args: Any, result: Any) -> None:
        operands, role = _dense(args), entry_of(func).role
        floats = [x for x in operands if x.is_floating_point() and x.dim()]
        # Plain torch has no graph, and PyG adds loops: rows that are gathered and then scattered are edges.
        if floats and role is Role.GATHER and result.dim():
            self._gathered.add(len(result))
            if result.is_meta and len(result) > len(floats[0]):
                self.edge_counts.add(len(result))
        if floats and role is Role.SCATTER and len(floats[-1]) in self._gathered:
            self.scattered.add(len(floats[-1]))
            if len(floats[-1]) in self.edge_counts and len(result) != len(floats[-1]):
                self.node_counts.add(len(result))
        for x in _dense(result):
            if storage_of(x) not in map(storage_of, operands):
                self._by_memory.pop(storage_of(x), None)
                if x.dim() and x.is_floating_point() and self._running:
                    made = EdgeTensor(_operator_name(func), tuple(x.shape), x.nbytes, user_line())
                    self._by_memory[storage_of(x)] = made
                    self.made.append((self.layers[self._running[-1][0]], made))
