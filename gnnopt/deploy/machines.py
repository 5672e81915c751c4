"""Where a file's kernels come from on this machine: its libraries, or its sources."""

import functools
import platform
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gnnopt.errors import FallbackWarning
from gnnopt.kernels import sequence
from gnnopt.kernels.cpu.cache import built, opened
from gnnopt.kernels.cpu.calls import Prebuilt
from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError, find_toolchain
from gnnopt.runtime import dense, probation


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    flags: tuple[str, ...]
    capability: str
    """How torch's word for the processor begins."""


_SETS = {
    "x86_64": (
        InstructionSet("avx512", 64, ("-march=skylake-avx512",), "AVX512"),
        InstructionSet("avx2", 32, ("-march=haswell",), "AVX2"),
        InstructionSet("sse2", 16, ("-march=x86-64",), ""),
    ),
    "aarch64": (InstructionSet("neon", 16, ("-march=armv8-a",), ""),),
}
VECTOR_BYTES = (16, 32, 64)
HEADERS = "c/include/"


def system() -> str:
    return f"{sys.platform}-{platform.machine().replace('arm64', 'aarch64')}"


def instruction_sets() -> Sequence[InstructionSet]:
    """Of this architecture, the widest first."""
    return _SETS.get(system().partition("-")[2], ())


def source_entry(name: str, vector_bytes: int) -> str:
    return f"c/{vector_bytes}/{name}.c"


def library_entry(name: str, instructions: InstructionSet) -> str:
    return f"lib/{system()}/{instructions.name}/{name}.so"


class Machine:
    """This one has no kernels, and runs the program as it was captured."""

    back_end = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.operators: dict[Any, Callable[..., Any]] = {}

    def launcher(self, order: sequence.Sequence, kernels: Sequence[Any]) -> sequence.Launcher:
        raise NotImplementedError

    def integers(self) -> Any:
        from gnnopt.quant.reference import Integers

        return Integers()


class _Cpu(Machine):
    back_end = "cpu"

    def __init__(self, vector_bytes: int, content: Callable[[str], bytes]) -> None:
        super().__init__(torch.device("cpu"))
        self.library = functools.cache(lambda name: opened(content(name)))
        self.library("edges")
        self.toolchain = Toolchain((), vector_bytes, "", prebuilt=self.library)
        self.operators = {target: partial(function, self.toolchain) for target, function in dense.OPERATORS.items()}

    def launcher(self, order: sequence.Sequence, kernels: Sequence[str]) -> sequence.Launcher:
        return Prebuilt(order, self.toolchain, lambda: [*map(self.library, kernels)])

    def integers(self) -> Any:
        from gnnopt.quant.brought import brought_integers

        return brought_integers(self.toolchain)


class Triton(Machine):
    """Kernels have their default settings: tuning needs the printer."""

    back_end = "triton"

    def __init__(self, entries: Mapping[str, bytes], device: torch.device) -> None:
        super().__init__(device)
        self._entries = entries

    def launcher(self, order: sequence.Sequence, kernels: Sequence[Any]) -> sequence.Launcher:
        from gnnopt.kernels.triton.calls import Ready, TritonLauncher, Variant

        ready = [
            Ready(Variant(self._entries[entry].decode(), *settings), launch.side, self.device)
            for (entry, *settings), launch in zip(kernels, order.launches, strict=True)
        ]

        class Kernels(TritonLauncher):
            def default(self, position: int) -> Ready:
                return ready[position]

        return Kernels(order, self.device)

    def integers(self) -> Any:
        from gnnopt.quant.tried import tried_on

        return tried_on(self.device)


def _from_libraries(entries: Mapping[str, bytes]) -> Machine:
    capability = torch.backends.cpu.get_cpu_capability()
    for chosen in instruction_sets():
        if capability.startswith(chosen.capability) and library_entry("edges", chosen) in entries:
            return _Cpu(chosen.vector_bytes, lambda name: entries[library_entry(name, chosen)])  # noqa: B023
    raise ToolchainError(f"it has no kernels for {system()}")


def _from_sources(entries: Mapping[str, bytes]) -> Machine:
    toolchain = find_toolchain()

    def content(name: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
            for entry in (x for x in entries if x.startswith(HEADERS)):
                (Path(folder) / Path(entry).name).write_bytes(entries[entry])
            return built(toolchain, entries[source_entry(name, toolchain.vector_bytes)].decode(), Path(folder))

    return _Cpu(toolchain.vector_bytes, content)


def machine_for(entries: Mapping[str, bytes], back_ends: Sequence[str], device: torch.device) -> Machine:
    reasons = []
    if not back_ends:
        return Machine(device)
    if device.type == "cuda" and "triton" in back_ends:
        if not (unfitness := probation.unfitness(device)):
            return Triton(entries, device)
        reasons.append(unfitness[0])
    for make in (_from_libraries, _from_sources) if device.type == "cpu" else ():
        try:
            return make(entries)
        except ToolchainError as error:
            reasons.append(str(error))
    reason = ", and ".join(reasons) or f"it has no kernels for {device.type}"
    warnings.warn(f"This file runs in plain torch, slowly: {reason}.", FallbackWarning, stacklevel=4)
    return Machine(device)
