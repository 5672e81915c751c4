"""Models that are run on shards, and their comparison with one eager process. Ranks import this module."""

import copy
import math
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo.source  # Likewise: capture would import it in each.
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Layer, Plain, assert_close, dgl, dglnn, fn, graph_of, propagate, randn
from torch import nn
from torch.utils import _pytree as pytree
from torch_geometric import nn as pyg
from torch_geometric import utils

import gnnopt
import gnnopt.sharding.shards  # For the ranks, which are forked after this import.
from gnnopt.ops import edge_softmax


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.SiLU(), nn.Linear(*widths[1:]))


def total(values, index, like):
    return values.new_zeros(len(like), *values.shape[1:]).index_add(0, index, values)


def random_edges(nodes, edges, *, isolated=2):
    return torch.randint(max(nodes - isolated, 1), (2, edges))


def ring(nodes):
    """As many edges as nodes on every rank, in another order."""
    order = torch.randperm(nodes)
    return torch.stack([order, (order + 1) % nodes])


GRAPHS = {
    "random": lambda: (random_edges(41, 200), 41),
    "ring": lambda: (ring(12), 12),
    "ranks without nodes": lambda: (torch.tensor([[0, 1, 1], [1, 0, 1]]), 2),
    "ranks without edges": lambda: (torch.tensor([[3, 5, 6, 7, 0], [0, 0, 0, 0, 0]]), 9),
    "no halo": lambda: (torch.arange(10).repeat(2, 2), 10),
    "no edges": lambda: (torch.empty(2, 0, dtype=torch.int64), 7),
}


class Case(NamedTuple):
    build: Any
    inputs: str
    """A letter for each argument: see `arguments`."""
    outputs: str = "n"
    """For each result: nodes, edges or whole."""


def arguments(letters, index, nodes):
    edges = index.shape[1]
    makers = {
        "i": lambda: index,
        "g": lambda: graph_of(*index, nodes),
        "G": lambda: gnnopt.Graph(*index, nodes),
        "x": lambda: randn(nodes, 3),
        "X": lambda: randn(2, nodes, 3),
        "e": lambda: randn(edges, 2),
        "w": lambda: torch.rand(edges, dtype=torch.float64, requires_grad=True),
        "t": lambda: torch.randint(3, (edges,)),
        "b": lambda: torch.arange(nodes) * 3 // nodes,
        "m": lambda: torch.arange(nodes) % 3 > 0,
        "u": lambda: randn(3, 3),
        "p": lambda: torch.tensor([nodes - 1, 0, 1, 0]),
        "N": lambda: nodes,
    }
    return [makers[letter]() for letter in letters]


def own(shard, letter, x):
    if letter in "igG":
        return shard.graph
    if letter in "xbmn":
        return x[shard.nodes]
    return x[:, shard.nodes] if letter == "X" else x[shard.edges] if letter in "ewt" else x


def shard_of(letters, args, nodes):
    return gnnopt.shard(next(x for x, letter in zip(args, letters, strict=True) if letter in "igG"), num_nodes=nodes)


def added_up(tensors):
    tensors = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
    for x in tensors:
        dist.all_reduce(x)
    return tensors


def pair(model, **options):
    """The same model on every rank, and a compiled copy."""
    eager = model.double()
    return eager, gnnopt.compile(copy.deepcopy(eager), **{"backend": "reference", "strict": True} | options)


def setting(graph="random"):
    """The edges, features of the nodes, and a shard."""
    index, nodes = GRAPHS[graph]()
    return index, randn(nodes, 3), gnnopt.shard(index, num_nodes=nodes)


