"""Beside eager DGL where a cliff could hide: a small graph, other widths and heads, and a huge hub."""

import itertools
from collections.abc import Iterator
from typing import Any

import gnnopt
from suite.cases import CASES, HEADS, WIDTH, Row, edges_of, equal_layers, inputs, with_loops
from suite.race import MODES, Settings, milliseconds, race, step_of


def _against_dgl(name: str, graph: Any, on: Settings, mode: str, width: int = WIDTH, heads: int = HEADS) -> Row:
    model, args = equal_layers(name, width, width, heads)[0], (graph, *inputs(name, graph, width))
    steps = {"DGL": step_of(model, args, mode), "gnnopt": step_of(gnnopt.compile(model, strict=True), args, mode)}
    times = race(name, steps, on.rounds)
    return {**times, "speed": times["DGL"] / times["gnnopt"]}


def small(on: Settings) -> Iterator[Row]:
    for dataset in on.graphs or ("cora",):
        graph = with_loops(edges_of(on.data, dataset))
        for name, mode in itertools.product(on.layers, MODES):
            yield {"layer": name, "graph": dataset, "mode": mode, **_against_dgl(name, graph, on, mode), "target": 1}


def widths(on: Settings) -> Iterator[Row]:
    for dataset in on.graphs or ("amazon_photo",):
        graph = with_loops(edges_of(on.data, dataset))
        for name in on.layers:
            for heads, width in itertools.product((1, 8) if CASES[name].has_heads else (1,), (16, 64, 100, 256)):
                row = _against_dgl(name, graph, on, "training", width, heads)
                yield {"layer": name, "graph": dataset, "heads": heads, "width": width, **row}


def hub(on: Settings) -> Iterator[Row]:
    """The graph as it is, and with half of all edges turned to enter or leave one node."""
    for dataset in on.graphs or ("github",):
        edges = edges_of(on.data, dataset)
        src, dst = edges.src.clone(), edges.dst.clone()
        src[0::4], dst[1::4] = 0, 0
        plain, starred = with_loops(edges), with_loops(gnnopt.Graph(src, dst, edges.num_nodes))
        for name in on.layers:
            row, model = _against_dgl(name, starred, on, "training"), gnnopt.compile(equal_layers(name)[0], strict=True)
            steps = {str(g is plain): step_of(model, (g, *inputs(name, g)), "training") for g in (starred, plain)}
            for step in steps.values():
                step()
            with_hub, without = milliseconds(steps, on.rounds).values()
            yield {"layer": name, "graph": dataset, **row, "time over that with no hub": with_hub / without}
