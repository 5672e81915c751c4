"""Attention on a padded batch runs on the pairs within each graph, however it is spelt."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Plain, assert_close, assert_matches, randn, results
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import to_dense_batch

import gnnopt


def batch_of(*sizes):
    batch = torch.repeat_interleave(torch.tensor(sizes))
    return randn(len(batch), 8), torch.randint(len(batch), (2, 50)), batch


def padded(between, layer=None, **options):
    def forward(self, x, index, batch):
        dense, mask = to_dense_batch(self.conv(x, index), batch, **options)
        y, *more = ys if isinstance(ys := between(self.layer, dense, mask), list) else [ys]
        return y[mask], more

    return Plain(forward, conv=pyg.GraphConv(8, 8), layer=layer or nn.Linear(8, 24))


def skips_padding(model, args):
    report = gnnopt.explain(model, *args)
    assert not report.breaks and not report.fallbacks
    return any("real rows" in x.rule for x in report.rewrites)


def module(heads=2, batch_first=True, dropout=0.0, **options):
    def between(layer, x, mask):
        x = x if batch_first else x.transpose(0, 1)
        y = layer(x, x, x, key_padding_mask=~mask, **options)[0]
        return y if batch_first else y.transpose(0, 1)

    return lambda: padded(between, nn.MultiheadAttention(8, heads, dropout, batch_first=batch_first))


def encoder(**options):
    def between(layer, x, mask):
        if layer.self_attn.batch_first:
            return layer(x, src_key_padding_mask=~mask)
        return layer(x.transpose(0, 1), src_key_padding_mask=~mask).transpose(0, 1)

    return lambda: padded(between, nn.TransformerEncoderLayer(8, 2, 12, **options))


def by_hand(weigh, also=lambda weights: []):
    def between(layer, x, mask):
        q, k, v = (y.unflatten(2, (2, 4)).transpose(1, 2) for y in layer(x).chunk(3, 2))
        weights = weigh(q @ k.transpose(2, 3), mask[:, None, None])
        return [(weights @ v).transpose(1, 2).flatten(2), *also(weights)]

    return lambda: padded(between)


def by_einsum(layer, x, mask):
    q, k, v = layer(x).unflatten(2, (3, 2, 4)).unbind(2)
    scores = torch.einsum("bkhd,bqhd->bhqk", k, q).masked_fill(~mask[:, None, None], -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)


def one_head(layer, x, mask):
    q, k, v = layer(x).add_(1).chunk(3, 2)
    return torch.bmm((torch.bmm(q, k.mT) / 3).masked_fill(~mask[:, None], -1e9).softmax(2), v)


def fused(layer, x, mask):
    q, k, v = layer(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None], dropout_p=0.3)
    return y.transpose(1, 2).flatten(2) * mask[..., None]


def unused_dropout(scores, mask):
    weights = F.dropout(scores.masked_fill(~mask, -1e9).softmax(-1))
    F.dropout(weights)
    return F.dropout(weights)


SPELLINGS = {
    "with weights": module(),
    "one head": module(1),
    "heads of one column": module(8),
    "places first": module(batch_first=False),
    "dropout": module(dropout=0.3),
    "dropout without weights": module(batch_first=False, dropout=0.3, need_weights=False),
    "an encoder": encoder(batch_first=True),
    "an encoder, places first": encoder(norm_first=True),
    "GPSConv": lambda: pyg.GPSConv(8, pyg.GraphConv(8, 8), 2, 0.2, norm=None, attn_kwargs={"dropout": 0.5}).double(),
    "masked_fill": by_hand(lambda s, mask: F.dropout((s.masked_fill(~mask, -1e9) / 2).softmax(-1), 0.2)),
    "masked in place": by_hand(lambda s, mask: s.masked_fill_(mask == 0, torch.finfo(s.dtype).min).softmax(-1)),
    "where": by_hand(lambda s, mask: torch.where(mask, s * 0.5, -torch.inf).softmax(-1)),
    "an added mask": by_hand(lambda s, mask: ((1 - mask.double()) * -1e9 + s).softmax(3)),
    "a mask of pairs": by_hand(lambda s, mask: s.masked_fill(~(mask & mask.mT), -1e9).softmax(-1)),
    "dropout in the fused function": lambda: padded(fused),
    "a dropout that is not used": by_hand(unused_dropout),
    "einsum": lambda: padded(by_einsum),
    "bmm": lambda: padded(one_head),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_skips_padding_and_keeps_eagers_masks(name, work):
    model, args = SPELLINGS[name](), batch_of(3, 20, 1, 4, 2)
    compiled = assert_matches(model, *args)
    assert_matches(model, *batch_of(7, 9, 6), compiled=compiled)
    assert work.count("capture") == 1 and skips_padding(model, args)


@pytest.mark.parametrize(
    "make", [module(), encoder(batch_first=True), encoder(batch_first=True, norm_first=True, activation="gelu")]
)
def test_torchs_path_without_gradients(make):
    model, args = make().eval(), batch_of(3, 20, 1, 4, 2)
    with torch.no_grad():
        assert_matches(model, *batch_of(7, 0, 6), compiled=assert_matches(model, *args))
        assert skips_padding(model, args)


@pytest.mark.parametrize("average", [True, False])
def test_that_path_gives_weights_and_takes_both_masks(average):
    def between(layer, x, mask):
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return list(layer(x, x, x, ~mask, attn_mask=later, average_attn_weights=average))

    with torch.no_grad():
        model = padded(between, nn.MultiheadAttention(8, 2, batch_first=True)).eval()
        assert_matches(model, *batch_of(3, 20, 0, 4, 2))


@pytest.mark.parametrize(
    "make",
    [
        by_hand(lambda s, mask: s.masked_fill(~mask, -5).softmax(-1)),
        by_hand(lambda s, mask: s.masked_fill(~mask, -1e9).softmax(-2)),
        by_hand(lambda s, mask: (s.masked_fill(~mask, -1e9) * 1e-9).softmax(-1)),
        by_hand(lambda s, mask: s.masked_fill(~mask.mT, -1e9).softmax(-1)),
        by_hand(lambda s, mask: s.masked_fill(~mask, -1e9).softmax(-1).mT),
        by_hand(lambda s, mask: (s + mask).softmax(-1)),
        by_hand(lambda s, mask: F.dropout(s.masked_fill(~mask, -1e9).softmax(-1)), lambda weights: [weights * 2]),
    ],
)
def test_other_attention_stays_padded(make):
    model, args = make(), batch_of(3, 20, 1, 4, 2)
    assert_matches(model, *args)
    assert not skips_padding(model, args)


def test_a_later_batch_that_is_cut_short_draws_as_eager_does():
    model = padded(fused, max_num_nodes=20)
    assert_matches(model, *batch_of(3, 25, 2), compiled=assert_matches(model, *batch_of(3, 20, 1, 4, 2)))


def test_float32_against_each_graph_alone_in_float64():
    model, (x, index, batch) = SPELLINGS["with weights"](), batch_of(3, 20, 1, 4, 2)

    def alone(x, index, batch):
        return torch.cat([model.layer(y, y, y)[0] for y in model.conv(x, index).split([3, 20, 1, 4, 2])])

    exact = results(model, (x, index, batch), alone)
    assert_close(results(gnnopt.compile(model.float()), (x.detach().float().requires_grad_(), index, batch)), exact)
