"""gnnopt logs under the name "gnnopt": captures at INFO, and stages and caches at DEBUG."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

logger = logging.getLogger("gnnopt")
PATIENCE = 2.0
"""Seconds before a terminal is shown any progress."""
around_stage: Callable[[], AbstractContextManager[object]] = nullcontext
"""Replaced by whoever adds up the time spent compiling."""


class _Progress(threading.local):
    show: Callable[[str], None] | None = None


_progress = _Progress()


@contextmanager
def timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    note_progress(stage)
    with around_stage():
        yield
    logger.debug("%s took %.1f ms", stage, 1000 * (time.perf_counter() - start))


def note_progress(stage: str) -> None:
    if _progress.show:
        _progress.show(stage)


@contextmanager
def showing_progress(task: str) -> Iterator[None]:
    """On a terminal, a line that names the present stage, once the task has taken a while. It leaves nothing behind."""
    if _progress.show or not getattr(sys.stderr, "isatty", bool)():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("line")
    line = Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    timer = threading.Timer(PATIENCE, line.start, [True])
    _progress.show = lambda stage: spinner.update(text=Text(f"gnnopt is compiling {task}: {stage}"))
    with ExitStack() as stack:
        timer.start()
        for step in (line.stop, timer.join, timer.cancel, lambda: setattr(_progress, "show", None)):
            stack.callback(step)
        yield
