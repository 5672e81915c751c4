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
    assert results[-1]["speed"] > 0
