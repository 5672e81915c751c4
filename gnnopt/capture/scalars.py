"""Lets guards compute what the model asks of single numbers that it is given as tensors.

    if data["volume"] < 1e-3: ...      ->   a guard
    torch.zeros(data["count"], 3)      ->   a size

Such a tensor is known before the program runs, as a Python number is. Other work on it stays in the program.
"""

from gnnopt.capture.recorder import Recorder
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, is_tensor, value
from gnnopt.ir.recipe import Recipe
from gnnopt.ir.recursion import closure


def from_scalars(recorder: Recorder, node: Node) -> Recipe | None:
    nodes = sorted(closure([node], "all_input_nodes") | {node})
    scalars = [x for x in nodes if x.op == "placeholder" and not info(x).derives]
    if not all(is_tensor(x) and not value(x).dim() and value(x).is_cpu and not value(x).requires_grad for x in scalars):
        return None
    if not recorder.volatile.isdisjoint(scalars):
        return None
    return recorder.recipes.of(nodes, {x: recorder.recipes.leaf(x, has_ids=True) for x in scalars})[node]
