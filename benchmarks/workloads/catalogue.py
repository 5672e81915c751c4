"""Each workload with its targets, and what is measured of one on any device."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gnnopt
from gnnopt.compat.tensors import pytree
from workloads import molecules, nodes, others, physics, potentials
from workloads.inputs import Built, Inputs


class Workload(NamedTuple):
    make: Callable[[Inputs], Built]
    cpu_target: float
    """Speed over eager's, at scale 1."""
    gpu_scale: float
    """Gives about half a million edges a step or more, within 40 GiB for eager."""

    @property
    def group(self) -> str:
        return self.make.__module__.rpartition(".")[2]


WORKLOADS = {
    workload.make.__name__: workload
    for workload in (
        Workload(nodes.sparse_gcn, 3.5, 16),
        Workload(nodes.light_gcn, 4, 16),
        Workload(nodes.sampled_sage, 5, 16),
        Workload(nodes.rgcn, 8, 8),
        Workload(nodes.nbfnet, 10, 4),
        Workload(molecules.gin_virtual, 2, 64),
        Workload(molecules.gps, 2, 64),
        Workload(molecules.pna, 4, 64),
        Workload(molecules.gated_gcn, 1.7, 64),
        Workload(physics.mesh, 1.6, 24),
        Workload(physics.egnn, 3, 32),
        Workload(physics.dgcnn, 8, 16),
        Workload(potentials.schnet_forces, 1.7, 64),
        Workload(potentials.painn_forces, 4, 64),
        Workload(potentials.nequip_forces, 6, 64),
        Workload(others.dmpnn, 1, 64),
        Workload(others.dcrnn, 1, 48),
        Workload(others.hypergraph, 1, 4),
        Workload(others.topk_pool, 1, 32),
        Workload(others.neurosat, 1, 24),
    )
}


def build(name: str, inputs: Inputs) -> tuple[nn.Module, Callable[[int], tuple[Any, ...]]]:
    torch.manual_seed(0)
    model, batch = WORKLOADS[name].make(inputs)
    return model.to(inputs.device), batch


def compiled(model: nn.Module, backend: str = "auto") -> Any:
    """Of a copy. What cannot be compiled runs eagerly, and `fallbacks` records it."""
    return gnnopt.compile(copy.deepcopy(model), backend=backend)


@contextlib.contextmanager
def fallbacks() -> Iterator[list[str]]:
    """Yields a list that gets the text of each distinct `FallbackWarning`."""
    seen: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def record(message: Any, category: Any, *args: Any, **kwargs: Any) -> None:
            if not issubclass(category, gnnopt.FallbackWarning):
                show(message, category, *args, **kwargs)
            elif str(message) not in seen:
                seen.append(str(message))

        warnings.simplefilter("always", gnnopt.FallbackWarning)
        warnings.showwarning = record
        yield seen


def step(model: nn.Module, args: Sequence[Any]) -> list[Tensor]:
    """Forward and backward, with a loss that weighs outputs alike whatever their scale. Returns the outputs."""
    outputs = pytree.tree_leaves(model(*args))
    torch.stack([out.square().mean().log() for out in outputs]).sum().backward()
    return [out.detach() for out in outputs]


def cleared(model: nn.Module, args: Sequence[Any]) -> Callable[[], list[Tensor]]:
    """The next step, which finds no gradient left from the last."""
    model.zero_grad()
    return lambda: step(model, args)


def outcome(model: nn.Module, args: Sequence[Any]) -> list[Tensor]:
    """A seeded step's outputs, and then all its gradients as one vector."""
    torch.manual_seed(0)
    outputs = cleared(model, args)()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return [*outputs, torch.cat([x.flatten() for x in gradients])]
