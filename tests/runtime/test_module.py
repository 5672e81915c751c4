"""The compiled module and the original are one model."""

import copy
import io
import json

import pytest
import torch
from helpers import (
    Plain,
    assert_close,
    assert_matches,
    dglnn,
    gather_and_sum,
    needs_dgl,
    output_of,
    randn,
    random_graph,
    results,
    start_python,
)
from layers import build, inputs

import gnnopt
from gnnopt.models import GAT, GCN
from gnnopt.runtime.module import _restore, options_of


@pytest.fixture
def args():
    return random_graph(), randn(30, 10)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "cuda"}, ValueError, "unknown backend 'cuda'; choose from"),
        ({"passes": ["fuse", "inline"]}, ValueError, "unknown pass 'inline'"),
        ({"passes": "fuse"}, TypeError, "collection of names"),
        ({"strict": "no"}, TypeError, "strict must be True or False"),
        ({"mode": "fast"}, TypeError, "mode"),
    ],
)
def test_unknown_options(options, error, message):
    with pytest.raises(error, match=message):
        gnnopt.compile(build("gcn"), **options)


@pytest.mark.parametrize("function", [gnnopt.compile, gnnopt.explain])
def test_only_what_can_be_called_is_compiled(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, a function or a method, not str"):
        function("model.pt")


def test_state_is_shared_both_ways(args):
    model, other = GCN(10, 8, 3).double(), GCN(10, 8, 3).double()
    compiled = assert_matches(model, *args)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
    compiled.load_state_dict(other.state_dict())
    assert torch.equal(model.first.weight, other.first.weight)
    compiled.note, model.other_note = 1, 2
    assert (model.note, compiled.other_note) == (1, 2)
    assert compiled.eval() is compiled and not model.training
    assert_close([compiled(*args)], [other.eval()(*args)])


def test_changing_type_and_freezing(args):
    compiled = assert_matches(model := build("gat"), *args)
    model.attn_l.requires_grad_(False)
    assert_matches(model, *args, compiled=compiled)
    assert_matches(model, args[0], randn(30, 10, dtype=torch.float32), compiled=compiled.to(torch.float32))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_compiled_and_independent(duplicate, args):
    compiled = assert_matches(model := build("gat"), *args, passes=["fuse"])
    twin, expected = duplicate(compiled), results(model, args)
    model.fc.weight.data.zero_()
    assert options_of(twin) == options_of(compiled)
    assert_close(results(twin, args), expected)


def test_a_newer_saved_format_is_refused():
    with pytest.raises(ValueError, match="format 99; upgrade"):
        _restore(99, build("gcn"))


def test_alternating_modes_compiles_each_once(args, work):
    model = GAT(10, 8, 3).double()
    compiled = gnnopt.compile(model, strict=True)
    for _ in range(2):
        work.clear()
        compiled.train()(*args).sum().backward()
        assert not torch.equal(compiled(*args), compiled(*args))
        with torch.no_grad():
            assert_close([compiled.eval()(*args)], [model(*args)])
        with torch.inference_mode():
            assert_close([compiled(*args)], [model(*args)])
    assert work == []


def test_explain_changes_nothing_and_gives_plain_data():
    model, args = dglnn.EdgeConv(10, 4, batch_norm=True).double(), inputs("edgeconv", random_graph())
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = gnnopt.explain(model, *args)
    assert_close([*model.state_dict().values(), torch.get_rng_state()], [*state.values(), generator])
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert report.rewrites and all(kernel.source in str(report) for kernel in report.kernels)


def test_importing_gnnopt_imports_no_optional_library():
    source = "import gnnopt; print(sorted({'dgl', 'torch_geometric', 'triton'} & set(sys.modules)))"
    assert output_of(start_python(source)) == "[]\n"


@pytest.mark.parametrize("fault", ["raise OSError('libdgl is broken')", "import no_such_module"])
def test_a_broken_dgl_gives_the_cause_and_the_cure(fault, tmp_path):
    (tmp_path / "dgl.py").write_text(fault)
    source = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        import gnnopt
        try:
            gnnopt.import_dgl()
        except ImportError as error:
            print(error)
    """
    message = output_of(start_python(source))
    assert ("libdgl is broken" in message or "no_such_module" in message) and "pip install" in message


def test_import_dgl_works_after_a_plain_import_has_failed():
    needs_dgl()
    source = """
        import contextlib, gnnopt
        with contextlib.suppress(Exception):
            import dgl
        print(gnnopt.import_dgl().graph(([0], [1])).num_nodes())
    """
    assert output_of(start_python(source)).endswith("2\n")


@pytest.mark.usefixtures("no_stored_plans")
def test_a_long_first_call_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def first_call():
        gnnopt.compile(Plain(lambda self, x, index: gather_and_sum(x, index)))(randn(9, 3), torch.randint(9, (2, 20)))

    monkeypatch.setattr("gnnopt.log.PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")
    first_call()
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    first_call()
    assert "gnnopt is compiling Plain.forward" in terminal.getvalue()
