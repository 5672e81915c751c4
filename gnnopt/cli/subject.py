"""Builds the model that a command names, and the arguments to call it with."""

import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from gnnopt import models
from gnnopt.cli.common import BUILT_IN, Reading, print_reading, read_graph
from gnnopt.cli.errors import ModelError
from gnnopt.compat.tensors import pytree
from gnnopt.graph.generate import power_law
from gnnopt.graph.graph import Graph
from gnnopt.io.files import LoadedGraph
from gnnopt.models import layers as own_layers
from gnnopt.models import library
from gnnopt.models.library import DGL
from gnnopt.words import counted

_WIDTH, _CLASSES = 64, 16
_WIDTH_ATTRIBUTES = ("in_features", "in_channels", "_in_feats", "_in_src_feats", "in_feats")
_MODULE_NAME = "gnnopt_user_model"

T = TypeVar("T")


@dataclass
class Subject:
    name: str
    model: nn.Module
    args: tuple[Any, ...]
    graph: dict[str, Any] | None
    """Its file and counts, unless the factory made its own."""
    width: int | None
    """Of the random features, unless the factory made its own."""
    origin: tuple[str, int]
    """The factory's file and line."""
    dgl_stays: bool = False
    """Whether DGL cannot follow the model to its device."""

    def check_eager(self) -> None:
        if self.dgl_stays and any(isinstance(x, DGL.DGLGraph) for x in self.args):
            cure = "Install a CUDA build of DGL, or use `gnnopt explain`"
            raise ValueError(f"this DGL runs only on the CPU, so there is no eager model to compare with. {cure}")

    @property
    def baseline(self) -> str:
        """What runs the eager model's message passing."""
        if DGL and any(isinstance(x, DGL.DGLGraph) for x in self.args):
            return f"DGL {DGL.__version__}"
        kinds = {kind for module in self.model.modules() for kind in type(module).__mro__}
        if any(kind.__module__.startswith("torch_geometric.") for kind in kinds):
            return f"PyG {sys.modules['torch_geometric'].__version__}"
        return "plain torch" + " on a gnnopt.Graph, without DGL" * any(isinstance(x, Graph) for x in self.args)

    def print_reading(self) -> None:
        if self.graph and self.graph["file"]:
            print_reading(self.graph["file"], self.graph["read_as"])

    def about(self) -> list[str]:
        """The first line says what was run, and the second how."""
        title, details = f"{self.name} on its factory's arguments", [f"Eager baseline: {self.baseline}"]
        if graph := self.graph:
            counts = f"{counted(graph['nodes'], 'node')}, {counted(graph['edges'], 'edge')}"
            title = f"{self.name} on {graph['file'] or 'a power-law graph'}: {counts}"
            details += ["One self loop on each node"] * graph["self_loops"]
        details += [f"Random features of width {self.width}"] if self.width else []
        return [title, ". ".join(details) + "."]

    def to_dict(self) -> dict[str, Any]:
        return {"model": self.name, "baseline": self.baseline, "graph": self.graph, "width": self.width}

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` as if from the factory's line, which then stands for a model that is all library code."""
        file, line = self.origin
        code = (lambda work: work()).__code__.replace(co_filename=file, co_firstlineno=line)
        try:
            return FunctionType(code, {"__name__": _MODULE_NAME})(work)
        except Exception as error:
            failure = ModelError(error, file)
            if self.width and self.name not in BUILT_IN and not _takes(self.model, self.args):
                given = ", ".join(type(x).__name__ for x in self.args)
                cure = "For other arguments, let the factory return them: return model, args"
                failure.args = (f"{str(failure).rstrip('.')}. The model was given ({given}). {cure}",)
            raise failure from error


def _takes(model: nn.Module, args: tuple[Any, ...]) -> bool:
    try:
        model(*args)
    except Exception:
        return False
    return True


def load_subject(
    name: str,
    file: Path | None,
    width: int | None,
    self_loops: bool,
    task: tuple[torch.Tensor, int] | None = None,
    reading: Reading | None = None,
    device: str | None = None,
) -> Subject:
    """`task` holds real features, and the number of classes. With no `device`, all stays where the factory put it."""
    graph = _read_graph(file, reading or Reading())
    features, classes = task or (None, _CLASSES)
    if features is not None and len(features) != graph.num_nodes:
        raise ValueError(f"{file} has {len(features):,} rows of features for {graph.num_nodes:,} nodes")
    described: dict[str, Any] = {
        "file": file and str(file),
        "read_as": getattr(graph, "read_as", None),
        "nodes": int(graph.num_nodes),
        "edges": int(graph.num_edges),
    }
    described["self_loops"] = self_loops
    if self_loops:
        graph = _with_loops(graph)
    dgl_stays = bool(DGL and device and not _dgl_reaches(device))
    torch.manual_seed(0)
    if name in BUILT_IN:
        factory, width = getattr(models, BUILT_IN[name]), width or (_WIDTH if features is None else features.shape[1])
        layers = own_layers if dgl_stays else library.layers
        made, takes_graph = factory(width, _WIDTH, classes, dropout=0.0, layers=layers), False
    else:
        factory = _find_factory(name)
        made, takes_graph = _call_factory(name, factory, graph)
    model, args = _unpack(name, made)
    if args is None:
        width = width or _input_width(model)
        args = _arguments(model, graph, torch.randn(graph.num_nodes, width) if features is None else features)
    elif width or (file and not takes_graph):
        cure = "leave out --width" if width else "give it a parameter named graph to use --graph"
        raise ValueError(f"{name} returns its own arguments; {cure}")
    uses_graph = takes_graph or width is not None
    if DGL and (not dgl_stays if name in BUILT_IN else _uses_dgl(model)):
        args = tuple(_as_dgl(x) if isinstance(x, Graph) else x for x in args)
    if device:
        model, args = model.to(device), pytree.tree_map(lambda x: _moved(x, device, dgl_stays), args)
    return Subject(name, model, args, described if uses_graph else None, width, _origin(name, factory), dgl_stays)


def _dgl_reaches(device: str) -> bool:
    try:
        DGL.graph(([0], [0])).to(device)
    except Exception:
        return False
    return True


def _moved(x: Any, device: str, dgl_stays: bool) -> Any:
    if isinstance(x, torch.Tensor):
        return x.detach().to(device).requires_grad_(x.requires_grad)
    return x.to(device) if hasattr(x, "to") and not (dgl_stays and isinstance(x, DGL.DGLGraph)) else x


def _read_graph(file: Path | None, reading: Reading) -> Graph:
    if file is None:
        if given := list(reading.given()):
            raise ValueError(f"--{given[0]} says how to read a graph file, so it needs --graph")
        return power_law(20_000, 400_000)
    if not (graph := read_graph(file, reading)).num_nodes:
        raise ValueError(f"{file}: the graph has no nodes")
    return graph


def _with_loops(graph: Graph) -> Graph:
    src, dst, nodes = graph.src, graph.dst, torch.arange(graph.num_nodes)
    kept = src != dst
    ends = torch.cat([src[kept], nodes]), torch.cat([dst[kept], nodes])
    looped = LoadedGraph(*ends, len(nodes))
    if isinstance(graph, LoadedGraph):
        looped.node_ids = graph.node_ids
    return looped


def _find_factory(name: str) -> Any:
    file, _, attribute = name.rpartition(":")
    path = Path(file).absolute()
    loader = importlib.machinery.SourceFileLoader(_MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path, loader=loader)
    assert spec is not None
    sys.modules[_MODULE_NAME] = module = importlib.util.module_from_spec(spec)
    # As under `python FILE.py`, the file may import its neighbours.
    sys.path.insert(0, str(path.parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ModelError(error, file) from error
    finally:
        sys.argv = arguments
    if not hasattr(module, attribute):
        own = [key for key, x in vars(module).items() if callable(x) and getattr(x, "__module__", "") == _MODULE_NAME]
        raise ValueError(f"{file} has no {attribute!r}; it defines {', '.join(own) or 'no function or class'}")
    return getattr(module, attribute)


def _call_factory(name: str, factory: Any, graph: Graph) -> tuple[Any, bool]:
    """What it makes, and whether it took the graph."""
    if isinstance(factory, nn.Module) or not callable(factory):
        return factory, False
    signature = inspect.signature(factory)
    given = {"graph": graph} if "graph" in signature.parameters else {}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise ValueError(f"{name} must take no argument, or only one named graph: {error}") from error
    try:
        return factory(**given), bool(given)
    except (Exception, SystemExit) as error:
        raise ModelError(error, name) from error


def _unpack(name: str, made: Any) -> tuple[nn.Module, tuple[Any, ...] | None]:
    match made:
        case nn.Module():
            return made, None
        case (nn.Module() as model, tuple() | list() as args):
            return model, tuple(args)
        case (nn.Module() as model, *args) if args:
            return model, tuple(args)
    raise ValueError(f"{name} must give a torch.nn.Module or (module, args), not {type(made).__name__}")


def _input_width(model: nn.Module) -> int:
    widths = (getattr(module, key, None) for module in model.modules() for key in _WIDTH_ATTRIBUTES)
    return next((width for width in widths if isinstance(width, int) and width > 0), _WIDTH)


def _arguments(model: nn.Module, graph: Graph, features: torch.Tensor) -> tuple[Any, ...]:
    """As PyG calls a model if forward has an `edge_index` or takes a `Data`, and otherwise as DGL does."""
    like = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
    features, parameters = features.to(like.device, like.dtype), inspect.signature(model.forward).parameters
    names = list(parameters)[:2]
    needed = [x.name for x in parameters.values() if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    is_pyg = any(kind.__module__.startswith("torch_geometric.") for x in model.modules() for kind in type(x).__mro__)
    edge_index = torch.stack([graph.src, graph.dst]).to(like.device)
    if "edge_index" in names:
        return (edge_index, features) if names[0] == "edge_index" else (features, edge_index)
    if needed in (["data"], ["batch"]) or (is_pyg and len(needed) == 1 and needed != ["x"]):
        from torch_geometric.data import Batch, Data

        return (Batch.from_data_list([Data(features, edge_index)]),)
    return (features, graph) if names[1:] in (["graph"], ["g"]) else (graph, features)


def _uses_dgl(model: nn.Module) -> bool:
    """Whether a layer is DGL's, or comes from a file that imports DGL."""

    def is_dgls(x: Any) -> bool:
        home = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
        return isinstance(home, str) and home.split(".")[0] == "dgl"

    homes = {sys.modules.get(type(module).__module__) for module in model.modules()} | {sys.modules[_MODULE_NAME]}
    return any(is_dgls(x) for home in homes if home for x in (home, *vars(home).values()))


def _as_dgl(graph: Graph) -> Any:
    converted = DGL.graph((graph.src, graph.dst), num_nodes=int(graph.num_nodes))
    converted.ndata.update(graph.ndata)
    converted.edata.update(graph.edata)
    return converted


def _origin(name: str, factory: Any) -> tuple[str, int]:
    code = getattr(
        inspect.getattr_static(factory, "__init__") if isinstance(factory, type) else factory, "__code__", None
    )
    if code is not None and (name in BUILT_IN or factory.__module__ == _MODULE_NAME):
        return code.co_filename, code.co_firstlineno
    return str(Path(name.rpartition(":")[0]).absolute()), 1
