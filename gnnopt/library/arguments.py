"""Reads off a plan's checks what its arguments are, and evaluates its terms on the machine's values.

    v2 = arguments[0];  tensor(v2);  v2.dtype == float32;  len(v2.shape) == 2;  v2.shape[1] == 16
    ->  const float *x;  int64_t x_rows;

A first pass follows each read as a `Path`, and notes what the guards say of it. In a second, a path that is an array, a
size or a graph is a value of the machine, and a guard on such values is a step. Any other guard is on the arguments'
form, which C fixes.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gnnopt.compat.sparse import parts_of
from gnnopt.deploy import binding
from gnnopt.graph.kinds import topology_of
from gnnopt.ir.recipe import Derived
from gnnopt.native import maps, steps
from gnnopt.native import tensors as T
from gnnopt.native.graphs import Graph
from gnnopt.native.rules import numbers, reductions
from gnnopt.native.steps import NoForm, Var
from gnnopt.plan.checks import Step
from gnnopt.plan.syntax import template_of, tree_of
from gnnopt.plan.terms import Slot, Term, evaluator

_UNKNOWN: Any = object()
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TABLES = {"_node_frames": "ndata", "_edge_frames": "edata"}


@dataclass(eq=False)
class Path:
    """A part of the arguments."""

    words: tuple[Any, ...] = ()
    """Its name."""
    parent: "Path | None" = None
    key: Any = None
    answer: Any = _UNKNOWN
    kind: Any = None
    """`Tensor`, or the type of a number."""
    children: dict[Any, "Path"] = field(default_factory=dict)

    def at(self, key: Any, *words: Any) -> "Path":
        return self.children.setdefault(key, Path((*self.words, *words), self, key))

    def attribute(self, name: str) -> "Path":
        return self.at(("attribute", name), _TABLES.get(name, name))

    def item(self, key: Any) -> "Path":
        """A graph's types are known by their names, where those differ."""
        kind = self.key[1] if self.key in [("attribute", name) for name in (*_TABLES, "counts", "structures")] else None
        graph: Any = self.parent and (self.parent if kind in _TABLES else self.parent.parent)
        if kind is None or graph is None or (types := graph.at(binding.types_of).answer) is _UNKNOWN:
            return self.at(("item", key), key)
        if types == binding.ONE_GRAPH:
            return self.at(("item", key))
        names = [name for _, name, _ in types[2]] if kind in ("structures", "_edge_frames") else types[1]
        return self.at(("item", key), names[key] if len(set(names)) == len(names) else key)


@dataclass
class Array:
    """An input or an output. With no axes, an input is passed by value."""

    words: tuple[Any, ...]
    value: Var
    shape: list[int | None]
    """None for a size that varies."""
    note: str = ""

    @property
    def name(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(map(str, self.words))).strip("_")


