"""Finds the versions of a shared tile. Each is the live range of one value: from the copies that fill it to its last
reader.

If every access lies in such a version, nothing flows from one to the next, and each may have storage of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilec.analysis.liveness import Liveness
from tilec.analysis.moves import only_store, tile_load
from tilec.analysis.slicing import escapes
from tilec.hardware.targets import REGISTERS_PER_SM, RESERVED_SHARED
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate_indices, grid, is_enumerable
from tilec.ir.stmt import Block, For, Parallel, Stmt, accesses, read, touched, walk, written
from tilec.layout.fragment import flat_index

MOST_BLOCKS = 2  # on an SM. A loop of GEMMs gains little from more.
SHARE_FOR_FRAGMENTS = 7 / 8  # of an SM's registers, since each block's producer has some too
ROOM_FOR_PADDING = 2048  # bytes, with the barriers and the compiler's small tiles


@dataclass(eq=False)
class Version:
    tile: Buffer
    block: Block
    parents: tuple[Stmt, ...]
    filled: NDArray[np.bool_]
    fills: list[Parallel] = field(default_factory=list)
    users: list[Stmt] = field(default_factory=list)  # statements of `block`

    @property
    def loop(self) -> For | None:
        """The innermost loop around it that asks for stages."""
        return next((p for p in reversed(self.parents) if isinstance(p, For) and p.stages), None)

    @property
    def can_be_left(self) -> bool:
        last = (self.users or self.fills)[-1]
        return escapes(self.block[self.block.index(self.fills[0]) : self.block.index(last) + 1])


class _Carried(Exception):
    """The statement that may see a value from another version."""


def find_versions(tile: Buffer, body: Block) -> list[Version] | str:
    """The tile's versions, or why it has none."""
    if any(access.buffer.base is tile for access in accesses(body)):
        return f"`{tile.name}` is also accessed through a view"
    versions: list[Version] = []
    try:
        if stray := _scan(tile, body, (), versions):
            raise _Carried(stray)
        for version in versions:
            # What a partial fill leaves must be undefined, and not the work of another statement.
            if not version.filled.all() and (len(versions) > 1 or tile in written(version.users)):
                raise _Carried(version.fills[0])
    except _Carried as carried:
        users = (stmt for stmt in walk(carried.args[:1]) if any(a.buffer is tile for a in stmt.accesses()))
        return f"line {next(users).loc.line} may see what an earlier iteration left in `{tile.name}`"
    return versions


def _scan(tile: Buffer, block: Block, parents: tuple[Stmt, ...], versions: list[Version]) -> Stmt | None:
    """Returns a statement that accesses the tile outside this block's versions, if there is one."""
    current, stray = None, None
    for stmt in (stmt for stmt in block if tile in touched([stmt])):
        if isinstance(stmt, Parallel) and (part := filled_part(stmt, tile)) is not None:
            if current is None or current.users or (current.filled & part).any():
                versions.append(current := Version(tile, block, parents, np.zeros(tile.size, bool)))
            current.filled |= part
            current.fills.append(stmt)
            continue
        count = len(versions)
        strays = [stmt] if any(access.buffer is tile for access in stmt.accesses()) else []
        strays += filter(None, [_scan(tile, inner, (*parents, stmt), versions) for inner in stmt.blocks])
        if len(versions) > count:
            if strays:
                raise _Carried(strays[0])
            current = None
        elif current is None:
            stray = stray or strays[0]
        else:
            current.users.append(stmt)
    return stray


def loaded_tiles(body: Block) -> list[Buffer]:
    return list(dict.fromkeys(move.dst.buffer.root for stmt in walk(body) if (move := tile_load(stmt))))


def bytes_with_rings(body: Block) -> int:
    """About the shared memory that is taken once each tile that a pipelined loop loads has that loop's stages."""
    depths = {tile: 1 for tile in touched(body) if tile.scope == "shared"}
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.stages):
        depths.update(dict.fromkeys(loaded_tiles(loop.body), loop.stages))
    return ROOM_FOR_PADDING + sum(tile.size * tile.dtype.bytes * depth for tile, depth in depths.items())


def blocks_with_rings(body: Block, context: Context, more_bytes: int = 0) -> int:
    """How many blocks then fit an SM, as far as that matters. Their registers may allow only one."""
    room = context.target.shared_bytes + RESERVED_SHARED
    needed = Liveness(body, context).registers(body) * context.kernel.threads
    most = MOST_BLOCKS if MOST_BLOCKS * needed <= REGISTERS_PER_SM * SHARE_FOR_FRAGMENTS else 1
    return min(room // (bytes_with_rings(body) + more_bytes + RESERVED_SHARED), most)


def filled_part(loop: Parallel, tile: Buffer) -> NDArray[np.bool_] | None:
    stmt = only_store(loop.body)
    if stmt is None or stmt.place.buffer is not tile or tile in read([loop]):
        return None
    if stmt.place.args == loop.vars and loop.shape == tile.extents:
        return np.ones(tile.size, bool)
    if not all(is_enumerable(index, loop.vars) for index in stmt.place.args):
        return None
    part = np.zeros(tile.size + 1, bool)
    part[flat_index(evaluate_indices(stmt.place.args, grid(loop.vars, loop.shape), loop.shape), tile.extents)] = True
    return part[:-1]
