"""Moves the release of a stage down its block, past work that can run while the wgmma that reads the stage does.

A release must wait for that wgmma. It never passes another wait for a stage, so the producer cannot be starved of one
that it needs first.
"""

from __future__ import annotations

from tilec.ir.context import Context
from tilec.ir.scheduled import ChannelOp, WarpStore
from tilec.ir.slicing import escapes
from tilec.ir.stmt import LOOPS, Block, Gemm, Parallel, Stmt, touched, walk


def sink_releases(body: Block, context: Context) -> Block:
    if "rotate" in context.taken:  # which has put each statement in its place
        return body
    block = [s if isinstance(s, Parallel) else s.map_blocks(lambda inner: sink_releases(inner, context)) for s in body]
    for release in [stmt for stmt in block if isinstance(stmt, ChannelOp) and stmt.kind == "release"]:
        start = block.index(release)
        readers = [s for s in block[:start] if not touched([s]).keys().isdisjoint(release.channel.tiles)]
        if not readers or not isinstance(gemm := readers[-1], Gemm) or not gemm.queue:
            continue
        end = next((n for n in range(start + 1, len(block)) if _stops(block[n], gemm)), len(block))
        hidden = [stmt for stmt in block[start + 1 : end] if isinstance(stmt, Parallel | Gemm | WarpStore)]
        benefit = f"`{release.channel.name}` is freed later, so that the work after this GEMM runs beside it"
        if hidden and context.decide("defer_release", gemm.loc, benefit):
            block[start:end] = [*block[start + 1 : end], release]
    return tuple(block)


def _stops(stmt: Stmt, gemm: Gemm) -> bool:
    waits = any(isinstance(s, LOOPS) or (isinstance(s, ChannelOp) and s.kind == "wait") for s in walk([stmt]))
    waits = waits and not isinstance(stmt, Parallel)
    registers = [buffer for buffer in touched([gemm]) if buffer.scope == "fragment"]
    return waits or escapes((stmt,)) or not touched([stmt]).keys().isdisjoint(registers)
