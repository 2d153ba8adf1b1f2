"""Hands tile loads to a producer, which runs ahead of the other threads by TMA, through rings of buffers.

A load may be handed over if its tile carries nothing between versions, its source is memory that the kernel never
writes, no acquire comes before it, and its address and the control flow around it need nothing that only the consumers
know.

>>> from tests.passes import show
>>> show("form_channels", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc)
... ''')
  for k in range(8):
-   parallel a[i, j] = A[bx * 64 + i, k * 64 + j]
+   acquire a
+   tma A to a
+   commit a
+   wait a
    wgmma acc += a @ a, from 0 if k == 0
+   advance a
+   release a
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.by_hand import synchronises_by_hand
from tilec.analysis.effects import acquires_before, releases_after
from tilec.analysis.moves import tile_load
from tilec.analysis.uniformity import Taint
from tilec.analysis.versions import Version, find_versions
from tilec.dtypes import int32, uint64
from tilec.errors import Loc
from tilec.hardware.targets import MAX_THREADS, WARPGROUP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import as_expr
from tilec.ir.scheduled import Channel, ChannelOp, TensorCopy
from tilec.ir.stmt import (
    Block,
    For,
    OnThreads,
    Parallel,
    Stmt,
    redirect,
    transform,
    walk,
    written,
)
from tilec.selection.copies import tensor_copy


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
    taint, acquired = producers_view(body, context), acquires_before(body)
    copies: dict[Stmt, TensorCopy] = {}
    fed: dict[Buffer, list[Version]] = {}
    for tile in dict.fromkeys(move.dst.buffer.root for stmt in walk(body) if (move := tile_load(stmt))):
        versions = find_versions(tile, body)
        for version in versions if not isinstance(versions, str) else ():
            loads = _ordering_obstacle(version, acquired) or _loads(version, taint, changed, context)
            if not isinstance(loads, str):
                copies.update(zip(version.fills, loads, strict=True))
                fed.setdefault(tile, []).append(version)
            elif version.loop and tile_load(version.fills[0]):
                is_wanted = context.options.tma and all(fill.allow_tma for fill in version.fills)
                report = context.remarks.slow if is_wanted else context.remarks.declined
                report("tma", version.fills[0].loc, f"this copy cannot use TMA: {loads}")
    if not any(version.loop for versions in fed.values() for version in versions):
        return body

    # Tiles that are always needed and freed together share their barriers.
    groups: dict[object, list[Buffer]] = {}
    for tile, versions in fed.items():
        groups.setdefault(tuple((version.users[0], version.users[-1]) for version in versions), []).append(tile)
    edits = Edits()
    for tiles in groups.values():
        _open_channel({tile: fed[tile] for tile in tiles}, copies, edits, context)
    return edits.apply(body)


def producers_view(body: Block, context: Context) -> Taint:
    """Marks what an added warp cannot know: all that depends on the block's own results."""
    changed = {context.memory(buffer) for buffer in written(body)}
    in_tile_ops = set(walk(stmt for stmt in walk(body) if isinstance(stmt, Parallel)))
    # The added warp repeats the loads that it needs, at a time of its own.
    for stmt in acquires_before(body):
        changed.update(context.memory(access.buffer) for access in stmt.accesses())
    # Whoever sees a release may overwrite what the block has read before it.
    for stmt in releases_after(body):
        scalars = (access for access in stmt.accesses() if access.mode == "read" and stmt not in in_tile_ops)
        changed.update(context.memory(access.buffer) for access in scalars)
    return Taint(
        body,
        [context.kernel.thread],
        lambda buffer: context.memory(buffer) in changed if buffer.scope == "global" else buffer.scope != "local",
    )


def _ordering_obstacle(version: Version, acquired: Mapping[Stmt, Stmt]) -> str | None:
    """The producer runs no acquire or release, and its loads end only where their tile is first used."""
    if acquire := acquired.get(version.fills[-1]):
        return f"it must follow the acquire of line {acquire.loc.line}"
    if not version.users:
        return None
    in_flight = version.block[version.block.index(version.fills[0]) : version.block.index(version.users[0])]
    if release := next((stmt for stmt in walk(in_flight) if stmt.releases), None):
        return f"it must be over before the release of line {release.loc.line}"
    return None


