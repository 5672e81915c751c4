import gzip
import pickle
import tracemalloc

import networkx as nx
import pytest
import torch
from graph_files import edges
from helpers import DATA, assert_matches, dgl, randn

import gnnopt
from gnnopt import load_graph, models

NAMES = [("José", "NA"), ("NA", "null"), ("null", "Zoë"), ("Zoë", "José")]
NUMBERS = [(10, 2), (2, 7), (7, 10), (7, 7)]


@pytest.mark.parametrize(
    ("name", "nodes", "count"),
    [
        ("files/karate.mtx", 34, 156),
        ("files/jagmesh7.mtx", 1138, 7450),
        ("files/west0067.mtx", 67, 294),
        ("files/ca-GrQc.txt", 5242, 28980),
        ("files/email-Eu-core.txt.gz", 1005, 25571),
        ("files/cora.cites", 2708, 5429),
        ("files/chameleon_edges.csv", 2277, 36101),
        ("files/got-edges.csv", 107, 352),
        ("files/got-network.graphml", 107, 704),
        ("files/lp_afiro.mtx", None, None),
        ("citeseer.npz", 3327, 9104),
    ],
)
def test_real_files(name, nodes, count):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is outside data and is not in ../shared/data")
    if nodes is None:
        with pytest.raises(ValueError, match=r"not square \(27 x 51\)"):
            load_graph(DATA / name)
    else:
        graph = load_graph(str(DATA / name))
        assert (graph.num_nodes, graph.num_edges, len(graph.node_ids)) == (nodes, count, nodes)


@pytest.mark.parametrize("pairs", [NAMES, NUMBERS])
@pytest.mark.parametrize(
    ("head", "row", "tail"),
    [
        ("", "{},{}\n", ""),
        ("", "  {}   {} \n", "\n\n"),
        ("", "{}\t{}\r", ""),
        ("", "{}, {}, 0.5\n", ""),
        ("", "{} {} {{'a': 1, 'b': 2}}\n", ""),
        ("", "{};{};0,5\n", ""),
        ("% one\n# two, three\n", "{} {}\n\n# more\n", ""),
        ("# dst src\n", "{1} {0}\n", ""),
        ("Source,Target\r\n", '"{}","{}"\r\n', ""),
        ("sep=;\r\nWeight;TO;From\r\n", "1,5;{1};{0}\r\n", ";;\r\n;;\r\n"),
        ("My network,,\r\n,,\r\nsrc,dst,\r\n", "{},{},\r\n", ",,\r\n"),
        ("Friends, 2024\n\nsource,target\n", "{},{}\n", ""),
        ("Links from one page to another\nfrom to\n", "{} {}\n", ""),
        ("https://example.org/data\n", "{}\t{}\n", ""),
        ("A list of all edges\n", "{} {}\n", ""),
        (",target,source\n", "0,{1},{0}\n", ""),
        ("a,b,weight\n", "{},{},3\n", ""),
        ("source,destination\n", "{},{}\n", ""),
        ("from,to,source\n", "{},{},a survey\n", ""),
        ("source,target,note\n", "{},{}\n", ""),
    ],
)
def test_layouts(head, row, tail, pairs, load):
    assert edges(load(head + "".join(row.format(*pair) for pair in pairs) + tail)) == pairs


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_as_windows_and_spreadsheets_save_it(delimiter, encoding, pack, load):
    text = "\r\n".join(map(delimiter.join, [("Source", "Target"), *NAMES]))
    graph = load(pack(text.encode(encoding)))
    assert edges(graph) == NAMES
    assert (graph.src.tolist(), graph.node_ids.get_loc("null")) == ([0, 1, 2, 3], 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007,7\n7,8\n", [("007", "7"), ("7", "8")]),
        ("1,2\n2,NA\nnan,1\n", [("1", "2"), ("2", "NA"), ("nan", "1")]),
        ("NA,1\n1,2\n", [("NA", "1"), ("1", "2")]),
        ("True,False\nFalse,true\n", [("True", "False"), ("False", "true")]),
        ("1,2.0\n2,-1.0\n", [(1, 2), (2, -1)]),
        ("1.000000000000000000e+00 2.000000000000000000e+01\n", [(1, 20)]),
        ("1.1,1.10\n", [("1.1", "1.10")]),
        (f"1,{2**64}\n1,{2**64 + 1}\n", [("1", str(2**64)), ("1", str(2**64 + 1))]),
        ("id1,id2\n1,2 # a remark\n", [(1, 2)]),
        ("1 2\n2\t3\n", [(1, 2), (2, 3)]),
        ('C#,"Doe, J"\nJon Snow,C#\n', [("C#", "Doe, J"), ("Jon Snow", "C#")]),
        ("1,2\n2,x\nx\u00a0,1\n", [("1", "2"), ("2", "x"), ("x", "1")]),
        ("u1,i1\nu2,i2\n", [("u1", "i1"), ("u2", "i2")]),
    ],
)
def test_ids_keep_their_meaning(text, expected, load):
    assert edges(load(text)) == expected


@pytest.mark.parametrize("longest", [20, 5000])
def test_long_ids_that_differ_in_one_place_stay_apart(longest, load):
    names = ["é" * i + "x" + "é" * (longest - i) for i in (0, 3, 4, 19)] + [f"name{i:09}" for i in range(300)]
    pairs = [(name, names[-1]) for name in names]
    assert edges(load("src,dst\n" + "".join(f"{a},{b}\n" for a, b in pairs))) == pairs


