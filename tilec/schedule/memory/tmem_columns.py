"""Lays results and operands that are never live together over the same columns of tensor memory.

The handoffs order the threads' loads and stores with every GEMM on the same columns. Where one GEMM follows another
there with no load between, a `ReuseColumns` stands for one.

>>> from tests.passes import show
>>> show("share_columns", '''
... T.fill(p, 1)
... T.gemm(p, b, s, clear_accum=True)
... T.gemm(a, b, acc, clear_accum=True)
... for i, j in T.Parallel(64, 64):
...     C[i, j] = s[i, j] * acc[i, j]
... ''', target="sm_100a", share_columns=True)
  parallel p[i, j] = 1.0
  TmemMove(p_tmem, p, <16x128b>, is_store=True)
  tcgen05 s_tmem = p_tmem @ b
+ ReuseColumns(acc_tmem)
  tcgen05 acc_tmem = a @ b
  TmemMove(s_tmem, s, <16x256b>, is_last=True)
  TmemMove(acc_tmem, acc, <16x256b>, is_last=True)
  parallel C[i, j] = s[i, j] * acc[i, j]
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
    ends_in_load: bool


def share_columns(body: Block, context: Context) -> Block:
    tiles = [tile for tile in touched(body) if tile.scope == "tmem"]
    if not tiles or uses_tensor_memory(context.kernel.body):
        return body
    apart = context.tmem_parts * sum(tmem.aligned(context.tmem[tile].columns) for tile in tiles)
    if context.options.share_columns is False or (apart <= tmem.COLUMNS and not context.options.share_columns):
        return body
    lives = {tile: _life(tile, body, context) for tile in tiles}
    columns: dict[Buffer, range] = {}
    for tile in sorted(tiles, key=lambda tile: -context.tmem[tile].columns):
        taken = (span for other, span in columns.items() if overlap(lives[tile].span, lives[other].span))
        columns[tile] = tmem.first_fit(context.tmem[tile].columns, taken)
    if (end := context.tmem_parts * max(span.stop for span in columns.values())) > tmem.COLUMNS:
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
        if not isinstance(first, TmemMove) and not all(lives[x].ends_in_load for x in groups[tile] if x is not tile):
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
    span = range(numbers[users[0]], max(map(numbers.__getitem__, walk(users))) + 1)
    return _Life(users[0], span, isinstance(users[-1], TmemMove) and not escapes(block))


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
    """Whether no two warps load or store the same cells of these tiles. Then their moves need no barrier."""
    starts = {s.transfer.starts for s in walk(body) if isinstance(s, TmemMove) and s.tile.buffer in tiles}
    has_own_columns = context.kernel.threads == WARPGROUP * context.tmem_parts
    return has_own_columns or starts == {(0, tmem.LIKE_SUMS.lanes << tmem.LANE_SHIFT)}
