"""A code object's instructions, with their jumps and handlers resolved, and which variables each still needs."""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_ALIASES = {
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "LOAD_FAST"),
    **dict.fromkeys(("LOAD_SMALL_INT",), "LOAD_CONST"),
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), "JUMP"),
    **dict.fromkeys(("RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS"), "NOP"),
    "POP_ITER": "POP_TOP",
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class Handler(NamedTuple):
    target: int
    depth: int
    takes_position: bool


class Instruction(NamedTuple):
    name: str
    """One spelling for all versions of Python."""
    arg: int
    value: Any
    text: str
    line: int
    target: int | None
    handler: Handler | None
    falls_through: bool


@functools.lru_cache(4096)
def decode(code: CodeType) -> list[Instruction]:
    listing = dis.Bytecode(code)
    steps: list[tuple[dis.Instruction, str, int]] = []
    for x in listing:
        if x.opname in _PAIRS:
            steps += zip((x, x), _PAIRS[x.opname], divmod(x.arg or 0, 16), strict=True)
        else:
            name = x.opname.replace("POP_JUMP_FORWARD", "POP_JUMP").replace("POP_JUMP_BACKWARD", "POP_JUMP")
            steps.append((x, x.argrepr if name.startswith("CALL_INTRINSIC") else _ALIASES.get(name, name), x.arg or 0))
    places = {x.offset: place for place, (x, _, _) in reversed(list(enumerate(steps)))}
    entries = listing.exception_entries  # type: ignore[attr-defined]

    def handler(offset: int) -> Handler | None:
        return next((Handler(places[x.target], x.depth, x.lasti) for x in entries if x.start <= offset < x.end), None)

    return [
        Instruction(
            name,
            arg,
            x.argval,
            x.argrepr,
            (x.positions and x.positions.lineno) or code.co_firstlineno,
            places[x.argval] if x.opcode in _JUMPS else None,
            handler(x.offset),
            not x.opname.startswith(_NEVER_FALL_THROUGH),
        )
        for x, name, arg in steps
    ]


@functools.lru_cache(1024)
def needed_variables(code: CodeType) -> list[frozenset[int]]:
    """Before each instruction: the variables that may be read before they are next assigned."""
    instructions = decode(code)
    needed: list[frozenset[int]] = [frozenset()] * (len(instructions) + 1)
    changed = True
    while changed:
        changed = False
        for place, x in reversed(list(enumerate(instructions))):
            found = needed[place + 1] if x.falls_through else frozenset()
            found |= frozenset() if x.target is None else needed[x.target]
            if x.name == "STORE_FAST":
                found -= {x.arg}
            elif x.name.startswith("LOAD_FAST") or x.name.endswith("_DEREF") or x.name == "MAKE_CELL":
                found |= {x.arg}
            found |= needed[x.handler.target] if x.handler else frozenset()
            changed |= found != needed[place]
            needed[place] = found
    return needed


def truth_that_avoids_raising(code: CodeType, place: int) -> bool | None:
    """If this is a branch of which one side only raises, as in an assertion: the truth that takes the other."""
    instructions = decode(code)

    def raises(start: int) -> bool:
        ends = (x for x in instructions[start:] if x.target is not None or not x.falls_through)
        return next(ends).name == "RAISE_VARARGS"

    # A call such as `.item()` comes just before its jump.
    while instructions[place].name in ("CALL", "TO_BOOL", "NOP"):
        place += 1
        if instructions[place].name == "CALL":
            return None
    jump = instructions[place]
    if jump.name not in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE") or jump.target is None:
        return None
    falling, jumping = raises(place + 1), raises(jump.target)
    return None if falling == jumping else (jump.name == "POP_JUMP_IF_TRUE") == falling
