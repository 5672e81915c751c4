import copy
import ctypes
import importlib.util
import inspect
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import gnnopt

HAS_DGL = importlib.util.find_spec("dgl") is not None


def needs_dgl(what="this test"):
    if not HAS_DGL:
        pytest.skip(f"{what} needs DGL, which is not installed", allow_module_level=True)


class _Absent:
    """Stands for a module of DGL's. A test that uses it skips."""

    def __getattr__(self, name):
        if not name.startswith(("__", "_pytest", "pytest")):
            needs_dgl(name)
        raise AttributeError(name)


if HAS_DGL:
    dgl = gnnopt.import_dgl()
    fn, dglnn = importlib.import_module("dgl.function"), importlib.import_module("dgl.nn")
    edge_softmax = importlib.import_module("dgl.nn.functional").edge_softmax
else:
    dgl = dglnn = _Absent()
    fn, edge_softmax = gnnopt.function, gnnopt.ops.edge_softmax

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where Triton runs."""
WITHOUT_INTERPRETER = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"


def dataset(name):
    path = DATA / f"{name}.npz"
    if not path.exists():
        pytest.skip(f"{path.name} is outside data and is not in ../shared/data")
    return np.load(path)


def graph_of(src, dst, nodes):
    """A `DGLGraph`, or without DGL a `gnnopt.Graph`."""
    return dgl.graph((src, dst), num_nodes=nodes) if HAS_DGL else gnnopt.Graph(src, dst, nodes)


def any_graph(nodes=30, edges=200, *, loops=True, hub=0, isolated=0):
    """Unsorted, with parallel edges. Node 0 gets `hub` more edges each way; the last `isolated` nodes get none."""
    src, dst = torch.randint(max(nodes - isolated, 1), (2, edges + 2 * hub))
    dst[:hub], src[hub : 2 * hub] = 0, 0
    order = torch.randperm(len(src))
    return graph_of(*(torch.cat([ids[order], torch.arange(nodes if loops else 0)]) for ids in (src, dst)), nodes)


def random_graph(nodes=30, edges=200, *, loops=True, hub=0, isolated=0):
    """As `any_graph`, for a test that needs it to be DGL's."""
    needs_dgl()
    return any_graph(nodes, edges, loops=loops, hub=hub, isolated=isolated)


def randn(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


STRIDES = {
    "contiguous": lambda x: x,
    "by columns": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "some columns": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "every other": lambda x: torch.stack([x, x], -1)[..., 1],
    "repeated": lambda x: x[:1].expand_as(x),
}
"""Each gives a tensor of the same shape, and but for the last the same numbers."""


def fenced(like, at_end):
    """A copy of a tensor that ends or starts at a page which may not be touched."""
    page, size = mmap.PAGESIZE, like.numel() * like.element_size()
    inner = -(-size // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(page), 0) == 0
    tensor = torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=page + at_end * (inner - size))
    return tensor.view(like.shape).copy_(like.detach()).requires_grad_(like.requires_grad)


class Plain(nn.Module):
    """A module from a function of (self, ...). Shapes become float64 parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(torch.randn(member)) if isinstance(member, tuple) else member)
        self.double()

    def forward(self, *args):
        return self.function(self, *args)


class Layer(Plain):
    """Its function takes a graph first, and runs in a local scope."""

    def forward(self, graph, *args):
        with graph.local_scope():
            return self.function(self, graph, *args)


def propagate(graph, x, message=None, reduce=fn.sum):
    graph.srcdata["x"] = x
    graph.update_all(fn.copy_u("x", "m") if message is None else lambda e: {"m": message(e)}, reduce("m", "y"))
    return graph.dstdata["y"]


def gather_and_sum(x, index):
    return torch.zeros_like(x).index_add(0, index[1], x[index[0]])


def _is_live(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def results(model, args, function=None):
    """The outputs, and the gradient of a fixed random projection of them to every argument and parameter."""
    outputs = pytree.tree_leaves((model if function is None else function)(*args))
    leaves = [x for x in (*pytree.tree_leaves(args), *model.parameters()) if _is_live(x)]
    generator = torch.Generator().manual_seed(1)
    live = [y for y in outputs if _is_live(y)]
    seeds = [torch.randn(y.shape, generator=generator, dtype=torch.float64).to(y) for y in live]
    return outputs + list(torch.autograd.grad(live, leaves, seeds, allow_unused=True) if live else ())


def assert_close(ours, theirs, tolerance=None):
    for a, b in zip(ours, theirs, strict=True):
        if not isinstance(b, torch.Tensor) or not b.is_floating_point():
            torch.testing.assert_close(a, b)
            continue
        limit = tolerance or (1e-9 if a.dtype == torch.float64 else 2e-5)
        scale = max(1.0, b.detach().nan_to_num(0, 0, 0).abs().max().item()) if b.numel() else 1.0
        torch.testing.assert_close(a, b.to(a.dtype), rtol=limit, atol=limit * scale, equal_nan=True)


def assert_matches(model, *args, compiled=None, tolerance=None, **options):
    """Outputs and all gradients equal eager's, from the same seed."""
    compiled = compiled or gnnopt.compile(model, **{"strict": True, **options})
    seed = int(torch.randint(2**31, ()))
    torch.manual_seed(seed)
    ours = results(compiled, args)
    torch.manual_seed(seed)
    theirs = results(model, args)
    assert [getattr(x, "dtype", None) for x in ours] == [getattr(x, "dtype", None) for x in theirs]
    assert_close(ours, theirs, tolerance)
    return compiled


def assert_matches_on_triton(model, *args, tolerance=None):
    """Against eager on the CPU, where the graph stays."""
    compiled = gnnopt.compile(copy.deepcopy(model).to(DEVICE), backend="triton", strict=True)
    moved = [x.to(DEVICE) if isinstance(x, torch.Tensor) else x for x in args]
    assert_close([x if x is None else x.cpu() for x in results(compiled, moved)], results(model, args), tolerance)


def assert_falls_back(model, *args, match):
    """One warning, eager's results, and an error under strict. Returns the warning's text."""
    with pytest.raises(gnnopt.CaptureError, match=match):
        gnnopt.compile(copy.deepcopy(model), strict=True)(*args)
    with pytest.warns(gnnopt.FallbackWarning, match=match) as caught:
        compiled = assert_matches(model, *args, strict=False)
        assert_matches(model, *args, compiled=compiled)
    (message,) = [str(w.message) for w in caught if w.category is gnnopt.FallbackWarning]
    return message


def line_of(code, text):
    lines, first = inspect.getsourcelines(code)
    return f"{inspect.getsourcefile(code)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def start_python(source, **options):
    prelude = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def output_of(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out
