"""Builds C into libraries, or finds them in the cache, and loads them."""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt import disk
from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError
from gnnopt.log import logger, note_progress, timed

_loaded: dict[str, ctypes.CDLL] = {}


@functools.cache
def _source(file: str | Path, **macros: float) -> str:
    """A C file of the package; by its name alone, one in this folder."""
    defines = "".join(f"#define {macro} {number}\n" for macro, number in macros.items())
    return defines + (Path(__file__).parent / file).read_text()


def source_for(name: str, toolchain: Toolchain, dtype: torch.dtype, **macros: int) -> str:
    """One that includes vector.h."""
    return _source(name, REAL_BITS=8 * dtype.itemsize, VECTOR_BYTES=toolchain.vector_bytes, **macros)


@functools.cache
def shipped(toolchain: Toolchain, file: str | Path, **macros: float) -> ctypes.CDLL:
    return load_libraries(toolchain, [_source(file, **macros)])[0]


@functools.cache
def shipped_for(toolchain: Toolchain, name: str, dtype: torch.dtype) -> ctypes.CDLL:
    return load_libraries(toolchain, [source_for(name, toolchain, dtype)])[0]


def call(function: Any, *args: int | np.ndarray | Tensor) -> int:
    """Call C with 64-bit integers and the addresses of contiguous arrays."""
    words = (x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr() if isinstance(x, Tensor) else x for x in args)
    return function(*map(ctypes.c_int64, words))


def load_libraries(toolchain: Toolchain, sources: Iterable[str]) -> list[ctypes.CDLL]:
    """A library for each source. Those not yet cached are built side by side, while later sources are still made."""
    keys, builds = [], {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for source in sources:
            keys.append(key := disk.key_for((toolchain.fingerprint + source).encode()))
            if key not in _loaded and key not in builds:
                builds[key] = pool.submit(_load, toolchain, key, source)
        for done, (key, build) in enumerate(builds.items()):
            note_progress(f"kernel {done + 1} of {len(builds)}")
            _loaded[key] = build.result()
    return [_loaded[key] for key in keys]


def _load(toolchain: Toolchain, key: str, source: str) -> ctypes.CDLL:
    path = disk.cache_directory() / f"{key}{disk.KERNEL}"
    with contextlib.suppress(OSError):
        if disk.read(path):
            logger.debug("kernel cache hit: %s", key)
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
        built = Path(folder) / path.name
        with timed(f"kernel cache miss: building {key}"):
            toolchain.build(source, built)
        try:
            return ctypes.CDLL(str(path if disk.write(path, built.read_bytes()) else built))
        except OSError as error:
            raise ToolchainError(f"a built kernel cannot be loaded: {error}") from error