def _kernel_obstacle(body: Block, context: Context) -> str | None:
    if not context.options.warp_specialize:
        return "warp specialisation is switched off"
    if not context.block.are_whole() or context.kernel.threads + WARPGROUP > MAX_THREADS:
        return f"a block of {context.kernel.threads} threads leaves no whole warpgroup to add"
    return synchronises_by_hand(body, context)


def _loads(version: Version, taint: Taint, changed: set[Buffer | None], context: Context) -> list[TensorCopy] | str:
    loads = []
    for fill in version.fills:
        load = tensor_copy(fill, context.tiles[version.tile], context)
        if isinstance(load, str):
            return load
        if context.memory(load.tensor.buffer) in changed:
            return f"the kernel also writes `{load.tensor.buffer.name}`"
        if taint.in_operands(load) or taint.controls(fill):
            return "its address, or whether it runs, depends on the block's own results"
        loads.append(load)
    if any(isinstance(parent, OnThreads) for parent in version.parents):
        return "it belongs to a part of the block's threads"
    if version.can_be_left:
        return "a break or continue may skip the readers of its tile"
    return loads if version.users else "nothing reads its tile"


def _open_channel(
    fed: dict[Buffer, list[Version]], copies: dict[Stmt, TensorCopy], edits: Edits, context: Context
) -> None:
    first = next(iter(fed.values()))
    stages = max(version.loop.stages if version.loop else 1 for version in first)
    channel = new_channel(list(fed), stages, context)
    rings = dict(zip(fed, channel.tiles, strict=True))

    for together in zip(*fed.values(), strict=True):
        block, users = together[0].block, together[0].users
        fills = sorted((fill for version in together for fill in version.fills), key=block.index)
        nbytes = sum(copies[fill].nbytes for fill in fills)
        edits.before[fills[0]].append(ChannelOp("acquire", channel, nbytes, loc=fills[0].loc))
        edits.after[fills[-1]].append(ChannelOp("commit", channel, loc=fills[-1].loc))
        edits.before[users[0]].append(ChannelOp("wait", channel, loc=users[0].loc))
        edits.after[users[-1]] += [ChannelOp(kind, channel, loc=users[-1].loc) for kind in ("advance", "release")]
        for fill in fills:
            edits.replaced[fill] = [replace(copies[fill], channel=channel)]
            context.remarks.applied("tma", fill.loc, f"a producer warp loads this tile by TMA, into a ring of {stages}")
        for version in together:
            for stmt in (*version.fills, *version.users):
                edits.rename(stmt, version.tile, rings[version.tile], (channel.stage[()],))


def new_channel(tiles: list[Buffer], stages: int, context: Context) -> Channel:
    name, loc = "_".join(tile.name for tile in tiles), tiles[0].loc
    rings = tuple(Buffer.new(tile.name, (stages, *tile.extents), tile.dtype, "shared", tile.loc) for tile in tiles)
    for tile, ring in zip(tiles, rings, strict=True):
        context.tiles[ring] = context.tiles[tile].staged(stages)
    return replace(empty_channel(name, stages, loc), tiles=rings)


def empty_channel(name: str, stages: int, loc: Loc) -> Channel:
    full, empty = (Buffer.new(f"{name}_{side}", (stages,), uint64, "shared") for side in ("full", "empty"))
    stage, phase, previous = (
        Buffer.new(f"{name}_{x}", (), int32, "local", loc) for x in ("stage", "phase", "previous")
    )
    return Channel(name, (), stages, full, empty, stage, phase, previous)


def with_channel(body: Block, old: Channel, new: Channel) -> Block:
    def rule(stmt: Stmt) -> Block:
        return (
            replace(stmt, channel=new) if isinstance(stmt, ChannelOp | TensorCopy) and stmt.channel is old else stmt,
        )

    return redirect(transform(body, rule), dict(zip(old.tiles, new.tiles, strict=True)))


def deepened(channel: Channel, stages: int, context: Context) -> Channel:
    def longer(ring: Buffer) -> Buffer:
        return replace(ring, shape=(as_expr(stages), *ring.shape[1:]))

    rings = tuple(map(longer, channel.tiles))
    context.tiles.update(
        {new: context.tiles[old].staged(stages) for old, new in zip(channel.tiles, rings, strict=True)}
    )
    return replace(channel, tiles=rings, stages=stages, full=longer(channel.full), empty=longer(channel.empty))
