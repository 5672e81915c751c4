"""The ranks compare their programs at each capture, and at each call the values that all should hold."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from gnnopt.capture.gradients import TRACKED
from gnnopt.compat.operators import schema_of
from gnnopt.graph.parts import Holder
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, SymbolicEdges, calls, is_tensor, op_name, shape, value
from gnnopt.sharding.inputs import ShardedCall
from gnnopt.sharding.ranks import Ranks, RanksError, digest

aten = torch.ops.aten


def listing(program: Program | None) -> list[tuple[str, str]]:
    """A text and a line for each operator, which are alike on all ranks. Devices and copies may differ."""
    names: dict[Node, str] = {}
    lines: list[tuple[str, str]] = []

    def spelt(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return names[x]
        return x.type if isinstance(x, torch.device) else getattr(x, "__name__", x)

    for node in program.graph.nodes if program else ():
        if calls(node, aten.alias.default, aten.clone.default):
            names[node] = names[node.args[0]]
            continue
        operands: Any = fx.node.map_aggregate((node.args, node.kwargs), spelt)
        if node.op == "call_function" and is_tensor(node) and not node.args and not schema_of(node.target):
            operands = _summary(node.target())
        kind = f"{list(shape(node))} {value(node).dtype}" if is_tensor(node) else ""
        needs = " that needs a gradient" * (is_tensor(node) and value(node).requires_grad)
        names[node] = f"%{len(lines)}"
        what = "an input" if node.op == "placeholder" else f"{op_name(node)}{operands}"
        lines.append((f"{what} {kind}{needs}".strip(), info(node).where))
    return lines


def mark_of(program: Program | None) -> int:
    return digest(*(text for text, _ in listing(program)))


def compare_programs(program: Program | None, ranks: Ranks) -> None:
    if len({mark for (mark,) in ranks.meet("has made a program", [mark_of(program)])}) == 1:
        return
    first, *others = ranks.each(listing(program))
    for rank, other in enumerate(others, 1):
        for (ours, where), (theirs, there) in itertools.zip_longest(first, other, fillvalue=("nothing", "")):
            if ours != theirs:
                raise RanksError(
                    f"{where or there or 'gnnopt'}: the ranks disagree on the program: rank 0 has {ours}, "
                    f"where rank {rank} has {theirs}. Give all the same model, mode and settings"
                )


def _summary(x: Tensor) -> list[float]:
    x = (torch.view_as_real(x) if x.is_complex() else x).detach().flatten()
    wide = torch.float64 if x.is_floating_point() else torch.int64
    return torch.stack(
        [part.sum(dtype=wide) for part in (x if x.dtype == torch.bool else x.abs(), x[::2], x[: len(x) // 2])]
    ).tolist()


def _contents(x: Any) -> Any:
    """Floating-point numbers on a device stay there."""
    if not isinstance(x, Tensor):
        return repr(x)
    if not x.is_cpu and (x.is_floating_point() or x.is_complex()):
        return repr(_summary(x))
    flat = x.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()


class WholeInputs:
    """Ranks whose weights have drifted apart would otherwise add up the work of different models."""

    def __init__(self, program: Program, call: ShardedCall) -> None:
        given = [x for x in program.graph.find_nodes(op="placeholder") if x.users]
        # Not through a source that does more than read.
        sources = [info(x).source for x in given if not isinstance(value(x), SymbolicEdges)]
        self._sources = [x.operands[0] if getattr(x, "template", "") == TRACKED else x for x in sources]
        self._names = [call.names.get(id(source(call)), "a number or a size") for source in self._sources]

    def compare(self, call: ShardedCall, doing: str) -> None:
        given, ranks = zip(self._names, (source(call) for source in self._sources), strict=True), call.part.ranks
        whole = [(name, x) for name, x in given if not isinstance(x, Holder) and call.held(x) is None]
        marks = ranks.meet(doing, [digest(*(_contents(x) for _, x in whole))], mark=len(whole))
        if marks.count(marks[0]) == len(marks):
            return
        # Unlike processors may round an optimiser's step differently.
        is_real = [isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for _, x in whole]
        first, *others = ranks.each(
            [_summary(x) if real else digest(_contents(x)) for real, (_, x) in zip(is_real, whole, strict=True)]
        )
        for rank, other in enumerate(others, 1):
            for (name, _), real, a, b in zip(whole, is_real, first, other, strict=True):
                if not (np.allclose(a, b, 0, 1e-6 * np.nan_to_num(a[0], posinf=0), equal_nan=True) if real else a == b):
                    raise RanksError(
                        f"ranks 0 and {rank} disagree on the values of {name}, which each holds whole. Give all the "
                        "same, and keep weights alike: DistributedDataParallel does, and so does adding up gradients"
                    )
