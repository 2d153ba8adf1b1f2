"""Places the shared tiles. Those that are never live together lie over each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tilec.analysis.by_hand import may_overlay_tiles
from tilec.dtypes import int32
from tilec.errors import ResourceError
from tilec.hardware import tmem
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import EpilogueStart
from tilec.ir.scheduled import ChannelOp, WarpStore, channels_of
from tilec.ir.stmt import LOOPS, Block, For, OnThreads, Parallel, touched, walk, walk_paths
from tilec.ir.tmem import ReleaseTile
from tilec.layout.shared import SharedLayout
from tilec.math import round_up
from tilec.plan.storage import Storage

MBARRIER_BYTES = 8
ROOM_FOR_BARRIERS = 512


def spare_shared_bytes(body: Block, context: Context) -> int:
    """What is left if no tile lies over another."""
    tiles = [tile for tile in touched(body) if tile in context.tiles]
    per_team = _per_team(tiles, body, context)
    taken = sum(_padded_bytes(tile, context) * (context.teams if tile in per_team else 1) for tile in tiles)
    return context.target.shared_bytes - taken - ROOM_FOR_BARRIERS


def _per_team(tiles: Iterable[Buffer], body: Block, context: Context) -> frozenset[Buffer]:
    if context.teams == 1:
        return frozenset()
    return frozenset(tiles).difference(ring for channel in channels_of(body) for ring in channel.tiles)


def _padded_bytes(tile: Buffer, context: Context) -> int:
    return round_up(context.tiles[tile].nbytes, context.tiles[tile].alignment)


def plan_storage(consumer: Block, context: Context) -> Storage:
    live = _live_ranges(consumer, context)
    per_team = _per_team(live, consumer, context)
    spans: dict[Buffer, range] = {}
    for tile in sorted(live, key=lambda tile: (-context.tiles[tile].alignment, -context.tiles[tile].nbytes)):
        layout, (first, last) = context.tiles[tile], live[tile]
        start, nbytes = 0, context.teams * _padded_bytes(tile, context) if tile in per_team else layout.nbytes
        for taken in sorted(
            (spans[t] for t in spans if live[t][0] <= last and first <= live[t][1]), key=lambda r: r.start
        ):
            if start + nbytes > taken.start:
                start = max(start, round_up(taken.stop, layout.alignment))
        spans[tile] = range(start, start + nbytes)
    for a, b in itertools.combinations(spans, 2):
        if Storage(spans).overlap(a, b):
            early, late = sorted((a, b), key=live.__getitem__)
            context.remarks.applied("storage", late.loc, f"`{late.name}` reuses the shared memory of `{early.name}`")
    return completed(Storage(spans, per_team=per_team), consumer, context)


def completed(storage: Storage, consumer: Block, context: Context) -> Storage:
    """With the barriers that have no place yet, and the columns of tensor memory."""
    spans, columns, address = dict(storage.spans), _columns(consumer, context), storage.tmem_address
    if columns and address is None:
        address = Buffer.new("tmem_address", (2,), int32, "shared")
    barriers = [side for channel in channels_of(consumer) for side in channel.barriers]
    for array in (array for array in (*barriers, address) if array is not None and array not in spans):
        start = round_up(Storage(spans).nbytes, MBARRIER_BYTES)
        context.tiles[array] = SharedLayout(array.extents, array.dtype.bytes)
        spans[array] = range(start, start + context.tiles[array].nbytes)
    storage = Storage(spans, columns, address, storage.per_team, context.tmem_parts)
    if storage.nbytes > context.target.shared_bytes:
        raise _too_large(storage, list(_live_ranges(consumer, context)), consumer, context)
    return storage


def _columns(consumer: Block, context: Context) -> dict[Buffer, range]:
    """Unless it has been given shared ones, each tile takes the first columns that are free when it is first used."""
    columns = dict(context.columns)
    released: set[Buffer] = set()
    for stmt in walk(consumer) if context.tmem else ():
        if isinstance(stmt, ReleaseTile):
            released.add(stmt.tile.buffer)
        for tile in dict.fromkeys(a.buffer.root for a in stmt.accesses() if a.buffer.scope == "tmem"):
            taken = (columns[other] for other in columns.keys() - released)
            columns.setdefault(tile, tmem.first_fit(context.tmem[tile].columns, taken))
    if (end := context.tmem_parts * max((span.stop for span in columns.values()), default=0)) > tmem.COLUMNS:
        raise ResourceError(
            f"the tiles need {end} columns of tensor memory, which has {tmem.COLUMNS}",
            context.kernel.loc,
            *(
                f"`{tile.name}` (line {tile.loc.line}) takes {len(span) * context.tmem_parts}."
                for tile, span in columns.items()
            ),
            "Use smaller tiles.",
        )
    return columns


def _live_ranges(consumer: Block, context: Context) -> dict[Buffer, tuple[int, int]]:
    paths = dict(walk_paths(consumer))
    position = {stmt: number for number, stmt in enumerate(paths)}
    ends = {outer: position[stmt] for stmt, parents in paths.items() for outer in (*parents, stmt)}
    by_hand = not may_overlay_tiles(consumer, context)
    epilogue = next((number for stmt, number in position.items() if isinstance(stmt, EpilogueStart)), 0)
    live, issuers = dict[Buffer, tuple[int, int]](), context.issuers
    for stmt, parents in paths.items():
        # A value may cross a loop's back edge, and ranges of threads run side by side.
        outer = next((parent for parent in parents if isinstance(parent, (*LOOPS, Parallel, OnThreads))), stmt)
        first, last = position[outer], ends[outer]
        tiles = [access.buffer.root for access in stmt.accesses() if access.buffer.scope == "shared"]
        if isinstance(stmt, ChannelOp):
            first, tiles = 0, list(stmt.channel.tiles)  # the producer runs ahead from the start
            # The odd block's threads cannot tell when its loads have landed, nor a warpgroup when the other's MMAs end.
            if stmt.channel.is_paired or issuers > 1:
                last = len(paths)
        if by_hand:
            first, last = (0, epilogue - 1) if position[stmt] < epilogue else (epilogue, len(paths))
        for tile in tiles:
            is_private = tile in context.kernel.mbarriers or any(isinstance(parent, WarpStore) for parent in parents)
            old = (0, len(paths)) if is_private else live.get(tile, (first, last))
            live[tile] = min(old[0], first), max(old[1], last)
    return live


def _too_large(storage: Storage, tiles: list[Buffer], consumer: Block, context: Context) -> ResourceError:
    limit, layouts = context.target.shared_bytes, context.tiles
    notes = [
        f"`{tile.name}` (line {tile.loc.line}) takes {layouts[tile].nbytes:,} bytes"
        + (
            f": {layouts[tile].stages} stages of {layouts[tile].stage_bytes:,}."
            if (layouts[tile].stages or 1) > 1
            else "."
        )
        for tile in tiles
    ]
    loop = max((s for s in walk(consumer) if isinstance(s, For) and s.stages > 1), key=lambda s: s.stages, default=None)
    stage = sum(layouts[tile].stage_bytes for tile in tiles if loop and layouts[tile].stages == loop.stages)
    fewer = loop.stages + (limit - storage.nbytes) // stage if loop and stage else 0
    return ResourceError(
        f"the tiles need {storage.nbytes:,} bytes of shared memory; a block on {context.target} may have {limit:,}",
        loop.loc if loop else context.kernel.loc,
        *notes,
        f"Use num_stages={fewer} or smaller tiles." if fewer > 0 else "Use smaller tiles.",
    )
