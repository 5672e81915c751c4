"""Tells what kind of text a file holds, and hands it to its reader."""

import re
from typing import Any

from gnnopt.io import foreign, lists, markup, matrices, sections, tables
from gnnopt.io.columns import names_both
from gnnopt.io.edge_lists import KONECT, read_edge_list
from gnnopt.io.edges import Edges
from gnnopt.io.layout import find_layout, sample_of
from gnnopt.io.options import NAMES, TABLES, Options
from gnnopt.io.text import Text, encoded

_BY_SUFFIX = ("adjlist", "sif", "mtx", "gml", "graphml", "gexf")
"""The others' suffixes are also given to plain edge lists, so their contents must show what they are."""
_COMMENTS = re.compile(r"(?s)(\s+|(#|%|//)[^\n]*|/\*.*?\*/)*+")
_READERS = {"gml": markup.read_gml, "pajek": sections.read_pajek, "dimacs": sections.read_dimacs}
_READERS |= {"metis": lists.read_metis, "sif": lists.read_sif}


def _declared(text: Text, suffix: str, options: Options) -> str | None:
    """The format, where the contents or the suffix leave no doubt."""
    start = _COMMENTS.sub("", text.head, 1)[:4096]
    if matrices.MATRIX_MARKET.search(encoded(text.head[:4096])):
        return "mtx"
    if start.startswith("<") and (tag := re.search(r"<(?:\w+:)?(graphml|gexf)[\s>/]", text.head)):
        return tag[1]
    # Positions make a table of anything, such as N-Triples.
    if not all(isinstance(x, int) for x in options.columns or [""]) or not start.startswith("<"):
        foreign.refuse(foreign.TEXTS, start)
    signs = {"pajek": sections.PAJEK.search(start), "dimacs": sections.dimacs_problem(text)}
    for format, sign in [*signs.items(), ("gml", markup.GML.search(start)), (suffix, suffix in _BY_SUFFIX)]:
        if sign:
            return format
    if NAMES.get(suffix) == "metis" or lists.looks_like_metis(text, is_named_so=suffix == "graph"):
        return "metis"
    foreign.refuse(foreign.SUFFIXES, suffix)
    return None


def read_text(text: Text, suffix: str, options: Options) -> Edges:
    format = options.format or _declared(text, suffix, options)
    if options.columns and not options.format and format in _BY_SUFFIX[:2]:
        format = None
    if format and format not in TABLES:
        options.refuse_columns(format)
    if format in ("graphml", "gexf"):
        return markup.read_xml(text, "GraphML" if format == "graphml" else "GEXF")
    if format == "mtx":
        return matrices.read_matrix_market(text, options.bipartite)
    if format not in _READERS:
        return _read_rows(text, options._replace(format=format))
    try:
        return _READERS[format](text)
    except ValueError as error:
        raise ValueError(f"read as {'Pajek' if format == 'pajek' else format.upper()}, {error}") from error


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
