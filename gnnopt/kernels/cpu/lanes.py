"""How a row lies in vector registers, and the shuffles that rearrange or sum it.

A row is flattened and cut into vectors. The last vector overlaps its predecessor, and a row shorter than a vector is
repeated, so every lane holds a real element and no load or store passes the end of the row.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

ZERO = "splat(0)"

Lane = tuple[str, int] | None
"""A vector's name and a position in it; None stands for zero."""
Let = Callable[[str], str]
"""Emits an expression and returns its name."""


def at(pointer: str, offset: int) -> str:
    return f"{pointer} + {offset}" if offset else pointer


@functools.cache
def layout(size: int, width: int) -> tuple[tuple[int, ...], ...]:
    """The element in each lane of each vector."""
    if size >= width:
        starts = (min(start, size - width) for start in range(0, size, width))
        return tuple(tuple(range(start, start + width)) for start in starts)
    piece = _piece(size)
    elements = [*range(piece), *range(size - piece, size)]
    return (tuple(elements[lane % (2 * piece)] for lane in range(width)),)


def _piece(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def locate(element: int, size: int, width: int, near: int) -> tuple[int, int]:
    """The vector and lane of an element; of several, the lane closest to `near`, as short moves are cheaper."""
    vector = element // width
    lanes = [lane for lane, held in enumerate(layout(size, width)[vector]) if held == element]
    return vector, min(lanes, key=lambda lane: (lane // 4 != near // 4, abs(lane - near)))


def _shuffle(a: str, b: str, order: Sequence[int]) -> str:
    return a if list(order) == list(range(len(order))) else f"SHUFFLE({a}, {b}, {', '.join(map(str, order))})"


def load(pointer: str, size: int, width: int, vector: int) -> str:
    if size >= width:
        return f"load({at(pointer, layout(size, width)[vector][0])})"
    if size == 1:
        return f"load_one({pointer})"
    piece = _piece(size)
    order = ", ".join(str(lane % piece) for lane in range(width))
    low, high = (f"LOAD_REPEATED({at(pointer, offset)}, {piece}, {order})" for offset in (0, size - piece))
    return low if piece == size else _shuffle(low, high, [lane + lane // piece % 2 * width for lane in range(width)])


def store(pointer: str, size: int, width: int, vector: int, name: str) -> list[str]:
    if size >= width:
        return [f"store({at(pointer, layout(size, width)[vector][0])}, {name});"]
    piece = _piece(size)
    lines = [f"store_first({pointer}, {name}, {piece});"]
    if piece != size:
        high = _shuffle(name, name, [lane ^ piece for lane in range(width)])
        lines.append(f"store_first({at(pointer, size - piece)}, {high}, {piece});")
    return lines


def pick(lanes: Sequence[Lane], let: Let) -> str:
    """A vector with the given lanes."""
    width = len(lanes)
    wanted = [lane or (ZERO, position) for position, lane in enumerate(lanes)]
    result, *others = dict.fromkeys(name for name, _ in wanted)
    order = [lane if name == result else position for position, (name, lane) in enumerate(wanted)]
    for other in others or [result]:
        order = [width + lane if others and name == other else order[i] for i, (name, lane) in enumerate(wanted)]
        result = let(_shuffle(result, other, order))
        order = list(range(width))
    return result


class _Partial(NamedTuple):
    name: str
    targets: tuple[int | None, ...]
    """The element of the result that each lane adds to, if any."""


def reduce(
    targets: Sequence[int],
    size: int,
    width: int,
    block: int,
    vector: Callable[[int], str],
    add: Callable[[str, int], str],
    let: Let,
) -> list[str]:
    """The vectors of a row of `size` in which element `targets[i]` sums each element i of a source row.

    `vector(k)` names the source's vector k, and `add(name, k)` adds it to another. `block` is the number of lanes
    within which a shuffle is cheap.
    """
    sums: dict[tuple[int | None, ...], str] = {}
    long_runs = len(targets) >= width and len(set(targets[:width])) == 1
    seen: set[int] = set()
    for k, elements in enumerate(layout(len(targets), width)):
        pattern: list[int | None] = []
        for element in elements:
            pattern.append(None if element in seen else targets[element])
            seen.add(element)
        if long_runs and len(set(pattern)) > 1:
            # Mask it into vectors with one target each, which then add to the whole vectors of those targets.
            for target in dict.fromkeys(t for t in pattern if t is not None):
                part = pick([(vector(k), lane) if t == target else None for lane, t in enumerate(pattern)], let)
                key: tuple[int | None, ...] = (target,) * width
                sums[key] = let(f"{sums[key]} + {part}") if key in sums else part
        else:
            key = tuple(pattern)
            sums[key] = add(sums[key], k) if key in sums else vector(k)

    partials = [_Partial(name, pattern) for pattern, name in sums.items()]
    while len(partials) > 1 and all(p.targets[::2] == p.targets[1::2] for p in partials):
        pairs = zip(partials[::2], [*partials[1::2], None], strict=False)
        partials = [_add_neighbours(a, b or _Partial(a.name, (None,) * width), block, let) for a, b in pairs]
    while len(partials) == 1 and (halved := _add_halves(partials[0], let)):
        partials = [halved]
    return [_finish(partials, elements, let) for elements in layout(size, width)]


def _add_neighbours(a: _Partial, b: _Partial, block: int, let: Let) -> _Partial:
    """Sum adjacent lanes of two vectors into one."""
    width = len(a.targets)
    even = [
        start + source + lane
        for start in range(0, width, block)
        for source in (0, width)
        for lane in range(0, block, 2)
    ]
    total = let(f"{_shuffle(a.name, b.name, even)} + {_shuffle(a.name, b.name, [lane + 1 for lane in even])}")
    return _Partial(total, tuple((a.targets + b.targets)[lane] for lane in even))


def _add_halves(partial: _Partial, let: Let) -> _Partial | None:
    """One step of a butterfly, if lanes at some distance have the same targets."""
    targets, width = partial.targets, len(partial.targets)
    for distance in (width >> shift for shift in range(1, width.bit_length())):
        if all(targets[lane] == targets[lane ^ distance] for lane in range(width)):
            swapped = _shuffle(partial.name, partial.name, [lane ^ distance for lane in range(width)])
            halved = tuple(None if lane & distance else target for lane, target in enumerate(targets))
            return _Partial(let(f"{partial.name} + {swapped}"), halved)
    return None


def _finish(partials: list[_Partial], elements: Sequence[int], let: Let) -> str:
    terms: dict[int | None, list[Lane]] = defaultdict(list)
    for partial in partials:
        for lane, target in enumerate(partial.targets):
            terms[target].append((partial.name, lane))
    depth = max(len(terms[element]) for element in elements)
    layers = [pick([terms[e][k] if k < len(terms[e]) else None for e in elements], let) for k in range(depth)]
    return let(" + ".join(layers))
