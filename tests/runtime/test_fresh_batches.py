"""What a step on a device costs the host, counted on a stand-in for one."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DATA, DEVICE, ROOT, Layer, Plain, any_graph, assert_close, dataset, propagate, randn, results
from torch import nn

import gnnopt
from gnnopt.graph.structure import IdOutOfRange

pytest.importorskip("triton")
from far_device import FAR, far_device, moved

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the stand-in for a device needs Triton's interpreter")
FRESH = (
    *("sampled_sage", "nbfnet", "gin_virtual", "gps", "pna", "gated_gcn", "egnn", "schnet_forces", "painn_forces"),
    *("nequip_forces", "dmpnn", "dcrnn", "topk_pool", "neurosat"),
)


def molecules():
    """Four sets of ids: the edges' two ends, their types, and each node's graph."""

    def forward(self, x, index, kind, batch):
        x = x.index_add(0, index[1], (x[index[0]] * self.table[kind]).tanh())
        return x.new_zeros(3, 4).index_add(0, batch, x)

    return Plain(forward, table=(5, 4))


def batch_of(nodes):
    index = torch.randint(nodes, (2, 3 * nodes))
    return [randn(nodes, 4), index, torch.randint(5, (3 * nodes,)), torch.arange(nodes) * 3 // nodes]


def sent(args):
    return [x.detach().to(FAR).requires_grad_(x.requires_grad) for x in args]


def waits(traffic, model, batches):
    """In the last step."""
    for batch in map(sent, batches):
        traffic.clear()
        sum(y.sum() for y in torch.utils._pytree.tree_leaves(model(*batch))).backward()
    return traffic.waits


def test_all_of_a_fresh_batchs_ids_share_one_wait():
    model, batches = molecules(), [batch_of(n) for n in (9, 12, 15)]
    batches[-1][1][0, 0] = -1
    expected = results(model, batches[-1])
    with far_device() as traffic:
        compiled = gnnopt.compile(moved(model), backend="triton", strict=True)
        assert waits(traffic, compiled, batches) == 1
        assert traffic.kernels
        assert_close([x.cpu() for x in results(compiled, sent(batches[-1]))], expected)


@pytest.mark.parametrize(("place", "bad"), [(1, 9), (1, -10), (1, 2**32), (2, 5), (3, 3)])
def test_a_bad_id_on_a_device_raises_before_a_kernel_walks_it(place, bad):
    batch = batch_of(9)
    batch[place][..., -1] = bad
    with far_device() as traffic:
        compiled = gnnopt.compile(moved(molecules()), backend="triton", strict=True)
        with pytest.raises(IdOutOfRange):
            compiled(*sent(batch))
        assert place == 3 or not traffic.kernels


@pytest.mark.slow
@pytest.mark.parametrize("name", FRESH)
def test_a_workload_on_fresh_batches_waits_at_most_twice_more_than_eager(name, monkeypatch):
    dataset("proteins")
    monkeypatch.undo()
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from workloads import catalogue, inputs

    model, batch = catalogue.build(name, inputs.Inputs(DATA, 0.2 if name == "topk_pool" else 1))
    with far_device(runs_kernels=False) as traffic:
        model, counts = moved(model), []
        for each in (model, gnnopt.compile(model, backend="triton")):
            for args in map(batch, range(3)):
                args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: sent([x])[0], args)
                traffic.clear()
                catalogue.step(each, args)
            counts.append(traffic.waits)
        assert traffic.kernels and counts[1] <= counts[0] + 2


def test_a_host_graphs_feature_is_sent_once_and_again_after_an_edit():
    graph, x = any_graph(8, 20), randn(8, 4)
    graph.ndata["norm"] = norm = torch.rand(8, 4, dtype=torch.float64)
    model = Layer(lambda self, graph, x: propagate(graph, x * graph.ndata["norm"]))
    with far_device() as traffic:
        compiled, (far,) = gnnopt.compile(model, backend="triton", strict=True), sent([x])
        compiled(graph, far)
        for edit, writes in [
            (bool, []),
            (lambda: norm.mul_(2), [32]),
            (lambda: norm.numpy().fill(3), [32]),
            (bool, []),
        ]:
            edit()
            traffic.clear()
            y = compiled(graph, far)
            assert traffic.writes == writes
            assert_close([y.cpu()], [model(graph, x)])


@pytest.mark.parametrize("training", [True, False])
def test_cudnns_batch_norm_on_three_axes_is_fused(training):
    """torch calls it for CUDA tensors. Here the model does, and only the compiled one could run."""

    def with_norm(norm):
        def forward(self, x, index):
            state = self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var
            return torch.zeros_like(x).index_add(0, index[1], norm(x[index[0]] * x[index[1]], *state).relu())

        return Plain(forward, norm=nn.BatchNorm1d(3))

    ours = with_norm(lambda x, *state: torch.cudnn_batch_norm(x, *state, training, 0.1, 1e-5)[0])
    theirs = with_norm(lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, training, 0.1, 1e-5))
    args = randn(10, 3, 4), torch.randint(10, (2, 40))
    assert_close(results(gnnopt.compile(ours, strict=True), args), results(theirs, args))
    assert_close(ours.buffers(), theirs.buffers())
    report = gnnopt.explain(ours, *args)
    # In evaluation, `F.batch_norm` becomes arithmetic before torch can choose cuDNN.
    assert report.kernels and not (training and report.materialised)
