"""Python's rules for attributes, for `super`, and for making an instance."""

import builtins
import functools
import random
import threading
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import containers
from gnnopt.capture.interpreter.objects import Generator, Super
from gnnopt.capture.interpreter.reads import Ref, key_of
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(namedtuple("Pair", "a").a))  # type: ignore[attr-defined]
"""Native descriptors of data."""
METHODS = (FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, type(functools.cache(len)))
_HELD_BY_CLASSES = (*FIELDS, *METHODS, property, classmethod, staticmethod, types.BuiltinFunctionType)
_IMMUTABLE_TYPE, _HEAP_TYPE, _BINDS_LIKE_A_FUNCTION = 1 << 8, 1 << 9, 1 << 17
_ORDINARY_LOOKUP = (
    "builtins",
    "_random",
    "_contextvars",
    "collections",
    "re",
    "types",
    "typing",
    "functools",
    "numpy",
    "torch",
)
TWISTER: Any = random.Random.__base__
"""Once the call has seeded one that it made, its numbers are constants."""
_CAN_BE_MADE = (object, list, dict, set, OrderedDict, defaultdict, deque, SimpleNamespace, TWISTER)


def is_mutable(kind: type) -> bool:
    return kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE


def class_attribute(vm: "Machine", kind: type, name: str, after: type | None = None) -> Any:
    if known := vm.memo.of_classes.get(key := (id(kind), name, id(after))):
        return known[0]
    found = _search_bases(vm, kind, name, after)
    if vm.reader.is_recording:
        vm.memo.of_classes[key] = found, kind
    return found


def _search_bases(vm: "Machine", kind: type, name: str, after: type | None) -> Any:
    order = kind.__mro__
    for base in order[order.index(after) + 1 :] if after else order:
        if not is_mutable(base):
            if name in vars(base):
                return found if type(found := vars(base)[name]) in _HELD_BY_CLASSES else vm.constant(found)
        elif (found := vm.state.lookup(vm.namespace(base), name)) is not MISSING:
            return vm.pin(found) if type(found.value) in _HELD_BY_CLASSES else found
    return MISSING


def bind(vm: "Machine", found: Any, instance: Any, kind: type) -> Any:
    """What a class's attribute gives for an instance, or for the class if that is `MISSING`."""
    sort = vm.type_of(found)
    if sort is staticmethod:
        return vm.constant(found.__func__)
    if sort is classmethod:
        return MethodType(vm.constant(found.__func__), kind)
    if sort is types.ClassMethodDescriptorType:
        return found.__get__(None, kind)
    if sort in METHODS or sort.__flags__ & _BINDS_LIKE_A_FUNCTION or sort in FIELDS or sort is property:
        if instance is MISSING:
            return found
        if sort is property:
            return vm.call(vm.constant(found.fget), instance)
        if sort in FIELDS:
            return vm.call(sort.__get__, found, instance)
        return functools.partial(found, None) if instance is None else MethodType(found, instance)
    if (getter := class_attribute(vm, sort, "__get__")) is MISSING:
        return found
    return vm.call(getter, found, None if instance is MISSING else instance, kind)


def read_field(vm: "Machine", field: Any, instance: Any) -> Any:
    name = getattr(field, "__name__", "")
    if name == "__class__":
        return vm.type_of(instance)
    if name == "__dict__" and not issubclass(vm.type_of(instance), type):
        return _instance_dict(vm, instance)
    if (ref := vm.outside(instance)) is None:
        return vm.native(field.__get__, instance)
    try:
        return vm.reader.read("{1}({0})", ref, field.__get__, key=(key_of(field), ref.key))
    except Exception:
        raise Unsupported("a field is empty") from None


def _instance_dict(vm: "Machine", x: Any) -> Any:
    kind = vm.type_of(x)
    if issubclass(kind, ModuleType):
        return vm.namespace(vars(vm.pin(x)))
    if not kind.__dictoffset__ and not issubclass(kind, threading.local):
        return None
    if (ref := vm.outside(x)) is None:
        return object.__getattribute__(x, "__dict__")
    is_ordinary = vm.type_of(class_attribute(vm, kind, "__getattribute__")) is not FunctionType
    found = vm.reader.read("{0}.__dict__" if is_ordinary else "object.__getattribute__({0}, '__dict__')", ref)
    vm.known_dicts[id(found)] = found
    return found


def _is_data(vm: "Machine", found: Any) -> bool:
    return found is not MISSING and class_attribute(vm, vm.type_of(found), "__set__") is not MISSING


def get_attribute(vm: "Machine", x: Any, name: Any, default: Any = MISSING) -> Any:
    name = vm.pin(name)
    try:
        found = _with_fallback(vm, x, name)
    except Raised as raised:
        if default is MISSING or not vm.is_a(raised, AttributeError):
            raise
        return default
    if isinstance(found, Ref) and (owner := vm.outside(x)) is not None and owner.path:
        found.path = f"{owner.path}.{name}"
    return found


def _with_fallback(vm: "Machine", x: Any, name: str) -> Any:
    if isinstance(x, Super):
        found = class_attribute(vm, x.kind, name, x.after)
        return (
            _absent(super, name)
            if found is MISSING
            else bind(vm, found, x.instance if x.instance is not x.kind else MISSING, x.kind)
        )
    if isinstance(x, Generator) and name in ("send", "throw", "close", "__next__"):
        return MethodType(getattr(types.GeneratorType, name), x)
    kind = vm.type_of(x)
    lookup = class_attribute(vm, kind, "__getattribute__")
    try:
        return (
            vm.call(lookup, x, name)
            if vm.type_of(lookup) is FunctionType
            else native_lookup(vm, lookup.__objclass__, x, name)
        )
    except Raised as raised:
        if not vm.is_a(raised, AttributeError):
            raise
        if (
            issubclass(kind, ModuleType)
            and (own := vm.state.lookup(_instance_dict(vm, x), "__getattr__")) is not MISSING
        ):
            return vm.call(own, name)
        if (fallback := class_attribute(vm, kind, "__getattr__")) is MISSING:
            raise
    return vm.call(bind(vm, fallback, x, kind), name)


