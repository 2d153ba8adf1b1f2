"""Lets the last part of a hand-scheduled kernel reuse the shared memory of the rest, where it would not fit otherwise.

That part neither waits on an mbarrier nor signals. A program must wait for all the work that it issues, so once its
threads have met at the start of that part, no work on the earlier tiles is left in flight.
"""

from __future__ import annotations

from tilec.analysis.by_hand import has_cluster, may_overlay_tiles
from tilec.analysis.slicing import escapes
from tilec.ir.context import Context
from tilec.ir.explicit import ClusterBarrier, EpilogueStart, MbarrierOp, is_signal
from tilec.ir.stmt import Atomic, Barrier, Block, Stmt, touched, walk
from tilec.schedule.memory.shared import spare_shared_bytes


def mark_epilogue(body: Block, context: Context) -> Block:
    if spare_shared_bytes(body, context) >= 0 or may_overlay_tiles(body, context) or escapes(body):
        return body
    start = max((at + 1 for at, stmt in enumerate(body) if any(map(_orders_others, walk([stmt])))), default=0)
    earlier = touched(body[:start])
    own = {tile for tile in touched(body[start:]) if tile.scope == "shared" and tile not in earlier}
    if not start or not own:
        return body
    loc = body[start].loc
    meeting = ClusterBarrier("sync", loc=loc) if has_cluster(context) else Barrier(loc=loc)
    return *body[:start], meeting, EpilogueStart(loc=loc), *body[start:]


def _orders_others(stmt: Stmt) -> bool:
    if isinstance(stmt, ClusterBarrier):
        return stmt.kind != "sync"
    return is_signal(stmt) or isinstance(stmt, MbarrierOp | Atomic)
