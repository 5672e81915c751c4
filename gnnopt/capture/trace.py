"""Captures one call of a module."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils import _pytree as pytree

from gnnopt.capture.canonical import canonicalise
from gnnopt.capture.clone import Clone
from gnnopt.capture.dgl_support import softmax_redirected
from gnnopt.capture.guards import Call, Guards, Source
from gnnopt.capture.location import BadInput, Unsupported, forward_line, user_line
from gnnopt.capture.modes import Calls, Operators
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.sizes import Sizes
from gnnopt.capture.snapshot import Snapshot
from gnnopt.capture.stand_in import StandIn, TracedIndex
from gnnopt.ir.program import Program, extent

_RESULT_TYPES = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str, type(None), torch.dtype)


@dataclass
class Trace:
    program: Program
    guards: Guards
    sources: list[Source]
    deliver: Callable[[Call, Sequence[Any]], Any]
    """Turns the program's outputs into the model's result, and stores the features that it left on its graphs."""
    exact: bool
    """Whether it holds for one set of sizes only, because some are too small to stand for others."""


@dataclass
class Failure:
    where: str
    reason: str
    guards: Guards
    quiet: bool = False
    error: Exception | None = None
    """What the model raised, which eager execution may well raise too."""


def capture(module: nn.Module, args: Any, kwargs: Any, call: Call) -> Trace | Failure:
    outcome = _attempt(module, args, kwargs, call, exact=False)
    applies = outcome.guards.hold(call)
    if min(call.sizes) < 2 and (not applies or (isinstance(outcome, Failure) and outcome.error)):
        return _attempt(module, args, kwargs, call, exact=True)
    if isinstance(outcome, Trace) and not applies:
        return Failure(forward_line(module), "the model gives different answers to the same question", Guards())
    return outcome


def _attempt(module: nn.Module, args: Any, kwargs: Any, call: Call, *, exact: bool) -> Trace | Failure:
    guards, training, call.derived = Guards(), torch.is_grad_enabled(), ()
    sizes = Sizes(call, guards, exact=exact)
    state = [(table, dict(table)) for table in _state_tables(call)]
    try:
        # The caller's saved-tensor hooks, as under checkpointing, must not see fake tensors.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved)
        with torch.inference_mode(False), torch.set_grad_enabled(training), unsaved:
            return _trace(module, args, kwargs, sizes)
    except BadInput as stop:
        raise stop.error from None
    except Unsupported as stop:
        return Failure(stop.where, stop.reason, guards, stop.quiet)
    except Exception as error:
        where = user_line(list(traceback.walk_tb(error.__traceback__)))
        if isinstance(error, DynamicOutputShapeException):
            return Failure(where, f"the shape that {error.func} returns depends on a tensor's values", guards)
        summary = str(error).partition("\n")[0]
        return Failure(where, f"tracing raised {type(error).__name__}: {summary}", guards, error=error)
    finally:
        sizes.in_model = False
        sizes.collect_relations()
        # The program's fake tensors keep `sizes` alive, which must not keep this call's tensors and graphs.
        del sizes.call
        # A closure over the real module can write to it, and the eager run that follows would write again.
        for table, before in state:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)


def _state_tables(call: Call) -> list[dict[str, Any]]:
    modules = [x for x in call.snapshot.leaves if isinstance(x, nn.Module)]
    return [table for module in modules for table in (vars(module), module._buffers)]


def _trace(module: nn.Module, args: Any, kwargs: Any, sizes: Sizes) -> Trace:
    recorder = Recorder(sizes)
    clone = Clone(recorder, module, args, kwargs)
    with softmax_redirected(TracedIndex), recorder.fake_mode, Operators(recorder), Calls(recorder):
        sizes.in_model = True
        result = clone.run()
        sizes.in_model = False
    if not Snapshot(module, args, kwargs).same_as(sizes.call.snapshot):
        raise Unsupported("the model changes its own state through a closure or a global", forward_line(module))

    leaves, tree = pytree.tree_flatten(result)
    graphs = {i: j for i, x in enumerate(leaves) for j, graph in enumerate(clone.graphs) if x is graph}
    for i, x in enumerate(leaves):
        if i not in graphs and not isinstance(x, _RESULT_TYPES):
            kind = "a graph of its own" if type(x) is StandIn else f"a {type(x).__name__}"
            raise Unsupported(f"the model returns {kind}", forward_line(module))
    writes = {
        (i, name, key): tensor
        for i, index in enumerate(clone.indices)
        for name, frame in index.frames.items()
        for key, tensor in frame.writes.items()
        if name != "srcdata" or index.edges.bipartite
    }
    recorder.finish([None if i in graphs else x for i, x in enumerate(leaves)] + list(writes.values()))
    for index in clone.indices:
        counts = [extent(size) for size in index.edges.sizes().values()]
        if not sizes.exact and counts[0] in counts[1:]:
            raise Unsupported("the model uses node rows as edge rows", forward_line(module))

    program = Program(recorder.graph, recorder.fake_mode)
    canonicalise(program)
    deliver = _delivery(tree, graphs, list(writes))
    return Trace(program, sizes.conditions, list(recorder.sources.values()), deliver, sizes.exact)


def _delivery(tree: Any, graphs: dict[int, int], writes: list[tuple[int, str, str]]) -> Callable[..., Any]:
    def deliver(call: Call, outputs: Sequence[Any]) -> Any:
        for (graph, name, key), tensor in zip(writes, outputs[tree.num_leaves :], strict=True):
            if tensor is None:
                call.frame(graph, name).pop(key, None)
            else:
                call.frame(graph, name)[key] = tensor
        leaves = [call.snapshot.graphs[graphs[i]] if i in graphs else outputs[i] for i in range(tree.num_leaves)]
        return pytree.tree_unflatten(leaves, tree)

    return deliver
