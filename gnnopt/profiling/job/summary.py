"""A job's figures as rows of text, which stderr and the page both show."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from gnnopt.profiling.job.tally import BACKWARD, COMPARING, FORWARD, PHASES, Row
from gnnopt.profiling.sections import Section, duration, short
from gnnopt.words import counted

_SHOWN_PROBLEMS = 8


def report(script: str, processes: list[dict[str, Any]], html: str | None, compare: bool, folder: str) -> None:
    """The first process is the script's own. The time is that of the one which ran the model most."""
    busiest = max(processes, key=lambda x: x["seconds"][FORWARD] + x["seconds"][BACKWARD])
    rows, title = _merged(processes), f"gnnopt run {script}: {duration(sum(processes[0]['seconds']))}"
    title += f", {counted(steps, 'step')}" if (steps := busiest["steps"]["count"]) else ""
    sections = [
        _modules(rows, folder),
        _time(busiest["seconds"], len(processes)),
        *([_comparison(rows, folder)] if compare else []),
    ]
    lines = [title, *(line for section in sections for line in _lines(section))]
    if html:
        from gnnopt.profiling.job.page import write

        try:
            write(html, title, sections, busiest["steps"])
            lines.append(f"Wrote {html}")
        except OSError as error:
            lines.append(f"error: {html}: {error.strerror}")
    # The script may have closed either stream, or have put its log in the place of stderr.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print("", *lines, sep="\n", file=sys.__stderr__, flush=True)


def _merged(processes: list[dict[str, Any]]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for given in (row for process in processes for row in process["rows"]):
        row = rows.setdefault((given["name"], given["where"]), Row(given["name"], given["where"]))
        for name in ("modules", "calls", "compiled_calls", "seconds"):
            vars(row)[name] += given[name]
        for name in ("passes_messages", "losses", "breaks"):
            vars(row)[name] |= given[name]
        row.not_compared = row.not_compared or given["not_compared"]
        for mode, samples in given["samples"].items():
            row.samples.setdefault(mode, []).extend(samples)
    # Of the others, capture found that they pass no message.
    return [row for row in rows.values() if row.passes_messages or not row.seconds]


def _modules(rows: list[Row], folder: str) -> Section:
    cells, notes = [], []
    for row in rows:
        problems = row.losses | {key: "" for key in row.breaks if key not in row.losses}
        if not row.passes_messages:
            problems = {(row.where, "its only call was watched, to see whether it passes messages"): ""}
        elif not row.compiled_calls and not problems:
            problems = {(row.where, "its message passing ran eagerly"): ""}
        status = "not compiled" if not row.compiled_calls else "partly compiled" if problems else "compiled"
        name = f"{row.name} (x{row.modules:,})" if row.modules > 1 else row.name
        cells.append([name, short(row.where, folder), status, f"{row.calls:,}", duration(row.seconds)])
        notes += [f"{short(where, folder)}: {reason}. {then}".strip() for (where, reason), then in problems.items()]
    notes = list(dict.fromkeys(notes))
    if len(notes) > _SHOWN_PROBLEMS + 1:
        notes[_SHOWN_PROBLEMS:] = [f"And {len(notes) - _SHOWN_PROBLEMS} more."]
    if "gnnopt.runtime.module" in sys.modules:
        notes.append("What the script compiles itself is not listed.")
    title = "Modules that pass messages" if rows else "No module was found that passes messages."
    return Section(title, "lllrr", ["module", "line", "status", "calls", "compiling"], cells, notes)


def _time(seconds: list[float], processes: int) -> Section:
    cells = [
        [name, duration(x), f"{x / sum(seconds):.0%}"]
        for phase, (name, x) in enumerate(zip(PHASES, seconds, strict=True))
        if x or phase != COMPARING
    ]
    notes = [f"In the busiest of {processes} processes. Calls and compiling above are of them all."] * (processes > 1)
    if (ranks := os.environ.get("WORLD_SIZE", "1")) != "1" and processes == 1:
        notes.append(f"In the first of {ranks} ranks.")
    return Section("Where the time went", "lrr", ["part", "time", "share"], cells, notes)


def _comparison(rows: list[Row], folder: str) -> Section:
    cells, notes = [], []
    for row in rows:
        line = short(row.where, folder)
        for mode, samples in row.samples.items():
            # Eager's backward counts only where the job made one.
            pairs = [
                (forward + backward * bool(its_backward), its + its_backward)
                for forward, backward, its, its_backward in samples
            ]
            eager, compiled = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
            cells.append(
                [row.name, line, mode, str(len(pairs)), duration(eager), duration(compiled), f"{eager / compiled:.2f}x"]
            )
        if row.compiled_calls and not row.samples:
            notes.append(f"{row.name} at {line} was not compared: {row.not_compared or 'it had too few calls'}.")
    title = "Eager beside compiled: the call with the median gain, with its backward"
    headings = ["module", "line", "mode", "calls", "eager", "compiled", "gain"]
    return Section(title if cells else "No call was compared with eager.", "lllrrrr", headings, cells, notes)


def _lines(section: Section) -> Iterator[str]:
    """Without rich, whose import would add to every job."""
    yield from ("", section.title)
    table = [section.headings, *section.rows] if section.rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(row, widths, section.alignment, strict=True)
        yield "  " + "  ".join(x.ljust(n) if side == "l" else x.rjust(n) for x, n, side in cells).rstrip()
    yield from (f"  {note}" for note in section.notes)
