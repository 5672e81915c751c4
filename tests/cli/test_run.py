"""`gnnopt run` beside `python`, in real processes."""

import os
import re
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
from bs4 import BeautifulSoup
from helpers import ROOT, needs_dgl

from gnnopt.cli.run import Request, parse

slow = pytest.mark.slow
RUN = ["-m", "gnnopt", "run"]
MODEL = """
    import torch
    from torch import nn

    class Conv(nn.Module):
        def __init__(self):
            super().__init__()
            self.lin = nn.Linear(8, 8)

        def forward(self, x, index):
            return torch.zeros_like(x).index_add(0, index[1], self.lin(x)[index[0]]).tanh()

    torch.manual_seed(0)
    x, index = torch.randn(30, 8), torch.randint(30, (2, 200))
"""


def python(folder, *arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    environment.pop("DGLBACKEND", None)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200, **options)


def reported(done):
    """The cells of the table of modules."""
    assert done.returncode == 0 and done.stderr.count("Where the time went") == 1, done.stderr
    rows = (re.split(r"\s{2,}", line.strip()) for line in done.stderr.splitlines())
    return [row[:4] for row in rows if len(row) == 5 and "compiled" in row[2]]


def test_all_after_the_script_is_the_scripts(write, tmp_path):
    script, theirs = str(write("")), ["--help", "--", "--html", "-m", "--compare"]
    assert parse([script, *theirs]) == Request([script], theirs, None, False)
    assert parse(["--compare", "--", script, "--"]) == Request([script], ["--"], None, True)
    page = str(tmp_path / "a b.html")
    assert parse([f"--html={page}", "-m", "a.b", *theirs]) == Request(["-m", "a.b"], theirs, page, False)
    assert parse(["--html", page, "-ma.b"]) == Request(["-m", "a.b"], [], page, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "the script is missing"),
        (["absent.py"], "no file 'absent.py'"),
        (["--epochs", "3", "model.py"], "no option '--epochs'"),
        (["-m"], "-m needs a value"),
        (["--html", "model.py", "model.py"], "is not a page, so it is left alone"),
        (["--html", "absent/page.html", "model.py"], "no folder 'absent'"),
        (["--html", ".", "model.py"], "is a folder"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(arguments, words, cli, write):
    write("print('ran')")
    result = cli("run", *arguments)
    assert result.exit_code == 2 and words in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


def test_help(cli):
    assert "--compare" in cli("run", "--help").stdout == cli("run", "--compare", "-h").stdout


@slow
@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        (["app/__main__.py"], "pass", 0),
        (["app/__main__.py"], "sys.exit(3)", 3),
        (["app/__main__.py"], "sys.exit('words')", 1),
        (["app/__main__.py"], "int('x')", 1),
        (["app/__main__.py"], "sys.excepthook = lambda *x: print(len(traceback.extract_tb(x[2]))); 1 / 0", 1),
        (["app/__main__.py"], "def", 1),
        (["app/__main__.py"], "signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        (["-m", "app"], "int('x')", 1),
        (["-m", "absent"], "pass", 1),
        (["app"], "pass", 0),
        (["app.zip"], "pass", 0),
        (["link.py"], "pass", 0),
    ],
)
def test_it_starts_and_ends_as_python_does(target, ending, status, write, tmp_path):
    (tmp_path / "app").mkdir()
    source = f"""
        import atexit, pickle, signal, sys, threading, traceback
        class Mine: pass
        def late(name):
            print(name, type(pickle.loads(pickle.dumps(Mine()))).__module__)
        print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
        print(sorted(globals()), input(), sorted({{"torch", "typer", "rich", "numpy", "dgl"}} & set(sys.modules)))
        atexit.register(late, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), late("thread"))).start()
        {ending}
    """
    (tmp_path / "link.py").symlink_to(script := write(source, "app/__main__.py"))
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(script, script.name)
    theirs, ours = (python(tmp_path, *start, *target, "--help", "--", "", input="in\n") for start in ([], RUN))
    assert ours.returncode == theirs.returncode == status and ours.stdout == theirs.stdout
    assert ours.stderr.startswith(f"{theirs.stderr}\ngnnopt run {' '.join(target)}: ")


@slow
def test_an_interrupted_job_still_writes_its_page(write, tmp_path):
    write("import os; os.chdir('..'); raise KeyboardInterrupt")
    assert python(tmp_path, *RUN, "--html", "page.html", "model.py").returncode == -signal.SIGINT
    assert "fewer than two steps" in (tmp_path / "page.html").read_text()


@slow
@pytest.mark.parametrize("imports", ["torch, torch_geometric", "torch_geometric", "dgl"])
def test_an_empty_cache_is_filled_while_a_graph_package_is_imported(write, tmp_path, monkeypatch, imports):
    if imports == "dgl":
        needs_dgl()
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path / "empty"))
    write(f"""
        import sys, {imports}
        print(sys.modules["gnnopt.runtime.backends"].build_ahead.cache_info().misses)
    """)
    assert python(tmp_path, *RUN, "model.py").stdout == "1\n"


