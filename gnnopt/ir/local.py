"""Operators that a feature adds to a program, and that still act on a node's neighbourhood alone."""

from gnnopt.graph.structure import Side


class LocalOperator:
    """A feature's own operator: row-wise, after a sum of the first operand over `graph` if that is given."""

    side: Side | None
    """Where the sum goes."""
    shared: tuple[str, ...]
    """The keyword operands that have no rows."""

    @property
    def reads_all_rows(self) -> bool:
        """Whether a row of its result also depends on statistics of all the others."""
        return False
