"""`check_every`: runs a call eagerly too, on a copy, and looks for the first module whose result differs."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.compat.state import is_autocast_on
from gnnopt.compat.tensors import pytree
from gnnopt.errors import FallbackWarning
from gnnopt.runtime import messages
from gnnopt.runtime.options import Options
from gnnopt.runtime.spare import Copier, generators_restored

_TOLERANCES = {8: 1e-7, 4: 1e-3}
"""Of the difference's norm over eager's, by the bytes in a number."""
_HALF_TOLERANCE = 5e-2

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Checker:
    def __init__(self, options: Options, make_run: Callable[[Options], Run]) -> None:
        self._every, self._calls = options.check_every or 1, itertools.count(1)
        self._options, self._make_run = dataclasses.replace(options, check_every=None, strict=False), make_run

    def is_due(self) -> bool:
        number = next(self._calls)
        return number == 1 or number % self._every == 0

    def run(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = getattr(function, "__self__", None)
        spare, again = (Copier(tensors=True)((function, args, kwargs)) for _ in range(2))
        with generators_restored():
            expected = spare[0](*spare[1], **spare[2])
        result = run(function, args, kwargs)
        if problem := difference(result, expected):
            with generators_restored(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FallbackWarning)
                culprit = self._first_that_differs(*again) if isinstance(owner, nn.Module) else None
            name, problem = culprit or (messages.name_of(function), problem)
            raise RuntimeError(f"check_every: compiled and eager results first differ in {name}: {problem}")
        return result

    def _first_that_differs(self, function: Any, args: Any, kwargs: Any) -> tuple[str, str] | None:
        """Each child is compiled by itself, and given what it got in an eager run."""
        names = {child: name for name, child in function.__self__.named_modules() if name}
        found: list[tuple[str, str]] = []

        def compared(child: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not found:
                with generators_restored():
                    copies = Copier(tensors=True)((pristine[child].forward, args, kwargs))
                    ours = self._make_run(self._options)(*copies)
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


def difference(ours: Any, theirs: Any) -> str | None:
    mine, expected = ([x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)] for result in (ours, theirs))
    if [(x.shape, x.dtype) for x in mine] != [(x.shape, x.dtype) for x in expected]:
        return "the results have other shapes or types"
    for a, b in zip(mine, expected, strict=True):
        if not b.is_floating_point() or b.layout != torch.strided:
            if b.layout == torch.strided and not torch.equal(a, b):
                return f"a result of type {b.dtype} is not equal"
            continue
        tolerance = _HALF_TOLERANCE if is_autocast_on() else _TOLERANCES.get(b.element_size(), _HALF_TOLERANCE)
        a, b = a.detach().double(), b.detach().double()
        gap = float((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).norm())
        if not gap <= tolerance * (scale := float(b.nan_to_num(0, 0, 0).norm())) + tolerance**2:
            return f"by {gap / (scale or 1):.1e} of the result's norm, where {tolerance:.0e} is allowed"
    return None
