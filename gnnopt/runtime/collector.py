"""Puts off Python's full collections while a model is compiled.

Capture makes many objects that last, and each full collection that they set off walks all of torch's too.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 2**20
_turn = threading.Lock()


@contextmanager
def without_full_collections() -> Iterator[None]:
    if not _turn.acquire(blocking=False):
        yield
        return
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _RARELY)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == _RARELY:
            gc.set_threshold(*now[:2], old)
        _turn.release()
