"""The sizes of a result that no call can change, for a library's header."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gnnopt.native.assembly import FUNCTIONS, needed
from gnnopt.native.steps import Step, Var

Shape = list[Any]
"""With None for a size that varies, or a word that names it."""


def _are_fixed(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _sum(sizes: Sequence[Any]) -> Any:
    return sum(sizes) if _are_fixed(sizes) else None


def _product(sizes: Sequence[Any]) -> Any:
    others = [size for size in sizes if size != 1]
    return math.prod(others) if _are_fixed(others) else others[0] if len(others) == 1 else None


_ARITHMETIC = {FUNCTIONS.index("add"): _sum, FUNCTIONS.index("mul"): _product}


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
        return [_ARITHMETIC[words[-4]](operands)]
    match step.name:
        case "constant":
            return list(words[2:])
        case "require":
            return known[1]
        case "size" | "shape":
            return shapes[0] if step.name == "shape" else [shapes[0][words[0]]]
    return [x[0] for x in known] if step.name == "pack" else None


def _shapes(step: Step, shapes: list[Shape], known: list[Shape]) -> list[Shape]:
    words: Any = step.attributes
    x = list(shapes[0]) if shapes else []
    match step.name:
        case "keep" | "end" | "paste" | "put" | "cumsum" | "sort" | "touched":
            return [x]
        case "require" | "arange":
            return [shapes[1] if step.name == "require" else known[0]]
        case "expand":
            own = [1] * len(known[1]) + x
            return [[own[i - len(known[1])] if size == -1 else size for i, size in enumerate(known[1])]]
        case "reshape" | "sum_to":
            count, rest = _product(x), _product([size for size in known[1] if size != -1])
            whole = count if rest == 1 else count // rest if _are_fixed([count, rest]) and rest else None
            return [[whole if size == -1 else size for size in known[1]]]
        case "arrange":
            return [[1 if axis < 0 else x[axis] for axis in words]]
        case "slice":
            bounds = x[words[0]], known[1][0], known[2][0]
            x[words[0]] = (
                1
                if not words[1]
                else None
                if not _are_fixed(bounds)
                else len(range(bounds[0])[bounds[1] : bounds[2] : words[1]])
            )
            return [x]
        case "cat":
            x[words[0]] = _sum([shape[words[0]] for shape in shapes])
            return [x]
        case "map":
            rank = max(map(len, shapes), default=0)
            columns = zip(*([1] * (rank - len(shape)) + shape for shape in shapes), strict=True)
            return [
                [min(set(sizes) - {None, 1}, key=str, default=None if None in sizes else 1) for sizes in columns]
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
