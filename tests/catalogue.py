"""Library layers with their arguments. The tests run each one, and docs/support.md is written from the same runs.

Run this file to rewrite that page.
"""

import inspect
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from helpers import ROOT, Plain, dgl, dglnn, randn, random_graph
from torch import nn
from torch_geometric import EdgeIndex, Index
from torch_geometric.index import index2ptr
from torch_geometric.typing import SparseTensor

import gnnopt

W = 24
"""Wide enough that a W x W matrix is not fused."""
EDGE_WIDTH, TYPES = 5, 3


class Entry(NamedTuple):
    build: Callable
    arguments: str
    """Names from `world`, in the layer's order."""
    fallback: str | None = None
    """Part of the reason, if the layer runs eagerly."""
    keeps_edges: bool = False
    """Whether backward needs an edge value as wide as the features."""


def mlp(first, last):
    return nn.Sequential(nn.Linear(first, W), nn.ReLU(), nn.Linear(W, last))


def world(nodes=40, edges=220):
    """Everything that some layer takes, for a batch of three graphs."""
    graph = dgl.batch([random_graph(nodes // 4 * share, edges // 4 * share) for share in (1, 2, 1)])
    n, m, sizes = graph.num_nodes(), graph.num_edges(), graph.batch_num_nodes()
    return {
        "g": graph,
        "index": torch.stack(graph.edges()),
        "dense": graph.adj_external(scipy_fmt="coo").toarray().astype(float).T,
        "batch": torch.repeat_interleave(sizes),
        "x": randn(n, W),
        "x0": randn(n, W),
        "pos": randn(n, 3),
        "atoms": torch.randint(1, 4, (n, 1)).double(),
        "e": randn(m, EDGE_WIDTH),
        "wide": randn(m, W),
        "w": (torch.rand(m, dtype=torch.float64) + 0.1).requires_grad_(),
        "distance": torch.rand(m, 1, dtype=torch.float64).requires_grad_(),
        "etype": torch.randint(TYPES, (m,)),
        "ntype": torch.randint(2, (n,)),
        "sorted": torch.randint(TYPES, (m,)).sort().values,
        "lambdas": torch.tensor([2.0, 1.5, 1.8], dtype=torch.float64),
        "two": torch.tensor(2.0),
        "None": None,
    }


def arguments(entry, **sizes):
    given = world(**sizes)
    return [torch.tensor(given[x]) if x == "dense" else given[x] for x in entry.arguments.split()]


class _Presorted(dglnn.RelGraphConv):
    def forward(self, *args):
        return super().forward(*args, presorted=True)


_PNA = ["mean", "max", "min", "std", "var", "sum", "moment3"], ["identity", "amplification", "attenuation"], 2.5
_RADIAL = [torch.tensor(x, dtype=torch.float64) for x in ([1.2, 0.8], [0.0, 0.5], [4.0, 3.0], [1.0, 2, 3])]

DGL = {
    "AGNNConv": Entry(dglnn.AGNNConv, "g x"),
    "APPNPConv": Entry(lambda: dglnn.APPNPConv(2, 0.1), "g x w"),
    "AtomicConv": Entry(lambda: dglnn.AtomicConv(*_RADIAL), "g atoms distance"),
    "CFConv": Entry(lambda: dglnn.CFConv(W, EDGE_WIDTH, W, W), "g x e"),
    "ChebConv": Entry(lambda: dglnn.ChebConv(W, W, 3), "g x lambdas"),
    "DenseChebConv": Entry(lambda: dglnn.DenseChebConv(W, W, 2), "dense x two", "no message"),
    "DenseGraphConv": Entry(lambda: dglnn.DenseGraphConv(W, W), "dense x", "no message"),
    "DenseSAGEConv": Entry(lambda: dglnn.DenseSAGEConv(W, W), "dense x", "no message"),
    "DGNConv": Entry(lambda: dglnn.DGNConv(W, W, ["dir1-av", "dir2-dx", "sum"], *_PNA[1:]), "g x None pos"),
    "DotGatConv": Entry(lambda: dglnn.DotGatConv(W, 8, 3), "g x"),
    "EdgeConv": Entry(lambda: dglnn.EdgeConv(W, W), "g x"),
    "EdgeConv, batch norm": Entry(lambda: dglnn.EdgeConv(W, W, batch_norm=True), "g x"),
    "EdgeGATConv": Entry(lambda: dglnn.EdgeGATConv(W, W, 8, 3), "g x wide"),
    "EGATConv": Entry(lambda: dglnn.EGATConv(W, W, 8, 8, 3), "g x wide"),
    "EGNNConv": Entry(lambda: dglnn.EGNNConv(W, W, W, EDGE_WIDTH), "g x pos e"),
    "GATConv": Entry(lambda: dglnn.GATConv(W, 8, 3, residual=True), "g x w"),
    "GatedGCNConv": Entry(lambda: dglnn.GatedGCNConv(W, W, W), "g x wide"),
    "GatedGraphConv": Entry(lambda: dglnn.GatedGraphConv(W, W + 2, 2, 1), "g x"),
    "GatedGraphConv, several edge types": Entry(lambda: dglnn.GatedGraphConv(W, W, 2, TYPES), "g x etype", "some of"),
    "GATv2Conv": Entry(lambda: dglnn.GATv2Conv(W, 8, 3), "g x"),
    "GCN2Conv": Entry(lambda: dglnn.GCN2Conv(W, 1), "g x x0 w"),
    "GINConv": Entry(lambda: dglnn.GINConv(mlp(W, W), "max"), "g x w"),
    "GINEConv": Entry(lambda: dglnn.GINEConv(mlp(W, W)), "g x wide"),
    "GMMConv": Entry(lambda: dglnn.GMMConv(W, W, EDGE_WIDTH, 3), "g x e"),
    "GraphConv": Entry(lambda: dglnn.GraphConv(W, W), "g x None w"),
    "HGTConv": Entry(lambda: dglnn.HGTConv(W, 12, 2, 2, TYPES, dropout=0), "g x ntype etype"),
    "NNConv": Entry(lambda: dglnn.NNConv(W, W, mlp(EDGE_WIDTH, W * W)), "g x e"),
    "PNAConv": Entry(lambda: dglnn.PNAConv(W, W, *_PNA, num_towers=2, edge_feat_size=EDGE_WIDTH), "g x e"),
    "RelGraphConv": Entry(lambda: dglnn.RelGraphConv(W, W, TYPES, "basis", 2), "g x etype"),
    "RelGraphConv, presorted": Entry(lambda: _Presorted(W, W, TYPES), "g x sorted"),
    "RelGraphConv, block diagonal": Entry(lambda: dglnn.RelGraphConv(W, W, TYPES, "bdd", 4), "g x etype"),
    "SAGEConv": Entry(lambda: dglnn.SAGEConv(W, W, "pool"), "g x w"),
    "SAGEConv, LSTM": Entry(lambda: dglnn.SAGEConv(W, W, "lstm"), "g x", "reducer"),
    "SGConv": Entry(lambda: dglnn.SGConv(W, W, 2), "g x w"),
    "TAGConv": Entry(lambda: dglnn.TAGConv(W, W), "g x w"),
    "AvgPooling": Entry(dglnn.AvgPooling, "g x"),
    "GlobalAttentionPooling": Entry(lambda: dglnn.GlobalAttentionPooling(mlp(W, 1), mlp(W, W)), "g x"),
    "MaxPooling": Entry(dglnn.MaxPooling, "g x"),
    "Set2Set": Entry(lambda: dglnn.Set2Set(W, 2, 1), "g x"),
    "SetTransformerDecoder": Entry(lambda: dglnn.SetTransformerDecoder(W, 2, 4, 8, 1, 2), "g x", keeps_edges=True),
    "SetTransformerEncoder": Entry(lambda: dglnn.SetTransformerEncoder(W, 2, 4, 8), "g x", "no message"),
    "SortPooling": Entry(lambda: dglnn.SortPooling(3), "g x", "no message"),
    "SumPooling": Entry(dglnn.SumPooling, "g x"),
    "WeightAndSum": Entry(lambda: dglnn.WeightAndSum(W), "g x"),
}


class _Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.conv = pyg.TopKPooling(W), pyg.GraphConv(W, W)

    def forward(self, x, index, batch):
        return self.conv(*self.pool(x, index, None, batch)[:2])


_AGGREGATORS = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"], torch.tensor([1, 4, 9, 3])

PYG = {
    "AGNNConv": Entry(pyg.AGNNConv, "x index"),
    "AntiSymmetricConv": Entry(lambda: pyg.AntiSymmetricConv(W), "x index"),
    "APPNP": Entry(lambda: pyg.APPNP(3, 0.1), "x index"),
    "ARMAConv": Entry(lambda: pyg.ARMAConv(W, W, num_stacks=2, num_layers=2), "x index"),
    "CGConv": Entry(lambda: pyg.CGConv(W, EDGE_WIDTH), "x index e"),
    "ChebConv": Entry(lambda: pyg.ChebConv(W, W, 3), "x index"),
    "ClusterGCNConv": Entry(lambda: pyg.ClusterGCNConv(W, W, 0.3), "x index"),
    "DirGNNConv": Entry(lambda: pyg.DirGNNConv(pyg.SAGEConv(W, W)), "x index"),
    "EdgeConv": Entry(lambda: pyg.EdgeConv(mlp(2 * W, W)), "x index"),
    "EGConv": Entry(lambda: pyg.EGConv(W, W, ["symnorm", "max", "mean"], 4), "x index"),
    "FAConv": Entry(lambda: pyg.FAConv(W), "x x0 index"),
    "FeaStConv": Entry(lambda: pyg.FeaStConv(W, W, 3), "x index"),
    "FiLMConv": Entry(lambda: pyg.FiLMConv(W, W, TYPES), "x index etype"),
    "GATConv": Entry(lambda: pyg.GATConv(W, 8, 3), "x index"),
    "GATConv, edge features": Entry(lambda: pyg.GATConv(W, 8, 3, edge_dim=EDGE_WIDTH), "x index e"),
    "GatedGraphConv": Entry(lambda: pyg.GatedGraphConv(W, 2), "x index"),
    "GATv2Conv": Entry(lambda: pyg.GATv2Conv(W, 8, 3), "x index"),
    "GCN2Conv": Entry(lambda: pyg.GCN2Conv(W, 0.1, 0.5, 1), "x x0 index"),
    "GCNConv": Entry(lambda: pyg.GCNConv(W, W), "x index"),
    "GCNConv, edge weights": Entry(lambda: pyg.GCNConv(W, W, improved=True), "x index w"),
    "GENConv": Entry(lambda: pyg.GENConv(W, W, learn_t=True, norm="layer"), "x index wide"),
    "GeneralConv": Entry(lambda: pyg.GeneralConv(W, W, EDGE_WIDTH, heads=2, attention=True), "x index e"),
    "GINConv": Entry(lambda: pyg.GINConv(mlp(W, W), train_eps=True), "x index"),
    "GINEConv": Entry(lambda: pyg.GINEConv(mlp(W, W), edge_dim=W), "x index wide"),
    "GMMConv": Entry(lambda: pyg.GMMConv(W, W, EDGE_WIDTH, 3), "x index e"),
    "GraphConv": Entry(lambda: pyg.GraphConv(W, W), "x index w"),
    "HypergraphConv": Entry(lambda: pyg.HypergraphConv(W, W), "x index"),
    "LEConv": Entry(lambda: pyg.LEConv(W, W), "x index w"),
    "LGConv": Entry(pyg.LGConv, "x index"),
    "MFConv": Entry(lambda: pyg.MFConv(W, W, 4), "x index"),
    "MixHopConv": Entry(lambda: pyg.MixHopConv(W, W), "x index"),
    "NNConv": Entry(lambda: pyg.NNConv(W, W, mlp(EDGE_WIDTH, W * W), "mean"), "x index e"),
    "PDNConv": Entry(lambda: pyg.PDNConv(W, W, EDGE_WIDTH, 8), "x index e"),
    "PNAConv": Entry(lambda: pyg.PNAConv(W, W, *_AGGREGATORS, EDGE_WIDTH, towers=2), "x index e"),
    "PointGNNConv": Entry(lambda: pyg.PointGNNConv(mlp(W, 3), mlp(W + 3, W), mlp(W, W)), "x pos index"),
    "PointNetConv": Entry(lambda: pyg.PointNetConv(mlp(W + 3, W), mlp(W, W)), "x pos index"),
    "PointTransformerConv": Entry(lambda: pyg.PointTransformerConv(W, W, mlp(3, W), mlp(W, W)), "x pos index"),
    "PPFConv": Entry(lambda: pyg.PPFConv(mlp(W + 4, W)), "x pos pos index"),
    "ResGatedGraphConv": Entry(lambda: pyg.ResGatedGraphConv(W, W), "x index"),
    "RGCNConv": Entry(lambda: pyg.RGCNConv(W, W, TYPES, num_bases=2), "x index etype"),
    "SAGEConv": Entry(lambda: pyg.SAGEConv(W, W, ["mean", "max"]), "x index"),
    "SGConv": Entry(lambda: pyg.SGConv(W, W, 2), "x index"),
    "SignedConv": Entry(lambda: pyg.SignedConv(W, W, first_aggr=True), "x index index"),
    "SimpleConv": Entry(lambda: pyg.SimpleConv("mean", "self_loop"), "x index w"),
    "SSGConv": Entry(lambda: pyg.SSGConv(W, W, 0.1, 2), "x index"),
    "TAGConv": Entry(lambda: pyg.TAGConv(W, W, 2), "x index"),
    "TransformerConv": Entry(lambda: pyg.TransformerConv(W, 8, 3, beta=True, edge_dim=W), "x index wide"),
    "WLConvContinuous": Entry(pyg.WLConvContinuous, "x index w"),
    "AttentionalAggregation": Entry(lambda: pyg.aggr.AttentionalAggregation(mlp(W, 1)), "x batch"),
    "DeepSetsAggregation": Entry(lambda: pyg.aggr.DeepSetsAggregation(mlp(W, W), mlp(W, W)), "x batch"),
    "MultiAggregation": Entry(lambda: pyg.aggr.MultiAggregation(["sum", "max", "std"]), "x batch"),
    "PowerMeanAggregation": Entry(lambda: pyg.aggr.PowerMeanAggregation(1.5, learn=True), "x batch"),
    "Set2Set": Entry(lambda: pyg.aggr.Set2Set(W, 2), "x batch"),
    "SoftmaxAggregation": Entry(lambda: pyg.aggr.SoftmaxAggregation(learn=True), "x batch"),
    **{
        f"{name}Aggregation": Entry(getattr(pyg.aggr, f"{name}Aggregation"), "x batch")
        for name in ("Max", "Mean", "Min", "Std", "Sum", "Var", "VariancePreserving")
    },
    **{name: Entry(partial(getattr(pyg, name), W), "x batch") for name in ("GraphNorm", "InstanceNorm", "LayerNorm")},
    **{name: Entry(getattr(pyg, name), "x batch") for name in ("MeanSubtractionNorm", "PairNorm")},
    "GraphSizeNorm": Entry(pyg.GraphSizeNorm, "x batch", fallback="no message"),
    "SAGPooling": Entry(lambda: pyg.SAGPooling(W), "x index None batch"),
    "TopKPooling, then GraphConv": Entry(_Pooled, "x index batch"),
    **{
        name: Entry(partial(Plain, lambda self, *args, name=name: getattr(pyg, name)(*args)), "x batch")
        for name in ("global_add_pool", "global_max_pool", "global_mean_pool")
    },
}
LIBRARIES = {"DGL": DGL, "PyG": PYG}


def _sparse(layout):
    def change(given, names):
        edges = next((name for name in ("w", "e", "wide", "etype") if name in names), None)
        values = given[edges].detach() if edges else torch.ones(given["index"].shape[1], dtype=torch.float64)
        size = (len(given["x"]),) * 2 + values.shape[1:]
        matrix = torch.sparse_coo_tensor(given["index"].flip(0), values, size).coalesce()
        return {"index": matrix.to_sparse(layout=layout), edges: None}

    return change


def _wrapped(order):
    def change(given, names):
        index = EdgeIndex(given["index"], sparse_size=(len(given["x"]),) * 2)
        return {"index": index.sort_by(order)[0] if order else index}

    return change


def _bipartite(given, names):
    count = len(given["x"]) // 2
    index = torch.stack([given["index"][0], given["index"][1] % count])
    return {"index": index} | {name: (given[name], randn(count, given[name].shape[1])) for name in ("x", "pos")}


def _sparse_tensor(given, names):
    matrix = _sparse(torch.sparse_coo)(given, names)
    return matrix | {"index": SparseTensor.from_torch_sparse_coo_tensor(matrix["index"])}


FORMS = {
    "COO": ("index", _sparse(torch.sparse_coo)),
    "CSR": ("index", _sparse(torch.sparse_csr)),
    "CSC": ("index", _sparse(torch.sparse_csc)),
    "SparseTensor": ("index", _sparse_tensor),
    "EdgeIndex": ("index", _wrapped(None)),
    "sorted EdgeIndex": ("index", _wrapped("col")),
    "bipartite": ("index", _bipartite),
    "Index": ("batch", lambda given, names: {"batch": Index(given["batch"], dim_size=3, is_sorted=True)}),
    "ptr": ("batch", lambda given, names: {"batch": None, "ptr": index2ptr(given["batch"])}),
}
"""PyG's other ways of giving the same input: the argument that each replaces, and what it changes."""


def in_form(entry, form):
    given, names = world(), entry.arguments.split()
    given |= FORMS[form][1](given, names)
    return [given[name] for name in names + ["ptr"] * (form == "ptr")]


def status(entry, report):
    """The cells of a layer's row in the support table."""
    if report.fallbacks:
        return "no", re.sub(r"\s+", " ", report.fallbacks[0].reason)
    if not report.kernels:
        return "nothing to compile", "it passes no message along edges"
    return "yes", "backward keeps an edge value as wide as the features" * entry.keeps_edges


def row(name, entry, report):
    return f"| {name} | {' | '.join(status(entry, report))} |"


PAGE = ROOT / "docs" / "support.md"

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    introduction = """
        # Supported layers

        Each layer here is tested against eager, outputs and gradients, in float64. The compiler knows none of them by
        name, so a layer of your own gains in the same way. `python tests/catalogue.py` writes their tables.

        PyG's layers are also tested in the other forms of input that they take: COO, CSR and CSC matrices, `EdgeIndex`,
        `Index`, `ptr`, bipartite features, and `SparseTensor` where torch_sparse is installed.
    """
    lines = [inspect.cleandoc(introduction)]
    for library, entries in LIBRARIES.items():
        lines += ["", f"## {library}", "", "| Layer | Compiled | Why not, or a remark |", "|---|---|---|"]
        for name, entry in entries.items():
            lines.append(row(name, entry, gnnopt.explain(entry.build().double(), *arguments(entry))))
    lines += ["", "".join(PAGE.read_text().partition("## Spellings")[1:])]
    PAGE.write_text("\n".join(lines))
