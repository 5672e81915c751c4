"""Files as other programs write them: each gives its graph, or a refusal with the real cause and a cure."""

import gzip
import io
import pickle
import sqlite3
import tarfile
from contextlib import closing
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from graph_files import edges, lines

GRAPH = nx.gnm_random_graph(9, 16, seed=1, directed=True)
PAIRS = list(GRAPH.edges)
NAMES = [(f"n{a}", f"n{b}") for a, b in PAIRS]
TABLE = pd.DataFrame(PAIRS, columns=["source", "target"])


@pytest.mark.parametrize("pairs", [PAIRS, NAMES])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("head,tail,relation", "{},{},under"),
        ("relation,tail,head", "under,{1},{0}"),
        ("Subject\tObject\tPredicate", "{}\t{}\tunder"),
        (":END_ID(Stop),role,:START_ID(Stop),:TYPE", "{1},x,{0},NEXT"),
        ("~id,~from,~to,~label", "e,{},{},knows"),
        ("_key,_from,_to", "e,{},{}"),
        ('"_id","_labels","_start","_end","_type"\n"3",":Stop",,,', ',,"{}","{}","NEXT"'),
        (",,Visual Properties\nVertex 1,Vertex 2,Color", "{},{},"),
        ("dest,origin,flights", "{1},{0},3"),
        ("col,row,data", "{1},{0},1"),
        ("# ToNodeId\tFromNodeId", "{1}\t{0}"),
    ],
)
def test_headers_that_name_the_endpoints(header, row, pairs, load):
    assert edges(load(header + "\n" + "".join(row.format(*x) + "\n" for x in pairs))) == pairs


def test_rows_that_r_numbers_are_told_from_a_path_with_weights(load):
    assert edges(load("from to\n1 7 8\n2 8 9\n3 9 7\n")) == [(7, 8), (8, 9), (9, 7)]
    with pytest.raises(ValueError, match="the header has 2 names"):
        load("from to\n0 1 5\n1 2 5\n2 3 5\n")


def test_a_nodexl_workbook(load):
    rows = [[None, None, "Visual Properties", "Do Not Edit"], ["Vertex 1", "Vertex 2", "Color", "ID"]]
    rows += [[*x, None, i] for i, x in enumerate([*NAMES, (None, None)])]
    assert edges(load(partial(pd.DataFrame(rows).to_excel, header=False, index=False), "g.xlsx")) == NAMES


def test_id_spaces_stay_apart(load):
    rows = "\n1,1\n1,2\n2,2\n"
    for header in (":START_ID(Gene),:END_ID(Disease)", "a:START_ID(A),b:END_ID"):
        assert (graph := load(header + rows)).num_nodes == 4 and graph.num_sources == 2
        assert load(header + rows, bipartite=False).num_nodes == 2
    with pytest.raises(ValueError, match="Pass bipartite=True"):
        load("Person.id,Comment.id" + rows)


def test_ogb(load, tmp_path):
    (tmp_path / "num-node-list.csv.gz").write_bytes(gzip.compress(b"4\n1\n2\n"))
    content = gzip.compress(b"0,1\n1,2\n0,1\n")
    for counts in (None, "2\n0\n2\n", "1\n1\n1\n"):
        if counts:
            (tmp_path / "num-edge-list.csv").write_text(counts)
        with pytest.raises(ValueError, match=r"OGB's num-edge-list.*format='noheader'"):
            load(content, "edge.csv.gz")
    (tmp_path / "num-edge-list.csv").write_text("2\n0\n1\n")
    assert edges(graph := load(content, "edge.csv.gz")) == [(0, 1), (1, 2), (5, 6)] and graph.num_nodes == 7
    assert load(content, "edge.csv.gz", format="noheader").num_nodes == 3
    (tmp_path / "author___writes___paper").mkdir()
    (tmp_path / "author___writes___paper/num-edge-list.csv").write_text("3\n")
    assert load(content, "author___writes___paper/edge.csv.gz").num_sources == 2


