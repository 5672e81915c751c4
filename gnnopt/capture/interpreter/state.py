"""Containers from outside: what is read of them is guarded, and what is written waits for the end of the plan."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from gnnopt.capture.interpreter.reads import Ref, change_of_keys
from gnnopt.capture.interpreter.signals import MISSING, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine


_FEW = 16


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class State:
    def __init__(self, vm: "Machine") -> None:
        self._vm = vm
        self.effects: list[Effect] = []
        self._written: list[tuple[Ref, Any, Any]] = []
        """A container, the key if it is a mapping, and the new item."""
        self.key_views: dict[int, Any] = {}
        """Of the namespaces of classes and modules."""

    def begin(self) -> None:
        self.effects, self._written = [], []

    def defer(self, function: Callable[..., Any], *args: Any) -> None:
        self.effects.append(Effect(function, args))
        self._vm.memo.forget()

    def _base_name(self, container: Ref) -> str:
        """How a template reaches the container's storage, whatever methods a subclass has replaced."""
        kind = self._vm.type_of(container)
        if kind in (dict, OrderedDict, MappingProxyType, list, tuple, deque):
            return ""
        return next((base.__name__ for base in (dict, list, tuple) if issubclass(kind, base)), "")

    def _is_same(self, a: Ref, b: Ref) -> bool:
        """`eval()` writes to each of a model's modules, and a guard for each pair would take longer than the model."""
        reader = self._vm.reader
        if len(self._written) <= _FEW or a.value is b.value or reader.call.arguments:
            return self._vm.same(a, b)
        reader.keep_apart(a)
        reader.keep_apart(b)
        return False

    def _pending(self, mapping: Ref, key: Any) -> tuple[Any] | None:
        for other, name, item in reversed(self._written):
            if name == key and self._is_same(mapping, other):
                self._vm.memo.spoil()  # The item may be private, and change with no write.
                return (item,)
        return None

    def _has(self, mapping: Ref, key: Any, *, is_read_next: bool) -> bool:
        template = "dict.__contains__({0}, {1})" if self._base_name(mapping) else "{1} in {0}"
        keys = self.key_views.get(id(mapping)) if mapping.slot is None else None
        return self._vm.reader.has(mapping, key, template, keys, is_read_next=is_read_next)

    def has(self, mapping: Ref, key: Any) -> bool:
        pending = self._pending(mapping, key)
        return pending[0] is not MISSING if pending else self._has(mapping, key, is_read_next=False)

    def lookup(self, mapping: Ref, key: Any) -> Any:
        names, is_name = self._vm.memo.names, type(key) is str and id(mapping) in self.key_views
        if is_name and (item := names.get((mapping, key))) is not None:
            return item
        if pending := self._pending(mapping, key):
            return pending[0]
        # The read fails by itself if the key has gone, unless the class supplies missing ones.
        is_there = self._has(mapping, key, is_read_next=not self._base_name(mapping))
        item = self._item(mapping, key) if is_there else MISSING
        if is_name and self._vm.reader.is_recording:
            names[mapping, key] = item
        return item

    def _item(self, container: Ref, key: Any) -> Ref:
        base = self._base_name(container)
        path = f"{container.path}[{key!r}]" if id(container) not in self.key_views else f"{container.path}{key}"
        item = self._vm.reader.read(
            f"{base}.__getitem__({{0}}, {{1}})" if base else "{0}[{1}]", container, key, path=path
        )
        item.home = container.path
        return item

    def write(self, mapping: Ref, key: Any, item: Any) -> None:
        """`MISSING` deletes."""
        base: Any = OrderedDict if issubclass(self._vm.type_of(mapping), OrderedDict) else dict
        self._written.append((mapping, key, item))
        # What is overwritten need never be computed. Its write stays, since it may decide the order of the keys.
        for place, (function, args) in enumerate(self.effects):
            if function is base.__setitem__ and args[0] is mapping and args[1] == key:
                self.effects[place] = Effect(function, (mapping, key, None))
        if item is MISSING:
            self.defer(base.__delitem__, mapping, key)
        else:
            self.defer(base.__setitem__, mapping, key, item)

    def append(self, owner: Any, sequence: Ref, item: Any) -> None:
        self._written.append((sequence, MISSING, item))
        self.defer(owner.append, sequence, item)

    def _require_unwritten(self, container: Ref) -> None:
        kind = self._vm.type_of(container)
        others = {id(x): x for x, _, _ in self._written if self._vm.type_of(x) is kind}
        if any(self._is_same(container, other) for other in others.values()):
            raise Unsupported("a container that was just changed is used whole")

    def length(self, container: Ref) -> int:
        self._require_unwritten(container)
        base = self._base_name(container)
        about = change_of_keys(container) if issubclass(self._vm.type_of(container), dict) else ""
        return self._vm.reader.expect(f"{base}.__len__({{0}})" if base else "len({0})", container, about=about)

    def element(self, sequence: Ref, index: int) -> Ref:
        self._require_unwritten(sequence)
        try:
            return self._item(sequence, index)
        except IndexError:
            raise Unsupported("an index is out of range") from None

    def elements(self, sequence: Ref) -> Iterator[Any]:
        """An opaque call in the loop's body may change the sequence."""
        index = 0
        while index < self._vm.pin(self._vm.call(self._storage(sequence).__len__, sequence)):
            yield self._vm.call(self._storage(sequence).__getitem__, sequence, index)
            index += 1

    def _storage(self, container: Ref) -> Any:
        return next(base for base in (list, tuple, deque) if issubclass(self._vm.type_of(container), base))

    def keys(self, container: Ref, owner: Any) -> tuple[Any, ...]:
        self._require_unwritten(container)
        keys = self._vm.reader.expect("{0}({1}, {2})", _keys, owner, container, about=change_of_keys(container))
        if keys is None:
            raise Unsupported("a container is keyed by objects")
        return keys

    def numbered_items(self, table: Ref) -> list[tuple[Ref, Ref]] | None:
        """Those of an `OrderedDict` whose keys are integers, by position: a hook's is new whenever it is put on."""
        self._require_unwritten(table)
        reader = self._vm.reader
        if (count := reader.expect("{0}({1})", _count_numbered, table, about=change_of_keys(table))) is None:
            return None
        columns = [reader.read(f"tuple({{0}}.{part}())", table) for part in ("keys", "values") if count]
        return [tuple(reader.read("{0}[{1}]", x, i) for x in columns) for i in range(count)]  # type: ignore[misc]

    def has_number(self, mapping: Ref, key: Ref) -> bool | None:
        """Without fixing the key. None if that cannot be done."""
        if self._base_name(mapping) or any(type(name) is not str for _, name, _ in self._written):
            return None
        return self._vm.reader.expect("{1} in {0}", mapping, key)

    def snapshot(self, container: Ref, owner: Any) -> Any:
        """A container with the same contents, which must not be changed."""
        if owner in (list, tuple, deque):
            return owner(self._item(container, index) for index in range(self.length(container)))
        if owner in (set, frozenset):
            # A copy may have another order. The set itself serves, unless an opaque call has changed it since.
            keys, real = self.keys(container, owner), container.value
            return real if type(real) is owner and _keys(owner, real) == keys else owner(keys)
        ordered = OrderedDict if issubclass(self._vm.type_of(container), OrderedDict) else None
        keys = self.keys(container, ordered or (owner if owner is MappingProxyType else dict))
        return (ordered or dict)((key, self._item(container, key)) for key in keys)


def _keys(owner: Any, container: Any) -> tuple[Any, ...] | None:
    keys = tuple(owner.__iter__(container))
    return keys if all(map(_is_simple, keys)) else None


def _count_numbered(table: Any) -> int | None:
    return len(table) if not table or all(type(key) is int for key in table) else None


def _is_simple(key: Any) -> bool:
    kind = type(key)
    return (
        kind is str
        or kind is int
        or (all(map(_is_simple, key)) if kind is tuple else kind in (float, bool, type(None)))
    )
