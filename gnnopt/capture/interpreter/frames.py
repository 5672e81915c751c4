"""Executes one function's instructions. Whatever an instruction does to a value, it asks the machine to call."""

import builtins
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import primitives
from gnnopt.capture.interpreter.bytecode import Instruction, decode, needed_variables
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised, Site
from gnnopt.plan.plan import Line

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

_VERSION = sys.version_info[1]
_NEWEST = 14
_SEE_THEIR_FRAME = frozenset({"locals", "eval", "exec", "breakpoint"})
_SEE_THE_STACK = frozenset({"_getframe", "currentframe", "exc_info", "set_trace"})
_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"},
}
_OPERATORS = {
    **{sign: getattr(operator, f"__{name}__") for sign, name in _ARITHMETIC.items()},
    **{f"{sign}=": getattr(operator, f"__i{name}__") for sign, name in _ARITHMETIC.items()},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge},
    "[]": operator.getitem,
}
_CALLS: dict[str, tuple[Callable[..., Any], int]] = {
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_INVERT": (operator.invert, 1),
    **dict.fromkeys(("UNARY_POSITIVE", "INTRINSIC_UNARY_POSITIVE"), (operator.pos, 1)),
    **dict.fromkeys(("LIST_TO_TUPLE", "INTRINSIC_LIST_TO_TUPLE"), (tuple, 1)),
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER"), (iter, 1)),
    "BINARY_SUBSCR": (operator.getitem, 2),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
}
"""Instructions that are one call on the top of the stack."""
_GROWTH: dict[str, tuple[Callable[..., Any], int]] = {
    "LIST_APPEND": (list.append, 1),
    "LIST_EXTEND": (list.extend, 1),
    "SET_ADD": (set.add, 1),
    "SET_UPDATE": (set.update, 1),
    "MAP_ADD": (dict.__setitem__, 2),
    "DICT_UPDATE": (dict.update, 1),
    "DICT_MERGE": (primitives.merge_keywords, 1),
}
"""Those that add to a container deeper in the stack."""
_CONVERSIONS = (None, str, repr, ascii)
_FUNCTION_PARTS = {8: "closure", 4: "annotations", 2: "keywords", 1: "defaults"}


@functools.lru_cache(4096)
def obstacle(code: CodeType) -> str | None:
    """Why this code cannot be interpreted."""
    if _VERSION > _NEWEST:
        return f"this Python is newer than 3.{_NEWEST}, the last whose code gnnopt can follow"
    for method, x in _steps(code):
        if method is None:
            return f"{code.co_name} uses syntax that cannot be followed ({x.name})"
        if x.name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and (
            x.value in _SEE_THE_STACK or (x.name == "LOAD_GLOBAL" and x.value in _SEE_THEIR_FRAME)
        ):
            return f"{code.co_name} looks at its own frame, through {x.value}"
    return None


@functools.lru_cache(4096)
def _steps(code: CodeType) -> list[tuple[Any, Instruction]]:
    """Each instruction, after the method of `Frame` that executes it."""
    names = dict.fromkeys(_CALLS, "one_call") | dict.fromkeys(_GROWTH, "grow")
    return [(getattr(Frame, f"_{names.get(x.name, x.name.lower())}", None), x) for x in decode(code)]


