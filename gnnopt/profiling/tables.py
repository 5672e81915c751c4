"""A profile as rows of text, which the terminal and the page both show."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import astuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gnnopt.profiling.results import Cost, EdgeTensor, Figures, Layer, Run, Timing
from gnnopt.profiling.screen import listed, spelt
from gnnopt.profiling.sections import Section, duration, short
from gnnopt.words import counted, size

_SHOWN_TENSORS, _SHOWN_COSTS = 5, 8
_KINDS = {
    "product": "dense products",
    "kernel": "generated kernels",
    "operator": "torch's other operators",
    "exchange": "exchanges between ranks",
    "uncompiled": "Python and calls not compiled",
    "autograd": "autograd",
}
_NO_MEMORY = "out of memory"


def sections(profile: Figures) -> Iterator[Section]:
    yield _comparison(profile)
    if profile.costs:
        yield _costs(profile)
    alike = defaultdict(list)
    for layer in profile.layers:
        alike[layer.kind, repr(layer.edge_tensors)].append(layer)
    yield from map(_layers, alike.values())
    if not profile.compiled.out_of_memory:
        made = Counter((x.name, spelt(x.shape, x.domain), short(x.where)) for x in profile.report.materialised)
        kept, title = (
            [[name, shape, str(n), line] for (name, shape, line), n in made.items()],
            "Edge tensors in the compiled parts",
        )
        notes = [f"And {len(kept) - _SHOWN_COSTS} more."] * (len(kept) > _SHOWN_COSTS)
        yield Section(
            title if kept else f"{title}: none",
            "llrl",
            ["made by", "shape", "times", "line"],
            kept[:_SHOWN_COSTS],
            notes,
        )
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
    notes = [f"Medians, ± half the interquartile range, on {profile.device} with {counted(profile.threads, 'thread')}."]
    if profile.compile_seconds is not None:
        repaid = "" if profile.eager.out_of_memory else ", which is never repaid, as the compiled step is no faster"
        if profile.steps_to_repay is not None:
            repaid = f", repaid after {counted(profile.steps_to_repay, 'step')}"
        notes.append(f"Compile time: {profile.compile_seconds:.1f} s{repaid}.")
    if (difference := profile.difference) is None:
        notes.append("The results could not be compared.")
    elif difference.absolute is None:
        notes.append("The results differ: where one is finite, the other is not.")
    else:
        mode = ", in eval mode because the model draws random numbers" * difference.in_eval_mode
        amounts = f"{difference.relative:.0e} relative, {difference.absolute:.0e} absolute"
        notes.append(f"Largest difference in results: {amounts}{mode}.")
    return Section("One step", "lrrr", ["", "eager", "compiled", "gain"], rows, notes)


def _costs(profile: Figures) -> Section:
    """Layers that do the same at one line share a row."""
    total, by_kind = sum(x.seconds for x in profile.costs), Counter[str]()
    alike: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    for cost in profile.costs:
        alike[cost.what, cost.where].append(cost)
        by_kind[cost.kind] += cost.seconds  # type: ignore[assignment]
    order = {layer.name: i for i, layer in enumerate(profile.report.layers)}
    rows = []
    for seconds, (what, where) in sorted(
        ((sum(x.seconds for x in xs), key) for key, xs in alike.items()), reverse=True
    ):
        layers = listed(sorted({x.layer for x in alike[what, where]}, key=lambda name: order.get(name, 0)))
        rows.append([f"{seconds / total:.0%}", duration(seconds), what, layers, short(where)])
    shares = (f"{_KINDS[kind]} {x / total:.0%}" for kind, x in by_kind.most_common() if x > total / 200)
    notes = [f"In all: {', '.join(shares)}."]
    if profile.best_gain:
        products = f"The dense products take {duration(profile.product_seconds or 0)}"
        products += ", counting those inside kernels" * ((profile.product_seconds or 0) > 1.001 * by_kind["product"])
        notes.append(f"{products}. With them, compiling can gain at most {profile.best_gain:.1f}x.")
    headings = ["share", "time", "work", "layer", "line"]
    return Section(
        "Where the compiled step's time goes",
        "rrlll",
        headings,
        [x for x in rows[:_SHOWN_COSTS] if x[0] != "0%"],
        notes,
    )


def _total(tensors: list[EdgeTensor]) -> str:
    return size(sum(tensor.bytes for tensor in tensors))


def _layers(layers: list[Layer]) -> Section:
    """Those that make the same tensors."""
    layer = layers[0]
    tensors = layer.edge_tensors
    counts = Counter(map(astuple, tensors))
    shown = dict(list(counts.items())[:_SHOWN_TENSORS])
    rest = [x for x in tensors if astuple(x) not in shown]
    time = "" if layer.forward_seconds is None else f"{duration(layer.forward_seconds)} forward, "
    made = f"{_total(tensors)} of edge tensors" if tensors else "no edge tensors"
    rows = [
        [name + f", {n} times" * (n > 1), spelt(shape), size(taken), "yes" if is_saved else "no", short(where)]
        for (name, shape, taken, where, is_saved), n in shown.items()
    ]
    notes = [f"And {len(rest)} more, {_total(rest)} in all."] if rest else []
    headings = ["made by", "shape", "size", "saved", "line"]
    title = f"Eager layer {layer.name} ({layer.kind}): {time}{made}"
    if len(layers) > 1:
        title = f"Eager layers {listed([x.name for x in layers])} ({layer.kind}), each: {time}{made}"
    return Section(title, "llrll", headings, rows, notes)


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
