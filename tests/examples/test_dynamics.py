import re
import runpy
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_dynamics_from_the_file_drift_as_eagers_do(tmp_path, monkeypatch, capsys, few_kernels):
    pytest.importorskip("vesin")
    options = ["--file", str(tmp_path / "a"), "--training-steps", "60", "--steps", "40", "--cells", "2", "--eager"]
    monkeypatch.setattr(sys, "argv", ["dynamics.py", *options])
    runpy.run_path(str(ROOT / "examples" / "dynamics.py"), run_name="__main__")
    text = capsys.readouterr().out
    errors, (ours, eagers) = (list(map(float, re.findall(rf"{x} (\S+) eV", text))) for x in ("off by", "at most"))
    assert errors[-1] < errors[0] and ours == pytest.approx(eagers, rel=1e-5) and ours < 1e-3
