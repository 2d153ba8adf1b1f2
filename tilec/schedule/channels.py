"""Hands tile loads to a producer, which runs ahead of the other threads by TMA, through rings of buffers.

A load may be handed over if its tile carries nothing between sessions, its source is memory that the kernel never
writes, and its address and the control flow around it need nothing that only the consumers know.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.dtypes import int32, uint64
from tilec.hardware.targets import MAX_THREADS, WARPGROUP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.scheduled import Channel, ChannelOp, TensorCopy
from tilec.ir.stmt import Barrier, Block, Collective, Extern, For, Jump, OnThreads, Stmt, walk, written
from tilec.ir.taint import Taint
from tilec.schedule.sessions import Session, find_sessions
from tilec.selection.copies import tensor_copy, tile_load


def form_channels(body: Block, context: Context) -> Block:
    pipelined = [
        stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.stages and any(map(tile_load, walk([stmt])))
    ]
    if not pipelined or not context.target.has(Feature.TMA):
        return body
    if obstacle := _kernel_obstacle(body, context):
        context.remarks.declined("producer", pipelined[0].loc, obstacle)
        return body

    changed = {context.memory(buffer) for buffer in written(body)}
    taint = Taint(
        body,
        [context.kernel.thread],
        lambda buffer: (
            buffer.scope in ("shared", "fragment") or (buffer.scope == "global" and context.memory(buffer) in changed)
        ),
    )
    copies: dict[Stmt, TensorCopy] = {}
    fed: dict[Buffer, list[Session]] = {}
    for tile in dict.fromkeys(move.dst.buffer.root for stmt in walk(body) if (move := tile_load(stmt))):
        sessions = find_sessions(tile, body)
        for session in sessions if not isinstance(sessions, str) else ():
            loads = _loads(session, taint, changed, context)
            if not isinstance(loads, str):
                copies.update(zip(session.fills, loads, strict=True))
                fed.setdefault(tile, []).append(session)
            elif session.loop and tile_load(session.fills[0]):
                is_wanted = context.options.tma and all(fill.allow_tma for fill in session.fills)
                report = context.remarks.slow if is_wanted else context.remarks.declined
                report("tma", session.fills[0].loc, f"this copy cannot use TMA: {loads}")
    if not any(session.loop for sessions in fed.values() for session in sessions):
        return body

    # Tiles that are always needed and freed together share their barriers.
    groups: dict[object, list[Buffer]] = {}
    for tile, sessions in fed.items():
        groups.setdefault(tuple((session.users[0], session.users[-1]) for session in sessions), []).append(tile)
    edits = Edits()
    for tiles in groups.values():
        _open_channel({tile: fed[tile] for tile in tiles}, copies, edits, context)
    return edits.apply(body)


def _kernel_obstacle(body: Block, context: Context) -> str | None:
    if not (context.options.warp_specialize and context.options.insert_barriers):
        return "warp specialisation is switched off"
    if not context.block.are_whole() or context.kernel.threads + WARPGROUP > MAX_THREADS:
        return f"a block of {context.kernel.threads} threads leaves no whole warpgroup to add"
    for stmt in walk(body):
        counts_threads = (
            (isinstance(stmt, Barrier) and stmt.number is not None)
            or (isinstance(stmt, Collective) and stmt.name.startswith("block_"))
            or (isinstance(stmt, Extern) and any("__syncthreads" in text for text in context.kernel.prelude))
        )
        if counts_threads or (isinstance(stmt, Jump) and stmt.kind == "return"):
            return f"line {stmt.loc.line} synchronises or ends the block's threads by hand"
    return None


def _loads(session: Session, taint: Taint, changed: set[Buffer | None], context: Context) -> list[TensorCopy] | str:
    loads = []
    for fill in session.fills:
        load = tensor_copy(fill, context.tiles[session.tile], context)
        if isinstance(load, str):
            return load
        if context.memory(load.tensor.buffer) in changed:
            return f"the kernel also writes `{load.tensor.buffer.name}`"
        if taint.in_operands(load) or taint.controls(fill):
            return "its address, or whether it runs, depends on the block's own results"
        loads.append(load)
    if any(isinstance(parent, OnThreads) for parent in session.parents):
        return "it belongs to a part of the block's threads"
    if session.can_be_left:
        return "a break or continue may skip the readers of its tile"
    return loads if session.users else "nothing reads its tile"


def _open_channel(
    fed: dict[Buffer, list[Session]], copies: dict[Stmt, TensorCopy], edits: Edits, context: Context
) -> None:
    first = next(iter(fed.values()))
    stages = max(session.loop.stages if session.loop else 1 for session in first)
    name = "_".join(tile.name for tile in fed)
    rings = {tile: Buffer.new(tile.name, (stages, *tile.extents), tile.dtype, "shared", tile.loc) for tile in fed}
    full, empty = (Buffer.new(f"{name}_{side}", (stages,), uint64, "shared") for side in ("full", "empty"))
    stage, phase, previous = (
        Buffer.new(f"{name}_{part}", (), int32, "local", first[0].tile.loc) for part in ("stage", "phase", "previous")
    )
    channel = Channel(name, tuple(rings.values()), stages, full, empty, stage, phase, previous)
    for tile, ring in rings.items():
        context.tiles[ring] = context.tiles[tile].staged(stages)

    for together in zip(*fed.values(), strict=True):
        block, users = together[0].block, together[0].users
        fills = sorted((fill for session in together for fill in session.fills), key=block.index)
        nbytes = sum(math.prod(copies[fill].tile.extents) * copies[fill].tile.buffer.dtype.bytes for fill in fills)
        edits.before[fills[0]].append(ChannelOp("acquire", channel, nbytes, loc=fills[0].loc))
        edits.after[fills[-1]].append(ChannelOp("commit", channel, loc=fills[-1].loc))
        edits.before[users[0]].append(ChannelOp("wait", channel, loc=users[0].loc))
        edits.after[users[-1]] += [ChannelOp(kind, channel, loc=users[-1].loc) for kind in ("advance", "release")]
        for fill in fills:
            edits.replaced[fill] = [replace(copies[fill], channel=channel)]
            context.remarks.applied("tma", fill.loc, f"a producer warp loads this tile by TMA, into a ring of {stages}")
        for session in together:
            for stmt in (*session.fills, *session.users):
                edits.rename(stmt, session.tile, rings[session.tile], (stage[()],))
