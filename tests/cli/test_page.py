import os
import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup

NAME = "<img src=x onerror=\"document.title='ran'\"> & {{ 7*7 }}"
MODEL = f"""
    from torch import nn
    from gnnopt.models import NaiveEdgeConv

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module({NAME.replace(".", "_")!r}, NaiveEdgeConv(8, 8))

        def forward(self, graph, x):
            return next(self.children())(graph, x).tanh()
"""


def in_chromium(page, folder):
    """The page's document once Chromium has loaded it, and a screenshot."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,1600 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    paths = f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'page.png'}", page.as_uri()
    done = subprocess.run([chromium, *flags.split(), *paths], capture_output=True, check=True, timeout=120)
    return BeautifulSoup(done.stdout, "html.parser"), (folder / "page.png").read_bytes()


def test_the_page_shows_everything_and_names_stay_text(cli, write, tmp_path):
    write(MODEL, "<b>&amp;.py")
    result = cli("profile", "<b>&amp;.py:Net", "--graph", "g.npz", "--html", "page.html")
    assert result.exit_code == 0, result.stderr
    page, screenshot = in_chromium(tmp_path / "page.html", tmp_path)

    assert page.title.text == page.h1.text == "<b>&amp;.py:Net on g.npz: 200 nodes, 3,000 edges"
    assert any(NAME.replace(".", "_") in heading.text for heading in page.select("h3"))
    assert "<b>&amp;.py:10" in [text.text for text in page.select("svg text")]
    assert not page.select("script, img, link, [src], [href]") and "url(" not in page.style.text
    assert [len(chart.select("i")) for chart in page.select(".chart")] == [4, 2]
    stages = {stage.b.text: stage.select("svg") for stage in page.select(".stage")}
    assert list(stages) == ["reorder", "fold", "fuse", "recompute"]
    rows = [{g.circle["class"][0] for g in svg.select("g") if "linear" in g.text} for svg in stages["reorder"]]
    assert rows == [{"edge"}, {"node"}]
    assert [bool(svg.select(".region")) for svg in stages["fuse"]] == [False, True]
    assert "#include" in page.select_one(".kernel pre").text
    # A blank window packs into a few kilobytes.
    assert len(screenshot) > 50_000


def test_explain_draws_work_that_runs_on_subgraphs(cli, write, tmp_path):
    write("""
        from torch import nn
        from gnnopt import function as fn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(32, 2**15)  # Too large for a kernel.

            def forward(self, graph, x):
                graph.ndata["x"] = x
                graph.update_all(lambda e: {"m": self.fc(e.src["x"] * e.dst["x"]).relu()}, fn.sum("m", "y"))
                return graph.ndata["y"]
    """)
    result = cli("explain", "model.py:Net", "--graph", "g.npz", "--html", "page.html")
    assert result.exit_code == 0, result.stderr
    page = BeautifulSoup((tmp_path / "page.html").read_bytes(), "html.parser")
    assert "run on one subgraph at a time" in [text.text for text in page.select("text.head")]
    assert len(page.select(".chart")) == 2
