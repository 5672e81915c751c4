"""The GPU path on a machine that has only torch, Triton, NumPy, PyG and what those require."""

import importlib.metadata
import importlib.util
import os
import sys

import numpy as np
import pytest
from helpers import DEVICE, ROOT, output_of, start_python
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def required_by(*names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_the_gpu_path_runs_with_every_other_package_blocked(tmp_path):
    pytest.importorskip("triton")
    allowed = required_by("torch", "triton", "numpy", "torch-geometric") | {"gnnopt"}
    owners = importlib.metadata.packages_distributions()
    blocked = {x for x, names in owners.items() if allowed.isdisjoint(map(canonicalize_name, names))}
    assert blocked >= {"pytest", "scipy", "pandas"}
    np.savez(tmp_path / "graph.npz", src=[0, 1, 2], dst=[1, 2, 0], num_nodes=3)
    source = f"""
        sys.modules.update(dict.fromkeys({blocked - set(sys.stdlib_module_names)!r} - set(sys.modules)))
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import os, torch, torch_geometric.nn as pyg, gnnopt, gpu

        cache = os.environ.pop("GNNOPT_CACHE_DIR")
        graph, x = gnnopt.load_graph({str(tmp_path / "graph.npz")!r}).to({DEVICE!r}), torch.eye(3, device={DEVICE!r})
        args, model = (x, torch.stack([graph.src, graph.dst])), pyg.GCNConv(3, 2).to({DEVICE!r})
        gnnopt.compile(model, backend="triton", strict=True)(*args).sum().backward()
        print([gnnopt.ops.spmm(graph, x, method=m, backend="triton").argmax(1).tolist() for m in ("csr", "tiles")])
        print(gnnopt.ops.bfs(graph, 0, backend="triton").tolist())
        # Without a GPU, the example runs on the CPU's kernels.
        os.environ["GNNOPT_CACHE_DIR"] = cache
        print(torch.allclose(gnnopt.quantize(model, args, backend="triton")(*args), model(*args), atol=0.05))
    """
    assert output_of(start_python(source)).splitlines() == ["[[2, 0, 1], [2, 0, 1]]", "[0, 1, 2]", "True"]


@pytest.fixture
def pack(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("pack_for_gpu", ROOT / "scripts" / "pack_for_gpu.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["pack_for_gpu.py", str(tmp_path), "--wheels"])
    for name in module.GRAPHS:
        (tmp_path / f"{name}.npz").write_text(name)
    return module


def test_a_pack_that_fails_leaves_the_last_one(pack, tmp_path, monkeypatch):
    pack.main()
    monkeypatch.setattr(pack, "MAX_BYTES", 10)
    with pytest.raises(SystemExit, match="the limit is"):
        pack.main()
    (tmp_path / "github.npz").unlink()
    with pytest.raises(SystemExit, match=r"github\.npz"):
        pack.main()
    assert sorted(os.listdir(tmp_path / ".gpu" / "data")) == sorted(f"{name}.npz" for name in pack.GRAPHS)
