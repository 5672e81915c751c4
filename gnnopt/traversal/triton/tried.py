"""Triton's search on probation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.structure import Structure
from gnnopt.runtime import trial
from gnnopt.runtime.probation import Probation
from gnnopt.traversal.reference import Search
from gnnopt.traversal.triton.search import TritonSearch
from gnnopt.traversal.workers import Policy


class TriedSearch(Search):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._kernels, self._probation = TritonSearch(device), Probation(device)

    def search(self, *args: Any) -> Tensor:
        return self._probation.run(self._checked, super().search, *args)

    def _checked(self, *args: Any) -> Tensor:
        is_traced = args[-1] is not None
        self._probation.check(is_traced, lambda: ("search", is_traced), lambda: self._agrees(is_traced))
        return self._kernels.search(*args)

    def _agrees(self, is_traced: bool) -> bool:
        """Levels grow from one node to most of them, and so little work is enough to call further workers."""
        nodes, generator = 8 * trial.NODES, torch.Generator().manual_seed(0)
        src, dst = torch.randint(nodes, (2, 4 * nodes), generator=generator)
        graph = Structure(src, dst, nodes, nodes)
        args = graph, graph.ends["src"][:1].astype(np.int32), -1, False, Policy(4, 16)
        return self._kernels.search(*args, [] if is_traced else None).equal(super().search(*args, None))
