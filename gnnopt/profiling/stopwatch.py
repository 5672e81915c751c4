"""Times each step of the compiled programs, with the part of the backward pass that it causes."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.tensors import pytree
from gnnopt.ir.program import Node
from gnnopt.ir.runner import Runner
from gnnopt.profiling.steps import clock
from gnnopt.profiling.work import Work
from gnnopt.runtime.executable import Runnable

_UNCOMPILED = Work("uncompiled", "Python, and calls that are not compiled", "")
_AUTOGRAD = Work("autograd", "autograd's own work, such as adding gradients", "")


class Stopwatch:
    """Time goes to the innermost open account: a `Work`, a program with its node, or None for the stopwatch's own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runners = device, dict[Runnable, Runner]()

    def measure(self, step: Callable[[], object]) -> dict[Hashable, float]:
        self._times: dict[Hashable, float] = defaultdict(float)
        self._stack: list[Hashable] = [_UNCOMPILED]
        self._hooked: set[Any] = set()
        with contextlib.ExitStack() as self._hooks:
            self._last = clock(self._device)
            step()
            self._leave()
        self._hooked.clear()
        self._times.pop(None, None)
        return self._times

    def run(self, runnable: Runnable, inputs: list[Any]) -> Any:
        self._claim(_UNCOMPILED, inputs)
        # The runner's own time is nearly all the stopwatch's.
        self._enter(None)
        try:
            return self._runner(runnable)(inputs)
        finally:
            self._leave()

    def turn(self, outputs: list[Tensor]) -> None:
        self._claim(_UNCOMPILED, outputs)
        self._stack[0] = _AUTOGRAD

    def _runner(self, runnable: Runnable) -> Runner:
        if runnable not in self._runners:
            bodies = {x: partial(x.run, self._runner(body)) for x, body in runnable.bodies.items()}
            around = partial(self._call, runnable)
            self._runners[runnable] = Runner(runnable.program.graph, runnable.replacements | bodies, around)
        return self._runners[runnable]

    def _call(self, runnable: Runnable, node: Node, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._enter((runnable, node))
        try:
            result = function(*args, **kwargs)
        finally:
            self._leave()
        self._claim((runnable, node), result)
        return result

    def _claim(self, account: Hashable, made: Any) -> None:
        """Autograd's nodes behind these tensors that have no account yet, and any that those make in their turn."""

        def after(gradients: Any, incoming: Any) -> None:
            self._leave()
            self._claim(account, gradients)

        self._enter(None)
        waiting = [x.grad_fn for x in pytree.tree_leaves(made) if isinstance(x, Tensor)]
        while waiting:
            if (function := waiting.pop()) is not None and function not in self._hooked and function.next_functions:
                self._hooked.add(function)
                self._hooks.enter_context(function.register_prehook(lambda _: self._enter(account)))
                self._hooks.enter_context(function.register_hook(after))
                waiting += (x for x, _ in function.next_functions)
        self._leave()

    def _tick(self) -> None:
        before, self._last = self._last, clock(self._device)
        self._times[self._stack[-1]] += self._last - before

    def _enter(self, account: Hashable) -> None:
        self._tick()
        self._stack.append(account)

    def _leave(self) -> None:
        self._tick()
        self._stack.pop()
