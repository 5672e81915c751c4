"""Loops over relations, and weights indexed by type."""

import copy
import random

import pytest
import torch
from helpers import (
    Plain,
    assert_close,
    assert_matches,
    assert_matches_on_triton,
    dgl,
    dglnn,
    randn,
    random_graph,
    results,
)
from torch import nn
from torch.utils import _pytree as pytree
from torch_geometric import nn as pyg

import gnnopt
from gnnopt.ir import typed

W, KINDS = 40, 5


def arguments(nodes=30, edges=300, kinds=KINDS):
    return randn(nodes, W), torch.randint(nodes - 1, (2, edges)), torch.randint(kinds, (edges,))


def rules(model, args):
    return " ".join(x.rule for x in gnnopt.explain(model, *args).rewrites)


def looped(term, combine=sum):
    def forward(self, x, index, kind):
        return combine([term(self.layers[r], x, *index[:, kind == r]) for r in range(KINDS)])

    return lambda: Plain(forward, layers=nn.ModuleList(nn.Linear(W, W) for _ in range(KINDS)))


def total(messages, dst, x):
    return torch.zeros_like(x).index_add(0, dst, messages)


def degrees(dst, x):
    return torch.bincount(dst, minlength=len(x)).to(x.dtype)[:, None]


def on_edges(fc, x, src, dst):
    return total(fc(x[src]), dst, x)


def weighted(self, x, index, kind):
    relations = enumerate(index[:, kind == r] for r in range(KINDS))
    terms = [total(x[src] @ self.w[r] + self.b[r], dst, x) for r, (src, dst) in relations]
    return (torch.stack(terms, 1) * self.share.softmax(0) / 2).sum(1, keepdim=True)


def accumulated(self, x, index, kind):
    out = x
    for r, (src, dst) in enumerate(index[:, kind == r] for r in range(KINDS)):
        out = torch.addmm(out, total(x[src], dst, x), self.w[r], alpha=0.2)
    return out


def indexed(product):
    return lambda: Plain(
        lambda self, x, index, kind: total(product(x[index[0]], self.w[kind]).tanh(), index[1], x), w=(KINDS, W, W)
    )


LOOPS = {
    "RGCNConv": lambda: pyg.RGCNConv(W, W, KINDS).double(),
    "RGCNConv with blocks": lambda: pyg.RGCNConv(W, W, KINDS, num_blocks=2).double(),
    "RGCNConv with bases": lambda: pyg.RGCNConv(W, 30, KINDS, num_bases=2, aggr="add").double(),
    "on edges": looped(lambda fc, x, src, dst: total(fc(x[src]), dst, x)),
    "before the gather": looped(
        lambda fc, x, src, dst: total(fc(x)[src], dst, x), lambda xs: torch.stack(xs, 1).sum(1)
    ),
    "after a mean": looped(lambda fc, x, src, dst: fc(total(x[src], dst, x) / degrees(dst, x).clamp(min=1))),
    "a mean of a stack": looped(on_edges, lambda xs: torch.stack(xs).mean(0)),
    "a mean of a cat": looped(on_edges, lambda xs: torch.cat([x[None] for x in xs]).mean(0)),
    "each divided by their count": looped(on_edges, lambda xs: sum(x / len(xs) for x in xs)),
    "signs and numbers": looped(on_edges, lambda xs: xs[0].sub(xs[1], alpha=3) - (0.5 * xs[2] - xs[3] + xs[4]) / 7),
    "learnt weights": lambda: Plain(weighted, w=(KINDS, W, W), b=(KINDS, W), share=(KINDS, 1)),
    "addmm": lambda: Plain(accumulated, w=(KINDS, W, W)),
    "numbers within": looped(lambda fc, x, src, dst: fc(total(x[src] * 3, dst, x) / KINDS) * 2),
    "scaled sources": looped(lambda fc, x, src, dst: fc(total((x / degrees(src, x).clamp(min=1))[src], dst, x))),
}
INDEXED = {
    "FastRGCNConv": lambda: pyg.FastRGCNConv(W, W, KINDS).double(),
    "FastRGCNConv with blocks": lambda: pyg.FastRGCNConv(W, W, KINDS, num_blocks=2).double(),
    "einsum": indexed(lambda x, w: torch.einsum("ei,eio->eo", x, w)),
    "matrix times vector": indexed(lambda x, w: (w @ x[:, :, None])[:, :, 0]),
    "einsum, transposed": indexed(lambda x, w: torch.einsum("ei,eoi->eo", x, w)),
    "transposed": indexed(lambda x, w: torch.bmm(x[:, None], w.transpose(1, 2)).squeeze(1)),
    "transposed, times vector": indexed(lambda x, w: (w.mT.contiguous() @ x[..., None]).flatten(1)),
    "a product and a sum": indexed(lambda x, w: (x[:, :, None] * w).sum(1)),
    "a product and a mean": indexed(lambda x, w: (w * x[:, None].expand_as(w) / 3).mean(-1, keepdim=True)[..., 0]),
    "a scale for each edge": indexed(lambda x, w: (x[:, None, :1] * w * x[:, None]).sum(2)),
    "vecdot": indexed(lambda x, w: torch.linalg.vecdot(w, x[:, None])),
    "baddbmm": indexed(lambda x, w: torch.baddbmm(x[:, None], x[:, None], w * 0.5, alpha=2)[:, 0]),
    "heads": indexed(
        lambda x, w: torch.einsum("eih,eohi->eho", x.view(-1, 20, 2), w[:, 20:].view(-1, 20, 2, 20)).flatten(1)
    ),
    "blocks as rows": indexed(lambda x, w: (x.view(-1, 1, 20) @ w[:, :20].reshape(-1, 20, 20).mT).view(-1, W)),
    "several vectors": indexed(lambda x, w: (w[:, :20, :20] @ x.view(-1, 2, 20).mT).flatten(1)),
}


