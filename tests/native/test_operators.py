"""Each of the machine's operators against torch's, on sizes that it has not been lowered for."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from gnnopt.ir import ids as id_ops
from gnnopt.ir import ops, slices, statistics
from gnnopt.ir.runner import Runner
from gnnopt.native import segments
from gnnopt.runtime import backends

aten = torch.ops.aten


def op(target, *args, **kwargs):
    """Recorded whole."""
    proxies = []
    fx.node.map_aggregate(args, lambda x: proxies.append(x) if isinstance(x, fx.Proxy) else None)
    return proxies[0].tracer.create_proxy("call_function", target, args, kwargs)


def rows(x):
    return op(aten.sym_size.int, x, 0)


# x and y are [n, 6], w is [4, 6], v is [6], and i has 2n ids under n.
TRACED = {
    "arithmetic": lambda x, y, w, v, i: (x * y - v) / (y.abs() + 1) + 2 - x.sub(v, alpha=3),
    "activations": lambda x, y, w, v, i: F.gelu(x) + F.elu(y) * F.silu(x) + x.relu() + F.softplus(y) + x.tanh(),
    "functions": lambda x, y, w, v, i: x.exp() * y.sin() + (x * x + 1).log() + (y * y + 1).rsqrt() + x.sigmoid().acos(),
    "powers": lambda x, y, w, v, i: (x * x + 1) ** (i[:6].sum() % 3 - 0.5) * y**3,
    "choices": lambda x, y, w, v, i: torch.where(x > y, x, v).masked_fill(y < 0, 2).clamp(-1, 1) + x.maximum(y),
    "masks": lambda x, y, w, v, i: ((x > 0) & ~(y > v) | (x == y)) * x,
    "promotion": lambda x, y, w, v, i: (x.double() * v + (i.max() + 1) * 0.5 + (i / 2).sum() + i.int().sum()).float(),
    "integers": lambda x, y, w, v, i: (i - 3) // 2 + (i - 5) % 3 + (3 - i).abs().clamp(1, 4) + (i > 2) * i.int(),
    "rounding": lambda x, y, w, v, i: (0.75 * i.float()).ceil().long() + (i - 3.5).floor().int(),
    "views": lambda x, y, w, v, i: x.t()[1:5:2].unsqueeze(0).permute(2, 0, 1).squeeze(1) * y[:, -1:],
    "reshapes": lambda x, y, w, v, i: x.view(-1, 2, 3).transpose(1, 2).clone().view(-1, 3, 2)[:, 1] * v[None, :2],
    "joins": lambda x, y, w, v, i: torch.cat([x, w]).sum(0) * torch.stack([x, y], 1).flip(0, 2).repeat(1, 2, 1),
    "parts": lambda x, y, w, v, i: x.split([2, 4], 1)[1] * y.split(4, 1)[0] + x.unbind(1)[2][:, None],
    "pastes": lambda x, y, w, v, i: x.slice_scatter(y[:, :2], 1, 1, 5, 2).select_scatter(y[:, 0], 1, -1),
    "padding": lambda x, y, w, v, i: F.pad(x, (1, 2, 3, 0), value=2.0) * w.diagonal().sum(),
    "sums": lambda x, y, w, v, i: x.sum(0) * y.mean(1, keepdim=True) + x.view(-1, 3, 2).sum((0, 2)).mean(),
    "extremes": lambda x, y, w, v, i: x.relu().amax(1, True) * y.amin(0) + x.max() + (x > 0).any() + (i > 0).all(),
    "winners": lambda x, y, w, v, i: x.relu().max(1)[0] * y.relu().argmin(1) + i.argmax(),
    "norms": lambda x, y, w, v, i: x.norm(dim=1, keepdim=True) * y.norm(p=1, dim=0) + x.var(1)[:, None] + y.std(),
    "softmax": lambda x, y, w, v, i: x.softmax(0) * y.log_softmax(1),
    "safe softmax": lambda x, y, w, v, i: aten._safe_softmax(x.masked_fill(y < 1, -torch.inf), 1) * y,
    "cumsum": lambda x, y, w, v, i: x.cumsum(0) * y.cumsum(1) + i.cumsum(0).sum(),
    "cross": lambda x, y, w, v, i: torch.linalg.cross(x[:, :3], y[:, 3:]),
    "take": lambda x, y, w, v, i: x[i - 1] * y.index_select(0, i) + x.t()[:, i].t() + F.embedding(i, y),
    "take pairs": lambda x, y, w, v, i: x[i, i % 6] + x.view(-1, 2, 3)[i, :, i % 3].sum(1),
    "take tables": lambda x, y, w, v, i: x.view(-1, 2, 3)[:, (i % 2).view(-1, 2)[:1]],
    "put": lambda x, y, w, v, i: x.index_add(0, i, y[i]).index_put((i,), v, True).index_fill(0, i[:1], 2),
    "put masked": lambda x, y, w, v, i: x.index_put((y > 0,), v[0]).index_put((y[:, 0] > 0,), v),
    "elements": lambda x, y, w, v, i: x.gather(0, j := i.view(-1, 2)).sum() * x.scatter_add(0, j, y[:, :2]),
    "scatters": lambda x, y, w, v, i: i.scatter_reduce(0, i // 2, -i, "amax", include_self=False).scatter(0, i[:2], 9),
    "sort": lambda x, y, w, v, i: x.sort(dim=0, stable=True)[0] * y.sort(descending=True)[1],
    "ties": lambda x, y, w, v, i: torch.stack([i.sort(stable=True)[1], (i * 0.5 - 1).sort(descending=True)[1]]),
    "nonzero": lambda x, y, w, v, i: (x > 0).nonzero(),
    "counts": lambda x, y, w, v, i: torch.cat([i.bincount(minlength=3), torch.repeat_interleave(i)]),
}
WHOLE = {
    "linear": lambda x, y, w, v, i: op(aten.linear.default, x, w, op(aten.slice.Tensor, v, 0, 0, 4)),
    "addmm": lambda x, y, w, v, i: op(aten.addmm.default, x, y, op(aten.matmul.default, op(aten.t.default, x), y)),
    "stacks": lambda x, y, w, v, i: op(
        aten.matmul.default, op(ops.reshape_rows, x, (1, 2, 3)), op(aten.view.default, w, [2, 3, 4])
    ),
    "vectors": lambda x, y, w, v, i: op(aten.matmul.default, op(aten.matmul.default, x, v), y),
    "contract": lambda x, y, w, v, i: op(ops.contract, "na,ba,nc,c->bnc", x, w, y, v),
    "layer norm": lambda x, y, w, v, i: op(aten.layer_norm.default, x, [6], v, op(aten.neg.default, v), 1e-5),
    "batch norm": lambda x, y, w, v, i: op(statistics.normalise, x, v, op(aten.exp.default, v), 1e-5),
    "moments": lambda x, y, w, v, i: op(statistics.moments, op(aten.detach.default, x), y),
    "unique": lambda x, y, w, v, i: op(
        aten.cat.default, [op(aten._unique2.default, i, True, True, True)[k] for k in range(3)]
    ),
    "in place": lambda x, y, w, v, i: op(ops.on_copy, aten.copy_.default, x, v),
    "slices": lambda x, y, w, v, i: op(
        slices.write_slices, x, 1, [(0, 2)], [op(slices.read_slices, y, 1, [(1, 3), (3, None)])[0]]
    ),
    "standardise": lambda x, y, w, v, i: op(statistics.standardise, x, 1, 1e-3, 0.1, 1.0),
    "apart": lambda x, y, w, v, i: op(
        aten.mul.Tensor, (parts := op(slices.read_apart, x, 1, [(0, 2), (-2, None)]))[0], parts[1]
    ),
    "flat ids": lambda x, y, w, v, i: op(id_ops.flat_ids, [i, op(aten.neg.default, i)], [rows(x), rows(i)], True),
    "graph": lambda x, y, w, v, i: op(
        ops.to_nodes,
        g := op(ops.make_graph, i, op(aten.flip.default, i, [0]), rows(x), rows(x)),
        op(ops.to_edges, g, op(ops.touched, g, x, ("src",)), "src"),
        "dst",
        "mean",
    ),
}


def operands(count, dtype):
    shapes = (count, 6), (count, 6), (4, 6), (6,)
    return [*(torch.randn(x, dtype=dtype, requires_grad=True) for x in shapes), torch.randint(count, (2 * count,))]


def natively(graph):
    return backends.on_cpu(backends.cpu_toolchain()).native(Runner(graph))


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "LEAST_OPERATORS", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*TRACED, *WHOLE])
def test_an_operator_and_its_gradients_are_torchs(name, dtype):
    if name in TRACED:
        graph = make_fx(TRACED[name])(*(x.detach() for x in operands(7, dtype))).graph
    else:
        graph = fx.symbolic_trace(WHOLE[name]).graph
    native, counts = natively(graph), (7, 2, 33, 1500)
    for count in counts:
        given = operands(count, dtype)
        ours, theirs = native(given), Runner(graph)(given)
        slack = dict.fromkeys(("rtol", "atol"), 1e-9 if theirs.dtype == dtype == torch.float64 else 2e-4)
        torch.testing.assert_close(ours, theirs, **slack)
        assert ours.requires_grad == theirs.requires_grad
        if theirs.requires_grad:
            seed = torch.randn_like(theirs) / count
            found = (torch.autograd.grad(y, given[:4], seed, allow_unused=True) for y in (ours, theirs))
            torch.testing.assert_close(*found, **slack)
    assert not native.left
    assert [(x.runs, x.is_off) for x in native.segments] == [(len(counts), False)]


def test_steps_that_threads_share_give_the_same_bits():
    def steps(x, i):
        stacks = (y := x[i].t().clone(memory_format=torch.contiguous_format)).view(-1, 8, 12)
        return (stacks @ stacks.transpose(1, 2)).tanh().sum(1) + y.view(-1, 96)[:, :8]

    given, before = [torch.randn(500, 48), torch.randint(500, (6002,))], torch.get_num_threads()
    native, found = natively(make_fx(steps)(*given).graph), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(native(given))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found) and not native.left and [x.runs for x in native.segments] == [2]
    torch.testing.assert_close(found[0], steps(*given), rtol=1e-4, atol=1e-4)


def test_a_sort_puts_nan_last_and_keeps_the_order_of_equal_numbers():
    x = torch.tensor([0.0, -0.0, torch.nan, 1, -torch.inf, 0.0, torch.inf, torch.nan, 1, -2]).repeat(300)
    for descending in (False, True):
        graph = make_fx(lambda x, flag: x.sort(stable=True, descending=flag)[1])(x, descending).graph
        assert torch.equal(natively(graph)([x, descending]), x.sort(stable=True, descending=descending)[1])


@pytest.mark.parametrize("bad", [7, -8, 2**40])
def test_a_bad_id_raises_torchs_own_error(bad):
    x, i = torch.randn(7, 3), torch.tensor([0, 1])
    native = natively(make_fx(lambda x, i: x[i] * 2)(x, i).graph)
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        native([x, torch.tensor([0, bad])])
    assert torch.equal(native([x, i]), x[i] * 2)
    assert native.segments[0].runs == 1
