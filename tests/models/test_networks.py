import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, dataset, dgl, randn, random_graph

import gnnopt
from gnnopt import models


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN", "GAT", "GATv2", "EdgeConvNet", "MoNet"])
def test_compiles_whole_and_matches(name):
    model, args = getattr(models, name)(10, 16, 3, dropout=0.0).double(), (random_graph(), randn(30, 10))
    assert_matches(model, *args)
    assert not gnnopt.explain(model, *args).materialised


def test_training_on_cora_follows_eager_step_by_step():
    data = dataset("cora")
    graph = dgl.graph((data["src"], data["dst"])).add_self_loop()
    x, labels = torch.tensor(data["feat"]).float(), torch.tensor(data["label"]).long()
    train, test = torch.tensor(data["train_mask"]), torch.tensor(data["test_mask"])

    def run(wrap):
        torch.manual_seed(0)
        model = wrap(models.GAT(x.shape[1], 64, 7, dropout=0.0))
        optimiser, losses = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-3), []
        for _ in range(25):
            optimiser.zero_grad()
            losses.append(F.cross_entropy(model(graph, x)[train], labels[train]))
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses), (model(graph, x).argmax(1) == labels)[test].float().mean()

    (ours, accuracy), (theirs, expected) = run(lambda model: gnnopt.compile(model, strict=True)), run(lambda m: m)
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-4)
    assert accuracy > 0.75 and abs(accuracy - expected) < 0.01
