"""The cache of built kernels and optimised programs: shared by processes, and safe to delete at any time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 128 * 2**20
"""Beyond this, the entries that have gone unused longest are deleted."""
KERNEL, PROGRAM = ".so", ".program"

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if folder := os.environ.get("GNNOPT_CACHE_DIR"):
        return Path(folder).absolute()
    import platformdirs  # Triton's kernels are not kept here, and run without it.

    return Path(platformdirs.user_cache_dir("gnnopt")).absolute()


def key_for(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def entries() -> dict[Path, int]:
    """The size of each entry, the most recently used first. Other files in the folder are not the cache's."""
    found: dict[Path, os.stat_result] = {}
    for path in cache_directory().glob("[0-9a-f]" * 32 + ".*"):
        with contextlib.suppress(FileNotFoundError):
            found |= {path: path.stat()} if path.name[32:] in (KERNEL, PROGRAM) else {}
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def shrink(limit: int) -> dict[Path, int]:
    """Delete the least recently used entries until at most `limit` bytes remain. Returns their sizes."""
    total, deleted = 0, {}
    for path, size in entries().items():
        total += size
        if total > limit or not size:
            path.unlink(missing_ok=True)
            deleted[path] = size
    return deleted


def read(path: Path) -> bytes | None:
    """Mapping a truncated library can kill the process, so each entry ends with its own digest."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content := stored[:-_DIGEST_BYTES]).digest() != stored[-_DIGEST_BYTES:]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write a file or folder that then takes the place of `path`, whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gnnopt-") as folder:
        yield (draft := Path(folder) / "draft")
        draft.replace(path)


def write(path: Path, content: bytes) -> None:
    """Atomically. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        shrink(MAX_BYTES - len(content) - _DIGEST_BYTES)
        with drafted(path) as draft:
            draft.write_bytes(content + hashlib.sha256(content).digest())
