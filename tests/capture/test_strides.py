"""Seeded programs of views, copies and writes, on inputs with odd strides and shared memory, against eager.

GNNOPT_PROGRAMS=first:end runs other seeds.
"""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import STRIDES, assert_close, gather_and_sum

import gnnopt
from gnnopt.ir.strides import in_order, order_of

SEEDS = range(*map(int, os.environ.get("GNNOPT_PROGRAMS", "0:16").split(":")))
MAKE = [
    lambda a, b, index: a.relu(),
    lambda a, b, index: a + b,
    lambda a, b, index: a.clone(),
    lambda a, b, index: torch.where(b > 0, a, b),
    lambda a, b, index: gather_and_sum(a, index),
    lambda a, b, index: torch.zeros_like(a).scatter_add_(0, index[1, :, None].expand(-1, 6), b[index[0]]),
    lambda a, b, index: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda a, b, index: (b.T @ a @ a.T).T / 50,
    lambda a, b, index: torch.einsum("nk,nj->kn", a, b).T,
    lambda a, b, index: torch.einsum("nk,kj->jn", a, b.T @ b / 9).T,
    lambda a, b, index: a.softmax(1),
    lambda a, b, index: F.dropout(a, 0.5),
    lambda a, b, index: a * torch.rand_like(b),
    lambda a, b, index: a.contiguous(),
    lambda a, b, index: a.T.contiguous().T,
    lambda a, b, index: a.reshape(-1).view(-1, 6),
    lambda a, b, index: a.T.flatten().view(6, -1).T,
    lambda a, b, index: a.reshape(-1, 2, 3).transpose(1, 2).reshape(-1, 6),
    lambda a, b, index: a * (2 if b.is_contiguous() else 3),
    lambda a, b, index: a * int(b.sum().item() > 1e9) + a,
]
WRITE = [
    lambda a: a.mul_(2),
    lambda a: a.contiguous().add_(1),
    lambda a: a.reshape(-1).neg_(),
    lambda a: a.T.ravel().mul_(0.5),
    lambda a: a[:, 1:3].flatten().zero_(),
]


def program(seed, x, y, index):
    rng, values = random.Random(seed), [x, y]
    for _ in range(rng.randint(3, 9)):
        a, b = rng.choice(values[-3:]), rng.choice(values)
        rng.choice(WRITE)(a) if rng.random() < 0.35 else values.append(rng.choice(MAKE)(a, b, index))
    return gather_and_sum(sum(values), index), *values[2:]


def arguments(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    nodes, kinds = rng.choice([1, 9, 14, 14]), [x for name, x in STRIDES.items() if name != "repeated"]
    x, y = (rng.choice(kinds)(torch.randn(nodes, 6, dtype=torch.float64)) for _ in range(2))
    y = rng.choice([y, y, y, x[:], torch.from_numpy(x.numpy())])
    return x, y, rng.choice(kinds)(torch.randint(nodes, (2, 30)))


@pytest.mark.filterwarnings("ignore::gnnopt.FallbackWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_views_and_writes(seed):
    compiled = gnnopt.compile(lambda *args: program(seed, *args), backend="cpu" if seed % 4 == 0 else "reference")
    for call in range(3 * seed, 3 * seed + 3):
        ours = [*compiled(*(given := arguments(call))), *given]
        theirs = [*program(seed, *(given := arguments(call))), *given]
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", STRIDES)
def test_a_result_has_eagers_strides(name):
    def forward(x, index):
        h = gather_and_sum(x, index) * 2 + 1
        return x.sin().exp() + 1, h[:, :2], (h + 1)[:, :1].expand(-1, 3), (h - 1).T

    args = STRIDES[name](torch.randn(20, 6)), torch.randint(20, (2, 50))
    ours, theirs = gnnopt.compile(forward, strict=True)(*args), forward(*args)
    assert_close(ours, theirs)
    assert list(map(order_of, ours)) == list(map(order_of, theirs))
    assert order_of(in_order(args[0].contiguous(), order_of(args[0]))) == order_of(args[0])


def test_an_array_that_shares_a_written_tensors_memory():
    def forward(x, index):
        return gather_and_sum(x.add_(1), index) * float(array[0, 0])

    found, index = [], torch.randint(5, (2, 9))
    for function in (gnnopt.compile(forward, strict=True), forward):
        array = np.ones((5, 2))
        found.append(function(torch.from_numpy(array), index))
    assert torch.equal(*found)


def test_a_file_refuses_other_strides_only_where_they_show(tmp_path, few_kernels):
    def harmless(x, index):
        return gather_and_sum(x.relu().reshape(-1, 3, 2).mul_(2), index)

    def telling(x, index):
        (h := x.relu()).contiguous().mul_(2)
        return gather_and_sum(h, index)

    x, index = torch.randn(20, 6), torch.randint(20, (2, 50))
    gnnopt.export(harmless, (x, index), tmp_path / "a"), gnnopt.export(telling, (x, index), tmp_path / "b")
    for make in STRIDES.values():
        assert_close([gnnopt.load(tmp_path / "a")(make(x), make(index))], [harmless(make(x), make(index))])
    assert_close([gnnopt.load(tmp_path / "b")(x, index)], [telling(x, index)])
    with pytest.raises(ValueError, match="x lies in memory as the example does"):
        gnnopt.load(tmp_path / "b")(STRIDES["by columns"](x), index)
