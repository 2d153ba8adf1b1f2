"""Gives a loop more stages than it asks for, where its loads' latency sets its pace and shared memory is free.

`num_stages` changes no result, so this is always legal: the passes that pipeline a loop check their own conditions.
The depth is read from the finished plan of the program as written, and the kernel is then planned again.

>>> from tests.passes import plan_of
>>> loop = '''
... T.clear(acc)
... for k in T.Pipelined(64, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, acc)
... T.copy(acc, C[0, 0])
... '''
>>> [plan_of(loop, more_stages=choice, split_k=False).roles[0].channels[0].stages for choice in (False, None)]
[2, 8]
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilec.analysis.moves import tile_load
from tilec.analysis.versions import MOST_BLOCKS
from tilec.cost.cycles import duration
from tilec.cost.rates import FITTED, rates_of
from tilec.cost.workload import Workload, likely_workload
from tilec.hardware.targets import RESERVED_SHARED
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import TmaCopy
from tilec.ir.expr import as_int
from tilec.ir.program import Kernel
from tilec.ir.stmt import LOOPS, Block, For, Gemm, Stmt, transform, walk
from tilec.math import cdiv
from tilec.plan import Plan
from tilec.schedule.memory.shared import ROOM_FOR_BARRIERS

MOST_STAGES = 8
LEAST_ITERATIONS = 16  # a shorter loop has little to gain beside its launch
LEAST_GAIN = 0.05  # of the estimated time


def depths_to_try(plan: Plan, context: Context) -> Iterator[int]:
    """The deepest that should fit comes first. The cost model has no figures for tensor memory."""
    loops = _loading_loops(context)
    if not loops or context.options.more_stages is False or plan.storage.columns:
        return
    load = likely_workload(plan, context)
    if not context.options.more_stages and not _gains(replace(load, stages=MOST_STAGES), load, context):
        return
    blocks = _blocks_to_keep(plan, load, context)
    room = (context.target.shared_bytes + RESERVED_SHARED) // blocks - RESERVED_SHARED - ROOM_FOR_BARRIERS
    fewest = min(max(loop.stages, 1) for loop in loops)
    fitting = [n for n in range(MOST_STAGES, fewest, -1) if plan.storage.nbytes + _more_bytes(loops, n) <= room]
    yield from fitting[:3]  # the first may leave out what the compiler adds to a pipeline


def with_stages(context: Context, stages: int) -> Kernel:
    kernel, shallow = context.kernel, {loop.var for loop in _loading_loops(context) if loop.stages < stages}

    def rule(stmt: Stmt) -> Block:
        return (replace(stmt, stages=stages) if isinstance(stmt, For) and stmt.var in shallow else stmt,)

    return replace(kernel, body=transform(kernel.body, rule))


def deeper_pays(deeper: tuple[Plan, Context], written: tuple[Plan, Context]) -> bool:
    """It must cost no occupancy, and bring no warning, as of a pipeline that the program never asked for."""
    (plan, context), new, old = written, likely_workload(*deeper), likely_workload(*written)
    if new.blocks_per_sm * deeper[1].teams < _blocks_to_keep(plan, old, context):
        return False
    return _warnings(deeper[1]) <= _warnings(context) and (context.options.more_stages or _gains(new, old, context))


def _warnings(context: Context) -> set[object]:
    return {(remark.topic, remark.loc) for remark in context.remarks if remark.verdict == "slow"}


def _gains(new: Workload, old: Workload, context: Context) -> bool:
    """Without the loops' scalar loads, which are the same in both, and which the model takes never to hit a cache."""
    rates = rates_of(context.target)
    after, before = (duration(replace(x, loop=replace(x.loop, stalls=0)), rates, FITTED).cycles for x in (new, old))
    return after < (1 - LEAST_GAIN) * before


def _blocks_to_keep(plan: Plan, load: Workload, context: Context) -> int:
    """On each SM. A grid whose size only the launch knows may fill all that fit."""
    blocks = load.blocks_per_sm
    if None not in map(as_int, context.kernel.grid):
        blocks = min(blocks, max(cdiv(load.tiles, context.target.sms), 1))
    has_wgmma = any(isinstance(stmt, Gemm) and stmt.queue for stmt in walk(plan.consumer))
    return min(blocks, MOST_BLOCKS) if has_wgmma else blocks


def _more_bytes(loops: list[For], stages: int) -> int:
    added = {tile: max(stages - max(loop.stages, 1), 0) for loop in loops for tile in _loaded_tiles(loop.body)}
    return sum(tile.size * tile.dtype.bytes * count for tile, count in added.items())


def _loading_loops(context: Context) -> list[For]:
    """The innermost loops that load tiles, and either ask for stages or multiply them."""
    loops = [stmt for stmt in walk(context.kernel.body) if isinstance(stmt, For) and stmt.kind == "serial"]
    return [
        loop
        for loop in loops
        if (context.options.more_stages or loop.extent.hi >= LEAST_ITERATIONS)
        and (loop.stages or any(isinstance(stmt, Gemm) for stmt in walk(loop.body)))
        and _loaded_tiles(loop.body)
        and not any(isinstance(inner, LOOPS) and _loaded_tiles(inner.body) for inner in walk(loop.body))
    ]


def _loaded_tiles(block: Block) -> list[Buffer]:
    by_hand = (stmt.tile.buffer for stmt in walk(block) if isinstance(stmt, TmaCopy) and stmt.barrier is not None)
    return [*by_hand, *(move.dst.buffer.root for stmt in walk(block) if (move := tile_load(stmt)))]
