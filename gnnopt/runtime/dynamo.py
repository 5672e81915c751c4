"""`torch.compile(model, backend="gnnopt")`, which torch finds through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from gnnopt.runtime.module import compile


class _Fragment(nn.Module):
    """Holds a traced graph as a function, so that guards do not look inside it."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__()
        self._run = lambda *args: traced(*args)

    def forward(self, *args: Any) -> Any:
        return self._run(*args)


def backend(traced: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return compile(_Fragment(traced))
