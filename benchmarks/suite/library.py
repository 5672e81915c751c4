"""A C library beside eager: its start, and a call on one small molecule."""

import ctypes
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import torch
from workloads.jobs import Inputs, proteins

import gnnopt
from gnnopt.library import building, program
from suite.cases import Row
from suite.jobs import KINDS, Classifier
from suite.race import Settings

_FIRST_RESULT = """
import ctypes, sys, time
x, index, batch = (ctypes.c_float * 6)(), (ctypes.c_int64 * 4)(0, 1, 1, 0), (ctypes.c_int64 * 2)()
inputs = (ctypes.c_int64 * 6)(*(word for array in (x, index, batch) for word in (ctypes.addressof(array), 2)))
start = time.perf_counter()
assert not ctypes.CDLL(sys.argv[1]).model_run(inputs, (ctypes.c_int64 * 2)(), 1, None)
print(time.perf_counter() - start)
"""


def _microseconds(call: object) -> float:
    return min(timeit.repeat(call, number=200, repeat=5)) / 200 * 1e6  # type: ignore[arg-type]


@torch.no_grad()
def library(on: Settings) -> Iterator[Row]:
    x, index, _ = next(sample for sample in proteins(Inputs(on.data)) if len(sample[0]) == 30)
    given = x, index.contiguous(), torch.zeros(30, dtype=torch.int64)
    inputs = (ctypes.c_int64 * 6)(x.data_ptr(), 30, given[1].data_ptr(), index.shape[1], given[2].data_ptr(), 30)
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as name:
            gnnopt.export(model := Classifier(kind).eval(), given, file := Path(name, "model.gnnopt"))
            path, _ = building.write_library(
                program.Program(program.opened(file)), "model", Path(name), building.Settings()
            )
            first = float(subprocess.check_output([sys.executable, "-c", _FIRST_RESULT, path]))
            built, outputs = ctypes.CDLL(str(path)), (ctypes.c_int64 * 2)()
        assert not built.model_run(inputs, outputs, 1, None)
        torch.testing.assert_close(torch.tensor([(ctypes.c_float * 2).from_address(outputs[0])[:]]), model(*given))
        eager = _microseconds(lambda: model(*given))
        ours = _microseconds(lambda: (built.model_free(outputs), built.model_run(inputs, outputs, 1, None)))  # noqa: B023
        times = {"eager, µs": eager, "library, µs": ours, "speed": eager / ours, "target": 10}
        yield {"model": kind.__name__, **times, "first result, ms": 1000 * first, "its target": 50}
