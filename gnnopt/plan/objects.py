"""Finds again, in another process, the objects that a plan's guards name: classes, functions, code and instances.

    type(v3) is Net           the first time, whatever `type(v3)` gives, if it has the same fingerprint
    vars(Net)["forward"]      reached from an object that has been found
    order_of(v7)              imported

An object's fingerprint is all that capture may have taken from it with no guard. The rest is read by later guards.
"""

import enum
import functools
import gc
import hashlib
import importlib
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat import script
from gnnopt.plan.decoding import Kinds
from gnnopt.plan.encoding import Form, Later
from gnnopt.plan.namespaces import owners
from gnnopt.plan.terms import Term, calling

_KEYS: Any = type({}.keys())
_ALWAYS_THERE = ("gnnopt", "numpy", "torch", *sys.stdlib_module_names)
_UNNAMED_TYPES = {id(x): name for name, x in vars(types).items() if isinstance(x, type)}
_GENERATED = re.compile(r"^<|_(propagate|edge_updater)_\w+\.py$")
"""Files whose names differ from process to process: fx's and PyG's."""
_BY_TEXT = (int, float, complex, str, bytes, range, types.UnionType)


class Stale(Exception):
    """The plan was made for something else."""


def digest(x: Any) -> str:
    return hashlib.blake2b(repr(x).encode(errors="surrogatepass"), digest_size=10).hexdigest()


def fingerprint(x: Any) -> str:
    kind = type(x)
    if issubclass(kind, type):
        # PyG's wrappers of ids run as they are, on stand-ins.
        runs_natively = issubclass(x, Tensor) and not x.__module__.startswith("torch.")
        names = [(base.__module__, base.__qualname__, base.__dictoffset__ != 0) for base in x.__mro__]
        return digest([names, kind.__qualname__, _source_of(x.__module__) if runs_natively else ""])
    if kind is FunctionType:
        return digest([x.__globals__.get("__name__"), x.__name__, _of_code(x.__code__, x.__code__.co_filename)])
    if kind is CodeType:
        return _of_code(x, x.co_filename)
    if kind in script.FUNCTIONS:
        return digest(script.described(x))
    own: Any = None
    if issubclass(kind, ModuleType):
        own = x.__name__
    elif issubclass(kind, enum.Enum):
        own = x.name, repr(x.value) if issubclass(kind, _BY_TEXT) else None
    elif kind is re.Pattern:
        own = x.pattern, x.flags
    elif kind is frozenset:
        own = sorted(map(repr, x))
    elif issubclass(kind, (*_BY_TEXT, tuple)) or kind.__module__.partition(".")[0] in ("re", "numpy", "torch"):
        own = None if issubclass(kind, Tensor | torch.nn.Module) else repr(x).partition(" at 0x")[0]
    elif kind.__module__ == "builtins" and callable(x) | hasattr(kind, "__objclass__"):
        own = [getattr(x, name, None) for name in ("__module__", "__qualname__")]
    return digest([fingerprint(kind), own])


@functools.lru_cache(8192)
def _of_code(code: CodeType, file: str) -> str:
    """Its lines count too, since messages name them."""
    constants = [
        _of_code(x, file) if type(x) is CodeType else sorted(map(repr, x)) if type(x) is frozenset else x
        for x in code.co_consts
    ]
    parts = (
        "code names varnames freevars cellvars flags argcount posonlyargcount kwonlyargcount qualname exceptiontable"
    )
    place = [file, code.co_firstlineno, code.co_linetable] if not _GENERATED.search(file) else None
    return digest([constants, place, *(getattr(code, f"co_{name}") for name in parts.split())])


@functools.cache
def _source_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return digest(Path(file).read_bytes()) if file else ""


