"""An ordinary PyG script, which knows nothing of gnnopt: gnnopt run examples/train_pyg.py

It finds each node's community in a generated graph. docs/tutorial.md starts from it.
"""

import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv

CLASSES, FEATURES = 4, 16


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GATConv(FEATURES, 8, heads=4), GATConv(32, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def communities(nodes: int = 4000) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy features, edges within each community, and labels."""
    labels = torch.arange(nodes) % CLASSES
    dst = torch.randint(nodes, (10 * nodes,))
    src = torch.randint(nodes // CLASSES, dst.shape) * CLASSES + labels[dst]
    return torch.randn(nodes, FEATURES) + torch.eye(FEATURES)[labels], torch.stack([src, dst]), labels


def train(model: nn.Module, x: Tensor, edge_index: Tensor, labels: Tensor) -> float:
    """On the first half of the nodes. Returns the accuracy on the other."""
    optimiser, half = torch.optim.Adam(model.parameters(), lr=0.02), len(x) // 2
    for _ in range(30):
        optimiser.zero_grad()
        scores = model(x, edge_index)
        nn.functional.cross_entropy(scores[:half], labels[:half]).backward()
        optimiser.step()
    return (scores.argmax(1) == labels)[half:].float().mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"accuracy {train(Net(), *communities()):.2f}")
