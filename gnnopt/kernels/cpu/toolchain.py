"""The C compiler: finding it, asking what the processor offers, and building with it."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

_HEADERS = Path(__file__).parent
_NATIVE = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_FLAGS = ("-O2", "-std=gnu11", "-fopenmp", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_LONG = 3000
_QUICK_GCC = ("-O1", "--param=ira-max-conflict-table-size=0", "-fno-dse", "-fno-tree-pta")
"""For a source of more than `_LONG` lines. They turn off the parts of gcc that take quadratic time in a long block."""


class ToolchainError(RuntimeError):
    """There is no C compiler, or it failed."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    vector_bytes: int
    fingerprint: str
    """Changes with the compiler, its flags, the processor's features and the headers."""
    quick: tuple[str, ...] = ()

    def build(self, source: str, library: Path) -> None:
        quick = self.quick if source.count("\n") > _LONG else ()
        _run([*self.command, *quick, "-shared", f"-I{_HEADERS}", "-x", "c", "-", "-o", str(library), "-lm"], source)


def find_toolchain() -> Toolchain:
    """The compiler in `CC`, or else the first of the usual names."""
    command = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    if command is None:
        raise ToolchainError("no C compiler was found")
    return _inspect(command)


@functools.cache
def _inspect(compiler: str) -> Toolchain:
    name, *options = shlex.split(compiler)
    # The user's own options come last, so that they can name another processor.
    command = (name, _NATIVE, *_FLAGS, *options)
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c", "-"], "").splitlines())
    defined = {line.split()[1] for line in macros if line.startswith("#define ")}
    vector_bytes = 64 if "__AVX512F__" in defined else 32 if "__AVX2__" in defined else 16
    headers = [path.read_text() for path in sorted(_HEADERS.glob("*.h"))]
    fingerprint = hashlib.sha256(repr((command, macros, headers)).encode()).hexdigest()
    return Toolchain(command, vector_bytes, fingerprint, () if "__clang__" in defined else _QUICK_GCC)


def _run(command: list[str], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise ToolchainError(f"the C compiler {command[0]!r} cannot be run: {error.strerror}") from error
    if done.returncode:
        raise ToolchainError(f"the C compiler {command[0]!r} failed: {done.stderr.strip()[:2000]}")
    return done.stdout
