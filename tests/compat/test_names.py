"""Each private name still means what gnnopt takes it to mean, and none is used outside compat."""

import math
import re
from datetime import timedelta

import pytest
import sympy
import torch
import torch.distributed as dist
from helpers import ROOT
from torch import Tensor, nn

from gnnopt.compat import fakes, groups, modules, operators, script, sparse, state, symbols, tensors

PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_\w|\baten\._[a-z]|torch\.fx\.experimental"
    r"|\.(_cdata|_version|_overloadname|_buffers|_parameters|_modules|_call_impl|_base|node\.expr)\b|target\._schema"
)


def test_only_compat_uses_private_names():
    paths = [path for path in (ROOT / "gnnopt").rglob("*.py") if path.parent.name != "compat"]
    assert [f"{path}: {line}" for path in paths for line in path.read_text().splitlines() if PRIVATE.search(line)] == []


class Seen(state.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.packets = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.packets.append(func.overloadpacket)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("packet", "use"),
    [
        (operators.to_copy, lambda x: x.double()),
        (operators.unsafe_view, lambda x: x.T.reshape(-1)),
        (operators.softmax, lambda x: x.softmax(1)),
        (operators.log_softmax, lambda x: x.log_softmax(1)),
        (operators.prelu, lambda x: x.prelu(x[0, :1])),
        (operators.attention_on_cpu, lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)),
        (operators.item, lambda x: x.sum().item()),
    ],
)
def test_private_operators_are_what_public_calls_reach(packet, use):
    with Seen() as seen:
        use(torch.ones(2, 3))
    assert packet in seen.packets


def test_what_an_operator_says_of_itself():
    add = torch.ops.aten.add.Tensor
    assert [x.name for x in operators.schema_of(add).arguments] == ["self", "other", "alpha"]
    assert (operators.overload_name(add), operators.schema_of(len)) == ("Tensor", None)
    assert operators.unwrapped(add) is not add and operators.unwrapped(add)(torch.ones(()), 1) == 2


def test_a_groups_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    try:
        assert groups.timeout_of(dist.group.WORLD) == timedelta(seconds=77)
    finally:
        dist.destroy_process_group()


def test_state():
    class Refuse(torch.overrides.TorchFunctionMode):
        __torch_function__ = None

    x = torch.ones(2, 2)
    with Seen() as seen, state.without_dispatch_modes(), Refuse(), state.without_function_modes():
        x + 1
    assert seen.packets == []
    with torch.autocast("cpu"):
        assert state.is_autocast_on()
        with state.without_autocast():
            assert (x @ x).dtype == torch.float32
    assert not state.is_autocast_on() and not state.is_transforming()
    assert torch.vmap(lambda row: row * state.is_transforming())(x).all()
    with torch.autograd.forward_ad.dual_level():
        assert state.is_transforming()
    with torch.enable_grad():
        state.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_tensors():
    x = torch.ones(32, 32, dtype=torch.int8)
    assert tensors.storage_of(x) == tensors.storage_of(x[1]) != tensors.storage_of(x.clone())
    assert tensors.version_of(x) + 1 == tensors.version_of(x.add_(0))
    assert tensors.is_zero_tensor(torch._efficientzerotensor(2)) and not tensors.is_zero_tensor(x)
    leaf = torch.ones(1, requires_grad=True)
    assert not tensors.has_hooks(leaf) and leaf.register_hook(torch.neg) and tensors.has_hooks(leaf)
    assert tensors.pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    with pytest.raises(RuntimeError, match="why"):
        tensors.assert_on_device(torch.tensor(False), "why")


def test_fakes_and_symbols():
    table = symbols.Symbols()
    a, b, c = (table.at_least_two(name, 7) for name in "abc")
    with fakes.FakeTensorMode(shape_env=table):
        x = torch.empty(a) + torch.empty(b)
        with pytest.raises(fakes.DynamicOutputShapeException):
            x.nonzero()
    assert isinstance(x, fakes.FakeTensor) and fakes.is_fake(x)
    assert symbols.expr_of(a) == symbols.expr_of(b) != symbols.expr_of(c)
    table.identify(sympy.Eq(symbols.expr_of(a), symbols.expr_of(c)))
    assert symbols.expr_of(symbols.recast(a, torch.SymInt)) == symbols.expr_of(c)
    symbols.assume(a > 3)
    assert any(x.has(3) for x in table.assumptions())
    logarithm = symbols.expr_of(symbols.log2(a))
    assert logarithm.has(symbols.ToFloat)
    assert eval(symbols.python_source(logarithm), {"math": math, "torch": torch, str(symbols.expr_of(a)): 8}) == 3
    with pytest.raises(IndexError):
        symbols.assume_index(False)


def test_modules():
    norm, calls = nn.Sequential(nn.BatchNorm1d(2)), []
    assert "0" in vars(norm)[modules.CHILDREN]
    assert "weight" in vars(norm[0])[modules.PARAMETERS] and "running_mean" in vars(norm[0])[modules.BUFFERS]
    assert set(modules.HOOK_TABLES) <= set(vars(norm)) and not modules.is_hooked(norm)
    norm.register_forward_hook(lambda *_: calls.append(1))
    modules.call_with_hooks(norm, torch.ones(3, 2))
    assert modules.is_hooked(norm) and calls == [1]
    setattr(norm, modules.CALL, lambda: "own")
    assert norm() == "own"


def test_a_backward_step_knows_which_gradients_are_wanted():
    class Asks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)

        @staticmethod
        def backward(ctx, gradient):
            answers.append([state.will_be_used(step) for step, _ in ctx.next_functions])
            return gradient, gradient

    answers, (a, b) = [], (torch.ones((), requires_grad=True) for _ in range(2))
    torch.autograd.grad(Asks.apply(a, b), a)
    Asks.apply(a, b).backward()
    assert answers == [[True, False], [True, True]]


def test_wrappers_and_sparse_tensors():
    class Wrapper(Tensor):
        __tensor_flatten__ = __torch_dispatch__ = classmethod(print)

    assert tensors.is_wrapper(tensors.make_wrapper(Wrapper, (2, 3))) and not tensors.is_wrapper(torch.ones(1))
    values = torch.ones(2, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0, 2], [1, 0]], values, (3, 3), check_invariants=True).coalesce()
    assert sparse.hides_its_gradient(matrix) and not sparse.hides_its_gradient(matrix.detach().requires_grad_())
    assert operators.coo_to_csr(sparse.parts_of(matrix)[0][0], 3).tolist() == [0, 1, 1, 2]
    assert symbols.example_of(symbols.Symbols().at_least_two("a", 7)) == 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    module = torch.jit.script(nn.Linear(2, 2))
    assert isinstance(module.forward, script.FUNCTIONS) and script.has_method(module, "forward")
    assert script.is_weight(module, "bias") and not script.is_weight(module, "training")
    assert torch.ops.aten.linear.default in map(script.operator_of, module.inlined_graph.nodes())
    cast = torch.jit.trace(lambda x: x.to(torch.bfloat16), torch.ones(1))
    assert script.DTYPES[next(cast.graph.nodes()).i("value")] is torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_processor_is_asked_for_its_products(dtype):
    assert operators.multiplies_natively(dtype) in (False, True)
    assert operators.multiplies_on_tiles(dtype) <= (operators.multiplies_natively(dtype) and dtype == torch.bfloat16)
