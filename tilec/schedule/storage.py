"""Places the shared tiles. Those that are never live together lie over each other."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tilec.errors import ResourceError
from tilec.hardware.targets import VECTOR_BYTES
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.scheduled import Channel, ChannelOp, WarpStore
from tilec.ir.stmt import LOOPS, Block, For, OnThreads, Parallel, touched, walk, walk_paths
from tilec.layout.shared import SharedLayout
from tilec.schedule.explicit import synchronises_by_hand

MBARRIER_BYTES = 8
ROOM_FOR_BARRIERS = 512


@dataclass(frozen=True)
class Storage:
    spans: dict[Buffer, range]  # in bytes

    @property
    def nbytes(self) -> int:
        return max((span.stop for span in self.spans.values()), default=0)

    @property
    def allocation(self) -> int:
        """nvcc may widen a load to a whole vector, so the last one must exist."""
        return -(-self.nbytes // VECTOR_BYTES) * VECTOR_BYTES

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        one, other = self.spans[a.root], self.spans[b.root]
        return one.start < other.stop and other.start < one.stop


def channels_of(block: Block) -> list[Channel]:
    return list(dict.fromkeys(stmt.channel for stmt in walk(block) if isinstance(stmt, ChannelOp)))


def spare_shared_bytes(body: Block, context: Context) -> int:
    """What is left if no tile lies over another."""
    layouts = [context.tiles[tile] for tile in touched(body) if tile in context.tiles]
    taken = sum(-(-layout.nbytes // layout.alignment) * layout.alignment for layout in layouts)
    return context.target.shared_bytes - taken - ROOM_FOR_BARRIERS


def plan_storage(consumer: Block, context: Context) -> Storage:
    live = _live_ranges(consumer, context)
    spans: dict[Buffer, range] = {}
    for tile in sorted(live, key=lambda tile: (-context.tiles[tile].alignment, -context.tiles[tile].nbytes)):
        layout, (first, last) = context.tiles[tile], live[tile]
        start = 0
        for taken in sorted(
            (spans[t] for t in spans if live[t][0] <= last and first <= live[t][1]), key=lambda r: r.start
        ):
            if start + layout.nbytes > taken.start:
                start = max(start, -(-taken.stop // layout.alignment) * layout.alignment)
        spans[tile] = range(start, start + layout.nbytes)
    for a, b in itertools.combinations(spans, 2):
        if Storage(spans).overlap(a, b):
            early, late = sorted((a, b), key=live.__getitem__)
            context.remarks.applied("storage", late.loc, f"`{late.name}` reuses the shared memory of `{early.name}`")
    for channel in channels_of(consumer):
        for barriers in (channel.full, channel.empty):
            start = -(-Storage(spans).nbytes // MBARRIER_BYTES) * MBARRIER_BYTES
            spans[barriers] = range(start, start + MBARRIER_BYTES * channel.stages)
            context.tiles[barriers] = SharedLayout(barriers.extents, MBARRIER_BYTES)
    storage = Storage(spans)
    if storage.nbytes > context.target.shared_bytes:
        raise _too_large(storage, list(live), consumer, context)
    return storage


def _live_ranges(consumer: Block, context: Context) -> dict[Buffer, tuple[int, int]]:
    paths = dict(walk_paths(consumer))
    position = {stmt: number for number, stmt in enumerate(paths)}
    by_hand = synchronises_by_hand(consumer, context) is not None
    live: dict[Buffer, tuple[int, int]] = {}
    for stmt, parents in paths.items():
        # A value may cross a loop's back edge, and ranges of threads run side by side.
        outer = next((parent for parent in parents if isinstance(parent, (*LOOPS, Parallel, OnThreads))), stmt)
        first, last = position[outer], position[outer] + sum(1 for _ in walk([outer])) - 1
        tiles = [access.buffer.root for access in stmt.accesses() if access.buffer.scope == "shared"]
        if isinstance(stmt, ChannelOp):
            first, tiles = 0, list(stmt.channel.tiles)  # the producer runs ahead from the start
        for tile in tiles:
            is_private = by_hand or any(isinstance(parent, WarpStore) for parent in parents)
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