@slow
def test_a_job_with_no_messages_never_imports_the_compiler(write, tmp_path, monkeypatch):
    monkeypatch.setenv("GNNOPT_CACHE_DIR", str(tmp_path / "empty"))
    write("""
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch

        class Loss(torch.nn.Module):
            def forward(self, scores, labels):
                return scores.log_softmax(1).gather(1, labels[:, None]).mean()

        head, loss = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), Loss()
        for _ in range(70):
            loss(head(torch.ones(5, 4)), torch.zeros(5, dtype=torch.long)).backward()
        print(torch.get_num_threads(), type(torch.__loader__).__name__)
        print({"gnnopt.capture", "torch._dynamo", "sympy", "dgl"} & set(sys.modules))
        head(torch.ones(5, 7))
    """)
    done = python(tmp_path, *RUN, "model.py")
    assert done.stdout == f"{min(2, os.cpu_count())} SourceFileLoader\nset()\n" and done.returncode == 1
    assert "No module was found" in done.stderr and "gnnopt/" not in done.stderr and "linear.py" in done.stderr


@slow
def test_comparing_changes_nothing_and_checkpoints_need_no_gnnopt(write, tmp_path):
    needs_dgl()
    name = "<b>&amp;.py"
    source = """
        import random, sys
        import dgl, torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.norm, self.sums = dgl.nn.SAGEConv(8, 8, "mean"), nn.BatchNorm1d(8), []

            def forward(self, graph, x):
                x += 1
                h = nn.functional.dropout(self.norm(self.conv(graph, x)), 0.5, self.training)
                self.sums.append(h.sum().item())
                return h

        if __name__ == "__main__":
            torch.manual_seed(0)
            graph, x = dgl.graph(tuple(torch.randint(30, (2, 200))), num_nodes=30), torch.randn(30, 8)
            model = Net()
            for y in torch.utils.data.DataLoader(torch.randn(6, 8), num_workers=1):
                model(graph, x).mul(y).sum().backward()
            torch.save([model, [p.grad for p in model.parameters()], x, torch.get_rng_state()], sys.argv[1])
    """
    write(source, name)
    plain = python(tmp_path, *RUN, name, "plain.pt")
    compared = python(tmp_path, *RUN, "--compare", "--html", "page.html", name, "compared.pt")
    for done in (plain, compared):
        assert reported(done) == [["Net", f"{name}:10", "partly compiled", "6"]] and not done.stdout
        assert f"{name}:13: the model reads a tensor's value in Python" in done.stderr
    assert re.search(r"Net +\S+ +training +3 .*x\n", compared.stderr) and "Eager beside" not in plain.stderr
    saved = [zipfile.ZipFile(tmp_path / file) for file in ("plain.pt", "compared.pt")]
    first, second = ([archive.read(x) for x in archive.namelist() if "serialization_id" not in x] for archive in saved)
    assert first == second and not any(b"gnnopt" in x for x in first)

    page = BeautifulSoup((tmp_path / "page.html").read_text(), "html.parser")
    assert page.h1.text.startswith(f"gnnopt run {name}: ") and not page.select("b, script, link, [src], [href]")
    assert {"loading", "model, forward", "model, backward"} <= {x.title.text for x in page.select("svg path")}
    assert not list(tmp_path.glob("gnnopt-run-*"))


@slow
def test_children_are_compiled_however_they_start(write, tmp_path):
    source = """
    import subprocess, sys

    def train(rank, model):
        for _ in range(3):
            model(x, index).sum().backward()

    if __name__ == "__main__" and sys.argv[1:]:
        train(0, Conv())
    elif __name__ == "__main__":
        for method in ("fork", "spawn"):
            torch.multiprocessing.start_processes(train, (Conv(),), start_method=method)
        subprocess.run([sys.executable, __file__, "again"], check=True)
    """
    write(MODEL + source)
    done = python(tmp_path, *RUN, "model.py")
    assert reported(done) == [["Conv (x3)", "model.py:9", "compiled", "9"]] and "of 4 processes" in done.stderr


@slow
def test_ranks_train_together_and_one_reports(write, tmp_path):
    source = """
    import os
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Conv())
    for _ in range(3):
        model.zero_grad()
        model(x + rank, index).sum().backward()
    eager = Conv()
    eager.load_state_dict(model.module.state_dict())
    sum(eager.forward(x + other, index).sum() / 2 for other in range(2)).backward()
    torch.save([model.module.lin.weight.grad, eager.lin.weight.grad], f"{rank}.pt")
    torch.distributed.destroy_process_group()
    """
    write(MODEL + source)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = python(tmp_path, *torchrun, *RUN, "--compare", "model.py")
    assert reported(done) == [["Conv", "model.py:9", "compiled", "3"]] and "first of 2 ranks" in done.stderr
    for rank in range(2):
        torch.testing.assert_close(*torch.load(tmp_path / f"{rank}.pt"), rtol=1e-4, atol=1e-4)
