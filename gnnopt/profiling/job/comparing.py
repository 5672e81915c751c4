"""`--compare`: times a few of the job's calls, and the same calls made eagerly on a copy just before."""

import contextlib
import io
import warnings
from collections import Counter
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.compat.modules import has_global_hooks
from gnnopt.compat.state import has_saved_tensor_hooks, is_traced, is_transforming
from gnnopt.compat.tensors import pytree
from gnnopt.compat.training import is_in_backward, next_node_number, nodes_since
from gnnopt.profiling.job.tally import COMPARING, COMPILING, Row, tally
from gnnopt.runtime.proxies import Run
from gnnopt.runtime.spare import Copier, generators_restored

_calls: Counter[tuple[Row, str]] = Counter()
_DUE = frozenset((2, 3, 4, *(4**power for power in range(2, 16))))
"""Of a row's calls in each mode. They are chosen by count, so that all ranks choose the same."""


def compared(row: Row, module: nn.Module, run: Run) -> Run:
    """What to call in place of `run`."""
    if has_global_hooks():
        row.not_compared = "a hook on all modules would see the copy"
    if row.not_compared or has_saved_tensor_hooks() or is_in_backward() or is_traced() or is_transforming():
        return run
    _calls[row, (mode := "training" if module.training and torch.is_grad_enabled() else "evaluation")] += 1
    return partial(_compare, row, mode, run) if _calls[row, mode] in _DUE else run


def _compare(row: Row, mode: str, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before, eager = (clock := tally.clock).switch(COMPARING), None
    try:
        eager = _eagerly((function, args, kwargs))
    except Exception as error:
        row.not_compared = f"its copy raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        clock.resume(before)
    compiling, first_node, start = clock.seconds[COMPILING], next_node_number(), _now()
    result = run(function, args, kwargs)
    if eager and clock.seconds[COMPILING] == compiling:
        row.samples.setdefault(mode, []).append(sample := [*eager, _now() - start, 0.0])
        for node in nodes_since(first_node, _differentiable(result)):
            _time_backward(node, sample)
    return result


def _time_backward(node: Any, sample: list[float]) -> None:
    """The job's own backward pass, and only this call's part of it."""
    start = 0.0

    def begin(*_: Any) -> None:
        nonlocal start
        start = _now() - tally.clock.seconds[COMPILING]

    def end(*_: Any) -> None:
        sample[-1] += _now() - tally.clock.seconds[COMPILING] - start

    node.register_prehook(begin)
    node.register_hook(end)


def _eagerly(call: Any) -> tuple[float, float]:
    """The seconds of forward and of backward."""
    function, args, kwargs = (copier := Copier(tensors=True))(call)
    with (
        generators_restored(),
        copier.surroundings(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        start = _now()
        outputs = _differentiable(function(*args, **kwargs))
        forward = _now() - start
        leaves = [x for _, x in copier.pairs(Tensor) if x.requires_grad and x.is_leaf]
        copies = {id(made) for x, made in copier.pairs(Tensor) if made is not x}
        if not outputs or not (leaves := [x for x in leaves if id(x) in copies]):
            return forward, 0.0
        seeds, start = list(map(torch.ones_like, outputs)), _now()
        # Whatever the copy shares with the job must keep what it has saved.
        torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
        return forward, _now() - start


def _differentiable(result: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.grad_fn]


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()
