"""`gnnopt.export`."""

import dataclasses
import inspect
import math
import os
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnopt.deploy import archive, binding, building, capturing
from gnnopt.deploy.capturing import Captured, refusal
from gnnopt.deploy.loading import Loaded
from gnnopt.deploy.potential import Potential, path_of
from gnnopt.errors import FallbackWarning
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node
from gnnopt.kernels import sequence
from gnnopt.log import showing_progress
from gnnopt.plan.checks import Checks
from gnnopt.plan.encoding import Encoder, Form, Unstorable
from gnnopt.plan.programs import Input, Routine
from gnnopt.plan.terms import CALL, Term, calling
from gnnopt.quant.integer_op import IntegerOp
from gnnopt.runtime import messages
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.executable import Runnable
from gnnopt.runtime.fused import Fused, FusedDerivatives
from gnnopt.runtime.module import check_callable, options_of, uncompiled
from gnnopt.runtime.options import checked_tolerance
from gnnopt.runtime.rewritten import Rewritten
from gnnopt.runtime.spare import generators_restored


def export(
    model: Callable[..., Any],
    example_args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    potential: Potential | None = None,
    tolerance: float | None = None,
) -> None:
    """Write one file that holds the model's program, its weights and its built kernels, for `gnnopt.load`.

    The model is taken as it is, so call `eval()` first; it is not changed. The example fixes widths and types, and
    leaves the numbers of nodes, edges and graphs free. Raises `CaptureError`, with the line, unless the model is
    captured whole. With a `potential`, the file records what `gnnopt.ase.Calculator` needs to run it.
    `tolerance` is as for `gnnopt.compile`, and by default a compiled model's own.
    """
    check_callable(model)
    if not isinstance(potential, Potential | None):
        raise TypeError(f"potential must be a gnnopt.Potential, not {type(potential).__name__}")
    if not isinstance(example_args, tuple):
        raise TypeError(f"example_args must be a tuple of the model's arguments, not {type(example_args).__name__}")
    tolerance = checked_tolerance(tolerance) or options_of(model).tolerance or 0.0
    path, passes, model = Path(path), options_of(model).passes, uncompiled(model)
    if path.is_dir() or not path.parent.is_dir():
        raise (IsADirectoryError if path.is_dir() else FileNotFoundError)(
            f"{path} is not a file in a folder that exists"
        )
    names = _argument_names(model, len(example_args))
    with generators_restored(), showing_progress(messages.name_of(model)), without_full_collections():
        captured = capturing.capture(model, example_args, names, has_one_graph=bool(potential))
        try:
            manifest, entries = _contents(captured, passes, tolerance)
        except Unstorable as error:
            raise refusal(captured.where, f"a file cannot hold {error.args[0]}, which it needs") from None
        manifest |= {
            "format": archive.FORMAT,
            "gnnopt": metadata.version("gnnopt"),
            "torch": str(torch.__version__),
            "arguments": names,
        }
        returned = (loaded := Loaded(manifest, entries))(*capturing.example(example_args))
    if potential:
        potential = potential.with_arguments(loaded.tensors()).with_results(returned)
        _check_shifts(potential, dict(zip(names, example_args, strict=True)))
        manifest["potential"] = dataclasses.asdict(potential)
    _warn_of_training(model, captured)
    archive.write(path, manifest, entries)


def _check_shifts(potential: Potential, example: dict[str, Any]) -> None:
    """Packages differ in the sign of a shift, and the other sign would give wrong forces with no error."""
    paths = {quantity: path_of(name) for name, quantity in potential.arguments.items()}
    given = {x: binding.field(example[name], field) if field else example[name] for x, (name, field) in paths.items()}
    if {"unit_shifts", "cell"} <= given.keys():
        given["shifts"] = given["unit_shifts"].double() @ given["cell"].double().reshape(-1, 3, 3)[0]
    if {"positions", "edge_index", "shifts"} <= given.keys() and given["edge_index"].shape[0] == 2:
        first, second = given["positions"][given["edge_index"]]
        if ((second - first) * given["shifts"]).sum() > 0:
            raise ValueError(
                "the example's shifts have the other sign. An edge must run along "
                "positions[edge_index[1]] - positions[edge_index[0]] + shifts"
            )


