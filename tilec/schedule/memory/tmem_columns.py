"""Lays results and operands that are never live together over the same columns of tensor memory.

Each such tile's life begins with a `ReuseColumns`, which counts as a write by the threads. The handoffs then make the
threads wait there for the GEMMs that used the columns, and the next GEMM wait for the threads.

>>> from tests.passes import show
>>> show("share_columns", '''
... T.gemm(a, b, s, clear_accum=True)
... T.copy(s, C[0, 0])
... T.gemm(a, b, acc, clear_accum=True)
... T.copy(acc, D[0, 0])
... ''', target="sm_100a", share_columns=True)
+ ReuseColumns(s_tmem)
  tcgen05 s_tmem = a @ b
  TmemMove(s_tmem, s, <16x256b>, is_last=True)
  parallel C[i, j] = s[i, j]
+ ReuseColumns(acc_tmem)
  tcgen05 acc_tmem = a @ b
  TmemMove(acc_tmem, acc, <16x256b>, is_last=True)
  parallel D[i, j] = acc[i, j]
"""

from __future__ import annotations

from typing import NamedTuple

from tilec.analysis.slicing import escapes
from tilec.errors import ResourceError
from tilec.hardware import tmem
from tilec.hardware.targets import WARPGROUP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import TRUE, eq
from tilec.ir.stmt import LOOPS, Barrier, Block, For, Gemm, Stmt, touched, walk
from tilec.ir.tmem import ReuseColumns, TmemFence, TmemMove, uses_tensor_memory
from tilec.plan.storage import overlap


class TooFewColumns(ResourceError):
    """Selection has counted on more sharing than there is."""


class _Life(NamedTuple):
    first: Stmt
    span: range  # of the statements, as `walk` numbers them


def share_columns(body: Block, context: Context) -> Block:
    tiles = [tile for tile in touched(body) if tile.scope == "tmem"]
    if not tiles or uses_tensor_memory(context.kernel.body):
        return body
    apart = sum(tmem.aligned(context.tmem[tile].columns) for tile in tiles)
    if context.options.share_columns is False or (apart <= tmem.COLUMNS and not context.options.share_columns):
        return body
    lives = {tile: _life(tile, body, context) for tile in tiles}
    columns: dict[Buffer, range] = {}
    for tile in sorted(tiles, key=lambda tile: -context.tmem[tile].columns):
        taken = (span for other, span in columns.items() if overlap(lives[tile].span, lives[other].span))
        columns[tile] = tmem.first_fit(context.tmem[tile].columns, taken)
    if (end := max(span.stop for span in columns.values())) > tmem.COLUMNS:
        problem = f"the tiles that are live together need {end} columns of tensor memory, which has {tmem.COLUMNS}"
        raise TooFewColumns(problem, context.kernel.loc)
    groups = {tile: [other for other in tiles if overlap(columns[tile], columns[other])] for tile in tiles}
    sharing = [tile for tile in tiles if len(groups[tile]) > 1]
    names = ", ".join(f"`{tile.name.removesuffix('_tmem')}`" for tile in sharing)
    benefit = f"{names} take turns in columns of tensor memory, so that {end} serve in place of {apart}"
    obstacle = None if sharing else "all the tiles in tensor memory are live together"
    if not context.decide("share_columns", context.kernel.loc, benefit, obstacle):
        return body
    context.columns.update(columns)
    edits = Edits()
    for tile in sharing:
        first, loc = lives[tile].first, lives[tile].first.loc
        edits.before[first].append(ReuseColumns(tile.whole(), loc=loc))
        if not isinstance(first, Gemm) and not _keep_to_own_lanes(groups[tile], body, context):
            edits.before[first] += [TmemFence(True, loc=loc), Barrier(loc=loc), TmemFence(False, loc=loc)]
    return edits.apply(body)


def _life(tile: Buffer, body: Block, context: Context) -> _Life:
    """From its first use to its last, in the innermost block that has all; or a whole loop that may carry it."""
    block, loops = body, list[Stmt]()
    while len(users := [stmt for stmt in block if tile in touched([stmt])]) == 1:
        inner = [arm for arm in users[0].blocks if tile in touched(arm)]
        if len(inner) != 1:
            break
        block, loops = inner[0], loops + users * isinstance(users[0], LOOPS)
    if loops and not _starts_afresh(users[0], tile, context):
        users = loops[:1]
    numbers = {stmt: number for number, stmt in enumerate(walk(body))}
    return _Life(users[0], range(numbers[users[0]], max(map(numbers.__getitem__, walk(users))) + 1))


def _starts_afresh(stmt: Stmt, tile: Buffer, context: Context) -> bool:
    """Whether it is sure to set all of the tile, without reading what that held."""
    if isinstance(stmt, For) and context.least(stmt.extent) >= 1 and not escapes(stmt.body):
        first = next(inner for inner in stmt.body if tile in touched([inner]))
        clears = isinstance(first, Gemm) and first.c.buffer is tile and first.clear == eq(stmt.var, 0)
        return clears or _starts_afresh(first, tile, context)
    if isinstance(stmt, Gemm):
        return stmt.c.buffer is tile and stmt.clear == TRUE
    return isinstance(stmt, TmemMove) and stmt.is_store and stmt.tile.is_whole


def _keep_to_own_lanes(tiles: list[Buffer], body: Block, context: Context) -> bool:
    """Whether no two warps load or store the same lanes of these tiles. Then their moves need no barrier."""
    starts = {s.transfer.starts for s in walk(body) if isinstance(s, TmemMove) and s.tile.buffer in tiles}
    return context.kernel.threads == WARPGROUP or starts == {(0, tmem.LIKE_SUMS.lanes << tmem.LANE_SHIFT)}
