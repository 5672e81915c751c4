import pytest
from helpers import assert_close, randn, random_graph, results

import gnnopt
from gnnopt import models
from gnnopt.models import layers


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN", "GAT", "GATv2", "EdgeConvNet", "MoNet"])
def test_own_layers_equal_dgls_eagerly_and_compiled(name):
    kind, graph, x = getattr(models, name), random_graph(), randn(30, 10)
    theirs = kind(10, 16, 3, dropout=0.0).double()
    ours = kind(10, 16, 3, dropout=0.0, layers=layers).double()
    assert type(ours.first).__module__ == layers.__name__
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.3)
    ours.load_state_dict(theirs.state_dict())

    def by_name(model, graph):
        names = ["output", "x", *dict(model.named_parameters())]
        return dict(zip(names, results(model, (graph, x)), strict=True))

    expected = by_name(theirs, graph)
    for model in (ours, gnnopt.compile(ours, strict=True)):
        found = by_name(model, gnnopt.Graph.from_dgl(graph))
        assert found.keys() == expected.keys()
        assert_close([found[key] for key in expected], expected.values())