class Arguments:
    def __init__(self, checks: Sequence[Step], names: Sequence[str], derive: Callable[..., Any], supply: Any) -> None:
        self._root, self._derive, self._input = Path(), derive, supply or self._new_input
        self._root.children = {("item", i): Path((name,), self._root) for i, name in enumerate(names)}
        self.inputs: list[Array] = []
        self.checks: list[Var] = []
        self._values: dict[Path, Any] | None = None
        for self._values in (None, {}):
            self._slots: dict[int, Any] = {0: self._root, 1: torch.device("cpu")}
            for step in checks:
                self._take(step)

    def _take(self, step: Step) -> None:
        found = self._term(step.term)
        if step.slot is not None:
            self._slots[step.slot] = found
        elif self._values is None:
            if isinstance(found, Path):
                found.answer = step.answer
        elif isinstance(found := self.resolved(found), Var):
            holds = maps.computed(
                ("eq", found, step.answer), within=torch.float64 if type(step.answer) is float else torch.int64
            )
            message = f"the model was exported for calls where `{step.name}` is {str(step.answer).lower()}"
            self.checks.append(maps.provided(holds, holds, "BAD_SIZE", message))

    def value(self, x: Any) -> Any:
        """Of a term or a source."""
        if isinstance(found := self.resolved(self._derive(self, x) if isinstance(x, Derived) else self._term(x)), Path):
            raise NoForm(f"what the model makes of {'.'.join(map(str, found.words)) or 'its arguments'}")
        return found

    def _term(self, x: Any) -> Any:
        if type(x) is Term:
            return self._tree(tree_of(x.template), [*map(self._term, x.operands)])
        return self._slots[x.number] if type(x) is Slot else x

    def _tree(self, tree: Any, operands: list[Any]) -> Any:
        match tree:
            case int():
                return operands[tree]
            case ["constant" | "name", _] | ["attribute", ["name", _], _]:
                return evaluator(template_of(tree), 0)()
            case ["attribute", owner, name]:
                owner = self._tree(owner, operands)
                return owner.attribute(name) if isinstance(owner, Path) else getattr(owner, name)
            case ["item", owner, key]:
                owner, key = self._tree(owner, operands), self._tree(key, operands)
                return owner.item(key) if isinstance(owner, Path) else owner[key]
            case ["call", function, args, []]:
                return self._call(self._tree(function, operands), [self._tree(x, operands) for x in args])
            case ["dict", keys, items]:
                return dict(zip(*(self._tree(["list", *x], operands) for x in (keys, items)), strict=True))
            case ["call", function, [number], [options, *_]] if self._tree(function, operands) is torch.scalar_tensor:
                return self._tree(number, operands).at(self._tree(options, operands)["dtype"])
            case ["call", *_]:
                return Path()
            case ["tuple" | "list" as word, *items]:
                return (tuple if word == "tuple" else list)(self._tree(x, operands) for x in items)
        word, *parts = tree
        return self._operator(word, [self._tree(x, operands) for x in parts], template_of([word, *range(len(parts))]))

    def _operator(self, word: str, given: list[Any], plain: Any) -> Any:
        given = [*map(self.resolved, given)]
        if any(isinstance(x, Path | Graph) for x in given) or word in ("is", "is not", "in"):
            return Path()
        if any(isinstance(x, Var) for x in given):
            return numbers.applied(word, given)
        return (evaluator(plain, len(given)) if isinstance(plain, str) else plain)(*given)

    def _call(self, function: Any, args: list[Any]) -> Any:
        first: Any = args[0] if args else None
        if isinstance(function, Derived):
            return Path() if self._values is None else self._derive(self, function)
        if isinstance(function, Path):
            return function.at("call")
        if function is binding.are_same and all(isinstance(self.resolved(x), Var) for x in args):
            return reductions.every(maps.computed(("eq", *map(self.resolved, args)), within=torch.float64))
        if function in (dict, binding.record, binding.updated):
            return dict(first) if function is dict else args[1]
        if not isinstance(first, Path) or (
            function is not len and function.__module__ in ("builtins", "math", "torch") and function is not getattr
        ):
            return self._operator(function.__name__, args, function)
        if function in (binding.tensor, binding.converted):
            first.kind = torch.Tensor if function is binding.tensor else args[1]
        if function in (binding.tensor, binding.converted) or function.__name__.strip("_") == "graph":
            return first
        if function in (binding.field, getattr):
            return first.attribute(args[1])
        if function is operator.getitem or function.__name__ == "__getitem__":
            return first.item(args[1])
        if function is binding.batch_sizes:
            return first.at(
                tuple(args[1:3]), args[1], *[args[2]] * (first.at(binding.types_of).answer != binding.ONE_GRAPH)
            )
        return first.at(function, *["part"] * (function is parts_of))

    # The second pass

    def resolved(self, x: Any) -> Any:
        if not isinstance(x, Path) or self._values is None:
            return x
        if x not in self._values:
            self._values[x] = self._made(x)
        return self._values[x]

    def _new_input(self, words: tuple[Any, ...], dtype: torch.dtype, shape: Any, note: str = "") -> Var:
        """With None for a shape, it is a number."""
        self.inputs.append(Array(words, steps.given(dtype, len(shape or ()), shape is None), shape or [], note))
        return self.inputs[-1].value

    def _made(self, x: Path) -> Any:
        owner = x.parent or x
        whole, shape = owner.parent or owner, x.attribute("shape")
        if isinstance(x.key, torch.dtype):
            return maps.cast(self.value(owner), x.key)
        if x.kind is torch.Tensor and shape.at(len).answer is not _UNKNOWN:
            sizes = [shape.item(axis).answer for axis in range(shape.at(len).answer)]
            note = f"of a matrix in {whole.attribute('layout').answer}, sorted" if owner.key is parts_of else ""
            return self._input(
                x.words, x.attribute("dtype").answer, [None if n is _UNKNOWN else n for n in sizes], note
            )
        if x.answer is not _UNKNOWN and (x.kind or owner.key == ("attribute", "shape")):
            return x.answer
        if x.kind in _NUMBERS:
            return self._input(x.words, _NUMBERS[x.kind], None)
        if x.key is len and isinstance(array := self.resolved(owner), Var):
            return T.size(array)
        if owner.key == ("attribute", "shape") and x.key is not len and x.key[0] == "item":
            array = self.resolved(whole)
            return T.size(array, x.key[1]) if isinstance(array, Var) else self._input(x.words, torch.int64, None)
        if x.key == ("attribute", "num_edges") and isinstance(graph := self.resolved(owner), Graph):
            return numbers.as_number(graph.num_edges)
        if whole.key is topology_of and owner.key == ("attribute", "counts"):
            return self._input((*whole.words, "nodes", *x.words[len(owner.words) :]), torch.int64, None)
        if whole.key is topology_of and owner.key == ("attribute", "structures"):
            return self._graph(whole, x.key[1], (*whole.words, *x.words[len(owner.words) :]))
        return x

    def _graph(self, topology: Path, position: int, words: tuple[Any, ...]) -> Graph:
        assert topology.parent is not None
        types, ends, note = topology.parent.at(binding.types_of).answer, [0, 0], ""
        if types is _UNKNOWN:
            raise NoForm("a graph of unknown types")
        if types != binding.ONE_GRAPH:
            _, names, relations = types
            source, _, target = note = relations[position]
            # A block lists its sources' types, and then its destinations'.
            ends = [names.index(source), len(names) - 1 - names[::-1].index(target)]
        src, dst = (self._input((*words, side), torch.int64, [None], str(note)) for side in ("src", "dst"))
        is_paired = maps.computed(("eq", T.size(src), T.size(dst)))
        src = maps.provided(src, is_paired, "BAD_SIZE", "a graph needs as many sources as destinations")
        return Graph.of(src, dst, *(self.resolved(topology.attribute("counts").item(i)) for i in ends))
