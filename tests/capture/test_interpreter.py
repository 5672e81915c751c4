"""The interpreter against Python itself. It needs no torch, so it runs on any version:

scripts/test_interpreter.sh DIR
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import random
import types
import weakref
from collections.abc import Mapping, Sequence

import pytest

from gnnopt.capture.interpreter.machine import Machine
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import Raised, Restart
from gnnopt.plan.plan import Plan, Writes
from gnnopt.plan.terms import Call


class Pure(Machine):
    def call_for_real(self, stop, function, args, kwargs):
        pytest.fail(str(stop.problem))


class Recorded:
    """A function's guards, and what it does when they hold."""

    def __init__(self, function, *args):
        vm = Pure(Call([function, *args]))
        try:
            result = vm.call(*(Ref(x, slot) for slot, x in enumerate(vm.reader.call.values[:])))
        except Raised as raised:
            result = raised.error
        except Restart:
            pytest.fail(str(vm.stop))
        builder = Builder(vm, lambda builder, x: None)
        for effect in vm.state.effects:
            builder.do(builder.call(effect.function, *effect.args))
        last = builder.plan(result)
        self.plan = Plan(vm.reader.log.checks(), Writes([], len(builder.objects), builder.steps, last))

    def __call__(self, function, *args):
        call = Call([function, *args])
        return MISS if self.plan.checks.miss(call) else self.plan.conclude(call, [])


MISS = object()
GAIN = 2
Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass
class Config:
    scale: float = 1.5
    names: tuple = ("a", "b")
    mode: Mode = Mode.FAST
    table: dict = dataclasses.field(default_factory=lambda: {"a": 1, "b": 2})
    sizes: list = dataclasses.field(default_factory=lambda: [3, 1, 2])
    note: str = "unread"


class Slotted:
    __slots__ = ("depth",)

    def __init__(self, depth):
        self.depth = depth


class Base:
    shift = 10

    def value(self, x, /, y=1, *rest, z=2, **more):
        return x + y + z + sum(rest) + len(more) + self.shift

    @classmethod
    def make(cls):
        return cls()

    @staticmethod
    def twice(x):
        return 2 * x

    def __getattr__(self, name):
        if name.startswith("made_"):
            return name[5:]
        raise AttributeError(name)


class Child(Base):
    def value(self, *args, **kwargs):
        return [super(Child, self).value(*args, **kwargs) for _ in range(1)][0] + super().twice(1)  # noqa: RUF015

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, size):
        self._size = size + 1

    def __add__(self, other):
        return NotImplemented

    def __radd__(self, other):
        return other - 1

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (5, 6)[index]


def arithmetic(c):
    a, b = c.scale * GAIN, -c.sizes[0]
    a += 2**b
    return a, 7 // b, 7 % b, ~b, +b, 1 < a <= 9, not a, a and b, b or a, abs(b), round(a, 1), math.sqrt(a), divmod(7, b)


def containers(c):
    first, *middle, last = [*c.sizes, *c.names]
    merged = {**c.table, "c": middle} | {"d": {first, 4}}
    own = list(c.sizes)
    own[1:2], own[0] = [7, 8], 9
    own.sort(key=lambda x: -x)
    own.remove(7)
    del own[-1], merged["a"]
    lists = collections.defaultdict(list)
    lists["x"].append(last)
    return own, merged, dict(lists), c.sizes[::-1], c.sizes + own, c.names * 2, c.sizes == [3, 1, 2], 2 in c.sizes


def iteration(c):
    pairs = [(i, k, v) for i, (k, v) in enumerate(c.table.items(), 1) if v or k]
    for x in reversed(c.sizes):
        if x == 1:
            break
    else:
        x = None
    while x < 4:
        x += 1
    return (
        pairs,
        x,
        {k: v for k, v in zip(c.names, c.sizes, strict=False)},  # noqa: C416
        sorted(c.table, reverse=True),
        max(c.sizes),
        min(c.names, key=len),
        any(n > 2 for n in c.sizes),
        list(map(str, filter(None, itertools.chain(c.sizes, [0])))),
        list(itertools.product(c.names, range(2))),
        list(itertools.accumulate(c.sizes)),
        functools.reduce(operator.mul, c.sizes),
    )


def strings(c):
    return (
        f"{c.scale:.2f} {c.names[0]!r:>5}",
        "-".join(c.names),
        "%d %s" % (c.sizes[0], c.mode.name),  # noqa: UP031
        c.names[0].upper(),
    )


