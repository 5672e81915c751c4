import pytest
from helpers import random_graph
from layers import build, inputs

from gnnopt import passes
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import calls
from gnnopt.ir.region import Region
from gnnopt.ir.verify import InvalidProgram, verify
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.options import Options
from gnnopt.switches import PASSES


@pytest.fixture
def program():
    model, args = build("gat"), inputs("gat", random_graph())
    return Compiler(Options("reference")).whole(model.forward, args, {})[0].trace.program


def first(program, target):
    return next(node for node in program.graph.nodes if calls(node, target))


def test_a_capture_has_symbolic_rows_and_domains(program):
    gather, total = first(program, ops.to_edges), first(program, ops.to_nodes)
    assert (program.domain(gather), program.domain(total)) == (Domain.EDGE, Domain.NODE)
    assert all(info(node).value.shape[0].node.expr.is_Symbol for node in (gather, total))


def test_a_copy_of_a_node_has_a_record_of_its_own(program):
    original, copied = (first(x, ops.to_nodes) for x in (program, program.copy().copy()))
    assert info(copied).value is info(original).value and info(copied).where == info(original).where
    info(copied).is_costly = True
    assert not info(original).is_costly


def wrong_domain(program):
    first(program, ops.to_nodes).update_arg(1, first(program, ops.to_edges).args[1])


def wrong_order(program):
    first(program, ops.to_edges).prepend(first(program, ops.to_nodes))


def wrong_result(program):
    program.graph.output_node().args = ([first(program, ops.to_edges)],)


def no_type(program):
    info(first(program, ops.to_edges).args[1]).value = ...


@pytest.mark.parametrize("fault", [wrong_domain, wrong_order, wrong_result, no_type])
def test_a_faulty_pass_is_caught_and_named(program, fault, monkeypatch):
    monkeypatch.setattr(passes, "_stages", lambda *_: [("faulty", fault, None)])
    with pytest.raises(InvalidProgram, match="after faulty"):
        passes.optimise(program, ["faulty"])


def test_a_region_with_the_wrong_operands_is_caught(program):
    fused = passes.optimise(program, PASSES)
    call = next(node for node in fused.graph.nodes if isinstance(node.target, Region))
    call.args = (call.args[0], *call.args[:0:-1])
    with pytest.raises(InvalidProgram, match="does not fit"):
        verify(fused, "a test")
