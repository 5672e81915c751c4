"""The pipeline from a captured program to one whose message passing is all in regions."""

from collections.abc import Callable, Collection

from gnnopt.ir.piecewise import Piecewise
from gnnopt.ir.program import Program
from gnnopt.ir.verify import signature, verify
from gnnopt.log import timed
from gnnopt.passes.fold import fold
from gnnopt.passes.fuse import fuse, isolate
from gnnopt.passes.pieces import pieces
from gnnopt.passes.recompute import recompute
from gnnopt.passes.reorder import reorder

Pass = Callable[[Program], None]

# Each stage: the name that switches it, what it does, and what takes its place when it is switched off.
_STAGES: tuple[tuple[str, Pass, Pass | None], ...] = (
    ("reorder", reorder, None),
    ("fold", fold, fold),
    ("recompute", pieces, None),
    ("fuse", fuse, isolate),
    ("recompute", recompute, None),
)
PASSES = ("reorder", "fuse", "recompute")


def optimise(
    captured: Program,
    passes: Collection[str],
    *,
    is_piece: bool = False,
    observe: Callable[[str, Program], None] = lambda stage, program: None,
) -> Program:
    """`observe` sees the program as captured and after each stage, with the name of the stage's function."""
    verify(captured, "capture")
    expected = signature(captured)
    program = captured.copy()
    program.prune()
    observe("capture", program)
    for name, enabled, disabled in _STAGES:
        if (stage := enabled if name in passes else disabled) and not (is_piece and stage is pieces):
            with timed(stage.__name__):
                stage(program)
            verify(program, name, expected)
            observe(stage.__name__, program)
    for node in program.graph.nodes:
        if isinstance(node.target, Piecewise):
            node.target.program = optimise(node.target.program, set(passes) - {"reorder"}, is_piece=True)
    return program
