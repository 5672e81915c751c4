"""A call cut into batches of METIS parts, whose adjacency is denser in tiles than the whole graph's."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gnnopt.compat.tensors import pytree
from gnnopt.graph.structure import Side, Structure
from gnnopt.ir.info import info
from gnnopt.ir.local import LocalOperator
from gnnopt.ir.program import Node, Program
from gnnopt.partition.fields import LocalProgram, localise
from gnnopt.runtime.compiler import Compiler

_ALIGNMENT = 16


def metis(graph: Structure, parts: int, weights: np.ndarray | None = None) -> np.ndarray:
    """The part of each node. The parts have about the same number of nodes, or the same total of their weights."""
    try:
        import pymetis
    except ImportError as error:
        raise ImportError("partitioning needs METIS: install gnnopt with its metis extra") from error
    # METIS wants each edge once in each direction, and no loop.
    src, dst = (ids.astype(np.int64) for ids in graph.ends.values())
    keys = np.sort(np.stack([src << 31 | dst, dst << 31 | src])[:, src != dst], axis=None)
    keys = keys[np.diff(keys, prepend=-1) != 0]
    offsets = np.searchsorted(keys >> 31, np.arange(graph.counts["dst"] + 1))
    adjacency = pymetis.CSRAdjacency(offsets, keys & 2**31 - 1)
    return np.asarray(pymetis.part_graph(parts, adjacency, vweights=weights)[1])


class Encoding(ABC):
    """How a batch's features and graph travel to the device."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the model is no longer the one that was encoded for."""

    @abstractmethod
    def settled(self, result: Any) -> dict[str, Tensor | None]:
        """The operands with which an operator that reads all rows gives any of this result's rows alone."""

    @abstractmethod
    def encodes(self, target: Any) -> bool:
        """Whether this operator's result, where it depends on inputs alone, should travel in their place."""

    @abstractmethod
    def packed(self, target: Any, encoded: Any) -> Any:
        """That result, as a nest of tensors."""

    @abstractmethod
    def tables(self, graph: Structure, side: Side, device: torch.device) -> tuple[Any, list[Tensor]] | None:
        """The key in the graph's cache, and the tensors, of what kernels need of it on a device other than the host."""


class _Parcel:
    """Any nest of tensors, as one buffer on the host."""

    def __init__(self, contents: Any, pinned: bool) -> None:
        self._leaves, self._tree = pytree.tree_flatten(contents)
        tensors = {i: x for i, x in enumerate(self._leaves) if isinstance(x, Tensor)}
        starts = np.cumsum([0, *(-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in tensors.values())]).tolist()
        self._places = {
            i: (start, x.nbytes, x.dtype, x.shape) for (i, x), start in zip(tensors.items(), starts, strict=False)
        }
        self.buffer = torch.zeros(starts[-1], dtype=torch.uint8, pin_memory=pinned)
        for i, x in tensors.items():
            self._leaves[i] = None
            self._view(self.buffer, i).copy_(x)

    def _view(self, buffer: Tensor, i: int) -> Tensor:
        start, size, dtype, shape = self._places[i]
        return buffer[start : start + size].view(dtype).view(shape)

    def open(self, device: torch.device) -> Any:
        buffer = self.buffer.to(device, non_blocking=True)
        leaves = [self._view(buffer, i) if i in self._places else x for i, x in enumerate(self._leaves)]
        return pytree.tree_unflatten(leaves, self._tree)


def _new_input(program: Program) -> Node:
    placeholders = program.graph.find_nodes(op="placeholder")
    with program.graph.inserting_after(placeholders[-1]):
        node = program.graph.placeholder(f"given{len(placeholders)}")
    info(node).value = None
    return node


def _settle(local: LocalProgram, program: Program, inputs: list[Any], encoding: Encoding) -> list[tuple[Tensor, bool]]:
    """Runs the whole graph once, for what operators derive from all rows, and makes that further inputs of `program`.

    Returns each, and whether it has a row for each node.
    """
    whole, settled = program.copy(), []
    own, theirs = (
        [x for x in y.graph.nodes if isinstance(x.target, LocalOperator) and x.target.reads_all_rows]
        for y in (program, whole)
    )
    whole.graph.output_node().args = (theirs,)
    for node, result in zip(own, local.bind(whole, has_edges=False).run(inputs) if own else (), strict=True):
        for name, x in encoding.settled(result).items():
            if x is not None:
                node.update_kwarg(name, _new_input(program))
                settled.append((x, name not in node.target.shared))
    return settled


