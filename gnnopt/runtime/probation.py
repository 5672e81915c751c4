"""Kernels are trusted on a kind of GPU only after a trial there, and one that fails gives way to plain torch.

    probation.run(kernels, plain, x)                   # If `kernels(x)` raises: one warning, and `plain` from then on.
    probation.check(key, lambda: source, trial)        # Inside `kernels`. It raises unless `trial()` is or was true.

Verdicts are kept in Triton's own cache, beside the machine code.
"""

import contextlib
import functools
import hashlib
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from gnnopt.compat.state import without_autocast, without_dispatch_modes
from gnnopt.errors import KERNELS, FallbackWarning
from gnnopt.kernels.sequence import may_wait
from gnnopt.log import logger

T = TypeVar("T")

_NO_MEMORY = (MemoryError, torch.OutOfMemoryError)
_FILE, _PASSED = "gnnopt-verdict-1.txt", "passed"
_FAILURES = DIFFERED, _CRASHED = "its result differs from plain torch's", "it stopped the device"
_warned: set[str] = set()
_settings = {"trusts stored verdicts": True}


class KernelFailed(Exception):
    """In its trial."""


def unfitness(device: torch.device) -> tuple[str, str] | None:
    """Why Triton's kernels cannot run on this GPU, and the cure."""
    if torch.version.hip:
        return "there are no kernels for ROCm", ""
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability), ""
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return f"Triton cannot be imported ({error})", " On Linux, run `pip install 'triton>=3.6'`."
    return None


def kind_of(device: torch.device) -> str | None:
    """What a verdict holds for. None where kernels need no trial, since the tests run them."""
    if device.type != "cuda":
        return None
    return f"{torch.cuda.get_device_name(device)}, {torch.cuda.get_device_capability(device)}"


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Inside, new kernels have their trials again, and each failure warns again."""
    _warned.clear()
    _settings["trusts stored verdicts"] = False
    try:
        yield
    finally:
        _settings["trusts stored verdicts"] = True


class Probation:
    """Of kernels that stand or fall together, such as a region's and its derivatives'."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._kind, self._tried = device, kind_of(device), set[Hashable]()
        self.has_trials = self._kind is not None
        self.failure: str | None = None

    def run(self, kernels: Callable[..., T], plain: Callable[..., T], *args: Any) -> T:
        if self.failure:
            return plain(*args)
        try:
            return kernels(*args)
        except (*_NO_MEMORY, ValueError, Warning):
            raise  # A `ValueError` is the refusal of an argument.
        except Exception as error:
            # If this raises too, the fault is in the call.
            result = plain(*args)
            self._fail(error)
            return result

    def _fail(self, error: Exception) -> None:
        logger.info("a kernel failed on %s", self._device, exc_info=error)
        self.failure = f"a kernel failed on {self._device}: {_in_brief(error)}"
        if self.failure not in _warned:
            cure = f"Please report it, with the output of `gnnopt doctor --device {self._device}`."
            message = f"{self.failure}. Its work runs in plain torch, slowly. {cure}"
            warnings.warn_explicit(message, FallbackWarning, "gnnopt", 0, KERNELS)
            _warned.add(self.failure)

    def check(self, key: Hashable, identity: Callable[[], Any], trial: Callable[[], bool]) -> None:
        """`identity()` tells the kernels from all others, and has the same `repr` in every process."""
        if not self.has_trials or key in self._tried or not may_wait(self._device):
            return
        import triton
        from triton.runtime.cache import get_cache_manager

        everything = identity(), self._kind, triton.__version__, torch.__version__, _own_source()
        cache = get_cache_manager(hashlib.sha256(repr(everything).encode()).hexdigest())
        path = _settings["trusts stored verdicts"] and cache.get_file(_FILE)
        if (verdict := Path(path).read_text(errors="replace") if path else "") not in (_PASSED, *_FAILURES):
            cache.put(verdict := self._verdict(trial), _FILE, binary=False)
        if verdict in _FAILURES:
            raise KernelFailed(verdict)
        self._tried.add(key)

    def _verdict(self, trial: Callable[[], bool]) -> str:
        """An error gives none, since its cause, such as a missing compiler, may be gone in the next process."""
        wait = functools.partial(torch.cuda.synchronize, self._device) if self._device.type == "cuda" else bool
        wait()
        try:
            with torch.no_grad(), without_autocast(), without_dispatch_modes(), torch.device("cpu"):
                return _PASSED if trial() else DIFFERED
        except Exception as error:
            try:
                wait()
            except RuntimeError:
                return _CRASHED
            if isinstance(error, (*_NO_MEMORY, Warning)):
                raise
            raise KernelFailed(_in_brief(error)) from error


def _in_brief(error: BaseException) -> str:
    """Triton quotes the kernel's source, and gives the reason last."""
    if isinstance(error, KernelFailed):
        return str(error)
    last = (str(error).strip().splitlines() or [""])[-1]
    return f"{type(error).__name__}: {last.strip()[:200].rstrip('.')}"


@functools.cache
def _own_source() -> str:
    """Of the written kernels, the functions that generated ones call, and the formats that they read."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("*/triton/*.py"), *package.glob("graph/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
