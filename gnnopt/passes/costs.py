"""When a kernel beats torch's operators on nodes. Work on edges always does, since it saves their tensors.

Costs are in numbers passed over, with sizes as on the first call, to the nearest power of two.
None comes from a timing, so results repeat.
"""

import math

from gnnopt.compat.symbols import typical
from gnnopt.ir.program import Node, Program, value

OPERATOR = 2**12
"""What an operator costs before its first number, forward and backward, as a step of the machine."""
REGION = 2**15
"""What a region must save to be worth its build."""


def numbers(node: Node) -> int:
    return math.prod(map(typical, value(node).shape))


def pays(program: Program, work: list[Node]) -> bool:
    """Whether one region is faster than these operators. If not, `explain` says so."""
    if not value(work[0]).is_cpu or sum(OPERATOR + numbers(node) for node in work) >= REGION:
        return True
    note = f"{len(work)} operator{'s' * (len(work) > 1)} left to torch, which is faster on so few numbers"
    program.note_rewrite("fuse", note, work[0])
    return False
