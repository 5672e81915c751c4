"""The interpreter with torch added: tensors are fakes, sizes are symbols, and front ends bring their graphs."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gnnopt.capture import numbers, tensors
from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.gradients import DRIVES_AUTOGRAD, take_gradient
from gnnopt.capture.inputs import Inputs
from gnnopt.capture.interpreter import containers, plain
from gnnopt.capture.interpreter.budget import Budget
from gnnopt.capture.interpreter.calls import name_of
from gnnopt.capture.interpreter.frames import Frame
from gnnopt.capture.interpreter.machine import Machine
from gnnopt.capture.interpreter.memo import Memo
from gnnopt.capture.interpreter.reads import Ref, looked_at
from gnnopt.capture.interpreter.signals import MISSING, Raised, Restart, Site, Unsupported
from gnnopt.capture.lessons import Lessons
from gnnopt.capture.location import Author, author_of_code, interpreted_line, is_installed, user_line
from gnnopt.capture.modes import Probability, modes
from gnnopt.capture.problems import InReducer, OperatorRaised, Problem
from gnnopt.capture.recorder import Recorder
from gnnopt.capture.settings import Settings
from gnnopt.compat.fakes import FakeTensor
from gnnopt.compat.modules import BUFFERS, DYNAMOS_TAG, TORCHS_CALL, are_one_module
from gnnopt.compat.operators import FILLED_ON_USE
from gnnopt.compat.symbols import expr_of
from gnnopt.compat.tensors import storage_of
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.log import logger
from gnnopt.plan.terms import Call

_ATOMS = (
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.finfo,
    torch.iinfo,
    np.number,
    np.bool_,
    np.dtype,
)
_SIZE_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_INTERPRETED = (
    "gnnopt.models",
    "gnnopt.function",
    "gnnopt.ase.adapter",
    "gnnopt.runtime.proxies",
    "gnnopt.runtime.dynamo",
    "gnnopt.compat.modules",
)
"""The parts of gnnopt that a model runs as its own."""
_BUILT_IN = frozenset({type(None), bool, int, float, str, tuple, list, dict, set, type, FunctionType})
_CONSTANT = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_QUERIED = frozenset({FakeTensor, torch.Size, int, bool, float, slice, *_SIZE_TYPES})
_OWN_BACKWARD = Problem(
    "a custom autograd.Function has a backward pass of its own",
    cure="Write the message passing in plain torch, whose gradient gnnopt derives.",
)
_COMPILED_CALLS = (("gnnopt.runtime.module", "Deferred.call"), ("gnnopt.runtime.compiler", "Compiler.call"))
_MAX_ITEMS = 1024
"""Each would have a guard."""
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


class Uninitialised(BaseException):
    """A lazy module takes its shapes from one eager call."""


class Tracer(Machine, ABC):
    def __init__(
        self, call: Call, lessons: Lessons, front_end: Callable[["Tracer"], FrontEnd], nested: Callable[..., Any]
    ) -> None:
        """`nested` stands in for torch's `checkpoint`, and compiles the function that it is given."""
        super().__init__(call, Budget(lessons.history.patience, lessons.wasted))
        self.lessons, self.nested = lessons, nested
        self.reader.by_value += (torch.device, torch.finfo, torch.iinfo, np.generic)
        self.recorder = Recorder(self, lessons, self._current, modes)
        self.sizes = self.recorder.sizes
        self.front_end = front_end(self)
        self.inputs = Inputs(self.recorder, self.front_end.shape_of)
        self.last_line = self.outer_line = user_line()
        self.better_error: Exception | None = None
        self._model_packages = {"torch_geometric"}

    def begin(self, replayed: dict[Any, Any] | None) -> None:
        self.tick, self.memo = 0, Memo()
        self.reader.begin(replayed)
        self.state.begin()
        self.settings = Settings(self)
        self.recorder.begin(self.settings)
        self.recorder.recipes = self.front_end.recipes()
        self.inputs.begin()

    # What the interpreter asks

    def is_atom(self, kind: type) -> bool:
        return super().is_atom(kind) or issubclass(kind, _ATOMS)

    def special_type(self, x: Any) -> type:
        kind = type(x)
        if kind is FakeTensor:
            return Tensor
        if kind in _BUILT_IN:
            return kind
        return _SIZE_TYPES.get(kind) or self._passes_for(self.front_end.type_of(x) or kind)

    def outside_type(self, ref: Ref) -> type:
        return self._passes_for(super().outside_type(ref))

    def _passes_for(self, kind: type) -> type:
        if issubclass(kind, _LAZY) and not self.breaks:
            raise Uninitialised
        return disguises.get(kind, kind) if (disguises := self.front_end.disguises) else kind

    def special_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.reader.is_recording:
            result = self.front_end.follow(function, args, kwargs)
            return numbers.follow(self, function, args, kwargs) if result is MISSING else result
        target = looked_at(function)
        is_lookup = target is getattr and type(looked_at(args[0])) in FILLED_ON_USE and type(args[1]) is str
        if is_lookup and self.type_of(args[0]) and self.reader.expect("hasattr({0}, {1})", *args[:2]):
            return self.reader.read("getattr({0}, {1})", *args[:2])  # An operator's first use is like any later one.
        if target is checkpoint:
            self.pin(function)
            return self.call(self.constant(self.nested), *args, **kwargs)
        if target is torch.device.__enter__ or target is torch.device.__exit__:
            raise Unsupported("the default device is changed")
        if (result := self.front_end.follow(function, args, kwargs)) is not MISSING:
            return result
        if (result := numbers.follow(self, function, args, kwargs)) is not MISSING:
            return result
        return tensors.follow(self, function, args, kwargs)

    def special_function(self, code: CodeType, names: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        module = names.get("__name__") or ""
        if (module, code.co_name) == ("gnnopt.compat.modules", "intercepted"):
            return self.call(self.class_attribute(self.type_of(args[0]), TORCHS_CALL), *args, **kwargs)
        if (module, code.co_qualname) == DYNAMOS_TAG:
            return None
        if code in self.lessons.history.in_python and not self.is_replaying:
            raise Unsupported(self.lessons.history.in_python[code])
        if code.co_name == "forward":
            self._model_packages.add(module.split(".")[0])
        if (result := self.front_end.follow_function(module, code.co_qualname, args, kwargs)) is not MISSING:
            return result
        if (module, code.co_qualname) in _COMPILED_CALLS:
            # A compiled module inside another is part of it.
            _, function, positional, named = args
            return self.call(function, *self.collect(positional), **dict(self.pairs(named)))
        if not self.reader.is_recording and self.frames and module != "contextlib" and code.co_name[0] != "<":
            raise Unsupported("the rest of the call is not recorded")
        if module == "torch.autograd.function" and code.co_name == "apply":
            raise Unsupported(_OWN_BACKWARD)
        if (module, code.co_name) == ("torch.autograd", "grad"):
            return take_gradient(self, *args, **kwargs)
        if module == "torch.autograd":
            raise Unsupported(DRIVES_AUTOGRAD)
        if (module, code.co_name) in (("torch.compiler", "is_compiling"), ("torch.compiler", "is_dynamo_compiling")):
            return False
        if (module, code.co_name) == ("torch.nn.modules.activation", "_is_make_fx_tracing"):
            return False
        if module.startswith("gnnopt.") and not module.startswith(_INTERPRETED):
            raise Unsupported(f"{code.co_name} compiles for itself")
        return MISSING

    def special_value(self, x: Any, *, may_vary: bool) -> Any:
        kind = self.type_of(x)
        if isinstance(x, numbers.SYMBOLIC):
            if kind is int and not may_vary:
                self.budget.fix(expr_of(x))
            return self.sizes.as_ref(x) if may_vary else self.run(kind, (x,), {})
        if kind is torch.Size:
            return torch.Size(self.plain(list(containers.contents(self, x))))
        if kind is np.ndarray and may_vary and not self.reader.expect("{0}.dtype.hasobject", x):
            self.inputs.arrays += [x] * isinstance(x, Ref)
            return x
        return super().special_value(x, may_vary=may_vary)

    def is_keyed_by_identity(self, x: Any) -> bool:
        """`parameters()` and `buffers()` keep a set of those that they have met."""
        kind, ref = self.type_of(x), self.outside(x)
        if ref is None or not (issubclass(kind, nn.Parameter) or (kind is Tensor and BUFFERS in ref.home)):
            return False
        return self.class_attribute(kind, "__hash__") is Tensor.__hash__

    def is_library(self, frame: Frame) -> bool:
        """Not one that holds or calls layers, as a package of models and the wrapper of a model's method do."""
        cells = frame.variables[len(frame.variables) - len(frame.code.co_freevars) :]
        held = (x for cell in cells for x in gc.get_referents(looked_at(cell)))
        wrapped = [x for x in map(looked_at, held) if callable(x) and not isinstance(x, type)]
        return self._is_library_code(frame.code, frame.globals) and all(
            type(x) is FunctionType and not x.__closure__ and self._is_library_code(x.__code__, x.__globals__)
            for x in wrapped
        )

    def _is_library_code(self, code: CodeType, names: dict[str, Any]) -> bool:
        module = names.get("__name__") or ""
        if module.startswith(("torch.nn.modules", "dgl.nn", *_INTERPRETED)):
            return False
        if author_of_code(code, names) is Author.INFRASTRUCTURE:
            return True
        is_others = is_installed(code.co_filename) and module.split(".")[0] not in self._model_packages
        return module.startswith("dgl.") or is_others

    def same(self, a: Any, b: Any) -> bool:
        """A compiled module is its model, as far as the model's code can tell."""
        if type(a) is Ref is type(b) and a.value is not b.value and are_one_module(a.value, b.value):
            return self.reader.expect("{0}.__dict__ is {1}.__dict__", a, b)
        return super().same(a, b)

    def widened(self, site: Site, problem: Problem) -> tuple[Site, Problem]:
        """Eager calls a reducer once for each degree, so no part of one can be made for real alone."""
        if self.recorder.mark is None:
            return super().widened(site, problem)
        if not isinstance(problem, InReducer):
            problem = InReducer(f"in a reducer over the mailbox, {problem.reason}", problem.where)
        return self.recorder.mark.site, problem

    def where(self) -> str:
        line = interpreted_line(self.frames, self.outer_line)
        self.last_line = line if self.frames else self.last_line
        return line

    # Running native code on stand-ins

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_query: bool = False) -> Any:
        """A query runs no operator on a plain tensor, so torch's modes, which are slow to enter, stay off."""
        args, kwargs = self.to_host(tuple(args)), self.to_host(kwargs) if kwargs else {}
        is_query = is_query and all(type(x) in _QUERIED for x in (*args, *kwargs.values()))
        try:
            with self.recorder.asking() if is_query else self.recorder.active():
                return self.front_end.from_host(function(*args, **kwargs))
        except IdOutOfRange as error:
            self.reject(error)
        except Exception as error:
            self.try_exact_sizes()
            logger.debug("tracing raised", exc_info=True)
            summary = str(error).partition("\n")[0]
            raise Unsupported(OperatorRaised(f"tracing raised {type(error).__name__}: {summary}")) from None

    def try_exact_sizes(self) -> None:
        """After an operator has raised. If it does so with fixed sizes too, they were not the cause, and go free."""
        lessons, place = self.lessons, (self.breaks, self.where())
        if not self.reader.is_recording or self.is_replaying or place in lessons.fail_anyway:
            return
        if self.sizes.exact and lessons.exact_for == place:
            lessons.exact = False
            lessons.fail_anyway.add(place)
            raise Restart from None
        self.sizes.try_fixing_few()
        if self.sizes.has_few and not self.sizes.exact:
            lessons.exact, lessons.exact_for = True, place
            raise Restart from None

    @property
    @abstractmethod
    def is_replaying(self) -> bool: ...

    def to_host(self, x: Any) -> Any:
        """The same value with stand-ins for tensors, graphs and sizes, and all else constant."""
        if (ref := self.outside(x)) is None:
            kind = type(x)
            if kind in _CONSTANT or kind in _SIZE_TYPES or (kind is FakeTensor and self.reader.is_recording):
                return x
            if kind in (tuple, list, torch.Size):
                return kind([self.to_host(item) for item in x])
        kind = self.type_of(x)
        if issubclass(kind, Tensor) and not self.reader.is_recording:
            raise Unsupported("the rest of the call is not recorded")
        if (found := self.front_end.to_host(x)) is not MISSING:
            return found
        if issubclass(kind, Tensor):
            return x if ref is None else self.tensor(ref)
        if isinstance(x, (*numbers.SYMBOLIC, Probability, Recorder)):
            return x
        if isinstance(x, Ref) and kind is int and self.inputs.varies(x):
            return self.sizes.integer(x)
        if isinstance(x, Ref) and issubclass(kind, float | np.floating) and self.inputs.varies(x):
            raise Unsupported(f"{x.path} changes from call to call")
        if kind is slice:
            return slice(*map(self.to_host, plain.bounds(self, x)))
        if kind is dict:
            return {key: self.to_host(item) for key, item in containers.contents(self, x).items()}
        if (storage := containers.storage_type(kind)) in (list, tuple):
            if ref is not None and self.reader.recall(("long", ref.key), lambda: len(ref.value) > _MAX_ITEMS):
                raise Unsupported("a long list from outside is handed to torch")
            items = [self.to_host(item) for item in self.collect(x)]
            return torch.Size(items) if kind is torch.Size else storage(items)
        if kind in (FunctionType, MethodType):
            raise Unsupported(f"{name_of(x)} is handed to native code")
        return self.plain(x)

    def tensor(self, ref: Ref) -> Tensor:
        fake = self.inputs.tensor(ref)
        if not fake.is_cpu and self.lessons.device.type == "cpu" and self.reader.is_recording:
            self.lessons.device = fake.device
            if self.front_end.roots():
                raise Restart
        return fake

    def _current(self, fake: Tensor) -> Tensor:
        if (ref := self.outside(fake)) is None:
            raise Unsupported("a tensor was made outside torch's operators")
        return self.tensor(ref)

    def reject(self, error: Exception) -> NoReturn:
        """Raise an error that says more than whichever an eager call would meet first."""
        self.better_error = error
        raise Raised(error)

    def is_written(self, ref: Ref) -> bool:
        recorder = self.recorder
        return bool(recorder.written) and storage_of(self.tensor(ref)) in recorder.written
