"""What a plan has already worked out about values from outside, so that a loop's later turns need not.

    for i in range(80):
        self.propagate(index[i], x)     each turn asks for `self.aggr`, `torch.jit.is_scripting()` and a hundred more

Nothing outside changes during a plan, except by the model's own writes, and each read has had its guard since the
first time. So a call on such values that only read gives the same answer until the next write.
"""

from collections.abc import Hashable
from types import MethodType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.calls import UNCHANGING, dispatch
from gnnopt.capture.interpreter.reads import Ref

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

_BY_VALUE = frozenset({str, int, bool, type(None)})


class Memo:
    """It stays empty once nothing is recorded, since any call may then change anything."""

    def __init__(self) -> None:
        self.types: dict[Ref, type] = {}
        self.of_classes: dict[Hashable, tuple[Any, type]] = {}
        """Each attribute, with its class. Assigning to a class ends the plan."""
        self.names: dict[tuple[Ref, Any], Any] = {}
        """What the namespaces of modules and classes hold."""
        self.calls: dict[Hashable, tuple[Any, ...]] = {}
        self.spoilt = 0

    def spoil(self) -> None:
        """The calls in progress depend on more than their arguments and the outside, or do more than read."""
        self.spoilt += 1

    def forget(self) -> None:
        """After a write."""
        self.spoil()
        self.names.clear()
        self.calls.clear()


def dispatch_once(vm: "Machine", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or vm.handling is not None or not vm.reader.is_recording:
        return dispatch(vm, function, args, kwargs)
    parts = []
    for x in (*args, function):
        if (part := _key(vm, x)) is None:
            return dispatch(vm, function, args, kwargs)
        parts.append(part)
    if known := vm.memo.calls.get(key := tuple(parts)):
        # As in Python, no two bound methods are one object.
        return MethodType(x.__func__, x.__self__) if type(x := known[0]) is MethodType and vm.outside(x) is None else x
    before, result = (vm.breaks, vm.memo.spoilt), dispatch(vm, function, args, kwargs)
    if before == (vm.breaks, vm.memo.spoilt) and _key(vm, result) is not None:
        vm.memo.calls[key] = result, function, args  # These keep their ids their own.
    return result


def _key(vm: "Machine", x: Any) -> Hashable:
    """None for a value that is private to the call."""
    if (kind := type(x)) is Ref:
        return x
    if kind in _BY_VALUE:
        return id(kind), x
    if kind in UNCHANGING or vm.outside(x) is not None:
        return id(x)
    if kind is MethodType and None not in (parts := (_key(vm, x.__func__), _key(vm, x.__self__))):
        return parts
    return None
