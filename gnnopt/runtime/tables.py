"""What is known of a region, kept on disk: its derivatives' arguments, and each one's launches and libraries.

So equal regions, in one model or in two processes, are differentiated, scheduled and printed once.
"""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from gnnopt import disk
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.kernels.sequence import RECORDS
from gnnopt.plan.decoding import Decoder
from gnnopt.plan.encoding import Encoder, Form, fields_of
from gnnopt.runtime.backends import Backend


class _Encoder(Encoder):
    records = {kind: name for name, kind in RECORDS.items()}  # noqa: RUF012

    def form(self, x: Any) -> Any:
        if type(x) is V.Value:
            return Form(
                "value", x.op.value, list(x.args), x.domain.value, list(x.shape), x.kind, x.attr, is_shared=True
            )
        return Form("domain", x.value) if type(x) is Domain else super().form(x)


_KINDS = RECORDS | {
    "domain": Domain,
    "value": lambda op, args, domain, shape, *rest: V.make(V.Op(op), args, Domain(domain), tuple(shape), *rest),
}


def _text(x: Any) -> str:
    return _Encoder().document("", x).decode()


def _object(text: str) -> Any:
    return Decoder({"": text.encode()}, _KINDS, {}).document("")


def document_of(region: Region) -> str:
    inputs, outputs, dtype, bipartite, _, policy, resident, *types = fields_of(region)
    fields = [inputs, outputs, dtype, bipartite, [policy.__module__, policy.__name__], [x in resident for x in inputs]]
    # Values come first and in order, so that nothing nests as deep as the region is long.
    return _text([V.walk(outputs), *fields, *types])


def region_in(document: str) -> Region:
    _, inputs, outputs, dtype, bipartite, (module, name), is_resident, *types = _object(document)
    resident = {x for x, flag in zip(inputs, is_resident, strict=True) if flag}
    return Region(
        inputs, outputs, dtype, bipartite, None, getattr(importlib.import_module(module), name), resident, *types
    )


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, json.loads(disk.read(path) or "{}")


class Table:
    """One row of a region's file."""

    def __init__(self, file: _File | None, name: str = "") -> None:
        self._file, self._name = file, name

    def below(self, step: object) -> "Table":
        return Table(self._file, f"{self._name}/{step}") if self._file else self

    def get(self, make: Callable[[], Any]) -> Any:
        if (file := self._file) is None:
            return make()
        if self._name in file.rows:
            return _object(file.rows[self._name])
        file.rows[self._name] = _text(made := make())
        disk.write(file.path, json.dumps(dict(file.rows)).encode())
        return made


NONE = Table(None)
_files: WeakValueDictionary[Path, _File] = WeakValueDictionary()


def table_for(document: str, backend: Backend) -> Table:
    """Triton's kernels have none: tuning them needs the printer."""
    if backend.toolchain is None:
        return NONE
    key = disk.key_for(f"{disk.version()} {backend.toolchain.fingerprint} {document}".encode())
    path = disk.cache_directory() / f"{key}{disk.PLAN}"
    return Table(_files.get(path) or _files.setdefault(path, _File(path)))
