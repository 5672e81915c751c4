import pytest
import torch

import gnnopt

MODEL = """
    import torch

    class Model(torch.nn.Module):
        def forward(self, x, index):
            return torch.zeros_like(x).index_add(0, index[1], x[index[0]]){more}

    def make():
        return Model(), (torch.ones(5, 4), torch.randint(5, (2, 9)))
"""
pytestmark = pytest.mark.usefixtures("few_kernels")


def test_the_file_is_named_for_the_factory(cli, write):
    write(MODEL.format(more=""))
    result = cli("export", "model.py:make")
    assert result.exit_code == 0 and "Wrote make.gnnopt" in result.output and "model(x, index)" in result.output
    assert gnnopt.load("make.gnnopt")(torch.ones(2, 4), torch.tensor([[0, 0], [1, 1]]))[:, 0].tolist() == [0, 2]


def test_a_built_in_model_takes_a_graph(cli):
    result = cli("export", "gcn", "--graph", "g.npz", "--width", 8, "-o", "a b.gnnopt")
    assert result.exit_code == 0 and "weights are random" in result.output
    graph = gnnopt.Graph([0, 1, 2], [1, 2, 0], 3)
    assert len(gnnopt.load("a b.gnnopt")(graph, torch.ones(3, 8))) == 3


def test_a_refusal_names_the_line_and_no_other_file_is_overwritten(cli, write, tmp_path):
    path = write(MODEL.format(more=" * x.sum().item()"))
    result = cli("export", "model.py:make")
    assert result.exit_code and "model.py:5" in result.output and "cannot be exported" in result.output
    assert cli("export", "model.py:make", "-o", "model.py").exit_code == 2 and "class Model" in path.read_text()
    assert not list(tmp_path.glob("*.gnnopt"))