@pytest.mark.parametrize("name", LOOPS | INDEXED)
def test_one_product_over_the_pairs(name, work):
    model, args = (LOOPS | INDEXED)[name](), arguments()
    compiled = assert_matches(model, *args)
    assert_matches(model, *arguments(50, 170), compiled=compiled)
    assert work.count("capture") == 1
    found = rules(model, args)
    assert "over the pairs" in found and ("a loop over 5 relations" in found) == (name in LOOPS)


def test_against_dense_float64():
    model, (x, index, kind) = LOOPS["on edges"](), arguments()

    def dense(x, index, kind):
        counts = x.new_zeros(KINDS, 30, 30).index_put((kind, index[1], index[0]), x.new_ones(()), accumulate=True)
        return sum(matrix @ fc(x) for matrix, fc in zip(counts, model.layers, strict=True))

    assert_close(results(gnnopt.compile(model), (x, index, kind)), results(model, (x, index, kind), dense))


@pytest.mark.parametrize("regulariser", [(), ("bdd", 2)])
def test_dgls_typed_weights(regulariser):
    graph = random_graph()
    model, args = (
        dglnn.RelGraphConv(W, W, KINDS, *regulariser).double(),
        (graph, randn(30, W), torch.randint(KINDS, (230,))),
    )
    assert_matches(model, *args)
    assert "over the pairs" in rules(model, args)


def test_relations_with_no_edge_or_one():
    model = LOOPS["RGCNConv"]()
    compiled = assert_matches(model, *arguments())
    for args in (arguments(kinds=3), arguments(edges=4), arguments(edges=0)):
        assert_matches(model, *args, compiled=compiled)


@pytest.mark.parametrize(
    "term",
    [
        lambda fc, x, src, dst: total(fc(x[src]).relu(), dst, x),
        lambda fc, x, src, dst: fc(total(x[src], dst, x)) * degrees(dst, x),
        lambda fc, x, src, dst: total(fc(x[src]) * x[src], dst, x),
        lambda fc, x, src, dst: total(fc(x * degrees(src, x))[src], dst, x),
    ],
)
def test_a_term_of_another_form_is_not_rolled(term):
    model, args = looped(term)(), arguments()
    assert_matches(model, *args)
    assert "a loop over" not in rules(model, args)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: (x[:, :, None] * w).sin().sum(1),
        lambda x, w: (x[:, :, None] / w).sum(1),
        lambda x, w: (x[:, :, None] * w).sum(2),
        lambda x, w: (x[:, :, None] * x[:, None] * w).sum(1),
        lambda x, w: (x[:, None] @ w.flip(0))[:, 0],
    ],
)
def test_what_is_no_typed_product_stays(product):
    model, args = indexed(product)(), arguments()
    assert_matches(model, *args)
    assert "over the pairs" not in rules(model, args)


