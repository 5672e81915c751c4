"""Writes a chain of contractions that meets one operand several times as a sparse polynomial in it.

    einsum("ijk,nkc,nci,ncj->nc", U, w, x, x)   ->   monomials = (x @ first) * (x @ second)       each i <= j once
                                                     ((monomials @ mixing) * (w @ weighing)) @ adding

All five matrices are coefficients, and mostly zero, so kernels write the products out and store none of them.
"""

import functools
import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gnnopt.capture.recorder import Recorder
from gnnopt.ir import ops
from gnnopt.ir.coefficients import Coefficients, is_coefficients
from gnnopt.ir.program import Node, Program, arguments, calls, has_effect, is_static, is_tensor, shape, value

aten = torch.ops.aten

_MAX_TERMS, _MAX_FACTORS = 16, 8
_MAX_WORK = 2**26
"""In the search for independent columns: rows times columns squared."""
_ROUNDINGS = 8
"""Coefficients that agree to this many of their own roundings are taken to be equal."""

Array = NDArray[Any]


class _Factor(NamedTuple):
    node: Node
    axes: tuple[int, ...]


Term = list[_Factor]
"""A product. The result's axes are numbered from zero, and any other is summed."""


def write_polynomials(program: Program, recorder: Recorder) -> None:
    chain: dict[Node, None] = {}
    for node in program.graph.nodes:
        if _is_link(node) and any(is_coefficients(x) or x in chain for x in node.all_input_nodes):
            chain[node] = None
    # The last link comes first, and takes in all those before it.
    for node in reversed(chain):
        if not node.users:
            program.graph.erase_node(node)
            continue
        terms = _expanded(node, chain) if program.rows(node) else []
        if terms and all(_suits(term, node) for term in terms) and any(map(_repeats, terms)):
            with program.replacing(node):
                writer = _Writer(program, recorder, node)
                total = functools.reduce(functools.partial(program.emit, aten.add.Tensor), map(writer.write, terms))
                node.replace_all_uses_with(total)
            program.note_rewrite("fuse", "a chain of contractions written as a sparse polynomial", node)
            program.graph.erase_node(node)
    if chain:
        program.prune()


def _is_link(node: Node) -> bool:
    if calls(node, aten.add.Tensor) and arguments(node)["alpha"] == 1:
        return not has_effect(node) and all(is_tensor(x) and shape(x) == shape(node) for x in node.args[:2])
    return calls(node, ops.contract) and not has_effect(node)


def _expanded(result: Node, chain: dict[Node, None]) -> list[Term]:
    """As a sum of products. There are none if they would be too many or too long."""
    rank = len(shape(result))
    fresh = itertools.count(rank)

    def terms_of(node: Node, axes: tuple[int, ...], depth: int) -> list[Term]:
        is_open = node in chain or (_is_link(node) and sum(axis >= rank for axis in axes) > 1)
        if not is_open or depth > _MAX_TERMS or (depth and len(node.users) > 1):
            return [[_Factor(node, axes)]]
        if calls(node, ops.contract):
            given, wanted = node.args[0].split("->")
            numbers = {name: next(fresh) for name in given} | dict(zip(wanted, axes, strict=True))
            named = zip(node.args[1:], given.split(","), strict=True)
            parts = [terms_of(x, tuple(numbers[name] for name in names), depth + 1) for x, names in named]
            choices = itertools.islice(itertools.product(*parts), _MAX_TERMS + 1)
            terms = [list(itertools.chain(*choice)) for choice in choices]
        else:
            parts = [terms_of(x, axes, depth + 1) for x in node.args[:2]]
            terms = [*parts[0], *parts[1]] if all(parts) else []
        return terms if len(terms) <= _MAX_TERMS and all(len(term) <= _MAX_FACTORS for term in terms) else []

    return terms_of(result, tuple(range(rank)), 0)


def _parted(term: Term) -> tuple[_Factor, list[_Factor]]:
    """The coefficients, and the other factors."""
    known, *others = sorted(term, key=lambda x: not is_coefficients(x.node))
    return known, others


def _suits(term: Term, result: Node) -> bool:
    """Whether each factor runs over one axis of the coefficients, and over axes of the result that those lack.

    The result's own axes of the coefficients must be its last.
    """
    known, others = _parted(term)
    own = [axis for axis in range(len(shape(result))) if axis not in known.axes]
    if not is_coefficients(known.node) or not own or own != list(range(len(own))):
        return False
    summed = [[axis for axis in x.axes if axis not in own] for x in others]
    wanted = sorted([axis] for axis in known.axes if axis >= len(shape(result)))
    if sorted(summed) != wanted or any(value(x.node).dtype != value(result).dtype for x in term):
        return False
    covered = {axis for x in others for axis in x.axes}
    rest = [size for x in others for axis, size in zip(x.axes, shape(x.node), strict=True) if axis]
    return covered >= set(own) and is_static(tuple(rest))


def _kind(x: _Factor, known: _Factor) -> _Factor:
    """The same for factors that differ only in the axis of the coefficients that they meet."""
    return _Factor(x.node, tuple(-1 if axis in known.axes else axis for axis in x.axes))


def _repeats(term: Term) -> bool:
    known, others = _parted(term)
    return len({_kind(x, known) for x in others}) < len(others)


