import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

EXAMPLE = ROOT / "examples" / "sharded.py"


@pytest.mark.slow
def test_two_ranks_reach_the_weights_of_one_eager_process(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options = ["--steps", "4", "--side", "12", "--save", tmp_path / "two"]
    command, environment = [*launcher, "--nproc-per-node", "2", EXAMPLE, *options], {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, check=True, timeout=300, env=os.environ | environment)
    alone = runpy.run_path(str(EXAMPLE))["train"](4, 12, is_sharded=False)
    torch.testing.assert_close(torch.load(tmp_path / "two"), alone.state_dict(), rtol=1e-4, atol=1e-5)