def gradients(results, seeds, leaves, **options):
    live = [(y, seed) for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
    loss = sum((y * seed).sin().sum() for y, seed in live)
    return torch.autograd.grad(loss, leaves, materialize_grads=True, **options)


_latest = {}


def compare(name, graph="random", order=1, again=False, options=()):
    """Outputs, buffers, and gradients up to that order. `again` takes the model that the last run compiled."""
    case, (index, nodes) = CASES[name], GRAPHS[graph]()
    if not again:
        with torch.random.fork_rng():
            _latest["pair"] = pair(case.build(), **dict(options))
    eager, compiled = _latest["pair"]
    compiled.load_state_dict(eager.state_dict())
    args = arguments(case.inputs, index, nodes)
    shard = shard_of(case.inputs, args, nodes)
    results = [
        y if isinstance(y, tuple) else (y,)
        for y in (compiled(*(own(shard, *x) for x in zip(case.inputs, args, strict=True))), eager(*args))
    ]

    def rows(tensors):
        return [own(shard, letter.replace("w", "u"), y) for letter, y in zip(case.outputs, tensors, strict=True)]

    assert_close(results[0], rows(results[1]))
    assert_close(list(compiled.buffers()), list(eager.buffers()))
    live = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    seeds = [torch.randn(y.shape, dtype=torch.float64) for y in results[1]]
    leaves = [[*live, *model.parameters()] for model in (compiled, eager)]
    found = [gradients(*x, create_graph=order > 1) for x in zip(results, (rows(seeds), seeds), leaves, strict=True)]
    assert_close(added_up(found[0]), found[1])
    for level in range(2, order + 1):
        # The first is that of the nodes' features, whose other rows are zero on each rank.
        seed = torch.randn_like(live[0])
        options = {"create_graph": level < order}
        found = [
            gradients([found[0][0][shard.nodes]], [seed[shard.nodes]], leaves[0], **options),
            gradients(found[1][:1], [seed], leaves[1], **options),
        ]
        assert_close(added_up(found[0]), found[1], 1e-8)


def compare_by_length(eager, args, graph, nodes, tolerance=1e-7, **options):
    """For any model: an axis as long as the nodes or the edges is taken to be theirs."""
    (eager, compiled), s = pair(eager, **options), gnnopt.shard(graph, num_nodes=nodes)
    ids = {nodes: s.nodes, s.edge_index.shape[1]: s.edges}

    def rows(x):
        sizes = x.shape if isinstance(x, torch.Tensor) and x is not graph else ()
        return next((x.index_select(i, ids[n]) for i, n in enumerate(sizes) if n in ids), s.graph if x is graph else x)

    ours, theirs = pytree.tree_leaves(compiled(*map(rows, args))), pytree.tree_leaves(eager(*args))
    assert_close([*ours, *compiled.buffers()], [*map(rows, theirs), *eager.buffers()], tolerance)
    seeds = [torch.randn(y.shape, dtype=torch.float64) for y in theirs]
    leaves = [
        [x for x in (*args, *model.parameters()) if getattr(x, "requires_grad", 0)] for model in (compiled, eager)
    ]
    found = added_up(gradients(ours, map(rows, seeds), leaves[0]))
    assert_close(found, gradients(theirs, seeds, leaves[1]), tolerance)


def with_halo_padding():
    """Halos as large as tests have are otherwise taken for too large."""
    return mock.patch("gnnopt.sharding.part.SMALL_HALO", math.inf)


def _mesh(self, x, e, index):
    (src, dst), h, e = index, self.node_in(x), self.edge_in(e)
    for edge, node in zip(self.edges, self.nodes, strict=True):
        e = e + edge(torch.cat([e, h[src], h[dst]], 1))
        h = h + node(torch.cat([h, total(e, dst, h)], 1))
    return h, e


def _mesh_net():
    def block(given):
        return nn.Sequential(mlp(given, 8, 8), nn.LayerNorm(8))

    edges, nodes = (nn.ModuleList(block(width) for _ in range(2)) for width in (24, 16))
    return Plain(_mesh, node_in=block(3), edge_in=block(2), edges=edges, nodes=nodes)


def _forces(self, pos, index, batch):
    (src, dst), pos = index, pos.detach().requires_grad_()
    basis = torch.exp(-((pos[src] - pos[dst]).square().sum(1, keepdim=True) + 1).sqrt() * self.widths.square())
    h = self.embed(batch)
    for _ in range(2):
        h = h + total(h[src] * self.filter(basis), dst, h).tanh()
    energy = pyg.global_add_pool(self.out(h), batch)
    return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


def _strain(self, x, index, cell):
    strain = torch.zeros_like(cell).requires_grad_()
    moved = x + x @ strain
    energy = (self.out(moved[index[0]] - moved[index[1]])).sum()
    return energy, torch.autograd.grad(energy, strain, create_graph=True)[0]


def _readouts(self, graph, x):
    graph.ndata["h"] = propagate(graph, x)
    return dgl.mean_nodes(graph, "h"), dgl.max_nodes(graph, "h"), dgl.softmax_nodes(graph, "h")


def _backwards(self, graph, x, e):
    graph = graph.reverse()
    graph.edata["a"] = edge_softmax(graph, e)[:, :1]
    most = propagate(graph, x.relu() + 1, reduce=fn.max)
    return most, propagate(graph, x, lambda e: e.src["x"] * e.data["a"], fn.mean), graph.edata["a"]


def _both_kinds(self, x, index):
    h = total(total(x[index[0]].sin(), index[1], x)[index[1]].cos(), index[0], x)
    return h * h.mean(0), h.sin().sum(0)


def _both_ends(self, x, index):
    """The logarithm would be infinite in the padding."""
    src, dst = torch.cat([index, torch.arange(len(x)).repeat(2, 1)], 1)
    for last in (torch.tanh, torch.log):
        x = last(total((x[src] * x[dst]).sigmoid(), dst, x) * self.bias.exp())
    return x


def _normaliser():
    def forward(self, x, index):
        self.sum += x.detach().sum(0)
        self.count += len(x)
        return total((x - self.sum / self.count)[index[0]], index[1], x)

    model = Plain(forward)
    model.register_buffer("sum", torch.zeros(3))
    model.register_buffer("count", torch.zeros(()), persistent=False)
    return model


def _other_indexing(self, x, index, labels):
    likeness = F.cosine_similarity(x[index][1], F.embedding(index[0], x))
    h = total(x[index.T].prod(1) * likeness[:, None], index[1], x)
    h[:, :2] += x.gather(1, labels[:, None])
    return h * h[torch.arange(len(h)), labels][:, None]


def _positions(self, x, index, batch):
    h = total(x[index[0]], index[1], x)
    return h[: len(x)] + h[-1] + h.T[:, 2:9:3].sum(1) * batch[-1].item(), h[1:3]


def _flattened(self, x, index):
    h = total(x[index[0]], index[1], x)[:, :, None] * self.scales
    h = self.norm(h.transpose(0, 1).reshape(-1, 2)).view(3, len(x), 2).transpose(0, 1)
    return self.groups(h.reshape(-1).softmax(0).view(len(x), 6))


def _statistics(self, x, index):
    h = total(x[index[0]], index[1], x)
    means = h.mean(0) + h.sum() / len(x) + h.var(0) + h.std() + h.norm(dim=0) + h.logsumexp(0) + (h.T @ x).sum(0)
    return (h - means) * h.softmax(0), h.amax(0) + h.relu().min() + h.max(0).values + (h > 0).any() + (h > 0).all(0)


def _virtual_node(self, x, index, batch):
    h = self.conv(x, index)
    pooled = self.mix(torch.cat([pyg.global_mean_pool(h, batch), pyg.global_max_pool(h.relu(), batch)], 1))
    return self.norm(h + pooled[batch], batch) * utils.softmax(h, batch), pooled


def _losses(self, x, index, mask, labels):
    h = self.conv(x, index)
    return F.cross_entropy(h[mask], labels[mask]) + F.mse_loss(h, x)


def _degrees(self, x, index):
    src, dst = index
    ins, outs = torch.bincount(dst, minlength=len(x)), torch.zeros_like(x[:, 0]).long().index_add(0, src, src * 0 + 1)
    scale = (utils.degree(src, len(x)).max() > 2) * 2.0 + torch.arange(len(x)) / index.shape[1]
    return total(x[src] * (ins[src] + outs[dst] + outs[src])[:, None], dst, x) * scale[:, None]


def _masked_write(self, x, index, mask):
    h = total(x[index[0]], index[1], x)
    h[mask] = x[mask] * 2
    h[~mask] = 1.0
    return h + x


def layer(module, inputs="xi", outputs="n"):
    return Case(lambda: Plain(lambda self, *args: self.layer(*args), layer=module()), inputs, outputs)


TARGETS = {
    "gcn with batch norm": Case(
        lambda: Plain(
            lambda self, x, index: self.second(self.norm(self.first(x, index)).relu(), index),
            first=pyg.GCNConv(3, 8),
            norm=nn.BatchNorm1d(8),
            second=pyg.GCNConv(8, 2),
        ),
        "xi",
    ),
    "gatv2 with edge features": layer(lambda: pyg.GATv2Conv(3, 4, 2, edge_dim=2), "xie"),
    "edgeconv": layer(lambda: pyg.EdgeConv(mlp(6, 8, 4))),
    "mesh": Case(_mesh_net, "xei", "ne"),
    "forces": Case(
        lambda: Plain(_forces, embed=nn.Embedding(3, 4), widths=(4,), filter=mlp(4, 4, 4), out=mlp(4, 4, 1)),
        "xib",
        "wn",
    ),
}
OF_DGL = {
    "dgl gcn": layer(lambda: dglnn.GraphConv(3, 4, allow_zero_in_degree=True), "gx"),
    "dgl gat": layer(lambda: dglnn.GATConv(3, 4, 2, allow_zero_in_degree=True), "gx"),
    "dgl edgeconv with batch norm": layer(lambda: dglnn.EdgeConv(3, 4, True, allow_zero_in_degree=True), "gx"),
    "dgl readouts": Case(lambda: Layer(_readouts), "gx", "wwn"),
}
OTHERS = {
    "edge weights": Case(lambda: Plain(lambda self, x, i, w: total(x[i[0]] * w[:, None], i[1], x)), "xiw"),
    "both kinds of exchange": Case(lambda: Plain(_both_kinds), "xi", "nw"),
    "both ends": Case(lambda: Plain(_both_ends, bias=(3,)), "xi"),
    "a running normaliser": Case(_normaliser, "xi"),
    "other indexing": Case(lambda: Plain(_other_indexing), "xib"),
    "gcn with weights": layer(lambda: pyg.GCNConv(3, 4), "xiw"),
    "flow to sources": layer(lambda: pyg.GATConv(3, 4, flow="target_to_source")),
    "reversed graph": Case(lambda: Layer(_backwards), "Gxe", "nne"),
    "statistics": Case(lambda: Plain(_statistics), "xi", "nw"),
    "virtual node": Case(
        lambda: Plain(_virtual_node, conv=pyg.SAGEConv(3, 4), mix=mlp(8, 4, 4), norm=pyg.GraphNorm(4)), "xib", "nw"
    ),
    "losses": Case(lambda: Plain(_losses, conv=pyg.GraphConv(3, 3)), "ximb", "w"),
    "stress": Case(lambda: Plain(_strain, out=mlp(3, 4, 1)), "xiu", "ww"),
    "degrees": Case(lambda: Plain(_degrees), "xi"),
    "masked write": Case(lambda: Plain(_masked_write), "xim"),
    "edge types": Case(
        lambda: Plain(lambda self, x, i, t: total(x[i[0]] * self.table[t], i[1], x), table=(3, 3)), "xit"
    ),
    "picked rows": Case(lambda: Plain(lambda self, x, i, p: total(x[i[0]], i[1], x)[p]), "xip", "w"),
    "a table of all nodes": Case(
        lambda: Plain(lambda self, x, i: total(self.table[i[0]], i[1], x) + self.table * x, table=(41, 3)), "xi"
    ),
    "a count as an argument": Case(
        lambda: Plain(lambda self, x, i, n: x + x.new_zeros(n, 3).index_add(0, i[1], x[i[0]]) / n), "xiN"
    ),
    "both directions": Case(
        lambda: Plain(lambda self, x, i: self.conv(x, torch.cat([i, i.flip(0)], 1)), conv=pyg.SAGEConv(3, 4, "max")),
        "xi",
    ),
    "rows by position": Case(lambda: Plain(_positions), "xib", "nw"),
    "flattened rows": Case(
        lambda: Plain(_flattened, scales=(2,), norm=nn.BatchNorm1d(2), groups=nn.GroupNorm(2, 6)), "xi"
    ),
    "a batch of signals": Case(
        lambda: Plain(lambda self, x, i: self.conv(x, i).transpose(0, 1), conv=pyg.GCNConv(3, 4)), "Xi"
    ),
}
CASES = TARGETS | OF_DGL | OTHERS
