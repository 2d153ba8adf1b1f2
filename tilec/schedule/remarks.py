"""Remarks that are read from the finished plan, so that they describe the code that is emitted.

Whether a loop's wgmmas overlap is settled only once its waits are placed, long after the decision to try.
"""

from __future__ import annotations

import math

from tilec.analysis.moves import tile_load
from tilec.analysis.slicing import escapes
from tilec.ir.context import Context
from tilec.ir.scheduled import ChannelOp, SelfOrdered
from tilec.ir.stmt import For, Gemm, If, Parallel, Store, walk, walk_paths, written
from tilec.plan import Drain, Loop, Plan
from tilec.schedule.pipelining.loads import first_prefetched
from tilec.schedule.stores.warp import suits_warp_stores

SMALLEST_LOST_TILE = 2048  # bytes


def remark_on(plan: Plan, context: Context) -> None:
    said = {(remark.topic, remark.loc) for remark in context.remarks if remark.verdict == "declined"}
    for loop in plan.roles[0].loops:
        gemms = [op.stmt for op in loop.operations if isinstance(op.stmt, Gemm) and op.stmt.queue]
        if not gemms or any(gemm.by_hand for gemm in gemms) or not _is_pipelined(loop) or _overlaps(loop):
            continue
        context.remarks.retract("applied", "defer_release", loop.loc)
        if said.isdisjoint({("rotate", loop.loc), ("defer_release", loop.loc)}):
            topic = "rotate" if len({gemm.c.buffer for gemm in gemms}) > 1 else "defer_release"
            cause = _why_drained(loop, gemms, plan)
            context.remarks.declined(topic, loop.loc, f"each iteration waits for all of its wgmmas, since {cause}")
    _remark_on_lost_pipelines(plan, context)
    if plan.has_epilogue_role:
        overlaps = plan.work.is_persistent and "double_sums" in plan.decisions
        when = ", under the next tile's MMAs" if overlaps else ""
        context.remarks.applied("epilogue", context.kernel.loc, f"the program's threads only run the epilogue{when}")
    if plan.producer:
        _remark_on_plain_stores(plan, context)


def _is_pipelined(loop: Loop) -> bool:
    """Whether the program asks for stages in it, or in a loop around it."""
    return any(isinstance(stmt, For) and stmt.stages for stmt in (*loop.parents, loop.stmt))


def _overlaps(loop: Loop) -> bool:
    """Whether its wgmmas run beside other work."""
    is_scheduled = isinstance(loop.stmt, For) and loop.stmt.is_scheduled
    return is_scheduled or all(pending > 0 for pending in loop.pending("gemm"))


def _why_drained(loop: Loop, gemms: list[Gemm], plan: Plan) -> str:
    body = loop.stmt.body
    paths = dict(walk_paths(body))
    if copy := first_prefetched(body):
        return f"the cp.async of line {copy.loc.line} reuses a stage that they read; a box that TMA can load would not"
    if not plan.producer:
        return "no producer warp loads their tiles; the remarks on the copies say why"
    if escapes(body):
        return "the loop has a break or a continue; compute its length beforehand"
    if branch := next((p for gemm in gemms for p in paths[gemm] if isinstance(p, If) and p.loc != gemm.loc), None):
        return f"they stand under the branch of line {branch.loc.line}; loop over a list of the iterations that run"
    if not any(isinstance(stmt, ChannelOp) for stmt in body):
        return "their tiles are loaded outside this loop; write it out with a Python loop, or move the loads into it"
    if len(gemms) == 1 and (operand := gemms[0].a.buffer).scope == "fragment" and operand in written(body):
        return f"the next sets `{operand.name}`, which they read from registers; a shared tile would not hold them up"
    drain = next(step for step in loop.steps if isinstance(step, Drain) and (step.queue, step.pending) == ("gemm", 0))
    return f"line {drain.loc.line} needs them to be over"


def _remark_on_lost_pipelines(plan: Plan, context: Context) -> None:
    """A tile that a loop of GEMMs loads in the iteration that needs it, though the loop asks for stages."""
    warned = {remark.loc for remark in context.remarks if remark.verdict == "slow"}
    reasons = {x.loc: x.message for x in context.remarks if (x.topic, x.verdict) == ("prefetch", "declined")}
    asked = {stmt.loc for stmt in walk(context.kernel.body) if isinstance(stmt, For) and stmt.stages > 1}
    for load, parents in walk_paths(plan.consumer):
        loop = next((parent for parent in reversed(parents) if isinstance(parent, For) and parent.loc in asked), None)
        if loop is None or load.loc in warned or any(isinstance(parent, SelfOrdered) for parent in parents):
            continue
        move = tile_load(load)
        if move is None or load.by_hand or not isinstance(load, Parallel) or not context.is_constant(move.src.buffer):
            continue
        is_large = math.prod(load.shape) * move.dst.dtype.bytes >= SMALLEST_LOST_TILE
        reason = reasons.get(load.loc) or reasons.get(loop.loc)
        if reason and is_large and any(isinstance(stmt, Gemm) for stmt in walk(loop.body)):
            context.remarks.slow(
                "prefetch", load.loc, f"each iteration waits for this load, in spite of its stages: {reason}"
            )


def _remark_on_plain_stores(plan: Plan, context: Context) -> None:
    decided = {remark.loc for remark in context.remarks if remark.topic == "warp_stores"}
    for loop, parents in walk_paths(plan.consumer):
        if not isinstance(loop, Parallel) or loop.loc in decided or any(isinstance(p, SelfOrdered) for p in parents):
            continue
        stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.place.buffer.scope == "global"]
        if not stores or not suits_warp_stores(loop):
            continue
        if len(stores) > 1:
            reason = "the loop stores twice to one tensor, or keeps a scalar; pass the two parts as two parameters"
        elif any(isinstance(stmt, If) for stmt in walk(loop.body)):
            reason = "the store stands under a test other than a bound on its rows; a tensor's own edges need none"
        else:
            reason = "the loop does more than store a value, or only some of the block's threads run it"
        context.remarks.declined("warp_stores", loop.loc, reason)
