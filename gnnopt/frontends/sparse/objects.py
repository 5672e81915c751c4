"""Lets the interpreter use sparse matrices. One from outside is read as ids and values; one that leaves is built."""

from types import GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import MISSING, Unsupported
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.operators import is_tensor_function
from gnnopt.compat.sparse import hides_its_gradient, parts_of
from gnnopt.frontends.sparse.matrix import COO, CSC, CSR, Matrix
from gnnopt.frontends.sparse.operators import CONSTRUCTORS, FIELDS, FUNCTIONS, require
from gnnopt.plan.terms import Term


def _built(layout: torch.layout, shape: Any, is_coalesced: bool, *parts: Any) -> Tensor:
    *stored, values = parts
    if layout is COO:
        return torch.sparse_coo_tensor(
            stored[0], values, shape, is_coalesced=is_coalesced or None, check_invariants=False
        )
    return torch.sparse_compressed_tensor(stored[0], stored[1], values, shape, layout=layout, check_invariants=False)


def _coalesced(matrix: Tensor) -> Tensor:
    with torch.enable_grad():
        return matrix.coalesce()


class SparseMatrices(FrontEnd):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._read: dict[tuple[int, Any], Matrix] = {}

    def type_of(self, x: Any) -> type | None:
        return Tensor if type(x) is Matrix else None

    def _is_sparse(self, x: Any) -> bool:
        """A tensor that is dense now gets a guard to that effect where it is used."""
        ref = self.tracer.outside(x)
        real = x if ref is None else ref.value
        return type(real) is Matrix or (type(real) in (Tensor, nn.Parameter) and real.layout in (COO, CSR, CSC))

    def to_host(self, x: Any) -> Any:
        require(type(x) is not Matrix)
        return MISSING

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = function.value if isinstance(function, Ref) else function
        if function is GetSetDescriptorType.__get__ and self._is_sparse(args[1]):
            if (name := getattr(args[0], "__name__", "")) in FIELDS:
                return self._run(FIELDS[name], args[1:2], {})
            require(name in ("__dict__", "__class__"))
        if function is setattr:
            require(type(args[0]) is not Matrix)
        if not is_tensor_function(target):
            return MISSING
        if rule := CONSTRUCTORS.get(target.__name__):
            args = self.tracer.recorder, *args
        elif any(map(self._is_sparse, (*args, *kwargs.values()))):
            require(rule := FUNCTIONS.get(target.__name__))
        else:
            return MISSING
        self.tracer.pin(function)
        return self._run(rule, args, kwargs)

    def _run(self, rule: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        require(self.tracer.reader.is_recording)
        matrices = {i: self._matrix(x) for i, x in enumerate(args) if self._is_sparse(x)}

        def run(*others: Any, **named: Any) -> Any:
            return rule(*(matrices.get(i, x) for i, x in enumerate(others)), **named)

        result = self.tracer.run(run, [None if i in matrices else x for i, x in enumerate(args)], kwargs)
        return next((args[i] for i, matrix in matrices.items() if matrix is result), result)

    def _matrix(self, x: Any) -> Matrix:
        if (ref := self.tracer.outside(x)) is None:
            return x
        if (key := (self.tracer.breaks, ref.key)) not in self._read:
            self._read[key] = self._from_outside(ref)
        return self._read[key]

    def _from_outside(self, ref: Ref) -> Matrix:
        tracer, reader = self.tracer, self.tracer.reader
        tracer.type_of(ref)
        layout = reader.expect("{0}.layout", ref)
        require(reader.expect("{0}.sparse_dim() == 2 == {0}.dim() - {0}.dense_dim()", ref))
        is_coalesced = layout is not COO or reader.expect("{0}.is_coalesced()", ref)
        has_gradient = reader.expect("{0}.requires_grad", ref)
        is_exposed = has_gradient and not reader.expect("{0}({1})", hides_its_gradient, ref)
        # Only a coalesced matrix's values have a gradient. Its raw ids must then not be handed out.
        whole = reader.read("{0}({1})", _coalesced, ref) if has_gradient and not is_coalesced else ref
        parts = reader.read("{0}({1})", parts_of, whole)
        *stored, values = (reader.read("{0}[{1}]", parts, i) for i in range(len(parts.value)))
        sizes = [
            tracer.sizes.count(reader.read("{0}.shape[{1}]", ref, i, path=f"the shape of {ref.path}")) for i in (0, 1)
        ]
        entries = tracer.sizes.count(reader.read("len({0})", values, path=f"the entries of {ref.path}"))
        tracer.inputs.rows[values.slot] = entries
        if layout is not COO:
            tracer.inputs.rows.update({stored[0].slot: sizes[layout is CSC] + 1, stored[1].slot: entries})
        for x in (*stored, values):
            x.varies = False
        matrix = tracer.run(Matrix, (tracer.recorder, layout, sizes, stored, values), {})
        matrix.is_coalesced, matrix.is_exposed, matrix.site = is_coalesced, is_exposed, None
        matrix.is_raw = whole is ref
        return matrix

    def plan(self, builder: Builder, x: Any) -> Term | None:
        if type(x) is not Matrix or self.tracer.outside(x) is not None:
            return None
        if x.is_used and x.values.requires_grad and x.site is not None and x.site.breaks == self.tracer.breaks:
            raise Unsupported("a sparse matrix whose gradient may be asked for is passed out", site=x.site)
        return builder.once(
            x, lambda: builder.call(_built, x.layout, tuple(x.shape), x.is_coalesced, *x.stored, x.values)
        )
