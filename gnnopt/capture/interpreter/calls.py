"""Decides how a call is followed: by interpreting it, by a model, or not at all."""

import contextvars
import functools
import inspect
import operator
import types
import weakref
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import attributes, containers, functions, operators
from gnnopt.capture.interpreter.frames import Frame, obstacle
from gnnopt.capture.interpreter.objects import Generator, Weak
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported
from gnnopt.ir.recursion import roomy

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

MAX_DEPTH = 100

MODELS = functions.MODELS | operators.MODELS
_SLOTS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_NATIVE = (types.BuiltinFunctionType, *_SLOTS)
UNCHANGING = frozenset((*_NATIVE, *attributes.FIELDS))
_CACHED = type(functools.cache(len))
_run_outermost = roomy(Frame.run)
_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_native(x: Any) -> bool:
    """Whether it is a native function or descriptor, which never changes."""
    return type(x) in UNCHANGING


def name_of(function: Any) -> str:
    """For messages."""
    while isinstance(function, Ref | MethodType):
        function = function.value if isinstance(function, Ref) else function.__func__
    has_name = isinstance(function, (FunctionType, type, *_NATIVE))
    return function.__name__ if has_name else f"a {type(function).__name__}"


def dispatch(vm: "Machine", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    while True:
        if isinstance(function, Ref) and _is_fixed(function.value):
            function = vm.pin(function)
        kind = vm.type_of(function)
        if kind is MethodType:
            function, args = _field(vm, function, "__func__"), (_field(vm, function, "__self__"), *args)
        elif kind is functools.partial:
            args, kwargs = (
                (*vm.collect(_field(vm, function, "args")), *args),
                dict(vm.pairs(_field(vm, function, "keywords"))) | kwargs,
            )
            function = _field(vm, function, "func")
        else:
            break
    if (result := vm.special_call(function, args, kwargs)) is not MISSING:
        vm.memo.spoil()
        return result
    if not isinstance(function, Ref) and (kind in _NATIVE or kind in (type, FunctionType)) and function in MODELS:
        return MODELS[function](vm, *args, **kwargs)
    if kind is FunctionType:
        return _interpret(vm, function, args, kwargs)
    if kind in _SLOTS:
        return _call_slot(vm, function.__objclass__, function.__name__, args, kwargs)
    if kind is types.BuiltinFunctionType:
        return _call_builtin(vm, function, args, kwargs)
    if issubclass(kind, type) and vm.is_atom(function):
        return vm.compute(function, args, kwargs)
    if kind is _CACHED and vm.pin(function).cache_parameters()["maxsize"] != 0:
        # It does its work once, whether the guards call it or the model.
        return vm.compute(vm.pin(function), args, kwargs, each_call=True)
    if (method := vm.class_attribute(kind, "__call__")) is MISSING:
        raise Unsupported(f"{name_of(function)} is called")
    return dispatch(vm, attributes.bind(vm, method, function, kind), args, kwargs)


def _is_fixed(function: Any) -> bool:
    """A closure or a bound method may be made anew for each call, and is known by its parts instead."""
    kind = type(function)
    if kind is types.BuiltinFunctionType:
        owner = type(function.__self__)
        return issubclass(owner, type | types.ModuleType | None) or owner.__name__.startswith(("PyCapsule", "pybind11"))
    return (
        issubclass(kind, type)
        or kind in _SLOTS
        or (kind is FunctionType and "<locals>" not in function.__code__.co_qualname)
    )


def _field(vm: "Machine", x: Any, name: str) -> Any:
    ref = vm.outside(x)
    return getattr(x, name) if ref is None else vm.reader.read(f"{{0}}.{name}", ref)


def _call_builtin(vm: "Machine", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not isinstance(function, Ref) and function.__name__ == "__new__":
        return attributes.native_new(vm, function.__self__, *args, **kwargs)
    if function == dict.fromkeys:
        return dict.fromkeys([vm.as_key(x) for x in vm.collect(args[0])], *args[1:])
    raise Unsupported(f"{name_of(function)} is native code")


def _call_slot(vm: "Machine", owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method that a native class defines."""
    x, *rest = args
    if name == "__getattribute__":
        return attributes.native_lookup(vm, owner, x, vm.pin(rest[0]))
    if name in ("__setattr__", "__delattr__"):
        return attributes.native_store(vm, owner, *args)
    if name == "__get__" and owner in attributes.FIELDS:
        return attributes.read_field(vm, vm.pin(x), rest[0])
    if name == "__get__" and owner in (property, *attributes.METHODS):
        return vm.call(vm.call(getattr, x, "fget"), rest[0]) if owner is property else MethodType(x, rest[0])
    if owner in containers.TYPES:
        return containers.call_method(vm, owner, name, args, kwargs)
    if vm.is_atom(owner):
        if (
            name.startswith("__")
            and rest
            and not vm.is_atom(vm.type_of(rest[0]))
            and name not in ("__getitem__", "__mod__")
        ):
            return NotImplemented
        if name == "join" and not isinstance(rest[0], list):
            return vm.call(owner.join, x, vm.collect(rest[0]))
        return vm.compute(getattr(owner, name), args, kwargs)
    if owner is types.GeneratorType and isinstance(x, Generator):
        return _resume(vm, x, name, rest)
    if (
        owner is attributes.TWISTER
        and vm.outside(x) is None
        and (name != "seed" or (rest and vm.plain(rest) != [None]))
    ):
        return vm.native(getattr(owner, name), x, *vm.plain(rest))
    if owner is contextvars.ContextVar and name == "get":
        return vm.compute(vm.pin(x).get, tuple(rest), kwargs, each_call=True)
    if owner is weakref.ref and name == "__call__":
        return x.target if type(x) is Weak else vm.reader.read("{0}()", x)
    if owner is type and name in ("__or__", "__ror__"):
        return vm.compute(vars(type)[name], args, kwargs)
    if owner is type and name == "__call__":
        return attributes.construct(vm, *args, **kwargs)
    if owner is type and name in ("__instancecheck__", "__subclasscheck__"):
        return vm.pin(x) in (vm.type_of(rest[0]) if name == "__instancecheck__" else vm.pin(rest[0])).__mro__
    if owner is object and name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        return _compare_objects(vm, name, x, rest[0])
    if name == "__init__" and owner is object:
        return None
    if name == "__init__" and vm.outside(x) is None:
        if owner is SimpleNamespace and not rest:
            return vars(x).update(kwargs)
        if issubclass(owner, BaseException) and not issubclass(owner, OSError | SyntaxError | UnicodeError):
            return vm.native(owner.__init__, *args, **kwargs)
    if name == "__call__" and owner is operator.itemgetter:
        keys = vm.reader.expect("{0}.__reduce__()[1]", x)
        items = tuple(vm.call(operator.getitem, rest[0], key) for key in keys)
        return items if len(items) > 1 else items[0]
    raise Unsupported(f"{name_of(x) if name == '__call__' else f'{owner.__name__}.{name}'} is native code")


def _compare_objects(vm: "Machine", name: str, a: Any, b: Any) -> Any:
    if name == "__ne__":
        equal = operators.special(vm, a, "eq", b)
        return equal if vm.same(equal, NotImplemented) else not vm.truth(equal)
    return True if name == "__eq__" and vm.same(a, b) else NotImplemented


def _resume(vm: "Machine", generator: Generator, name: str, args: list[Any]) -> Any:
    vm.tick += 1
    if name == "close":
        return generator.close()
    if name != "throw":
        return generator.send((*args, None)[0])
    error = args[1] if args[1:] and not vm.same(args[1], None) else args[0]
    return generator.send(None, Raised(vm.call(error) if issubclass(vm.type_of(error), type) else error))


def _interpret(vm: "Machine", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ref = vm.outside(function)
    if ref is None:
        code, names = function.__code__, function.__globals__
    else:
        code = vm.reader.expect("{0}.__code__", ref, about=f"the code of {name_of(ref)}")
        names = ref.value.__globals__ if ref.slot is None else vm.reader.expect("{0}.__globals__", ref)
    if (result := vm.special_function(code, names, args, kwargs)) is not MISSING:
        vm.memo.spoil()
        return result
    if reason := obstacle(code) or (code.co_flags & _NOT_PLAIN and f"{code.co_name} is asynchronous"):
        raise Unsupported(reason)
    if len(vm.frames) >= MAX_DEPTH:
        raise Unsupported(f"calls are nested more than {MAX_DEPTH} deep")
    variables = _bind(vm, function, code, args, kwargs)
    variables += [MISSING] * (len({*code.co_varnames, *code.co_cellvars}) - len(variables))
    if code.co_freevars:
        cells = _field(vm, function, "__closure__")
        variables += [
            cells[i] if ref is None else vm.reader.read("{0}[{1}]", cells, i) for i in range(len(code.co_freevars))
        ]
    frame = Frame(vm, code, names, variables)
    result = frame.run() if vm.frames else _run_outermost(frame)
    if frame.is_finished:
        return result
    frame.site = None
    vm.memo.spoil()  # It may be left open, and be closed at the end.
    vm.generators.append(generator := Generator(frame))
    return generator


def _bind(vm: "Machine", function: Any, code: CodeType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A call that does not fit is made for real, which raises Python's own error."""
    count, misfit = code.co_argcount, Unsupported(f"the arguments do not fit {code.co_name}")
    names = code.co_varnames[: count + code.co_kwonlyargcount]
    variables, spare = [*args[:count], *[MISSING] * (len(names) - min(len(args), count))], {}
    for name, item in kwargs.items():
        if name not in names[code.co_posonlyargcount :]:
            spare[name] = item
        elif variables[names.index(name)] is not MISSING:
            raise misfit
        else:
            variables[names.index(name)] = item
    for place, (name, item) in enumerate(zip(names, variables, strict=True)):
        if item is MISSING:
            defaults = _field(vm, function, "__defaults__" if place < count else "__kwdefaults__")
            try:
                key = place - count if place < count else name
                variables[place] = (
                    vm.reader.read("{0}[{1}]", defaults, key, path=name) if isinstance(defaults, Ref) else defaults[key]
                )
            except (LookupError, TypeError):
                raise misfit from None
        elif isinstance(item, Ref) and not item.path:
            item.path = name
    takes_more, takes_named = code.co_flags & inspect.CO_VARARGS, code.co_flags & inspect.CO_VARKEYWORDS
    if (len(args) > count and not takes_more) or (spare and not takes_named):
        raise misfit
    return variables + [args[count:]] * bool(takes_more) + [spare] * bool(takes_named)
