"""What the tests of `load_graph` share."""


def edges(graph):
    return list(zip(graph.node_ids[graph.src.numpy()], graph.node_ids[graph.dst.numpy()], strict=True))


def both_ways(pairs):
    return sorted([*pairs, *((b, a) for a, b in pairs if a != b)])


def lines(rows, delimiter=" "):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)