def _absent(kind: type, name: str) -> Any:
    raise Raised(AttributeError(f"{kind.__name__!r} object has no attribute {name!r}"))


def native_lookup(vm: "Machine", owner: type, x: Any, name: str) -> Any:
    """`owner.__getattribute__(x, name)`"""
    is_odd = owner.__module__.split(".")[0] not in _ORDINARY_LOOKUP or owner in (super, types.GenericAlias)
    if is_odd and owner is not threading.local:
        raise Unsupported(f"a {owner.__name__} finds its attributes in native code")
    kind = vm.type_of(x)
    found = class_attribute(vm, kind, name)
    if not _is_data(vm, found):
        if owner is type:
            if (own := class_attribute(vm, vm.pin(x), name)) is not MISSING:
                return bind(vm, own, MISSING, vm.pin(x))
        elif (table := _instance_dict(vm, x)) is not None:
            ref = vm.outside(table)
            if (own := table.get(name, MISSING) if ref is None else vm.state.lookup(ref, name)) is not MISSING:
                return own
    if found is not MISSING:
        return bind(vm, found, x, kind)
    return vm.call(getattr, vm.call(getattr, x, "__func__"), name) if owner is MethodType else _absent(kind, name)


def set_attribute(vm: "Machine", x: Any, name: Any, item: Any = MISSING) -> None:
    """`MISSING` deletes."""
    method = class_attribute(vm, vm.type_of(x), "__delattr__" if item is MISSING else "__setattr__")
    vm.call(method, x, vm.pin(name), *([] if item is MISSING else [item]))


def native_store(vm: "Machine", owner: type, x: Any, name: Any, item: Any = MISSING) -> None:
    """`owner.__setattr__(x, name, item)`"""
    name, kind, given = vm.pin(name), vm.type_of(x), [] if item is MISSING else [item]
    if issubclass(kind, type) or owner.__module__ not in ("builtins", "types"):
        raise Unsupported(f"an attribute of a {kind.__name__} is assigned")
    found = class_attribute(vm, kind, name)
    if not _is_data(vm, found):
        if (table := _instance_dict(vm, x)) is None:
            raise Unsupported("the object takes no attributes")
        vm.call(dict.__setitem__ if given else dict.__delitem__, table, name, *given)
    elif (sort := vm.type_of(found)) is property:
        vm.call(vm.constant(found.fset if given else found.fdel), x, *given)
    elif sort not in FIELDS:
        vm.call(class_attribute(vm, sort, "__set__" if given else "__delete__"), found, x, *given)
    elif vm.outside(x) is not None or name in ("__class__", "__dict__"):
        raise Unsupported(f"the field {name!r} is assigned")
    elif name != "__traceback__":
        given = given if sort is types.MemberDescriptorType and is_mutable(found.__objclass__) else vm.plain(given)
        vm.native(found.__set__ if given else found.__delete__, x, *given)


def make_super(vm: "Machine", after: Any = MISSING, instance: Any = MISSING) -> Super:
    if after is MISSING:
        frame = vm.frames[-1]
        code, instance = frame.code, frame.variables[0]
        cell = frame.variables[code.co_freevars.index("__class__") - len(code.co_freevars)]
        after = vm.call(getattr, cell, "cell_contents")
        instance = vm.call(getattr, instance, "cell_contents") if code.co_varnames[0] in code.co_cellvars else instance
    after, kind = vm.pin(after), vm.type_of(instance)
    if issubclass(kind, type) and after in vm.pin(instance).__mro__:
        instance = kind = vm.pin(instance)
    if after not in kind.__mro__:
        raise Unsupported("super() is given an instance of another class")
    return Super(after, instance, kind)


def construct(vm: "Machine", kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`"""
    kind = vm.pin(kind)
    new = bind(vm, class_attribute(vm, kind, "__new__"), MISSING, kind)
    is_native = isinstance(new, types.BuiltinFunctionType)
    if (is_native and not _can_make(new.__self__)) or class_attribute(vm, kind, "__del__") is not MISSING:
        raise Unsupported(f"a {kind.__name__} is made")
    instance = vm.call(new, kind, *args, **kwargs)
    if issubclass(vm.type_of(instance), kind):
        start = class_attribute(vm, vm.type_of(instance), "__init__")
        if start is not vars(object)["__init__"]:
            vm.call(start, instance, *args, **kwargs)
    return instance


def _can_make(base: Any) -> bool:
    is_error = issubclass(base, BaseException) and getattr(builtins, base.__name__, None) is base
    return base in _CAN_BE_MADE or base in (tuple, frozenset) or is_error


def native_new(vm: "Machine", base: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`base.__new__(kind, ...)`"""
    kind = vm.pin(kind)
    if not _can_make(base) or class_attribute(vm, kind, "__del__") is not MISSING:
        raise Unsupported(f"a {kind.__name__} is made")
    given: list[Any] = []
    if base in (tuple, frozenset) and args:
        given = [vm.collect(args[0]) if base is tuple else containers.as_members(vm, args[0])]
    elif issubclass(base, BaseException):
        given = list(args) if not issubclass(base, OSError | SyntaxError | UnicodeError) else vm.plain(list(args))
    made = vm.native(base.__new__, kind, *given)
    return made if kind is base and base is not object else vm.own(made)
