"""Buffers of 16 bits."""

import copy
import dataclasses

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DEVICE, Plain, assert_close, fenced, gather_and_sum, results
from torch import nn
from torch_geometric.utils import scatter

import gnnopt
from gnnopt.graph.structure import Structure
from gnnopt.ir import movement as M
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.region import Region
from gnnopt.kernels.cpu.launch import CpuCode
from gnnopt.kernels.cpu.toolchain import find_toolchain
from gnnopt.runtime import backends

HALVES = [torch.bfloat16, torch.float16]


def code_for(inputs, outputs, vector_bytes):
    """On Triton if there are no vectors."""
    region = Region([], [], torch.float32, False).like(inputs, outputs)
    if vector_bytes is None:
        return backends.select("triton", torch.device(DEVICE)).code(region)
    return CpuCode(region, dataclasses.replace(find_toolchain(), vector_bytes=vector_bytes))


@pytest.fixture
def without_native_products(monkeypatch):
    for name in ("kernels.cpu.dense", "runtime.dense", "runtime.backends"):
        monkeypatch.setattr(f"gnnopt.{name}.multiplies_on_tiles", lambda dtype: False)
    monkeypatch.setattr("gnnopt.runtime.dense.multiplies_natively", lambda dtype: False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vector_bytes", [16, 32, 64, None])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_number_widens_and_every_tie_rounds_as_torchs(dtype, vector_bytes):
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (narrow.double() / 2 + narrow.roll(1).double() / 2).float()
    beyond = torch.tensor([65519.0, 65520.0, 1e5, 3.4e38]).repeat(2**14)
    wide = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), beyond], 1).view(32, -1)
    a, b = V.argument(0, Domain.NODE, (2**11,)), V.argument(1, Domain.NODE, (2**13,))
    code = code_for({a: dtype, b: torch.float32}, [(-a, torch.float32), (-b, dtype)], vector_bytes)
    given = [x.to(code.device) for x in (narrow.view(32, -1), wide)]
    found = code.run(Structure([], [], 32, 32), given)
    assert len(code.narrow) == 2
    # Triton's interpreter widens a subnormal bfloat16 wrongly.
    slack = 0 if vector_bytes else torch.finfo(torch.bfloat16).tiny
    torch.testing.assert_close(found, [-given[0].float(), -given[1].to(dtype)], rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize(("dtype", "vector_bytes"), [(HALVES[0], 32), (HALVES[0], 64), (HALVES[1], 16)])
def test_rows_of_any_length_stay_inside_their_tensors(dtype, vector_bytes, monkeypatch):
    monkeypatch.setattr("gnnopt.kernels.cpu.expressions._MAX_VECTORS", 4)
    xs = [
        V.argument(i, Domain.NODE, (2, n) if n > 50 else (n,)) for i, n in enumerate([1, 2, 3, 4, 7, 8, 13, 16, 35, 51])
    ]
    sums = [M.edge_sum(M.gather(V.permute(x, range(len(x.shape))[::-1]), "src"), "dst", Domain.NODE) for x in xs]
    code = code_for(dict.fromkeys(xs, dtype), [(x, dtype) for x in sums], vector_bytes)
    index = torch.cat([torch.randint(9, (2, 30)), torch.tensor([[0, 8], [8, 0]])], 1)
    for at_end in (False, True):
        monkeypatch.setattr(
            "gnnopt.kernels.sequence.empty", lambda *a, end=at_end: fenced(torch.empty(a[0], dtype=a[1]), end)
        )
        given = [fenced(torch.randint(-9, 9, (9, *x.shape)).to(dtype), at_end) for x in xs]
        expected = [gather_and_sum(x.transpose(1, -1).float(), index).to(dtype) for x in given]
        torch.testing.assert_close(code.run(Structure(*index, 9, 9), given), expected, rtol=0, atol=0)


def types_between_kernels(model, *args):
    (compiled := gnnopt.compile(model, strict=True))(*args)
    sources = "".join(
        kernel.source for kernel in gnnopt.explain(compiled, *args).kernels if kernel.direction == "forward"
    )
    return [line.split()[0] for line in sources.splitlines() if " out" in line and "call->buffer" in line]


@torch.no_grad()
def test_only_what_later_kernels_add_up_is_rounded():
    def twice(second):
        return Plain(lambda self, x, index: second(gather_and_sum(x, index), index))

    def largest(h, index):
        return scatter(h[index[0]] * h[index[1]], index[1], 0, len(h), "max")

    x, index = torch.randn(20, 16, dtype=torch.bfloat16), torch.randint(20, (2, 90))
    assert types_between_kernels(twice(gather_and_sum), x, index) == ["bfloat16", "bfloat16"]
    assert types_between_kernels(twice(largest), x, index) == ["real", "bfloat16"]
    wide_between = Plain(lambda self, x, index: gather_and_sum(gather_and_sum(x.float(), index), index).bfloat16())
    assert types_between_kernels(wide_between, x, index) == ["real", "bfloat16"]


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_model_with_every_kind_of_product_is_as_accurate_as_eager(dtype, is_native, request, monkeypatch):
    def forward(self, x, index):
        h = self.hops(self.edges(self.first(x), index), index)
        return self.last(self.norm(self.middle(h)).tanh()), h[:40] @ self.middle.weight

    if not is_native:
        request.getfixturevalue("without_native_products")
    monkeypatch.setattr("gnnopt.kernels.cpu.dense.MIN_NUMBERS", 1)
    monkeypatch.setattr("gnnopt.passes.products.MIN_NUMBERS", 1)
    message = nn.Sequential(nn.Linear(48, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh())
    linears = {"first": nn.Linear(150, 24), "middle": nn.Linear(24, 24), "last": nn.Linear(24, 5)}
    model = Plain(
        forward, edges=pyg.EdgeConv(message, "mean"), hops=pyg.APPNP(2, 0.1), norm=nn.LayerNorm(24), **linears
    )
    x, index = torch.randn(1100, 150, dtype=dtype, requires_grad=True), torch.randint(1100, (2, 4000))
    exact = results(copy.deepcopy(model.to(dtype)).double(), (x.double(), index))
    ours, eagers = results(gnnopt.compile(model, strict=True), (x, index)), results(model, (x, index))
    for a, b, truth in zip(ours, eagers, exact, strict=True):
        assert a.dtype == dtype and (a - truth).norm() <= 2 * (b - truth).norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_spmm_rounds_once(dtype):
    index, x, weight = (
        torch.randint(30, (2, 900)),
        torch.randint(9, (30, 20)).to(dtype),
        torch.randint(4, (900,)).to(dtype),
    )
    expected = torch.zeros(30, 20).index_add(0, index[1], x[index[0]].float() * weight[:, None])
    assert_close([gnnopt.ops.spmm(gnnopt.Graph(*index, 30), x, weight)], [expected], 1e-9)