@pytest.mark.parametrize("seed", range(12))
def test_random_arrangements_of_a_typed_product(seed):
    rng, sizes = random.Random(seed), {"b": 2, "m": 3, "k": 4, "j": 2, "n": 5, "o": 7}

    def shuffled(names):
        return "".join(rng.sample(names, len(names)))

    own, other, wanted, every = map(shuffled, ("bmkj", "bkjno", "bmno", "bmkjno"))

    def spread(y, names):
        y = y.permute(0, *(1 + names.index(name) for name in every if name in names))
        return y.reshape(-1, *(sizes[name] if name in names else 1 for name in every))

    def forward(self, x, index, kind):
        rows, matrices = x[index[0]], self.w[kind]
        if seed % 2:
            y = torch.einsum(f"e{own},e{other}->e{wanted}", rows, matrices)
        else:
            y = (spread(matrices, other) * spread(rows, own)).sum([1 + every.index(name) for name in "kj"])
        return y.new_zeros(len(x), 210).index_add(0, index[1], y.flatten(1))

    model = Plain(forward, w=(KINDS, *map(sizes.get, other)))
    args = randn(30, *map(sizes.get, own)), *arguments()[1:]
    assert "over the pairs" in rules(assert_matches(model, *args, backend="reference"), args)


@pytest.mark.parametrize("seed", range(8))
def test_random_sums_of_relations_and_products(seed):
    def forward(self, x, index, kind):
        terms = [on_edges(fc, x, *index[:, kind == r]) for r, fc in enumerate(self.layers)]
        terms += [x @ self.w, self.layers[0](x), x.sin(), self.layers[1].bias]
        for first, second, how in steps:
            terms.append(ways[how](terms.pop(first), terms.pop(second)))
        return terms[0]

    rng = random.Random(seed)
    ways = [torch.add, torch.sub, lambda a, b: (a + b) / 3, lambda a, b: -a + 2 * b, lambda a, b: 0 + a.add(b, alpha=5)]
    steps = [(rng.randrange(n), rng.randrange(n - 1), rng.randrange(len(ways))) for n in range(KINDS + 4, 1, -1)]
    model, args = Plain(forward, w=(W, W), layers=nn.ModuleList(nn.Linear(W, W) for _ in range(KINDS))), arguments()
    found = rules(assert_matches(model, *args, backend="reference"), args)
    assert "a loop over 5" in found and "summed weights" in found


def links(nodes=30):
    return {("item", f"r{i}", "item"): torch.randint(nodes, (2, 50 + i)) for i in range(4)}


def pyg_hetero(conv):
    return lambda: pyg.HeteroConv({key: conv(W, W) for key in links()}, "mean")


def dgl_hetero(conv, *args):
    return lambda: dglnn.HeteroGraphConv({key[1]: getattr(dglnn, conv)(W, W, *args) for key in links()}, "mean")


HETERO = {
    "to_hetero": lambda: pyg.to_hetero(pyg.GraphSAGE(W, W, 1), (["item"], list(links())), "mean"),
    "PyG SAGEConv": pyg_hetero(pyg.SAGEConv),
    "PyG GCNConv": pyg_hetero(pyg.GCNConv),
    "DGL SAGEConv": dgl_hetero("SAGEConv", "mean"),
    "DGL GraphConv": dgl_hetero("GraphConv"),
}


def hetero(name):
    model, args = HETERO[name]().double(), ({"item": randn(30, W)}, links())
    if name.startswith("DGL"):
        args = dgl.heterograph({key: tuple(index) for key, index in args[1].items()}, {"item": 30}), args[0]
    return model, args


@pytest.mark.parametrize("name", HETERO)
def test_layers_for_each_relation_are_rolled_and_their_own_terms_merged(name):
    model, args = hetero(name)
    assert_matches(model, *args)
    found = rules(model, args)
    assert "a loop over 4" in found and ("4 products of one operand" in found) == ("SAGE" in name or "to_" in name)


@pytest.mark.parametrize(
    ("total_of", "is_merged"),
    [
        (lambda self, x, y: self.a(x) + y - 2 * (x @ self.w + self.b(x)) + self.b(y), True),
        (lambda self, x, y: torch.stack([x @ self.w, y, x @ self.w.T], 2).mean(2), True),
        (lambda self, x, y: self.a(x) + self.b(y), False),
        (lambda self, x, y: self.a(x) + self.b(x).relu(), False),
        (lambda self, x, y: ((h := self.a(x)) + self.b(x)) * h, False),
    ],
)
def test_products_of_one_operand_are_one(total_of, is_merged):
    def forward(self, x, index, kind):
        return total_of(self, x, total(x[index[0]], index[1], x))

    model, args = Plain(forward, a=nn.Linear(W, W), b=nn.Linear(W, W), w=(W, W)), arguments()
    assert_matches(model, *args)
    assert ("summed weights" in rules(model, args)) == is_merged


