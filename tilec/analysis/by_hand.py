"""What a program's own synchronisation forbids the compiler to do.

| The program has | A producer and clusters | Persistence | Reuse of shared memory |
|---|---|---|---|
| `T.pdl_sync`, `T.pdl_trigger` | Yes | Yes | Yes |
| Barriers of its own, for one set of threads | Yes | No | Yes |
| Tensor memory of its own | No | No | If each GEMM is waited for at once |
| Roles, signals, counted barriers, returns, or work left in flight | No | No | In its epilogue |
"""

from __future__ import annotations

import itertools
import math

from tilec.ir import explicit as ir
from tilec.ir.context import Context
from tilec.ir.stmt import Atomic, Barrier, Block, Collective, Extern, Forever, Jump, OnThreads, Stmt, walk
from tilec.ir.tmem import TmemGemm, uses_tensor_memory

_SYNCHRONISING = (
    ir.MbarrierOp, ir.NamedArrive, ir.ClusterBarrier, ir.GridBarrier, ir.RegisterBudget,
    ir.RemoteCopy, ir.CommitGroup, ir.WaitGroups, ir.SetDescriptor,
)  # fmt: skip


def forbids_persistence(body: Block, context: Context) -> str | None:
    """Why one block may not take several tiles."""
    if not context.options.insert_barriers:
        return "the program places its own barriers, and has none between one tile and the next"
    return forbids_roles(body, context) or waits_for_other_blocks(context)


def forbids_roles(body: Block, context: Context) -> str | None:
    """Why the compiler may add no warps to this kernel."""
    if uses_tensor_memory(context.kernel.body):
        return "the program allocates tensor memory itself"
    return _own_order(body, context)


def waits_for_other_blocks(context: Context) -> str | None:
    """Why each block must be launched as the program numbers it: one that ran later or in another's turn may hang."""
    if context.kernel.parts > 1:
        return "the blocks that share a tile's loop must run together; split_k=False would allow it"
    semaphores = (stmt for stmt in walk(context.kernel.body) if isinstance(stmt, ir.Semaphore))
    acquire = context.kernel.outside_acquire or next(semaphores, None)
    return f"line {acquire.loc.line} may wait for another block" if acquire else None


def may_overlay_tiles(body: Block, context: Context) -> bool:
    """Whether the order of the statements says when each tile is in use."""
    return _own_order(without_finished_gemms(body), context) is None


def without_finished_gemms(block: Block) -> Block:
    """Drops the GEMMs into tensor memory that all the threads wait for at once, and these waits."""
    over: set[Stmt] = {stmt for stmt in block if isinstance(stmt, TmemGemm) and stmt.waits and stmt.barrier is None}
    for gemm, wait in itertools.pairwise(block):
        if isinstance(gemm, TmemGemm) and isinstance(wait, ir.MbarrierOp) and gemm.blocks_in_group == 1:
            over |= {gemm, wait} if (wait.kind, wait.barrier) == ("wait", gemm.barrier) else set()
    left = (stmt for stmt in block if stmt not in over)
    return tuple(stmt if isinstance(stmt, OnThreads) else stmt.map_blocks(without_finished_gemms) for stmt in left)


def _own_order(body: Block, context: Context) -> str | None:
    if not context.options.insert_barriers and any(isinstance(stmt, OnThreads) for stmt in walk(body)):
        return "the program places its own barriers between its roles"
    if has_cluster(context):
        return "the program forms its own clusters"
    for loop in (stmt for stmt in walk(context.kernel.body) if isinstance(stmt, Forever)):
        if any(
            isinstance(stmt, Atomic) and stmt.result and stmt.place.buffer.scope == "global" for stmt in walk(loop.body)
        ):
            return f"the loop of line {loop.loc.line} may wait for another block by hand"
    for stmt in walk(body):
        counts_threads = (
            (isinstance(stmt, Barrier) and stmt.number is not None)
            or (isinstance(stmt, Collective) and stmt.name.startswith("block_"))
            or (isinstance(stmt, Extern) and any("__syncthreads" in text for text in context.kernel.prelude))
        )
        if counts_threads or (isinstance(stmt, Jump) and stmt.kind == "return"):
            return f"line {stmt.loc.line} synchronises or ends the block's threads by hand"
        if is_own_schedule(stmt):
            return f"line {stmt.loc.line} schedules by hand"
    return None


def is_own_schedule(stmt: Stmt) -> bool:
    return stmt.by_hand or (isinstance(stmt, _SYNCHRONISING) and not ir.joins_parts(stmt))


def has_cluster(context: Context) -> bool:
    return math.prod(context.kernel.cluster) > 1
