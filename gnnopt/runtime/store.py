"""Keeps plans on disk, so that another process checks their guards and runs, with no capture.

A call's first plan is looked for under its function and its options, and a later one under the plan before it. Reading
an entry makes its reads and guards as it goes (`plan/objects.py`), so one that does not fit is dropped at once.
"""

import dataclasses
import marshal
import operator
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, MethodWrapperType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import fx

from gnnopt import disk
from gnnopt.capture.interpreter.reads import BY_ID
from gnnopt.graph.structure import Structure
from gnnopt.ir.region import Region
from gnnopt.log import logger
from gnnopt.plan.checks import Step, Test
from gnnopt.plan.decoding import Decoder, Kinds
from gnnopt.plan.encoding import Encoder, Form, Later, Unstorable, fields_of
from gnnopt.plan.objects import Objects, Stale, fingerprint, imported
from gnnopt.plan.plan import Plan
from gnnopt.plan.programs import Programs, Routine, Variant
from gnnopt.plan.terms import Call
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.fused import Fused, stored_region

if TYPE_CHECKING:
    from gnnopt.runtime.executable import Executable

_PLACES = 16
"""For the plans under one key."""
_SIZE_RATIO = 2
"""Programs were optimised for their first call's sizes, and a process that starts on others makes its own."""
_UNSTORED = ("checks", "programs", "following", "known", "sizes", "trace", "entry")


class NotStored(Exception):
    """The call needs a variant that the plan's first process never did. Nothing has run."""


class _Entry(NamedTuple):
    name: str
    objects: Objects


class _StoredPrograms(Programs):
    def __init__(self, entry: _Entry, backend: Backend | None, *limits: Any) -> None:
        self._entry, self._backend, self._variants = entry, backend, dict[Variant, Routine]()
        self._is_optimised, self.edge_counts, self.need_edges, self.most_edges = limits

    def variant(self, name: Variant, call: Call) -> Routine:
        if name not in self._variants:
            # What ran in plain torch when it was made does so again, or it would round otherwise.
            backend = self._backend if self._is_optimised and name != "captured" else None
            objects = Objects(self._entry.objects)
            if not (entries := _read(_path(self._entry.name, name))):
                raise NotStored
            kinds: Kinds = {**_KINDS, **objects.kinds(call), "region": partial(stored_region, backend)}
            try:
                routine = Decoder(entries, kinds, backend.operators if backend else {}).document("")
            except Stale:
                raise NotStored from None
            routine.native, self._variants[name] = backend and backend.native(routine.run), routine
        return self._variants[name]


class Store:
    def __init__(self, settings: Any, backend_for: Callable[[torch.device], Backend | None], *own: Any) -> None:
        """Plans are shared among compilers whose `settings` have the same `repr`. They may name the objects `own`."""
        self._settings, self._backend_for, self._own = settings, backend_for, own

    def _objects_after(self, path: Sequence[Plan]) -> Objects:
        return Objects(path[-1].entry.objects if path else self._own)

    def key(self, function: Any, request: Any, path: Sequence[Plan]) -> str | None:
        if path:
            return path[-1].entry and path[-1].entry.name
        try:
            disk.cache_directory()
        except ImportError:
            return None  # Triton's kernels need no package but torch and Triton.
        owner, code = getattr(function, "__self__", None), getattr(function, "__code__", None)
        weights = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
        shapes = [None if torch.nn.parameter.is_lazy(x) else tuple(x.shape) for x in weights]
        described = fingerprint(code or type(function)), type(owner).__qualname__, shapes, request, self._settings
        return disk.key_for(repr([disk.version(), described]).encode())

    def find(self, request: Any, call: Call, path: Sequence[Plan], tried: set[str]) -> Plan | None:
        """One whose guards hold. `tried` has the names of those that the caller knows, and gains this one's."""
        if not (key := self.key(call.values[0], request, path)):
            return None
        count = len(call.values)
        for entries in filter(None, (_read(_path(key, place)) for place in range(_PLACES))):
            if (name := _name(key, entries)) not in tried:
                try:
                    plan = self._decoded(entries, _Entry(name, self._objects_after(path)), call)
                except Exception as error:
                    # A read of another model's plan may make no sense here.
                    logger.debug("the stored plan %s does not fit: %r", name, error)
                else:
                    tried.add(name)
                    return plan
                finally:
                    del call.values[count:]
        return None

    def _decoded(self, entries: dict[str, bytes], entry: _Entry, call: Call) -> Plan:
        def step(*fields: Any) -> Step:
            found = (made := Step(*fields)).term(call)
            if not made.accepts(found):
                raise Stale(made.name)
            call.values += [found] * (made.test == Test.READ)
            return made

        kinds = _KINDS | entry.objects.kinds(call) | {"step": step}
        checks, sizes, fields, known, limits = Decoder(entries, kinds, {}).document("")
        if any(not 1 / _SIZE_RATIO <= (call.values[slot] + 8) / (size + 8) <= _SIZE_RATIO for slot, size in sizes):
            raise Stale("sizes")
        plan = Plan(checks, known=dict(known), entry=entry, **fields)
        if limits:
            kind, *limits = limits
            if _kind_of(backend := self._backend_for(plan.device) if plan.device else None) != kind:
                raise Stale("the back end")
            plan.programs = _StoredPrograms(entry, backend, *limits)
        return plan

    def keep(self, request: Any, function: Any, path: Sequence[Plan], plan: Plan) -> str | None:
        """Returns its name, if it can be stored."""
        # No guard holds the code inside an opaque call, which the user may edit on a warning's advice.
        if plan.is_left_to_python or (plan.stop and plan.losses) or not (key := self.key(function, request, path)):
            return None
        programs, encoder = cast("Executable | None", plan.programs), _Encoder(objects := self._objects_after(path))
        fields = {x.name: getattr(plan, x.name) for x in dataclasses.fields(plan) if x.name not in _UNSTORED}
        known = Later(lambda: encoder.known(plan.known))
        limits = programs and [
            _kind_of(programs.backend),
            *(programs.is_optimised, list(programs.edge_counts), programs.need_edges, programs.most_edges),
        ]
        try:
            encoder.document("", [plan.checks, plan.sizes if programs else [], fields, known, limits])
            entry = _Entry(_name(key, encoder.entries), objects)
            for variant, routine in programs.variants.items() if programs else ():
                _write_variant(entry, variant, routine)
        except Exception as error:
            logger.info("the plan is kept in memory only: %r", error, exc_info=not isinstance(error, Unstorable))
            return None
        if programs:
            programs.on_new_variant = partial(_write_variant, entry, may_fail=True)
        held = [_read(_path(key, place)) for place in range(_PLACES)]
        if encoder.entries not in held:
            _write(_path(key, held.index(None) if None in held else int(entry.name, 16) % _PLACES), encoder.entries)
        plan.entry = entry
        return entry.name


