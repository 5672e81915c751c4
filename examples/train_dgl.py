"""An ordinary DGL script, which knows nothing of gnnopt: gnnopt run examples/train_dgl.py

It finds each node's community in a generated graph. Its model has a break, which docs/tutorial.md mends.
"""

import dgl
import torch
from dgl.nn import GATConv
from torch import Tensor, nn

CLASSES, FEATURES = 4, 16


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GATConv(FEATURES, 8, num_heads=4), GATConv(32, CLASSES, num_heads=1)

    def forward(self, graph: dgl.DGLGraph, x: Tensor) -> Tensor:
        h = self.first(graph, x).flatten(1).relu()
        h = h / h.detach().numpy().max()
        return self.second(graph, h).flatten(1)


def communities(nodes: int = 4000) -> tuple[dgl.DGLGraph, Tensor, Tensor]:
    """Edges within each community, noisy features, and labels."""
    labels = torch.arange(nodes) % CLASSES
    dst = torch.randint(nodes, (10 * nodes,))
    src = torch.randint(nodes // CLASSES, dst.shape) * CLASSES + labels[dst]
    graph = dgl.graph((src, dst), num_nodes=nodes).add_self_loop()
    return graph, torch.randn(nodes, FEATURES) + torch.eye(FEATURES)[labels], labels


def train(model: nn.Module, graph: dgl.DGLGraph, x: Tensor, labels: Tensor) -> float:
    """On the first half of the nodes. Returns the accuracy on the other."""
    optimiser, half = torch.optim.Adam(model.parameters(), lr=0.02), len(x) // 2
    for _ in range(30):
        optimiser.zero_grad()
        scores = model(graph, x)
        nn.functional.cross_entropy(scores[:half], labels[:half]).backward()
        optimiser.step()
    return (scores.argmax(1) == labels)[half:].float().mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"accuracy {train(Net(), *communities()):.2f}")
