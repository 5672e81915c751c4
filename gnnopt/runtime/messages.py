"""The wording of what goes wrong: whose fault it is, and what the user can do."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gnnopt.capture.faults import FAULT
from gnnopt.compat.tensors import pytree
from gnnopt.graph.devices import common_device
from gnnopt.graph.kinds import is_graph

_REMEDIES = {
    FAULT: "Please report it; the logger 'gnnopt' gives its traceback at level INFO.",
    "mailbox": "Sums, means, extremes and softmax over the mailbox are compiled.",
    "autograd.Function": "Write the message passing in plain torch, whose gradient gnnopt derives.",
    "some of the graph's": "Pass a subgraph to the model instead.",
    "not a sum, mean, max or min": "A product can be written as the sum of logarithms.",
    "tensors can be compiled": "Pass the graph as a plain edge_index.",
    "a dense gradient": "torch.sparse.mm gives one for its entries alone, and is compiled.",
    "is active": "Give it the original model, to say that this is meant.",
    "keeps changing": "",
    "plain torch": "",
}
_OTHERWISE = "Move that out of the function that passes the messages."


def remedy(reason: str) -> str:
    if "compiler" in reason or "kernel" in reason:
        return ""
    found = next((text for cause, text in _REMEDIES.items() if cause in reason), _OTHERWISE)
    return found and f" {found}"


def is_torchs(error: BaseException | None) -> bool:
    """Whether one of the model's own operators raised it, straight from a program."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return bool(frames) and frames[-1].filename == "<string>"


def name_of(function: Any) -> str:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    return name if owner is None else f"{type(owner).__name__}.{name}"


@contextlib.contextmanager
def explained(args: Any, kwargs: Any) -> Iterator[None]:
    """Adds the sizes of a call's arguments to its error, which rarely names them."""
    try:
        yield
    except Exception as error:
        given = pytree.tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor) and not x.is_nested]
        parts = [
            f"a graph of {x.number_of_nodes()} nodes and {x.number_of_edges()} edges" for x in given if is_graph(x)
        ]
        parts += [f"a tensor of {len(x)} rows, of shape {list(x.shape)}" for x in tensors if x.dim()]
        if parts and not hasattr(error, "__notes__"):
            error.add_note(f"The model was given {'; '.join(parts)}.")
        raise


@contextlib.contextmanager
def devices_explained(function: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """A model may well span devices, so that is an error only once an operator has failed over it."""
    try:
        yield
    except RuntimeError as error:
        if "device" in str(error) or "meta tensor" in str(error):
            owner = getattr(function, "__self__", None)
            weights = owner.parameters() if isinstance(owner, nn.Module) else ()
            common_device(x for x in (*weights, *pytree.tree_leaves((args, kwargs))) if isinstance(x, Tensor))
        raise
