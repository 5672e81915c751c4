"""Builds C into libraries, or finds them in the cache, and loads them."""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt import disk
from gnnopt.graph.operators import accumulation_type
from gnnopt.kernels.cpu.toolchain import HEADERS, Toolchain, ToolchainError
from gnnopt.log import logger, note_progress, timed

_loaded: dict[str, ctypes.CDLL] = {}
_builds: dict[str, Future[ctypes.CDLL]] = {}
os.register_at_fork(after_in_child=_builds.clear)


@functools.cache
def package_source(file: str | Path, **macros: float) -> str:
    """A C file of the package; by its name alone, one in this folder."""
    defines = "".join(f"#define {macro} {number}\n" for macro, number in macros.items())
    return defines + (Path(__file__).parent / file).read_text()


def source_for(name: str, toolchain: Toolchain, dtype: torch.dtype, **macros: int) -> str:
    """One that includes vector.h."""
    return package_source(name, REAL_BITS=8 * dtype.itemsize, VECTOR_BYTES=toolchain.vector_bytes, **macros)


@functools.cache
def shipped(toolchain: Toolchain, file: str | Path, **macros: float) -> ctypes.CDLL:
    if toolchain.prebuilt:
        return toolchain.prebuilt(library_name(file, macros))
    return load_libraries(toolchain, [package_source(file, **macros)])[0]


@functools.cache
def shipped_for(toolchain: Toolchain, name: str, dtype: torch.dtype) -> ctypes.CDLL:
    return shipped(
        toolchain, name, REAL_BITS=8 * accumulation_type(dtype).itemsize, VECTOR_BYTES=toolchain.vector_bytes
    )


def storage_of(dtype: torch.dtype) -> int:
    """Its number in stored.h."""
    return {torch.bfloat16: 1, torch.float16: 2}.get(dtype, 0)


def library_name(file: str | Path, macros: dict[str, float]) -> str:
    return f"{Path(file).stem}{macros.get('REAL_BITS', '')}"


def call(function: Any, *args: int | np.ndarray | Tensor) -> int:
    """Call C with 64-bit integers and the addresses of contiguous arrays."""
    words = (x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr() if isinstance(x, Tensor) else x for x in args)
    return function(*map(ctypes.c_int64, words))


def key_of(toolchain: Toolchain, source: str) -> str:
    return disk.key_for((toolchain.fingerprint + source).encode())


def cached_libraries(keys: Sequence[str]) -> list[ctypes.CDLL] | None:
    """None unless all have been built."""
    for key in keys:
        if key not in _loaded and (library := _cached(key)):
            _loaded[key] = library
    return [_loaded[key] for key in keys] if all(key in _loaded for key in keys) else None


def start_loading(toolchain: Toolchain, sources: Iterable[str]) -> list[ctypes.CDLL | Future[ctypes.CDLL]]:
    """Those not yet cached are built side by side, while later sources are still made."""
    found, pool = list[ctypes.CDLL | Future[ctypes.CDLL]](), ThreadPoolExecutor(os.cpu_count())
    for source in sources:
        build = _builds.get(key := key_of(toolchain, source))
        if (build is None or build.done()) and key not in _loaded:
            build = _builds[key] = pool.submit(_load, toolchain, key, source)
        found.append(_loaded.get(key) or build)  # type: ignore[arg-type]
    pool.shutdown(wait=False)
    return found


def load_libraries(toolchain: Toolchain, sources: Iterable[str]) -> list[ctypes.CDLL]:
    with timed("kernels"):
        found = start_loading(toolchain, sources)
        for done, build in enumerate(builds := {x: None for x in found if isinstance(x, Future)}):
            note_progress(f"kernel {done + 1} of {len(builds)}")
            build.exception()
    return [x.result() if isinstance(x, Future) else x for x in found]


def built(toolchain: Toolchain, source: str, headers: Path = HEADERS) -> bytes:
    """A library that need not suit this processor."""
    included = "".join(path.read_text() for path in sorted(headers.glob("*.h"))) if headers != HEADERS else ""
    key = disk.key_for((toolchain.fingerprint + included + source).encode())
    if content := disk.read(path := disk.cache_directory() / f"{key}{disk.KERNEL}"):
        return content
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
        toolchain.build(source, library := Path(folder) / path.name, headers)
        disk.write(path, content := library.read_bytes())
    return content


def opened(content: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
        # The loader knows a library by its path, for as long as the process lasts.
        (library := Path(folder) / f"{disk.key_for(content)}{disk.KERNEL}").write_bytes(content)
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise ToolchainError(f"a built kernel cannot be loaded: {error}") from error


def _cached(key: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if disk.read(path := disk.cache_directory() / f"{key}{disk.KERNEL}"):
            logger.debug("kernel cache hit: %s", key)
            return ctypes.CDLL(str(path))
    return None


def _load(toolchain: Toolchain, key: str, source: str) -> ctypes.CDLL:
    if not (library := _cached(key)):
        with timed(f"kernel cache miss: building {key}"):
            library = opened(built(toolchain, source))
    return _loaded.setdefault(key, library)
