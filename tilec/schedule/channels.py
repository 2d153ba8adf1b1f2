"""Hands tile loads to a producer, which runs ahead of the other threads through rings of buffers.

One thread of it issues TMA. A load that is no box takes the whole warpgroup, and cp.async or gather4.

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

import math
from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.effects import acquires_before, releases_after
from tilec.analysis.moves import only_store, tile_load
from tilec.analysis.uniformity import Taint
from tilec.analysis.versions import Version, bytes_with_rings, find_versions, loaded_tiles
from tilec.dtypes import int32, uint64
from tilec.errors import Loc
from tilec.hardware.targets import MAX_THREADS, WARPGROUP, Feature
from tilec.inference.propagation import Loop
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.edits import Edits
from tilec.ir.explicit import awaits_last_kernel, joins_parts
from tilec.ir.expr import Var, as_expr
from tilec.ir.scheduled import Channel, ChannelOp, Gather, TensorCopy, channel_of
from tilec.ir.stmt import (
    Block,
    For,
    Gemm,
    OnThreads,
    Parallel,
    Stmt,
    read,
    redirect,
    transform,
    walk,
    written,
)
from tilec.layout.shared import SharedLayout
from tilec.schedule.memory.registers import two_blocks_fit
from tilec.selection.copies import cp_async_obstacle, tensor_copy
from tilec.selection.im2col import im2col_copy
from tilec.selection.row_gathers import four_rows

TileLoad = TensorCopy | Gather


def form_channels(body: Block, context: Context) -> Block:
    pipelined = [
        stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.stages and any(map(tile_load, walk([stmt])))
    ]
    if not pipelined or not context.target.has(Feature.TMA):
        return body
    if obstacle := _kernel_obstacle(body, context):
        context.remarks.declined("producer", pipelined[0].loc, obstacle)
        return body

    taint = producers_view(body, context)
    waits = filter(awaits_last_kernel, walk(body))
    if wait := next((stmt for stmt in waits if taint.controls(stmt)), None):
        context.remarks.declined("producer", wait.loc, "it could not tell whether to wait for the previous kernel")
        return body
    body = _with_a_tile_for_each_version(body, context)
    taint = producers_view(body, context)
    changed = {context.memory(buffer) for buffer in written(body)}
    acquired = acquires_before(body, is_shared=awaits_last_kernel)
    copies: dict[Stmt, TileLoad] = {}
    fed: dict[Buffer, list[Version]] = {}
    for tile in loaded_tiles(body):
        versions = find_versions(tile, body)
        for version in versions if not isinstance(versions, str) else ():
            obstacle = _ordering_obstacle(version, acquired) or _version_obstacle(version, taint, changed, context)
            loads = obstacle or _loads(version, context)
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


def _with_a_tile_for_each_version(body: Block, context: Context) -> Block:
    """An iteration may fill one tile twice, as with K and then V. Its GEMMs can overlap only if these are two tiles."""
    for tile in loaded_tiles(body):
        versions = find_versions(tile, body)
        if isinstance(versions, str) or len(versions) != 2 or versions[0].block is not versions[1].block:
            continue
        first, second = ([stmt for stmt in version.users if isinstance(stmt, Gemm)] for version in versions)
        loop = versions[0].loop
        if loop is None or not first or not second or first[-1].c.buffer is second[0].c.buffer:
            continue
        taken = bytes_with_rings(body)
        more = taken + context.tiles[tile].nbytes * loop.stages
        fits = more <= context.target.shared_bytes and two_blocks_fit(more, context) == two_blocks_fit(taken, context)
        if fits and first[-1].is_asynchronous and context.options.rotate is not False:
            twin, edits = replace(tile, name=f"{tile.name}_second"), Edits()
            context.tiles[twin] = context.tiles[tile]
            for stmt in (*versions[1].fills, *versions[1].users):
                edits.rename(stmt, tile, twin)
            context.remarks.applied("storage", versions[1].fills[0].loc, f"`{tile.name}` gets a second ring for this")
            body = edits.apply(body)
    return body


def producers_view(body: Block, context: Context) -> Taint:
    """Marks what an added warp cannot know: all that depends on the block's own results."""
    changed = {context.memory(buffer) for buffer in written(body)}
    in_tile_ops = set(walk(stmt for stmt in walk(body) if isinstance(stmt, Parallel)))
    # The added warp repeats the loads that it needs, at a time of its own.
    for stmt in acquires_before(body, is_shared=awaits_last_kernel):
        changed.update(context.memory(access.buffer) for access in stmt.accesses())
    # Whoever sees a release may overwrite what the block has read before it, unless all roles wait there.
    for stmt in releases_after(tuple(stmt for stmt in body if not joins_parts(stmt))):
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
    if any(awaits_last_kernel(stmt) and threads != context.block for stmt, _, threads in context.walk(body)):
        return "only a part of the threads wait for the previous kernel"
    if not context.block.are_whole() or context.kernel.threads + WARPGROUP > MAX_THREADS:
        return f"a block of {context.kernel.threads} threads leaves no whole warpgroup to add"
    return forbids_roles(body, context)


