"""The places in torch through which a training loop loads, differentiates and steps."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import dataloader

from gnnopt.compat.state import TorchDispatchMode

LOADING = ((dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__"))
BACKWARD = ((torch.autograd, "_engine_run_backward"),)
"""Each an owner and the name of its function. `backward` and `grad` both end in this one."""

next_node_number = torch._C._autograd._get_sequence_nr
is_in_dynamo = torch.compiler.is_dynamo_compiling


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def nodes_since(first: int, outputs: Iterable[Tensor]) -> Iterator[Any]:
    """The steps of autograd behind these tensors that were made since `next_node_number` gave `first`."""
    last, met, waiting = next_node_number(), set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in met and first <= node._sequence_nr() < last:
            met.add(node)
            waiting += [x for x, _ in node.next_functions]
            yield node


class LightMode(TorchDispatchMode):
    """One whose first operator does not import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
