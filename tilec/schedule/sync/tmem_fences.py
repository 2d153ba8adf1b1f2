"""Adds what a program that uses tensor memory may leave out: tcgen05's fences, and barriers before commits."""

from __future__ import annotations

import itertools

from tilec.analysis.slicing import escapes
from tilec.hardware.targets import WARP
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import ClusterBarrier, MbarrierOp, is_meeting, is_signal
from tilec.ir.stmt import Atomic, Barrier, Block, Extern, OnThreads, Stmt, walk
from tilec.ir.tmem import Issued, TmemCommit, TmemFence, TmemGemm, TmemMove, uses_tensor_memory
from tilec.plan.storage import Storage


def order_tensor_memory(body: Block, storage: Storage, context: Context) -> Block:
    if not uses_tensor_memory(context.kernel.body):
        return body
    body = _with_meetings(body, context.block, context)
    return _fenced(body) if context.options.insert_fences else body


def _with_meetings(block: Block, threads: Threads, context: Context) -> Block:
    """Were the issuing warp two commits ahead of another that waits for them, that one would miss a phase."""
    result: list[Stmt] = []
    for stmt in block:
        commits = isinstance(stmt, TmemCommit) or (isinstance(stmt, TmemGemm) and stmt.barrier is not None)
        is_needed = (commits and context.options.insert_barriers) or (isinstance(stmt, TmemGemm) and stmt.waits)
        has_met = result and isinstance(result[-1], Barrier) and result[-1].count is None
        if is_needed and threads.size > WARP and not has_met:
            result.append(Barrier(loc=stmt.loc))
        inner = Threads(stmt.first, stmt.count) if isinstance(stmt, OnThreads) else threads
        result.append(stmt.map_blocks(lambda body: _with_meetings(body, inner, context)))  # noqa: B023
    return tuple(result)


def _is_tcgen05(stmt: Stmt) -> bool:
    return isinstance(stmt, TmemGemm | TmemMove | Issued)


def _may_synchronise(stmt: Stmt) -> bool:
    """A fence goes into a range of threads, and stays clear of jumps, which might pass it by."""
    kinds = MbarrierOp | ClusterBarrier | Atomic | Extern | OnThreads
    return escapes((stmt,)) or any(is_signal(s) or is_meeting(s) or isinstance(s, kinds) for s in walk([stmt]))


def _fenced(block: Block) -> Block:
    """One pair of fences goes around all the tcgen05 instructions between two synchronisations."""
    result: list[Stmt] = []
    for synchronises, group in itertools.groupby(block, _may_synchronise):
        run = list(group)
        users = [at for at, stmt in enumerate(run) if any(map(_is_tcgen05, walk([stmt])))]
        if synchronises:
            run = [stmt.map_blocks(_fenced) for stmt in run]
        elif users:
            run.insert(users[-1] + 1, TmemFence(True, loc=run[users[-1]].loc))
            run.insert(users[0], TmemFence(False, loc=run[users[0]].loc))
        result += run
    return tuple(result)