def classes(c):
    child = Child.make()
    child.size = c.sizes[0]
    point = Point(c.scale, y=2)._replace(y=3)
    return (
        child.value(1, 2, 3, z=4, w=5),
        child.size,
        child.made_up,
        getattr(child, "absent", 0),
        hasattr(c, "scale"),
        3 + child,
        list(child),
        point,
        Slotted(c.scale).depth,
        Config(scale=c.scale),
        types.SimpleNamespace(a=c.scale),
        c.mode is Mode.FAST,
        c.mode == Mode.SLOW,
        isinstance(c.table, Mapping | None),
        isinstance(c.sizes, (str, Sequence)),
        type(child).__name__,
    )


def closures(c):
    total = 0

    def add(x, by=c.scale, *, times=2):
        nonlocal total
        total += x * by * times

    for size in c.sizes:
        functools.partial(add, times=3)(size)
    return total, (lambda *args, **kwargs: (args, kwargs))(*c.names, **c.table)


def generators(c):
    log = []

    def inner():
        try:
            log.append((yield 1))
            yield from c.sizes
        finally:
            log.append("closed")
        return 5

    def outer():
        log.append((yield from inner()))

    @contextlib.contextmanager
    def swallowing():
        try:
            yield "entered"
        except KeyError as error:
            log.append(error.args)

    running = outer()
    log += [next(running), running.send("sent"), *running, next(running, "done")]
    with swallowing() as entered, contextlib.suppress(IndexError):
        log.append(entered)
        c.table["absent"]
    return log


def exceptions(c):
    log = []
    for key in ("a", "z"):
        try:
            try:
                log.append(c.table[key])
            except (ValueError, KeyError) as error:
                raise TypeError(key) from error
            else:
                continue
            finally:
                log.append("finally")
        except TypeError as error:
            log.append(error.args)
    match c.sizes:
        case [a, *_] if a > 2:
            log.append(a)
    assert c.scale > 0, "never"
    return log


def writes(c):
    c.scale += 1
    c.sizes.append(c.scale)
    c.table["c"] = kept = [c.table.pop("a")]
    c.table.setdefault("b", 0)
    c.table.update(d=c.table["c"])
    kept.append(c.table.get("a"))
    return c.scale, "a" in c.table


@pytest.mark.parametrize(
    "function", [arithmetic, containers, iteration, strings, classes, closures, generators, exceptions, writes]
)
def test_a_recording_does_what_the_function_does(function):
    recorded = Recorded(function, untouched := Config())
    assert untouched == Config()
    for ours in (Config(), Config(note="other"), Config(scale=2.5, table={"a": 5, "b": 7})):
        theirs = copy.deepcopy(ours)
        if (result := recorded(function, ours)) is MISS:
            assert ours.scale != 1.5, "nothing that it reads has changed"
        else:
            assert (result, ours) == (function(theirs), theirs)


def test_each_thing_that_is_read_is_followed(monkeypatch):
    cell, slotted, child = [1], Slotted(1), Child()
    link = weakref.ref(child)

    def helper(x=1):
        return x

    def function(c):
        parts = GAIN, cell[0], slotted.depth, link().shift, helper(), os.environ.get("GNNOPT_TEST"), child.twice(1)
        return parts, len(c.sizes), c.mode is Mode.FAST, tuple(c.table), abs(-1), getattr(c, "extra", 0)

    config = Config()
    for change in [
        lambda: monkeypatch.setitem(globals(), "GAIN", 3),
        lambda: monkeypatch.setitem(globals(), "abs", str),
        lambda: cell.insert(0, 2),
        lambda: setattr(slotted, "depth", 4),
        lambda: monkeypatch.setattr(Base, "shift", 1),
        lambda: monkeypatch.setattr(Child, "shift", 2, raising=False),
        lambda: setattr(child, "shift", 3),
        lambda: setattr(helper, "__defaults__", (7,)),
        lambda: setattr(helper, "__code__", (lambda x=1: -x).__code__),
        lambda: monkeypatch.setenv("GNNOPT_TEST", "on"),
        lambda: monkeypatch.setattr(Child, "twice", lambda self, x: 9, raising=False),
        lambda: config.sizes.append(0),
        lambda: setattr(config, "mode", Mode.SLOW),
        lambda: config.table.update(z=0),
        lambda: setattr(config, "extra", 1),
    ]:
        recorded, before = Recorded(function, config), function(config)
        assert recorded(function, config) == before
        change()
        assert function(config) != before
        assert recorded(function, config) in (MISS, function(config))


