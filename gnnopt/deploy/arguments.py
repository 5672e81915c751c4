"""Turns what capture read into lines that need nothing but a call's arguments.

Capture reads through the model and its classes, and through the insides of what it is given:

    v3 = v2.__dict__;  v4 = v3["_store"];  ...;  v7 = v6["pos"];  type(v7) is Tensor
    ->  v7 = field(v2, "pos");  v7 = tensor(v7)

What does not come from the arguments is a constant. Guards on what the loader sees to itself, such as the device and
who needs a gradient, are left out.
"""

from collections.abc import Sequence
from enum import Enum
from types import FunctionType, MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.capture.gradients import TRACKED
from gnnopt.deploy import binding
from gnnopt.deploy.binding import ARGUMENTS, DEVICE
from gnnopt.graph.kinds import is_graph, topology_of
from gnnopt.ir.recipe import Derived, Source
from gnnopt.plan.checks import Step, Test
from gnnopt.plan.terms import CALL, Call, Slot, Term, calling

_CONTAINERS = (tuple, list, dict, set, frozenset)
_NUMBERS = (bool, int, float, complex, str, bytes)
_LEAVES = (Tensor, np.ndarray, np.generic, Enum, type, FunctionType, torch.dtype, torch.device, type(None), *_NUMBERS)
_TITLED = (Enum, type, FunctionType)
_SEEN_TO = {f"{{0}}.{x}" for x in ("requires_grad", "is_cpu", "is_cuda", "device", "is_leaf", "is_inference()")}
_CHECKS_SEEN_TO = ("are_apart", "is_ordinary", "is_bare_leaf")
_HAS = ("{1} in {0}", "dict.__contains__({0}, {1})")
_OF_GRAPHS = {
    "{0}.counts[{1}]": "the number of nodes of {0}",
    "{0}.structures[{1}]": "{0}",
    "{0}.num_edges": "the number of edges of {0}",
    "{0}._node_frames[{1}]": "{0}.ndata",
    "{0}._edge_frames[{1}]": "{0}.edata",
}


