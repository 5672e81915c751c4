import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, needs_dgl, output_of, start_python

from gnnopt import disk
from gnnopt.kernels.cpu import cache
from gnnopt.kernels.cpu.toolchain import find_toolchain

MISTAKES = """
    import torch
    def needs(width): ...
    def number(): return 3
    def fails(): raise KeyError("no such setting")
    def own(): return torch.nn.Linear(2, 2), (torch.ones(2),)
    class Wrong(torch.nn.Module):
        def forward(self, graph, x):
            return x @ x
"""


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("profile resnet", 2, "gatv2"),
        ("profile", 2, "MODEL"),
        ("profile gat --grahp g.npz", 2, "--graph"),
        ("profile gat --width 0", 2, "--width"),
        ("proflie", 2, "proflie"),
        ("cache empty", 2, "clear"),
        ("explain gat --html nowhere/page.html", 2, "no folder 'nowhere'"),
        ("explain gat --html model.py", 2, "left alone"),
        ("profile absent.py:make", 2, "no file 'absent.py'"),
        ("profile gat --graph absent.csv", 1, "absent.csv: No such file"),
        ("profile gat --graph .", 1, "directory"),
        ("profile gat --graph broken.txt --json", 1, "broken.txt: line 2"),
        ("profile gat --graph g.npz --format xml", 2, "edgelist"),
        ("explain gat --undirected", 1, "needs --graph"),
        ("bfs triples.txt --source a", 1, "Pass --columns 0,2 for head, relation, tail"),
        ("profile broken.txt:make", 1, "broken.txt:1: SyntaxError"),
        ("profile model.py:make", 1, "it defines needs, number"),
        ("profile model.py:needs", 1, "'width'"),
        ("profile model.py:number", 1, "not int"),
        ("profile model.py:fails", 1, "model.py:4: KeyError: 'no such setting'"),
        ("profile model.py:own --graph g.npz", 1, "a parameter named graph"),
        ("profile model.py:Wrong --graph g.npz", 1, "model.py:8: RuntimeError"),
        ("explain model.py:Wrong --graph g.npz", 1, "model.py:8: RuntimeError"),
    ],
)
def test_a_mistake_gets_one_line(arguments, code, message, cli, write):
    write(MISTAKES)
    write("1 2\n3\n4 5\n", "broken.txt")
    write("a knows b\nb knows c\nc knows a\n", "triples.txt")
    result = cli(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (code, "", 1)
    assert message in result.stderr


def test_the_reading_flags_and_the_line_on_how_the_file_was_read(cli, write):
    write("user,rating,item\n1,5,1\n2,3,1\n", "r.csv")
    flags = "--format", "csv", "--columns", "user,2", "--undirected", "--bipartite"
    how = "an edge list with commas, from 'user' to 'item', undirected, as asked, 2 sources apart from 1 destination"
    assert cli("bfs", "r.csv", "--source", 1, *flags).stdout.startswith(f"Read r.csv as {how}.\nFrom 1: 3 of 3 nodes")
    write("import torch\ndef make(graph): return torch.nn.Identity(), (graph.src,)")
    graph = json.loads(cli("explain", "model.py:make", "--graph", "r.csv", "--json", *flags).stdout)["graph"]
    assert (graph["read_as"], graph["nodes"], graph["edges"]) == (how, 3, 4)


def test_help_imports_nothing_heavy():
    source = """
        import contextlib
        from gnnopt.cli import app
        for arguments in ([], ["--help"], ["profile", "--help"]):
            with contextlib.suppress(SystemExit):
                app(arguments)
        print(sorted({"torch", "numpy", "pandas", "scipy"} & set(sys.modules)))
    """
    output = output_of(start_python(source))
    assert output.count("doctor") == 2 and "--ablate" in output and output.endswith("\n[]\n")


def test_doctor_finds_a_sound_installation(cli):
    needs_dgl()
    result = cli("doctor")
    assert result.exit_code == 0 and "C compiler    ok" in result.stdout and "DGL           ok" in result.stdout


@pytest.mark.parametrize("compiler", ["env cc -O1", " "])
def test_cc_may_hold_a_launcher_or_be_blank(compiler, cli, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    checks = json.loads(cli("doctor", "--json").stdout)["checks"]
    banner = subprocess.run(["cc", "--version"], capture_output=True, text=True, check=True).stdout.splitlines()[0]
    assert checks["C compiler"]["status"] == "ok" and checks["C compiler"]["detail"].startswith(banner)
    assert checks["torch"]["detail"].endswith(" 1 thread")


def test_models_are_there_after_a_bare_import():
    source = "import gnnopt; print('gnnopt.models' in sys.modules, gnnopt.models.GCN.__name__)"
    assert output_of(start_python("sys.modules['dgl'] = None; " + source)) == "False GCN\n"


def test_doctor_gives_a_cure_for_each_fault(cli, write, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(write("", "a file")))
    monkeypatch.setitem(sys.modules, "dgl", None)
    result = cli("doctor", "--json")
    checks = json.loads(result.stdout)["checks"]
    assert result.exit_code == 1 and "no-such-cc" in checks["C compiler"]["detail"]
    expected = {"C compiler": ("fault", "gcc"), "kernel cache": ("fault", "GNNOPT_CACHE_DIR"), "DGL": ("absent", "pip")}
    for name, (status, cure) in expected.items():
        assert checks[name]["status"] == status and cure in checks[name]["cure"]


def test_the_cache_drops_the_least_recently_used_and_clears_only_its_own(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path))

    def use(number):
        monkeypatch.setattr(cache, "_loaded", {})
        cache.load_libraries(find_toolchain(), [f"int f(void) {{ return {number}; }}"])
        return next(iter(disk.entries()))

    os.utime(first := use(1), (1, 1))
    os.utime(second := use(2), (2, 2))
    monkeypatch.setattr(disk, "MAX_BYTES", int(2.5 * first.stat().st_size))
    assert use(1) == first
    use(3)
    assert first.exists() and not second.exists() and cli("cache").stdout.startswith("2 kernels")
    (tmp_path / "mine.so").touch()
    assert cli("cache", "clear").stdout.startswith("Deleted 2 kernels")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.npz", "mine.so"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "gnnopt", tmp_path / "gnnopt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "layers.py").touch()
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    paths = (path for path in (ROOT / "gnnopt").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(ROOT).as_posix() for path in paths}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files


@pytest.mark.slow
def test_the_wheel_runs_a_job_from_another_folder_without_triton(wheel, tmp_path):
    wheel.extractall(site := tmp_path / "site")
    needs = importlib.metadata.Distribution.at(next(site.glob("*.dist-info"))).requires
    assert [x for x in needs if x.startswith("triton") and "extra ==" not in x] == []
    source = f"""
        sys.modules["triton"] = None
        import gnnopt.cli
        assert gnnopt.__file__.startswith({str(site)!r})
        sys.argv[1:] = ["run", {str(ROOT / "examples" / "train_pyg.py")!r}]
        gnnopt.cli.main()
    """
    settings = {"PYTHONPATH": str(site), "GNNOPT_CACHE_DIR": str(tmp_path / "cache")}
    out, report = start_python(source, cwd=tmp_path, env=os.environ | settings).communicate()
    assert out.startswith("accuracy") and float(out.split()[1]) > 0.9, report
    assert re.search(r"train_pyg.py:\d+ +compiled", report)
    assert list((tmp_path / "cache").rglob(f"*{disk.KERNEL}"))
