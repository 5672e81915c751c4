"""The kernels of other processors: NEON's under QEMU, and AVX-512's layout on whatever vectors this one has."""

import dataclasses
import functools
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Plain, assert_close, gather_and_sum, randn, results
from torch import nn
from torch_geometric.utils import scatter, softmax

import gnnopt
from gnnopt.kernels.cpu import edges, toolchain
from gnnopt.kernels.cpu.cache import source_for
from gnnopt.kernels.cpu.calls import CpuLauncher
from gnnopt.kernels.cpu.launch import CpuCode

pytestmark = pytest.mark.usefixtures("launch_by_launch")

FLAGS = [*toolchain._FLAGS, f"-I{toolchain.HEADERS}"]


def forward(self, x, index, kind):
    h = self.norm(self.fc(x[index[0]] * self.table[kind] + x[index[1]]))
    h = F.softplus(h[:, :19]) * F.gelu(h[:, 19:38]).sin() * softmax(h[:, -1:], index[1], num_nodes=len(x))
    return scatter(h, index[1], dim_size=len(x)) + scatter(h, index[1], dim_size=len(x), reduce="max")


def assert_matches_float64():
    model = Plain(forward, fc=nn.Linear(21, 70), norm=nn.BatchNorm1d(70), table=(3, 21))
    x, index, kind = randn(40, 21), torch.randint(38, (2, 1400)), torch.randint(3, (1400,))
    index[1, :1100] = 0
    exact = results(model, (x, index, kind))
    compiled = gnnopt.compile(model.float(), strict=True)
    assert_close(results(compiled, (x.detach().float().requires_grad_(), index, kind)), exact, 1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        narrow = (x * 3).detach().to(dtype)
        expected = gather_and_sum(narrow.double(), index)
        assert_close([gnnopt.compile(gather_and_sum, strict=True)(narrow, index)], [expected], torch.finfo(dtype).eps)


def with_vectors_of(size, monkeypatch):
    chosen = dataclasses.replace(toolchain.find_toolchain(), vector_bytes=size)
    monkeypatch.setattr("gnnopt.runtime.backends.find_toolchain", lambda: chosen)
    return chosen


def test_vectors_of_64_bytes_are_right_and_build_for_avx512(monkeypatch):
    sources, wanted = {}, CpuCode.wanted
    monkeypatch.setattr(CpuCode, "wanted", lambda self: sources.setdefault(self, wanted(self)))
    with_vectors_of(64, monkeypatch)
    assert_matches_float64()
    for source in {x for some in sources.values() for x in some} if platform.machine() == "x86_64" else ():
        subprocess.run(
            ["cc", "-march=skylake-avx512", *FLAGS, "-fsyntax-only", "-x", "c", "-"],
            input=source,
            text=True,
            check=True,
        )


@pytest.mark.slow
def test_neon_under_emulation(monkeypatch, tmp_path):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not shutil.which(compiler) or not shutil.which(emulator):
        pytest.skip(f"needs {compiler} and {emulator}")
    chosen, ran = with_vectors_of(16, monkeypatch), []

    def built(source, *objects):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.o"
        stage = ["-static", *objects, "-lm"] if objects else ["-c"]
        command = [compiler, *FLAGS, "-pthread", "-x", "c", "-", "-x", "none", *stage, "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    files = ("driver.c", "dense.c", Path(__file__).with_name("emulated.c"))
    shared = [built(source_for(x, chosen, torch.float32, CHUNK_EDGES=edges.CHUNK_EDGES)) for x in files]
    program = functools.cache(lambda source: built(source, *shared))

    def call(self, position, graph, rows, buffers):
        kernel, tables = self.schedule.kernels[position], [0] * 10
        if kernel.side:
            adjacency = edges.adjacency(chosen, *graph.locate(kernel.side))
            work = edges.divide(chosen, adjacency.offsets)
            starts = [(address - work.memory.ctypes.data) // 4 for address in work.addresses]
            tables = [*work.counts, *adjacency, *(work.memory[start:] for start in starts), 0]
        words = [
            1,
            rows,
            *tables,
            len(kernel.contractions()),
            *(x.detach().reshape(-1).view(torch.uint8).numpy() for x in buffers),
        ]
        arrays = [x for x in words if isinstance(x, np.ndarray)]
        heads = [(0, x.nbytes) if isinstance(x, np.ndarray) else (x, 0) for x in words]
        given = np.int64(len(words)).tobytes() + np.int64(heads).tobytes() + b"".join(x.tobytes() for x in arrays)
        output = subprocess.check_output([emulator, program(self.sources[position])], input=given)
        for x in reversed(arrays[-len(kernel.writes) :]):
            x[...], output = np.frombuffer(output[-x.nbytes :], x.dtype).reshape(x.shape), output[: -x.nbytes]
        ran.append(position)

    monkeypatch.setattr(CpuLauncher, "call", call)
    assert_matches_float64()
    assert len(ran) > 5
