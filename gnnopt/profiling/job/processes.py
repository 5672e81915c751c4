"""Sets up each process of a job, and has one of them report.

The script's own children, however they start, leave their figures in a folder for it. Under `torchrun` each rank is a
job of its own, and only the first reports.
"""

import atexit
import marshal
import os
import sys
from types import ModuleType
from typing import Any

from gnnopt.profiling.job.imports import Importing
from gnnopt.profiling.job.tally import tally

_CHILD = "from gnnopt.profiling.job import processes; processes.join({!r}, {!r}, {!r})"
_AGAIN = _CHILD + "; import sys; from gnnopt.cli.run import main; main(sys.argv[1:])"


class _Job:
    target: list[str]
    compare: bool
    folder: str | None = None
    first_process: int | None = None
    saving_process: int | None = None
    is_set_up = False


job = _Job()


def start(target: list[str], html: str | None, compare: bool) -> None:
    if job.is_set_up:
        return  # The script has started itself again.
    job.first_process = os.getpid()
    is_first_rank = "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"
    atexit.register(_finish, " ".join(target), html, os.getcwd(), is_first_rank)
    _set_up([os.path.realpath(target[0])] if len(target) == 1 else target, compare)


def join(target: list[str], compare: bool, folder: str) -> None:
    """In a child that is a new Python."""
    if not job.is_set_up:
        job.folder = folder
        _set_up(target, compare)


def _set_up(target: list[str], compare: bool) -> None:
    job.target, job.compare, job.is_set_up = target, compare, True
    after = {"torch": _take_modules, "multiprocessing.spawn": _follow_spawning, "subprocess": _follow_restarts}
    Importing({"dgl": _prepare_dgl, "torch_geometric": _build_ahead}, after)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_folder, after_in_child=tally.forget)


def _take_modules() -> None:
    from gnnopt.profiling.job import outermost

    outermost.install(job.compare, _note_call)
    _build_ahead()


def _build_ahead() -> None:
    """A core is free while a graph package is imported. A script that has none may never need a kernel."""
    if job.first_process == os.getpid() and "torch" in sys.modules and sys.modules.keys() & {"dgl", "torch_geometric"}:
        from gnnopt import disk

        if not disk.has_entries():
            from gnnopt.runtime.backends import build_ahead

            build_ahead()


def _prepare_dgl() -> None:
    """As `import_dgl` does, which would import torch first."""
    os.environ.setdefault("DGLBACKEND", "pytorch")
    sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))
    _build_ahead()


def _folder() -> str:
    if job.folder is None:
        import tempfile

        job.folder = tempfile.mkdtemp(prefix="gnnopt-run-")
    return job.folder


class _Joining:
    """Sets up the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_CHILD.format(job.target, job.compare, _folder()), {})


def _follow_spawning() -> None:
    """A child reads these data before it imports the script."""
    spawn: Any = sys.modules["multiprocessing.spawn"]
    data_for = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: data_for(name) | {"gnnopt": _Joining()}


def _follow_restarts() -> None:
    """A trainer may start its other ranks by running the script again."""
    import functools

    popen = sys.modules["subprocess"].Popen

    @functools.wraps(start_process := popen.__init__)
    def init(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, list | tuple) and len(args) > 1 and args[0] == sys.executable and not options.get("shell"):
            script = os.path.realpath(os.path.join(os.fsdecode(options.get("cwd") or ""), os.fsdecode(args[1])))
            if job.target in ([script], list(args[1:3])):
                args = [args[0], "-c", _AGAIN.format(job.target, job.compare, _folder()), *args[1:]]
        start_process(self, args, *rest, **options)

    popen.__init__ = init


def _note_call(count: int) -> None:
    """A child saves as it goes too, since a pool ends its workers without warning."""
    if count & (count - 1) == 0 or job.saving_process != os.getpid():
        if job.saving_process != os.getpid() != job.first_process:
            from multiprocessing.util import Finalize

            Finalize(None, _save, exitpriority=0)  # A forked child runs these, and not `atexit`'s.
        job.saving_process = os.getpid()
        if job.first_process != os.getpid():
            _save()


def _save() -> None:
    path = os.path.join(_folder(), str(os.getpid()))
    try:
        with open(draft := f"{path}.{id(tally.clock)}", "wb") as file:
            marshal.dump(tally.figures(), file)
        os.replace(draft, path)
    except OSError:
        pass  # The job is over, and has taken its folder away.


def _finish(title: str, html: str | None, directory: str, reports: bool) -> None:
    if job.first_process != os.getpid():
        return
    figures = [tally.figures()]
    if job.folder and os.path.isdir(job.folder):
        import shutil

        for name in filter(str.isdecimal, sorted(os.listdir(job.folder))):
            with open(os.path.join(job.folder, name), "rb") as file:
                figures.append(marshal.load(file))
        shutil.rmtree(job.folder, ignore_errors=True)
    if reports:
        from gnnopt.profiling.job.summary import report

        report(title, figures, html, job.compare, directory)
