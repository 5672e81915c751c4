"""Each front end turns one way of writing message passing into graph operators."""

from gnnopt.capture.recorder import Recorder
from gnnopt.capture.trace import FrontEnds
from gnnopt.compat.state import without_autocast
from gnnopt.frontends.canonical import canonicalise
from gnnopt.frontends.dgl.mailbox import check_reducers, rewrite_mailboxes
from gnnopt.frontends.dgl.redirects import dgl_patches
from gnnopt.frontends.dgl.stand_in import stand_in_for
from gnnopt.frontends.indexing.graphs import find_graphs, uncompiled
from gnnopt.ir.program import Program


def _finish(program: Program, recorder: Recorder) -> list[tuple[str, str]]:
    program.prune()
    with without_autocast():
        rewrite_mailboxes(program)
        find_graphs(program, recorder)
        left = uncompiled(program)
        canonicalise(program)
    check_reducers(program)
    return left


FRONT_ENDS = FrontEnds(stand_in_for, dgl_patches, _finish)
