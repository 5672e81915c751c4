"""`gnnopt.quantize` and the module that it returns."""

import copy
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.errors import CaptureError
from gnnopt.graph.kinds import is_graph
from gnnopt.graph.structure import Side, Structure
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls
from gnnopt.partition.batches import Batches, Encoding
from gnnopt.plan.terms import Call
from gnnopt.quant import rewrite, saved
from gnnopt.quant.backends import integers_for
from gnnopt.quant.codes import MAX_SUM, Codes, check_bits, column_codes, inverse, pack
from gnnopt.quant.integer_op import IntegerOp, Stages
from gnnopt.quant.simulation import Simulation, weight_ranges
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.options import Options
from gnnopt.runtime.proxies import Proxy, make_proxy, original
from gnnopt.runtime.rewritten import Rewritten
from gnnopt.switches import check_backend

aten = torch.ops.aten
_TOLERANCE = 1.25
"""A state of format 1 keeps its ranges on inputs where they leave at most so many times the error of fresh ones."""


def quantize(
    model: nn.Module,
    example_args: tuple[Any, ...],
    *,
    bits: int = 8,
    backend: str = "auto",
    loss: Callable[[nn.Module], Tensor] | None = None,
    steps: int = 100,
    learning_rate: float = 0.003,
) -> "Quantised":
    """An inference module, called like `model`, whose products and sums over edges run on integers of 1 to 8 bits.

    `model` is left as it is.

    Args:
        example_args: arguments to capture the model with. No scale is taken from them.
        backend: as for `gnnopt.compile`.
        loss: if given, a copy is first fine-tuned with rounding in the loop, for `steps` steps of Adam. The function
            takes that copy, in training mode, and returns the loss to minimise.
    """
    if not isinstance(model, nn.Module) or not isinstance(example_args, tuple):
        raise TypeError("quantize takes a torch.nn.Module and a tuple of its arguments")
    check_bits("bits", bits)
    check_backend(backend)
    model = original(model)
    model = copy.deepcopy(
        model, {id(x): x for child in model.modules() for x in pytree.tree_leaves(vars(child)) if is_graph(x)}
    )
    simulation = Simulation(bits, [])
    options = Options(strict=True, rewrite=_Rewrite(simulation, simulation.matrices, may_add=True), never_eager=True)
    simulated = make_proxy(Proxy, model, Compiler(options).call)
    with torch.no_grad():
        simulated.eval()(*(x.local_var() if is_graph(x) else x for x in example_args))
    if not simulation.matrices and not simulation.widths:
        raise ValueError("the model has no float32 product or sum over edges to quantise")
    if loss is not None:
        optimiser = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], learning_rate)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            with torch.enable_grad():
                loss(simulated.train()).backward()
            optimiser.step()
            optimiser.zero_grad()
            decay.step()
    return Quantised(model, simulation, backend)


class _Rewrite:
    """The pass, told which of a call's tensors are the quantised weights."""

    def __init__(self, runner: Any, matrices: list[tuple[Tensor, bool]], *, may_add: bool) -> None:
        self._runner, self._matrices, self._may_add = runner, matrices, may_add

    def __call__(self, program: Program, call: Call, earlier: list[Program]) -> None:
        def number(node: Node, is_transposed: bool) -> int | None:
            if node.op != "placeholder":
                return None
            tensor = info(node).source(call)
            for i, (known, transposed) in enumerate(self._matrices):
                if known is tensor:
                    return i if transposed == is_transposed else None
            kind = aten.linear.default if is_transposed else aten.matmul.default
            serves_only_this = all(
                calls(x, kind) and x.args[0] is not node and info(x).value.dim() == 2 for x in node.users
            )
            owned = self._may_add and any(tensor is x for x in call.values[0].__self__.parameters())
            if not (serves_only_this and owned and isinstance(tensor, nn.Parameter) and tensor.dim() == 2):
                return None
            self._matrices.append((tensor, is_transposed))
            return len(self._matrices) - 1

        program.floating = rewrite.quantise(program, self._runner, number, earlier)
        for node in program.graph.find_nodes(op="placeholder") if not self._may_add else ():
            if node.users and any(info(node).source(call) is x for x, _ in self._matrices):
                raise CaptureError("this call uses a quantised weight in a way that the example did not")


class _Codes(Encoding):
    """An input is quantised when the batches are made, and its bit planes travel in its place."""

    def __init__(self, module: "Quantised") -> None:
        self._module, self._integers, self._loads = module, module._integers, module._loads

    def check(self) -> None:
        if self._module._loads != self._loads:
            raise RuntimeError("a state was loaded after these batches were made; call partition again")

    def settled(self, result: Codes) -> dict[str, Tensor | None]:
        return {"ranges": result.statistics, "levels": result.levels}

    def encodes(self, target: Any) -> bool:
        return isinstance(target, IntegerOp) and target.kind == "quantise"

    def packed(self, target: IntegerOp, encoded: Codes) -> Codes:
        return encoded.laid_out("rows" if target.output == "rows" else "columns")

    def tables(self, graph: Structure, side: Side, device: torch.device) -> tuple[Any, list[Tensor]] | None:
        return self._integers.tables(graph, side, device)


class _Matrix(nn.Module):
    planes: Tensor
    ranges: Tensor

    def __init__(self, matrix: Tensor, bits: int, is_transposed: bool, names: list[str]) -> None:
        super().__init__()
        self.length, self.is_transposed, self.names = len(matrix), is_transposed, names
        if self.length * (2**bits - 1) ** 2 > MAX_SUM or self.length > 2**16:
            raise OverflowError(f"{names[0]} sums {self.length:,} products of {bits}-bit codes, which could overflow")
        ranges = weight_ranges(matrix, bits)
        self.register_buffer("planes", pack(column_codes(matrix.detach(), ranges[1], inverse(ranges[0]), bits).T, bits))
        self.register_buffer("ranges", ranges)


