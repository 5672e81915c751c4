"""What only a large file meets, brought about in small ones: many blocks, the table in C, and a lack of memory."""

import csv
import gzip
import io
import random

import numpy as np
import pandas as pd
import pytest
from graph_files import edges, lines

from gnnopt import memory
from gnnopt.io import blocks, distinct, text

IDS = ["7", "007", "é", "a b", "Doe, J", 'say "x"', "C#", "x;y", "NA", *("long" * n + "er" for n in range(1, 9))]
NOTES = ["plain"] * 60 + ["", "a, b", '"', "two\nlines", "day\n#sun\n\n% 5", "1,2\n3,4", "{'a': 1}", "x #y", " "]


@pytest.mark.parametrize("seed", range(12))
def test_any_table_that_csv_writes_comes_back(seed, load, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(text, "BLOCK", generator.choice([300, 1000]))
    monkeypatch.setattr(distinct, "MANY", generator.choice([0, 100]))
    ids = generator.sample(IDS, 5) + [f"n{i}" for i in range(300)]
    rows = [(*generator.choices(ids, k=2), generator.choice(NOTES)) for _ in range(400)]
    dialect = {"delimiter": ",;\t"[seed % 3], "lineterminator": ["\n", "\r\n"][seed % 2], "quoting": seed // 8}
    csv.writer(content := io.StringIO(), **dialect).writerows([("source", "target", "note"), *rows])
    graph = load(content.getvalue().encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert edges(graph) == [row[:2] for row in rows]
    assert list(graph.node_ids) == list(dict.fromkeys(x for row in rows for x in row[:2]))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_late_fault_has_its_line_and_arrow_takes_the_other_blocks(ending, load, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 101)
    slow, add_rows = [], blocks.TableReader._add_rows
    monkeypatch.setattr(blocks.TableReader, "_add_rows", lambda *args: slow.append(add_rows(*args)))
    pairs = [(i % 50, i % 7) for i in range(500)]
    content = "src,dst\n" + lines(pairs, ",")
    # Two files joined, each with its header and its byte-order mark.
    assert edges(load((f"\ufeff{content}" * 2).replace("\n", ending))) == pairs * 2 and len(slow) == 1
    with pytest.raises(ValueError, match="line 503: the edge has no target"):
        load(f"{content}# note\n8,\n1,2\n".replace("\n", ending))


def test_without_a_compiler_the_result_is_the_same(load, monkeypatch):
    monkeypatch.setattr(distinct, "MANY", 0)
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr(distinct.logger, "warning", lambda *args: warned.append(args))
    warned = []
    assert edges(load("5 3\n3 9\n")) == [(5, 3), (3, 9)] and len(warned) == 1


def test_long_lines_are_read_at_once(load):
    """A reader that takes quadratic time would need hours for these."""
    for filler in (" ", "\t", "1 ", "1", "#"):
        graph = load(f"source,target,note\n1,2,\n{filler * 2**18 * filler.isspace()}3,4,{filler * 2**18}x\n")
        assert edges(graph) == [(1, 2), (3, 4)]
    assert edges(load(f"1,2,{'1' * 2**18}x\n2,1,y\n")) == [(1, 2), (2, 1)]
    assert edges(load(f"a,b{'1 ' * 2**16}x,c\n1,2,3\n")) == [(1, 2)]


@pytest.mark.parametrize("name", ["g.txt", "g.gz", "g.npz", "g.parquet", "g.mtx"])
def test_a_file_too_large_for_memory_is_refused_at_its_start(name, load, monkeypatch):
    for module in (memory, text):
        monkeypatch.setattr(module, "free_bytes", lambda: 2**20)
    monkeypatch.setattr(text, "BLOCK", 2**12)
    monkeypatch.setattr(blocks.TableReader, "_parse", None)
    ends, rows = np.ones(2**17, int), "1 1\n" * 2**17
    content = {
        "g.txt": rows,
        "g.gz": gzip.compress(rows.encode() * 64, 0),
        "g.npz": lambda path: np.savez_compressed(path, src=ends, dst=ends, num_nodes=2),
        "g.parquet": pd.DataFrame({"src": ends, "dst": ends}).to_parquet,
        "g.mtx": f"%%MatrixMarket matrix coordinate pattern general\n1 1 {2**17}\n{rows}",
    }
    with pytest.raises(ValueError, match=r"would take about [\d.]+ MiB of memory, and 1.0 MiB is free"):
        load(content[name], name)
