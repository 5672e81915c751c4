"""Test accuracy of GCN and GAT on Cora, compiled beside eager: python benchmarks/cora.py DATA_DIR"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gnnopt
from gnnopt import models


class Recipe(NamedTuple):
    build: Callable[[int, int], nn.Module]
    learning_rate: float
    published: float


RECIPES = {
    "GCN": Recipe(lambda features, classes: models.GCN(features, 16, classes), 0.01, 81.5),
    "GAT": Recipe(lambda features, classes: models.GAT(features, 64, classes), 0.005, 83.0),
}


def accuracy(recipe: Recipe, data: Any, seed: int, epochs: int, compiled: bool) -> float:
    """Test accuracy, in percent, at the epoch of lowest validation loss."""
    torch.manual_seed(seed)
    graph = gnnopt.import_dgl().graph((data["src"], data["dst"])).add_self_loop()
    x, labels = F.normalize(torch.tensor(data["feat"]).float(), p=1), torch.tensor(data["label"]).long()
    train, validation, test = (torch.tensor(data[f"{name}_mask"]) for name in ("train", "val", "test"))
    model = recipe.build(x.shape[1], int(labels.max()) + 1)
    model = gnnopt.compile(model, strict=True) if compiled else model
    optimiser = torch.optim.Adam(model.parameters(), recipe.learning_rate, weight_decay=5e-4)
    history = []
    for _ in range(epochs):
        optimiser.zero_grad()
        F.cross_entropy(model.train()(graph, x)[train], labels[train]).backward()
        optimiser.step()
        with torch.no_grad():
            logits = model.eval()(graph, x)
        right = (logits.argmax(1) == labels)[test]
        history.append((float(F.cross_entropy(logits[validation], labels[validation])), float(right.float().mean())))
    return 100 * min(history)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=300)
    options = parser.parse_args()
    if not (path := options.data / "cora.npz").is_file():
        parser.error(f"no such graph: {path}")
    data = np.load(path)
    print("| Model | Eager | Compiled | Difference (target: within 1) | Published |\n" + "|---" * 5 + "|")
    for name, recipe in RECIPES.items():
        runs = [
            [accuracy(recipe, data, s, options.epochs, flag) for s in range(options.seeds)] for flag in (False, True)
        ]
        cells = [f"{statistics.mean(run):.1f} ± {statistics.pstdev(run):.1f}" for run in runs]
        difference = statistics.mean(runs[1]) - statistics.mean(runs[0])
        print(f"| {name} | {' | '.join(cells)} | {difference:+.1f} | {recipe.published} |", flush=True)


if __name__ == "__main__":
    main()
