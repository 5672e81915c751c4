"""Optimises a captured model for each back end, and collects and builds the kernels that it will ever run."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt import disk
from gnnopt.compat.operators import attention_on_cpu
from gnnopt.deploy import machines
from gnnopt.deploy.capturing import Captured, spare_inputs
from gnnopt.graph.operators import accumulation_type
from gnnopt.graph.structure import Side, Structure
from gnnopt.ir import gradients, ops, splines
from gnnopt.ir.fitting import degree_for
from gnnopt.ir.program import calls, is_tensor, value
from gnnopt.ir.region import Region
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import built, source_for
from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.cpu.toolchain import HEADERS, Toolchain, find_toolchain
from gnnopt.kernels.sequence import Launcher
from gnnopt.log import note_progress
from gnnopt.plan.programs import Variant
from gnnopt.quant.cpu import integer
from gnnopt.quant.integer_op import IntegerOp
from gnnopt.runtime import backends
from gnnopt.runtime.executable import Executable, Runnable
from gnnopt.runtime.fused import Fused

_CPU = torch.device("cpu")
_NO_COMPILER = {width: Toolchain((), width, "") for width in machines.VECTOR_BYTES}


class _Rehearsed(Launcher):
    """Fills its results with any numbers: which derivatives autograd asks for does not depend on them."""

    def __init__(self, code: Any) -> None:
        super().__init__(code.sequence, _CPU)
        self.code = code

    def prepare(self, graph: Structure, side: Side) -> None:
        pass

    def call(self, position: int, graph: Structure, rows: int, buffers: list[Tensor]) -> None:
        for x in buffers[len(buffers) - len(self.sequence.launches[position].writes) :]:
            x.uniform_() if x.is_floating_point() else x.zero_()


@dataclass(frozen=True)
class _Rehearsal(backends.Backend):
    def __call__(self, region: Region) -> Any:
        return _Rehearsed(self.code(region))


def _any_table(spline: splines.Spline, x: Tensor, *_: Any) -> list[Tensor]:
    powers = degree_for(x.dtype, spline.tolerance) + 1
    return [x.new_zeros(len(x), dtype=torch.int64), x[:, None], *(x.new_zeros(1, powers * n) for n in spline.widths)]


_REHEARSED: dict[Any, Callable[..., Any]] = {
    gradients.gradient: gradients.last_gradient,
    ops.check: lambda condition, expected: None,
    ops.if_zero: lambda x, number: x,
    splines.tabulated: _any_table,
}


@dataclass
class Programs:
    """One back end's."""

    executable: Executable
    variants: dict[Variant, Runnable]


def _programs(
    captured: Captured, passes: tuple[str, ...], backend: backends.Backend, tolerance: float | None
) -> Programs:
    executable = Executable(captured.trace, passes, backend, captured.call, tolerance=tolerance)
    usual, graphs = executable.optimised, [value(x) for x in captured.trace.program.graphs if x.users]
    wanted: dict[Variant, bool] = {
        "usual": True,
        "large": executable.most_edges < float("inf"),
        "untabled": any(calls(x, splines.tabulated) for x in usual.program.graph.nodes),
        "in_order": usual.may_stop or sum(not x.is_pooling for x in graphs) > 1,
    }
    variants = {}
    for name in (name for name, is_wanted in wanted.items() if is_wanted):
        runnable = executable.variant(name, captured.call)
        try:
            if captured.takes_gradients:
                with torch.enable_grad():
                    runnable.run(spare_inputs(runnable.program, captured.call))
        except ops.Unsuited:
            continue
        variants[name] = runnable
    return Programs(executable, variants)


def for_cpu(captured: Captured, passes: tuple[str, ...], tolerance: float) -> Programs:
    real = backends.on_cpu(_NO_COMPILER[16])
    return _programs(
        captured, passes, _Rehearsal(real.code, None, "csr", None, _REHEARSED, limits=real.limits), tolerance
    )


def for_triton(captured: Captured, passes: tuple[str, ...]) -> Programs | None:
    """None if Triton is not installed, or cannot take all of the model."""
    nodes = captured.trace.program.graph.nodes
    if not importlib.util.find_spec("triton") or any(calls(x, attention_on_cpu.default) for x in nodes):
        return None
    real = backends.on_triton(_CPU)
    backend = _Rehearsal(real.code, None, "csr", None, _REHEARSED, real.refusal, real.limits)
    programs = _programs(captured, passes, backend, None)
    return None if any(x.refusals for x in programs.variants.values()) else programs


class Sources:
    def __init__(self, entries: dict[str, bytes], captured: Captured) -> None:
        self._entries, self._takes_gradients = entries, captured.takes_gradients
        self._names: set[str] = set()
        nodes = captured.trace.program.graph.nodes
        self._add("edges", lambda toolchain: edges.source())
        if any(isinstance(x.target, IntegerOp) for x in nodes):
            self._add("integer", lambda toolchain: integer.source())
        for dtype in {accumulation_type(value(x).dtype) for x in nodes if is_tensor(x)} & {
            torch.float32,
            torch.float64,
        }:
            self._add(f"dense{8 * dtype.itemsize}", partial(source_for, "dense.c", dtype=dtype))
        entries.update({machines.HEADERS + path.name: path.read_bytes() for path in sorted(HEADERS.glob("*.h"))})

    def _add(self, name: str, source: Callable[[Toolchain], str]) -> str:
        self._names.add(name)
        for width, toolchain in _NO_COMPILER.items():
            self._entries[machines.source_entry(name, width)] = source(toolchain).encode()
        return name

    def _code(self, fused: Fused) -> Any:
        """None for a region that runs only as the forward of its plans."""
        launcher: Any = vars(fused).get("code") if self._takes_gradients else fused.code
        return launcher and launcher.code

    def of_cpu(self, fused: Fused) -> tuple[Any, Sequence[str]]:
        code: CpuCode | None = self._code(fused)
        if code is None:
            return None, ()
        sources = {width: code.wanted(toolchain) for width, toolchain in _NO_COMPILER.items()}
        bits, count = 8 * code.sequence.dtype.itemsize, len(code.sequence.launches)
        shared = [f"driver{bits}", f"dense{bits}"][: len(sources[16]) - count]
        own = [f"kernel-{disk.key_for(''.join(x).encode())}" for x in zip(*sources.values(), strict=True)]
        return (
            code.sequence,
            [
                self._add(name, lambda toolchain, i=i: sources[toolchain.vector_bytes][i])  # type: ignore[misc]
                for i, name in enumerate(shared + own[len(shared) :])
            ],
        )

    def of_triton(self, fused: Fused) -> tuple[Any, Sequence[Any]]:
        if (code := self._code(fused)) is None:
            return None, ()
        kernels = []
        for source, *settings in code.default_variants():
            self._entries[entry := f"triton/kernel-{disk.key_for(source.encode())}.py"] = source.encode()
            kernels.append([entry, *settings])
        return code.sequence, kernels

    def build(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {
                machines.library_entry(name, instructions): pool.submit(
                    built,
                    find_toolchain(instructions.flags),
                    self._entries[machines.source_entry(name, instructions.vector_bytes)].decode(),
                )
                for instructions in machines.instruction_sets()
                for name in sorted(self._names)
            }
            for done, (entry, build) in enumerate(builds.items()):
                note_progress(f"kernel {done + 1} of {len(builds)}")
                self._entries[entry] = build.result()
