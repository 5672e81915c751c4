"""Turns generated source into Triton functions, and launches them. Triton keeps their machine code in its own cache."""

import functools
import hashlib
import linecache
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
"""Fixed by TRITON_INTERPRET when Triton is first imported."""

OPTIONS = {"enable_fp_fusion": False}
"""Backward recomputes values and relies on their rounding as in forward, so only explicit fma is fused."""

_NARROW_LIMIT = 2**30
"""Half of int32's range, as masked lanes compute offsets a little past a tensor's end."""

# The interpreter patches Triton's language for the length of a launch.
_interpreter_lock = threading.Lock()


@functools.cache
def load_module(source: str) -> ModuleType:
    module = ModuleType(f"gnnopt_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    # Triton reads a function's source back through `inspect`.
    file = f"{module.__name__}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return module


def launch(function: Any, grid: tuple[int, ...], args: Sequence[Any], **settings: Any) -> None:
    """Run a function on its tensors' device. It gets `INDEX`, a type wide enough for any offset into them."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    index = tl.int64 if max(map(torch.Tensor.numel, tensors)) >= _NARROW_LIMIT else tl.int32
    settings.update(OPTIONS, INDEX=index)
    if INTERPRETED:
        with _interpreter_lock, np.errstate(all="ignore"):
            function[grid](*args, **settings)
    elif tensors[0].is_cuda and tensors[0].get_device() != torch.cuda.current_device():
        with torch.cuda.device(tensors[0].device):
            function[grid](*args, **settings)
    else:
        function[grid](*args, **settings)
