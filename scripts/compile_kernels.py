"""Compiles the workloads' Triton kernels for GPUs that need not be there: python scripts/compile_kernels.py DATA_DIR

Each workload takes a training step in which kernels are only noted, at two sizes, since a large batch gets other
kernels. The exit status is 1 if a workload falls back or has no kernel, or if a kernel fails to compile, spills over
1 KB a thread or takes over 20 s of processor time.
"""

import argparse
import hashlib
import inspect
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gnnopt.graph.structure import Structure
from gnnopt.kernels.triton import building, device, launch, modules

MAX_SPILLED, MAX_SECONDS = 1024, 20


class Compiled(NamedTuple):
    seconds: float
    spilled: int
    """Bytes for each thread."""
    shared: int
    """Bytes for each program."""
    error: str = ""


def stand_in_for_a_gpu(capability: int) -> None:
    """Triton keeps what it has built by device, so each capability is a device of its own."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


def compiled(build: building.Build, capability: int) -> Compiled:
    stand_in_for_a_gpu(capability)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        start = sum(os.times()[:4])
        try:
            kernel = build.start()
        except Exception as error:
            return Compiled(0, 0, 0, f"{type(error).__name__}: {str(error)[-300:]}")
        seconds = sum(os.times()[:4]) - start
        (file := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
    return Compiled(seconds, sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))), kernel.metadata.shared)


def kept(folder: Path | None, capability: int, build: building.Build) -> Compiled:
    if folder is None:
        return compiled(build, capability)
    key = repr((build, capability, triton.__version__, inspect.getsource(device)))
    if not (path := folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compiled(build, capability)))
    return Compiled(*json.loads(path.read_text()))


def launched(catalogue: Any, name: str, inputs: Iterable[Any]) -> tuple[list[building.Build], list[str]]:
    """A workload's functions over all those inputs, and its fallbacks."""
    builds: list[building.Build] = []

    def call(code: launch.TritonCode, position: int, graph: Structure, rows: int, buffers: list[torch.Tensor]) -> None:
        builds.extend(code.default(position).builds(graph, [x.dtype for x in buffers]))
        for x in buffers[len(code.schedule.kernels[position].reads) :]:
            x.fill_(1)

    with (
        mock.patch.object(launch.TritonCode, "call", call),
        mock.patch.object(modules, "INTERPRETED", True),
        catalogue.fallbacks() as fallbacks,
    ):
        for each in inputs:
            model, batch = catalogue.build(name, each)
            catalogue.step(catalogue.compiled(model, "triton"), batch(0))
    return list(dict.fromkeys(builds)), fallbacks


def main() -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))
    from workloads import catalogue
    from workloads.inputs import Inputs

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds the graphs of docs/gpu.md")
    parser.add_argument("--workloads", nargs="+", choices=catalogue.WORKLOADS, default=list(catalogue.WORKLOADS))
    parser.add_argument("--capabilities", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 8], help="factors on each workload's size")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="kernels that are compiled at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep figures there, to compile only changed kernels")
    options = parser.parse_args()
    if modules.INTERPRETED:
        parser.error("TRITON_INTERPRET is set, and the interpreter compiles nothing")

    print(f"Triton {triton.__version__}\n{'':22}functions  seconds  slowest  most spilled  most shared")
    faults = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in options.workloads:
            scales = sorted({min(scale, catalogue.WORKLOADS[name].gpu_scale) for scale in options.scales})
            try:
                builds, fallbacks = launched(catalogue, name, [Inputs(options.data, scale) for scale in scales])
            except FileNotFoundError as error:
                parser.error(f"{name} needs {error.filename}")
            faults += [f"{name}: {text}" for text in fallbacks + ["no kernel was launched"] * (not builds)]
            for capability in options.capabilities if builds else ():
                found = list(pool.map(partial(kept, options.keep, capability), builds))
                seconds, spilled, shared, _ = zip(*found, strict=True)
                times = f"{sum(seconds):9.0f}{max(seconds):9.1f}"
                print(f"{name:16}sm_{capability:<3}{len(found):9}{times}{max(spilled):14}{max(shared):13}", flush=True)
                over = [x for x in found if x.error or x.spilled > MAX_SPILLED or x.seconds > MAX_SECONDS]
                faults += [f"{name} on sm_{capability}: {x}" for x in over]
    print(*faults, f"faults: {len(faults)}", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
