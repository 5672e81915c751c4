"""Tells what kind of text a file holds, and hands it to its reader."""

import re
from typing import Any

from gnnopt.io import lists, markup, matrices, sections, tables
from gnnopt.io.columns import names_both
from gnnopt.io.edge_lists import KONECT, read_edge_list
from gnnopt.io.edges import Edges
from gnnopt.io.layout import find_layout, sample_of
from gnnopt.io.options import NAMES, TABLES, Options
from gnnopt.io.text import Text

_BY_SUFFIX = ("adjlist", "sif", "mtx", "gml", "graphml", "gexf")
"""The others' suffixes are also given to plain edge lists, so their contents must show what they are."""

_UNREAD = {
    r"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch that with git lfs pull",
    r"(?i:<!doctype html|<html)": "a web page, as a failed download gives",
    r"<[?!]|<\w[\w:]*(\s+[\w:]+=|>\s*<.*</|>\n)": "XML, but neither GraphML nor GEXF",
    r'\{\s*"|\[\s*[{\[]': "JSON, which cannot be read. Save its edges as CSV",
    r"(strict\s+)?(di)?graph\b[^\n{]*\s?\{": "Graphviz DOT, which cannot be read. Save it as GraphML",
    r"(?i:nodedef>|dl\s+n\s*=|dl\n|\*node data)|LEDA\.GRAPH": "a kind of file that cannot be read. Save it as GraphML",
    r"[(\[][^\n()\[\]]*,[^\n()\[\]]*[)\]],?\n": "a list of pairs in brackets. Take the brackets out",
}
_UNREAD_SUFFIXES = ("json", "jsonl", "dot", "gv", "html", "xml", "lgl", "tgf", "g6", "s6", "ttl")


def _declared(text: Text, suffix: str) -> str | None:
    """The format, where the contents or the suffix leave no doubt."""
    start = text.head[:4096].lstrip()
    if matrices.MATRIX_MARKET.match(start):
        return "mtx"
    if start.startswith("<") and (tag := re.search(r"<(?:\w+:)?(graphml|gexf)[\s>/]", text.head)):
        return tag[1]
    if sections.PAJEK.match(text.head):
        return "pajek"
    if sections.dimacs_problem(text):
        return "dimacs"
    if markup.GML.search(start) and not re.match(r"(strict\s+)?(di)?graph\b[^\n{\[]*\s?\{", start):
        return "gml"
    if suffix in _BY_SUFFIX:
        return suffix
    if lists.looks_like_metis(text, is_named_so=suffix == "graph" or NAMES.get(suffix) == "metis"):
        return "metis"
    if NAMES.get(suffix) == "metis":
        return "metis"
    for pattern, kind in _UNREAD.items():
        if re.match(pattern, start):
            raise ValueError(f"this is {kind}")
    if suffix in _UNREAD_SUFFIXES:
        raise ValueError(f".{suffix} files cannot be read. Save the graph as GraphML, or its edges as CSV")
    return None


def read_text(text: Text, suffix: str, options: Options) -> Edges:
    format = options.format or _declared(text, suffix)
    if format and options.columns and format not in TABLES:
        if options.format or format not in _BY_SUFFIX[:2]:
            raise ValueError(f"columns are for edge tables, and this is read as {format}")
        format = None
    match format:
        case "mtx":
            return matrices.read_matrix_market(text, options)
        case "graphml" | "gexf":
            return markup.read_xml(text, "GraphML" if format == "graphml" else "GEXF")
        case "gml":
            return markup.read_gml(text)
        case "pajek":
            return sections.read_pajek(text)
        case "dimacs":
            return sections.read_dimacs(text)
        case "metis":
            return lists.read_metis(text)
        case "sif":
            return lists.read_sif(text)
    return _read_rows(text, options._replace(format=format))


def read_workbook(file: Any, options: Options) -> Edges:
    title, text = tables.sheet_of(file, options)
    try:
        edges = _read_rows(text, options._replace(format=None) if options.format == "excel" else options, "\t")
    except ValueError as error:
        error.args = (f"the sheet {title!r}: " + re.sub(r"\bline (?=\d)", "row ", error.args[0]), *error.args[1:])
        raise
    edges.how = f"the Excel sheet {title!r}, {edges.how.replace(' with tabs', '')}"
    return edges


def _read_rows(text: Text, options: Options, delimiter: str | None = None) -> Edges:
    sample, format = sample_of(text, options, delimiter), options.format
    if not sample.rows:
        raise sample.fault or ValueError("there are no edges in it")
    is_open = not format and not options.columns and not any(names_both(x.fields, options) for x in sample.rows[:12])
    is_open &= not any(map(KONECT.match, sample.comments.values()))
    if format == "edge_index" or (is_open and matrices.looks_like_edge_index(sample)):
        return matrices.read_edge_index(text, sample)
    if format == "adjlist" or (is_open and lists.has_colons(sample)):
        return lists.read_lists(text, sample)
    if format == "matrix" or (is_open and matrices.looks_like_matrix(sample)):
        return matrices.read_matrix(text, sample, options)
    layout = find_layout(sample, options)
    if is_open and lists.looks_like_lists(sample, layout):
        return lists.read_lists(text, sample)
    return read_edge_list(text, sample, layout, options)
