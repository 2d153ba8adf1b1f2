"""Keeps a wait for a wgmma behind the elementwise work that is meant to hide it. Seen with ptxas 13.0."""

from __future__ import annotations

import itertools

from tilec.cost.iterations import OperationCycles
from tilec.ir.context import Context
from tilec.ir.scheduled import Channel, ChannelOp, Hold, Wait, channel_of
from tilec.ir.stmt import Block, Collective, For, Gemm, If, Parallel, Stmt, replace_statements, touched, walk, written
from tilec.schedule.skipping.unit_scaling import skips_scaling

LEAST_HIDDEN = 100  # cycles of work straight after a GEMM that repay a branch


def hold_waits(body: Block, context: Context) -> Block:
    """ptxas lifts a wgmma wait to the top of its basic block, above the work that hides it. This ends the block."""
    changed: dict[Stmt, list[Stmt]] = {}
    benefit = "the wait for this GEMM stays behind the elementwise work"
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For)):
        marks = [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Gemm) or _is_gemm_wait(stmt)]
        for start, wait in itertools.pairwise(marks):
            between = loop.body[start + 1 : wait]
            work = [stmt for stmt in between if isinstance(stmt, Parallel)]
            results = [buffer for buffer in touched(work) if buffer.scope == "fragment"]
            if not _is_gemm_wait(loop.body[wait]) or not results:
                continue
            at = wait - 1 if _is_step(loop.body[wait - 1], "advance") else wait
            follows_a_wait = _is_gemm_wait(loop.body[start])
            if not (follows_a_wait and at < wait):
                if not loop.is_scheduled or sum(map(OperationCycles(context), work)) < LEAST_HIDDEN:
                    continue
                results = [buffer for buffer in results if buffer in written(work)] or results
            if (channel := _full_channel(loop.body, at)) is None:
                continue
            # After a branch such as a mask's, the wait would be lifted above all of the work. A vote's comes later.
            votes = any(isinstance(stmt, Collective) for stmt in between)
            is_hidden_enough = skips_scaling(loop) and (votes or not any(isinstance(s, If) for s in between))
            doubt = "a loop that mostly skips its scaling runs better with the wait early" if is_hidden_enough else None
            anchor = loop.body[at]
            if context.decide("hold_waits", anchor.loc, benefit, doubt=doubt):
                largest = max(results, key=lambda fragment: fragment.size)
                changed[anchor] = [Hold(channel, largest, loc=anchor.loc), anchor]
    return replace_statements(body, changed)


def _is_gemm_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, Wait) and stmt.on == "gemm"


def _is_step(stmt: Stmt, kind: str) -> bool:
    return isinstance(stmt, ChannelOp) and stmt.kind == kind


def _full_channel(block: Block, at: int) -> Channel | None:
    """One whose stage the threads have waited for before this position, and advance from after it."""
    awaited_later: set[Channel | None] = set()
    for stmt in block[at:]:
        if _is_step(stmt, "wait"):
            awaited_later.add(channel_of(stmt))
        elif _is_step(stmt, "advance") and channel_of(stmt) not in awaited_later:
            return channel_of(stmt)
    return None
