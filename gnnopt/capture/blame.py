"""Finds the function to leave to Python when capture runs out of budget. The code round it stays compiled."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from gnnopt.capture.interpreter.frames import Frame
from gnnopt.capture.interpreter.reads import looked_at
from gnnopt.capture.location import interpreted_line
from gnnopt.capture.problems import OverBudget, Problem
from gnnopt.capture.tracer import Tracer

REPEATS = OverBudget(
    "it repeats more small steps than capturing them could repay",
    cure="To compile it whole, write its loop as tensor operators, or move the loop outside.",
)
LOADER = OverBudget("it loops over a loader", cure="")
"""It would be captured anew for each number of batches."""
TRAINS = OverBudget("it is a training loop", cure="")
OPTIMISES = Problem("an optimiser runs as torch has it")


def frame_with_the_loop(tracer: Tracer) -> Frame:
    """The innermost that has done most of the work which brought nothing new."""
    frames = (x for x in reversed(tracer.frames) if x.site and tracer.budget.is_mostly_since(x.first_work))
    return next((x for x in frames if not x.globals.get("__name__", "").startswith("torch.nn")), tracer.frames[0])


def blamed(tracer: Tracer, frame: Frame, problem: OverBudget) -> tuple[Frame, OverBudget]:
    """A library is left to Python from where it was entered."""
    frames, place = tracer.frames, tracer.frames.index(frame)
    while place and frames[place - 1].site and tracer.is_library(frames[place - 1]):
        place -= 1
    return frames[place], problem.at(interpreted_line(frames[: place + 1], tracer.outer_line))


def is_batch(tracer: Tracer, item: Any) -> bool:
    """Whether a loop's item is data, and not a number or a layer."""
    kind = type(item := looked_at(item))
    if kind in (tuple, list):
        return any(is_batch(tracer, x) for x in item)
    return not tracer.is_atom(kind) and not issubclass(kind, nn.Module)


def is_optimisers(names: dict[str, Any], first: Any) -> bool:
    """Whether a function with these globals and this first argument is one of torch's methods of an optimiser."""
    kind = type(looked_at(first))
    return issubclass(kind, Optimizer) and (names.get("__name__") or "").startswith("torch.")