def _version_obstacle(version: Version, taint: Taint, changed: set[Buffer | None], context: Context) -> str | None:
    for fill in version.fills:
        if (move := tile_load(fill)) is None:
            return "it does more than copy, or converts the type"
        if move.src.buffer.root.address is not None and context.memory(move.src.buffer) in changed:
            return f"`{move.src.buffer.name}` has no tensor map, since a store through another pointer may change it"
        if context.memory(move.src.buffer) in changed:
            return f"the kernel also writes `{move.src.buffer.name}`"
        if taint.controls(fill) or any(map(taint.in_value, (*move.src.args, *move.dst.args, move.condition))):
            return "its address, or whether it runs, depends on the block's own results"
        if any(map(taint.in_value, move.src.buffer.geometry)):
            return f"`{move.src.buffer.name}` is made from the block's own results"
    if any(isinstance(parent, OnThreads) for parent in version.parents):
        return "it belongs to a part of the block's threads"
    if version.can_be_left:
        return "a break or continue may skip the readers of its tile"
    return None if version.users else "nothing reads its tile"


def _loads(version: Version, context: Context) -> list[TileLoad] | str:
    """By TMA, or else as gathers; or why TMA cannot make them."""
    copies = [_by_tma(fill, context.tiles[version.tile], context) for fill in version.fills]
    reason = next((copy for copy in copies if isinstance(copy, str)), None)
    if reason is None:
        return [copy for copy in copies if not isinstance(copy, str)]
    if version.loop is None or any(cp_async_obstacle(fill, context) for fill in version.fills):
        return reason
    obstacle = None
    if not context.block.are_whole(WARPGROUP):
        obstacle = f"a block of {context.kernel.threads} threads leaves no whole warpgroup to add"
    elif context.mapped or any(buffer.address is not None for buffer in read(version.fills)):
        obstacle = "the producer would have to follow tensors made from pointers"
    # The threads' own cp.async needs a barrier in each iteration, which ends all overlap of their GEMMs.
    gemms = [stmt for stmt in walk(version.loop.body) if isinstance(stmt, Gemm) and stmt.is_asynchronous]
    is_wanted = len(gemms) > 1 or version.tile in read(gemms)
    doubt = None if is_wanted else "only the threads read this tile, and they may as well prefetch it themselves"
    benefit = f"the producer's four warps load this tile, since no box of TMA's can: {reason}"
    if not context.decide("producer_gathers", version.fills[0].loc, benefit, obstacle, doubt):
        return reason
    return [_as_gather(fill, context) for fill in version.fills]


def _by_tma(fill: Parallel, layout: SharedLayout, context: Context) -> TensorCopy | str:
    copy = tensor_copy(fill, layout, context)
    walked = im2col_copy(fill, layout, context) if isinstance(copy, str) else None
    benefit = "the rows of this tile are an image's pixels, which TMA walks through by itself"
    return walked if walked and context.decide("im2col", fill.loc, benefit) else copy


