"""Full-graph training with the graph split among processes: torchrun --nproc-per-node 2 examples/sharded.py

A small mesh network learns one step of diffusion on a grid. Without torchrun it trains eagerly on the whole graph, and
arrives at the same weights.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gnnopt

WIDTH = 16


class Network(nn.Module):
    """Nothing in it knows of ranks."""

    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.messages = nn.ModuleList(nn.Linear(2 * WIDTH + 1, WIDTH) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(depth))

    def forward(self, heat: Tensor, edge_index: Tensor, conductance: Tensor) -> Tensor:
        (src, dst), h = edge_index, self.first(heat)
        for message, norm in zip(self.messages, self.norms, strict=True):
            sent = message(torch.cat([h[src], h[dst], conductance], 1)).tanh()
            h = h + norm(torch.zeros_like(h).index_add(0, dst, sent))
        return self.last(h)


def grid(side: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The network's arguments, and the heat that then flows into each node."""
    ids = torch.arange(side * side).view(side, side)
    pairs = torch.cat([torch.stack([x[:-1].flatten(), x[1:].flatten()]) for x in (ids, ids.T)], 1)
    src, dst = index = torch.cat([pairs, pairs.flip(0)], 1)
    heat, conductance = torch.randn(side * side, 1), torch.rand(len(src), 1)
    return heat, index, conductance, torch.zeros_like(heat).index_add(0, dst, conductance * (heat[src] - heat[dst]))


def train(steps: int, side: int, *, is_sharded: bool) -> nn.Module:
    torch.manual_seed(0)
    (heat, index, conductance, flow), network = grid(side), Network()
    model: nn.Module = network
    nodes, ranks = len(heat), 1
    if is_sharded:
        shard, ranks = gnnopt.shard(index, num_nodes=nodes), dist.get_world_size()
        heat, index, conductance, flow = heat[shard.nodes], shard.graph, conductance[shard.edges], flow[shard.nodes]
        model = nn.parallel.DistributedDataParallel(gnnopt.compile(network))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimiser.zero_grad()
        loss = (model(heat, index, conductance) - flow).square().sum() / nodes
        # The ranks' losses add up to the whole graph's, and DDP averages their gradients.
        (loss * ranks).backward()
        optimiser.step()
        if is_sharded:
            dist.all_reduce(loss := loss.detach())
        if step % 10 == 0 and not (is_sharded and dist.get_rank()):
            print(f"step {step}: loss {loss.item():.3f}")
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--side", type=int, default=200, help="of the grid")
    parser.add_argument("--save", type=Path, help="write the final weights here")
    options, is_sharded = parser.parse_args(), "RANK" in os.environ
    if is_sharded:
        dist.init_process_group("gloo")
    network = train(options.steps, options.side, is_sharded=is_sharded)
    if options.save and not (is_sharded and dist.get_rank()):
        torch.save(network.state_dict(), options.save)
    if is_sharded:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