class _Ranges(nn.Module):
    """Of one sum over edges. They are None unless they came with a state of format 1."""

    ranges: Tensor | None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("ranges", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that was pickled whole in format 1 has its width only in its ranges."""
        super().__setstate__(state)
        if self.ranges is not None:
            self.width = self.ranges.shape[1]


class Quantised(Rewritten):
    """Its `state_dict` holds the packed weights, what stays in floating point, and `format`."""

    format: Tensor
    _loads = 0

    def __init__(self, model: nn.Module, simulation: Simulation, backend: str) -> None:
        super().__init__()
        self.bits, self._backend = simulation.bits, backend
        self.register_buffer("format", torch.tensor([saved.FORMAT, self.bits], device=simulation.device))
        self.matrices: Any = nn.ModuleList()
        for number, (weight, is_transposed) in enumerate(simulation.matrices):
            names = [name for name, x in model.named_parameters(remove_duplicate=False) if x is weight]
            self.matrices.append(_Matrix(simulation.matrix(number), self.bits, is_transposed, names))
        self.features: Any = nn.ModuleList(_Ranges(x) for _, x in sorted(simulation.widths.items()))
        self.model = model.requires_grad_(False)
        self._reset()
        self.eval()

    def _reset(self) -> None:
        """In the model, each quantised weight becomes one NaN of that shape, which only tracing sees."""
        self._stand_ins = []
        for matrix in self.matrices:
            stand_in = matrix.ranges.new_full((), torch.nan).expand(matrix.length, matrix.ranges.shape[1])
            self._stand_ins.append((stand_in.T if matrix.is_transposed else stand_in, matrix.is_transposed))
            for owner, _, name in (name.rpartition(".") for name in matrix.names):
                delattr(module := self.model.get_submodule(owner), name)
                module.register_buffer(name, self._stand_ins[-1][0], persistent=False)
        for name in ("_compiler", "_integers", "_prepared"):
            vars(self).pop(name, None)

    def _apply(self, fn: Any, recurse: bool = True) -> "Quantised":
        if fn(torch.empty(0, dtype=torch.float32)).dtype != torch.float32:
            raise TypeError("a quantised module's scales are float32, and cannot change type")
        super()._apply(fn, recurse)
        self._reset()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_compiler", "_integers", "_prepared")}

    def train(self, mode: bool = True) -> "Quantised":
        return super().train(False)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(
            Options(
                self._backend,
                True,
                rewrite=_Rewrite(self, self._stand_ins, may_add=False),
                inspect=self._refuse_eager_use,
                never_eager=True,
            )
        )

    def _refuse_eager_use(self, storages: set[int]) -> None:
        if any(storage_of(stand_in) in storages for stand_in, _ in self._stand_ins):
            raise CaptureError("a quantised weight is also used by code that cannot be captured")

    @cached_property
    def _integers(self) -> Any:
        return integers_for(self._backend, self.format.device)

    @property
    def _tables(self) -> tuple[int, list[tuple[Tensor, int, Tensor]], list[Tensor], float]:
        """What `Stages` takes. Exported files hold it."""
        stored = [x.ranges for x in self.features if x.ranges is not None]
        return self.bits, [(x.planes, x.length, x.ranges) for x in self.matrices], stored, _TOLERANCE

    @cached_property
    def _prepared(self) -> Stages:
        return Stages(self._integers, *self._tables)

    def run(self, op: IntegerOp, source: Any, **operands: Any) -> Any:
        return self._prepared.run(op, source, **operands)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._compiler.call(self.model.forward, args, kwargs)

    def partition(self, *args: Any, parts: int, per_batch: int = 1, drop_edges: bool = False) -> Batches:
        """Cut this call into batches of `per_batch` METIS parts, each packed for one transfer to the model's device.

        A batch takes with it all that its nodes depend on. With `drop_edges` it leaves out the edges to other batches
        instead, which is smaller but changes the results.
        """
        return Batches(self._compiler, self.model, args, _Codes(self), parts, per_batch, drop_edges)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        # Some modules save their weight whatever it is.
        for name in (name for matrix in self.matrices for name in matrix.names):
            state.pop(f"{prefix}model.{name}", None)
        state[f"{prefix}format"] = self.format.new_tensor([saved.FORMAT, self.bits])
        state[f"{prefix}lengths"] = self.format.new_tensor([matrix.length for matrix in self.matrices])
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """`state` is torch's own copy."""
        given = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
        own = {name: x for name, x in self.state_dict().items() if not name.startswith("features.")}
        ranges = {
            f"features.{i}.ranges": self.format.new_zeros(2, x.width, dtype=torch.float32)
            for i, x in enumerate(self.features)
        }
        has_ranges = not ranges.keys().isdisjoint(given)
        saved.check(given, own | ranges if has_ranges else own, metadata.get("lengths"))
        for feature, room in zip(self.features, ranges.values(), strict=True):
            feature.ranges = room if has_ranges else None
        state.pop(f"{prefix}lengths", None)
        state[f"{prefix}format"] = self.format
        self._loads += 1
        vars(self).pop("_prepared", None)
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def load(self, path: str | os.PathLike[str]) -> "Quantised":
        """Load a file written by `torch.save(quantised.state_dict(), path)`."""
        self.load_state_dict(saved.read(path))
        return self