@pytest.mark.parametrize("attribute", ["cost -Inf", "cost nan", "cost 1.#INF", "_x-y 1e-5", 'note "a\n\\"b\\" [c]"'])
@pytest.mark.parametrize("directed", ["1", "true"])
def test_gml_attributes_are_not_read(attribute, directed, load):
    body = f"node [ id 0 {attribute} ]\nnode [ id 1 ]\nedge [ source 0 {attribute} target 1 ]"
    assert edges(load(f"graph [\ndirected {directed}\n{body}\n]\n")) == [(0, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "Ferry routes\n*Vertices 2\n*Arcs\n1 2\n",
        "*Partition zones\n*Vertices 2\n1\n1\n*Network ferries\n*Vertices 2\n*Arcs\n1 2\n",
        "Ferry routes\np sp 2 1\na 1 2 5\n",
        "% made today\n%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n",
    ],
)
def test_lines_above_a_format_s_own_first(text, load):
    assert edges(load(text)) == [(1, 2)]


def tarred(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("edges.csv"), io.BytesIO())


def in_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        TABLE.to_sql("edges", database)


REFUSED = {
    "pickle": gzip.compress(pickle.dumps(PAIRS)),
    "torch.save": partial(torch.save, torch.tensor(PAIRS)),
    "MATLAB": lambda path: scipy.io.savemat(path, {"A": np.eye(3)}),
    "Feather": TABLE.to_feather,
    "SQLite": in_sqlite,
    "tar archive": tarred,
    "Parquet or packed": gzip.compress(TABLE.to_parquet()),
    "HDF5": b"\x89HDF\r\n\x1a\n\0\0",
    "zstd": b"(\xb5/\xfd\0\0",
    "JSON": TABLE.to_json(orient="records", lines=True),
    "XML": '<?xml version="1.0"?>\n<xgmml/>\n',
    "DOT": "// a graph\nstrict graph G {\na -- b\n}\n",
    "Mermaid": "graph TD\na --> b\n",
    "UCINET": "DL N=3\nformat=edgelist1\ndata:\n1 2\n",
    "GDF": "nodedef>name\na\nedgedef>node1,node2\na,a\n",
    "VNA": "*Tie data\nfrom to\na b\n",
    "LEDA": "#header\nLEDA.GRAPH\nstring\nint\n-1\n",
    "RDF": "<http://a> <http://p> <http://b> .\n",
    "Cypher": "CREATE (a:Stop)\nCREATE (a)-[:NEXT]->(a)\n",
    "gSpan": "t # 0\nv 0 1\nv 1 2\ne 0 1 0\n",
    "mesh": "OFF\n3 1 0\n0 0 0\n",
    "multiline": partial(nx.write_multiline_adjlist, GRAPH),
    "Trivial Graph Format": "1 a\n2 b\n#\n1 2\n",
    "YAML": "a:\n  - b\n",
    "CNF": "c formula\np cnf 2 1\n1 2 0\n",
    "ARFF": "@relation x\n@data\n1,2\n3,4\n",
    "LIBSVM": "1 1:0.5 3:1\n0 2:1 4:1\n",
    "Markdown": "| source | target |\n|---|---|\n| a | b |\n",
    "database's shell": " source | target\n--------+-------\n 1 | 2\n",
    "printed array": str(torch.tensor(PAIRS).T),
    "pairs in brackets": str(PAIRS),
    "Pajek.*a partition": "*Vertices 3\n1\n1\n2\n",
    "graph_id tells several graphs": "graph_id,src_id,dst_id\n0,0,1\n1,0,1\n",
    "table of nodes": "id:ID,name,:LABEL\n1,Ann,Person\n",
    "a table of nodes": "node_id,label\n0,1\n1,1\n2,0\n",
    "nodes and their features": "3 4\n" + lines((i, i + 0.25, 0.5, 0.1, 0.2) for i in range(3)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_kind_of_file_and_a_cure(cause, load):
    with pytest.raises(ValueError, match=f"g.dat: .*{cause}.*(Save|Pass|Unpack|Name|Take)"):
        load(REFUSED[cause], "g.dat")


@pytest.mark.parametrize("first", ["graph", "digraph", "dl", "OFF", "PAR1", "ORC", "t", "v", "<a>", "CREATE", "prefix"])
def test_ids_that_begin_as_another_format_does(first, load):
    pairs = [(first, "b"), ("b", first), ("b", "c")]
    assert all(edges(load(lines(pairs, delimiter))) == pairs for delimiter in " ,\t")
