"""The benchmark layers in dense float64 arithmetic on incidence matrices, sharing no code with DGL or gnnopt."""

import torch
import torch.nn.functional as F


class Dense:
    def __init__(self, graph):
        self.src, self.dst = (F.one_hot(ids.long(), graph.num_nodes()).double() for ids in graph.edges())

    def at_src(self, x):
        return torch.einsum("en,n...->e...", self.src, x)

    def at_dst(self, x):
        return torch.einsum("en,n...->e...", self.dst, x)

    def total(self, e):
        return torch.einsum("en,e...->n...", self.dst, e)

    def by_node(self, e):
        """[N, E, width], with -inf where the edge does not enter the node."""
        return torch.where(self.dst.T[:, :, None] > 0, e, -torch.inf)

    def attend(self, scores, values):
        return torch.einsum("neh,ehd->nhd", self.by_node(scores).softmax(1), self.at_src(values))


def gcn(m, g, x):
    adjacency = g.dst.T @ g.src
    return (adjacency / adjacency.sum(1, keepdim=True).sqrt() / adjacency.sum(0).sqrt()) @ x @ m.weight + m.bias


def sage(m, g, x):
    return m.fc_self(x) + m.fc_neigh(g.total(g.at_src(x)) / g.dst.sum(0)[:, None])


def gin(m, g, x):
    return m.apply_func((1 + m.eps) * x + g.total(g.at_src(x)))


def gat(m, g, x):
    z = m.fc(x).unflatten(1, (m._num_heads, -1))
    scores = (g.at_src(z) * m.attn_l + g.at_dst(z) * m.attn_r).sum(-1)
    return g.attend(F.leaky_relu(scores, 0.2), z) + m.bias.view(m._num_heads, -1)


def gatv2(m, g, x):
    left, right = (fc(x).unflatten(1, (m._num_heads, -1)) for fc in (m.fc_src, m.fc_dst))
    return g.attend((F.leaky_relu(g.at_src(left) + g.at_dst(right), 0.2) * m.attn).sum(-1), left)


def dot(m, g, x):
    z = m.fc(x).unflatten(1, (m._num_heads, -1))
    return g.attend((g.at_src(z) * g.at_dst(z)).sum(-1) / z.shape[-1] ** 0.5, z)


def edgeconv(m, g, x):
    return g.by_node(m.theta(g.at_dst(x) - g.at_src(x)) + m.phi(g.at_dst(x))).amax(1)


def gmm(m, g, x, pseudo):
    weights = torch.exp(-0.5 * ((pseudo[:, None] - m.mu) * m.inv_sigma).square().sum(-1))
    return g.total(torch.einsum("ek,ekd->ed", weights, g.at_src(m.fc(x).unflatten(1, (len(m.mu), -1))))) + m.bias
