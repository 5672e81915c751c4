"""A function of one number, a few keys and frozen weights, as a table of polynomials. `passes/splines.py` finds it.

    cells, t, table = tabulated(spline, distance, [element, other_element], [W1, W2])
    polynomial(table[cells], t)        # Equals mlp(basis(distance, element, other_element)).

The table grows as it is used, so no range need be known. An interval is halved until its polynomial matches the
function. The intervals that are halved first are fixed, so a number's polynomial does not depend on earlier calls.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gnnopt.compat.state import without_dispatch_modes
from gnnopt.ir.fitting import degree_for, fit
from gnnopt.ir.gradients import is_wanted
from gnnopt.ir.ops import Unsuited
from gnnopt.ir.runner import Runner
from gnnopt.log import logger

KEY_BITS = 62
MAX_BYTES = 2**27
"""A larger table is read from memory no faster than the function is computed."""

Ints = NDArray[np.int64]
# A place is one integer: the number of its set of keys, and below that the argument in fixed point.
_UNIT, _NUMBER_BITS, _LIMIT = 2**24, 40, 2**14
_ZERO = 2 ** (_NUMBER_BITS - 1)
_FEW, _MOST_HALVINGS, _MOST = 3, 9, 2**14
_POSITIVE = np.concatenate([np.arange(16) / 16, *(2**i * (1 + np.arange(16) / 16) for i in range(14)), [_LIMIT]])
_FIRST = _ZERO + (np.concatenate([-_POSITIVE[:0:-1], _POSITIVE]) * _UNIT).astype(np.int64)
"""The ends of the first intervals: sixteen up to one, and as many in each doubling."""
_NUMBERS_AT_ONCE = 2**16
_FREE_REBUILDS, _ROWS_FOR_A_FIT = 3, 256


class NoTable(Unsuited):
    """The function itself must run."""


def _refuse(reason: str) -> NoReturn:
    logger.info("a function is computed, and not looked up: %s", reason)
    raise NoTable


@dataclass
class _Cells:
    """What is known under one set of weights. Arrays are replaced and never edited, since backward may hold them."""

    weights: list[Tensor]
    codes: Ints = field(default_factory=lambda: np.array([-1]))
    """Each set of keys that has come, as one integer."""
    starts: Ints = field(default_factory=lambda: np.array([-1]))
    ends: Ints = field(default_factory=lambda: np.array([-1]))
    """In order, after one that holds nothing. The tables have a row for each of the others."""
    tables: list[Tensor] = field(default_factory=list)
    verdicts: dict[tuple[int, int], bool] = field(default_factory=dict)
    served: int = 0
    idle: int = 0
    """The rows to wait for before fitting, since weights that keep changing would never repay it."""
    is_full: bool = False

    def places(self, codes: Ints, numbers: Ints) -> Ints:
        order = self.codes.argsort()
        found = order[self.codes[order].searchsorted(codes, "right") - 1]
        if (is_new := self.codes[found] != codes).any():
            self.codes = np.append(self.codes, np.unique(codes[is_new]))
            return self.places(codes, numbers)
        return (found << _NUMBER_BITS) + numbers

    def find(self, places: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        found = self.starts.searchsorted(places, "right") - 1
        return found, places >= self.ends[found]


@dataclass(eq=False)
class Spline:
    function: Runner
    """From the numbers, their keys and the weights to results of these widths."""
    widths: list[int]
    key_bits: list[int]
    tolerance: float

    def __post_init__(self) -> None:
        self.function = Runner(self.function.graph)  # With torch's own operators, which take any type.
        self._lock, self._rebuilds = threading.Lock(), 0
        self._cells: _Cells | None = None

    def locate(self, x: Tensor, keys: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Each number's row, the centre and the radius of its interval, and the tables."""
        codes, numbers = self._integers(x, keys)
        with self._lock, torch.inference_mode(False), torch.no_grad(), without_dispatch_modes():
            cells = self._cells_for(weights)
            cells.served += len(x)
            if cells.is_full or cells.served < cells.idle:
                _refuse("its table would be too large" if cells.is_full else "its weights keep changing")
            found, missed = cells.find(places := cells.places(codes, numbers))
            if missed.any():
                with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda y: y):
                    self._extend(cells, np.unique(places[missed]), x.dtype, [key.dtype for key in keys])
                found, missed = cells.find(places)
            if missed.any() or not len(places):
                _refuse("no polynomial fits it at some argument")
            centres, radii = (y.to(x.dtype) for y in _middles(cells.starts, cells.ends))
            index = torch.from_numpy(found)
            return [index - 1, centres.index_select(0, index), radii.index_select(0, index), *cells.tables]

    def _integers(self, x: Tensor, keys: Sequence[Tensor]) -> tuple[Ints, Ints]:
        numbers, code = x.numpy(force=True), np.zeros(len(x), np.int64)
        if not (np.abs(numbers) < _LIMIT).all():
            _refuse("an argument is out of range")
        for key, bits in zip(keys, self.key_bits, strict=True):
            if ((column := key.numpy(force=True).astype(np.int64)) >> bits).any():
                _refuse("a key is out of range")
            code = code << bits | column
        return code, _ZERO + np.floor(numbers * _UNIT).astype(np.int64)

    def _cells_for(self, weights: Sequence[Tensor]) -> _Cells:
        """Contents are compared, since an edit through `.data` leaves a tensor's version as it was."""
        if (old := self._cells) and all(map(torch.equal, old.weights, weights)):
            return old
        self._cells = cells = _Cells([x.detach().clone() for x in weights])
        if old and old.served < (cost := max(len(old.verdicts) * _ROWS_FOR_A_FIT, old.idle)):
            self._rebuilds += 1
            cells.idle = cost * (self._rebuilds > _FREE_REBUILDS)
        return cells

    def _extend(self, cells: _Cells, places: Ints, dtype: torch.dtype, key_types: list[torch.dtype]) -> None:
        """`places` are in order. An interval that holds none of them is given up after a few halvings."""
        most = min(MAX_BYTES // (sum(self.widths) * (degree_for(dtype, self.tolerance) + 1) * dtype.itemsize), _MOST)
        pending, verdicts, step = _round(places, most), dict(cells.verdicts), _NUMBERS_AT_ONCE // sum(self.widths) + 1
        fitted: list[tuple[Ints, list[Tensor]]] = []
        for depth in range(_MOST_HALVINGS + 1):
            fresh = np.array([x for x in pending if x not in verdicts], np.int64).reshape(-1, 2)
            if max(sum(verdicts.values()), len(verdicts) // 4) + len(fresh) > most:
                cells.is_full, cells.tables = True, []
                _refuse("its table would be too large")
            for part in (fresh[i : i + step] for i in range(0, len(fresh), step)):
                function = partial(self._evaluate, cells.weights, cells.codes[part[:, 0] >> _NUMBER_BITS], key_types)
                tables, holds = fit(function, *_middles(*part.T), dtype, self.tolerance)
                verdicts.update(zip(map(tuple, part.tolist()), holds.tolist(), strict=True))
                fitted.append((part[holds.numpy()], [x[holds] for x in tables]))
            failed = [x for x in pending if not verdicts[x] and (depth < _FEW or np.ptp(places.searchsorted(x)))]
            pending = [half for a, b in failed for half in ((a, (a + b) // 2), ((a + b) // 2, b))]
        if fitted:
            known = np.concatenate([np.stack([cells.starts, cells.ends], 1)[1:], *(x for x, _ in fitted)])
            order, parts = known[:, 0].argsort(), [cells.tables] * bool(cells.tables) + [x for _, x in fitted]
            cells.tables = [torch.cat(x)[torch.from_numpy(order)] for x in zip(*parts, strict=True)]
            cells.starts, cells.ends = (np.append(-1, x) for x in known[order].T)
            logger.info("a table has grown to %d intervals", len(known))
        cells.verdicts = verdicts

    def _evaluate(self, weights: list[Tensor], codes: Ints, key_types: list[torch.dtype], x: Tensor) -> list[Tensor]:
        code, keys = torch.from_numpy(codes).repeat_interleave(len(x) // len(codes)), list[Tensor]()
        for bits, dtype in zip(self.key_bits[::-1], key_types[::-1], strict=True):
            keys.insert(0, (code % 2**bits).to(dtype))
            code = code >> bits
        return self.function([x, *keys, *(y.to(x.dtype) if y.is_floating_point() else y for y in weights)])


def _round(places: Ints, most: int) -> list[tuple[int, int]]:
    """The first intervals over their span under each key, and an eighth more, which later calls are likely to reach."""
    found: list[tuple[int, int]] = []
    for group in np.split(places, np.flatnonzero(np.diff(places >> _NUMBER_BITS))[: most + 1] + 1):
        low, high = group[[0, -1]]
        ends, margin = _FIRST + (low >> _NUMBER_BITS << _NUMBER_BITS), (high - low) // 8
        first, last = ends.searchsorted([low - margin, high + margin], "right")
        found += itertools.pairwise(ends[max(first - 1, 0) : last + 1].tolist())
    return found


def _middles(starts: Ints, ends: Ints) -> tuple[Tensor, Tensor]:
    radii = (ends - starts) / (2 * _UNIT)
    return torch.from_numpy((starts % 2**_NUMBER_BITS - _ZERO) / _UNIT + radii), torch.from_numpy(radii)


class _Within(torch.autograd.Function):
    """Where a number lies in its interval, from -1 to 1. It takes the weights only to refuse their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centres: Tensor, radii: Tensor, is_exact: bool, *weights: Tensor) -> Tensor:
        ctx.radii, ctx.is_exact = radii, is_exact
        return ((x - centres) / radii).unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        edges = [edge for edge in ctx.next_functions[3:] if edge[0] is not None]
        if any(map(is_wanted, edges)) or (ctx.is_exact and torch.is_grad_enabled()):
            raise RuntimeError(
                "Trying to backward through the graph a second time: the model took a gradient itself, and did not "
                "pass retain_graph=True or create_graph=True."
            )
        return gradient.squeeze(1) / ctx.radii, *[None] * (len(ctx.needs_input_grad) - 1)


def tabulated(spline: Spline, x: Tensor, keys: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    rows, centres, radii, *tables = spline.locate(x, keys, weights)
    return [rows, _Within.apply(x, centres, radii, not spline.tolerance, *weights), *tables]


def polynomial(coefficients: Tensor, t: Tensor, width: int) -> Tensor:
    """A row holds the constant terms, then those of t, and so on."""
    total, *lower = reversed(coefficients.split(width, 1))
    for part in lower:
        total = total * t + part
    return total