def _as_gather(fill: Parallel, context: Context) -> Gather:
    """One store in the place of branches, so that even its zeros are written by cp.async."""
    stmt = only_store(fill.body)
    assert stmt is not None
    layout = Loop(replace(fill, body=(stmt,), layout=None), (), Threads(0, WARPGROUP)).default_layout(context)
    gather = Gather(fill.vars, fill.extents, (stmt,), layout, asynchronous=True, loc=fill.loc)
    if not context.target.has(Feature.GATHER4):
        return gather
    rows = four_rows(fill, Var("group", lo=0), context)
    benefit = "each of the producer's lanes loads four of the rows by TMA, in place of cp.async"
    is_taken = context.decide("gather4", fill.loc, benefit, rows if isinstance(rows, str) else None)
    return replace(gather, nbytes=math.prod(fill.shape) * stmt.place.dtype.bytes) if is_taken else gather


def _open_channel(
    fed: dict[Buffer, list[Version]], copies: dict[Stmt, TileLoad], edits: Edits, context: Context
) -> None:
    first = next(iter(fed.values()))
    stages = max(version.loop.stages if version.loop else 1 for version in first)
    loads = [copies[fill] for versions in fed.values() for version in versions for fill in version.fills]
    gathers, counts_bytes = any(isinstance(load, Gather) for load in loads), any(load.nbytes for load in loads)
    channel = replace(new_channel(list(fed), stages, context), gathers=gathers, counts_bytes=counts_bytes)
    rings = dict(zip(fed, channel.tiles, strict=True))

    for together in zip(*fed.values(), strict=True):
        block, users = together[0].block, together[0].users
        fills = sorted((fill for version in together for fill in version.fills), key=block.index)
        boxes = [copy for fill in fills if isinstance(copy := copies[fill], TensorCopy)]
        nbytes = sum(copies[fill].nbytes for fill in fills)
        edits.before[fills[0]].append(ChannelOp("acquire", channel, nbytes, loc=fills[0].loc))
        edits.after[fills[-1]].append(ChannelOp("commit", channel, loc=fills[-1].loc))
        edits.before[users[0]].append(ChannelOp("wait", channel, loc=users[0].loc))
        edits.after[users[-1]] += [ChannelOp(kind, channel, loc=users[-1].loc) for kind in ("advance", "release")]
        for fill in fills:
            edits.replaced[fill] = [replace(copies[fill], channel=channel)]
        for copy in boxes:
            context.remarks.applied("tma", copy.loc, f"a producer warp loads this tile by TMA, into a ring of {stages}")
        for version in together:
            for stmt in (*version.fills, *version.users):
                edits.rename(stmt, version.tile, rings[version.tile], (channel.stage[()],))


def new_channel(tiles: list[Buffer], stages: int, context: Context) -> Channel:
    name, loc = "_".join(tile.name for tile in tiles), tiles[0].loc
    rings = tuple(Buffer.new(tile.name, (stages, *tile.extents), tile.dtype, "shared", tile.loc) for tile in tiles)
    for tile, ring in zip(tiles, rings, strict=True):
        context.tiles[ring] = context.tiles[tile].staged(stages)
    return replace(empty_channel(name, stages, loc), tiles=rings)


def empty_channel(name: str, stages: int, loc: Loc, parts: int = 1) -> Channel:
    full, empty = (Buffer.new(f"{name}_{side}", (parts * stages,), uint64, "shared") for side in ("full", "empty"))
    stage, phase, previous = (
        Buffer.new(f"{name}_{x}", (), int32, "local", loc) for x in ("stage", "phase", "previous")
    )
    return Channel(name, (), stages, full, empty, stage, phase, previous, parts=parts)


def with_channel(body: Block, old: Channel, new: Channel) -> Block:
    def rule(stmt: Stmt) -> Block:
        return (replace(stmt, channel=new) if channel_of(stmt) is old else stmt,)  # type: ignore[call-arg]

    return redirect(transform(body, rule), dict(zip(old.tiles, new.tiles, strict=False)))


def deepened(channel: Channel, stages: int, context: Context) -> Channel:
    def longer(ring: Buffer) -> Buffer:
        return replace(ring, shape=(as_expr(stages), *ring.shape[1:]))

    rings = tuple(map(longer, channel.tiles))
    context.tiles.update(
        {new: context.tiles[old].staged(stages) for old, new in zip(channel.tiles, rings, strict=True)}
    )
    full, empty, landed = longer(channel.full), longer(channel.empty), channel.landed and longer(channel.landed)
    return replace(channel, tiles=rings, stages=stages, full=full, empty=empty, landed=landed)