class Frame:
    def __init__(self, vm: "Machine", code: CodeType, names: dict[str, Any], variables: list[Any]) -> None:
        self.vm, self.code, self.globals, self.variables = vm, code, names, variables
        self.site: Site | None = vm.site
        """The call that made it; None for a generator, whose life no one call spans."""
        self.first_work = vm.budget.work
        self.stack: list[Any] = []
        self.place = -1
        self.is_finished = False
        self._steps = _steps(code)
        self._next = 0
        self._keywords: tuple[str, ...] = ()

    @property
    def instruction(self) -> Instruction:
        return self._steps[self.place][1]

    @property
    def line(self) -> Line:
        return Line(self.code.co_filename, self.code.co_name, self.instruction.line, self.globals)

    def contents(self) -> Iterator[Any]:
        """All that it may yet use. `super()` reads the first variable without an instruction for it."""
        needed = needed_variables(self.code)[max(self.place, 0)]
        if "__class__" in self.code.co_freevars:
            needed |= {0}
        yield from (x for i, x in enumerate(self.variables) if i in needed)
        yield from self.stack

    def run(self, thrown: Raised | None = None) -> Any:
        """Until it returns or yields."""
        self.vm.frames.append(self)
        try:
            while True:
                try:
                    if thrown is not None:
                        raise thrown
                    self.place = place = self._next
                    self._next = place + 1
                    method, x = self._steps[place]
                    if method(self, x):
                        return self.stack.pop()
                except Raised as raised:
                    if (handler := self.instruction.handler) is None:
                        self.is_finished = True
                        raise
                    self.stack[handler.depth :] = [self.place] * handler.takes_position + [raised.error]
                    self._next, thrown = handler.target, None
        finally:
            self.vm.frames.pop()

    def _one_call(self, x: Instruction) -> None:
        function, count = _CALLS[x.name]
        self.stack.append(self.vm.call(function, *self._pop(count)))

    def _grow(self, x: Instruction) -> None:
        function, count = _GROWTH[x.name]
        items = self._pop(count)
        self.vm.call(function, self.stack[-x.arg], *items)

    def _pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        items, self.stack[start:] = self.stack[start:], []
        return items

    def _jump(self, x: Instruction) -> None:
        assert x.target is not None
        self._next = x.target

    def _push_callable(self, function: Any) -> None:
        self.stack += [function, MISSING] if _VERSION >= 13 else [MISSING, function]

    # The stack

    def _nop(self, x: Instruction) -> None:
        pass

    def _pop_top(self, x: Instruction) -> None:
        self.stack.pop()

    def _push_null(self, x: Instruction) -> None:
        self.stack.append(MISSING)

    def _copy(self, x: Instruction) -> None:
        self.stack.append(self.stack[-x.arg])

    def _swap(self, x: Instruction) -> None:
        self.stack[-1], self.stack[-x.arg] = self.stack[-x.arg], self.stack[-1]

    def _load_const(self, x: Instruction) -> None:
        self.stack.append(x.value)

    def _load_assertion_error(self, x: Instruction) -> None:
        self.stack.append(AssertionError)

    def _load_common_constant(self, x: Instruction) -> None:
        self.stack.append((AssertionError, NotImplementedError, tuple, all, any)[x.arg])

    def _load_build_class(self, x: Instruction) -> None:
        self.stack.append(builtins.__build_class__)

    # Variables

    def _load_fast(self, x: Instruction) -> None:
        if self.variables[x.arg] is MISSING:
            raise Raised(UnboundLocalError(f"cannot access local variable {x.value!r} before it has a value"))
        self.stack.append(self.variables[x.arg])

    def _load_fast_and_clear(self, x: Instruction) -> None:
        self.stack.append(self.variables[x.arg])
        self.variables[x.arg] = MISSING

    def _store_fast(self, x: Instruction) -> None:
        self.variables[x.arg] = self.stack.pop()

    def _delete_fast(self, x: Instruction) -> None:
        self.variables[x.arg] = MISSING

    def _make_cell(self, x: Instruction) -> None:
        item = self.variables[x.arg]
        self.variables[x.arg] = CellType() if item is MISSING else CellType(item)

    def _load_deref(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(primitives.load_cell, self.variables[x.arg], x.value))

    def _store_deref(self, x: Instruction) -> None:
        self.vm.call(primitives.store_cell, self.variables[x.arg], self.stack.pop())

    def _delete_deref(self, x: Instruction) -> None:
        self.vm.call(delattr, self.variables[x.arg], "cell_contents")

    def _load_global(self, x: Instruction) -> None:
        found = self.vm.state.lookup(self.vm.namespace(self.globals), x.value)
        if found is MISSING and (found := self.vm.state.lookup(self.vm.namespace(vars(builtins)), x.value)) is MISSING:
            raise Raised(NameError(f"name {x.value!r} is not defined"))
        self._push_callable(found) if x.arg & 1 else self.stack.append(found)

    def _store_global(self, x: Instruction) -> None:
        self.vm.call(operator.setitem, self.vm.namespace(self.globals), x.value, self.stack.pop())

    def _import_name(self, x: Instruction) -> None:
        level, names = self._pop(2)
        self.stack.append(self.vm.call(__import__, x.value, self.vm.namespace(self.globals), None, names, level))

    def _import_from(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(primitives.import_from, self.stack[-1], x.value))

    # Attributes, items and operators

    def _load_attr(self, x: Instruction) -> None:
        found = self.vm.call(getattr, self.stack.pop(), x.value)
        self._push_callable(found) if _VERSION >= 12 and x.arg & 1 else self.stack.append(found)

    def _load_method(self, x: Instruction) -> None:
        self._push_callable(self.vm.call(getattr, self.stack.pop(), x.value))

    def _load_super_attr(self, x: Instruction) -> None:
        function, *args = self._pop(3)
        found = self.vm.call(getattr, self.vm.call(function, *args), x.value)
        self._push_callable(found) if x.arg & 1 else self.stack.append(found)

    def _store_attr(self, x: Instruction) -> None:
        item, owner = self._pop(2)
        self.vm.call(setattr, owner, x.value, item)

    def _delete_attr(self, x: Instruction) -> None:
        self.vm.call(delattr, self.stack.pop(), x.value)

    def _store_subscr(self, x: Instruction) -> None:
        item, owner, key = self._pop(3)
        self.vm.call(operator.setitem, owner, key, item)

    def _delete_subscr(self, x: Instruction) -> None:
        self.vm.call(operator.delitem, *self._pop(2))

    def _binary_slice(self, x: Instruction) -> None:
        owner, *bounds = self._pop(3)
        self.stack.append(self.vm.call(operator.getitem, owner, slice(*bounds)))

    def _store_slice(self, x: Instruction) -> None:
        item, owner, *bounds = self._pop(4)
        self.vm.call(operator.setitem, owner, slice(*bounds), item)

    def _binary_op(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(_OPERATORS[x.text], *self._pop(2)))

    def _compare_op(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(_OPERATORS[x.value], *self._pop(2)))

    def _is_op(self, x: Instruction) -> None:
        self.stack.append(self.vm.same(*self._pop(2)) != bool(x.arg))

    def _contains_op(self, x: Instruction) -> None:
        self.stack.append(self.vm.truth(self.vm.call(operator.contains, *self._pop(2)[::-1])) != bool(x.arg))

    def _unary_not(self, x: Instruction) -> None:
        self.stack.append(not self.vm.truth(self.stack.pop()))

    def _to_bool(self, x: Instruction) -> None:
        self.stack.append(self.vm.truth(self.stack.pop()))

    def _get_len(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(len, self.stack[-1]))

    def _match_sequence(self, x: Instruction) -> None:
        self.stack.append(bool(self.vm.type_of(self.stack[-1]).__flags__ & 1 << 5))

    # Containers and strings

    def _build_tuple(self, x: Instruction) -> None:
        self.stack.append(tuple(self._pop(x.arg)))

    def _build_list(self, x: Instruction) -> None:
        self.stack.append(self._pop(x.arg))

    def _build_slice(self, x: Instruction) -> None:
        self.stack.append(slice(*self._pop(x.arg)))

    def _build_set(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(set, self._pop(x.arg)))

    def _build_map(self, x: Instruction) -> None:
        items = self._pop(2 * x.arg)
        self.stack.append(self.vm.call(dict, list(zip(items[::2], items[1::2], strict=True))) if items else {})

    def _build_const_key_map(self, x: Instruction) -> None:
        *items, keys = self._pop(x.arg + 1)
        self.stack.append(dict(zip(keys, items, strict=True)))

    def _build_string(self, x: Instruction) -> None:
        self.stack.append(self.vm.call(str.join, "", self._pop(x.arg)))

    def _convert_value(self, x: Instruction) -> None:
        if conversion := _CONVERSIONS[x.arg & 3]:
            self.stack.append(self.vm.call(conversion, self.stack.pop()))

    def _format_value(self, x: Instruction) -> None:
        spec = self._pop(bool(x.arg & 4))
        self._convert_value(x)
        self.stack.append(self.vm.call(format, self.stack.pop(), *spec))

    def _unpack_sequence(self, x: Instruction) -> None:
        self.stack += self.vm.unpack(self.stack.pop(), x.arg, None)[::-1]

    def _unpack_ex(self, x: Instruction) -> None:
        self.stack += self.vm.unpack(self.stack.pop(), x.arg & 255, x.arg >> 8)[::-1]

    # Calls

    def _kw_names(self, x: Instruction) -> None:
        self._keywords = self.code.co_consts[x.arg]

    def _call(self, x: Instruction) -> None:
        function, *args = [item for item in self._pop(x.arg + 2) if item is not MISSING]
        names, self._keywords = self._keywords, ()
        count = len(args) - len(names)
        kwargs = dict(zip(names, args[count:], strict=True)) if names else {}
        self.stack.append(self.vm.call(function, *args[:count], **kwargs))

    def _call_kw(self, x: Instruction) -> None:
        self._keywords = self.stack.pop()
        self._call(x)

    def _call_function_ex(self, x: Instruction) -> None:
        depth = 4 if _VERSION >= 14 or x.arg & 1 else 3
        args = self.vm.collect(self.stack[2 - depth])
        function, _, *keywords = (item for item in self.stack[-depth:] if item is not MISSING)
        kwargs = self.vm.pairs(keywords[0]) if keywords else []
        del self.stack[-depth:]
        self.stack.append(self.vm.call(function, *args, **dict(kwargs)))

    def _make_function(self, x: Instruction) -> None:
        code = self.stack.pop()
        parts = {name: self.stack.pop() for flag, name in _FUNCTION_PARTS.items() if x.arg & flag}
        self.stack.append(self._function(code, **parts))

    def _set_function_attribute(self, x: Instruction) -> None:
        part, old = self._pop(2)
        parts = {"defaults": old.__defaults__, "keywords": old.__kwdefaults__, "closure": old.__closure__}
        self.stack.append(self._function(old.__code__, **parts | {_FUNCTION_PARTS.get(x.arg, "annotations"): part}))

    def _function(
        self, code: CodeType, closure: Any = None, annotations: Any = None, keywords: Any = None, defaults: Any = None
    ) -> FunctionType:
        cells = closure or [CellType() for _ in code.co_freevars]
        cells = tuple(self.vm.move(CellType(), cell) if isinstance(cell, Ref) else cell for cell in cells)
        function = FunctionType(code, self.globals, None, defaults, cells)
        function.__kwdefaults__ = keywords
        return self.vm.own(function)

    def _return_value(self, x: Instruction) -> bool:
        self.is_finished = True
        return True

    def _return_const(self, x: Instruction) -> bool:
        self.stack.append(x.value)
        return self._return_value(x)

    # Branches and loops

    def _pop_jump_if_true(self, x: Instruction) -> None:
        if self.vm.truth(self.stack.pop()):
            self._jump(x)

    def _pop_jump_if_false(self, x: Instruction) -> None:
        if not self.vm.truth(self.stack.pop()):
            self._jump(x)

    def _pop_jump_if_none(self, x: Instruction) -> None:
        if self.vm.same(self.stack.pop(), None):
            self._jump(x)

    def _pop_jump_if_not_none(self, x: Instruction) -> None:
        if not self.vm.same(self.stack.pop(), None):
            self._jump(x)

    def _jump_if_true_or_pop(self, x: Instruction) -> None:
        self._jump(x) if self.vm.truth(self.stack[-1]) else self.stack.pop()

    def _jump_if_false_or_pop(self, x: Instruction) -> None:
        self.stack.pop() if self.vm.truth(self.stack[-1]) else self._jump(x)

    def _for_iter(self, x: Instruction) -> None:
        breaks = self.vm.breaks
        self.stack.append(item := self.vm.advance(self.stack[-1]))
        if item is MISSING:
            self._pop(2 * (_VERSION == 11))
            self._jump(x)
        elif breaks != self.vm.breaks:
            self.vm.note_fetched(item)

    def _end_for(self, x: Instruction) -> None:
        self._pop(2 if _VERSION == 12 else 1)

    # Generators

    def _return_generator(self, x: Instruction) -> bool:
        self.stack.append(None)
        return True

    def _yield_value(self, x: Instruction) -> bool:
        return True

    def _send(self, x: Instruction) -> None:
        inner, sent = self.stack[-2], self.stack.pop()
        try:
            item = (
                self.vm.call(next, inner) if sent is None else self.vm.call(self.vm.call(getattr, inner, "send"), sent)
            )
        except Raised as raised:
            if not self.vm.is_a(raised, StopIteration):
                raise
            item = self.vm.call(getattr, raised.error, "value")
            self._pop(_VERSION == 11)
            self._jump(x)
        self.stack.append(item)

    def _end_send(self, x: Instruction) -> None:
        del self.stack[-2]

    def _intrinsic_stopiteration_error(self, x: Instruction) -> None:
        """The generator turns it into a RuntimeError, on every version."""

    # Exceptions

    def _raise_varargs(self, x: Instruction) -> None:
        error, *cause = self._pop(x.arg) or [
            RuntimeError("nothing to reraise") if self.vm.handling is None else self.vm.handling
        ]
        if issubclass(self.vm.type_of(error), type):
            error = self.vm.call(error)
        if cause and self.vm.outside(error) is None and not isinstance(cause[0], Ref | type):
            error.__cause__ = cause[0]
        raise Raised(error)

    def _reraise(self, x: Instruction) -> None:
        raise Raised(self.stack.pop())

    _cleanup_throw = _reraise

    def _push_exc_info(self, x: Instruction) -> None:
        self.stack.insert(-1, self.vm.handling)
        self.vm.handling = self.stack[-1]

    def _pop_except(self, x: Instruction) -> None:
        self.vm.handling = self.stack.pop()

    def _check_exc_match(self, x: Instruction) -> None:
        kinds = self.stack.pop()
        self.stack.append(self.vm.call(isinstance, self.stack[-1], kinds))

    def _before_with(self, x: Instruction) -> None:
        manager = self.stack.pop()
        self.stack.append(self.vm.call(primitives.special_method, manager, "__exit__"))
        self.stack.append(self.vm.call(self.vm.call(primitives.special_method, manager, "__enter__")))

    def _load_special(self, x: Instruction) -> None:
        self._push_callable(self.vm.call(primitives.special_method, self.stack.pop(), x.text))

    def _with_except_start(self, x: Instruction) -> None:
        leave, error = self.stack[-5 if _VERSION >= 14 else -4], self.stack[-1]
        self.stack.append(self.vm.call(leave, self.vm.type_of(error), error, None))
