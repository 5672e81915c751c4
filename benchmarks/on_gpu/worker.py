"""Runs cases in a process of their own, which reports each figure as soon as it has it."""

import logging
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from workloads.catalogue import fallbacks

from gnnopt.log import logger
from gnnopt.runtime import probation
from on_gpu.contest import Figures


class Case(NamedTuple):
    function: Callable[..., Iterator[Figures]]
    args: tuple[Any, ...]
    """After the device."""

    @property
    def is_parity(self) -> bool:
        return self.function.__name__.endswith("parity")


class _Searches(logging.Handler):
    """Keeps what each search of launch settings measured, in milliseconds, the winner first."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, float]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if times := getattr(record, "launch_times", None):
            self.found.append({" ".join(map(str, settings)): ms for settings, ms in times.items()})


def execute(case: Case, device: str, report: Callable[[Figures], Any]) -> None:
    """A fallback is recorded, and fails only a check of parity."""
    searches, level = _Searches(), logger.level
    logger.addHandler(searches)
    logger.setLevel(logging.INFO)
    torch.manual_seed(0)
    with fallbacks() as seen, probation.afresh():

        def notes() -> Figures:
            return {name: x for name, x in {"fallbacks": seen, "searches": searches.found}.items() if x}

        try:
            for figures in case.function(device, *case.args):
                report(figures | notes())
            if seen and case.is_parity:
                raise ValueError("something fell back")
        except Exception as error:
            text = {"error": f"{type(error).__name__}: {error}"[:2000], "traceback": traceback.format_exc()[-4000:]}
            report(text | notes())
    logger.removeHandler(searches)
    logger.setLevel(level)


def _serve(connection: Any, device: str) -> None:
    while True:
        execute(connection.recv(), device, connection.send)
        connection.send(None)


class Worker:
    """A fault on the device spoils its whole process, so any failure gets a new one."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._process: Any = None

    def run(self, case: Case, seconds: float, result: Figures, changed: Callable[[], Any]) -> None:
        """Fills `result` as figures arrive. A peer that hangs or kills the process takes only its own."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._device))
            self._process.start()
            theirs.close()
        deadline, fault, peer = time.monotonic() + seconds, "out of time", None
        try:
            self._connection.send(case)
            while self._connection.poll(max(deadline - time.monotonic(), 0)):
                if (figures := self._connection.recv()) is None:
                    fault = ""
                    break
                peer = figures.pop("running", peer)
                result |= figures
                changed()
        except (EOFError, OSError):
            fault = "the process died"
        if fault:
            result |= {peer: {"failure": fault}} if peer else {"error": fault}
        if "error" in result or any(isinstance(x, dict) and "failure" in x for x in result.values()):
            self.stop()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
