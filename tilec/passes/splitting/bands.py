"""Divides an epilogue into bands of rows, one for each block of a cluster.

Legal if it is made of parallel loops in which a row of each tile meets only the same row of the others, and no tensor
that one loop writes is used by another. A loop that touches none of those tiles runs whole in every block.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tilec.analysis.liveness import is_set_afresh
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, as_expr, as_int, lt
from tilec.ir.stmt import (
    Block,
    Let,
    Parallel,
    Stmt,
    accesses,
    guarded,
    redirect,
    substitute,
    touched,
    transform,
    walk,
    written,
)
from tilec.math import cdiv


def banded_tiles(results: Sequence[Buffer], epilogue: Block, context: Context) -> list[Buffer]:
    """The tiles of which each block needs only its rows. Empty if the epilogue cannot be divided."""
    if not all(isinstance(stmt, Let | Parallel) for stmt in epilogue) or _passes_through_a_tensor(epilogue, context):
        return []
    tiles = dict.fromkeys(results)
    while True:
        loops = {stmt: _row_of(stmt, tiles) for stmt in epilogue if not tiles.keys().isdisjoint(touched([stmt]))}
        if None in loops.values():
            return []
        joining = [x for stmt, row in loops.items() for x in _tied_to(row, stmt) if x not in tiles]
        if not joining:
            break
        tiles |= dict.fromkeys(joining)
    if any(x.scope == "global" for x in written(stmt for stmt in epilogue if stmt not in loops)):
        return []
    are_own = all(x in results or (x.scope != "local" and is_set_afresh(x, epilogue)) for x in tiles)
    are_alike = all(x.shape and x.shape[0] == results[0].shape[0] and x not in context.kernel.layouts for x in tiles)
    return list(tiles) if are_own and are_alike else []


def _passes_through_a_tensor(epilogue: Block, context: Context) -> bool:
    users = [{context.memory(x) for x in touched([stmt]) if x.scope == "global"} for stmt in epilogue]
    return any(sum(context.memory(x) in used for used in users) > 1 for x in written(epilogue))


def _row_of(stmt: Stmt, tiles: Collection[Buffer]) -> Var | None:
    """The index of a parallel loop that is the first of each of its accesses to these tiles."""
    own = [access for access in accesses([stmt]) if access.buffer.root in tiles]
    if not isinstance(stmt, Parallel) or stmt.layout or not all(x.indices and not x.buffer.base for x in own):
        return None
    rows = {(access.indices[0], access.buffer.shape[0]) for access in own if access.indices}
    return next((var for var, extent in zip(stmt.vars, stmt.extents, strict=True) if rows == {(var, extent)}), None)


def _tied_to(row: Var | None, loop: Stmt) -> Iterator[Buffer]:
    """What the loop writes on the chip, and the fragments that it may read by row. Other memory is read in place."""
    named = {var for stmt in walk(loop.blocks[0]) for var in stmt.binds}
    for access in accesses([loop]):
        by_row = any(row in index.variables or index.variables & named for index in access.indices or ())
        is_tied = access.mode != "read" or (access.buffer.scope == "fragment" and by_row)
        if is_tied and access.buffer.scope != "global":
            yield access.buffer.root


def in_bands(epilogue: Block, tiles: Sequence[Buffer], part: Var, parts: int) -> Block:
    rows = as_int(tiles[0].shape[0]) or 0
    height = cdiv(rows, parts)
    bands = {tile: replace(tile, name=f"{tile.name}_band", shape=(as_expr(height), *tile.shape[1:])) for tile in tiles}
    narrow = set(bands.values())

    def banded(loop: Stmt) -> Stmt:
        if not isinstance(loop, Parallel) or (old := _row_of(loop, bands)) is None:
            return loop
        new = Var.counter(old.name, height)
        row = part * height + new

        def in_band(expr: Expr) -> Expr:
            return expr.buffer[new, *expr.args[1:]] if isinstance(expr, Load) and expr.buffer in narrow else expr

        body = substitute(redirect(loop.body, bands), {old: row})
        body = transform(body, lambda stmt: [stmt.map_operands(lambda expr: expr.rewrite(in_band))])
        at = loop.vars.index(old)
        return replace(
            loop,
            vars=(*loop.vars[:at], new, *loop.vars[at + 1 :]),
            extents=(*loop.extents[:at], as_expr(height), *loop.extents[at + 1 :]),
            body=guarded(lt(row, rows), body, loop.loc),
        )

    return tuple(map(banded, epilogue))
