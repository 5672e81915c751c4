"""Accuracy, speed and size of quantised GCNs: python benchmarks/quantised.py DATA_DIR

DATA_DIR holds cora.npz, citeseer.npz, pubmed.npz and amazon_computers.npz. The method is in docs/quantisation.md.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gnnopt
from gnnopt import models
from gnnopt.kernels.cpu.toolchain import find_toolchain
from gnnopt.profiling.measure import median_seconds
from gnnopt.quant.cpu.integer import METHODS, CpuIntegers

dgl = gnnopt.import_dgl()
TARGETS = {8: 1.5, 4: 2.2, 2: 2.5, 1: 2.5}
ALLOWED_LOSS = {"8 bits": 0.5, "4 bits": 2, "2 bits, fine-tuned": 5}


class Classifier(models.GCN):
    """Dropout on the hidden layer only."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, 16, classes)

    def forward(self, graph: Any, x: Tensor, *edge_inputs: Tensor) -> Tensor:
        return self.second(graph, self.dropout(self.first(graph, x).relu()))


def load(path: Path) -> tuple[Any, Tensor, dict[str, Tensor]]:
    data = {name: torch.tensor(array) for name, array in np.load(path).items()}
    graph = dgl.graph((data["src"], data["dst"]), num_nodes=int(data["num_nodes"])).add_self_loop()
    return graph, data["feat"].float(), data


def accuracies(path: Path, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    graph, x, data = load(path)
    x, labels, train, test = F.normalize(x, p=1), data["label"].long(), data["train_mask"], data["test_mask"]
    model = gnnopt.compile(Classifier(x.shape[1], int(labels.max()) + 1), strict=True)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(model(graph, x)[train], labels[train]).backward()
        optimiser.step()
    logits = {"fp32": model.eval()(graph, x).detach()}

    def loss(student: nn.Module) -> Tensor:
        """Follow the full-precision model on every node. No label is needed."""
        return F.cross_entropy(student.eval()(graph, x), (4 * logits["fp32"]).softmax(1))

    quantised = {f"{bits} bits": gnnopt.quantize(model, (graph, x), bits=bits) for bits in (8, 4, 2)}
    quantised["2 bits, fine-tuned"] = gnnopt.quantize(model, (graph, x), bits=2, loss=loss, steps=50)
    logits |= {name: module(graph, x) for name, module in quantised.items()}
    logits["8 bits, edges dropped"] = quantised["8 bits"].partition(graph, x, parts=64, per_batch=4, drop_edges=True)()
    return {name: 100 * float((y.argmax(1) == labels)[test].float().mean()) for name, y in logits.items()}


def accuracy(options: argparse.Namespace) -> None:
    for dataset in ("cora", "citeseer", "pubmed"):
        runs = defaultdict(list)
        for seed in range(options.seeds):
            for name, score in accuracies(options.data / f"{dataset}.npz", seed).items():
                runs[name].append(score)
        means = {name: statistics.mean(scores) for name, scores in runs.items()}
        if dataset == "cora":
            print(f"| Test accuracy, % | {' | '.join(means)} |\n" + "|---" * (len(means) + 1) + "|")
        cells = [
            f"{x:.1f}{' (missed)' * (means['fp32'] - x > ALLOWED_LOSS.get(name, 100))}" for name, x in means.items()
        ]
        print(f"| {dataset} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def speed(options: argparse.Namespace) -> None:
    graph, x, _ = load(options.data / "amazon_computers.npz")
    x, model = torch.randn_like(x) if options.dense else x, models.GCN(767, 256, 10).eval()
    quantised = {bits: gnnopt.quantize(model, (graph, x), bits=bits) for bits in TARGETS}
    for module in quantised.values():
        module._integers = CpuIntegers(find_toolchain(), options.methods)
    steps: list[Any] = [
        lambda m=m: m(graph, x) for m in (model, gnnopt.compile(model, strict=True), *quantised.values())
    ]
    for step in steps:
        step()
    eager, own, *times = median_seconds(steps, 20, 0.1)
    print(f"\nGCN 767-256-10 on amazon_computers: eager DGL {1000 * eager:.1f} ms, gnnopt fp32 {1000 * own:.1f} ms\n")
    print("| Bits | ms | Over eager | Over own fp32 (target) | Weights | Features |\n" + "|---" * 6 + "|")
    full = sum(y.nbytes for y in model.parameters() if y.dim() == 2)
    for (bits, module), time in zip(quantised.items(), times, strict=True):
        weights = sum(y.nbytes for name, y in module.state_dict().items() if name.startswith("matrices."))
        sizes = weights / full, module.partition(graph, x, parts=1).feature_bytes / x.nbytes
        over = " | ".join(f"{size * 32 / bits - 1:+.0%}" for size in sizes)
        print(f"| {bits} | {1000 * time:.1f} | {eager / time:.1f}x | {own / time:.2f}x ({TARGETS[bits]}x) | {over} |")
    print("\nSizes, with their scales, are relative to bits/32 of fp32; the target is within 15%.")


PARTS = {"accuracy": accuracy, "speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS, help="That products may use.")
    parser.add_argument("--dense", action="store_true", help="Time Gaussian features, which have no zeros to skip.")
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # Weight decay drives unused weights to numbers that a CPU is very slow on.
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
