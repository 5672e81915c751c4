"""Compiles and links a library."""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from gnnopt import disk
from gnnopt.deploy import machines
from gnnopt.kernels.cpu.toolchain import HEADERS, Toolchain, find_toolchain, run_compiler
from gnnopt.library import printing
from gnnopt.library.printing import Fields
from gnnopt.library.program import Program
from gnnopt.log import note_progress
from gnnopt.native.calls import source_of

_EXPORTED = ("kernel", "run", "product", "transposed", "routines", "evaluate", "group", "divide")
"""The names that several sources define, or that the machine calls."""
_FEATURES = {"avx512": ("avx512f", "avx512vl", "avx512bw", "avx512dq"), "avx2": ("avx2", "fma")}


@dataclass(frozen=True)
class Settings:
    instructions: str | None = None
    """One of `machines.instruction_sets`; by default the widest that this processor has."""
    openmp: bool = True
    """Whether its threads are OpenMP's, if the compiler has that. Otherwise it starts its own."""

    @property
    def instruction_set(self) -> machines.InstructionSet:
        capability, sets = torch.backends.cpu.get_cpu_capability(), machines.instruction_sets()
        for x in sets:
            if x.name == self.instructions or (not self.instructions and capability.startswith(x.capability)):
                return x
        raise ValueError(
            f"this system has no instructions called {self.instructions}; it has {', '.join(x.name for x in sets)}"
        )


def identifier(name: str) -> str:
    """For a library that is called after a file."""
    cleaned = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return cleaned if cleaned[:1].isalpha() else f"model_{cleaned}".rstrip("_")


def write_library(program: Program, name: str, folder: Path, settings: Settings) -> list[Path]:
    """`libNAME.so` and `NAME.h`, each whole or not at all."""
    with Build(program, name, settings) as build:
        library = build.linked(flags=[f"-Wl,-soname,lib{name}.so"])
    return write_files(folder, {f"lib{name}.so": library, f"{name}.h": build.header.encode()})


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with disk.drafted(folder / name) as draft:
            draft.write_bytes(content)
    return [folder / name for name in files]


class Build:
    """Inside, a program's sources have been compiled, and can be linked."""

    def __init__(self, program: Program, name: str, settings: Settings) -> None:
        self._program, chosen, plainest = program, settings.instruction_set, machines.instruction_sets()[-1]
        self._plainest, toolchain = (find_toolchain(x.flags, settings.openmp) for x in (plainest, chosen))
        inputs, outputs = Fields(program.inputs), Fields(program.outputs)
        self.header = printing.header(name, inputs, outputs)
        own, self._weights, symbols = printing.machine(program, inputs)
        functions = printing.functions(name, inputs, outputs, _FEATURES.get(chosen.name, ()))
        self._units = [(toolchain, own, list[str]()), (self._plainest, functions, [])]
        for library in sorted({x.library for x in symbols}):
            entry = program.entries.get(machines.source_entry(library, chosen.vector_bytes))
            renames = "".join(f"#define {x} {printing.symbol_name(library, x)}\n" for x in _EXPORTED)
            source = renames + (entry.decode() if entry else source_of(library, toolchain))
            self._units.append((toolchain, source, [f"-I{'.' if entry else HEADERS}", *toolchain.flags_for(source)]))

    def __enter__(self) -> "Build":
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(os.cpu_count()) as pool:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gnnopt-")))
            (self._folder / printing.WEIGHTS).write_bytes(self._weights)
            for entry in (x for x in self._program.entries if x.startswith(machines.HEADERS)):
                (self._folder / Path(entry).name).write_bytes(self._program.entries[entry])
            builds = [
                pool.submit(self._run, compiler, source, *flags, "-c", "-x", "c", "-", "-o", f"{i}.o")
                for i, (compiler, source, flags) in enumerate(self._units)
            ]
            for done, build in enumerate(builds):
                note_progress(f"source {done + 1} of {len(builds)}")
                build.result()
            self._cleaning = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleaning.close()

    def _run(self, compiler: Toolchain, source: str, *words: str) -> None:
        run_compiler([*compiler.command, "-fvisibility=hidden", *words], source, self._folder)

    def linked(self, further: str = "", flags: Sequence[str] = ()) -> bytes:
        """`further` is a source of its own that is linked in."""
        # Threads outlive a call, so their code must outlive `dlclose`.
        words = [*(f"{i}.o" for i in range(len(self._units))), "-Wl,-z,nodelete"]
        self._run(
            self._plainest,
            further,
            "-shared",
            "-Wl,-Bsymbolic",
            *words,
            "-x",
            "c",
            "-",
            *flags,
            "-lm",
            "-o",
            "library.so",
        )
        return (self._folder / "library.so").read_bytes()
