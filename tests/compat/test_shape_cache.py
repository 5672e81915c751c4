import gc

import pytest
import torch
from helpers import Plain, gather_and_sum, randn

import gnnopt
from gnnopt.compat.fakes import FakeTensorMode, symbolic_shape_rules
from gnnopt.compat.shape_cache import Fakes
from gnnopt.compat.symbols import Symbols, example_of, typical
from gnnopt.compat.tensors import storage_of

USES = [
    lambda x: x.relu(),
    lambda x: x.T * 2,
    lambda x: (x * 1, x.long() * 1, x.long() * 1.0, x.long() * True),
    lambda x: x[:, 2:].unsqueeze(1),
    lambda x: x.split(2, 1),
    lambda x: x.view(-1, 2),
    lambda x: x.T.reshape(-1),
    lambda x: x.view(torch.int32),
    lambda x: torch.cat([x, x[1:]]),
    lambda x: x[x[:, 0].long()],
    lambda x: x.clone().add_(1),
    lambda x: x.max(1),
    lambda x: x @ x.T,
    lambda x: x.new_zeros(x.shape[0] + 1),
]


def described(make_mode, use):
    symbols = Symbols()
    with make_mode(symbols):
        xs = [torch.empty(symbols.at_least_two(f"n{rows}", rows), 6) for rows in (10, 20)]
        pairs = [(x, y) for x in xs * 2 for y in torch.utils._pytree.tree_leaves(use(x))]
    storages = [storage_of(x) for pair in pairs for x in pair]
    layouts = [(y.dtype, y.shape, y.stride(), y.storage_offset(), example_of(y.numel())) for _, y in pairs]
    return str(layouts), list(map(storages.index, storages)), set(symbols.assumptions())


@pytest.mark.parametrize("use", USES)
def test_what_is_remembered_equals_what_torch_works_out(use):
    def plain(symbols):
        mode = FakeTensorMode(shape_env=symbols)
        mode.cache_enabled = False
        return mode

    assert described(Fakes, use) == described(plain, use)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 3)])
@pytest.mark.parametrize("axes", [[-1], [0], [-2, -1]])
def test_a_norm_has_eagers_shape(shape, axes):
    expected = torch.linalg.vector_norm(torch.ones(shape), dim=axes).shape
    with Fakes(Symbols()), symbolic_shape_rules():
        assert torch.linalg.vector_norm(torch.empty(shape), dim=axes).shape == expected


def test_other_symbols_share_an_answer_unless_something_is_assumed_of_them(monkeypatch):
    symbols, asked, dispatch = Symbols(), [], FakeTensorMode.dispatch
    with Fakes(symbols):
        a, b, c, d = (torch.empty(symbols.at_least_two(name, 10), 6) for name in "abcd")
        monkeypatch.setattr(FakeTensorMode, "dispatch", lambda *args: (asked.append(args[1]), dispatch(*args))[1])
        a.relu(), b.relu()
        assert asked.count(torch.ops.aten.relu.default) == 1
        a[:5], b[:5], a + b, c + d
    assert {x for assumption in symbols.assumptions() for x in assumption.free_symbols} == set(symbols.examples)
    assert (str(c.shape), typical(3 * c.shape[0])) == (str(d.shape), 24)


def test_full_collections_are_put_off_only_while_a_model_is_compiled():
    before, seen = gc.get_threshold(), []
    model = Plain(lambda self, x, index: (seen.append(gc.get_threshold()), gather_and_sum(x, index))[1])
    compiled = gnnopt.compile(model, backend="reference")
    for _ in range(2):
        compiled(randn(5, 2), torch.randint(5, (2, 9)))
    assert seen[0][2] > before[2]
    assert seen[1] == gc.get_threshold() == before
