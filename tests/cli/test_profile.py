import re

import numpy as np
import pytest
from typer.testing import CliRunner

from gnnopt.cli import app


def run(*arguments):
    return CliRunner().invoke(app, ["profile", *map(str, arguments)])


def test_prints_eager_beside_compiled(tmp_path):
    src, dst = np.random.default_rng(0).integers(200, size=(2, 3000))
    np.savez(path := tmp_path / "[bold] my graph.npz", src=src, dst=dst, num_nodes=200)
    result = run("gat", "--graph", path)
    assert result.exit_code == 0, result.output
    assert f"{path}: 200 nodes, 3,000 edges" in result.stdout
    assert re.search(r"time +[\d.]+ ms +[\d.]+ ms +[\d.]+x\npeak memory", result.stdout)
    assert float(re.search(r"difference in results: (\S+)\.", result.stdout)[1]) < 1e-3


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"0 1\n", "not a readable .npz")])
def test_a_bad_file_gets_one_line(content, message, tmp_path):
    if content:
        (tmp_path / "g.npz").write_bytes(content)
    result = run("gcn", "--graph", tmp_path / "g.npz")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_an_unknown_model_lists_the_known_ones():
    result = run("resnet")
    assert result.exit_code == 2 and "gatv2" in result.stderr
