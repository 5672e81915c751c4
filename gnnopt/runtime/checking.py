"""`check_every`: runs a call eagerly too, on a copy, and looks for the first module whose result differs."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from gnnopt.compat.state import has_saved_tensor_hooks, is_autocast_on
from gnnopt.compat.tensors import pytree
from gnnopt.errors import hide_fallbacks
from gnnopt.graph.graph import Graph
from gnnopt.graph.kinds import is_graph
from gnnopt.runtime import messages
from gnnopt.runtime.options import Options
from gnnopt.runtime.spare import Copier, generators_restored

if TYPE_CHECKING:
    from gnnopt.runtime.compiler import Compiler

_TOLERANCES = {8: 1e-7, 4: 1e-3}
"""Of the difference's norm over eager's, by the bytes in a number."""
_HALF_TOLERANCE = 5e-2
_GRADIENT_SLACK = 10
"""A rounding that crosses a ReLU's kink changes a gradient by much more than a result."""

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class _Outcome(NamedTuple):
    result: Any
    gradient: Tensor | None
    """Of all weights and inputs, in one row."""


class Checker:
    def __init__(self, options: Options, make_compiler: Callable[[Options], "Compiler"]) -> None:
        self._every, self._calls = options.check_every or 1, itertools.count(1)
        self._options, self._make_compiler = dataclasses.replace(options, check_every=None, strict=False), make_compiler
        self._for_gradients = make_compiler(self._options)
        """Backward runs hooks and changes state, so it too is run on a copy."""
        self._in_torch = make_compiler(dataclasses.replace(self._options, backend="reference", passes=()))

    def is_due(self) -> bool:
        number = next(self._calls)
        return number == 1 or number % self._every == 0

    def run(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, copier = (function, args, kwargs), Copier(tensors=True)
        again, has_no_eager = copier(call), _dgl_refuses(call, copier)
        expected = _on_a_copy(call, self._in_torch if has_no_eager else None)
        found = _on_a_copy(call, self._for_gradients) if expected.gradient is not None else None
        result = run(function, args, kwargs)
        if problem := difference(result, expected.result):
            culprit = None
            if isinstance(getattr(function, "__self__", None), nn.Module) and not has_no_eager:
                with _aside(copier):
                    culprit = self._first_that_differs(*again)
            name, problem = culprit or (messages.name_of(function), problem)
            raise RuntimeError(f"check_every: compiled and eager results first differ in {name}: {problem}")
        if found and (problem := difference(found.gradient, expected.gradient, _GRADIENT_SLACK)):
            name = messages.name_of(function)
            raise RuntimeError(f"check_every: compiled and eager gradients differ in {name}: {problem}")
        return result

    def _first_that_differs(self, function: Any, args: Any, kwargs: Any) -> tuple[str, str] | None:
        """Each child is compiled by itself, and given what it got in an eager run."""
        names = {child: name for name, child in function.__self__.named_modules() if name}
        found: list[tuple[str, str]] = []

        def compared(child: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not found:
                with generators_restored():
                    copies = Copier(tensors=True)((pristine[child].forward, args, kwargs))
                    ours = self._make_compiler(self._options).run(*copies, eager_masks=True)
            theirs = forward(*args, **kwargs)
            if not found and (problem := difference(ours, theirs)):
                found.append((f"the module {names[child]!r} ({type(child).__name__})", problem))
            return theirs

        copier = Copier(tensors=True)
        pristine = {child: copier(child) for child in names}
        for child in names:
            vars(child)["forward"] = partial(compared, child, child.forward)
        function(*args, **kwargs)
        return found[0] if found else None


@contextlib.contextmanager
def _aside(copier: Copier) -> Iterator[None]:
    with generators_restored(), copier.surroundings(), warnings.catch_warnings():
        hide_fallbacks()
        yield


def _dgl_refuses(call: Any, copier: Copier) -> bool:
    """A graph on the CPU with features on a GPU, which is all that DGL's wheel for the CPU can have."""
    graphs = [x for x in pytree.tree_leaves(call) if is_graph(x) and not isinstance(x, Graph)]
    return any(x.device.type == "cpu" for x in graphs) and not all(x.is_cpu for x, _ in copier.pairs(Tensor))


def _on_a_copy(call: Any, compiler: "Compiler | None") -> _Outcome:
    """Outside `no_grad`, with the gradient of a random sum of its results."""
    function, args, kwargs = (copier := Copier(tensors=True))(call)
    with _aside(copier), contextlib.ExitStack() as stack:
        if compiler:
            compiler.originals = {id(made): x for x, made in copier.pairs(nn.Module)}
            stack.callback(compiler.originals.clear)
        result = compiler.run(function, args, kwargs, eager_masks=True) if compiler else function(*args, **kwargs)
        leaves = [x for _, x in copier.pairs(Tensor) if x.requires_grad and x.is_leaf and x.layout is torch.strided]
        outputs = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.grad_fn and not x.is_sparse]
        if not leaves or not outputs or not torch.is_grad_enabled() or has_saved_tensor_hooks():
            return _Outcome(result, None)
        seeds = torch.Generator().manual_seed(0)
        try:
            weights = [torch.randn(x.shape, generator=seeds).to(x) for x in outputs]
            found = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
        except RuntimeError:
            if compiler:
                raise
            return _Outcome(result, None)  # The model has no backward pass, and its user may want none.
        return _Outcome(result, torch.cat([x.to_dense().flatten().cpu() for x in found]))


def difference(ours: Any, theirs: Any, slack: float = 1) -> str | None:
    mine, expected = ([x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)] for result in (ours, theirs))
    if [(x.shape, x.dtype) for x in mine] != [(x.shape, x.dtype) for x in expected]:
        return "the results have other shapes or types"
    for a, b in zip(mine, expected, strict=True):
        if not b.is_floating_point() or b.layout != torch.strided:
            if b.layout == torch.strided and not torch.equal(a, b):
                return f"a result of type {b.dtype} is not equal"
            continue
        tolerance = _HALF_TOLERANCE if is_autocast_on() else _TOLERANCES.get(b.element_size(), _HALF_TOLERANCE)
        tolerance *= slack
        a, b = a.detach().double(), b.detach().double()
        gap = float((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).norm())
        if not gap <= tolerance * (scale := float(b.nan_to_num(0, 0, 0).norm())) + tolerance**2:
            return f"by {gap / (scale or 1):.1e} of the result's norm, where {tolerance:.0e} is allowed"
    return None
