"""The cache of built kernels and plans: shared by processes, and safe to delete at any time."""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 128 * 2**20
"""Beyond this, the entries that have gone unused longest are deleted."""
KERNEL, PLAN = ".so", ".plan"
DRAFT = ".gnnopt-"
"""Begins the name of a folder in which an output is being written."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_room: dict[tuple[Path, int], int] = {}


def cache_directory() -> Path:
    if folder := os.environ.get("GNNOPT_CACHE_DIR"):
        return Path(folder).absolute()
    import platformdirs  # Triton's kernels are not kept here, and run without it.

    return Path(platformdirs.user_cache_dir("gnnopt")).absolute()


def key_for(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def version() -> str:
    """Of all that decides what gnnopt makes of a model."""
    import numpy
    import torch

    files = sorted(x for x in Path(__file__).parent.rglob("*") if x.suffix in (".py", ".c", ".h"))
    return key_for(
        b"".join([*map(Path.read_bytes, files), f"{torch.__version__} {numpy.__version__} {sys.version}".encode()])
    )


def entries() -> dict[Path, int]:
    """The size of each entry, the most recently used first. Other files in the folder are not the cache's."""
    found: dict[Path, os.stat_result] = {}
    for path in cache_directory().glob("[0-9a-f]" * 32 + ".*"):
        with contextlib.suppress(FileNotFoundError):
            found |= {path: path.stat()} if path.name[32:] in (KERNEL, PLAN) else {}
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def has_entries() -> bool:
    return any(cache_directory().glob(f"*{KERNEL}"))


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
    """Where to write a file or folder that then takes the place of `path`, whole or not at all.

    A link keeps its target, and a file its permissions. A folder that exists stays, since it may be a mount or some
    process's working directory, and gets the draft's entries in the order of their names.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path  # A pipe or a device.
        return
    path = Path(os.path.realpath(path))
    prefix = f"{DRAFT}{key_for(os.fsencode(path.name))[:8]}-"
    for left in [*path.parent.glob(f"{prefix}*"), *path.glob(f"{prefix}*")]:
        # Its writer was killed. One that lives has taken the lock before it put anything there.
        with contextlib.suppress(OSError), _lock(left) as is_free:
            if is_free and any(left.iterdir()):
                shutil.rmtree(left)
    home = path if path.is_dir() else path.parent
    with tempfile.TemporaryDirectory(dir=home, prefix=prefix) as folder, _lock(Path(folder), wait=True):
        draft = Path(folder) / "draft"
        if path.is_file():
            draft.touch(0o600)
        yield draft
        if path.is_dir() and draft.is_dir():
            _move_entries(draft, path)
            return
        if path.is_file():
            _copy_permissions(path, draft)
        draft.replace(path)


@contextlib.contextmanager
def _lock(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Whether it was had. Some file systems have no locks."""
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
            is_held = True
        yield is_held


def _move_entries(draft: Path, folder: Path) -> None:
    with contextlib.ExitStack() as undo:
        for entry in sorted(draft.iterdir()):
            if os.path.lexists(moved := folder / entry.name):
                raise FileExistsError(f"{moved} was written by another program meanwhile")
            undo.callback(moved.unlink, missing_ok=True)
            entry.rename(moved)
        undo.pop_all()


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (-1, status.st_uid):
        with contextlib.suppress(AttributeError, OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != status.st_gid:
        new.chmod(status.st_mode & 0o707)


def write(path: Path, content: bytes) -> None:
    """Atomically. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Listing the cache costs more than a small entry does, so room is made for many at a time.
        size = len(content) + _DIGEST_BYTES
        if _room.get((path.parent, MAX_BYTES), 0) < size:
            _room[path.parent, MAX_BYTES] = size + MAX_BYTES // 32
            shrink(MAX_BYTES - size - MAX_BYTES // 32)
        _room[path.parent, MAX_BYTES] -= size
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT) as folder:
            (draft := Path(folder) / "draft").touch(0o600)
            draft.write_bytes(content + hashlib.sha256(content).digest())
            draft.replace(path)
