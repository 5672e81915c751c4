import copy
import functools
import pickle
from collections import OrderedDict

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import DATA, DEVICE, ROOT, assert_close, dgl, dglnn, needs_dgl
from torch import nn

import gnnopt
from gnnopt import models
from gnnopt.quant.integer_op import IntegerOp, Stages
from gnnopt.quant.ranges import find
from gnnopt.quant.reference import Integers


def test_saving(tmp_path):
    args, path = (torch.randn(45, 37), torch.randint(45, (2, 150))), tmp_path / "model.pt"
    saved, other = (gnnopt.quantize(pyg.GCNConv(37, 20), args, bits=3) for _ in range(2))
    state, before = saved.state_dict(), other(*args)
    assert state["format"].tolist() == [2, 3]
    assert state.keys() == {"format", "lengths", "matrices.0.planes", "matrices.0.ranges", "model.bias"}
    assert state["lengths"].tolist() == [37]
    assert state["matrices.0.planes"].shape == (3, 20, 2)
    assert not any(x.shape == (20, 37) for x in state.values())
    torch.save(state, path)
    (tmp_path / "cut.pt").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        other.load(tmp_path / "cut.pt")
    for change, message in [
        ({"format": torch.tensor([3, 3])}, "upgrade"),
        ({"features.0.ranges": torch.ones(1)}, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state | change)
    assert torch.equal(other(*args), before)
    assert torch.equal(other.load(path)(*args), saved(*args))
    assert torch.equal(copy.deepcopy(saved)(*args), saved(*args))


def perceptron(*widths):
    return gnnopt.quantize(nn.Sequential(*map(nn.Linear, widths, widths[1:])), (torch.randn(4, widths[0]),), bits=3)


cached_perceptron = functools.cache(perceptron)


def test_a_refused_state_changes_nothing(tmp_path):
    own, path, x = perceptron(37, 5), tmp_path / "model.pt", torch.randn(4, 37)
    state, before, wider = copy.deepcopy(own.state_dict()), own(x), perceptron(40, 5).state_dict()
    other = state | {"model.0.bias": torch.ones(5), "matrices.0.ranges": torch.ones(2, 5)}
    for refused, message in [
        (perceptron(37, 5, 5).state_dict(), "this one has no matrices.1"),
        (perceptron(35, 5).state_dict(), r"have \[35\] inputs"),
        (wider, r"have \[40\] inputs"),
        (wider | {"lengths": state["lengths"]}, "more than 37 inputs"),
        ({name: x for name, x in other.items() if name != "lengths"}, "lengths is missing"),
        (other | {"format": torch.tensor([2, 4])}, "4 bits"),
        (other | {"format": torch.tensor([0, 3])}, "no such format"),
        *((other | {"format": x}, "no format") for x in (1, torch.tensor(1), torch.tensor([1]), torch.ones(2))),
        *(
            (other | {"model.0.bias": x}, "bias")
            for x in (None, torch.ones(5, device="meta"), torch.ones(5).to_sparse())
        ),
        *((x, "not a state_dict") for x in (torch.ones(2), [state], {1: 2})),
        (nn.Linear(37, 5), "not a saved state_dict"),
    ]:
        torch.save(refused, path)
        with pytest.raises(ValueError, match=message):
            own.load(path)
    torch.testing.assert_close(own.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(own(x), before)
    nn.Sequential(own).load_state_dict({f"0.{name}": x for name, x in other.items()})
    assert not torch.equal(own(x), before)


def in_format_one(state, noted=False):
    """`noted` keeps the widths where the last release of that format had them."""
    old = OrderedDict(state | {"format": torch.tensor([1, state["format"][1]])})
    lengths = old.pop("lengths").tolist()
    if noted:
        old._metadata = {"": {"lengths": lengths}}
    return old


@pytest.mark.parametrize("copied", [dict, in_format_one, functools.partial(in_format_one, noted=True)])
def test_a_state_of_another_width_is_refused(copied):
    own, x = cached_perceptron(37, 20, 16), torch.randn(4, 37)
    own.load_state_dict(copied(own.state_dict()))
    before = own(x)
    for widths in [(33, 20, 16), (36, 20, 16), (38, 20, 16), (64, 20, 16), (20, 20, 16), (37, 19, 16), (37, 20, 15)]:
        for strict in (True, False):
            with pytest.raises(ValueError, match="another model's"):
                own.load_state_dict(copied(cached_perceptron(*widths).state_dict()), strict=strict)
    assert torch.equal(own(x), before)


def test_last_inputs_that_look_like_padding_load_once_the_width_is_known():
    model, x = nn.Linear(37, 16), torch.randn(4, 37)
    model.weight.data[:, -1] = -0.2
    saved, own = gnnopt.quantize(model, (x,), bits=3), gnnopt.quantize(nn.Linear(37, 16), (x,), bits=3)
    old = in_format_one(state := saved.state_dict())
    with pytest.raises(ValueError, match=r"seems to have 36 inputs.*set state\['lengths'\] = torch.tensor\(\[37\]\)"):
        own.load_state_dict(old)
    for known in (dict(state), in_format_one(state, noted=True), old | {"lengths": torch.tensor([37])}):
        (fresh := copy.deepcopy(own)).load_state_dict(known)
        assert torch.equal(fresh(x), saved(x))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path):
    own, path, refused = perceptron(37, 5), tmp_path / "model.pt", 0
    torch.save(state := copy.deepcopy(own.state_dict()), path)
    content = path.read_bytes()
    # The last place is that of the mark of a folder.
    for place in [*range(0, len(content), 11), content.rindex(b"model/data/2") - 8]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        try:
            torch.testing.assert_close(own.load(path).state_dict(), state, rtol=0, atol=0)
        except ValueError:
            refused += 1
    assert refused > len(content) // 22


def test_format_one_is_read_as_written():
    graph, x = dgl.graph(([0, 1], [1, 0])), torch.tensor([[0.0, 3, 1], [3, 0, 0]])
    quantised = gnnopt.quantize(dglnn.GraphConv(3, 1, bias=False), (graph, x), bits=2)
    planes = torch.tensor([[[0b101]], [[0b110]]], dtype=torch.int32)  # The codes 1, 2 and 3.
    ranges = {"matrices.0.ranges": torch.tensor([[2.0], [-2]]), "features.0.ranges": torch.tensor([[5.0], [0]])}
    quantised.load_state_dict({"format": torch.tensor([1, 2]), "matrices.0.planes": planes, **ranges})
    assert quantised(graph, x).tolist() == [[0], [10]]


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_calibrated_ranges_serve_only_while_they_suit(backend):
    def forward(self, x, index):
        return torch.zeros_like(x).index_add(0, index[1], x[index[0]])

    device = DEVICE if backend == "triton" else "cpu"
    x, index = torch.rand(24, 4, device=device), torch.arange(24, device=device).expand(2, -1)
    model = type("Sum", (nn.Module,), {"forward": forward})()
    fresh, old = (gnnopt.quantize(model, (x, index), backend=backend) for _ in range(2))
    ranges = {"features.0.ranges": torch.tensor([[1 / 255], [0]]).repeat(1, 4)}
    old.load_state_dict(in_format_one(fresh.state_dict()) | ranges)
    assert_close([old(x, index)], [(x * 255).round() / 255])
    long, short, wide = x.clone(), x.clone(), x.clone()
    long[7], short[7], wide[:, 2] = 100 * x[7], x[7] / 1000, 2 * x[:, 2]
    for other in (2 * x, x / 2, x - 1, long, short, wide):
        assert torch.equal(old(other, index), fresh(other, index))
    assert old(x[:0], index[:, :0]).shape == (0, 4)
    old.load_state_dict(fresh.state_dict())
    assert torch.equal(old(x, index), fresh(x, index))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("tolerance", [1.25, None])
def test_calibrated_ranges_never_clip_a_hub(bits, tolerance):
    """Files exported in format 1 name no tolerance."""
    stored, op = (
        find(x := torch.randn(1000, 16), bits)[0] * 1.01,
        IntegerOp(None, "quantise", 16, output="columns", ranges=0),
    )
    run = Stages(Integers(), bits, [], [stored], tolerance).run
    assert torch.equal(run(op, x).statistics, stored)
    x[500] *= 1000
    assert torch.equal(run(op, x).statistics, find(x, bits)[0])


def test_a_module_pickled_whole_in_format_one_loads_and_saves_states():
    args = torch.randn(9, 4), torch.randint(9, (2, 20))
    old, new = (gnnopt.quantize(pyg.GCNConv(4, 3), args) for _ in range(2))
    old.format[0], old.features[0].ranges = 1, torch.ones(2, 3)
    del old.features[0].width
    old = pickle.loads(pickle.dumps(old))
    assert old.state_dict()["format"].tolist() == [2, 8]
    old.load_state_dict(new.state_dict())
    assert torch.equal(old(*args), new(*args))


@pytest.mark.parametrize("release", ["d6069d2", "c4b4756"])
def test_a_released_state_follows_the_input_and_is_saved_anew(release, tmp_path):
    if not (folder := DATA.parent / "released" / release).exists():
        pytest.skip("released files are outside data, and ../shared is absent")
    needs_dgl()
    expected, graph, model = (
        torch.load(folder / f"{x}.pt", weights_only=False) for x in ("expected", "graph", "compiled")
    )
    x, model = expected["x"], model.eval()
    old, new, wider = (
        gnnopt.quantize(models.GCN(n, 8, 4), (graph, torch.randn(len(x), n)), bits=4) for n in (16, 16, 17)
    )
    with pytest.raises(ValueError, match="another model's"):
        wider.load(folder / "quantised.pt")
    torch.save(state := old.load(folder / "quantised.pt").state_dict(), tmp_path / "new.pt")
    assert state["format"].tolist() == [2, 4]
    assert_close([new.load(tmp_path / "new.pt")(graph, x)], [expected["quantised"]])
    assert torch.equal(old.partition(graph, x, parts=3)(), old(graph, x))
    gnnopt.export(old, (graph, x), tmp_path / "new.gnnopt")
    exported = gnnopt.load(tmp_path / "new.gnnopt")
    for features in (x, 50 * x):
        wanted = model(graph, features)
        assert (old(graph, features) - wanted).norm() < 0.2 * wanted.norm()
        assert torch.equal(exported(graph, features), old(graph, features))


def test_a_file_exported_in_format_one_follows_the_input():
    """Its kernels know neither fresh ranges nor levels. Its biases are too small to matter at these magnitudes."""
    folder = ROOT / "tests" / "deploy" / "format1"
    (x, index), _ = torch.load(folder / "results.pt")["quantised"]
    loaded = gnnopt.load(folder / "quantised.gnnopt")
    x[0] *= 1000
    small, large = loaded(2**20 * x, index), loaded(2**24 * x, index)
    assert (large - 16 * small).norm() < 0.01 * large.norm()
