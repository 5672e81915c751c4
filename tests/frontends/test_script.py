"""TorchScript and fx modules are traced through."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from helpers import Plain, assert_matches, assert_matches_on_triton, gather_and_sum, randn
from torch import Tensor, nn

import gnnopt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def inputs(nodes=10, edges=40):
    return randn(nodes, 6), torch.randint(nodes, (2, edges))


def scatter(x: Tensor, index: Tensor, size: int | None = None, dims: list[int] | None = None) -> Tensor:
    shape = list(x.size())
    shape[0] = int(index.max()) + 1 if size is None else size
    for _ in range(index.dim(), x.dim()):
        index = index.unsqueeze(-1)
    assert dims is None or len(dims) == 1, "one axis"
    return torch.zeros(shape, dtype=x.dtype, device=x.device).scatter_add_(0, index.expand_as(x), x)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.norm, self.scale = nn.Linear(12, 6), nn.LayerNorm(6), 0.5
        self.register_buffer("mix", torch.randn(2, 3, 3))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        m = F.silu(self.lin(torch.cat([x[index[0]], x[index[1]]], -1))).view(index.size(1), 2, 3)
        m = torch.einsum("ehi,hij->ehj", m, self.mix).reshape(index.size(1) * 1, -1)
        return self.norm(x.new_zeros(x.size(0), 6).index_add(0, index[1], m * self.scale))


def parts(x: Tensor, count: int = 2) -> tuple[dict[str, Tensor], list[Tensor]]:
    powers: list[Tensor] = []
    while len(powers) < count:
        powers += [x.to(torch.float64) ** (len(powers) + 1) / x.shape[-1] ** 0.5]
    return {"last": powers[-1]}, powers[:-1]


def containers():
    scripted = torch.jit.script(parts)

    def forward(self, x, index):
        named, rest = scripted(x[index[0]], count=3)
        return torch.zeros_like(x).index_add(0, index[1], named["last"] + sum(rest))

    return Plain(forward)


def with_function():
    scripted = torch.jit.script(scatter)
    return Plain(lambda self, x, index: scripted(x[index[0]], index[1], x.size(0)))


def with_child(child):
    return Plain(lambda self, x, index: self.child(x.tanh(), index), child=child)


MODELS = {
    "a function": with_function,
    "containers and loops": containers,
    "a scripted child": lambda: with_child(torch.jit.script(Conv())),
    "a scripted model": lambda: torch.jit.script(Conv().double()),
    "a traced child": lambda: with_child(torch.jit.trace(Conv().double(), inputs())),
    "a traced function": lambda: Plain(lambda self, *args: self.f(*args), f=torch.jit.trace(gather_and_sum, inputs())),
    "an fx module": lambda: with_child(torch.fx.symbolic_trace(Conv())),
    "PyG, scripted": lambda: with_child(torch.jit.script(pyg.GCNConv(6, 3))),
}


@pytest.mark.parametrize("name", MODELS)
def test_compiled_whole_with_rows_left_free(name, work):
    model = MODELS[name]()
    compiled = assert_matches(model, *inputs())
    assert_matches(model, *inputs(17, 55), compiled=compiled)
    assert work.count("capture") == 1
    report = gnnopt.explain(model, *inputs())
    assert report.kernels and not report.breaks


def test_on_triton():
    assert_matches_on_triton(MODELS["a scripted child"](), *inputs())


def test_a_scripted_modules_state_is_read_on_every_call():
    model, args = MODELS["a scripted child"](), inputs()
    compiled = assert_matches(model, *args)
    model.child.scale, model.child.mix = 3.0, torch.randn(2, 3, 3, dtype=torch.float64)
    assert_matches(model, *args, compiled=compiled)


class Counting(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * self.calls

    @torch.jit.export
    def note(self, x: Tensor) -> Tensor:
        self.seen.append(x.size(0))
        return x


def test_effects_happen_once_in_each_call():
    model = Plain(lambda self, x, index: gather_and_sum(self.c(self.c.note(x)), index), c=torch.jit.script(Counting()))
    compiled, (x, index) = gnnopt.compile(model, strict=True), inputs()
    for calls in (1, 2, 3):
        torch.testing.assert_close(compiled(x, index), calls * gather_and_sum(x, index))
    assert model.c.seen == [10] * 3


def test_an_error_is_torchscripts_own():
    scripted = torch.jit.script(scatter)
    compiled = gnnopt.compile(Plain(lambda self, x, index: scripted(x[index[0]], index[1], None, [0, 1])))
    with pytest.raises(torch.jit.Error, match="one axis"):
        compiled(*inputs())
