"""Models in DGL's style on a gnnopt.Graph."""

import pytest
import torch
from helpers import Layer, assert_close, assert_matches, dgl, fn, output_of, randn, random_graph, results, start_python

import gnnopt


def model_with(functions, softmax):
    def forward(self, g, x):
        g.ndata["x"] = x / g.out_degrees().clamp(min=1)[:, None]
        g.apply_edges(functions.u_dot_v("x", "x", "score"))
        g.edata["a"] = softmax(g, g.edata["score"]) * g.num_edges() / g.num_nodes()
        g.update_all(functions.u_mul_e("x", "a", "m"), functions.max("m", "y"))
        back = g.reverse()
        back.update_all(functions.copy_u("y", "m"), lambda n: {"z": n.mailbox["m"].mean(1) * n.data["x"]})
        return back.ndata["z"], x[g.edges()[0]]

    return Layer(forward)


def test_eager_and_compiled_equal_dgl():
    graph, x = random_graph(loops=False, isolated=2), randn(30, 4)
    expected = results(model_with(fn, dgl.ops.edge_softmax), (graph, x))
    model, ours = model_with(gnnopt.function, gnnopt.ops.edge_softmax), gnnopt.Graph.from_dgl(graph)
    assert_close(results(model, (ours, x)), expected)
    assert_matches(model, ours, x)
    assert not ours.ndata


def test_counts_are_numbers_and_methods_in_a_trace_too():
    model = Layer(lambda self, g, x: x.new_zeros(g.num_nodes, 2).index_add(0, g.dst, x[g.src]) / g.num_edges())
    assert_matches(model, gnnopt.Graph.from_dgl(random_graph()), randn(30, 2))


def test_a_feature_needs_a_row_for_each_node():
    with pytest.raises(ValueError, match=r"has 2 rows .* nodes is 3"):
        gnnopt.Graph([0], [1], 3).ndata["x"] = torch.ones(2)


def test_with_no_dgl_installed():
    source = """
        sys.modules["dgl"] = None
        import torch, gnnopt
        from gnnopt import function as fn

        class Attention(torch.nn.Module):
            def forward(self, g, x):
                g.ndata["x"] = x
                g.apply_edges(fn.u_dot_v("x", "x", "score"))
                g.edata["a"] = gnnopt.ops.edge_softmax(g, g.edata["score"])
                g.update_all(fn.u_mul_e("x", "a", "m"), fn.sum("m", "y"))
                return g.ndata["y"]

        graph, x = gnnopt.Graph(*torch.ones(9, 9).nonzero().T, 9), torch.randn(9, 4)
        torch.testing.assert_close(gnnopt.compile(Attention(), strict=True)(graph, x), (x @ x.T).softmax(1) @ x)
        print(sorted(graph.ndata))
    """
    assert output_of(start_python(source)).strip() == "['x', 'y']"
