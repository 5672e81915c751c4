"""Runs another package's calculator, and stands between it and the torch modules that it holds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import all_changes
from ase.stress import full_3x3_to_voigt_6_stress
from torch import Tensor, nn

from gnnopt.ase.adapter import leaves, replaced
from gnnopt.deploy.potential import RESULTS
from gnnopt.runtime.proxies import original


class Seen(NamedTuple):
    """One calculation."""

    atoms: Atoms
    module: nn.Module
    template: Any
    """The `args` and `kwargs`, as they were before the module changed them."""
    default_dtype: torch.dtype
    returned: Any = None
    results: Any = None


class NoDirectCall(Exception):
    """The argument says why the package's own code must make every call."""


class _Stop(BaseException):
    pass


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """As a package sets it round the call to its module."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Inside, the compiler can see that nobody will take the weights' gradients."""
    with contextlib.ExitStack() as undoing:
        for weight in (x for x in module.parameters() if x.requires_grad):
            undoing.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


class Package:
    def __init__(self, calculator: Any) -> None:
        self.calculator = calculator
        held = (original(x) for _, x in leaves(vars(calculator)) if isinstance(x, nn.Module))
        self.modules: list[nn.Module] = list({id(x): x for x in held}.values())
        if not self.modules:
            raise ValueError(f"this {type(calculator).__name__} holds no torch module, so there is nothing to compile")

    @contextlib.contextmanager
    def _calling(self, forwards: Sequence[Callable[..., Any]]) -> Iterator[None]:
        """An attribute of the module itself also catches the calls that its other methods make."""
        with contextlib.ExitStack() as undoing:
            for names, forward in zip(map(vars, self.modules), forwards, strict=True):
                undoing.callback(names.update, {"forward": names["forward"]} if "forward" in names else {})
                undoing.callback(names.pop, "forward")
                names["forward"] = forward
            yield

    def calculate(
        self, atoms: Atoms, forwards: Sequence[Callable[..., Any]], properties: Sequence[str] | None = None
    ) -> dict[str, Any]:
        calculator, atoms = self.calculator, atoms.copy()
        if properties is None:
            properties = [x for x in RESULTS if x in calculator.implemented_properties]
            properties = [x for x in properties if x != "stress" or atoms.cell.rank == 3]
        atoms.calc, calculator.results = calculator, {}
        try:
            with self._calling(forwards):
                calculator.calculate(atoms, list(properties), all_changes)
            results = dict(calculator.results)
        finally:
            calculator.atoms, calculator.results = None, {}
        if np.shape(results.get("stress", ())) == (3, 3):
            results["stress"] = full_3x3_to_voigt_6_stress(results["stress"])
        return results

    def watch(self, atoms: Atoms, *, runs: bool = True) -> Seen:
        """An eager calculation. Unless it `runs`, it ends where the module is called."""
        calls: list[Seen] = []

        def watched(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tensors = [(path, x) for path, x in leaves((args, kwargs)) if isinstance(x, Tensor)]
            copies = [(path, x.detach().clone().requires_grad_(x.requires_grad)) for path, x in tensors]
            seen = Seen(atoms, module, replaced((args, kwargs), copies), torch.get_default_dtype())
            calls.append(seen._replace(returned=forward(*args, **kwargs)) if runs else seen)
            if not runs:
                raise _Stop
            return calls[-1].returned

        results = None
        # TorchScript would spend longer optimising than these few calls take.
        with contextlib.suppress(_Stop), torch.jit.optimized_execution(False):
            results = self.calculate(atoms, [partial(watched, x, x.forward) for x in self.modules])
        if len(calls) != 1:
            raise NoDirectCall(f"it calls its modules {len(calls)} times for one result")
        return calls[0]._replace(results=results)
