"""Triton's integer kernels on probation. Each has its trial on a few rows of its first operands."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure
from gnnopt.quant.codes import Codes, Epilogue, lay_out
from gnnopt.quant.reference import Integers
from gnnopt.quant.triton.integer import TritonIntegers
from gnnopt.runtime import trial
from gnnopt.runtime.probation import Probation

_SHARED = ("of_columns", "bias", "ranges")
"""The tensors of an epilogue that have no rows."""


class _Plain(Integers):
    def linear(self, x: Codes, weights: Codes, epilogue: Epilogue) -> Tensor | Codes:
        return super().linear(x, self.prepare(weights), epilogue)


class TriedIntegers(Integers):
    def __init__(self, device: torch.device) -> None:
        self._kernels, self._plain, self._device = TritonIntegers(), _Plain(), device
        self._probations: dict[Any, Probation] = {}

    def prepare(self, weights: Codes) -> Codes:
        return self._kernels.prepare(weights)

    def tables(self, graph: Structure, side: Side, device: torch.device) -> tuple[Any, list[Tensor]]:
        return self._kernels.tables(graph, side, device)

    def quantise(self, x: Tensor, epilogue: Epilogue) -> Tensor | Codes:
        return self._run("quantise", (x, epilogue), len(x), lambda: (x[_picked(x)], _few_rows(epilogue)))

    def linear(self, x: Codes, weights: Codes, epilogue: Epilogue) -> Tensor | Codes:
        args = x, weights, epilogue
        return self._run("linear", args, x.shape[0], lambda: (_few_codes(x), weights, _few_rows(epilogue)))

    def aggregate(self, x: Codes, graph: Structure, side: Side, epilogue: Epilogue) -> Tensor | Codes:
        def small() -> tuple[Any, ...]:
            degree = (edges := trial.small_graph()).degree(side, torch.float32, self._device)
            return _few_codes(x), edges, side, _few_rows(epilogue)._replace(degree=degree)

        return self._run("aggregate", (x, graph, side, epilogue), x.shape[0] * epilogue.shape[0], small)

    def bit_product(self, a: Tensor, b: Tensor) -> Tensor:
        """The kernel is built for the rows of `b`, so they all stay."""
        return self._run(
            "bit_product", (a, b), a.shape[1], lambda: (a[:, _picked(a[0])[:9]], b), b.shape[1], len(a), len(b)
        )

    def _run(self, name: str, args: Any, rows: int, small: Callable[[], Any], *more: int) -> Any:
        kernel, plain = getattr(self._kernels, name), getattr(self._plain, name)
        key = name, *more, *map(_form, args)
        probation = self._probations.get(key) or self._probations.setdefault(key, Probation(self._device))

        def checked(*args: Any) -> Any:
            if rows:
                probation.check((), lambda: key, lambda: _equal(kernel(*(few := small())), plain(*few)))
            return kernel(*args)

        return probation.run(checked, plain, *args)


tried_on = functools.cache(TriedIntegers)


def _form(x: Any) -> Any:
    """What a kernel is built for."""
    if isinstance(x, Codes | Epilogue):
        return x.shape[1], *(y if isinstance(y, int | str) else y is None for y in x)
    return None


def _picked(x: Any) -> Tensor:
    return torch.randint(x.shape[0], (trial.NODES,), generator=torch.Generator().manual_seed(0))


def _few_codes(x: Codes) -> Codes:
    rows = _picked(x)
    fields = {name: y[rows] for name, y in x._asdict().items() if isinstance(y, Tensor) and y.dim() == 1}
    statistics = x.statistics[:, rows] if len(x.statistics) == 3 else x.statistics
    data = lay_out(x.unsigned()[rows], x.layout, x.bits)
    return x._replace(**fields, data=data, shape=(len(rows), x.shape[1]), statistics=statistics)  # type: ignore[arg-type]


def _few_rows(epilogue: Epilogue) -> Epilogue:
    rows = _picked(epilogue)
    fields: dict[str, Any] = {
        name: x[:, rows] if name == "of_rows" else x[rows]
        for name, x in epilogue._asdict().items()
        if isinstance(x, Tensor) and name not in _SHARED
    }
    return epilogue._replace(**fields, shape=(len(rows), epilogue.shape[1]))


def _equal(ours: Tensor | Codes, theirs: Tensor | Codes) -> bool:
    if isinstance(ours, Codes) and isinstance(theirs, Codes):
        return _equal(ours.unsigned(), theirs.unsigned()) and _equal(ours.statistics, theirs.statistics)
    assert isinstance(ours, Tensor) and isinstance(theirs, Tensor)
    return torch.allclose(ours, theirs, 1e-5, 0, equal_nan=True) if ours.is_floating_point() else ours.equal(theirs)