@pytest.mark.parametrize("name", ["views", "to_hetero", "DGL GraphConv"])
def test_gradients_of_summed_weights_accumulate_apart(name):
    def forward(self, x, index, kind):
        y = total(x[index[0]], index[1], x)
        return y @ self.u.view(W, W) + self.b[None] + self.c[None] + y @ self.v.view(W, W)

    if name == "views":
        model, args = Plain(forward, u=(W * W,), v=(W * W,), b=(W,), c=(W,)), arguments()
    else:
        model, args = hetero(name)
    compiled = gnnopt.compile(copy.deepcopy(model), strict=True)
    for function in (model, compiled) * 2:
        sum(y.sin().sum() for y in pytree.tree_leaves(function(*args))).backward()
    assert_close(*([x.grad for x in y.parameters()] for y in (compiled, model)))


def test_an_exact_difference_beside_merged_products_keeps_its_digits():
    def forward(self, far, x, index):
        return total(self.a(x[index[0]]) + (far[index[0]] - far[index[1]]) + self.b(x[index[0]]), index[1], x)

    model, (x, index, _) = Plain(forward, a=nn.Linear(W, W), b=nn.Linear(W, W)), arguments()
    args = (x.detach().float() + 1e5, x.detach().float(), index)
    exact = model(args[0].double(), args[1].double(), index)
    assert_close([gnnopt.compile(model.float(), strict=True)(*args)], [exact])
    assert "summed weights" in rules(model, args)


def test_a_division_by_no_edges_still_gives_nan():
    model, args = looped(lambda fc, x, src, dst: fc(total(x[src], dst, x) / degrees(dst, x)))(), arguments()
    assert assert_matches(model, *args)(*args)[-1].isnan().all()


@pytest.mark.usefixtures("kernels_at_any_size")
def test_second_derivatives_and_triton():
    model, (x, *ids) = LOOPS["RGCNConv with blocks"](), arguments(8, 40)
    compiled = gnnopt.compile(model, strict=True)
    assert torch.autograd.gradgradcheck(lambda x: compiled(x, *ids).sin(), [x], fast_mode=True)
    assert_matches_on_triton(model, x, *ids)


@pytest.mark.parametrize("items", [1, 50, 5000])
def test_pairs_are_distinct_and_each_tile_has_one_type(items):
    types, rows = torch.randint(7, (items,)) ** 2 // 6, torch.randint(900, (items,))
    pairs = typed.pairs(types, rows, 9)
    height, distinct = len(pairs.rows) // len(pairs.types), len((types * 900 + rows).unique())
    assert torch.equal(pairs.rows[pairs.of_items], rows) and torch.equal(pairs.types[pairs.of_items // height], types)
    assert len(pairs.of_items.unique()) == distinct and len(pairs.rows) <= distinct * 9 / 8


@pytest.mark.parametrize(
    "bounds", [[(0, 9), (9, 20), (20, None)], [(20, 25), (3, 3), (-3, None), (2, 9)], [(0, 12), (9, 20), (5, 7)]]
)
def test_slices_by_type_are_read_and_written_at_once(bounds):
    def forward(self, x, index, kind):
        x, out = x.sin(), x.cos()
        for i, (start, end) in enumerate(bounds):
            out[start:end] = x[start:end] @ self.w[i]
        return total(out[index[0]], index[1], x)

    model, args = Plain(forward, w=(4, W, W)), arguments()
    assert_matches(model, *args)
    assert rules(model, args).count("slices read at once") == 2 and "slices written at once" in rules(model, args)


def add_to(out, start, end, y):
    out[start:end] += y


def scale(out, start, end, y):
    out[start:end, :] *= y


@pytest.mark.parametrize("update", [add_to, scale, lambda out, start, end, y: out[start:end].sub_(y)])
def test_slices_are_updated_at_once_unless_they_overlap(update):
    def forward(self, x, index, bounds):
        out = x.cos() + 2
        for i, (start, end) in enumerate(bounds):
            update(out, start, end, x[start:end] @ self.w[i])
        return total(out[index[0]], index[1], x)

    model, args = Plain(forward, w=(3, W, W)), arguments()[:2]
    apart, overlapping = [(2, 9), (20, 28), (10, 17)], [(2, 12), (18, 25), (9, 20)]
    compiled = gnnopt.compile(model, strict=True)
    with torch.no_grad() if update is scale else torch.enable_grad():
        for bounds in (apart, [(3, 8), (21, 27), (11, 16)], overlapping):
            assert_matches(model, *args, bounds, compiled=compiled)
        assert "3 slices written at once" in rules(model, (*args, apart))
        assert "written at once" not in rules(model, (*args, overlapping))


def test_slices_that_the_caller_gets_can_be_edited():
    def forward(self, x, index, kind):
        y = total(x[index[0]], index[1], x)
        return y[:3], y[3:6], y[6:]

    first, *_ = assert_matches(Plain(forward), *arguments())(*arguments())
    assert first.zero_().sum() == 0
