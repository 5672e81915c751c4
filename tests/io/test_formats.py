"""Each kind of file, as its own tools write it, and what it declares."""

import bz2
import io
import lzma
import random
import zipfile
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from graph_files import both_ways, edges, lines

DIRECTED = nx.gnm_random_graph(14, 40, seed=1, directed=True)
UNDIRECTED = nx.gnm_random_graph(14, 30, seed=2)
TREES = ["ash", "oak", "elm", "fir", "yew", "box", "bay", "fig", "lime", "pear", "pine", "plum", "teak", "Zoë"]
NAMED = nx.relabel_nodes(DIRECTED, dict(enumerate(TREES)))
PAIRS = list(NAMED.edges)


def as_text(pairs):
    return sorted((str(a), str(b)) for a, b in pairs)


@pytest.mark.parametrize("graph", [DIRECTED, UNDIRECTED, NAMED, nx.MultiDiGraph(PAIRS + PAIRS[:3])])
@pytest.mark.parametrize("kind", ["gml", "graphml", "gexf", "pajek"])
def test_what_networkx_writes_is_known_under_any_name(kind, graph, load):
    loaded = load(partial(getattr(nx, f"write_{kind}"), graph), "g.txt")
    assert as_text(edges(loaded)) == as_text(graph.to_directed().edges()) and loaded.num_nodes == len(graph)


@pytest.mark.parametrize("name", ["g.adjlist", "g.txt"])
@pytest.mark.parametrize("graph", [DIRECTED, NAMED])
def test_adjacency_lists(graph, name, load):
    graph = nx.disjoint_union(graph, nx.empty_graph(1, nx.DiGraph)) if graph is DIRECTED else graph
    rows = [[node, *graph[node]] for node in graph]
    with_colons = "".join(f"{node}: {', '.join(map(str, others))}\n" for node, *others in rows)
    for content in (partial(nx.write_adjlist, graph), lines(rows, ","), with_colons):
        loaded = load(content, name)
        assert sorted(edges(loaded)) == sorted(graph.edges) and loaded.num_nodes == len(graph)


@pytest.mark.parametrize("graph", [DIRECTED, UNDIRECTED, NAMED, nx.gnm_random_graph(300, 900, seed=0, directed=True)])
def test_adjacency_matrices(graph, load):
    frame, expected = nx.to_pandas_adjacency(graph, dtype=int), sorted(graph.to_directed().edges)
    weighted = frame * np.random.default_rng(0).uniform(0.1, 9, frame.shape)
    writers = [frame.to_csv, partial(frame.to_csv, index=False), partial(frame.to_csv, index_label=False)]
    writers += [partial(weighted.to_csv, sep=";", decimal=","), frame.astype(bool).to_csv]
    writers += [frame.iloc[:, ::-1].to_csv, frame.replace(0, np.nan).to_csv] * (graph is NAMED)
    writers += [partial(np.savetxt, X=weighted), partial(np.savetxt, X=frame, fmt="%d")] * (graph is not NAMED)
    for write in writers[:: 1 if len(graph) < 99 else 5]:
        loaded = load(write)
        assert sorted(edges(loaded)) == expected and loaded.num_nodes == len(graph), write


def test_sif(load):
    assert edges(graph := load("a pp b c\nd\nb pd a\n", "g.sif")) == [("a", "b"), ("a", "c"), ("b", "a")]
    assert list(graph.node_ids) == ["a", "b", "c", "d"]
    assert edges(load("gene one\tbinds to\tgene two\n", "g.txt", format="sif")) == [("gene one", "gene two")]


def test_dimacs(load):
    graph = load("c roads\np sp 4 3\nc arcs\na 1 2 70\na 2 1 70\nc more\na 3 1 5\n", "g.txt")
    assert (edges(graph), graph.num_nodes) == ([(1, 2), (2, 1), (3, 1)], 4)
    for text in ("p edge 3 2\ne 1 2\ne 2 3\n", "p edge 3 2\ne 1 2\ne 2 1\ne 2 3\ne 3 2\n", "p tw 3 2\n1 2\n2 3\n"):
        assert sorted(edges(load(text))) == both_ways([(1, 2), (2, 3)])
    assert edges(load("p max 3 2\nn 1 s\nn 3 t\na 1 2 9\na 2 3 9\n")) == [(1, 2), (2, 3)]


