"""Writes steps out as the words that `machine.c` runs, and gives the machine's source."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gnnopt.graph.formats import LOOKAHEAD
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.ir.recursion import closure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.toolchain import HEADERS
from gnnopt.native.steps import FAILURES, MAX_RANK, TYPES, Step, Symbol, Var

_STEPS = (
    "constant size shape pack expand reshape arrange slice paste cat keep map reduce sum_to cumsum product arange "
    "nonzero repeat take put sort require draw seed end format degree listed touched launch"
)
_FUNCTIONS = (
    "add sub mul div neg pow and or xor not where gt ge eq ne abs exp expm1 log log1p sqrt tanh sigmoid erf sin cos "
    "ceil floor acos"
)
STEPS, FUNCTIONS = _STEPS.split(), _FUNCTIONS.split()
MERGES = ("ADD", "MAX", "MIN", "ASSIGN")
_PARTS = ("machine.h", "memory.c", "layouts.c", "arithmetic.c", "ids.c", "graphs.c", "machine.c")
_NUMBERS = {name: i for i, name in enumerate(STEPS)}


def _text(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def _enum(names: Sequence[str]) -> str:
    return f"enum {{ {', '.join(names)} }};\n"


@functools.cache
def machine_source(*hosts: str) -> str:
    sizes = edges.SIZES | {"LOOKAHEAD": LOOKAHEAD, "MAX_COUNT": MAX_COUNT, "MAX_RANK": MAX_RANK}
    lines = [
        _enum([f"{name} = {size}" for name, size in sizes.items()]),
        _enum([str(dtype).removeprefix("torch.").upper() for dtype in TYPES]),
        *map(_enum, (["DONE", *FAILURES], MERGES, [f"FUNCTION_{name}" for name in FUNCTIONS])),
        f"#define STEPS(X) {' '.join(f'X({name})' for name in STEPS)}\n",
    ]
    # As text, since a library is built among an exported file's own headers.
    threads = (HEADERS / "threads.h").read_text().replace('#include "pool.h"', (HEADERS / "pool.h").read_text())
    return "".join([*lines, threads, *map(_text, (*_PARTS, *hosts))])


@functools.cache
def reals_source(bits: int, vector_bytes: int) -> str:
    defines = f"#define REAL_BITS {bits}\n#define VECTOR_BYTES {vector_bytes}\n"
    return defines + _enum([f"FUNCTION_{name}" for name in FUNCTIONS]) + _text("reals.c")


class Assembled(NamedTuple):
    words: list[int]
    symbols: list[Symbol | str]
    """A string is a message."""


def needed(outputs: Sequence[Var], known: Any = ()) -> list[Step]:
    """In order. The steps behind the values whose keys are `known` are left out."""

    def operands(step: Step) -> list[Step]:
        return [x.step for x in step.operands if x.key not in known]

    last = {x.step for x in outputs if x.key not in known}
    return sorted(closure(last, operands) | last, key=lambda step: step.serial)


def assemble(inputs: Sequence[Var], outputs: Sequence[Var], checks: Sequence[Var] = ()) -> Assembled:
    """Equal steps run once, and a slot is used again once its value is dead. `checks` run though nothing reads them."""
    values = {x.key: i for i, x in enumerate(inputs)}
    first: dict[Any, int] = {}
    steps: list[tuple[Step, list[int], range]] = []
    total = len(inputs)
    for step in needed([*outputs, *checks], values):
        operands = [values[x.key] for x in step.operands]
        if (start := first.setdefault((step.name, *operands, None, *step.attributes), total)) == total:
            steps.append((step, operands, range(total, total := total + step.count)))
        values.update(((step, i), start + i) for i in range(step.count))
    last_use = {x: i for i, (_, operands, results) in enumerate(steps) for x in (*operands, *results)}
    last_use |= {values[x.key]: len(steps) for x in outputs}
    slots, free, count = {i: i for i in range(len(inputs))}, list[int](), len(inputs)
    symbols: dict[Symbol | str, int] = {}
    words: list[int] = []
    for i, (step, operands, results) in enumerate(steps):
        for x in results:
            slots[x], count = (free.pop(), count) if free else (count, count + 1)
        words += _NUMBERS[step.name], len(operands), len(results), len(step.attributes)
        words += [2 * slots[x] + (last_use[x] == i) for x in (*operands, *results)]
        words += [x if isinstance(x, int) else symbols.setdefault(x, len(symbols)) for x in step.attributes]
        free += {slots[x] for x in (*operands, *results) if last_use[x] == i}
    head = [count, len(inputs), len(outputs), *(slots[values[x.key]] for x in outputs)]
    return Assembled([*head, *words, -1], list(symbols))
