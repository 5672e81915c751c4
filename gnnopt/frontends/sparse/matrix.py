"""A sparse matrix during a trace: dense ids and values, so that a product is a gather and a scatter like any other.

adjacency @ x   ->   zeros(rows, d).index_add(0, row, x[col] * values[:, None])
"""

import copy
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.interpreter.signals import Site, Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import assume
from gnnopt.ir import ids

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


class Matrix:
    """`stored` holds what torch would: the indices, or the offsets and the other axis's ids."""

    # The interpreter takes a tensor's own attributes from `__dict__`, so that stays empty.
    __slots__ = (
        "__dict__", "ends", "is_coalesced", "is_exposed", "is_raw", "is_used", "layout", "recorder", "site", "sizes",
        "stored", "values",
    )  # fmt: skip

    def __init__(
        self, recorder: Recorder, layout: torch.layout, sizes: Any, stored: tuple[Tensor, ...], values: Tensor
    ) -> None:
        assume(stored[-1].shape[-1] == values.shape[0])
        if layout is not COO:
            assume(stored[0].shape[0] == sizes[layout is CSC] + 1)
        self.recorder, self.layout, self.sizes, self.stored, self.values = (
            recorder,
            layout,
            tuple(sizes),
            stored,
            values,
        )
        self.is_coalesced = layout is not COO
        self.ends: tuple[Tensor, Tensor] | None = None
        self.is_exposed = False
        """Whether the caller would see a gradient for the entries that are not stored."""
        self.is_raw = True
        """Whether its entries are those that eager stores, and not their sums."""
        self.is_used = False
        self.site: Site | None = recorder.vm.site
        """The call that made it."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.sizes, *self.values.shape[1:]))

    def rows_and_columns(self) -> tuple[Tensor, Tensor]:
        """Of each entry, checked."""
        if self.ends is not None:
            return self.ends

        def checked(x: Tensor, axis: int) -> Tensor:
            name = f"a sparse matrix's {('row', 'column')[axis]} index"
            return self.recorder.call(ids.within, x.long(), self.sizes[axis], name)

        if self.layout is COO:
            return checked(self.stored[0][0], 0), checked(self.stored[0][1], 1)
        major = self.recorder.call(ids.members, self.stored[0], self.values.shape[0], "a sparse matrix's offsets")
        return (major, checked(self.stored[1], 1)) if self.layout is CSR else (checked(self.stored[1], 0), major)

    def with_values(self, values: Tensor) -> "Matrix":
        other = copy.copy(self)
        other.values, other.is_used, other.site, self.is_used = values, False, self.recorder.vm.site, True
        return other

    def with_entries(self, layout: torch.layout, rows: Tensor, columns: Tensor, values: Tensor) -> "Matrix":
        """They must be in the order that the layout needs."""
        other = self.with_values(values)
        other.layout, other.ends = layout, (rows, columns)
        if layout is COO:
            other.stored = (torch.stack([rows, columns]),)
        else:
            major, minor = (rows, columns) if layout is CSR else (columns, rows)
            bounds = torch.arange(self.sizes[layout is CSC] + 1, device=rows.device)
            dtype = self.stored[0].dtype
            other.stored = torch.searchsorted(major.contiguous(), bounds).to(dtype), minor.to(dtype)
        return other

    def transposed(self) -> "Matrix":
        other = self.with_values(self.values)
        other.sizes, other.ends = self.sizes[::-1], self.rows_and_columns()[::-1]
        if self.layout is COO:
            other.stored, other.is_coalesced = (self.stored[0].flip(0),), False
        else:
            other.layout = CSC if self.layout is CSR else CSR
        return other

    def coalesced(self) -> "Matrix":
        if self.is_coalesced:
            return self
        rows, columns = self.rows_and_columns()
        distinct = torch.unique(places := rows * self.sizes[1] + columns)
        start = self.values.new_zeros(distinct.shape[0], *self.values.shape[1:])
        values = start.index_add(0, torch.searchsorted(distinct, places), self.values)
        other = self.with_entries(COO, distinct // self.sizes[1], distinct % self.sizes[1], values)
        other.is_coalesced = other.is_raw = True
        return other

    def converted(self, layout: torch.layout) -> "Matrix":
        if layout is self.layout:
            return self
        if layout not in (COO, CSR, CSC):
            raise Unsupported("a sparse matrix is made of blocks")
        source = self.coalesced()
        entries = (*source.rows_and_columns(), source.values)
        if layout is not COO and CSC in (layout, self.layout):
            order = entries[layout is CSC].argsort(stable=True)
            entries = tuple(x.index_select(0, order) for x in entries)  # type: ignore[assignment]
        other = source.with_entries(layout, *entries)
        other.is_coalesced = layout is not COO or self.layout is CSR
        return other
