"""What looks as if it needed real values, and does not."""

import copy
import weakref

import numpy as np
import pytest
import torch
from helpers import Plain, assert_close, assert_matches, gather_and_sum, randn
from torch_geometric.data import Data

import gnnopt


def inputs(nodes=12):
    return randn(nodes, 4), torch.randint(nodes, (2, 3 * nodes))


def by_scalars(self, x, index, counts, volume):
    total = torch.zeros(counts.sum(), 4, dtype=x.dtype).index_add(0, index[1], x[index[0]])
    return total / (volume if volume > 0.5 else 0.5)


def test_a_number_in_a_tensor_is_a_size_or_a_guard(work):
    compiled = gnnopt.compile(model := Plain(by_scalars), strict=True)
    for nodes, volume in [(12, 2.0), (15, 3.0), (15, 0.1), (9, 0.2), (9, 4.0)]:
        assert_matches(model, *inputs(nodes), torch.tensor(nodes + 2), torch.tensor(volume), compiled=compiled)
    assert work.count("capture") == 2
    assert not gnnopt.explain(compiled, *inputs(), torch.tensor(12), torch.tensor(1.0)).breaks


def counting(self, x, index):
    self.step += 1
    return gather_and_sum(x, index) * (2 if self.step % 3 else -1) + self.step.item()


def test_a_scalar_is_read_as_the_call_has_left_it():
    (model := Plain(counting)).register_buffer("step", torch.tensor(0))
    compiled, given = gnnopt.compile(copy.deepcopy(model), backend="reference"), inputs()
    for _ in range(7):
        assert_close(compiled(*given), model(*given))
    assert compiled.step == 7


def returns_arrays(self, x, index):
    y = gather_and_sum(x, index).detach()
    made = {"y": y.numpy(), "list": [y.sum(0).numpy()]}
    y.mul_(2)
    return made | {"again": made["y"], "tensor": y}


def test_an_array_that_is_only_returned_is_made_afterwards():
    compiled, given = gnnopt.compile(model := Plain(returns_arrays), backend="reference"), inputs()
    for _ in range(2):
        ours, theirs = compiled(*given), model(*given)
        assert np.allclose(ours["y"], theirs["y"]) and np.allclose(ours["list"][0], theirs["list"][0])
        assert ours["again"] is ours["y"] and np.shares_memory(ours["y"], ours["tensor"].numpy())
    assert not gnnopt.explain(compiled, *given).breaks


def edit(array, y):
    array[0] = 5
    return 1


USES = {
    "edited": edit,
    "shape": lambda array, y: array.shape[0],
    "truth": lambda array, y: 2 if array[0, 0] > 0 else 3,
    "class": lambda array, y: isinstance(array, np.ndarray) + (array is None) + (type(array) is np.ndarray),
    "loop": lambda array, y: sum(float(row[0]) for row in array),
    "numpy": lambda array, y: float(np.sum(np.stack([array, array]))),
    "torch": lambda array, y: torch.from_numpy(array) + torch.tensor(array),
    "operator": lambda array, y: torch.as_tensor(1 + array * 2),
    "text": lambda array, y: len(f"{array.dtype}{[array][0].ndim}"),
    "after a break": lambda array, y: (y.sum().item(), y.add_(1), float(array.max()))[2],
    "unpacked": lambda array, y: len([*array]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_array_that_is_used_is_real(use):
    def function(x, index):
        y = gather_and_sum(x, index).detach()
        factor = use(y.numpy(), y)
        return y * factor

    compiled = gnnopt.compile(function, backend="reference")
    for given in (inputs(), inputs(), inputs(9)):
        assert_close(compiled(*given), function(*given))


def copies(self, data):
    data = copy.copy(data)
    data.x = gather_and_sum(data.x, data.edge_index)
    return data, Data(x=data.x * data.num_nodes), weakref.ref(data)


def test_a_model_may_make_pyg_data():
    compiled, given = gnnopt.compile(model := Plain(copies), backend="reference"), Data(*inputs())
    for _ in range(2):
        (ours, new, weak), (theirs, other, _) = compiled(given), model(given)
        assert_close([ours.x, new.x], [theirs.x, other.x])
        assert ours._store._parent() is ours is weak() and new._store._parent() is new and ours.x is not given.x
    assert not gnnopt.explain(compiled, given).breaks


def test_a_loop_over_a_batch_of_one_graph():
    def function(x, index, batch):
        found, totals = [None], x.new_zeros(len(batch.bincount()), 4).index_add(0, batch, gather_and_sum(x, index))
        for i, total in enumerate(totals):
            found[i] = total
        return found

    given = *inputs(), torch.zeros(12, dtype=torch.long)
    assert_close(gnnopt.compile(function, backend="reference", strict=True)(*given), function(*given))