class Batches:
    """Call it for the model's result on all nodes. It holds the features as they were encoded when it was made."""

    @torch.no_grad()
    def __init__(
        self,
        compiler: Compiler,
        model: nn.Module,
        args: Any,
        encoding: Encoding,
        parts: int,
        per_batch: int,
        drop: bool,
    ) -> None:
        local, inputs = localise(compiler, model, args, {})
        self._count = local.num_nodes(inputs)
        if not (type(parts) is type(per_batch) is int and 1 <= parts <= self._count and per_batch >= 1):
            raise ValueError(f"parts must lie between 1 and the {self._count} nodes, and per_batch be at least 1")
        self._device = next(x.device for x in inputs if isinstance(x, Tensor) and x.is_floating_point())

        # Inputs are encoded now.
        program, self._encoding = local.program.copy(), encoding
        settled = _settle(local, program, inputs, encoding)
        placeholders, given = program.graph.find_nodes(op="placeholder"), []
        ops = [node for node in program.graph.nodes if isinstance(node.target, LocalOperator)]
        for node in ops:
            if encoding.encodes(node.target) and all(x.op == "placeholder" for x in node.all_input_nodes):
                given.append(
                    (
                        node.target,
                        {k: placeholders.index(x) for k, x in {"source": node.args[0], **node.kwargs}.items()},
                    )
                )
                placeholders.append(_new_input(program))
                node.replace_all_uses_with(placeholders[-1])
                program.graph.erase_node(node)
        self._runnable = local.bind(program, has_edges=False)
        walks = {(placeholders.index(x.kwargs["graph"]), x.target.side) for x in ops if x.target.side}
        has_rows = [*map(local.roles.get, local.placeholders), *(flag for _, flag in settled)]
        travels = [bool(node.users and flag) for node, flag in zip(placeholders, has_rows, strict=False)]
        self._whole = {
            i: x
            for i, x in enumerate([*inputs, *(x for x, _ in settled)])
            if placeholders[i].users and not travels[i] and not isinstance(x, Structure)
        }

        self.feature_bytes = 0
        """Of the packed inputs and their scales."""
        batch_of, self._batches = metis(inputs[min(local.walks)[0]], parts) // per_batch, []
        for own in np.split(np.argsort(batch_of, kind="stable"), np.cumsum(np.bincount(batch_of))[:-1]):
            field = local.field(inputs, own, induced=drop)
            cut = local.cut(inputs, field) + [x[torch.from_numpy(field.nodes)] if flag else x for x, flag in settled]
            codes = [
                encoding.packed(op, op(**{name: cut[i] for name, i in operands.items()})) for op, operands in given
            ]
            self.feature_bytes += sum(x.nbytes for x in pytree.tree_leaves(codes) if isinstance(x, Tensor))
            tables = {i: found for i, side in walks if (found := encoding.tables(cut[i], side, self._device))}
            rows = [torch.from_numpy(ids).int() for ids in (own, np.searchsorted(field.nodes, own))]
            contents = (
                [x if flag else None for x, flag in zip(cut, travels, strict=True)] + codes,
                rows,
                {i: x for i, (_, x) in tables.items()},
            )
            graphs = {i: (cut[i], tables.get(i, ("no tables",))[0]) for i in field.edges}
            for graph, key in graphs.values():
                graph.cache.forget(key)
            self._batches.append((_Parcel(contents, self._device.type == "cuda"), graphs))

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def nbytes(self) -> int:
        """Of all that is transferred in one call."""
        return sum(parcel.buffer.nbytes for parcel, _ in self._batches)

    @torch.no_grad()
    def __call__(self) -> Tensor:
        self._encoding.check()
        result: Any = None
        for parcel, graphs in self._batches:
            inputs, (own, places), tables = parcel.open(self._device)
            for i, x in self._whole.items():
                inputs[i] = x
            for i, (graph, key) in graphs.items():
                inputs[i] = graph
                graph.cache.get(key, lambda i=i, tables=tables: tables.get(i))
            y = self._runnable.run(inputs)[0]
            for graph, key in graphs.values():
                graph.cache.forget(key)
            result = y.new_empty((self._count, *y.shape[1:])) if result is None else result
            result[own] = y[places]
        return result
