"""Takes a contraction's operand for a constant where it needs no gradient and is mostly zero.

    einsum("eui,ej,ijk->euk", x, y, self.coupling)   ->   the same with Coefficients(...), and a guard on the buffer

A buffer that has changed once is an ordinary input from then on.
"""

import math

import torch
from torch import Tensor, fx, nn

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.tensors import storage_of
from gnnopt.graph.cache import cache_of, digest
from gnnopt.ir.coefficients import MAX_NUMBERS, MAX_TERMS, Coefficients, is_coefficients
from gnnopt.ir.program import Node, Program, calls, has_effect, is_static, is_tensor, shape, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.runner import Runner

_MAX_NONZERO = 16 * MAX_TERMS
"""In a tensor of four axes or more. As a polynomial it has far fewer terms."""


def fix_coefficients(program: Program, tracer: Tracer) -> None:
    known: dict[Node, Node | None] = {}
    for node in [x for x in program.graph.nodes if has_role(x, Role.PRODUCT) or calls(x, torch.ops.aten.mm.default)]:
        for x in filter(_is_fixed, node.all_input_nodes):
            if x not in known and len(shape(x)) > 1 and math.prod(shape(x)) <= MAX_NUMBERS and not program.rows(x):
                with tracer.recorder.for_real(), program.replacing(node):
                    known[x] = _constant(program, tracer, x)
            if known.get(x):
                node.replace_input_with(x, known[x])
    if any(known.values()):
        program.prune()


def fold_coefficients(program: Program, recorder: Recorder) -> None:
    """What is computed from them alone, such as another layout, is a constant too."""
    for node in list(program.graph.nodes):
        operands = node.all_input_nodes
        is_known = operands and all(map(is_coefficients, operands)) and _is_fixed(node)
        if is_known and not has_role(node, Role.PRODUCT) and math.prod(shape(node)) <= MAX_NUMBERS:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.target())  # type: ignore[operator]
            with recorder.for_real(), torch.inference_mode(False):
                tensor = node.target(*args, **kwargs).contiguous()
            node.target, node.args, node.kwargs = Coefficients(tensor), (), {}
            for x in (x for x in operands if not x.users):
                program.graph.erase_node(x)


def _is_fixed(node: Node) -> bool:
    if not is_tensor(node) or has_effect(node) or not is_static(shape(node)):
        return False
    return not value(node).requires_grad and not isinstance(value(node), nn.Parameter)


def fingerprint(x: Tensor) -> int:
    return cache_of(x).get("digest", lambda: digest(x.cpu()))


def _constant(program: Program, tracer: Tracer, wanted: Node) -> Node | None:
    recorder = tracer.recorder
    steps = sorted({wanted} | closure([wanted], lambda x: x.all_input_nodes if _is_fixed(x) else ()))
    leaves = [x for x in steps if x.op == "placeholder"]
    if value(wanted).dtype not in (torch.float32, torch.float64) or not all(map(_is_fixed, steps)):
        return None
    if any(storage_of(value(x)) in recorder.written or value(x).dtype == torch.bfloat16 for x in leaves):
        return None
    refs = [recorder.inputs[storage_of(value(x))][1] for x in leaves]
    graph = fx.Graph()
    copies = {x: graph.placeholder(x.name) for x in leaves}
    for x in (x for x in steps if x not in copies):
        copies[x] = graph.node_copy(x, copies.__getitem__)
    graph.output(copies[wanted])
    with torch.inference_mode(False), torch.no_grad():
        tensor = Runner(graph)([ref.value for ref in refs]).clone(memory_format=torch.contiguous_format)
    most = _MAX_NONZERO if tensor.dim() > 3 else MAX_TERMS
    if tensor.is_meta or not 0 < tensor.count_nonzero() <= min(tensor.numel() // 2, most):
        return None
    if any(ref.varies or tracer.inputs.varies(Ref(fingerprint(ref.value), None, ref.path)) for ref in refs):
        return None
    for ref in refs:
        tracer.reader.expect("{0}({1})", fingerprint, ref)
    return program.emit_as(value(wanted), Coefficients(tensor))
