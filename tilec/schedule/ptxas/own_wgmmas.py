"""Gives the wgmmas that a program issues by hand the waits with which `T.gemm` avoids two faults of the toolchain.

- A wgmma ends before another clears its accumulator. Otherwise ptxas takes the result for dead, and gives its registers
  to other values while it runs.
- A wgmma ends in its own iteration if the next gives its left operand's registers new values, which nvcc may set above
  a wait in that iteration.

Both were seen with CUDA 13.0, and the first with 13.5 too. An extra wait is always legal: it only makes the
program's own waits end sooner.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.evaluate import evaluate, grid, is_enumerable
from tilec.ir.explicit import CommitGroup, WaitGroups, WgmmaAtom, WgmmaFence
from tilec.ir.expr import FALSE, Expr, negate
from tilec.ir.stmt import LOOPS, Block, For, Gemm, Stmt, walk, walk_paths, written
from tilec.schedule.explicit.waits import UNCOMMITTED, OwnWork, Work

MOST_ENUMERATED = 4096  # values of the counters that pick an atom's registers
Wgmma = Gemm | WgmmaAtom


def guard_own_wgmmas(body: Block, context: Context) -> Block:
    if not any(_is_own_wgmma(stmt) for stmt in walk(body)):
        return body
    while True:  # one wait may make the next needless
        flow = OwnWork(body, context)
        edits = _wait_before_a_clear(body, flow, context) or _wait_at_the_end_of_an_iteration(body, flow, context)
        if edits is None:
            return body
        body = edits.apply(body)


def _is_own_wgmma(stmt: Stmt) -> bool:
    return stmt.by_hand and stmt.queue == "gemm"


def _wait_before_a_clear(body: Block, flow: OwnWork, context: Context) -> Edits | None:
    for wgmma, parents in walk_paths(body):
        if not isinstance(wgmma, Wgmma) or not _is_own_wgmma(wgmma) or _clears(wgmma) == FALSE:
            continue
        loops = [parent for parent in parents if isinstance(parent, For)]
        if not _clears(wgmma).variables <= {loop.var for loop in loops} or _clears(wgmma).reads_memory:
            continue  # the compilers cannot tell that it clears
        start = next((loop for loop in loops if _starts_afresh(loop, wgmma)), wgmma)
        running = [work for work in flow.before[start] if _share_registers(work.stmt, wgmma)]
        if start is wgmma:  # its own earlier iterations within one group wrote other registers
            running = [work for work in running if work.stmt is not wgmma or work.age != UNCOMMITTED]
        if running:
            reason = f"a wait ends the last wgmma into `{wgmma.c.buffer.name}`, or ptxas might reuse its registers"
            context.remarks.applied("wgmma wait", wgmma.loc, reason)
            edits = Edits()
            edits.before[start] += [*_ending(running, wgmma), WgmmaFence(loc=wgmma.loc)]
            return edits
    return None


def _wait_at_the_end_of_an_iteration(body: Block, flow: OwnWork, context: Context) -> Edits | None:
    for loop in walk(body):
        if not isinstance(loop, LOOPS):
            continue
        own, changed = set(walk([loop])), written([loop])
        running = [
            work
            for work in flow.after_iteration[loop]
            if work.stmt in own and work.age != UNCOMMITTED and _register_operand(work.stmt) in changed
        ]
        if running:
            reason = (
                "a wgmma ends within its iteration, or nvcc might set its operand's registers for the next too early"
            )
            context.remarks.applied("wgmma wait", loop.loc, reason)
            edits = Edits()
            edits.after[loop.body[-1]] += _ending(running, loop)
            return edits
    return None


def _clears(wgmma: Wgmma) -> Expr:
    return wgmma.clear if isinstance(wgmma, Gemm) else negate(wgmma.accumulates)


def _starts_afresh(loop: For, wgmma: Wgmma) -> bool:
    """Whether the wait belongs before this loop: it decides on which iterations to clear, or only issues one group."""
    ends_groups = any(isinstance(s, CommitGroup | WaitGroups | Gemm) for s in walk(loop.body))
    return loop.var in _clears(wgmma).variables or not ends_groups


def _ending(running: Iterable[Work], cause: Stmt) -> list[Stmt]:
    youngest = min(work.age for work in running)
    if youngest == UNCOMMITTED:
        return [CommitGroup("gemm", loc=cause.loc), WaitGroups("gemm", 0, loc=cause.loc)]
    return [WaitGroups("gemm", youngest, loc=cause.loc)]


def _register_operand(stmt: Stmt) -> Buffer | None:
    if isinstance(stmt, Wgmma) and stmt.queue and isinstance(stmt.a, Region) and stmt.a.buffer.scope != "shared":
        return stmt.a.buffer.root
    return None


def _share_registers(stmt: Stmt, wgmma: Wgmma) -> bool:
    if not isinstance(stmt, Wgmma) or stmt.c.buffer.root is not wgmma.c.buffer.root:
        return False
    one, other = _accumulator_registers(stmt), _accumulator_registers(wgmma)
    return one is None or other is None or stmt.c.buffer is not wgmma.c.buffer or not one.isdisjoint(other)


def _accumulator_registers(wgmma: Wgmma) -> set[int] | None:
    """Those that it may write on any iteration. None stands for all."""
    if isinstance(wgmma, Gemm):
        return None
    counters = list(wgmma.c_first.variables)
    is_bounded = all(var.lo >= 0 for var in counters) and math.prod(var.hi + 1 for var in counters) <= MOST_ENUMERATED
    if not is_bounded or not is_enumerable(wgmma.c_first, counters):
        return None
    firsts = np.unique(evaluate(wgmma.c_first, grid(counters, [int(var.hi) + 1 for var in counters])))
    return {int(first) + offset for first in firsts for offset in range(wgmma.form.columns // 2)}
