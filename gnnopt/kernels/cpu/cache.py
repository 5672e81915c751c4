"""The kernel cache: built libraries on disk, shared by processes and safe to delete at any time."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError
from gnnopt.log import logger, note_progress, timed

MAX_BYTES = 128 * 2**20
"""Beyond this, the entries that have gone unused longest are deleted."""

_ENTRY = "[0-9a-f]" * 32 + ".so"
_DIGEST_BYTES = hashlib.sha256().digest_size
_loaded: dict[str, ctypes.CDLL] = {}


def cache_directory() -> Path:
    if folder := os.environ.get("GNNOPT_CACHE_DIR"):
        return Path(folder).absolute()
    import platformdirs  # Triton's kernels are not kept here, and run without it.

    return Path(platformdirs.user_cache_dir("gnnopt")).absolute()


def entries() -> dict[Path, int]:
    """The size of each entry, the most recently used first. Other files in the folder are not the cache's."""
    found = {}
    for path in cache_directory().glob(_ENTRY):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def shrink(limit: int) -> list[int]:
    """Delete the least recently used entries until at most `limit` bytes remain. Returns their sizes."""
    total, deleted = 0, []
    for path, size in entries().items():
        total += size
        if total > limit or not size:
            path.unlink(missing_ok=True)
            deleted.append(size)
    return deleted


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
            keys.append(key := hashlib.sha256((toolchain.fingerprint + source).encode()).hexdigest()[:32])
            if key not in _loaded and key not in builds:
                builds[key] = pool.submit(_load, toolchain, key, source)
        for done, (key, build) in enumerate(builds.items()):
            note_progress(f"kernel {done + 1} of {len(builds)}")
            _loaded[key] = build.result()
    return [_loaded[key] for key in keys]


def _load(toolchain: Toolchain, key: str, source: str) -> ctypes.CDLL:
    path = cache_directory() / f"{key}.so"
    with contextlib.suppress(OSError):
        # Mapping a truncated library can kill the process, so each entry ends with its own digest.
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            with contextlib.suppress(OSError):
                os.utime(path)
            logger.debug("kernel cache hit: %s", key)
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
        built = Path(folder) / path.name
        with timed(f"kernel cache miss: building {key}"):
            toolchain.build(source, built)
        try:
            return ctypes.CDLL(str(path if _publish(built.read_bytes(), path) else built))
        except OSError as error:
            raise ToolchainError(f"a built kernel cannot be loaded: {error}") from error


def _publish(library: bytes, path: Path) -> bool:
    """Write an entry atomically. A cache that cannot be written only costs time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        shrink(MAX_BYTES - len(library) - _DIGEST_BYTES)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(library + hashlib.sha256(library).digest())
            draft.replace(path)
    except OSError:
        return False
    return True