def _neighbours(x: Any) -> Iterator[tuple[Any, Term]]:
    """What capture takes from an object with no guard, and how."""
    kind = type(x)
    if issubclass(kind, type):
        yield from ((base, Term("{0}.__mro__[{1}]", (x, i))) for i, base in enumerate(x.__mro__))
    names: tuple[str, ...] = ()
    if kind is FunctionType:
        names = "__globals__", "__code__"
    elif kind is CodeType:
        yield from ((y, Term("{0}.co_consts[{1}]", (x, i))) for i, y in enumerate(x.co_consts) if type(y) is CodeType)
    elif issubclass(kind, property):
        names = "fget", "fset", "fdel"
    elif issubclass(kind, staticmethod | classmethod):
        names = ("__func__",)
    elif issubclass(kind, ModuleType):
        names = ("__dict__",)
    yield from ((getattr(x, name), calling(getattr, x, name)) for name in names)
    yield kind, Term("type({0})", (x,))


class Objects:
    """Those of a plan and of the plans before it in the call, numbered in the order in which they are first met."""

    def __init__(self, before: Iterable[Any] = ()) -> None:
        self._all = list(before)
        self._numbers = {id(x): i for i, x in enumerate(self._all)}
        self._routes: dict[int, Term] = {}
        self._explored = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def _add(self, x: Any) -> Any:
        self._numbers[id(x)] = len(self._all)
        self._all.append(x)
        return x

    # Writing

    def met(self, x: Any) -> Form | None:
        return Form("object", self._numbers[id(x)]) if id(x) in self._numbers else None

    def answer(self, term: Term, x: Any) -> Form:
        return self.met(x) or Form("found", term, fingerprint(self._add(x)))

    def route(self, x: Any) -> Term | None:
        """From the objects met so far, or from a module's name."""
        for known in self._all[self._explored :]:
            self._routes.update((id(y), term) for y, term in _neighbours(known) if id(y) not in self._routes)
        self._explored, kind = len(self._all), type(x)
        if kind in (MappingProxyType, _KEYS):
            (table,) = gc.get_referents(x)
            owner = owners.get(id(table))
            whole = calling(vars, owner) if owner else table
            return Term("{0}.keys()", (whole,)) if kind is _KEYS else whole if owner else None
        return self._routes.get(id(x)) or _by_name(x)

    def reached(self, term: Term, x: Any) -> Form:
        """The object counts as met once the term, with the objects in it, has been written."""
        return Form("reached", term, Later(lambda: fingerprint(self._add(x))))

    # Reading

    def kinds(self, call: Any) -> Kinds:
        def checked(x: Any, expected: str) -> Any:
            if id(x) in self._numbers or fingerprint(x) != expected:
                raise Stale
            return self._add(x)

        return {
            "object": lambda number: self._all[number],
            "found": lambda term, expected: checked(term(call), expected),
            "reached": lambda term, expected: checked(term(call), expected),
        }


def imported(name: str) -> ModuleType:
    """Of the user's modules, only one that is loaded."""
    return importlib.import_module(name) if name.partition(".")[0] in _ALWAYS_THERE else sys.modules[name]


def _by_name(x: Any) -> Term | None:
    kind = type(x)
    if issubclass(kind, ModuleType):
        return calling(imported, name) if sys.modules.get(name := vars(x).get("__name__", "")) is x else None
    if x is NotImplemented or x is Ellipsis:
        return calling(kind)
    if x is sys.modules:
        return calling(getattr, sys, "modules")
    if kind is dict:
        module = sys.modules.get(name) if type(name := x.get("__name__")) is str else None
        return calling(getattr, module, "__dict__") if module and vars(module) is x else None
    if id(x) in _UNNAMED_TYPES:
        return calling(getattr, types, _UNNAMED_TYPES[id(x)])
    if issubclass(kind, enum.Enum):
        return Term("{0}[{1}]", (kind, x.name))
    if not (callable(x) or hasattr(kind, "__objclass__")) or isinstance(x, torch.nn.Module):
        return None
    if kind.__module__ == "builtins" and hasattr(kind, "__objclass__") and not hasattr(kind, "__self__"):
        return Term("{0}.__dict__[{1}]", (x.__objclass__, x.__name__))
    module, name = sys.modules.get(getattr(x, "__module__", None) or ""), getattr(x, "__qualname__", "")
    for path in (name, name.rpartition(".")[2]) if module else ():
        try:
            if operator.attrgetter(path)(module) is x:
                return calling(calling(operator.attrgetter, path), module)
        except AttributeError:
            continue
    return None