def _one_each(rows: Array, count: int) -> Array:
    """The matrix that picks those of `count` numbers."""
    return (np.arange(count)[:, None] == rows).astype(float)


def _independent(matrix: Array, error: float) -> tuple[Array, Array]:
    """Its sparsest independent columns, and the matrix that makes all the columns of those."""
    basis, made = np.zeros((len(matrix), 0)), np.zeros((matrix.shape[1],) * 2)
    for k in np.argsort(np.count_nonzero(matrix, 0), kind="stable"):
        column, allowed = matrix[:, k], error * np.abs(matrix[:, k]).max()
        shares = np.linalg.lstsq(basis, column)[0]
        needed = np.abs(shares * basis).max(0) > allowed
        shares[needed], shares[~needed] = np.linalg.lstsq(basis[:, needed], column)[0], 0
        # Shares that cancel would lose digits that the column itself keeps.
        is_stable = np.abs(shares * basis).sum(1).max() <= _ROUNDINGS * np.abs(column).max()
        if is_stable and np.abs(basis @ shares - column).max() <= allowed:
            made[: len(shares), k] = shares
        else:
            made[len(shares), k], basis = 1, np.column_stack([basis, column])
    return basis, made[: basis.shape[1]]


class _Writer(NamedTuple):
    program: Program
    recorder: Recorder
    result: Node

    def write(self, term: Term) -> Node:
        known, others = _parted(term)
        emit, sizes = self.program.emit, shape(self.result)
        own = sum(axis not in known.axes for axis in range(len(sizes)))
        kinds = {next(axis for axis in x.axes if axis >= own): _kind(x, known) for x in others}
        ((repeated, _),) = Counter(kinds.values()).most_common(1)
        inner, outer = ([axis for axis in kinds if (kinds[axis] == repeated) == flag] for flag in (True, False))
        with self.recorder.for_real():
            numbers = known.node.target.tensor.numpy(force=True)
        numbers = numbers.transpose([known.axes.index(axis) for axis in (*range(own, len(sizes)), *inner, *outer)])
        count, lengths = math.prod(sizes[own:]), numbers.shape[len(sizes) - own :]
        error = _ROUNDINGS * float(np.finfo(numbers.dtype).eps)
        places, matrix = _symmetrised(numbers.reshape(count, *lengths[: len(inner)], -1), error)
        if len(outer) == 1 and matrix.any() and matrix.size * matrix.shape[1] <= _MAX_WORK:
            matrix, made = _independent(matrix, error)
            weighings = [made.T]
        else:
            columns = np.indices(shape_of := lengths[len(inner) :]).reshape(len(outer), matrix.shape[1])
            weighings = list(map(_one_each, columns, shape_of))

        # A sum of monomials for each number of the result and each column that it has any in.
        rows, ks = matrix.nonzero() if matrix.any() else np.zeros((2, 1), int)
        monomials, of_monomials = np.unique(places[rows, 1:], axis=0, return_inverse=True)
        sums, of_sums = np.unique(np.column_stack([places[rows, 0], ks]), axis=0, return_inverse=True)
        mixing = np.zeros((len(monomials), len(sums)))
        mixing[of_monomials.ravel(), of_sums.ravel()] = matrix[rows, ks]
        times, x = functools.partial(emit, aten.mul.Tensor), self._arranged(repeated, own)
        powers = [self._product(x, _one_each(picks, lengths[0])) for picks in monomials.T]
        total = self._product(functools.reduce(times, powers), mixing)
        for axis, weighing in zip(outer, weighings, strict=True):
            total = times(total, self._product(self._arranged(kinds[axis], own), weighing[:, sums[:, 1]]))
        total = self._product(total, _one_each(sums[:, 0], count).T)
        return emit(ops.reshape_rows, total, sizes[1:])

    def _arranged(self, x: _Factor, own: int) -> Node:
        """With the result's axes in order, of length one where it lacks them, and then the one that is summed."""
        node, order = x.node, [x.axes.index(axis) for axis in (*range(own), -1) if axis in x.axes]
        if order != sorted(order):
            node = self.program.emit(aten.permute.default, node, order)
        for axis in (axis for axis in range(own) if axis not in x.axes):
            node = self.program.emit(aten.unsqueeze.default, node, axis)
        return node

    def _product(self, x: Node, matrix: Array) -> Node:
        like = value(self.result)
        with self.recorder.for_real(), torch.inference_mode(False):
            tensor = torch.tensor(np.ascontiguousarray(matrix), dtype=like.dtype, device=like.device)
        stand_in = self.program.stand_in(matrix.shape, like.dtype, like.device)
        return self.program.emit(aten.matmul.default, x, self.program.emit_as(stand_in, Coefficients(tensor)))


def _symmetrised(numbers: Array, error: float) -> tuple[Array, Array]:
    """Coefficients [result, *powers, column] as a row for each (result, *sorted powers) that has any."""
    *axes, columns = found = numbers.nonzero()
    sorted_places = np.column_stack([axes[0], np.sort(np.column_stack(axes[1:]))])
    places, rows = np.unique(sorted_places, axis=0, return_inverse=True)
    matrix, bound = np.zeros((2, len(places), numbers.shape[-1]))
    np.add.at(matrix, (rows.ravel(), columns), numbers[found])
    np.add.at(bound, (rows.ravel(), columns), np.abs(numbers[found]))
    return places, np.where(np.abs(matrix) > error * bound, matrix, 0)
