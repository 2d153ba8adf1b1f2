"""Keeps nvcc and ptxas, 13.0 and 13.5, from mishandling the accumulator of a wgmma that is still running."""

from __future__ import annotations

from collections.abc import Iterable

from tilec.ir import explicit as ir
from tilec.ir.context import Context
from tilec.ir.expr import TRUE
from tilec.ir.stmt import LOOPS, Block, For, Gemm, OnThreads, Stmt, transform, walk, walk_paths


def drops_result_of(stmt: Stmt, running: Stmt) -> bool:
    """Whether a GEMM clears the accumulator of a running wgmma, or this loop may.

    Unless a wait comes first, ptxas takes the running wgmma's result for dead, and gives its registers to other values.
    """
    if not isinstance(running, Gemm) or running.queue != "gemm":
        return False
    gemms = (x for x in walk([stmt]) if isinstance(x, Gemm) and x.c.buffer is running.c.buffer)
    if isinstance(stmt, For) and stmt.is_scheduled:  # its prologue may have started one whose result nothing reads
        return True
    if isinstance(stmt, For):
        return any(gemm.clear.variables == {stmt.var} for gemm in gemms)
    return isinstance(stmt, Gemm) and any(gemm.clear == TRUE for gemm in gemms)


def is_stranger_to(loop: Stmt, running: Stmt) -> bool:
    """Whether a running wgmma would enter a loop of other wgmmas, which has no use for its accumulator.

    nvcc may set that loop's accumulators at its very entry, and ptxas would then serialise all the kernel's wgmmas.
    """
    if not isinstance(loop, LOOPS) or not isinstance(running, Gemm) or running.queue != "gemm":
        return False
    sums = {stmt.c.buffer for stmt in walk(loop.body) if isinstance(stmt, Gemm) and stmt.queue == "gemm"}
    return bool(sums) and running.c.buffer not in sums


def pins_before(loop: Stmt, running_before: Iterable[Stmt], running_after: Iterable[Stmt]) -> list[Stmt]:
    """Pins the accumulators that a loop leaves in flight, if it may have no iterations.

    nvcc would set such an accumulator anew on the path around the loop, and ptxas would then serialise the wgmmas.
    """
    if not _may_be_skipped(loop):
        return []
    busy = [stmt.c.buffer for stmt in running_before if isinstance(stmt, Gemm)]
    left = dict.fromkeys(stmt.c.buffer for stmt in running_after if isinstance(stmt, Gemm))
    return [ir.PinRegisters(acc.whole(), loc=loop.loc) for acc in left if acc not in busy]


def pin_own_accumulators(body: Block, context: Context) -> Block:
    """As `pins_before`, for the wgmmas that a program issues itself."""

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, LOOPS) or not _may_be_skipped(loop):
            return (loop,)
        own = [stmt for stmt, parents in walk_paths(loop.body) if not any(isinstance(p, OnThreads) for p in parents)]
        if any(isinstance(stmt, ir.WaitGroups) and (stmt.on, stmt.pending) == ("gemm", 0) for stmt in own):
            return (loop,)
        sums = dict.fromkeys(stmt.c for stmt in own if isinstance(stmt, Gemm | ir.WgmmaAtom) and stmt.by_hand)
        return *(ir.PinRegisters(c, loc=loop.loc) for c in sums if c.buffer.scope != "tmem"), loop

    return transform(body, rule)


def _may_be_skipped(loop: Stmt) -> bool:
    return isinstance(loop, LOOPS) and not (isinstance(loop, For) and loop.extent.lo > 0)