def test_dense_ids_keep_their_numbers_and_a_huge_one_allocates_little(load):
    assert load("2 0\n1 2\n").src.tolist() == [2, 1]
    tracemalloc.start()
    graph = load(f"0 {10**12}\n")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (graph.num_nodes, edges(graph)) == (2, [(0, 10**12)]) and peak < 2**26


MATRIX = "%%MatrixMarket matrix coordinate pattern general\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("# nothing\nsource,target\n", "no edges"),
        ("1\n2\n", "line 1: an edge needs two ids"),
        ("# c\n1 2\n\n3\n4 5\n", "line 4: the edge has no target"),
        ("3\n1 2\n2 3\n", "line 1: the edge has no target"),
        ("src,dst\na,b\n,c\n", "line 3: the edge has no source"),
        ("src,dst\na,b\nDoe, J,c\nb,c\n", "line 3: 3 fields"),
        ("src,dst\n1,2,3\n2,3,4\n", "line 1: the header has 2 names"),
        ('src,dst\na,"b\nc,d\n', "line 2: a quote is not closed"),
        ("follower,followed\nann,bob\nbob,cy\n", "line 1: .* could be a heading or an edge"),
        ("Graph 1\n5 2\n2 3\n", "line 1: .* could be a heading or an edge"),
        ("a,b;c,d\ne,f;g,h\n", "line 1: both commas and semicolons"),
        ("source,target,from,to\n1,2,3,4\n", "line 1: more than one pair"),
        ("id,source,other\n1,2,3\n", "line 1: only one endpoint"),
        (",a,b\n0,5,6\n", "line 1: the first column has no name"),
        ("src,dst\n1,2\n1.23457E+11,2\n", "line 3: the id 1.23457E.11 was rounded"),
        ("src,dst\nann,#tag\n#tag,bob\n", "line 3 could be a comment or an edge"),
        (MATRIX + "3 3 2\n1 2\n4 1\n", "Line 4"),
        (MATRIX + "3 3 2\n1 2\n", "Truncated"),
        (MATRIX + f"{10**12} {10**12} 1\n1 2\n", "limit"),
        (MATRIX + f"3 3 {10**12}\n1 2\n", "too short"),
        ("<graphml>\n<graph>\n</graphml>", "not valid GraphML.*line 3"),
        ('<graphml><graph><edge source="a"/></graph></graphml>', "no source or target"),
        (gzip.compress(b"1 2\n" * 99, mtime=0)[:-9], "gzip data is damaged"),
        (pickle.dumps([(1, 2)]), "pickle"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_broken_or_ambiguous_file_is_named_with_its_cause(content, message, load):
    with pytest.raises(ValueError, match=f"g.csv: .*{message}"):
        load(content)


def test_matrix_market_and_graphml(load, tmp_path):
    assert edges(load((MATRIX + "3 3 2\n1 2\n3 1").replace("\n", "\r\n").encode("utf-8-sig"))) == [(1, 2), (3, 1)]
    assert edges(load("%%MatrixMarket matrix array real general\n2 2\n0\n5\n0\n0\n")) == [(2, 1)]
    written = nx.MultiDiGraph(NAMES * 2)
    written.add_node("alone")
    nx.write_graphml(written, tmp_path / "g.graphml.gz")
    graph = load_graph(tmp_path / "g.graphml.gz")
    assert sorted(edges(graph)) == sorted(NAMES * 2) and graph.node_ids[4] == "alone"


def test_saved_by_dgl(load, tmp_path):
    graph, path = dgl.graph(([3, 0], [1, 1]), num_nodes=6), tmp_path / "g.bin"
    dgl.save_graphs(str(path), [graph])
    assert (edges(load_graph(path)), load_graph(path).num_nodes) == ([(3, 1), (0, 1)], 6)
    with pytest.raises(ValueError, match="DGL cannot read it"):
        load(path.read_bytes()[:150])
    dgl.save_graphs(str(path), [graph, graph])
    with pytest.raises(ValueError, match="holds 2 graphs"):
        load_graph(path)


def test_a_loaded_graph_runs_a_compiled_model(load):
    graph = load("a b\nb c\nc a\n")
    assert isinstance(graph, gnnopt.Graph) and list(graph.to(torch.device("cpu")).node_ids) == ["a", "b", "c"]
    assert_matches(models.GraphSAGE(4, 4, 2, dropout=0.0).double(), graph, randn(3, 4), backend="reference")


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "cp850", "gb18030", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("source,target\nJosé,Ann\n", {}),
        ("émetteur,b\n1,2\n", {"columns": ("émetteur", "b")}),
        (",é,b\né,0,1\nb,1,0\n", {}),
        ('*Vertices 2\n1 "é"\n2 "b"\n*Arcs\n1 2\n', {}),
        ('graph [ node [ id 0 label "é" ] ]', {}),
        ('<graphml><graph><node id="é"/></graph></graphml>', {}),
    ],
)
def test_names_in_another_encoding_are_refused_and_not_guessed(text, options, encoding, load):
    assert load(text, **options).num_nodes
    with pytest.raises(ValueError, match="UTF-8"):
        load(text.encode(encoding), **options)


def test_an_encoding_does_not_matter_where_it_is_declared_or_not_read(load):
    assert edges(load("# Zoë's\nsource,target,durée\na,b,été\n".encode("cp1252"))) == [("a", "b")]
    body = '<graphml><graph edgedefault="directed"><edge source="é" target="b"/></graph></graphml>'
    for encoding in ("ISO-8859-1", "UTF-16"):
        assert edges(load(f'<?xml version="1.0" encoding="{encoding}"?>{body}'.encode(encoding))) == [("é", "b")]
