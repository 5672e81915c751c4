"""Chooses a table's endpoint columns, and refuses the first two where its names or values speak against them."""

import re
from collections.abc import Sequence
from itertools import combinations, islice, product
from typing import Any

import numpy as np

from gnnopt.io.edges import Edges
from gnnopt.io.ids import as_text
from gnnopt.io.options import AS_LISTS, Choice, Options, Unsettled

_PAIRS = (("_?source", "_?target"), ("src", "dst"), ("[_~]?from", "[_~]?to"), ("_start", "_end"))
_EXPORTED = ((r".*:start_id\b.*", r".*:end_id\b.*"), ("vertex ?1", "vertex ?2"), ("fromnodeid", "tonodeid"))
_PAIRS_ONLY = (*_EXPORTED, ("head", "tail"), ("subject", "object"))
"""One of these alone says nothing: an email has a subject."""
_SOURCE_WORDS = {"source", "src", "from", "start", "head", "subject", "origin", "row"}
_TARGET_WORDS = {"target", "dst", "to", "end", "destination", "dest", "tail", "object", "col"}
_KINDS = (
    "user|customer|reviewer|person|author|actor|student|member|employee",
    "item|movie|film|product|book|song|track|artist|business|anime|asin|isbn|article|recipe|game|venue|paper|post",
    *("gene|protein", "disease", "drug|compound", "course", "company|organi[sz]ation", "tag", "comment", "forum"),
)
_PROPERTIES = r"~?(label|name|title|class|category|type|group|community|x|lat(itude)?|lon(gitude)?|feat(ure)?s?_?\d*)"
_NODES = re.compile(rf"(?i)id,target|(~?id|(node|vertex)([_ ]?id)?),{_PROPERTIES}|[^,]*:id(\(.*\))?,.*")
_FRACTION = re.compile(r"-?\d+\.0*[1-9]\d*(e-\d+)?")
_MEASURE = re.compile(r"[-+.,:/ TZeE]*\d[-+\d.,:/ TZeE]*")
_DOUBT = "the first two columns may not be the endpoints"

COMPARED_ROWS, COMPARED_COLUMNS = 5000, 8
"""That `check_guess` is shown."""

Ends = tuple[int, int]


def _positions(header: Sequence[str], pattern: str) -> list[int]:
    return [i for i, field in enumerate(header) if len(field) < 1000 and re.fullmatch(pattern, field, re.IGNORECASE)]


def _named_ends(header: Sequence[str]) -> list[list[int]]:
    """Where the header has a name for sources, and where one for targets."""
    return [_positions(header, "|".join(names)) for names in zip(*_PAIRS, strict=True)]


def _named_pairs(header: Sequence[str]) -> list[Any]:
    pairs = [x for src, dst in _PAIRS + _PAIRS_ONLY for x in product(_positions(header, src), _positions(header, dst))]
    return pairs or list(product(*_named_ends(header)))


def names_one(header: Sequence[str]) -> bool:
    words = {word for name in header[:2] for word in _words(name)}
    return any(_named_ends(header)) or bool(words & _SOURCE_WORDS and words & _TARGET_WORDS) or _has_two_kinds(header)


def names_both(header: Sequence[str], options: Options) -> bool:
    if asked := [x for x in options.columns or () if isinstance(x, str)]:
        return all(_positions(header, re.escape(name.strip())) for name in asked)
    return bool(_named_pairs(header))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name[:100])]


def _has_two_kinds(header: Sequence[str]) -> bool:
    """Whether the first two names are of different things, as in user_id,item_id."""
    kinds = [{x for x in _KINDS if _positions(_words(name), f"({x})s?(id|idx|name)?")} for name in header[:2]]
    return len(kinds) == 2 and all(kinds) and kinds[0] != kinds[1]


def _choice(header: Sequence[str] | None, ends: Sequence[int], when: str) -> Choice:
    names = tuple(header[i] if header and i < len(header) and header.count(header[i]) == 1 else "" for i in ends)
    return "columns", names if all(x and not x.isdecimal() for x in names) else tuple(ends), when


def choose(header: Sequence[str] | None, width: int, options: Options, where: str = "") -> tuple[Ends, bool]:
    """The source's and the destination's column, and whether they are more than a guess."""
    if options.columns:
        src, dst = (_position(header, width, column, where) for column in options.columns)
        if src == dst:
            raise ValueError(f"{where}both columns are the same one")
        return (src, dst), True
    if header is None:
        return (0, 1), False
    pairs, (sources, targets) = _named_pairs(header), _named_ends(header)
    for i in _positions(header, "graph[_ ]?(id|idx|index)"):
        choice = _choice(header, [*pairs, *_paired_names(header), (0, 1)][0], "if they share their nodes")
        raise Unsettled(f"{where}{header[i]} tells several graphs apart, so save each in a file of its own", choice)
    if len(pairs) > 1:
        choices = [_choice(header, pair, "for these") for pair in pairs[:3]]
        raise Unsettled(f"{where}more than one pair of columns could be the endpoints", *choices)
    if pairs:
        return pairs[0], True
    if _NODES.fullmatch(",".join(header[:2])):
        raise Unsettled(f"{where}this looks like a table of nodes", _choice(header, (0, 1), "if its rows are edges"))
    if header[0] and (pairs := _paired_names(header)):
        if len(pairs) == 1 and sorted(pairs[0]) == [0, 1]:
            return pairs[0], True
        if (0, 1) not in pairs and min(pairs[0]) < 2:
            choices = [_choice(header, pairs[0], "if these are"), _choice(header, (0, 1), "for the first two")]
            raise Unsettled(where + _DOUBT, *choices)
    if sources not in ([], [0]) or targets not in ([], [1]) or not header[0]:
        cause = "only one endpoint's column is named" if sources or targets else "the first column has no name"
        first = min([*sources, *(max(i - 1, 0) for i in targets)] or [1]) if width > 2 else 0
        ends = min(first, width - 2), min(first + 1, width - 1)
        raise Unsettled(where + cause, _choice(header, ends, "or the like"))
    return (0, 1), False


