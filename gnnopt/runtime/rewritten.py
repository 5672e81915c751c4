"""Modules that compute a rewritten program of a model, such as a quantised one."""

from abc import ABC, abstractmethod

from torch import nn

from gnnopt.runtime.compiler import Compiler


class Rewritten(nn.Module, ABC):
    model: nn.Module
    """Only `_compiler` can run it."""

    @property
    @abstractmethod
    def _compiler(self) -> Compiler: ...
