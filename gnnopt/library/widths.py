"""The sizes of a result that no call can change, for a library's header."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gnnopt.native.assembly import FUNCTIONS, needed
from gnnopt.native.steps import Step, Var

Shape = list[Any]
"""With None for a size that varies."""
_ARITHMETIC = {FUNCTIONS.index("add"): sum, FUNCTIONS.index("mul"): math.prod}


def known_shapes(given: Mapping[Var, Shape], outputs: Sequence[Var]) -> list[Shape]:
    shapes, numbers = {x.key: shape for x, shape in given.items()}, dict[Any, Shape]()

    def shape_of(x: Var) -> Shape:
        return shapes.get(x.key) or [None] * x.rank

    for step in needed(outputs, shapes):
        sizes, known = [*map(shape_of, step.operands)], [numbers.get(x.key, [None]) for x in step.operands]
        shapes.update(((step, i), shape) for i, shape in enumerate(_shapes(step, sizes, known)))
        if (found := _numbers(step, sizes, known)) is not None:
            numbers[step, 0] = found
    return [*map(shape_of, outputs)]


def _numbers(step: Step, shapes: list[Shape], known: list[Shape]) -> Shape | None:
    """In a size or a vector of sizes."""
    words: Any = step.attributes
    if step.name == "map" and len(known) + words[2] == 2 and len(words) == 9 + words[2] and words[-4] in _ARITHMETIC:
        operands = [*(x[0] for x in known), *words[3 : 3 + words[2]]]
        return None if None in operands else [_ARITHMETIC[words[-4]](operands)]
    match step.name:
        case "constant":
            return list(words[2:])
        case "size" | "shape":
            return shapes[0] if step.name == "shape" else [shapes[0][words[0]]]
    return [x[0] for x in known] if step.name == "pack" else None


def _shapes(step: Step, shapes: list[Shape], known: list[Shape]) -> list[Shape]:
    words: Any = step.attributes
    x = list(shapes[0]) if shapes else []
    match step.name:
        case "keep" | "paste" | "put" | "cumsum" | "sort" | "touched":
            return [x]
        case "require":
            return [shapes[1]]
        case "expand":
            own = [1] * len(known[1]) + x
            return [[own[i - len(known[1])] if size == -1 else size for i, size in enumerate(known[1])]]
        case "reshape" | "sum_to":
            whole = None if None in x + known[1] else math.prod(x) // -(math.prod(known[1]) or -1)
            return [[whole if size == -1 else size for size in known[1]]]
        case "arrange":
            return [[1 if axis < 0 else x[axis] for axis in words]]
        case "slice":
            bounds = x[words[0]], known[1][0], known[2][0]
            x[words[0]] = (
                1
                if not words[1]
                else None
                if None in bounds
                else len(range(bounds[0])[bounds[1] : bounds[2] : words[1]])
            )
            return [x]
        case "cat":
            parts = [shape[words[0]] for shape in shapes]
            x[words[0]] = None if None in parts else sum(parts)
            return [x]
        case "map":
            rank = max(map(len, shapes), default=0)
            columns = zip(*([1] * (rank - len(shape)) + shape for shape in shapes), strict=True)
            return [
                [max(set(sizes) - {None, 1}, default=None if None in sizes else 1) for sizes in columns]
            ] * step.count
        case "reduce":
            return [[1 if words[1] >> axis & 1 else size for axis, size in enumerate(x)]]
        case "product":
            return [[*x[:-1], shapes[1][-1]]]
        case "take":
            return [[*shapes[1], *x[1:]]]
        case "launch":
            buffers, place = [], 5
            while place < len(words):
                rows = [known[words[place + 1]][0]] if words[place + 1] >= 0 else []
                buffers.append([*rows, *words[place + 3 : (place := place + 3 + words[place + 2])]])
            return buffers[-step.count :]
    return []
