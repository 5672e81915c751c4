"""One graph over the ranks of a process group, with the model unchanged.

Every rank captures the same program: that of the whole graph, with the whole graph's sizes. After `reorder` it is
turned into a program over this rank's rows (`localise.py`), whose exchanges are then moved to where they cost least
(`exchanges.py`). The usual passes do the rest.

    y = to_nodes(g, to_edges(g, x, "src"), "dst", "sum");   y.sum(0)
    y = to_nodes(p, to_edges(p, extend(x), "src"), "dst", "sum");   total(y.sum(0))

A rank's *own* nodes come first in its numbering. Its *halo*, the sources of its edges that other ranks own, follows.
A value is *split* if each rank holds some rows of it, and *whole* if each holds all.
"""
