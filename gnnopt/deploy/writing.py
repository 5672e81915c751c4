"""`gnnopt.export`."""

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

from gnnopt.deploy import archive, building, capturing, patterns
from gnnopt.deploy.capturing import Captured, refusal
from gnnopt.deploy.decoding import Input
from gnnopt.deploy.encoding import Encoder, Unstorable
from gnnopt.deploy.loading import Loaded
from gnnopt.errors import FallbackWarning
from gnnopt.ir.info import info
from gnnopt.ir.program import Node
from gnnopt.log import showing_progress
from gnnopt.runtime import messages
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.executable import Runnable
from gnnopt.runtime.module import check_callable, options_of, uncompiled
from gnnopt.runtime.rewritten import Rewritten
from gnnopt.runtime.spare import generators_restored


def export(model: Callable[..., Any], example_args: tuple[Any, ...], path: str | os.PathLike[str]) -> None:
    """Write one file that holds the model's program, its weights and its built kernels, for `gnnopt.load`.

    The model is taken as it is, so call `eval()` first; it is not changed. The example fixes widths and types, and
    leaves the numbers of nodes, edges and graphs free. Raises `CaptureError`, with the line, unless the model is
    captured whole.
    """
    check_callable(model)
    if not isinstance(example_args, tuple):
        raise TypeError(f"example_args must be a tuple of the model's arguments, not {type(example_args).__name__}")
    path, passes, model = Path(path), options_of(model).passes, uncompiled(model)
    if path.is_dir() or not path.parent.is_dir():
        raise (IsADirectoryError if path.is_dir() else FileNotFoundError)(
            f"{path} is not a file in a folder that exists"
        )
    names = _argument_names(model, len(example_args))
    with generators_restored(), showing_progress(messages.name_of(model)), without_full_collections():
        captured = capturing.capture(model, example_args, names)
        try:
            manifest, entries = _contents(captured, passes)
        except Unstorable as error:
            raise refusal(captured.where, f"a file cannot hold {error.args[0]}, which it needs") from None
        manifest |= {"gnnopt": metadata.version("gnnopt"), "torch": str(torch.__version__), "arguments": names}
        Loaded(manifest, entries)(*capturing.example(example_args))
    _warn_of_training(model, captured)
    archive.write(path, manifest, entries)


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


def _contents(captured: Captured, passes: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, bytes]]:
    trace, arguments, encoder = captured.trace, captured.arguments, Encoder()
    wanted: list[Any] = list(patterns.reads(captured.result))

    def source(given: Any) -> Any:
        wanted.append(found := arguments.source(given))
        return found

    def described(node: Node) -> Input:
        if not node.users:
            return Input(None, False, False, False)
        is_given = any(slot in arguments.names for slot in arguments.slots_of(info(node).source))
        is_copied, is_volatile = is_given and capturing.is_written(node), info(node).is_volatile
        return Input(source(info(node).source), capturing.needs_gradient(node), is_copied, is_volatile)

    def write(name: str, runnable: Runnable, code: Any = None) -> None:
        inputs = [described(node) for node in runnable.program.graph.find_nodes(op="placeholder")]
        encoder.document(f"{name}.json", [inputs, runnable, runnable.may_stop, bool(runnable.generators)], code)

    write("captured", Runnable(trace.program, None))
    back_ends: dict[str, Any] = {}
    if trace.program.graphs:
        sources, on_cpu = building.Sources(encoder.entries, captured), building.for_cpu(captured, passes)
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
    settings = [len(captured.call.values), captured.takes_gradients, torch.get_default_dtype()]
    encoder.document("call.json", [arguments.lines(wanted), counts, captured.result, *settings])
    return {"back ends": back_ends}, encoder.entries
