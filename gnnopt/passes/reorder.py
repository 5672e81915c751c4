"""The reorder pass: move work from edges to nodes, by applying rules until none fires."""

from collections.abc import Callable

from gnnopt.ir.program import Node, Program, is_tensor
from gnnopt.passes import aggregation, hoist, linear, terms

Rule = Callable[[Program, Node], Node | None]

RULES: tuple[Rule, ...] = (
    hoist.hoist_rowwise,
    linear.cast_parts,
    linear.split_concatenation,
    linear.distribute_over_terms,
    linear.cross_scale,
    terms.group_terms,
    terms.extract_own_terms,
    aggregation.project_first,
    aggregation.project_last,
    aggregation.scale_last,
    aggregation.sum_columns_first,
    linear.accumulate_product,
)


def reorder(program: Program) -> None:
    while _rewrite_first(program):
        program.prune()


def _rewrite_first(program: Program) -> bool:
    """Rules count a value's users, so dead nodes are pruned after each rewrite."""
    for node in program.graph.nodes:
        if node.op != "call_function" or not is_tensor(node) or program.rows(node) is None:
            continue
        for rule in RULES:
            with program.replacing(node):
                replacement = rule(program, node)
            if replacement is not None:
                node.replace_all_uses_with(replacement)
                program.rewrites.append(("reorder", rule.__name__, node.meta.get("where", "")))
                return True
    return False
