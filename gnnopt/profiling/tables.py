"""A profile as rows of text, which the terminal and the page both show."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gnnopt.profiling.results import EdgeTensor, Figures, Layer, Run, Timing

_SHOWN_TENSORS = 5
_NO_MEMORY = "out of memory"


class Section(NamedTuple):
    title: str
    alignment: str
    """For each column, l or r."""
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{2 if seconds < 0.01 else 1}f} ms"


def size(count: float) -> str:
    unit = min(max((int(count).bit_length() - 1) // 10, 1), 4)
    return f"{count / 1024**unit:.1f} {' KMGT'[unit]}iB"


def short(where: str) -> str:
    """A file and line, from the working directory if it lies below that."""
    path = Path(where)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else where


def sections(profile: Figures) -> Iterator[Section]:
    yield _comparison(profile)
    yield from map(_layer, profile.layers)
    if not profile.compiled.out_of_memory:
        kept = [[x.name, str(list(x.shape)), short(x.where)] for x in profile.report.materialised]
        title = "Edge tensors in the compiled parts"
        yield Section(title if kept else f"{title}: none", "lll", ["made by", "for each edge", "line"], kept, [])
    if profile.ablations:
        yield _ablations(profile)
    if fallbacks := list(dict.fromkeys(profile.report.fallbacks + profile.report.breaks)):
        yield Section("Not compiled", "", [], [], [f"{short(x.where)}: {x.reason}" for x in fallbacks])


def _spread(timing: Timing | None) -> str:
    return f"{duration(timing.median)} ± {(timing.high - timing.low) / 2 / timing.median:.0%}" if timing else "-"


def _comparison(profile: Figures) -> Section:
    runs = profile.eager, profile.compiled

    def row(name: str, figure: Callable[[Run], float | None], show: Callable[[Run], str]) -> list[str]:
        before, after = map(figure, runs)
        gain = f"{before / after:.1f}x" if before and after else "-"
        return [name, *(_NO_MEMORY if run.out_of_memory else show(run) for run in runs), gain]

    rows = [
        row("forward", lambda run: getattr(run.forward, "median", None), lambda run: _spread(run.forward)),
        row("backward", lambda run: getattr(run.backward, "median", None), lambda run: _spread(run.backward)),
        row("time", lambda run: run.seconds, lambda run: duration(run.seconds or 0)),
        row("peak memory", lambda run: run.peak_bytes, lambda run: size(run.peak_bytes or 0)),
    ]
    notes = [f"Medians, ± half the interquartile range, on {profile.device} with {profile.threads} threads."]
    if profile.compile_seconds is not None:
        notes.append(f"Compile time: {profile.compile_seconds:.1f} s.")
    if (difference := profile.difference) is None:
        notes.append("The results could not be compared.")
    elif difference.absolute is None:
        notes.append("The results differ: where one is finite, the other is not.")
    else:
        mode = ", in eval mode because the model draws random numbers" * difference.in_eval_mode
        amounts = f"{difference.relative:.0e} relative, {difference.absolute:.0e} absolute"
        notes.append(f"Largest difference in results: {amounts}{mode}.")
    return Section("One step", "lrrr", ["", "eager", "compiled", "gain"], rows, notes)


def _total(tensors: list[EdgeTensor]) -> str:
    return size(sum(tensor.bytes for tensor in tensors))


def _layer(layer: Layer) -> Section:
    tensors, rest = layer.edge_tensors, layer.edge_tensors[_SHOWN_TENSORS:]
    time = "" if layer.forward_seconds is None else f"{duration(layer.forward_seconds)} forward, "
    made = f"{_total(tensors)} of edge tensors" if tensors else "no edge tensors"
    rows = [
        [x.name, " x ".join(f"{n:,}" for n in x.shape), size(x.bytes), "yes" if x.saved else "no", short(x.where)]
        for x in tensors[:_SHOWN_TENSORS]
    ]
    notes = [f"And {len(rest)} more, {_total(rest)} in all."] if rest else []
    headings = ["made by", "shape", "size", "saved", "line"]
    return Section(f"Eager layer {layer.name} ({layer.kind}): {time}{made}", "llrll", headings, rows, notes)


def _ablations(profile: Figures) -> Section:
    rows = []
    for step in profile.ablations:
        run = step.run
        time, peak = (_NO_MEMORY,) * 2 if run.out_of_memory else (duration(run.seconds or 0), size(run.peak_bytes or 0))
        shares = ["-" if share is None else f"{share:z.0%}" for share in (step.time_share, step.memory_share)]
        rows.append([f"+ {step.passes[-1]}" if step.passes else "none", time, shares[0], peak, shares[1]])
    note = "A share is a pass's part of what all the passes save, when they are added in this order."
    return Section("Passes", "lrrrr", ["", "time", "share", "peak memory", "share"], rows, [note])


def show(profile: Figures, console: Console) -> None:
    for number, section in enumerate(sections(profile)):
        console.print(Text("\n" * bool(number) + section.title, "bold"), soft_wrap=True)
        if section.rows:
            columns = [
                Column(heading, justify="left" if side == "l" else "right", overflow="fold", no_wrap=heading != "line")
                for heading, side in zip(section.headings, section.alignment, strict=True)
            ]
            table = Table(*columns, box=None, pad_edge=False, header_style="dim")
            for row in section.rows:
                table.add_row(*map(Text, row))
            # A pipe has no width to fit, and a path should stay whole for whatever reads it.
            lines = console.render_lines(
                table, console.options.update_width(console.width if console.is_terminal else 999), pad=False
            )
            for line in lines:
                text = Text.assemble(*((part.text, part.style or "") for part in line))
                text.rstrip()
                console.print(text, soft_wrap=True)
        for note in section.notes:
            console.print(Text(note), soft_wrap=True)


def as_text(profile: Figures) -> str:
    text = io.StringIO()
    show(profile, Console(file=text, force_terminal=False, force_jupyter=False))
    return text.getvalue().rstrip()