class Arguments:
    def __init__(self, steps: Sequence[Step], call: Call, names: Sequence[str], *, strides_show: bool) -> None:
        self._values, self._argument_names, self._strides_show = call.values, names, strides_show
        self._root = next(x.slot for x in steps if x.slot and call.values[x.slot] is call.arguments)
        self.names: dict[int, str] = {self._root: "the arguments"}
        """Of each slot that depends on the arguments."""
        self._whole: set[int] = set()
        """The objects that hold something which is no attribute of theirs, and are read as the model read them."""
        while self._translate(steps):
            pass

    def _translate(self, steps: Sequence[Step]) -> bool:
        """Returns whether it must start again."""
        self.names, self._lines = {self._root: "the arguments"}, list[Step]()
        self._owners: dict[int, int] = {}
        """For an object that is read by its attributes, and for each of its private parts: that object."""
        self._attributes: set[int] = set()
        """The `__dict__` of any other."""
        self._known: dict[int, list[str]] = {}
        """The attributes that an object has in the example, or that are read of it."""
        for step in filter(self._depends, steps):
            owner = next((self._owners[x] for x in self.slots_of(step.term) if x in self._owners), None)
            if owner is None:
                self._lines += self._guard(step) if step.slot is None else self._read(step, step.slot)
            elif not self._inside(step, owner):
                self._whole.add(owner)
                return True
        return False

    def slots_of(self, x: Any) -> list[int]:
        """Those that a term or a source reads."""
        parts = x.operands if type(x) is Term else x.sources.values() if isinstance(x, Derived) else ()
        return [x.number] if type(x) is Slot else [slot for part in parts for slot in self.slots_of(part)]

    def _depends(self, step: Step) -> bool:
        return any(slot in self.names for slot in self.slots_of(step.term))

    def source(self, source: Any) -> Source:
        """The same, from the slots that the steps fill."""
        if isinstance(source, Derived):
            return Derived(None, source.wanted, {slot: self.source(x) for slot, x in source.sources.items()})
        if source.template == TRACKED:
            return self.source(source.operands[0])
        return self._plain(source.template, *source.operands)

    def _plain(self, template: str, *operands: Any) -> Term:
        return Term(template, [self._operand(x) for x in operands])

    def _operand(self, x: Any) -> Any:
        if type(x) is not Slot or x is DEVICE:
            return self.source(x) if isinstance(x, Derived) else x
        return ARGUMENTS if x.number == self._root else x if x.number in self.names else self._values[x.number]

    def _calling(self, function: Any, *operands: Any) -> Term:
        return calling(function, *map(self._operand, operands))

    def _spelt(self, step: Step) -> str:
        def spell(x: Any) -> str:
            x = self._operand(x)
            return self.names[x.number] if type(x) is Slot else binding.title(x) if callable(x) else repr(x)

        if step.term.operands[0] == Slot(self._root):
            return self._argument_names[step.term.operands[1]]
        if any(x is CALL for x in step.term.operands):
            return step.name or "a size that the graph decides"
        if step.term.operands[0] is topology_of:
            return spell(step.term.operands[1])
        return _OF_GRAPHS.get(step.term.template, step.term.template).format(*map(spell, step.term.operands))

    def _read(self, step: Step, slot: int) -> list[Step]:
        template, operands, value = step.term.template, step.term.operands, self._values[slot]
        read, name = self._plain(template, *operands), self._spelt(step)
        if template == "{1}({0})" and isinstance(operands[1], MethodWrapperType):
            attribute = _field_name(self._values[operands[0].number], operands[1])
            read, name = self._calling(getattr, operands[0], attribute), f"{self.names[operands[0].number]}.{attribute}"
        elif template.startswith("{0}.batch_num_"):
            method = template[4:].partition("(")[0]
            read = self._calling(binding.batch_sizes, operands[0], method, operands[1], value.dtype, DEVICE)
        elif "__dict__" in template:
            self._attributes.add(slot)
        elif template == "{0}[{1}]" and getattr(operands[0], "number", None) in self._attributes:
            name = f"{self.names[operands[0].number].removesuffix('.__dict__')}.{self._operand(operands[1])}"
        self._note(slot, name, is_given=template.endswith(("{0}[{1}]", "__getitem__({0}, {1})", "{1}({0})")))
        return [_line(read, slot, None, name)]

    def _note(self, slot: int, name: str, *, is_given: bool) -> None:
        value, self.names[slot] = self._values[slot], name
        if is_given and not (isinstance(value, _LEAVES + _CONTAINERS) or is_graph(value) or slot in self._whole):
            self._owners[slot] = slot

    def _guard(self, step: Step) -> list[Step]:
        template, operands, answer = step.term.template, step.term.operands, step.answer
        first, check = operands[0], getattr(operands[0], "__name__", "")
        is_absent = answer is False and (template == "{1} in {0}.__dict__" or template in _HAS)
        if type(first) is Slot and first.number == self._root:
            return []
        if template in _SEEN_TO or check in _CHECKS_SEEN_TO:
            return []
        if is_absent and (template not in _HAS or first.number in self._attributes):
            return []
        if template == "type({0})":
            return [self._kind(first, answer)]
        if check == "order_of" and not self._strides_show:
            return []
        if check == "order_of":
            read = self._plain("{0}({1}) == {2}", *operands, answer)
            return [_line(read, None, True, f"{self.names[operands[1].number]} lies in memory as the example does")]
        if check == "signature":
            answer = binding.types_of(self._values[operands[1].number])
            name = f"the kind of {self.names[operands[1].number]}"
            return [_line(self._calling(binding.types_of, operands[1]), None, answer, name)]
        if check == "_keys":
            kind, name = tuple if operands[1] not in (set, frozenset) else sorted, self.names[operands[2].number]
            return [_line(self._calling(kind, operands[2]), None, kind(answer), f"the list of the keys of {name}")]
        read = self._plain(template, *operands)
        if template == "{0} is {1}":
            return self._identity(step)
        if template == "{0}" and isinstance(answer, _TITLED):
            read, answer = self._calling(binding.title, first), binding.title(answer)
        return [_line(read, None, answer, self._spelt(step))]

    def _identity(self, step: Step) -> list[Step]:
        """The loader takes its arguments to be apart from each other and from the model's own objects."""
        read, name = self._plain(step.term.template, *step.term.operands), self._spelt(step)
        constants = [x for x in read.operands if type(x) is not Slot]
        if constants and isinstance(constants[0], _TITLED):
            (given,) = (x for x in step.term.operands if type(x) is Slot and x.number in self.names)
            read = self._plain("{0}({1}) == {2}", binding.title, given, binding.title(constants[0]))
        elif not (constants and isinstance(constants[0], (*_NUMBERS, torch.dtype, type(None)))):
            read = self._calling(binding.are_same, *step.term.operands)
            return [_line(read, None, True, name)] if step.answer else []
        return [_line(read, None, step.answer, name)]

    def _kind(self, x: Slot, kind: type) -> Step:
        name = self.names[x.number]
        if issubclass(kind, Tensor):
            return _line(self._calling(binding.tensor, x, DEVICE), x.number, None, name)
        if is_graph(self._values[x.number]):
            return _line(self._calling(binding.graph, x), x.number, None, name)
        if base := next((base for base in _NUMBERS + _CONTAINERS if issubclass(kind, base)), None):
            return _line(self._calling(binding.converted, x, base), x.number, None, name)
        return _line(self._plain("{0}(type({1}))", binding.title, x), None, binding.title(kind), f"the class of {name}")

    def _inside(self, step: Step, owner: int) -> bool:
        """A step within an object. Returns whether that can still be read by its attributes."""
        whole, title, operands = self._values[owner], self.names[owner], step.term.operands
        known = self._known.setdefault(owner, binding.fields(whole))
        key = operands[-1] if isinstance(operands[-1], str) else ""
        key = _field_name(self._values[operands[0].number], operands[1]) if step.term.template == "{1}({0})" else key
        if step.slot is not None:
            value = self._values[step.slot]
            name = next((x for x in [key.lstrip("_")] if x and _field(whole, x) is value and value is not whole), None)
            if name is None:
                self.names[step.slot], self._owners[step.slot] = title, owner
                return not (isinstance(value, _LEAVES) or is_graph(value))
            known.append(name)
            self._note(step.slot, f"{title}.{name}", is_given=True)
            self._lines.append(
                _line(self._calling(binding.field, Slot(owner), name), step.slot, None, self.names[step.slot])
            )
        elif step.term.template in _HAS:
            if key and not key.startswith("_") and (_field(whole, key) is not None) == step.answer:
                read = self._plain("{0}({1}, {2}) is None", binding.field, Slot(owner), key)
                self._lines.append(_line(read, None, not step.answer, f"{title}.{key} is None"))
        elif getattr(operands[0], "__name__", "") == "_keys":
            read = self._calling(binding.further_fields, Slot(owner), known)
            self._lines.append(_line(read, None, [], f"the list of what {title} holds beyond the example"))
        elif step.term.template == "{0} is {1}" and Slot(owner) == operands[0] and operands[1] is None:
            self._lines.append(_line(self._plain(step.term.template, *operands), None, step.answer, f"{title} is None"))
        else:
            return step.term.template in ("type({0})", "{0} is {1}")
        return True

    def lines(self, wanted: Sequence[Any]) -> list[Step]:
        """The guards, and the reads that they or these sources need."""
        needed, kept = {slot for source in wanted for slot in self.slots_of(source)}, []
        for line in reversed(self._lines):
            slots = self.slots_of(line.term)
            if line.slot is None or line.slot in needed or line.slot in slots:
                needed.update(slots)
                kept.append(line)
        return kept[::-1]


def _line(term: Term, slot: int | None, answer: Any, name: str) -> Step:
    """A read into `slot`, or with none a guard. Its name is as the user would write it."""
    return Step(term, Test.LIKE, answer, name) if slot is None else Step(term, Test.READ, slot, name)


def _field(x: Any, name: str) -> Any:
    try:
        return binding.field(x, name)
    except Exception:
        return None  # A property that the model never asked for.


def _field_name(x: Any, getter: Any) -> str:
    """Of a slot or a named tuple's item."""
    return next((name for base in type(x).__mro__ for name, y in vars(base).items() if y is getter.__self__), "")
