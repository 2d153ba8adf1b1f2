"""Moves the release of a stage into the next iteration, or down its block, to where it costs no wait of its own.

A late release holds two stages of a ring that has at least two. A sunk one never passes a wait for a stage. So the
producer cannot be starved of one that it needs first.

>>> from tests.passes import show
>>> show("sink_releases", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, s, clear_accum=True)
...     T.clear(b)
...     T.copy(s, acc)
... ''')
  for k in range(8):
    acquire a
    tma A to a
    commit a
    wait a
    wgmma s = a @ a
    advance a
+   parallel b[i, j] = 0.0
    release a
-   parallel b[i, j] = 0.0
    parallel acc[i, j] = s[i, j]
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from tilec.analysis.slicing import escapes
from tilec.cost.iterations import OperationCycles
from tilec.cost.rates import FITTED
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.scheduled import Channel, ChannelOp, ProxyFence, WarpStore, channel_of, channels_of
from tilec.ir.stmt import LOOPS, Barrier, Block, For, Gemm, Let, Parallel, Stmt, accesses, touched, walk, written
from tilec.schedule.pipelining.expand import expand


def release_late(loop: For, context: Context) -> Block:
    """Each release moves down to its channel's next advance, which for the last is in the next iteration."""
    channels, benefit = _rings_of(loop), "one K step stays in flight: each stage is freed an iteration late"
    obstacle, doubt = _objections(loop, context)
    if (tile := _overwritten_operand(loop)) and any(channel.stages == 2 for channel in channels):
        doubt = f"the next iteration must wait to write `{tile.name}`, and of two stages only one would be loading"
    if not context.decide("defer_release", loop.loc, benefit, obstacle, doubt):
        return (loop,)
    steps = [stmt for stmt in loop.body if isinstance(stmt, ChannelOp) and stmt.channel in channels]
    last = {stmt.channel: stmt for stmt in steps if stmt.kind == "release"}
    due = dict(last)
    steady: list[Stmt] = []
    for stmt in loop.body:
        if isinstance(stmt, ChannelOp) and stmt in steps and stmt.kind == "release":
            due[stmt.channel] = stmt
        elif isinstance(stmt, ChannelOp) and stmt in steps and stmt.kind == "advance":
            steady += [due[stmt.channel], stmt]
        else:
            steady.append(stmt)
    return expand(replace(loop, body=tuple(steady)), dict.fromkeys(last.values(), 1))


def would_release_late(loop: For, context: Context) -> bool:
    """If its computed operands had a second tile."""
    return context.silent().decide("defer_release", loop.loc, "", *_objections(loop, context))


def _rings_of(loop: For) -> list[Channel]:
    """Those that its GEMMs read. The threads are done with any other at once."""
    nested = channels_of(tuple(stmt for stmt in loop.body if stmt.blocks))
    operands = touched(stmt for stmt in loop.body if isinstance(stmt, Gemm))
    rings = (channel for channel in channels_of(loop.body) if channel.stages > 1 and channel not in nested)
    return [channel for channel in rings if not operands.keys().isdisjoint(channel.tiles)]


def _overwritten_operand(loop: For) -> Buffer | None:
    """A tile that the last GEMM reads, and that the threads write again before the first."""
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    computed = written(stmt for stmt in loop.body[: loop.body.index(gemms[0])] if not channel_of(stmt))
    return next((tile for tile in touched(gemms[-1:]) if tile.scope == "shared" and tile in computed), None)


def _objections(loop: For, context: Context) -> tuple[str | None, str | None]:
    """An obstacle, and a doubt."""
    if not (channels := _rings_of(loop)):
        return "that needs a GEMM whose operand has two stages or more", None
    if all(channel.stages > 2 for channel in channels):
        return None, None
    cycles = sum(map(OperationCycles(context), (stmt for stmt in loop.body if isinstance(stmt, Gemm))))
    doubt = "of two stages only one would be loading, and a step is over long before a load; use num_stages=3"
    return None, doubt if cycles < FITTED.latency / 2 else None


def sink_releases(body: Block, context: Context) -> Block:
    """A release must wait for the wgmma that reads the stage, so it goes after the work that can run meanwhile."""
    block = [
        stmt
        if isinstance(stmt, Parallel) or _is_scheduled(stmt)
        else stmt.map_blocks(lambda b: sink_releases(b, context))
        for stmt in body
    ]
    if any(map(_is_scheduled, block)):  # this is its prologue and its epilogue
        return tuple(block)
    for release in [stmt for stmt in block if _is_release(stmt)]:
        start = block.index(release)
        if (gemm := _last_wgmma(block[:start], release)) is None:
            continue
        end = next((n for n in range(start + 1, len(block)) if _stops(block[n], gemm)), len(block))
        hidden = [stmt for stmt in block[start + 1 : end] if isinstance(stmt, Parallel | Gemm | WarpStore)]
        benefit = f"`{release.channel.name}` is freed later, so that the work after this GEMM runs beside it"
        if hidden and context.decide("defer_release", gemm.loc, benefit):
            block[start:end] = [*block[start + 1 : end], release]
    return tuple(block)


def _is_scheduled(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.is_scheduled


def _last_wgmma(before: Sequence[Stmt], release: ChannelOp) -> Gemm | None:
    """The stage's last reader, if that is a wgmma."""
    readers = (stmt for stmt in reversed(before) if not touched([stmt]).keys().isdisjoint(release.channel.tiles))
    last = next(readers, None)
    return last if isinstance(last, Gemm) and last.queue else None


def _uses_registers(stmt: Stmt, gemm: Gemm) -> bool:
    return any(buffer.scope == "fragment" and buffer in touched([gemm]) for buffer in touched([stmt]))


def _stops(stmt: Stmt, gemm: Gemm) -> bool:
    waits = any(isinstance(s, LOOPS) or (isinstance(s, ChannelOp) and s.kind == "wait") for s in walk([stmt]))
    waits = waits and not isinstance(stmt, Parallel)
    return waits or escapes((stmt,)) or _uses_registers(stmt, gemm)


def share_fences(body: Block, context: Context) -> Block:
    """A stage that the threads have read is freed behind a proxy fence. One that follows anyway can serve."""
    read_by_threads = {access.buffer for access in accesses(body) if not access.async_proxy}

    def visit(block: Block) -> Block:
        steps = [stmt if isinstance(stmt, Parallel) else stmt.map_blocks(visit) for stmt in block]
        for release in [s for s in steps if _is_release(s) and not read_by_threads.isdisjoint(s.channel.tiles)]:
            start = steps.index(release)
            passed = list(itertools.takewhile(_is_brief, steps[start + 1 :]))
            pairs = enumerate(itertools.pairwise(passed), 2)
            count = next((n for n, (a, b) in pairs if isinstance(a, ProxyFence) and isinstance(b, Barrier)), 0)
            if count and context.decide("defer_release", release.loc, "the stage is freed behind the next fence"):
                steps[start : start + count + 1] = [*passed[:count], replace(release, is_fenced=True)]
        return tuple(steps)

    return visit(body)


def _is_release(stmt: Stmt) -> TypeGuard[ChannelOp]:
    return isinstance(stmt, ChannelOp) and stmt.kind == "release"


def _is_brief(stmt: Stmt) -> bool:
    return isinstance(stmt, Parallel | Barrier | ProxyFence | Let) or _is_release(stmt)
