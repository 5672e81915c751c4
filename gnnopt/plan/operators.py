"""The table of operators that a stored plan may name, beside torch's and Python's public ones.

A name keeps its arguments for as long as `VERSION` stays. The function behind it may move, or be called otherwise.
"""

import functools
import importlib
import operator
from typing import Any

import torch

from gnnopt.compat.operators import schema_of

VERSION = 2

_BY_MODULE = {
    "compat.sparse": "hides_its_gradient parts_of",
    "deploy.binding": "are_same batch_sizes converted field further_fields graph input record tensor title types_of "
    "updated",
    "graph.kinds": "topology_of",
    "graph.operators": "degree edge_softmax ends reshape_rows to_edges to_nodes",
    "ir.coefficients": "is_one_hot",
    "ir.gradients": "gradient track",
    "ir.hops": "block dropout_rows first_rows hops ids_at places_of sliced_ids",
    "ir.ids": "same_ids=are_same covers flat_ids has_no_negative kept_ids members within wrapped",
    "ir.ops": "as_list check check_types contract draw_seed edge_dropout expand_rows expect filled held if_zero "
    "length_of lookup make_graph num_rows on_copy per_degree reshaped_like rows_back rows_first scatter_rows "
    "table_graph touched typed_linear with_keys",
    "ir.padding": "pairs_within provided same_places",
    "ir.slices": "read_apart read_slices write_slices",
    "ir.splines": "polynomial tabulated",
    "ir.statistics": "moments normalise standardise track_statistics=track",
    "ir.strides": "order_of",
    "ir.typed": "edge_scales origins pairs tiled_product union",
}
TABLE = {
    word.partition("=")[0]: (f"gnnopt.{module}", word.rpartition("=")[2])
    for module, words in _BY_MODULE.items()
    for word in words.split()
}
"""The module and the function of each."""
_NAMES = {home: name for name, home in TABLE.items()}
_PUBLIC = ("builtins", "operator", "math", "torch", "numpy")


@functools.cache
def named(name: str) -> Any:
    if name in TABLE:
        return getattr(importlib.import_module(TABLE[name][0]), TABLE[name][1])
    home, _, rest = name.partition(".")
    if home != "aten" and home not in _PUBLIC:
        raise LookupError(f"no operator is called {name}")
    return operator.attrgetter(rest)(torch.ops.aten if home == "aten" else importlib.import_module(home))


def name_of(x: Any) -> str | None:
    if type(x) in (torch.dtype, torch.layout, torch.memory_format):
        return str(x)
    if not callable(x) or isinstance(x, torch.nn.Module):
        return None
    if schema_of(x):
        return str(x) if str(x).startswith("aten.") else None
    spellings = [getattr(x, attribute, "") for attribute in ("__qualname__", "__name__")]
    own = _NAMES.get((getattr(x, "__module__", ""), spellings[1]))
    for name in [own] if own else (f"{home}.{spelling}" for home in _PUBLIC for spelling in spellings):
        try:
            if named(name) is x:
                return name
        except AttributeError:
            continue
    return None
