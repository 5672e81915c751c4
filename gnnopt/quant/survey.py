"""A node classifier's accuracy, time and size at several bit widths."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gnnopt.memory import check_size
from gnnopt.profiling.measure import median_seconds
from gnnopt.quant.module import quantize
from gnnopt.runtime.module import compile

_ARRAYS = ("feat", "label", "train_mask", "test_mask")


class Task(NamedTuple):
    features: Tensor
    labels: Tensor
    train: Tensor
    test: Tensor

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


class Row(NamedTuple):
    bits: int
    score: float
    seconds: float
    bytes: int


def read_task(path: Path) -> Task | None:
    """The features and labels in an .npz archive, if it has them. Without masks, a seeded half is for training."""
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path, allow_pickle=False) as archive:
        check_size(sum(member.file_size for member in archive.zip.infolist()), f"unpacked, {path}")
        arrays = {name: torch.from_numpy(archive[name]) for name in _ARRAYS if name in archive}
    if "feat" not in arrays or "label" not in arrays:
        return None
    features, labels = arrays["feat"].float(), arrays["label"].long()
    half = torch.rand(len(labels), generator=torch.Generator().manual_seed(0)) < 0.5
    train = arrays.get("train_mask", half).bool()
    task = Task(features, labels, train, arrays.get("test_mask", ~train).bool())
    if features.dim() != 2 or any(x.shape != features.shape[:1] for x in task[1:]) or not task.test.any():
        raise ValueError(
            f"{path}: feat, label and the masks need a row for each node, and some node must be for testing"
        )
    return task


def train(model: nn.Module, args: Sequence[Any], task: Task, epochs: int) -> None:
    compiled, optimiser = compile(model).train(), torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimiser.zero_grad()
        F.cross_entropy(compiled(*args).cpu()[task.train], task.labels[task.train]).backward()
        optimiser.step()


@torch.no_grad()
def survey(
    model: nn.Module,
    args: tuple[Any, ...],
    task: Task | None,
    widths: Sequence[int],
    steps: int,
    progress: Callable[[str], object],
) -> list[Row]:
    """Without a task, the score is agreement with the full-precision model."""
    modules: dict[int, nn.Module] = {32: compile(model).eval()}
    logits = modules[32](*args)
    labels, counted = (task.labels, task.test) if task else (logits.argmax(1).cpu(), slice(None))

    def loss(student: nn.Module) -> Tensor:
        return F.cross_entropy(student.eval()(*args), (4 * logits).softmax(1))

    for bits in widths:
        progress(f"Quantising to {bits} bits")
        modules[bits] = quantize(model, args, bits=bits, loss=loss if steps else None, steps=steps)
    scores = [float((module(*args).argmax(1).cpu() == labels)[counted].float().mean()) for module in modules.values()]
    progress("Timing")
    times = median_seconds([lambda module=module: [module(*args).cpu()] for module in modules.values()], 3, 0.1)
    sizes = [sum(x.nbytes for x in module.state_dict().values()) for module in modules.values()]
    return [Row(*cells) for cells in zip(modules, scores, times, sizes, strict=True)]
