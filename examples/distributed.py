"""Neighbour-sampled training on several processes: torchrun --nproc-per-node 2 examples/distributed.py

Each rank takes its share of every batch. Sampling is seeded by share, so one process alone, which takes all the shares
in turn, arrives at the same weights.
"""

import argparse
import importlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gnnopt

dgl = gnnopt.import_dgl()
dglnn = importlib.import_module("dgl.nn")

CLASSES, FEATURES, NODES, SHARE = 4, 32, 4000, 128


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = dglnn.GATConv(FEATURES, 8, 4), dglnn.SAGEConv(32, CLASSES, "mean")

    def forward(self, blocks: list[Any], x: Tensor) -> Tensor:
        return self.second(blocks[1], F.elu(self.first(blocks[0], x).flatten(1)))


def communities() -> tuple[Any, Tensor, Tensor]:
    """A graph whose edges mostly stay within a class, and noisy features."""
    labels = torch.arange(NODES) % CLASSES
    dst = torch.randint(NODES, (20 * NODES,))
    src = (dst + torch.randint(NODES // CLASSES, dst.shape) * CLASSES + (torch.rand(dst.shape) < 0.2)) % NODES
    x = torch.randn(CLASSES, FEATURES)[labels] + 4 * torch.randn(NODES, FEATURES)
    return dgl.graph((src, dst), num_nodes=NODES).add_self_loop(), x, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--shares", type=int, default=2, help="parts of a batch; a multiple of the processes")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--save", type=Path, help="write the final weights here")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.shares % ranks:
        parser.error(f"--shares must be a multiple of the {ranks} processes")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # DGL's sampler repeats only on a fixed number of threads.
    (graph, x, labels), network = communities(), Network()
    model: nn.Module = network if options.eager else gnnopt.compile(network, strict=True)
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimiser, sampler = torch.optim.SGD(model.parameters(), 0.1), dgl.dataloading.NeighborSampler([10, 10])
    for step in range(options.steps):
        shares = torch.randperm(NODES)[: options.shares * SHARE].split(SHARE)
        optimiser.zero_grad()
        for share in range(rank, options.shares, ranks):
            dgl.seed(step * options.shares + share)
            inputs, outputs, blocks = sampler.sample_blocks(graph, shares[share])
            loss = F.cross_entropy(model(blocks, x[inputs]), labels[outputs])
            (loss * ranks / options.shares).backward()
        optimiser.step()
        if rank == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    if rank == 0 and options.save:
        torch.save(network.state_dict(), options.save)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
