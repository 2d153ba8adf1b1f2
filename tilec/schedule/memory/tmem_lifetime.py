"""Frees a kernel's tensor memory once all threads are done with it, on every path."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilec.analysis.by_hand import is_own_schedule
from tilec.analysis.slicing import is_return
from tilec.analysis.uniformity import Taint, divergence
from tilec.errors import ProgramError
from tilec.hardware.targets import WARP
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.explicit import ClusterBarrier
from tilec.ir.expr import Expr, Load
from tilec.ir.stmt import Barrier, Block, For, If, OnThreads, Stmt, transform, walk
from tilec.ir.tmem import FreeTmem, ReleaseTile, TmemFence, cta_group, uses_tensor_memory
from tilec.plan.storage import Storage


def free_tensor_memory(body: Block, storage: Storage, context: Context) -> Block:
    """Where threads may have returned by then, they cannot all meet; so each warp signs off, and the last one frees."""
    end = _end_of_use(body, storage)
    using, rest = (
        transform(part, lambda s: [] if isinstance(s, ReleaseTile) else [s]) for part in (body[:end], body[end:])
    )
    if storage.tmem_address is None:
        return *using, *rest
    loc, blocks = context.kernel.loc, cta_group(body)
    free = FreeTmem(storage.tmem_allocation, blocks, loc=loc)
    meeting = Barrier(loc=loc) if blocks == 1 else ClusterBarrier("sync", loc=loc)
    has_met = isinstance(meeting, ClusterBarrier) and isinstance(using[-1], ClusterBarrier) and using[-1].kind == "sync"
    if has_met and not (rest and has_return(using)):
        using = using[:-1]
    if not has_return(using):
        return *using, TmemFence(True, loc=loc), meeting, TmemFence(False, loc=loc), free, *rest
    _check_returns(using, context)
    counter = storage.tmem_address[1,]

    def signed_off(stmt: Stmt) -> Block:
        return (replace(free, counter=counter, loc=stmt.loc), stmt) if is_return(stmt) else (stmt,)

    return *transform(using, signed_off), replace(free, counter=counter), *rest


def has_return(block: Block) -> bool:
    return any(map(is_return, walk(block)))


def _end_of_use(body: Block, storage: Storage) -> int:
    """Where the program has freed all its tiles; or ahead of its returns, if nothing from there on waits by hand."""
    releases = {stmt.tile.buffer: at for at, stmt in enumerate(body) if isinstance(stmt, ReleaseTile)}
    if releases and releases.keys() >= storage.columns.keys():
        return max(releases.values())

    def is_bound(stmt: Stmt) -> bool:
        by_hand = any(is_own_schedule(inner) or isinstance(inner, OnThreads) for inner in walk([stmt]))
        return by_hand or uses_tensor_memory((stmt,))

    free_from = max((at + 1 for at, stmt in enumerate(body) if is_bound(stmt)), default=0)
    return next((at for at in range(free_from, len(body)) if has_return((body[at],))), len(body))


def _check_returns(body: Block, context: Context) -> None:
    taint = divergence(body, context.kernel.thread)
    for stmt, parents, threads in context.walk(body):
        if not is_return(stmt):
            continue
        steered = [parent for parent in parents if taint.steers(parent)]
        tests = [p.condition if isinstance(p, If) else p.extent for p in steered if isinstance(p, If | For)]
        is_whole = threads.are_whole() and context.block.are_whole() and len(tests) == len(steered)
        if not is_whole or not all(_is_warp_uniform(test, taint, context) for test in tests):
            raise ProgramError(
                "a part of a warp may end here while the block holds tensor memory, which only a whole warp can free",
                stmt.loc,
                "Put the rest of the thread's work under an `if`, or call T.deallocate_tmem on every tile first.",
            )


def _is_warp_uniform(expr: Expr, taint: Taint, context: Context) -> bool:
    if not taint.in_value(expr):
        return True
    if is_enumerable(expr, [thread := context.kernel.thread]):
        values = evaluate(expr, {thread: np.arange(context.kernel.threads).reshape(-1, WARP)})
        return bool((values == values[:, :1]).all())
    is_private = not expr.args or (isinstance(expr, Load) and expr.buffer.scope not in ("global", "shared"))
    return not is_private and all(_is_warp_uniform(arg, taint, context) for arg in expr.args)
