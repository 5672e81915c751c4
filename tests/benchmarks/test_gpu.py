import json
import subprocess
import sys

from helpers import DEVICE, ROOT


def test_the_gpu_command_outlives_a_failing_case(tmp_path):
    options = ["--device", DEVICE, "--layers", "EdgeConv", "--graphs", "missing.npz", "10x30"]
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", *options, "--json", tmp_path / "gpu.json"]
    assert subprocess.run(command, check=False).returncode == 1
    results = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert [x["arguments"][0] for x in results if "error" in x] == ["missing.npz"] * 3
    parity = [x["relative_error"] for x in results if x["case"].endswith("parity")]
    assert len(parity) == 5 and 0 < min(parity) < 1e-5
    last = results[-1]
    assert last["arguments"] == ["10x30", "EdgeConv"]
    assert (
        last["speed"]
        == min(last[peer]["ms"] for peer in ("pyg", "torch.compile") if peer in last) / last["gnnopt"]["ms"]
    )
