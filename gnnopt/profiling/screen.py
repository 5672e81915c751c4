"""The first screen of `explain`, and the spellings that it shares with `profile`."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gnnopt.ir.domain import Domain
from gnnopt.profiling.sections import short
from gnnopt.words import counted, size

MODEL = "(model)"
_HEIGHT, _WIDTH = 24, 100
_NOTICEABLE = 0.002
_ROWS = {"node": "nodes", "src": "sources", "dst": "destinations", "edge": "edges"}


@dataclass(frozen=True)
class LayerSummary:
    name: str
    kind: str
    where: str
    """Of its message passing. Empty for a model that leaves all that to its layers."""
    status: str
    """compiled, partly compiled or not compiled"""
    done: tuple[str, ...]
    problems: tuple[str, ...]
    edge_bytes: int
    """Of the tensors with a row for each edge that its compiled forward still writes."""
    costliest: str
    costliest_where: str
    share: float
    """Of the compiled work, as counted from shapes."""


def spelt(shape: Sequence[int], domain: Domain = Domain.NONE) -> str:
    rows = [] if domain is Domain.NONE else [_ROWS.get(domain.value, "table rows")]
    return " x ".join([*rows, *(f"{n:,}" for n in shape)]) or "one number"


def listed(names: Sequence[str]) -> str:
    """`convs.0 to convs.5` where they count up."""
    parts = [re.split(r"(\d+)", name, maxsplit=1) for name in names]
    if len(names) > 2 and all(len(x) == 3 for x in parts):
        steps = {(x[0], int(x[1]) - i, x[2]) for i, x in enumerate(parts)}
        if len(steps) == 1:
            return f"{names[0]} to {names[-1]}"
    return ", ".join(names) if len(names) < 4 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def lines(layers: list[LayerSummary], exchanges: list[Any]) -> list[str]:
    """Equal layers share a row. Where not all rows fit, those with problems come first, and then the costliest."""
    alike = defaultdict(list)
    for x in (x for x in layers if x.where or x.problems or x.done or x.share >= _NOTICEABLE):
        reasons = tuple(problem.partition(": ")[2] for problem in x.problems)
        alike[x.kind, x.name == MODEL, x.status, reasons].append(x)
    rows = [(group, _row(group, sum(map(len, alike.values())) == 1)) for group in alike.values()]
    head, tail = _wrapped(_verdict([x for x in layers if x.where])), [""]
    if exchanges:
        largest = max(exchanges, key=lambda x: x.bytes)
        sent = f"{size(sum(x.bytes for x in exchanges))} in {counted(len(exchanges), 'exchange')}"
        most = f"{size(largest.bytes)} of {largest.what} ({short(largest.where)})"
        head += _wrapped(f"In forward this rank sends {sent}. The largest is {most}.")
    if any(x.share for x in layers):
        tail += ["Costs are estimated from shapes; profile measures them."]
    room, shown = _HEIGHT - len(head) - len(tail) - 1, list[Any]()
    for group, row in sorted(rows, key=lambda x: (not x[0][0].problems, -sum(layer.share for layer in x[0]))):
        room -= len(row) + 1
        shown += [group] * (room >= 0 or not shown)
    if left := [x for group, _ in rows if group not in shown for x in group]:
        tail[1:1] = [f"Not shown: {listed([x.name for x in left])}, with {_share(left)}."]
    return [*head, *(line for group, row in rows if group in shown for line in ["", *row]), *tail]


def _verdict(layers: list[LayerSummary]) -> str:
    statuses = [x.status for x in layers]
    counts = [f"{statuses.count(x)} {x}" for x in ("compiled", "partly compiled", "not compiled") if x in statuses]
    return f"Layers that pass messages: {', '.join(counts) or 'none'}."


def _share(layers: list[LayerSummary]) -> str:
    share = sum(x.share for x in layers)
    return f"{'under 1%' if share < 0.01 else f'about {share:.0%}'} of the work"


def _row(layers: list[LayerSummary], is_alone: bool) -> list[str]:
    first, costliest = layers[0], max(layers, key=lambda x: x.share)
    title = listed([x.name for x in layers]) + f" ({first.kind})" * (first.name != first.kind)
    if first.name == MODEL:
        title = first.kind if is_alone else f"The rest of {first.kind}"
    if places := [*dict.fromkeys(short(x.where) for x in layers if x.where)]:
        title += f" at {listed(places)}"
    has_share = not is_alone and first.status != "not compiled"
    row = _wrapped(f"{title}: {first.status}{f', {_share(layers)}' * has_share}")
    for problem in first.problems[:2]:
        row += _wrapped(f"Not compiled: {problem}.", "  ")
    if len(first.problems) > 2:
        row += [f"  And {counted(len(first.problems) - 2, 'more such call')}."]
    counts = Counter(note for x in layers for note in x.done)
    if done := ", ".join(note + f" (in {n} of {len(layers)})" * (n < len(layers)) for note, n in counts.items()):
        written = sum(x.edge_bytes for x in layers)
        stored = f" It still writes {size(written)} of edge tensors." if written else " It writes no edge tensor."
        row += _wrapped(f"{done.capitalize()}.{stored * bool(written or (first.where and not first.problems))}", "  ")
    if costliest.costliest and first.status != "not compiled":
        line = f" ({short(costliest.costliest_where)})" * (costliest.costliest_where != costliest.where)
        row += _wrapped(f"Costs most: {costliest.costliest}{line}.", "  ")
    return row


def _wrapped(text: str, indent: str = "") -> list[str]:
    whole_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", **whole_words)
