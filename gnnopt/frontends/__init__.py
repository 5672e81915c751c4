"""Each front end turns one way of writing message passing into graph operators."""

from gnnopt.compat.state import without_autocast
from gnnopt.frontends.canonical import canonicalise
from gnnopt.frontends.dgl.mailbox import check_reducers, rewrite_mailboxes
from gnnopt.frontends.dgl.objects import Graphs
from gnnopt.frontends.indexing.graphs import find_graphs, uncompiled
from gnnopt.ir.program import Program


class FrontEnds(Graphs):
    def finish(self, program: Program) -> list[tuple[str, str]]:
        program.prune()
        with without_autocast():
            rewrite_mailboxes(program)
            find_graphs(program, self.tracer.recorder)
            left = uncompiled(program)
            canonicalise(program)
        check_reducers(program)
        return left
