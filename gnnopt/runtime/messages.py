"""The wording of what goes wrong: whose fault it is, and what the user can do."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gnnopt.compat.tensors import pytree
from gnnopt.graph.devices import common_device
from gnnopt.graph.kinds import is_graph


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