def test_a_write_is_seen_through_another_name_for_the_same_object():
    def function(a, b):
        a.scale = 9
        return b.scale

    one = Config()
    assert Recorded(function, Config(), Config())(function, one, one) in (MISS, 9)
    assert Recorded(function, one, one)(function, Config(), Config()) in (MISS, 1.5)


def test_what_is_returned_is_made_anew_with_its_shape():
    def function(c):
        shared = []
        shared.append(shared)

        def again():
            return again, c.scale

        return shared, shared, again, c

    recorded, config = Recorded(function, Config()), Config(4)
    first, second = recorded(function, config), recorded(function, config)
    assert first[0] is first[1] is first[0][0] is not second[0]
    assert first[2]() == (first[2], 4) and first[3] is config


def test_text_never_becomes_source():
    def function(table):
        return table["'); 1 / 0 #{0}\n"]

    table = {"'); 1 / 0 #{0}\n": 1}
    assert Recorded(function, table)(function, table) == 1


class Counter:
    def __init__(self):
        self.count, self.text, self.items, self.table = 0, "a,b", [1], {"a": 1}
        self.alias = self.table

    def get(self):
        return self.count

    def size(self):
        return len(self.items)

    def parts(self):
        return self.text.split(",")

    def bump(self):
        self.count = 1 - self.get()

    def first(self):
        return self.table["a"]


def read_round_a_write(x):
    return [x.get(), x.get(), x.bump(), x.get(), x.bump(), x.get()]


def write_twice(x):
    x.items.append(2), x.items.append(2)


def read_what_changes_privately(x):
    x.items = own = []
    return [(own.append(i), x.size()) for i in range(3)]


def read_round_a_write_to_an_alias(x):
    before = x.first()
    x.alias["a"] = 5
    return before, x.first()


def compute_twice(x):
    return x.parts() is x.parts(), x.get is x.get, x.get is x.get


def read_round_a_write_to_a_global(x):
    global GAIN
    before, GAIN = GAIN, 7
    after, GAIN = GAIN, before
    return before, after, GAIN


def is_handling():
    try:
        raise
    except Exception as error:
        return type(error) is KeyError


def ask_in_and_out_of_a_handler(x):
    found = [is_handling()]
    try:
        x.table["absent"]
    except KeyError:
        found.append(is_handling())
    return [*found, is_handling()]


def ask_two_modules_for_their_globals(x):
    return globals()["__name__"], ELSEWHERE()["__name__"]


ELSEWHERE = eval("lambda: globals()", {"__name__": "elsewhere"})


@pytest.mark.parametrize(
    "function",
    [
        read_round_a_write,
        write_twice,
        read_what_changes_privately,
        read_round_a_write_to_an_alias,
        compute_twice,
        read_round_a_write_to_a_global,
        ask_in_and_out_of_a_handler,
        ask_two_modules_for_their_globals,
    ],
)
def test_a_repeated_call_is_followed_again_where_its_answer_may_differ(function):
    ours, theirs = Counter(), Counter()
    assert Recorded(function, Counter())(function, ours) == function(theirs)
    assert vars(ours) == vars(theirs)


SETS = ["a", "b", "set(l)", "frozenset(a)", "set(d)", "frozenset(d)", "{*b}", "{x for x in l}", "{8, 24, 'x', 'y', 16}"]
VIEWS = ["d.keys()", "dict.fromkeys(l).keys()"]
METHODS = ["union", "intersection", "difference", "symmetric_difference"]


@pytest.mark.parametrize("seed", range(10))
def test_sets_are_walked_in_pythons_own_order(seed):
    """It follows from how a set came to be, and not only from its members."""
    draw, members = random.Random(seed), [*range(0, 160, 8), *"abcdefxy"]

    def expression(depth):
        if not depth:
            return draw.choice(SETS)
        left, right = expression(depth - 1), draw.choice([expression(depth - 1), *VIEWS])
        method = f"{left}.{draw.choice(METHODS)}({draw.choice([right, 'l', 'd'])})"
        return draw.choice([method, "({1} {0} {2})".format(draw.choice("&|^-"), *draw.sample([left, right], 2))])

    for _ in range(30):
        a, b, names, keys = (draw.sample(members, draw.randint(2, 20)) for _ in range(4))
        (a := set(a)).difference_update(b[:3])
        source = draw.choice(["[*{}]", "[x for x in {}]", "max({}, key=bool, default=0)"]).format(
            expression(draw.randrange(3))
        )
        function, args = eval(f"lambda a, b, l, d: {source}"), (a, frozenset(b), names, dict.fromkeys(keys))
        assert Recorded(function, *args)(function, *args) == function(*args), source
