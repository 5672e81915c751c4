import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, needs_dgl


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    needs_dgl()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    names, report = {"__name__": "tutorial"}, []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S):
        if language == "python":
            exec(text, names)
        elif language == "sh":
            done = subprocess.run([sys.executable, "-m", *shlex.split(text)], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            report = [" ".join(line.split()) for line in done.stderr.splitlines()]
        else:
            for shown in text.splitlines():
                assert any(line.startswith(" ".join(shown.split())) for line in report), (shown, report)
    assert names["accuracy"] > 0.9
    printed = capsys.readouterr().out
    assert "compiled" in printed and "partly" not in printed
    assert {path.name for path in (tmp_path / "build").iterdir()} == {"libcommunities.so", "communities.h"}
