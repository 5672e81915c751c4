"""The verifier, run on a captured program and after each pass."""

import numpy as np

from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, SymbolicEdges, calls, extent, has_effect, is_tensor, shape, value
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op


class InvalidProgram(AssertionError):
    """A fault in gnnopt, not in the model."""


def signature(program: Program) -> list[object]:
    """What no pass may change: the type of each result, and the number of effects."""
    results = program.graph.output_node().args[0]
    assert isinstance(results, list | tuple)
    types = [(shape(node), value(node).dtype) if is_tensor(node) else None for node in results]
    return [*types, sum(has_effect(node) for node in program.graph.nodes)]


def verify(program: Program, stage: str, expected: list[object] | None = None) -> None:
    try:
        program.graph.lint()
    except RuntimeError as error:
        raise InvalidProgram(f"after {stage}: {error}") from error
    for node in program.graph.nodes:
        if fault := _fault(node):
            raise InvalidProgram(f"after {stage}: {node.name}: {fault}")
    if expected is not None and signature(program) != expected:
        raise InvalidProgram(f"after {stage}: the results or effects changed from {expected} to {signature(program)}")


def _fault(node: Node) -> str | None:
    if node.op != "output" and info(node).value is ...:
        return "it has no type"
    if calls(node, *ops.GRAPH_OPS):
        graph, x, side = node.args[:3]
        if not isinstance(value(graph), SymbolicEdges):
            return "its first operand is not a graph"
        nodes, edges = extent(value(graph).counts[side]), extent(value(graph).num_edges)
        if shape(x)[0] != (nodes if node.target is ops.to_edges else edges):
            return "its operand is in the wrong domain"
        if shape(node) != (nodes if node.target is ops.to_nodes else edges, *shape(x)[1:]):
            return "its result has the wrong shape"
    return _region_fault(node.target, node) if isinstance(node.target, Region) else None


def _region_fault(region: Region, node: Node) -> str | None:
    sizes = value(node.args[0]).sizes
    for x, operand in zip(region.inputs, node.args[1:], strict=True):
        rows = () if x.domain is Domain.NONE else (extent(sizes[x.domain]),)
        if shape(operand) != (*rows, *x.shape):
            return f"{operand.name} does not fit {x}"
    for x in V.walk(region.outputs):
        if x.op is Op.INPUT and x not in region.inputs:
            return f"{x} is not an input"
        if not _well_formed(x, region.bipartite):
            return f"{x} cannot be made from {x.args}"
    return None


def _well_formed(x: V.Value, bipartite: bool) -> bool:
    if x.op is Op.GATHER:
        return x.domain is Domain.EDGE and x.args[0].domain is node_domain(x.attr, bipartite)
    if x.op in V.REDUCTIONS:
        return x.args[0].domain is Domain.EDGE and x.domain is node_domain(x.attr, bipartite)
    if x.op in V.POINTWISE:
        masks = {Op.WHERE: 1, Op.AND: 2, Op.OR: 2, Op.NOT: 1}.get(x.op, 0)
        return all(
            arg.shape == x.shape and arg.domain in (x.domain, Domain.NONE) and (arg.kind == "mask") == (i < masks)
            for i, arg in enumerate(x.args)
        )
    if x.op is Op.EXPAND:
        return np.broadcast_shapes(x.args[0].shape, x.shape) == x.shape
    return x.op not in V.IDENTITIES or x.size == x.args[0].size
