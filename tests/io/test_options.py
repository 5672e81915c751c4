"""A file that can be read in several ways is refused, and the option that the refusal names settles it."""

import random

import numpy as np
import pytest
from graph_files import both_ways, edges, lines

from gnnopt.io.options import Unsettled

generator = random.Random(0)
PAIRS = [(generator.randrange(60), generator.randrange(60)) for _ in range(150)]
NAMES = [(f"/m/{a:x}x", f"/m/{b:x}x") for a, b in PAIRS]
RING = [(i, (i + k) % 10) for i in range(10) for k in (1, 3)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lines(((a, f"/rel/{i % 7}", b) for i, (a, b) in enumerate(NAMES)), "\t"), NAMES),
        (lines((a, "_hypernym", b) for a, b in PAIRS), PAIRS),
        (lines((a, i % 5, b) for i, (a, b) in enumerate(PAIRS)), PAIRS),
        ("h,r,t\n" + lines(((a, "likes", b) for a, b in NAMES), ","), NAMES),
        (lines(((i, a, b) for i, (a, b) in enumerate(PAIRS)), ","), PAIRS),
        (",a,b\n" + lines(((i, a, b) for i, (a, b) in enumerate(PAIRS)), ","), PAIRS),
        ("when,sender,receiver\n" + lines((("2024-01-05", a, b) for a, b in NAMES), ","), NAMES),
        ("year,node1,node2\n" + lines(((1999, a, b) for a, b in PAIRS), ","), PAIRS),
        ("follower,followed\nann,bob\nbob,cy\n", [("ann", "bob"), ("bob", "cy")]),
        ("10 20\n" + lines(both_ways(RING)), both_ways(RING)),
        ("10\n" + lines(RING), RING),
        ("150\n" + lines((a, b, i % 5) for i, (a, b) in enumerate(PAIRS)), PAIRS),
        (lines((i, "_part_of", i + 500) for i in range(30)), [(i, i + 500) for i in range(30)]),
        ("kind,year,x,y\n" + lines((("binds", 1999, a, b) for a, b in PAIRS), ","), PAIRS),
        ("0 1 2\n1 2\n2 0\n", [(0, 1), (0, 2), (1, 2), (2, 0)]),
        ("0 2 0\n0 0 3\n4 0 0\n", [(0, 1), (1, 2), (2, 0)]),
        ("src,dst\nann,#tag\n#tag,bob\n", [("ann", "#tag"), ("#tag", "bob")]),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_the_first_choice_settles_it(content, expected, load):
    options = {}
    for _ in range(3):
        try:
            graph = load(content, **options)
        except Unsettled as refusal:
            option, value, _ = refusal.args[1]
            assert f"Pass {option}={value!r}" in str(refusal)
            options[option] = value
    assert options and edges(graph) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("head,relation,tail\n" + lines(((a, "likes", b) for a, b in NAMES), ","), NAMES),
        (lines((a, b, i % 5) for i, (a, b) in enumerate(PAIRS)), PAIRS),
        (lines((a, b, generator.randrange(60)) for a, b in PAIRS), PAIRS),
        (lines((a, b, "likes") for a, b in NAMES), NAMES),
        ("10 20\n" + lines(RING), RING),
        ("10 10 20\n" + lines((a, b, 1) for a, b in RING), RING),
        ("3\n0 5 inf\n5 0 1\ninf 1 0\n", [(0, 1), (1, 0), (1, 2), (2, 1)]),
        (lines(zip(*PAIRS, strict=True)), PAIRS),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_what_is_not_in_doubt_needs_no_option(content, expected, load):
    assert edges(load(content)) == expected


def test_users_and_items(load):
    content = "userId,movieId,rating,timestamp\n1,1,4.0,964982703\n1,3,4.5,964981247\n2,1,5.0,964982224\n"
    with pytest.raises(Unsettled, match="bipartite=True"):
        load(content)
    graph = load(content, bipartite=True, undirected=True)
    assert (graph.src.tolist(), graph.dst.tolist()) == ([0, 0, 1, 2, 2, 3], [2, 3, 2, 0, 1, 0])
    assert (list(graph.node_ids), graph.num_sources) == ([1, 2, 1, 3], 2)
    assert edges(load("1::1::5::978300760\n2::1::3::978302109\n", "ratings.dat", bipartite=True)) == [(1, 1), (2, 1)]


@pytest.mark.parametrize(
    "content",
    ["0 1 1 0\n1 0 0 0\n0 0 0 1\n", "%%MatrixMarket matrix coordinate pattern general\n3 4 4\n1 2\n1 3\n2 1\n3 4"],
)
def test_a_matrix_that_is_not_square_has_two_sides(content, load):
    with pytest.raises(Unsettled, match=r"not square \(3 x 4\)\. Pass bipartite=True"):
        load(content)
    graph = load(content, bipartite=True)
    assert (graph.src.tolist(), graph.dst.tolist(), graph.num_nodes) == ([0, 0, 1, 2], [4, 5, 3, 6], 7)


def test_undirected_adds_only_the_reverses_that_are_missing(load):
    pairs = [(a % 9, b % 9) for a, b in PAIRS]
    found = edges(load(lines(pairs), undirected=True))
    assert found[: len(pairs)] == pairs
    assert all(found.count(x) == max(pairs.count(x), pairs.count(x[::-1])) for x in both_ways(pairs))
    assert edges(load("% sym\n1 2\n", undirected=False)) == [(1, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "format must be one of"),
        ({"format": "gml", "columns": (0, 1)}, "columns are for edge tables"),
        *(({"columns": x}, "two different names") for x in ("ab", (0,), (1, 1), (0, -1), (0, 1.5), 3)),
        ({"columns": ("a", "z")}, "no column is named 'z'; the columns are a, b"),
        ({"columns": (0, np.int64(2))}, "no column 2"),
        ({"undirected": "no"}, "True, False or None"),
    ],
)
def test_bad_options(options, message, load):
    with pytest.raises(ValueError, match=message):
        load("a,b\n1,2\n", **options)
