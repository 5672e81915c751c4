"""The file itself: what it needs in order to load, its kernels for each processor, and damage."""

import inspect
import json
import os
import platform
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, WITHOUT_INTERPRETER, assert_close, output_of, start_python
from torch import nn

import gnnopt
from gnnopt.deploy import archive, machines
from gnnopt.deploy.loading import Loaded
from gnnopt.plan import operators

FORMAT_1 = Path(__file__).with_name("format1")
"""Files as that format's first commit wrote them, less their libraries; and their arguments and results."""


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.values = nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, x, pos, index):
        pos = pos.detach().requires_grad_()
        messages = self.values(x)[index[0]] * self.filter((pos[index[0]] - pos[index[1]]).sin())
        energy = messages.new_zeros(len(x), 4).index_add(0, index[1], messages).tanh().sum()
        return energy, torch.autograd.grad(energy, pos)[0]


def arguments(nodes):
    return torch.randn(nodes, 4), torch.randn(nodes, 3), torch.randint(nodes, (2, 4 * nodes))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The file, and arguments with their results."""
    torch.manual_seed(0)
    model, path, given = Forces(), tmp_path_factory.mktemp("file") / "ein Modell ✓.gnnopt", arguments(20)
    gnnopt.export(model, arguments(7), str(path))
    torch.save((given, expected := [x.detach() for x in model(*given)]), path.with_suffix(".pt"))
    return path, given, expected


def test_it_loads_with_no_compiler_library_or_source_on_each_instruction_set(stored, tmp_path):
    source = f"""
        import sys, torch, warnings
        sys.modules.update(dict.fromkeys(["dgl", "torch_geometric", "triton", "sympy", "networkx", "scipy"]))
        warnings.simplefilter("error")
        import gnnopt
        from gnnopt.deploy import machines
        given, expected = torch.load({str(stored[0].with_suffix(".pt"))!r})
        sets, capability = machines.instruction_sets(), torch.backends.cpu.get_cpu_capability()
        first = next(i for i, x in enumerate(sets) if capability.startswith(x.capability))
        for chosen in sets[first:]:
            torch.backends.cpu.get_cpu_capability = lambda: chosen.capability
            loaded = gnnopt.load({str(stored[0])!r})
            assert loaded._machine.toolchain.vector_bytes == chosen.vector_bytes
            assert all(torch.allclose(a, b, 1e-4, 1e-4) for a, b in zip(loaded(*given), expected, strict=True))
        print(*(x for x in ("capture.tracer", "passes", "kernels.cpu.printer") if "gnnopt." + x in sys.modules), "ran")
    """
    bare = {**os.environ, "PATH": str(tmp_path), "CC": "absent", "GNNOPT_CACHE_DIR": str(tmp_path / "cache")}
    assert output_of(start_python(source, env=bare)).split() == ["ran"]
    assert not list(tmp_path.iterdir())


def test_it_holds_only_data_sources_and_libraries(stored):
    with zipfile.ZipFile(stored[0]) as file:
        entries = file.namelist()
        assert json.loads(file.read(entries[0]))["format"] == 2
    assert {Path(x).suffix for x in entries} == {".json", ".c", ".h", ".so", ".py", ""}
    sets = {x.split("/")[2] for x in entries if x.endswith(".so")}
    assert sets == ({"avx512", "avx2", "sse2"} if platform.machine() == "x86_64" else {"neon"})


def test_another_architecture_builds_the_sources_or_warns(stored, monkeypatch):
    path, given, expected = stored
    monkeypatch.setattr(machines, "system", lambda: "linux-riscv64")
    assert_close(gnnopt.load(path)(*given), expected)
    monkeypatch.setenv("CC", "absent")
    with pytest.warns(gnnopt.FallbackWarning, match="no kernels for linux-riscv64.*cannot be run"):
        loaded = gnnopt.load(path)
    assert_close(loaded(*given), expected)


def test_its_triton_kernels_are_right_and_compile_for_sm_90(stored):
    path, given, expected = stored
    manifest, entries = archive.read(path)
    loaded = Loaded(manifest, entries, machines.Triton(entries, torch.empty(0, device=DEVICE).device))
    assert_close([x.cpu() for x in loaded(*(x.to(DEVICE) for x in given))], expected)
    source = f"""
        import torch
        from machine_code import compiling
        from gnnopt.deploy import archive, loading, machines
        manifest, entries = archive.read({str(path)!r})
        loaded = loading.Loaded(manifest, entries, machines.Triton(entries, torch.device("cpu")))
        with compiling(90) as binaries:
            loaded(*torch.load({str(path.with_suffix(".pt"))!r})[0])
        print(len(binaries))
    """
    assert int(output_of(start_python(source, env=WITHOUT_INTERPRETER))) >= 2


def test_a_damaged_foreign_or_newer_file_raises_value_error(stored, tmp_path, monkeypatch):
    whole, path, generator = stored[0].read_bytes(), tmp_path / "other", torch.Generator().manual_seed(0)
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            gnnopt.load(path)
    for place in torch.randint(len(whole), (25,), generator=generator).tolist() + list(range(-60, 0, 3)):
        changed = bytearray(whole)
        changed[place] ^= 0x55
        path.write_bytes(changed)
        try:
            assert archive.read(path) == archive.read(stored[0])
        except ValueError as error:
            assert "damaged" in str(error)
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match=r"not written by gnnopt.export"):
        gnnopt.load(path)
    archive.write(path, {"format": archive.FORMAT + 1}, {})
    with pytest.raises(ValueError, match="upgrade gnnopt"):
        gnnopt.load(path)
    with pytest.raises(FileNotFoundError):
        gnnopt.load(tmp_path / "absent")


@pytest.mark.parametrize("name", ["forces", "quantised"])
def test_a_file_of_format_1_gives_its_recorded_results(name):
    given, expected = torch.load(FORMAT_1 / "results.pt")[name]
    found = gnnopt.load(FORMAT_1 / f"{name}.gnnopt")(*given)
    assert_close(found if name == "forces" else [found], expected)


def test_the_operators_of_this_format_keep_their_arguments():
    recorded = json.loads((FORMAT_1.with_name(f"format{operators.VERSION}") / "operators.json").read_text())
    assert recorded.keys() == operators.TABLE.keys()
    for name, parameters in recorded.items():
        assert list(inspect.signature(operators.named(name)).parameters)[: len(parameters)] == parameters, name
        assert operators.name_of(operators.named(name)) == name


def test_it_holds_no_python_text_and_names_nothing_private(stored):
    def strings(x, kind=None):
        if isinstance(x, dict):
            return [y for key, item in x.items() for y in strings(item, key)]
        return [y for item in x for y in strings(item, kind)] if isinstance(x, list) else [(kind, x)]

    entries = archive.read(stored[0])[1]
    found = [x for name in entries if name.endswith(".json") for x in strings(json.loads(entries[name]))]
    named = {x for kind, x in found if kind == "named"}
    assert all(x in operators.TABLE or x.split(".")[0] in ("aten", "torch", "operator", "builtins") for x in named)
    assert not [x for _, x in found if isinstance(x, str) and "{0}" in x]


def test_an_export_keeps_a_private_file_private_and_a_link_a_link(tmp_path):
    (file := tmp_path / "v1.gnnopt").touch(0o600)
    (link := tmp_path / "latest.gnnopt").symlink_to(file.name)
    model, x = nn.Linear(3, 2).eval(), torch.randn(5, 3)
    gnnopt.export(model, (x,), link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert_close(gnnopt.load(file)(x), model(x).detach())
