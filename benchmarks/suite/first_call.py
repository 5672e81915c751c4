"""Prints the seconds from `gnnopt.compile` to the end of the first step: python first_call.py NETWORK MODE"""

import sys
import time

import torch

import gnnopt

dgl = gnnopt.import_dgl()

from gnnopt import models  # noqa: E402

if __name__ == "__main__":
    is_training = sys.argv[2] == "training"
    graph, x = dgl.rand_graph(20_000, 200_000).add_self_loop(), torch.randn(20_000, 128)
    model = getattr(models, sys.argv[1])(128, 64, 10).train(is_training)
    if is_training:
        # As in any training script. This imports torch._dynamo, which the first call must otherwise import itself.
        torch.optim.Adam(model.parameters())
    start = time.perf_counter()
    with torch.set_grad_enabled(is_training):
        output = gnnopt.compile(model, strict=True)(graph, x)
    if is_training:
        output.sum().backward()
    print(time.perf_counter() - start)