def _position(header: Sequence[str] | None, width: int, column: str | int, where: str) -> int:
    if isinstance(column, int):
        if column >= width:
            raise ValueError(f"{where}there is no column {column}, as the {width} columns are counted from 0")
        return column
    found = [i for i, name in enumerate(header or ()) if name == column]
    found = found or _positions(header or (), re.escape(column.strip()))
    if len(found) != 1:
        listed = ", ".join(as_text(list(header or ())).to_pylist())[:200]
        names = f"the columns are {listed}" if header else "there is no header, so give positions from 0"
        raise ValueError(f"{where}{'several columns are' if found else 'no column is'} named {column!r}; {names}")
    return found[0]


def _paired_names(header: Sequence[str]) -> list[Ends]:
    """Columns whose names differ in one word, as source_id and target_id do, or node1 and node2."""
    forms: dict[tuple[str, ...], list[list[int]]] = {}
    for i, name in enumerate(header[:64]):
        words = _words(name)
        for k, word in enumerate(words):
            for side, marks in enumerate((_SOURCE_WORDS | {"1", "a", "u"}, _TARGET_WORDS | {"2", "b", "v"})):
                if word in marks:
                    forms.setdefault((*words[:k], "", *words[k + 1 :]), [[], []])[side].append(i)
    numbered = {tuple(x[:-1]) for x in map(_words, header[:64]) if x[-1:] in (["0"], ["3"])}
    found = [(a, b) for form, (src, dst) in forms.items() if form[:-1] not in numbered for a in src for b in dst]
    return sorted(set(found))


def check_guess(header: Sequence[str] | None, columns: Sequence[Sequence[str]], where: str = "") -> None:
    """Refuse if the first rows' values make another pair of columns likelier than the first two.

    Endpoints share ids. A relation's name, or the number of a row, shares few with anything.
    """
    values, count = [set(column) - {""} for column in columns], len(columns[0])
    is_text = [not all(map(_MEASURE.fullmatch, islice(filter(None, x), 50))) for x in columns]
    shared, first_two = len(values[0] & values[1]), _choice(header, (0, 1), "for the first two")
    has_flags = len(columns) == COMPARED_COLUMNS and set().union(*values[1:]) <= {"0", "1"} and len(values[0]) == count
    has_fractions = 2 * shared < len(values[1]) < 2 * sum(bool(_FRACTION.fullmatch(x)) for x in values[1])
    if count > 2 and (has_flags or has_fractions):
        raise Unsettled(f"{where}this looks like a table of nodes and their features", first_two)
    if len(columns) < 3:
        return

    def is_rival(a: int, b: int) -> bool:
        common = len(values[a] & values[b])
        if is_text[a] or is_text[b] or (a, b, is_text[1]) == (0, 2, True):
            return common > (2 * shared if a > 1 else shared)
        is_possible = a < 2 or (not shared and len(values[0]) < common)
        return is_possible and common > max(2 * shared, 5) and 3 * common > min(len(values[a]), len(values[b])) > 5

    rivals = [pair for pair in combinations(range(len(columns)), 2) if pair != (0, 1) and is_rival(*pair)]
    is_relation_name = not shared and is_text[1] and is_text[2] >= is_text[0] and len(values[1]) < len(values[2])
    if rivals or is_relation_name or _is_relation_number(values, is_text):
        best = max(rivals, key=lambda pair: len(values[pair[0]] & values[pair[1]]), default=(0, 2))
        when = "for head, relation, tail" if best == (0, 2) else "for the columns that share most ids"
        raise Unsettled(where + _DOUBT, _choice(header, best, when), first_two)
    if count > 4 and counts_up(columns[0]) and 3 * len(values[1] & values[2]) > max(len(values[1]), len(values[2]), 5):
        choices = _choice(header, (1, 2), "if it numbers the edges"), first_two, AS_LISTS
        raise Unsettled(f"{where}the first column counts the rows", *choices)


def counts_up(fields: Sequence[str]) -> bool:
    return len(fields) > 2 and list(fields) in ([str(i + start) for i in range(len(fields))] for start in (0, 1))


def _is_relation_number(values: list[set[str]], is_text: list[bool]) -> bool:
    """Whether the second column has a few small numbers, between two that range alike."""
    if any(is_text[:3]) or not all(x and all(map(str.isdecimal, x)) for x in values[:3]):
        return False
    head, relation, tail = (max(int(x[:19]) for x in column) for column in values[:3])
    is_narrow = 3 * relation < min(head, tail) and 3 * len(values[1]) < len(values[2])
    return is_narrow and head < 2 * tail < 4 * head


def set_sides(edges: Edges, header: Sequence[str] | None, ends: Ends, options: Options) -> None:
    """Keep apart the id spaces that Neo4j declares, and refuse to take user 1 and item 1 for one node unless told."""
    if options.bipartite is not None or edges.are_ends_apart or not header or max(ends) >= len(header):
        return
    names = [header[i] for i in ends]
    spaces = [re.search(r"(?i):(?:start|end)_id(\(.*?\))?", name) for name in names]
    if spaces[0] and spaces[1]:
        edges.are_ends_apart = spaces[0][1] != spaces[1][1]
    elif _has_two_kinds(names) and np.isin(edges.dst, edges.src, kind="table").any():
        cause = f"{names[0]} and {names[1]} have ids in common, which may be different things"
        raise Unsettled(cause, ("bipartite", True, "to keep them apart"), ("bipartite", False, "to join them"))
