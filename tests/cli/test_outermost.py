"""Which modules `gnnopt run` compiles, in this process."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer
from torch.utils.checkpoint import checkpoint

import gnnopt
from gnnopt import log
from gnnopt.compat import training
from gnnopt.profiling.job import outermost, summary
from gnnopt.profiling.job import tally as tallies
from gnnopt.profiling.job.tally import tally

SEEDS = torch.Generator().manual_seed(0)
X, INDEX = torch.randn(30, 8, generator=SEEDS), torch.randint(30, (2, 200), generator=SEEDS)


@pytest.fixture
def rows(monkeypatch):
    """Takes this process's modules for one test. Gives each listed module's status and calls."""
    for owner, name in ((nn.Module, "__call__"), *training.LOADING, *training.BACKWARD):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for name in ("_entries", "_kinds"):
        monkeypatch.setattr(outermost, name, {})
    monkeypatch.setattr(tallies.Tally, "rows", {})
    hooks = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
    tally.forget()
    outermost.install(False, lambda count: None)
    yield lambda: {x[0]: (x[2], int(x[3])) for x in table().rows}
    for x in hooks:
        x.popitem()


def table():
    return summary._modules(summary._merged([tally.figures()]), ".")


@pytest.fixture
def captures(monkeypatch):
    """The names of the functions that are captured."""
    names = []
    monkeypatch.setattr(log.logger, "info", lambda text, *xs, **_: names.extend(xs[:1] * text.startswith("capturing")))
    return names


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(8, 8)

    def forward(self, x, index):
        return torch.zeros_like(x).index_add(0, index[1], self.lin(x)[index[0]]).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Conv(), Conv()

    def encode(self, x, index):
        return self.second(self.first(x, index), index)

    def forward(self, x, index):
        return self.encode(x, index)


class OnGlobals(Net):
    def forward(self):
        return self.encode(X, INDEX)


class Loss(nn.Module):
    def forward(self, scores, labels):
        return scores.log_softmax(1).gather(1, labels[:, None]).mean()


def by_hand(model):
    h = X.double()
    for conv in (model.first, model.second):
        adjacency = torch.zeros(30, 30).double().index_put((INDEX[1], INDEX[0]), h.new_ones(()), accumulate=True)
        h = (adjacency @ (h @ conv.lin.weight.double().T + conv.lin.bias.double())).tanh()
    return h.float()


def assert_right(model, result):
    expected = by_hand(model)
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-4)
    model.zero_grad()
    result.sum().backward()
    gradients = torch.autograd.grad(expected.sum(), list(model.parameters()))
    torch.testing.assert_close([x.grad for x in model.parameters()], list(gradients), rtol=1e-3, atol=1e-3)


def test_the_outermost_is_compiled_whole_and_left_as_it_was(rows, captures):
    model, loss, outputs = Net(), Loss(), []
    before = pickle.dumps(model)
    for _ in range(3):
        assert_right(model, result := model(X, INDEX))
        nn.MSELoss()(loss(result, torch.zeros(30, dtype=torch.long)), torch.zeros(()))
    assert rows() == {"Net": ("compiled", 3)} and captures in ([], ["Net.forward"])
    assert len(pickle.dumps(model)) == len(before) and type(copy.deepcopy(model)) is Net
    model.register_forward_hook(lambda module, args, result: outputs.append(module) or -result)
    assert_right(model, -model(X, INDEX))
    assert outputs == [model] and rows() == {"Net": ("compiled", 4)}


def test_the_children_of_a_method_are_outermost(rows):
    model = Net()
    assert_right(model, model.encode(X, INDEX))
    assert rows() == {"Conv (x2)": ("compiled", 2)}


def test_a_model_that_is_given_no_graph_is_watched_first(rows):
    model = OnGlobals()
    assert_right(model, model())
    assert rows() == {"OnGlobals": ("not compiled", 1)} and "was watched" in table().notes[0]
    assert_right(model, model())
    assert rows() == {"OnGlobals": ("compiled", 2)}


def test_a_module_that_begins_to_pass_messages_is_noticed(rows):
    class Late(Conv):
        def forward(self, x):
            return super().forward(x, INDEX) if self.is_on else x

    off, on = Late(), Late()
    off.is_on, on.is_on = False, True
    for model in (off, on, on):
        model(X)
    assert rows() == {"Late": ("compiled", 2)}
    off.is_on = True
    for _ in range(70):
        off(X)
    assert rows() == {"Late (x2)": ("compiled", 9)}


def test_a_forward_that_trains_leaves_its_children_to_be_compiled(rows):
    class Driver(Net):
        def forward(self):
            for _ in range(30):
                self.first(X, INDEX)

    Driver()()
    assert rows()["Conv"][0] == "compiled"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_as_it_first_ran(is_reentrant, rows):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(self.encode, x, INDEX, use_reentrant=is_reentrant)

    model, whole, x = Checkpointed(), OnGlobals(), X.clone().requires_grad_()
    for _ in range(2):
        assert_right(model, model(x))
        assert_right(whole, checkpoint(whole, use_reentrant=False))
    assert rows()["OnGlobals"][0] == "compiled"


def test_models_made_in_a_loop_are_freed_and_find_stored_plans(rows, captures):
    alive = []
    for _ in range(4):
        model = Net()
        for _ in range(5):
            model(X, INDEX).sum().backward()
        alive += [weakref.ref(x) for x in (model, model.first.lin.weight, outermost._entries[id(model)].compiler)]
    del model
    assert not alive[-3]() and not alive[-2]()
    gc.collect()
    gc.collect()  # The first model's end frees its compiler only once that collection is under way.
    assert not any(x() for x in alive) and not outermost._entries
    assert rows() == {"Net (x4)": ("compiled", 20)} and len(captures) <= 1


def test_a_module_made_for_each_call_is_soon_left_alone(rows):
    for _ in range(12):
        Conv()(X, INDEX)
        gc.collect(1)
    assert rows() == {"Conv (x12)": ("partly compiled", 12)} and "made anew" in table().notes[0]


def test_what_the_script_compiles_or_inspects_is_left_to_it(rows):
    model = Net()
    assert_right(model, gnnopt.compile(model, check_every=1)(X, INDEX))
    assert_right(model, gnnopt.compile(lambda: model(X, INDEX))())
    assert [x.status for x in gnnopt.explain(model, X, INDEX).layers if x.kind == "Conv"] == ["compiled"] * 2
    assert rows() == {}
    model.first = gnnopt.compile(model.first, backend="reference")
    assert_right(model, model(X, INDEX))
    assert rows() == {"Conv": ("compiled", 1)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_tracers_see_the_models_own_code(rows):
    model = Net()
    for traced in (torch.fx.symbolic_trace(model), torch.jit.trace(model, (X, INDEX), check_trace=False)):
        assert_right(model, traced(X, INDEX))
    assert [status for status, _ in rows().values()] == ["compiled"] * 2


def test_eager_message_passing_is_reported_with_its_line(rows):
    class Product(nn.Module):
        def forward(self, x, index):
            return x.index_reduce(0, index[1], x[index[0]], "prod")

    Product()(X, INDEX)
    line = Product.forward.__code__.co_firstlineno + 1
    assert rows() == {"Product": ("not compiled", 1)} and f"test_outermost.py:{line}: " in table().notes[0]


def test_each_moment_belongs_to_the_innermost_phase(rows, monkeypatch):
    now = [0.0]

    def wait(seconds):
        now[0] += seconds

    class Slow(nn.Linear):
        def forward(self, x):
            wait(10)
            (y := super().forward(x)).register_hook(lambda _: wait(100))
            return y.sum()

    monkeypatch.setattr(tallies, "perf_counter", lambda: now[0])
    tally.forget()
    model = Slow(1, 1)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(range(3), collate_fn=lambda _: wait(1) or torch.ones(1)):
        sgd.step(lambda x=x: wait(1000) or model(x).backward())
        wait(10_000)
    assert tally.figures()["seconds"] == [3, 30, 300, 3000, 0, 0, 30_000] and tally.optimised.count == 3


def test_the_marks_of_a_long_job_stay_few_and_evenly_spaced():
    for count in random.Random(0).sample(range(1, 9000), 8):
        steps, clock = tallies.Steps(), tallies.Clock()
        for clock.seconds[0] in range(count):
            steps.end(clock)
        assert [x[0] for x in steps.marks] == list(range(0, count, steps.stride))
        assert len(steps.marks) <= tallies.MAX_MARKS
