"""Well-known kinds of file that are not read, each with what to do about it."""

import re
from typing import AnyStr

_AS_CSV, _AS_GRAPHML = ". Save its edges as CSV", ". Save the graph as GraphML, or its edges as CSV"
_PICKLE = "a pickle, which could run code when loaded. Save the graph as CSV or .npz"
_UNPACK = ". Unpack it, and name the graph's own file"

STARTS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch that with git lfs pull",
    rb"(?i)\W{0,9}<(!doctype html|html[\s>])": "a web page, as a failed download gives. Fetch the raw file",
    rb"\x80[\x02-\x05]|\([dl]p\d\n|ccopy_reg\n": _PICKLE,
    rb"\xd0\xcf\x11\xe0": "an old (.xls) or encrypted Excel workbook. Save it as .xlsx or CSV",
    rb"(?s).{257}ustar(\x00|  \x00)": f"a tar archive{_UNPACK}",
    rb"\(\xb5/\xfd|\x04\"M\x18|7z\xbc\xaf|Rar!\x1a|\x1f\x9d": f"packed with zstd, LZ4, 7z, RAR or compress{_UNPACK}",
    rb"MATLAB \d\.\d MAT": "a MATLAB file. Save the matrix from scipy.io.loadmat with scipy.sparse.save_npz",
    rb"\x89HDF": f"an HDF5 file{_AS_CSV}",
    rb"ARROW1|FEA1[^\s!-~]|\xff{4}|ORC[\0-\b\x11]|Obj\x01": "a Feather, Arrow, ORC or Avro table. Save it as Parquet",
    rb"(?s)SQLite format 3|.{8}DUCK.\0": f"an SQLite or DuckDB database{_AS_CSV}",
    rb'(?s).{4}\0{4}\{"': "a safetensors file. Save its edge_index with numpy.save",
    rb"(RD[AX]\d\n)?X\n\0\0\0": f"R data (RDS or RData){_AS_GRAPHML}",
    rb"\xe2\x9b\xbe gt": f"a graph-tool file{_AS_GRAPHML}",
}
PACKED = STARTS | {rb"\x93NUMPY|PAR1[^\s!-~]|PK\x03\x04|\x1f\x8b": f"a NumPy, Parquet or packed file, packed{_UNPACK}"}
MEMBERS = {
    r"data\.pkl$": f"from torch.save, and so {_PICKLE}",
    r"^(content\.xml|xl/workbook\.bin)$": "an OpenDocument file or a binary workbook. Save it as .xlsx or CSV",
    r"^Project_xml|^CytoscapeSession": f"a Gephi project or a Cytoscape session{_AS_GRAPHML}",
}
TEXTS = {
    r"\A(<[?!]|<\w[\w:]*(\s+[\w:]+=|>\s*<.*</|>\n))": f"XML, but neither GraphML nor GEXF{_AS_GRAPHML}",
    r"\A((tensor|array)\()?\[\[ *\d[^,\n]*$|\A(tensor|array)\(\[": "a printed array. Save it with numpy.save",
    r"""\A(\{\s*(["']|\d+:)|\[\s*[{\[])""": f"JSON or the like, which cannot be read{_AS_CSV}",
    r"(?i)\A(strict\s+)?(di)?graph\b[^\n{\[]*\s?\{(?!['}])": f"Graphviz DOT{_AS_GRAPHML}",
    r"\A(graph|flowchart) (T[DB]|BT|LR|RL);?$": f"a Mermaid diagram{_AS_CSV}",
    r"(?i)\Adl(\n|[\s,]+(n[rcm]?\s*[=\s]\s*\d|format\s*=))": f"UCINET DL{_AS_GRAPHML}",
    r"(?i)^(nodedef>|\*(node|tie) data|\*nodes\b|LEDA\.GRAPH|\(tlp )": f"GDF, VNA, NWB, LEDA or Tulip TLP{_AS_GRAPHML}",
    r"(?i)^@?prefix +\S*: *<|\A<\w+:\S*> <\w+:\S*> .* \.$": f"RDF, as Turtle or N-Triples{_AS_CSV}",
    r"^(CREATE|MERGE) (\(|TABLE |CONSTRAINT )|^INSERT INTO ": f"a script in Cypher or SQL{_AS_CSV}",
    r"^(DIMENSION ?: *\d+|SECTION Graph)$|\A(Weighted)?AdjacencyGraph$": f"TSPLIB, SteinLib or Ligra{_AS_CSV}",
    r"\A1 [^\d\n].*\n(\d+ .*\n)++#\n|\A(\S+:\n)+ *- ": f"Trivial Graph Format or YAML{_AS_CSV}",
    r"\A(\S+ \d+\n)++\S+ \{['}]": f"networkx's multiline adjacency list{_AS_GRAPHML}",
    r"(?i)^@relation |^p w?cnf \d|\AH\tVN:Z:|\A\{\\rtf": f"ARFF, DIMACS CNF, GFA or rich text{_AS_CSV}",
    r"\A.*\|.*\n[-+|: ]*--[-+|: ]*$|\A\+--[-+]*$": f"a table drawn in Markdown or by a database's shell{_AS_CSV}",
    r"\A(\S+( \d+:[-\d.e]+){2,}\n){2}": f"a LIBSVM table or a weighted adjacency list{_AS_CSV}",
    r"\A(t (# )?\d.*\nv \d|v \d+ .*\n(v \d+ .*\n)++e \d)": "gSpan's lines of t, v and e. Save one graph's edges as CSV",
    r"\A(ply\nformat |OFF\n\d)|^(v( +-?\d+\.\S+){3}\n){3}": f"a mesh in PLY, OFF or OBJ{_AS_CSV}",
    r"(?i)\A.*\n.*\n[rpci][suhzr][ae]( +\d+){3}": "a Harwell-Boeing or Rutherford-Boeing matrix. Use its .mtx form",
    r"\A[(\[][^\n()\[\]]*,[^\n()\[\]]*[)\]],?\n|\A\[\(": "a list of pairs in brackets. Take the brackets out",
}
SUFFIXES = {
    r"^(g6|s6|d6)$": "graph6 or sparse6. Read it with networkx, and save it as GraphML",
    r"^(jsonl?|dot|gv|html|xml|lgl|tgf|ttl|ya?ml|hgr|obo|sdf|mol2?|nwk|pdf)$": f"a .{{}} file{_AS_GRAPHML}",
}


def refuse(kinds: dict[AnyStr, str], content: AnyStr) -> None:
    """Bytes are matched at their start, and text anywhere."""
    for pattern, kind in kinds.items():
        found = re.match(pattern, content) if isinstance(content, bytes) else re.search(pattern, content, re.MULTILINE)
        if found:
            raise ValueError(f"this is {kind.format(found[0])}")
