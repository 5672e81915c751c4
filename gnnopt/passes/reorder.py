"""The reorder pass: move work from edges to nodes, by applying rules until none fires.

linear(cat([x[src], x[dst]]), W)
-> linear(x[src], Wa) + linear(x[dst], Wb)      split_concatenation
-> linear(x, Wa)[src] + linear(x, Wb)[dst]      hoist_rowwise, twice
"""

from collections.abc import Callable

from gnnopt.ir.program import Node, Program, is_tensor
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.worklist import Worklist
from gnnopt.passes import aggregation, generated, hoist, linear, parts, sums

Rule = Callable[[Program, Node], Node | None]

RULES: tuple[Rule, ...] = (
    hoist.hoist_rowwise,
    parts.take_from_parts,
    parts.undo_repetition,
    linear.cast_parts,
    linear.join_maps,
    linear.split_concatenation,
    linear.distribute_over_terms,
    linear.cross_scale,
    generated.multiply_before_mixing,
    sums.group_terms,
    sums.extract_own_terms,
    aggregation.project_first,
    aggregation.project_last,
    aggregation.scale_last,
    aggregation.sum_columns_first,
    linear.accumulate_product,
)
_KINDS: dict[Rule, RewriteKind] = {
    **dict.fromkeys(
        (hoist.hoist_rowwise, generated.multiply_before_mixing, sums.group_terms, sums.extract_own_terms),
        RewriteKind.HOISTED,
    ),
    **dict.fromkeys(
        (aggregation.project_first, aggregation.project_last, aggregation.sum_columns_first), RewriteKind.NARROWED
    ),
}


def reorder(program: Program) -> None:
    # A rule may look further than a change's neighbours, so the work is done only when a whole round finds nothing.
    while Worklist(program).rewrite(_first_that_fires):
        pass
    program.list_graphs()


def _first_that_fires(program: Program, node: Node) -> Node | None:
    for rule in RULES if is_tensor(node) and program.rows(node) else ():
        if (replacement := rule(program, node)) is not None:
            program.note_rewrite("reorder", rule.__name__, node, _KINDS.get(rule, RewriteKind.OTHER))
            return replacement
    return None
