"""Captures one call of a module."""

import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gnnopt.capture.clone import Clone
from gnnopt.capture.guards import Call, Guards
from gnnopt.capture.location import BadInput, Unsupported, forward_line, user_line
from gnnopt.capture.modes import Calls, Operators
from gnnopt.capture.patches import Patch, size_patches, tracing
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.sizes import Sizes
from gnnopt.capture.snapshot import Snapshot
from gnnopt.compat.modules import BUFFERS
from gnnopt.compat.tensors import pytree
from gnnopt.graph.interface import Interface
from gnnopt.ir.derived import Source
from gnnopt.ir.program import Program, extent, value

_RESULT_TYPES = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str, type(None), torch.dtype)


class FrontEnds(NamedTuple):
    """What capture needs of the ways in which people write message passing."""

    stand_in_for: Callable[[Recorder, int, Iterator[Any], torch.device], Any]
    patches: Callable[[], Iterator[Patch]]
    finish: Callable[[Program, Recorder], list[tuple[str, str]]]
    """Gives a fresh program its graph operators. Returns the line and reason of any message passing left without."""


@dataclass
class Trace:
    program: Program
    guards: Guards
    deliver: Callable[[Call, Sequence[Any]], Any]
    """Turns the program's outputs into the model's result, and stores what it left on its graphs and modules."""
    edge_counts: list[Source]
    """Of each graph that the program uses."""
    uncompiled: list[tuple[str, str]]
    exact: bool
    """Whether it holds for one set of sizes only, because some are too small to stand for others."""


@dataclass
class Failure:
    where: str
    reason: str
    guards: Guards
    passes_no_message: bool = False
    may_pass_no_message: bool = False
    error: Exception | None = None
    """What the model raised, which eager execution may well raise too."""


def capture(
    front_ends: FrontEnds,
    module: nn.Module,
    args: Any,
    kwargs: Any,
    call: Call,
    device: torch.device,
    varying: Container[int],
) -> Trace | Failure:
    """`varying` holds the positions of the integer arguments that are to be symbolic."""
    attempt = partial(_attempt, front_ends, module, args, kwargs, call, device, varying)
    outcome, could_be_looser = attempt(exact=False, shadows=True)
    while could_be_looser:
        outcome, could_be_looser = attempt(exact=False, shadows=True)
    if (
        isinstance(outcome, Failure)
        and outcome.error
        and any(x.name in ("int", "len") for x in size_patches(shadows=True))
    ):
        outcome = attempt(exact=False, shadows=False)[0]
    has_few = min(call.sizes + call.derived, default=2) < 2
    applies = outcome.guards.hold(call)
    if has_few and (not applies or (isinstance(outcome, Failure) and outcome.error)):
        return attempt(exact=True, shadows=False)[0]
    if isinstance(outcome, Trace) and not applies:
        return Failure(forward_line(module), "the model gives different answers to the same question", Guards())
    return outcome


def _attempt(
    front_ends: FrontEnds,
    module: nn.Module,
    args: Any,
    kwargs: Any,
    call: Call,
    device: torch.device,
    varying: Container[int],
    *,
    exact: bool,
    shadows: bool,
) -> tuple[Trace | Failure, bool]:
    guards, call.derived = Guards(), ()
    sizes = Sizes(call, guards, varying, exact=exact)
    outcome: Trace | Failure
    try:
        with _sheltered(call):
            outcome = _trace(front_ends, module, args, kwargs, sizes, device, shadows)
    except BadInput as stop:
        raise stop.error from None
    except Unsupported as stop:
        outcome = Failure(stop.where, stop.reason, guards, stop.passes_no_message, stop.may_pass_no_message)
    except Exception as error:
        where = user_line(list(traceback.walk_tb(error.__traceback__)))
        summary = str(error).partition("\n")[0]
        outcome = Failure(where, f"tracing raised {type(error).__name__}: {summary}", guards, error=error)
    finally:
        sizes.in_model = False
        sizes.collect_relations()
        # The program's fake tensors keep `sizes` alive, which must not keep this call's tensors and graphs.
        del sizes.call
    return outcome, sizes.could_be_looser


@contextmanager
def _sheltered(call: Call) -> Iterator[None]:
    """Keeps fake tensors out of the caller's saved-tensor hooks, autocast's cache and the real modules."""
    modules = [x for x in call.snapshot.leaves if isinstance(x, nn.Module)]
    state = [(table, dict(table)) for module in modules for table in (vars(module), vars(module)[BUFFERS])]
    training, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved)
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(training), unsaved:
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        # A closure over the real module can write to it, and the eager run that follows would write again.
        for table, before in state:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)


def _trace(
    front_ends: FrontEnds, module: nn.Module, args: Any, kwargs: Any, sizes: Sizes, device: torch.device, shadows: bool
) -> Trace:
    recorder = Recorder(sizes)
    clone = Clone(recorder, module, args, kwargs, device, front_ends.stand_in_for)
    patches = [*front_ends.patches(), *size_patches(shadows=shadows)]
    with tracing(recorder, patches), recorder.fake_mode, Operators(recorder), Calls(recorder):
        sizes.in_model = True
        result = clone.run()
        sizes.in_model = False
    if not Snapshot(module, args, kwargs).same_as(sizes.call.snapshot):
        raise Unsupported("the model changes its own state through a closure or a global", forward_line(module))

    frames = [frame for graph in clone.graphs for frame in graph._node_frames + graph._edge_frames]
    writes = {(frame.place, key): tensor for frame in frames for key, tensor in frame.writes.items()}
    leaves, tree = pytree.tree_flatten((result, writes, clone.assignments))
    graphs = {i: j for i, x in enumerate(leaves) for j, graph in enumerate(clone.graphs) if x is graph}
    for i, x in enumerate(leaves):
        if i not in graphs and not isinstance(x, _RESULT_TYPES):
            kind = "a graph of its own" if issubclass(type(x), Interface) else f"a {type(x).__name__}"
            raise Unsupported(f"the model returns {kind}", forward_line(module))
    recorder.finish([None if i in graphs else x for i, x in enumerate(leaves)])

    program = Program(recorder.graph, recorder.fake_mode, recorder.recipes)
    left = front_ends.finish(program, recorder)
    if not program.graphs:
        where, reason = left[0] if left else (forward_line(module), "it passes no message")
        raise Unsupported(reason, where, passes_no_message=not left)
    counts = [sizes.conditions.source(extent(value(graph).num_edges)) for graph in program.graphs if graph.users]
    deliver = _deliver_one if isinstance(result, Tensor) and len(leaves) == 1 else partial(_deliver, tree, graphs)
    return Trace(program, sizes.conditions, deliver, counts, left, sizes.exact)


def _deliver_one(call: Call, outputs: Sequence[Any]) -> Any:
    return outputs[0]


def _deliver(tree: Any, graphs: dict[int, int], call: Call, outputs: Sequence[Any]) -> Any:
    leaves = [call.snapshot.graphs[graphs[i]] if i in graphs else x for i, x in enumerate(outputs)]
    result, writes, assignments = pytree.tree_unflatten(leaves, tree)
    for (place, key), tensor in writes.items():
        if tensor is None:
            call.frame(*place).pop(key, None)
        else:
            call.frame(*place)[key] = tensor
    for (position, name), item in assignments.items():
        setattr(call.snapshot.leaves[position], name, item)
    return result
