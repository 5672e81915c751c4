"""`gnnopt doctor`."""

import importlib
import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import typer

from gnnopt.cli import cache, common
from gnnopt.disk import cache_directory
from gnnopt.words import counted


class Finding(NamedTuple):
    status: Literal["ok", "absent", "fault"]
    """Absent is for what gnnopt works without."""
    detail: str
    cure: str = ""


_Check = tuple[Callable[[], Finding], str]
"""With the cure if it raises."""


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _is_installed(module: str) -> bool:
    return sys.modules.get(module) is not None or importlib.util.find_spec(module) is not None


def _python() -> Finding:
    return Finding("ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")


def _torch() -> Finding:
    import torch

    if torch.__version__ < "2.11":
        return Finding("fault", f"{torch.__version__} is too old", "pip install 'torch>=2.11'")
    return Finding("ok", f"{torch.__version__}, {counted(torch.get_num_threads(), 'thread')}")


def _compiler() -> Finding:
    from gnnopt.kernels.cpu.toolchain import names_in
    from gnnopt.runtime.backends import cpu_toolchain

    toolchain = cpu_toolchain()
    names = names_in(toolchain.command)
    banner = subprocess.run([*names, "--version"], capture_output=True, text=True, check=False).stdout
    name = banner.partition("\n")[0] or names[-1]
    threads = "OpenMP" if toolchain.has_openmp else "POSIX threads"
    return Finding("ok", f"{name}, with {threads} and {8 * toolchain.vector_bytes}-bit vectors")


def _gpu() -> Finding:
    import torch

    from gnnopt.runtime.probation import kind_of

    if torch.cuda.is_available():
        names = [kind_of(torch.device("cuda", i)) or "" for i in range(torch.cuda.device_count())]
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return Finding("ok", "; ".join([*names, toolkit]))
    if torch.version.cuda is None:
        cure = "To use an NVIDIA GPU, install a CUDA build of torch: https://pytorch.org/get-started"
        return Finding("absent", "this torch is built without CUDA", cure)
    cure = "Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for this CUDA"
    if not shutil.which("nvidia-smi"):
        cure = "To use an NVIDIA GPU, install its driver"
    return Finding("absent", f"torch, built for CUDA {torch.version.cuda}, sees no device", cure)


def _optional(module: str, cure: str) -> Finding:
    if not _is_installed(module):
        return Finding("absent", "not installed", cure)
    return Finding("ok", importlib.import_module(module).__version__)


def _dgl() -> Finding:
    if not _is_installed("dgl"):
        return Finding("absent", "not installed", _DGL_CURE)
    from gnnopt import import_dgl

    return Finding("ok", f"{import_dgl().__version__}; call gnnopt.import_dgl() before importing it")


def _cache() -> Finding:
    cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_directory()):
        return Finding("ok", cache.describe())


_DGL_CURE = "On Python 3.11 or 3.12: pip install 'dgl>=1.1.3' packaging"
_TRITON_CURE = "For GPU kernels, on Linux: pip install 'gnnopt[triton]'"
_PYG_CURE = "For PyG models: pip install 'torch-geometric>=2.6'"
_REPORT = "Please report it, with all of this output"
_CHECKS: dict[str, _Check] = {
    "gnnopt": (lambda: Finding("ok", _version("gnnopt")), ""),
    "Python": (_python, ""),
    "torch": (_torch, "pip install --force-reinstall 'torch>=2.11'"),
    "C compiler": (
        _compiler,
        "Install gcc or clang, or name one in CC. Until then models run in plain torch",
    ),
    "GPU": (_gpu, "Reinstall torch and the NVIDIA driver"),
    "Triton": (lambda: _optional("triton", _TRITON_CURE), _TRITON_CURE),
    "DGL": (_dgl, _DGL_CURE),
    "PyG": (lambda: _optional("torch_geometric", _PYG_CURE), _PYG_CURE),
    "kernel cache": (_cache, "Set GNNOPT_CACHE_DIR to a folder that you can write. Until then each run builds afresh"),
}


def _examine(check: Callable[[], Finding], cure: str) -> Finding:
    try:
        return check()
    except Exception as error:
        cause = error.__cause__ or error
        return Finding("fault", f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}", cure)


def _kernels(device: str | None) -> Iterator[tuple[str, _Check]]:
    """The checks of each kind of kernel, or the one reason why there are none."""
    import torch

    from gnnopt.cli import samples
    from gnnopt.runtime import backends

    def check(name: str) -> Finding:
        problem, detail = samples.examine(name, place)
        return Finding("fault", detail, _REPORT) if problem else Finding("ok", detail)

    place = torch.empty(0, device=device or "cuda").device
    try:
        backends.select("auto", place)
    except backends.NoKernels as error:
        absent = Finding("absent", f"{error.args[0]}, so models run in plain torch on {place}", error.args[1].strip())
        yield "kernels", (lambda: absent, "")
    else:
        names = [name for name in samples.SAMPLES if place.type != "cpu" or "tiles" not in name]
        yield from ((name, (partial(check, name), _REPORT)) for name in names)


def doctor(device: common.Device = None, as_json: common.Json = False) -> None:
    """Check the installation, with a cure for each fault.

    On a GPU, or on the device that is named, each kind of kernel is also compared with plain torch.
    Exits with 1 if there is a fault. Something that is optional and absent is no fault.
    """
    findings: dict[str, Finding] = {}

    def checks() -> Iterator[tuple[str, _Check]]:
        yield from _CHECKS.items()
        yield from _kernels(device) if device or findings["GPU"].status == "ok" else ()

    with common.working() as progress:
        for name, (check, cure) in checks():
            progress(f"Checking {name}")
            findings[name] = _examine(check, cure)
    if as_json:
        common.print_json({"format": 1, "checks": {name: finding._asdict() for name, finding in findings.items()}})
    else:
        for name, finding in findings.items():
            colour = {"ok": "green", "absent": "yellow", "fault": "red"}[finding.status]
            typer.echo(f"{name:14}{typer.style(f'{finding.status:8}', fg=colour)}{finding.detail}")
            if finding.cure:
                typer.echo(f"{'':22}{finding.cure}")
    if any(finding.status == "fault" for finding in findings.values()):
        raise typer.Exit(1)
