"""Programs far longer than Python's stack is deep."""

import importlib
import logging

import pytest
import torch
from helpers import Plain, assert_matches, randn

import gnnopt
from gnnopt.ir.recursion import shallow


def total(messages, index, like):
    return torch.zeros_like(like).index_add(0, index[1], messages)


def graph_alone(self, x, index):
    rank = torch.ones(len(x), dtype=x.dtype)
    for _ in range(120):
        rank = 0.15 + total(rank[index[0]], index, rank) / 8
    return total(x[index[0]], index, x) * rank[:, None]


def one_region(self, x, index):
    messages = x[index[0]] * x[index[1]]
    for _ in range(200):
        messages = messages * 0.99 + 0.01
    return total(messages, index, x)


@pytest.mark.parametrize("forward", [graph_alone, one_region])
def test_no_pass_runs_out_of_stack(forward):
    assert_matches(Plain(forward), randn(20, 2), torch.randint(20, (2, 60)))


def test_a_deep_recursion_calls_each_step_at_most_twice():
    calls = []

    @shallow
    def count(n):
        calls.append(n)
        return n and count(n - 1) + 1

    assert count(5000) == 5000
    assert len(calls) <= 2 * 5001


def test_rewriting_takes_work_in_proportion_to_length(monkeypatch):
    def visits(length):
        def forward(self, x, index):
            for _ in range(length):
                x = total(x[index[0]].tanh().sin(), index, x)
            return x

        seen.clear()
        gnnopt.compile(Plain(forward), backend="reference", strict=True)(randn(20, 2), torch.randint(20, (2, 60)))
        return len(seen)

    seen, reorder = [], importlib.import_module("gnnopt.passes.reorder")
    monkeypatch.setattr(reorder, "RULES", (lambda program, node: seen.append(node), *reorder.RULES))
    assert 0 < visits(40) < 4.5 * visits(10)


def test_captures_stages_and_cache_hits_are_logged(monkeypatch):
    handler, messages, logger = logging.Handler(), [], logging.getLogger("gnnopt")
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.DEBUG)
    try:
        for _ in range(2):
            monkeypatch.setattr("gnnopt.kernels.cpu.cache._loaded", {})
            model = gnnopt.compile(Plain(lambda self, x, index: total(x[index[0]], index, x)))
            for width in (3, 3, 4):
                model(randn(20, width), torch.randint(20, (2, 60)))
    finally:
        logger.setLevel(logging.NOTSET)
    captures = [x for x in messages if x.startswith("capturing")]
    assert ["first call" in x for x in captures] == [True, False]
    assert sum(x.startswith("found a plan") for x in messages) == 2
    assert all(
        any(x.startswith(start) for x in messages) for start in ("capture took", "fuse took", "kernel cache hit")
    )
