"""The pipeline from a captured program to one whose message passing is all in regions."""

from collections.abc import Callable, Collection

from gnnopt.ir.program import Program
from gnnopt.ir.verify import signature, verify
from gnnopt.passes.fuse import fuse, isolate
from gnnopt.passes.recompute import recompute
from gnnopt.passes.reorder import reorder

Pass = Callable[[Program], None]

# Each stage: its name, what it does, and what takes its place when it is switched off.
_STAGES: tuple[tuple[str, Pass, Pass | None], ...] = (
    ("reorder", reorder, None),
    ("fuse", fuse, isolate),
    ("recompute", recompute, None),
)
PASSES = tuple(name for name, _, _ in _STAGES)


def optimise(captured: Program, passes: Collection[str]) -> Program:
    verify(captured, "capture")
    expected = signature(captured)
    program = captured.copy()
    program.prune()
    for name, enabled, disabled in _STAGES:
        if stage := enabled if name in passes else disabled:
            stage(program)
            verify(program, name, expected)
    return program
