"""`gnnopt run`: starts a script as `python` does. `profiling/job` has what happens to its modules."""

import atexit
import builtins
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple, NoReturn

from gnnopt.profiling.job import processes

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_USAGE = "gnnopt run [--html FILE] [--compare] SCRIPT [ARGS], or -m MODULE in place of SCRIPT"


class Request(NamedTuple):
    target: list[str]
    """The script, or -m and the module."""
    arguments: list[str]
    html: str | None
    compare: bool


def parse(arguments: Sequence[str]) -> Request | None:
    """None if help is asked for. An option parser would take `--` and the options after `-m MODULE` for its own."""
    rest, html, compare = list(arguments), None, False
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        if option in ("-h", "--help"):
            return None
        if option == "--":
            break
        if option in ("-m", "--html") and not rest:
            _refuse(f"{option} needs a value: {_USAGE}")
        if option.startswith("-m"):
            return Request(["-m", option[2:] or rest.pop(0)], rest, html, compare)
        if option == "--compare":
            compare = True
        elif option.partition("=")[0] == "--html":
            html = _checked_page(option.partition("=")[2] if "=" in option else rest.pop(0))
        else:
            _refuse(f"there is no option {option!r}. The script's own come after it: {_USAGE}")
    if not rest:
        _refuse(f"the script is missing: {_USAGE}")
    if not os.path.exists(rest[0]):
        _refuse(f"there is no file {rest[0]!r}")
    return Request(rest[:1], rest[1:], html, compare)


def _checked_page(name: str) -> str:
    """Absolute, since the script may change its directory."""
    from pathlib import Path

    import typer

    from gnnopt.cli.common import check_page

    if Path(name).is_dir():
        _refuse(f"--html needs a file, and {name!r} is a folder")
    try:
        check_page(Path(name))
    except typer.BadParameter as error:
        _refuse(f"--html: {error.message}")
    return os.path.abspath(name)


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main(arguments: Sequence[str]) -> None:
    """Returns only to have the help shown. What the script raises is left to Python, which ends the process."""
    if not (request := parse(arguments)):
        return
    interrupted: list[bool] = []
    # Registered first, so that they run after the script's own, and after its threads have ended.
    atexit.register(_stay_interrupted, interrupted)
    processes.start(request.target, request.html, request.compare)
    try:
        _execute(request)
    except SystemExit:
        raise
    except BaseException as error:
        interrupted.append(isinstance(error, KeyboardInterrupt))
        _hide_own_frames()
        raise
    sys.exit()


def _execute(request: Request) -> None:
    module: Any = ModuleType("__main__")
    module.__builtins__, module.__annotations__ = builtins, {}
    sys.modules["__main__"] = module
    sys.argv[:] = [request.target[0], *request.arguments]
    # What `python -m` itself calls. `run_module` would put `__main__` back before threads and `atexit` end.
    run_as_main = vars(runpy)["_run_module_as_main"]
    if len(request.target) == 2:
        _search_first(os.getcwd())
        return run_as_main(request.target[1])
    path = os.path.join(os.getcwd(), request.target[0])
    if _holds_modules(path):
        sys.path[: not sys.flags.safe_path] = [path]
        return run_as_main("__main__", alter_argv=False)
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    module.__file__, module.__cached__, module.__loader__ = path, None, loader
    if isinstance(loader, SourcelessFileLoader):
        code: Any = loader.get_code("__main__")
    else:
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def _holds_modules(path: str) -> bool:
    """Whether it is a folder or a zip file."""
    if path.endswith(".py") and not os.path.isdir(path):
        return False
    import pkgutil

    return pkgutil.get_importer(path) is not None


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _hide_own_frames() -> None:
    scripts_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code is not _execute.__code__:
            trace = trace.tb_next
        sys.excepthook = scripts_hook
        scripts_hook(kind, error.with_traceback(trace := _without_own(trace)), trace)

    sys.excepthook = hook


def _without_own(trace: TracebackType | None) -> TracebackType | None:
    """The compiler's frames stay where it is the one that raised."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        file, module = entry.tb_frame.f_code.co_filename, entry.tb_frame.f_globals.get("__name__") or ""
        is_own = file.startswith(_PACKAGE) and not module.startswith("gnnopt.models")
        is_launchers = module.startswith((__name__, "gnnopt.profiling.job", "gnnopt.compat.modules"))
        is_last = trace is None or trace.tb_frame.f_code.co_filename.startswith(_PACKAGE)
        if not is_launchers and (is_last or not is_own):
            entry.tb_next, trace = trace, entry
    return trace


def _stay_interrupted(interrupted: list[bool]) -> None:
    """Python ends by SIGINT only if the last string it evaluated was interrupted, and imports evaluate some."""
    if any(interrupted):
        try:  # noqa: SIM105
            exec("raise KeyboardInterrupt")
        except KeyboardInterrupt:
            pass