@pytest.mark.parametrize("name", ["g.graph", "g.txt"])
@pytest.mark.parametrize(("flags", "before", "after"), [("", [], []), ("001", [], [7]), ("011 2", [5, 6], [7])])
def test_metis(flags, before, after, name, load):
    rows = [[*before, *(x for other in UNDIRECTED[node] for x in (other + 1, *after))] for node in UNDIRECTED]
    graph = load(f"% a mesh\n15 30 {flags}\n" + lines([*rows, before]), name)
    assert (sorted(edges(graph)), graph.num_nodes) == (both_ways([(a + 1, b + 1) for a, b in UNDIRECTED.edges]), 15)


def test_pajek_with_several_sections(load):
    graph = load('*Vertices 3\n1 "A a" 0.1 0.2\n2 "B"\n3 "C"\n*Arcs\n1 2 1\n*Edges\n2 3 1\n*Arcslist\n3 1 3\n', "g.net")
    assert sorted(edges(graph)) == [("A a", "B"), ("B", "C"), ("C", "A a"), ("C", "B"), ("C", "C")]
    assert edges(load('*vertices 2\n1 "same"\n2 "same"\n*matrix\n0 1\n0.0 0\n')) == [(1, 2)]


def test_graphml_with_mixed_nested_and_parallel_edges(load):
    inner = '<graph edgedefault="undirected"><node id="x"/><node id="y"/><edge source="x" target="y"/></graph>'
    twice = '<edge id="e" source="a" target="b"/>' * 2
    body = f'<node id="a">{inner}</node><node id="b"/>{twice}<edge source="b" target="x" directed="false"/>'
    text = f'<graphml><graph edgedefault="directed">{body}</graph></graphml>'
    assert sorted(edges(load(text))) == sorted([("a", "b")] * 2 + both_ways([("x", "y"), ("b", "x")]))
    assert load(text, undirected=False).num_edges == 4 and load(text, undirected=True).num_edges == 8


def test_konect_and_snap(load):
    pairs = [(1, 1), (1, 2), (3, 2)]
    assert edges(load("% asym unweighted\n% 3 3 3\n" + lines(pairs))) == pairs
    assert sorted(edges(load("% sym posweighted\n" + lines((*x, 5, 1234567) for x in pairs)))) == both_ways(pairs)
    for listed in (pairs, both_ways(pairs)):
        assert sorted(edges(load("# Undirected graph: a.txt\n" + lines(listed)))) == both_ways(pairs)
    graph = load("% bip unweighted\n" + lines(pairs))
    assert (edges(graph), list(graph.node_ids), graph.num_sources) == (pairs, [1, 3, 1, 2], 2)
    assert load("% bip unweighted\n" + lines(pairs), bipartite=False).num_nodes == 3


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_tables(suffix, load):
    def loaded(table, **options):
        write = getattr(pd.DataFrame(table), f"to_{suffix.replace('xlsx', 'excel')}")
        return edges(load(partial(write, index=False), f"g.{suffix}", **options))

    src, dst = zip(*PAIRS, strict=True)
    assert loaded({"note": "a\n#b", "Target": dst, "Source": src}) == PAIRS
    assert loaded({"id1": [3.0, 10**12], "id2": [4, 3]}) == [(3, 4), (10**12, 3)]
    assert loaded({"src": pd.Categorical(["NA", "007"]), "dst": ["7", "null"]}) == [("NA", "7"), ("007", "null")]
    assert loaded({"a": 1, "b": dst, "c": src}, columns=("c", 1)) == PAIRS
    gephi = {"Source": [1, 2, 3], "Target": [2, 3, 1], "Type": ["Directed", "Undirected", None]}
    assert loaded(gephi) == [(1, 2), (2, 3), (3, 1), (3, 2)]
    assert loaded(gephi | {"Type": ["friend", "mutual", "foe"]}) == loaded(gephi, undirected=False)
    with pytest.raises(ValueError, match=r"(line|row) [23]: the edge has no '?target"):
        loaded({"source": [1, 2, 3], "target": [2, None, 1]})


