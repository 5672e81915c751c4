"""Compiles and links a library."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from gnnopt import disk
from gnnopt.deploy import machines
from gnnopt.kernels.cpu.toolchain import HEADERS, Toolchain, ToolchainError, find_toolchain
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
    threads: bool = True
    """Whether it uses OpenMP."""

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


def write_library(program: Program, name: str, folder: Path, settings: Settings = Settings()) -> list[Path]:
    """`libNAME.so` and `NAME.h`, each whole or not at all."""
    inputs, outputs = Fields(program.arguments.inputs), Fields(program.outputs)
    library = linked(program, name, settings)
    return write_files(folder, {f"lib{name}.so": library, f"{name}.h": printing.header(name, inputs, outputs).encode()})


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with disk.drafted(folder / name) as draft:
            draft.write_bytes(content)
    return [folder / name for name in files]


def linked(program: Program, name: str, settings: Settings, further: str = "", flags: Sequence[str] = ()) -> bytes:
    """`further` is a source of its own that is linked in, and `flags` are those that it needs."""
    chosen, inputs = settings.instruction_set, Fields(program.arguments.inputs)
    toolchain, plainest = find_toolchain(chosen.flags), find_toolchain(machines.instruction_sets()[-1].flags)
    own, weights, symbols = printing.machine(program, inputs)
    functions = printing.functions(name, inputs, Fields(program.outputs), _FEATURES.get(chosen.name, ()))
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as temporary:
        (folder := Path(temporary)).joinpath(printing.WEIGHTS).write_bytes(weights)
        (brought := folder / "include").mkdir()
        for entry in (x for x in program.entries if x.startswith(machines.HEADERS)):
            (brought / Path(entry).name).write_bytes(program.entries[entry])
        units = [
            (toolchain, own, list[str]()),
            (plainest, functions, []),
            *[(plainest, further, list(flags))] * bool(further),
        ]
        for library in sorted({x.library for x in symbols}):
            entry = program.entries.get(machines.source_entry(library, chosen.vector_bytes))
            renames = "".join(f"#define {x} {printing.symbol_name(library, x)}\n" for x in _EXPORTED)
            source = entry.decode() if entry else source_of(library, toolchain)
            units.append((toolchain, renames + source, [f"-I{brought if entry else HEADERS}"]))

        def run(compiler: Toolchain, *words: str, source: str = "") -> None:
            command = [x if settings.threads or x != "-fopenmp" else "-fopenmp-simd" for x in compiler.command]
            command += ["-fvisibility=hidden", *compiler.flags_for(source * (source is not own)), *words]
            done = subprocess.run(command, input=source, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise ToolchainError(f"the C compiler {command[0]!r} failed: {done.stderr.strip()[:2000]}")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = [
                pool.submit(run, compiler, *words, "-c", "-x", "c", "-", "-o", f"{i}.o", source=source)
                for i, (compiler, source, words) in enumerate(units)
            ]
            for done, build in enumerate(builds):
                note_progress(f"source {done + 1} of {len(builds)}")
                build.result()
        # OpenMP's threads outlive a call, so its library must outlive `dlclose`.
        lasting = ["-Wl,-z,nodelete"] * settings.threads
        objects = [f"{i}.o" for i in range(len(units))]
        run(plainest, "-shared", *objects, f"-Wl,-soname,lib{name}.so", *lasting, *flags, "-lm", "-o", "library.so")
        return (folder / "library.so").read_bytes()
