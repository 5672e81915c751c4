import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Layer, assert_close, assert_matches, dglnn, fenced, propagate, randn, random_graph

from gnnopt.kernels.cpu import dense
from gnnopt.kernels.cpu.toolchain import find_toolchain


def both(toolchain, x, matrix, bias, y, by_columns=False):
    gradients = dense.transposed(toolchain, x, y, by_columns=by_columns, with_sum=bias is not None)
    return [dense.product(toolchain, x, matrix, bias), *gradients]


@pytest.mark.parametrize(
    ("depth", "width", "vector_bytes", "dtype"),
    [
        (1, 1, 32, torch.float32),
        (64, 64, 32, torch.float32),
        (100, 7, 16, torch.float64),
        (13, 100, 64, torch.float32),
        (293, 24, 32, torch.float64),
        (293, 7, 32, torch.float16),
        (3, 100, 64, torch.bfloat16),
    ],
)
def test_products_match_float64_and_stay_inside_their_tensors(depth, width, vector_bytes, dtype, monkeypatch):
    toolchain, rng = dataclasses.replace(find_toolchain(), vector_bytes=vector_bytes), random.Random(depth)
    monkeypatch.setattr(dense, "multiplies_on_tiles", lambda dtype: False)
    tolerance = torch.finfo(dtype).eps if dtype.itemsize == 2 else None
    for rows in (1, 6, 47, 513, rng.randrange(1000, 5000)):
        at_end, by_columns, has_bias = (rng.random() < 0.5 for _ in range(3))
        shapes = (rows, depth), (width, depth) if by_columns else (depth, width), (width,), (rows, width)
        x, matrix, bias, y = (fenced(torch.randn(shape, dtype=dtype), at_end) for shape in shapes)
        monkeypatch.setattr(dense, "empty", lambda shape, *_, end=at_end: fenced(torch.empty(shape, dtype=dtype), end))
        matrix = matrix.T if by_columns else matrix
        expected = x.double() @ matrix.double() + bias * has_bias, x.double().T @ y.double(), y.double().sum(0)
        found = both(toolchain, x, matrix, bias if has_bias else None, y, by_columns)
        assert_close(found[: 2 + has_bias], expected[: 2 + has_bias], tolerance)
        assert_close([dense.product(toolchain, x, matrix, y)], [x.double() @ matrix.double() + y], tolerance)


def test_the_number_of_threads_changes_no_bit():
    operands = [torch.randn(shape) for shape in ((9000, 64), (64, 64), (64,), (9000, 64))]
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(both(find_toolchain(), *operands))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *runs))


def test_an_infinity_reaches_only_the_sums_that_hold_it():
    x, matrix, bias, y = (torch.randn(shape, dtype=torch.float64) for shape in ((50, 100), (100, 7), (7,), (50, 7)))
    x[49, 99] = y[3, 6] = torch.inf
    assert_close(both(find_toolchain(), x, matrix, bias, y), [x @ matrix + bias, x.T @ y, y.sum(0)])


def layer(self, g, x):
    h = F.linear(x, self.weight, self.bias).tanh()
    return propagate(g, h) @ self.matrix + F.linear(x[..., 1:], self.frozen[:, 1:], self.bias)


@pytest.mark.usefixtures("launch_by_launch")
def test_a_product_is_added_onto_another(monkeypatch):
    used, product = [], dense.product
    monkeypatch.setattr(dense, "product", lambda *args: used.append(args[3]) or product(*args))
    assert_matches(dglnn.SAGEConv(64, 64, "mean").double(), random_graph(5000), randn(5000, 64))
    assert used[1].shape == (5000, 64)


@pytest.mark.parametrize("limit", [0, dense.MAX_TRANSPOSED])
@pytest.mark.usefixtures("launch_by_launch")
def test_compiled_models_use_them_for_first_and_second_derivatives(limit, monkeypatch):
    used, product = [], dense.product
    monkeypatch.setattr(dense, "product", lambda *args: used.append(args[2].shape) or product(*args))
    monkeypatch.setattr(dense, "MAX_TRANSPOSED", limit)
    monkeypatch.setattr(dense, "MIN_NUMBERS", 1)
    model = Layer(layer, weight=(24, 24), bias=(24,), matrix=(24, 24), frozen=(24, 24))
    model.frozen.requires_grad_(False)
    graph, x = random_graph(1500, 3000), randn(1500, 2, 24)
    compiled = assert_matches(model, graph, x)
    assert len(used) == 6

    def penalty_gradients(function):
        leaves = [x, model.weight, model.bias, model.matrix]
        first = torch.autograd.grad(function(graph, x).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    assert_close(penalty_gradients(compiled), penalty_gradients(model))
    assert_matches(model, random_graph(), randn(30, 2, 24), compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("depth", "width"), [(130, 7), (1433, 64), (800, 100)])
def test_zeros_are_skipped_unless_they_meet_an_infinity(depth, width, dtype):
    toolchain, rows = find_toolchain(), 601
    x = torch.randn(rows, depth, dtype=dtype) * (torch.rand(rows, depth) < 0.03)
    x[5], x[7, -1] = 1, torch.nan
    matrix, y = torch.randn(depth, width, dtype=dtype), torch.randn(rows, width, dtype=dtype)
    close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
    for _ in range(2):
        for start in (y[0], y):
            torch.testing.assert_close(dense.product(toolchain, x, matrix, start), x @ matrix + start, **close)
        found = dense.transposed(toolchain, x, y, by_columns=True, with_sum=True)
        torch.testing.assert_close(found, (x.T @ y, y.sum(0)), **close)
        matrix[3, 2] = y[9, 1] = torch.inf
