"""A fused region: the work that one group of kernels does, and the plan for its backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch

from gnnopt.ir import values as V
from gnnopt.ir.derivatives import gradients, varying
from gnnopt.ir.domain import Domain
from gnnopt.ir.runner import Runner
from gnnopt.ir.values import Op, Value

Policy = Callable[["Region", Sequence[Value]], list[Value]]
"""Given the forward values that backward reads: the ones to keep, from which it rebuilds the others."""

FREE = V.IDENTITIES | {Op.CONST, Op.DEGREE, Op.EDGE_ID, Op.EXPAND, Op.GATHER}
"""Operators that compute nothing, so that their results are never worth keeping."""
ROOTS = V.REDUCTIONS | {Op.INPUT, Op.TOTAL}
"""Operators whose results cannot be rebuilt within a row."""


def keep_everything(region: "Region", needed: Sequence[Value]) -> list[Value]:
    """Keep each computed value that backward reads, as autograd would."""
    computed = {x for x in V.walk(needed) if x.op in ROOTS or (x.op not in FREE and x.domain is not Domain.NONE)}
    return [x for x in V.walk(needed, computed) if x in computed]


@dataclass(eq=False)
class Region:
    """Outputs as expressions over inputs. As a node's target it takes the graph and then the inputs."""

    inputs: list[Value]
    outputs: list[Value]
    dtype: torch.dtype
    bipartite: bool
    reference: Runner | None = None
    """The operators that were fused; None for a derivative."""
    policy: Policy = keep_everything
    resident: set[Value] = field(default_factory=set)
    """Inputs that the caller holds anyway, so that keeping them costs nothing."""
    output_types: list[torch.dtype] = field(default_factory=list)
    """What the program expects, which may be narrower than `dtype`. If empty, results stay as computed."""
    input_types: list[torch.dtype] = field(default_factory=list)
    """Likewise."""
    storage: torch.dtype | None = None
    """The type of 16 bits that the program gives all these values, if it does. They may be stored in it."""

    def __post_init__(self) -> None:
        self.__name__ = "region"

    def like(self, inputs: Mapping[Value, torch.dtype], outputs: Sequence[tuple[Value, torch.dtype]]) -> "Region":
        """Other work in the same types and on the same graph."""
        values, types = [x for x, _ in outputs], [dtype for _, dtype in outputs]
        made = Region(list(inputs), values, self.dtype, self.bipartite, policy=self.policy, storage=self.storage)
        made.input_types, made.output_types = list(inputs.values()), types
        return made

    @property
    def typed_inputs(self) -> dict[Value, torch.dtype]:
        return dict(zip(self.inputs, self.input_types or repeat(self.dtype), strict=False))

    @property
    def typed_outputs(self) -> list[tuple[Value, torch.dtype]]:
        return list(zip(self.outputs, self.output_types or repeat(self.dtype), strict=False))

    def __call__(self, graph: Any, *tensors: torch.Tensor) -> Any:
        assert self.reference is not None
        return self.reference([graph, *tensors])


class Training:
    """A region differentiated with respect to some inputs.

    `forward` returns the region's outputs and then the checkpoints. The checkpoints are differentiable outputs like
    the others, and a backward pass is a region like any other, which is all that higher derivatives need.
    """

    def __init__(self, region: Region, wanted: Sequence[bool]) -> None:
        self._region = region
        self.wanted = [x for x, flag in zip(region.inputs, wanted, strict=True) if flag]
        roots = gradients(self._seeds(region.outputs), self.wanted, {}).values()
        forward = set(V.walk(region.outputs)) | {x for x in V.walk(roots) if x.op is Op.EDGE_ARGMAX}
        needed = [x for x in V.walk(roots, forward) if x in forward]
        kept = region.policy(region, needed)
        self.kept_inputs = [x for x in kept if x.op is Op.INPUT]
        self.checkpoints = [x for x in kept if x.op is not Op.INPUT]
        # Checkpoints hide forms that the derivative above could simplify, so the real one may read further inputs.
        names = self._names()
        read = V.walk(gradients(self._seeds(region.outputs), self.wanted, names).values(), names)
        self.kept_inputs += [x for x in read if x.op is Op.INPUT and x not in self.kept_inputs]
        self.recomputed = [x for x in V.walk(needed, set(kept)) if x not in kept and x.op not in FREE]
        self.forward = region.like(
            region.typed_inputs, region.typed_outputs + [(x, region.dtype) for x in self.checkpoints]
        )
        active = varying(self.forward.outputs, self.wanted)
        self.differentiable = [x in active for x in self.forward.outputs]

    def backward(self, present: Sequence[bool], unused: Sequence[int] = ()) -> tuple[Region, list[int]]:
        """The region from kept inputs, checkpoints and the gradients present to input gradients, and whose they are.

        The inputs at the positions `unused` get none.
        """
        arriving = [y for y, flag in zip(self.forward.typed_outputs, present, strict=True) if flag]
        seeds = self._seeds([y for y, _ in arriving])
        kept = self._names()
        found = {x: y for x, y in gradients(seeds, self.wanted, kept).items() if x.attr not in unused}
        leaves = [*self.kept_inputs, *kept.values(), *(seed for _, seed in seeds)]
        inputs = {x: V.argument(position, x.domain, x.shape, x.kind) for position, x in enumerate(leaves)}
        renamed = inputs | {x: inputs[name] for x, name in kept.items()}
        assert all(x in inputs for x in V.walk(found.values(), renamed) if x.op is Op.INPUT), "an input was not kept"
        outputs = V.substitute(list(found.values()), renamed)
        region, given = self._region, self._region.typed_inputs
        types = given | {seed: dtype for (_, seed), (_, dtype) in zip(seeds, arriving, strict=True)}
        derivative = region.like(
            {new: types.get(x, region.dtype) for x, new in inputs.items()},
            [(y, given[x]) for x, y in zip(found, outputs, strict=True)],
        )
        return derivative, [x.attr for x in found]

    def _names(self) -> dict[Value, Value]:
        return {x: V.make(Op.KEPT, (), x.domain, x.shape, x.kind, i) for i, x in enumerate(self.checkpoints)}

    @staticmethod
    def _seeds(outputs: Sequence[Value]) -> list[tuple[Value, Value]]:
        return [(y, V.make(Op.GRADIENT, (), y.domain, y.shape, attr=i)) for i, y in enumerate(outputs)]
