"""The tensor work of one plan, as capture leaves it for the passes."""

from dataclasses import dataclass

from gnnopt.capture.problems import Problem
from gnnopt.ir.program import Program
from gnnopt.ir.recipe import Source


@dataclass
class Trace:
    program: Program
    edge_counts: list[Source]
    """Of each graph that the program uses."""
    uncompiled: list[Problem]
    """Any message passing that no kernel will do."""
    exact: bool
    """Whether it holds for one set of sizes only, because some are too small to stand for others."""
    strides_show: bool
    """Whether inputs with other strides would give other numbers."""