def test_a_workbook_with_a_title_and_several_sheets(load):
    def write(path, *titles):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Id": [1], "Label": ["x"]}).to_excel(book, sheet_name="People", index=False)
            for title in titles:
                pd.DataFrame(PAIRS, columns=["From", "To"]).to_excel(book, sheet_name=title, startrow=2, startcol=1)
                book.sheets[title]["A1"] = "Who knows whom"

    graph = load(lambda path: write(path, "2024"), "g.xlsx")
    assert edges(graph) == PAIRS and "sheet '2024'" in graph.read_as
    with pytest.raises(ValueError, match="'2024', '2025' could each hold"):
        load(lambda path: write(path, "2024", "2025"), "g.xlsx")


def zipped(*members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(name, "1 2\n")
    return content.getvalue()


def test_packings(load):
    for content in (bz2.compress(b"1 2\n"), lzma.compress(b"1 2\n"), zipped("README.txt", "data/edges.txt")):
        assert edges(load(content)) == [(1, 2)]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("p sp 3 3\na 1 2 1\n", "g.gr", "gives 3 edges, but there are 1"),
        ("p sp 3 1\na 1 4 1\n", "g.gr", "not a number from 1 to 3"),
        ("3 5\n2\n1 3\n2\n", "g.graph", "gives 5 edges"),
        ("*Vertices 2\n*Arcs\n1 3\n", "g.net", "line 3: '3' is not"),
        ("Id,Label\n1,Ann\n2,Bob\n", "g.csv", "a table of nodes"),
        ("a pp\n", "g.sif", "line 1: SIF needs"),
        ("graph [ edge [ source 1 target 2 ] ]", "g.gml", "not valid GML"),
        ("<graphml><graph/><graph/></graphml>", "g.graphml", "holds 2 graphs"),
        ("<graphml><graph><hyperedge/></graph></graphml>", "g.graphml", "hyperedge"),
        ("0 1 0 0\n1 0 0 1\n0 1 0\n0 0 0 0\n", "g.txt", "line 3"),
        ('{"nodes": [], "links": []}', "g.txt", "JSON"),
        ("digraph {\na -> b\n}\n", "g.txt", "DOT"),
        ("a -> b\nb -> c\nc -> a\n", "g.txt", r"columns=\(0, 2\)"),
        ("<!DOCTYPE html>\n<p>Not found</p>", "g.csv", "web page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 5\n", "g.csv", "git lfs pull"),
        (zipped("a.txt", "b.txt"), "g.zip", "holds a.txt, b.txt"),
        ("1,2\n", "g.parquet", "Parquet"),
        ("1,2\n", "g.xlsx", "not a readable Excel"),
    ],
    ids=lambda x: x if isinstance(x, str) and x.startswith("g.") else "",
)
def test_a_broken_or_foreign_file_is_refused(content, name, message, load):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load(content, name)


@pytest.mark.filterwarnings("ignore")
def test_damage_raises_nothing_but_value_error(load, tmp_path):
    frame, generator, refused = pd.DataFrame(PAIRS[:9], columns=["src", "dst"]), random.Random(0), 0
    writers = [partial(getattr(nx, f"write_{x}"), UNDIRECTED) for x in ("gml", "graphml", "pajek", "adjlist")]
    writers += [frame.to_csv, frame.to_parquet, nx.to_pandas_adjacency(NAMED).to_csv]
    writers += [lambda path: frame.to_excel(path.with_suffix(".xlsx")) or path.with_suffix(".xlsx").rename(path)]
    writers += [lambda path: scipy.io.mmwrite(path.open("wb"), nx.adjacency_matrix(DIRECTED))]
    for write in writers:
        write(tmp_path / "whole")
        whole = (tmp_path / "whole").read_bytes()
        for _ in range(12):
            start = generator.randrange(len(whole))
            junk = bytes(generator.choices(b'\n\n ,"#019-x\xe9', k=generator.randrange(3)))
            try:
                load(whole[:start] + junk + whole[start + generator.choice([0, 1, len(junk), 9, 10**6]) :])
            except ValueError:
                refused += 1
    assert refused > 12
