"""The pipeline from a captured program to one whose message passing is all in regions."""

from collections.abc import Callable, Collection

from gnnopt.ir.limits import NO_PRODUCTS, Limits
from gnnopt.ir.program import Probe, Program
from gnnopt.ir.recursion import roomy
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.ir.verify import signature, verify
from gnnopt.log import timed
from gnnopt.passes.combinations import merge_products, open_sums
from gnnopt.passes.dead_gradients import mark_dead_gradients
from gnnopt.passes.fold import fold
from gnnopt.passes.fuse import fuse, isolate
from gnnopt.passes.keys import attach_keys
from gnnopt.passes.padding import skip_padding
from gnnopt.passes.products import choose_products
from gnnopt.passes.recompute import recompute
from gnnopt.passes.relations import roll_relations
from gnnopt.passes.reorder import reorder
from gnnopt.passes.slices import join_slices
from gnnopt.passes.splines import tabulate
from gnnopt.passes.statistics import split_batch_norms
from gnnopt.passes.subgraphs import loop_over_subgraphs
from gnnopt.passes.typed import multiply_pairs
from gnnopt.passes.unroll import unroll_contractions
from gnnopt.passes.used_rows import keep_used_rows

Pass = Callable[[Program], None]
Stage = tuple[str, Pass, Pass | None]
"""The name that switches it, what it does, and what takes its place when it is switched off."""


def _probing_stages(probe: Probe | None) -> list[Stage]:
    """These come first. They look at the first call's ids."""

    def real_rows(program: Program) -> None:
        if probe:
            skip_padding(program, probe)

    def used_rows(program: Program) -> None:
        if probe:
            keep_used_rows(program, probe)

    return [("reorder", stage, None) for stage in (open_sums, roll_relations, merge_products, real_rows, used_rows)]


def _stages(limits: Limits, tolerance: float | None) -> list[Stage]:
    def tables(program: Program) -> None:
        if tolerance is not None:
            tabulate(program, tolerance)

    def products(program: Program) -> None:
        choose_products(program, limits)

    return [
        ("reorder", tables, None),
        ("reorder", multiply_pairs, None),
        ("fuse", attach_keys, attach_keys),
        ("reorder", split_batch_norms, None),
        ("reorder", reorder, None),
        ("reorder", join_slices, None),
        ("fuse", products, products),
        ("fold", fold, fold),
        ("recompute", loop_over_subgraphs, None),
        ("fuse", fuse, isolate),
        ("fuse", unroll_contractions, None),
        ("recompute", recompute, None),
        ("fuse", mark_dead_gradients, None),
    ]


@roomy
def optimise(
    captured: Program,
    passes: Collection[str],
    limits: Limits = NO_PRODUCTS,
    *,
    probe: Probe | None = None,
    tolerance: float | None = None,
    is_loop_body: bool = False,
    observe: Callable[[str, Program], None] = lambda stage, program: None,
) -> Program:
    """`observe` sees the program as captured and after each stage, with the name of the stage's function.

    `tolerance` is a table's: zero for one that is exact to rounding, and None for no tables.
    """
    verify(captured, "capture")
    expected = signature(captured)
    program = captured.copy()
    program.prune()
    observe("capture", program)

    def run(stages: list[Stage]) -> None:
        for name, enabled, disabled in stages:
            stage = enabled if name in passes else disabled
            if stage and not (is_loop_body and stage in (attach_keys, loop_over_subgraphs)):
                with timed(stage.__name__):
                    stage(program)
                verify(program, name, expected)
                observe(stage.__name__, program)

    run(_probing_stages(probe))
    run(_stages(limits if "fuse" in passes else NO_PRODUCTS, tolerance))
    for node in program.graph.nodes:
        if isinstance(node.target, SubgraphLoop):
            node.target.program = optimise(node.target.program, set(passes) - {"reorder"}, is_loop_body=True)
    return program
