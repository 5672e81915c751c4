"""A persistent search over row slices, by workers that come and go as traversal/workers.py describes."""

import triton
import triton.language as tl

from gnnopt.kernels.triton.bit_mma import and_popcount
from gnnopt.traversal import workers as host

_REQUESTS, _LOAD, _GRANTED, _GROW_ABOVE, _SHRINK_BELOW, _STOP = (tl.constexpr(int(field)) for field in host.Field)
_PATIENCE = tl.constexpr(host.PATIENCE)
# The words of the search's state, in device memory.
_UNCLAIMED, _UNFINISHED, _LEVEL, _ACTIVE, _QUEUED, _FINISHED, _WORKERS, _LOW_LEVELS = tuple(map(tl.constexpr, range(8)))
SPARSE_GROUPS = tl.constexpr(1)
DENSE_GROUPS = tl.constexpr(8)
"""How many groups a ticket stands for."""


@triton.jit
def _read(address: tl.tensor) -> tl.tensor:
    return tl.load(address, volatile=True)


@triton.jit
def _visit(
    hit: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    hops: tl.tensor,
    bits: tl.tensor,
    queue: tl.tensor,
    state: tl.tensor,
) -> None:
    # Several programs may find one node, and all write the same depth and set the same bit.
    new = hit & (tl.load(hops + row, hit, 0, volatile=True) < 0)
    tl.store(hops + row, depth, new)
    wakes = new & (tl.atomic_or(bits + row // 16, 1 << (row % 16), new, sem="relaxed") == 0)
    count = tl.sum(wakes.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(state + _QUEUED, count.to(tl.int64), sem="relaxed")
        tl.store(queue + first + tl.cumsum(wakes.to(tl.int32), 0) - 1, row // 16, wakes)


@triton.jit
def _advance(
    state: tl.tensor, box: tl.tensor, trace: tl.tensor, groups: tl.tensor, slices: tl.tensor, max_hops: tl.tensor
) -> None:
    level, active = _read(state + _LEVEL) + 1, tl.atomic_xchg(state + _QUEUED, 0)
    load, granted = active * slices // groups, _read(box + _GRANTED)
    low_levels = tl.where(load < _read(box + _SHRINK_BELOW), _read(state + _LOW_LEVELS) + 1, 0)
    if (load > _read(box + _GROW_ABOVE)) | (low_levels >= _PATIENCE):
        tl.store(box + _LOAD, load)
        tl.debug_barrier()
        tl.store(box + _REQUESTS, _read(box + _REQUESTS) + 1)
        low_levels *= 0
    tickets = tl.where(4 * active > groups, tl.cdiv(groups, DENSE_GROUPS), tl.cdiv(active, SPARSE_GROUPS))
    if trace is not None:
        tl.store(trace + 2 * level, active)
        tl.store(trace + 2 * level + 1, granted)
    tl.store(state + _LEVEL, level)
    tl.store(state + _ACTIVE, active)
    tl.store(state + _WORKERS, granted)
    tl.store(state + _LOW_LEVELS, low_levels)
    tl.store(state + _UNFINISHED, tickets)
    tl.debug_barrier()
    if (active == 0) | (level == max_hops) | (_read(box + _STOP) != 0):
        tl.atomic_xchg(state + _FINISHED, 1)
    else:
        tl.atomic_xchg(state + _UNCLAIMED, tickets)


@triton.jit(do_not_specialize=["groups", "slices", "max_hops", "worker"])
def work(
    state: tl.tensor,
    box: tl.tensor,
    trace: tl.tensor,
    hops: tl.tensor,
    frontiers: tl.tensor,
    queues: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    groups: tl.tensor,
    slices: tl.tensor,
    max_hops: tl.tensor,
    worker: tl.tensor,
    NATIVE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each program is one warp. Frontiers and queues of active groups are double: one is read as the other fills."""
    lane = tl.arange(0, 32)
    # Row 2 w of this operand has the frontier in the low half of word w, and row 2 w + 1 in the high half.
    shift, selected = lane // 4 % 2 * 16, lane // 8 == lane % 4
    joined_at, running = _read(state + _LEVEL), _read(state + _FINISHED) == 0
    while running:
        left = _read(state + _UNCLAIMED)
        if left > 0:
            left = tl.atomic_add(state + _UNCLAIMED, -1)
        if left > 0:
            tl.debug_barrier()
            level, active = _read(state + _LEVEL), _read(state + _ACTIVE)
            now, then, is_dense = level % 2 * groups, (level + 1) % 2 * groups, 4 * active > groups
            item = (left - 1) * tl.where(is_dense, DENSE_GROUPS, SPARSE_GROUPS)
            last = tl.minimum(
                item + tl.where(is_dense, DENSE_GROUPS, SPARSE_GROUPS), tl.where(is_dense, groups, active)
            )
            while item < last:
                group = item
                if not is_dense:
                    group = _read(queues + now + item).to(tl.int64)
                bits = tl.atomic_xchg(frontiers + now + group, 0, sem="relaxed")
                start, end = tl.load(offsets + group).to(tl.int64), tl.load(offsets + group + 1)
                while (bits != 0) & (start < end):
                    low, high = start + lane, start + 32 + lane
                    words = tl.load(masks + low, low < end, 0).to(tl.int32) & 0xFFFF
                    words |= tl.load(masks + high, high < end, 0).to(tl.int32) << 16
                    even, odd = and_popcount(words, tl.where(selected, bits << shift, 0), NATIVE)
                    depth, found, queue = (level + 1).to(tl.int32), frontiers + then, queues + then
                    _visit(even != 0, tl.load(rows + low, low < end, 0), depth, hops, found, queue, state)
                    _visit(odd != 0, tl.load(rows + high, high < end, 0), depth, hops, found, queue, state)
                    start += 64
                item += 1
            tl.debug_barrier()
            if tl.atomic_add(state + _UNFINISHED, -1) == 1:
                _advance(state, box, trace, groups, slices, max_hops)
        # A grant reaches the state at the next level, so a worker stays at least that long.
        is_released = (_read(state + _LEVEL) > joined_at) & (worker >= _read(state + _WORKERS)) & (worker > 0)
        running = (_read(state + _FINISHED) == 0) & ~is_released
