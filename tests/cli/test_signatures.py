"""How a bare module is called."""

import json

import pytest

MODEL = """
import torch
from torch_geometric.nn import GCNConv, global_mean_pool

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(16, 4)

    def forward(self, {}):
        return {}
"""


@pytest.mark.parametrize(
    ("command", "parameters", "body"),
    [
        ("profile", "data", "self.conv(data.x, data.edge_index)"),
        ("explain", "g, scale=2", "global_mean_pool(self.conv(g.x, g.edge_index), g.batch, g.num_graphs) * scale"),
    ],
)
def test_a_model_that_takes_pygs_data(command, parameters, body, cli, write):
    write(MODEL.format(parameters, body))
    result = cli(command, "model.py:Net", "--graph", "g.npz", "--json")
    assert not result.exit_code and json.loads(result.stdout)["width"] == 16, result.output


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("x, edge_index, weights", "self.conv(x, edge_index, weights)"),
        ("x, adjacency", "adjacency @ x"),
        ("data", "self.conv(data.z.float(), data.edge_index)"),
    ],
)
def test_any_other_is_told_that_the_factory_can_return_the_arguments(parameters, body, cli, write):
    write(MODEL.format(parameters, body))
    result = cli("explain", "model.py:Net", "--graph", "g.npz")
    assert result.exit_code == 1 and "let the factory return them" in result.stderr, result.output
