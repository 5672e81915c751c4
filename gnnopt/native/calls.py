"""Calls the machine from Python."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.compat.operators import c_interface
from gnnopt.graph.structure import Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import load_libraries, source_for
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.native.assembly import assemble, machine_source, reals_source
from gnnopt.native.steps import CODES, MAX_RANK, TORCH, Symbol, Var

_WORDS = 4 + 2 * MAX_RANK
"""In a `tensor_t`."""
_REALS = {"32": torch.float32, "64": torch.float64}
_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p


def source_of(name: str, toolchain: Toolchain) -> str:
    """Of the library that a `Symbol` names."""
    if name in ("machine", "edges"):
        return machine_source("python.c") if name == "machine" else edges.source()
    kind, bits = name[:-2], name[-2:]
    is_reals = kind == "reals"
    return (
        reals_source(int(bits), toolchain.vector_bytes)
        if is_reals
        else source_for(f"{kind}.c", toolchain, _REALS[bits])
    )


@functools.cache
def _library(name: str, toolchain: Toolchain) -> ctypes.CDLL:
    (library,) = load_libraries(toolchain, [source_of(name, toolchain)])
    if name == "machine":
        library.run.argtypes = [_ADDRESS] * 3 + [_WORD, _ADDRESS, _WORD, _WORD, _ADDRESS, _ADDRESS]
        library.fetch.argtypes = [_WORD, _ADDRESS, _WORD, _WORD, _ADDRESS]
        library.forget.argtypes = [_ADDRESS, _WORD]
    return library


@functools.cache
def _torchs_routines() -> Any:
    def routine(name: str) -> Any:
        return getattr(c_interface(), f"aoti_torch_{name}")

    names = "create_tensor_from_blob", "cpu_sort", "get_data_ptr", "delete_tensor_object"
    words: list[Any] = [ctypes.cast(routine(name), _ADDRESS).value for name in names]
    words += [routine(str(dtype).replace("torch.", "dtype_"))() for dtype in CODES] + [routine("device_type_cpu")()]
    return (_WORD * len(words))(*words)


class Held:
    """Tensors in the machine's memory, which goes when this does."""

    def __init__(self, machine: ctypes.CDLL, count: int) -> None:
        self._machine, self.count, self.words = machine, count, (_WORD * (_WORDS * count))()

    def __del__(self) -> None:
        self._machine.forget(self.words, self.count)

    def address(self, position: int) -> int:
        return ctypes.addressof(self.words) + 8 * _WORDS * position

    def copied(
        self, first: int, kinds: Sequence[Var], into: Sequence[Tensor] = (), *, consumes: bool = True
    ) -> list[Tensor]:
        """As new tensors. Those that follow go `into` tensors of their shapes."""
        words, starts = self.words, range(_WORDS * first + 4, len(self.words), _WORDS)
        made = [
            torch.empty(words[i : i + x.rank], dtype=x.dtype, device="cpu") for i, x in zip(starts, kinds, strict=False)
        ]
        addresses = [*map(Tensor.data_ptr, made), *map(Tensor.data_ptr, into)]
        packed = struct.pack(f"{len(addresses)}q", *addresses)
        self._machine.fetch(torch.get_num_threads(), self.address(first), len(addresses), consumes, packed)
        return made


class Built:
    """Steps, ready to run. Their first inputs are `kept` from an earlier run, and words describe the others."""

    def __init__(
        self,
        toolchain: Toolchain,
        kept: Sequence[Var],
        given: Sequence[Var],
        outputs: Sequence[Var],
        checks: Sequence[Var] = (),
    ) -> None:
        words, symbols = assemble([*kept, *given], outputs, checks)
        names = dict.fromkeys(
            ["machine", *(x.library for x in symbols if type(x) is Symbol and type(x.library) is str)]
        )
        load_libraries(toolchain, [source_of(name, toolchain) for name in names])
        self._messages = {x: ctypes.create_string_buffer(x.encode()) for x in symbols if isinstance(x, str)}

        def address(x: Symbol | str) -> int:
            if isinstance(x, str):
                return ctypes.addressof(self._messages[x])
            if x is TORCH:
                return ctypes.addressof(_torchs_routines())
            library = _library(x.library, toolchain) if isinstance(x.library, str) else x.library
            return ctypes.addressof(ctypes.c_char.in_dll(library, x.name))

        kinds = [word for x in given for word in (CODES[x.dtype], -1 if x.is_number else x.rank)]
        self._tables = [(_WORD * len(x))(*x) for x in (words, [*map(address, symbols)], kinds)]
        self._machine, self._kept, self._outputs = _library("machine", toolchain), len(kept), len(outputs)
        layouts = ("d" if x.dtype.is_floating_point else "q" if x.is_number else "" for x in given)
        self._pack = struct.Struct(
            "".join(a if x.is_number else f"{2 + 2 * x.rank}q" for a, x in zip(layouts, given, strict=True))
        ).pack

    def __call__(self, words: Sequence[Any], kept: Held | None = None, consumes: bool = False) -> Held | None:
        """None if a step fails."""
        outputs, described = Held(self._machine, self._outputs), self._pack(*words)
        outputs.described = described  # type: ignore[attr-defined]  # A result may be one of these numbers.
        threads, before = torch.get_num_threads(), kept and kept.words
        return (
            None
            if self._machine.run(*self._tables, threads, before, self._kept, consumes, described, outputs.words)
            else outputs
        )

    def words_of_graph(self, graph: Structure) -> list[int]:
        """For each end: its ids, its number of rows, and where its format is kept."""
        words: list[int] = []
        for side in graph.counts:
            owner, own_side = graph.locate(side)  # type: ignore[arg-type]
            words += owner.cache.get("native", lambda: _described(self._machine, owner)).words[own_side]  # noqa: B023
        return words


class _Described(NamedTuple):
    words: dict[str, Any]
    formats: Held


def _described(machine: ctypes.CDLL, graph: Structure) -> _Described:
    formats, count = Held(machine, 2), graph.num_edges
    words = {
        side: (ids.ctypes.data, 4 * count, count, 1, graph.counts[side], formats.address(i))
        for i, (side, ids) in enumerate(graph.ends.items())
    }
    return _Described(words, formats)


def words_of(tensors: Sequence[Tensor]) -> list[int]:
    words: list[int] = []
    for x in tensors:
        start, storage = x.data_ptr(), x.untyped_storage()
        words += start, storage.data_ptr() + storage.nbytes() - start, *x.shape, *x.stride()
    return words
