"""The host's own work for a call of `ops.spmm` on Triton: python benchmarks/host.py

It needs no GPU. The kernels and Triton's launcher are left out, so this is what gnnopt adds to a launch.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import gnnopt
from gnnopt.graph.generate import power_law


def microseconds(call: Callable[[], Any], calls: int = 1000) -> float:
    """Of processor time, in the best of 15 rounds."""

    def once() -> float:
        start = time.process_time()
        for _ in range(calls):
            call()
        return time.process_time() - start

    return 1e6 * min(once() for _ in range(15)) / calls


def function_calls(call: Callable[[], Any]) -> int:
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    call()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from gnnopt.kernels.triton import modules, tile_kernels  # noqa: F401  Imported as they are on a GPU.

    torch.set_num_threads(1)
    print("| Graph | Weights | µs of processor time | Function calls |\n|---|---|---|---|")
    with mock.patch.object(triton.JITFunction, "run", lambda *args, **kwargs: None):
        for name, graph in {"no hub": power_law(400, 1000), "hubs": power_law(400, 5000)}.items():
            for weight in (None, torch.rand(graph.num_edges)):
                x = torch.randn(400, 128)

                def call(graph: Any = graph, x: Any = x, weight: Any = weight) -> Any:
                    return gnnopt.ops.spmm(graph, x, weight, backend="triton")

                with mock.patch.object(modules, "INTERPRETED", True):
                    call()
                cells = name, "no" if weight is None else "yes", f"{microseconds(call):.1f}", function_calls(call)
                print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