def _kind_of(backend: Backend | None) -> str:
    """What a program was optimised for."""
    return repr(backend and (backend.toolchain is None, backend.limits))


def _write_variant(entry: _Entry, variant: Variant, routine: Routine, *, may_fail: bool = False) -> None:
    try:
        (encoder := _Encoder(Objects(entry.objects))).document("", routine)
    except Exception:
        if not may_fail:
            raise
    else:
        _write(_path(entry.name, variant), encoder.entries)


def _name(key: str, entries: dict[str, bytes]) -> str:
    return disk.key_for(key.encode() + b"".join(entries.values()))


def _path(key: str, part: object) -> Path:
    return disk.cache_directory() / f"{disk.key_for(f'{key} {part}'.encode())}{disk.PLAN}"


def _read(path: Path) -> dict[str, bytes] | None:
    return marshal.loads(zlib.decompress(content)) if (content := disk.read(path)) else None


def _write(path: Path, entries: dict[str, bytes]) -> None:
    if sum(map(len, entries.values())) < disk.MAX_BYTES // 4:
        disk.write(path, zlib.compress(marshal.dumps(entries), 1))


_KINDS: Kinds = {
    "attribute": getattr,
    "bytes": bytes.fromhex,
    "device": torch.device,
    "id": lambda x: (id(x), BY_ID),
    "importer": lambda: imported,
    "instance": operator.call,
    "region in torch": lambda run: lambda *args: run(args),
    "partial": lambda function, args, kwargs: partial(function, *args, **kwargs),
}


class _Encoder(Encoder):
    """The cache is read by the same source that wrote it, so it may name anything in that."""

    def __init__(self, objects: Objects) -> None:
        super().__init__()
        self._objects = objects
        self._held: dict[int, Any] = {}

    def form(self, x: Any) -> Any:
        objects, self._held[id(x)] = self._objects, x
        if found := objects.met(x):
            return found
        if type(x) is Step and x.test in (Test.IS, Test.EQUALS) and not _is_data(x.answer):
            return Form("step", x.term, x.test, Later(lambda: objects.answer(x.term, x.answer)), x.about)
        if issubclass(type(x), torch.Tensor | Structure):
            raise Unstorable("a tensor or a graph that no guard finds")  # A copy would go stale.
        if type(x) is dict and (route := objects.route(x)):
            return objects.reached(route, x)
        return super().form(x)

    def other(self, x: Any) -> Form:
        kind: Any = type(x)
        if x is imported:
            return Form("importer")
        if kind is bytes:
            return Form("bytes", x.hex())
        if kind is torch.device:
            return Form("device", str(x))
        if kind is partial:
            return Form("partial", x.func, x.args, x.keywords)
        if kind.__module__.startswith("gnnopt.") and (isinstance(x, tuple) or dataclasses.is_dataclass(kind)):
            return Form("instance", kind, *fields_of(x))
        if route := self._objects.route(x):
            return self._objects.reached(route, x)
        if kind in (MethodWrapperType, BuiltinFunctionType) and x.__self__ is not None:
            return Form("attribute", x.__self__, x.__name__)
        if kind in (operator.itemgetter, operator.methodcaller):
            return Form("instance", kind, *x.__reduce__()[1])
        return super().other(x)

    def target(self, node: fx.Node, replacement: Any) -> Any:
        if isinstance(replacement, Fused):
            return Form("region", replacement.document, list(replacement.output_types))
        if isinstance(node.target, Region):
            return Form("region in torch", node.target.reference)
        return super().target(node, replacement)

    def known(self, known: dict[Hashable, Any]) -> list[Any]:
        """With objects in place of the ids in its keys."""
        self._held |= {id(x): x for x in self._objects}
        return [(self._key(key), answer) for key, answer in known.items()]

    def _key(self, x: Hashable) -> Any:
        if type(x) is not tuple:
            return x
        if len(x) == 2 and x[1] is BY_ID:
            if x[0] not in self._held:
                raise Unstorable("an object that only capture has seen")
            return Form("id", self._held[x[0]])
        return tuple(map(self._key, x))


def _is_data(x: Any) -> bool:
    """Whether an answer is stored as it is, and not looked for."""
    kind = type(x)
    return x is None or kind in (bool, int, float, complex, str, bytes, range, tuple, torch.Size, *_TORCHS)


_TORCHS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