def _argument_names(model: Any, count: int) -> list[str]:
    model = model.model if isinstance(model, Rewritten) else model
    try:
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except ValueError:
        parameters = []  # TorchScript keeps no signature.
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def _warn_of_training(model: Any, captured: Captured) -> None:
    nodes = captured.trace.program.graph.nodes
    is_random = bool(Runnable(captured.trace.program, None).generators)
    if isinstance(model, nn.Module) and model.training and (is_random or any(info(x).is_volatile for x in nodes)):
        message = (
            "The model is in training mode, so the file drops out or uses batch statistics too. Call eval() first."
        )
        warnings.warn(message, stacklevel=3)


class _Encoder(Encoder):
    records = Encoder.records | {kind: name for name, kind in sequence.RECORDS.items()}
    code: Callable[[Fused], tuple[Any, Any]]
    """Gives a region's launches and kernels."""

    def other(self, x: Any) -> Form:
        match x:
            case torch.device(type="cpu"):
                return Form("device")
            case torch.device():
                raise ValueError(f"the model has a tensor on {x}. Export from the CPU; the file runs anywhere")
            case Fused():
                return Form("kernels", list(x.output_types), *self.code(x), x.plans)
            case FusedDerivatives():
                return Form("derivatives", x.forward, x.num_outputs, x.differentiable, x.wanted, x.kept, x.backwards)
            case IntegerOp():
                fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
                return Form("integer op", fields, is_shared=True)
            case Rewritten():
                return Form("stages", *vars(type(x))["_tables"].fget(x), is_shared=True)
        return super().other(x)

    def target(self, node: Node, replacement: Any) -> Any:
        if node.target is ops.check:
            return Form("check", os.path.basename(info(node).where))
        return replacement if isinstance(replacement, Fused) else super().target(node, replacement)


def _contents(captured: Captured, passes: tuple[str, ...], tolerance: float) -> tuple[dict[str, Any], dict[str, bytes]]:
    trace, arguments, encoder = captured.trace, captured.arguments, _Encoder()
    wanted: list[Any] = [captured.result.last]

    def source(given: Any) -> Any:
        wanted.append(found := arguments.source(given))
        return found

    def described(node: Node) -> Input:
        if not node.users:
            return Input(None)
        is_given = any(slot in arguments.names for slot in arguments.slots_of(info(node).source))
        found = found if type(found := source(info(node).source)) is Term else calling(found, CALL)
        flags = capturing.needs_gradient(node), is_given and capturing.is_written(node)
        return Input(calling(binding.input, found, *flags), info(node).is_volatile)

    def write(name: str, runnable: Runnable, code: Any = None) -> None:
        encoder.code, inputs = code, [*map(described, runnable.program.graph.find_nodes(op="placeholder"))]
        encoder.document(f"{name}.json", Routine(inputs, runnable.run, runnable.may_stop, runnable.generators))

    write("captured", Runnable(trace.program, None))
    back_ends: dict[str, Any] = {}
    if trace.program.graphs:
        sources, on_cpu = building.Sources(encoder.entries, captured), building.for_cpu(captured, passes, tolerance)
        for problem in on_cpu.executable.uncompiled:
            warnings.warn(f"{problem}. That part runs in plain torch.", FallbackWarning, stacklevel=3)
        for name, programs, code in (
            ("cpu", on_cpu, sources.of_cpu),
            ("triton", building.for_triton(captured, passes), sources.of_triton),
        ):
            if programs is not None:
                for variant, runnable in programs.variants.items():
                    write(f"{name}/{variant}", runnable, code)
                most = programs.executable.most_edges
                back_ends[name] = {
                    "need edges": programs.executable.need_edges,
                    "most edges": None if most == math.inf else most,
                }
        sources.build()
    counts = [source(count) for count in trace.edge_counts]
    settings = captured.takes_gradients, torch.get_default_dtype()
    encoder.document("plan.json", [Checks(2, arguments.lines(wanted)), captured.result, counts, *settings])
    return {"back ends": back_ends}, encoder.entries
