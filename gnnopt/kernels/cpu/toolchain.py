"""The C compiler: finding it, asking what the processor offers, and building with it."""

import ctypes
import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

HEADERS = Path(__file__).parent
_ARM = "-mcpu=apple-m1" if sys.platform == "darwin" else "-mcpu=native"  # Not every Apple clang knows "native".
_NATIVE = _ARM if platform.machine() in ("aarch64", "arm64") else "-march=native"
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_THREADS = (("-fopenmp",), ("-pthread", "-fopenmp-simd"), ("-pthread",))
"""The first that the compiler can link is used. Without OpenMP, threads.h starts threads of its own."""
_PARALLEL = "void spread(void (*work)(void)) {\n#pragma omp parallel\nwork();\n}\n"
_LONG = 3000
_QUICK_GCC = ("-O1", "--param=ira-max-conflict-table-size=0", "-fno-dse", "-fno-tree-pta")
"""For a source of more than `_LONG` lines. They turn off the parts of gcc that take quadratic time in a long block."""

_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


class ToolchainError(RuntimeError):
    """There is no C compiler, or it failed."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    vector_bytes: int
    fingerprint: str
    """Changes with the compiler, its flags, the processor's features and the headers."""
    quick: tuple[str, ...] = ()
    prebuilt: Callable[[str], ctypes.CDLL] | None = None
    """In place of a compiler: gives each of the package's own libraries, by its `library_name`."""

    @property
    def has_openmp(self) -> bool:
        return "-fopenmp" in self.command

    def flags_for(self, source: str) -> tuple[str, ...]:
        return self.quick if source.count("\n") > _LONG else ()

    def build(self, source: str, library: Path, headers: Path = HEADERS) -> None:
        quick = self.flags_for(source)
        run_compiler(
            [*self.command, *quick, "-shared", f"-I{headers}", "-x", "c", "-", "-o", str(library), "-lm"], source
        )


def names_in(command: Iterable[str]) -> list[str]:
    """The words before its flags: any launcher, such as ccache, and the compiler."""
    return list(itertools.takewhile(lambda word: not word.startswith("-"), command))


def find_toolchain(processor: tuple[str, ...] = (_NATIVE,), openmp: bool = True) -> Toolchain:
    """The compiler in `CC`, or else the first of the usual names. `processor` holds the flags that name one."""
    command = os.environ.get("CC", "").strip() or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    if command is None:
        raise ToolchainError("no C compiler was found")
    return _inspect(command, processor, openmp)


@functools.cache
def _links(*command: str) -> bool:
    with tempfile.TemporaryDirectory(prefix="gnnopt-") as folder:
        try:
            run_compiler([*command, "-fPIC", "-shared", "-x", "c", "-", "-o", f"{folder}/probe.so"], _PARALLEL)
        except ToolchainError:
            return False
    return True


@functools.cache
def _inspect(compiler: str, processor: tuple[str, ...], openmp: bool) -> Toolchain:
    try:
        words = shlex.split(compiler)
    except ValueError as error:
        raise ToolchainError(f"the C compiler in CC, {compiler!r}, is no command: {error}") from error
    names = names_in(words)
    options = words[len(names) :]
    # The user's own options may name another processor than this one, but not than one that was asked for.
    flags = (*processor, *options) if processor == (_NATIVE,) else (*options, *processor)
    threads = next((x for x in _THREADS[not openmp : -1] if _links(*names, *x, *options)), _THREADS[-1])
    command = (*names, *_FLAGS, *threads, *flags)
    macros = sorted(run_compiler([*command, "-dM", "-E", "-x", "c", "-"], "").splitlines())
    defined = {line.split()[1] for line in macros if line.startswith("#define ")}
    vector_bytes = 64 if "__AVX512F__" in defined else 32 if "__AVX2__" in defined else 16
    headers = [path.read_text() for path in sorted(HEADERS.glob("*.h"))]
    fingerprint = hashlib.sha256(repr((command, macros, headers)).encode()).hexdigest()
    return Toolchain(command, vector_bytes, fingerprint, () if "__clang__" in defined else _QUICK_GCC)


def run_compiler(command: list[str], source: str, folder: Path | None = None) -> str:
    """Another thread may fork meanwhile. Its child must get no writing end of a pipe, or this would wait for it."""
    with tempfile.TemporaryFile("w+") as given:
        given.write(source)
        given.seek(0)
        try:
            with _starting:
                process = subprocess.Popen(
                    command, stdin=given, stdout=PIPE, stderr=PIPE, cwd=folder, text=True, errors="replace"
                )
        except OSError as error:
            raise ToolchainError(f"the C compiler {command[0]!r} cannot be run: {error.strerror}") from error
    output, errors = process.communicate()
    if process.returncode:
        raise ToolchainError(f"the C compiler {command[0]!r} failed: {errors.strip()[:2000]}")
    return output
