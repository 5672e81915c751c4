import json

import numpy as np
import pytest
from helpers import needs_dgl


def test_quantize_trains_and_tabulates(cli):
    needs_dgl()
    rng, label = np.random.default_rng(0), np.arange(120) % 3
    src = rng.integers(120, size=600)
    feat = np.eye(40)[label] + rng.normal(0, 0.3, (120, 40))
    np.savez("task.npz", src=src, dst=(src + 3) % 120, num_nodes=120, feat=feat, label=label)
    result = cli("quantize", "gcn", "--graph", "task.npz", "--epochs", 30, "--bits", 8, "--bits", 2, "--json")
    full, eight, two = json.loads(result.stdout)["rows"]
    assert min(full["score"], eight["score"]) > 0.9
    assert two["bytes"] < eight["bytes"] < full["bytes"] / 2


def test_quantize_without_labels_compares_with_fp32(cli):
    arguments = "quantize", "sage", "--graph", "g.npz", "--bits", 8, "--bits", 1
    assert "Same class as fp32" in cli(*arguments).stdout
    rows = json.loads(cli(*arguments, "--json").stdout)["rows"]
    assert [row["bits"] for row in rows] == [32, 8, 1]
    assert 1 == rows[0]["score"] >= rows[1]["score"] > 0.9 > rows[2]["score"]


def test_bfs_takes_the_files_own_ids(cli, write):
    path = write("from,to\nann,bo\nbo,cy\nbo,di\nel,ann\n", "edges.csv")
    assert "4 of 5 nodes, within 2 hops" in cli("bfs", path, "--source", "ann").stdout
    levels = json.loads(cli("bfs", path, "--source", "ann", "--json").stdout)["levels"]
    assert [(x["nodes"], x["workers"]) for x in levels] == [(1, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bfs", "g.npz", "--source", 200), "no node '200'"),
        (("quantize", "gcn", "--graph", "g.npz", "--bits", 9), "--bits"),
        (("quantize", "gcn", "--graph", "g.npz", "--epochs", 5), "feat and label"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    result = cli(*arguments)
    assert result.exit_code and not result.stdout
    assert [message in line for line in result.stderr.splitlines()] == [True]
