"""Brings a call to its end once capture has given up half-way, after opaque calls that cannot be taken back.

The frames that were open are still interpreted, but each call that they make is made at once, on real values.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from gnnopt.capture.interpreter import calls
from gnnopt.capture.interpreter.machine import Machine
from gnnopt.capture.interpreter.reads import BY_ID, Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised
from gnnopt.plan.plan import Caller

Around = Callable[[Caller, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Has the caller call a function with arguments and keyword arguments."""
_SEE_THEIR_FRAME = (super, vars, globals)


class _Private(Exception):
    """It exists only in the interpreter."""


def _real(vm: Machine, x: Any) -> Any:
    kind = type(x)
    if kind is Ref:
        return x.value
    if vm.is_atom(kind) or calls.is_native(x):
        return x
    if (ref := vm.outside(x)) is not None:
        return ref.value
    if kind is tuple:
        return tuple([_real(vm, item) for item in x])
    if kind is slice:
        return slice(*_real(vm, (x.start, x.stop, x.step)))
    if kind is MethodType:
        return MethodType(*_real(vm, (x.__func__, x.__self__)))
    raise _Private


def real_call(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same three as native code must see them, or `MISSING` if the interpreter has to build or follow one."""
    try:
        function = _real(vm, function)
        if type(function) in (type, type(vars)) and function in _SEE_THEIR_FRAME:
            return MISSING
        return function, _real(vm, args), {name: _real(vm, x) for name, x in kwargs.items()}
    except _Private:
        return MISSING


def call_directly(vm: Machine, around: Around, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = around(vm.frames[-1].line.caller(), function, args, kwargs)
    except BaseException as error:
        raise Raised(Ref(error)) from None
    finally:
        vm.reader.begin(None)
    return result if vm.is_atom(type(result)) else Ref(result, key=(id(result), BY_ID))
