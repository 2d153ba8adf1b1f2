"""Loads shorter boxes for a tile that overhangs its tensor. TMA is slower to fill a row with zeros than to load one.

The loop's first lap round the ring loads whole boxes, which leaves the zeros in every stage. Later laps leave them out.
Legal where the overhang is the same in every iteration, and nothing else writes the ring.

>>> from tests.passes import show
>>> show("trim_boxes", '''
... T.clear(acc)
... for k in T.Pipelined(16, num_stages=3):
...     T.copy(A[bx * 96, k * 64], a)
...     T.gemm(a, b, acc)
... ''', grid=43, rows=96, more_stages=False)  # doctest: +ELLIPSIS
  producer:
    bx = block_x
    for k in range(16):
+     trims_a = 4032 <= bx * 96 and 3 <= k
      acquire a
-     tma A to a
+     tma A to a, or 64 x 64 if trims_a
      commit a
  consumer:
...
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import Expr, Var, all_of, as_expr, as_int, le, select
from tilec.ir.scheduled import ChannelOp, TensorCopy
from tilec.ir.stmt import Block, For, Jump, Let, walk, written
from tilec.math import cdiv, round_up

ROWS_TOGETHER = 8  # a box of a swizzled tile starts at a multiple of this
LEAST_SAVING = 0.125  # of a box
LEAST_LAPS = 2


class _Trim(NamedTuple):
    box: tuple[int, ...]
    extents: tuple[int, ...]  # along the copy's pairs of dimensions
    is_edge: Expr


def trim_boxes(producer: Block, consumer: Block, context: Context) -> Block:
    edits = Edits()
    for loop in (stmt for stmt in walk(producer) if isinstance(stmt, For)):
        acquires = {x.channel: x for x in loop.body if isinstance(x, ChannelOp) and x.kind == "acquire"}
        spared: dict[ChannelOp, Expr] = {}
        for load in (x for x in loop.body if isinstance(x, TensorCopy) and x.channel in acquires):
            assert load.channel is not None
            if (trim := _trim(load, loop, context)) is None:
                continue
            acquire, stages = acquires[load.channel], load.channel.stages
            condition = all_of([trim.is_edge, le(stages, loop.var)])
            flag = Var.like(f"trims_{load.tile.buffer.name}", condition)
            changed = replace(load, trimmed_if=flag, trimmed_box=trim.box, trimmed_extents=trim.extents)
            saved = load.nbytes - changed.trimmed.nbytes
            obstacle = _obstacle(load, acquire, loop, (*producer, *consumer))
            benefit = f"at the edge of `{load.tensor.buffer.name}`, {saved / load.nbytes:.0%} of this box is not loaded"
            if context.decide("trim_boxes", load.loc, benefit, obstacle, _doubt(load, saved, loop, context)):
                edits.before[acquire].append(Let(flag, condition, loc=load.loc))
                edits.replaced[load] = [changed]
                spared[acquire] = spared.get(acquire, as_expr(0)) + select(flag, saved * load.receivers, 0)
        edits.replaced.update({acquire: [replace(acquire, spared=nbytes)] for acquire, nbytes in spared.items()})
    return edits.apply(producer)


def _trim(load: TensorCopy, loop: For, context: Context) -> _Trim | None:
    """Along the first dimension that the loop does not move in, and whose last tile needs fewer or shorter boxes."""
    if len(load.pairs) != 2 or load.im2col or load.map_address is not None:
        return None
    if math.prod(load.tile.extents) * load.receivers != math.prod(load.tile.buffer.extents[1:]):  # not a whole stage
        return None
    bound = {var for stmt in walk([loop]) for var in stmt.binds}
    for position, (outer, inner) in enumerate(load.dimensions):
        extent, size = load.tensor.extents[outer], as_int(load.tensor.buffer.shape[outer])
        parts = load.receivers if position == 0 else 1  # multicast deals out the rows
        whole, start = extent * parts, load.tensor.start[outer] - load.tile.start[inner]
        moves = start.reads_memory or not bound.isdisjoint(start.variables)
        if size is None or moves or load.tile.extents[inner] != extent:
            continue
        is_one_box = position == 0 and load.box[0] == extent and _has_even_rows(load, inner, context)
        kept = round_up(cdiv(size % whole, parts), ROWS_TOGETHER if is_one_box else load.box[position])
        if 0 < kept < extent and start.hi >= size - kept * parts:
            box = tuple(min(side, kept) if at == position else side for at, side in enumerate(load.box))
            extents = [load.tensor.extents[dim] for dim, _ in load.pairs]
            extents[position] = kept
            return _Trim(box, tuple(extents), le(size - kept * parts, start))
    return None


def _has_even_rows(load: TensorCopy, dim: int, context: Context) -> bool:
    """Whether one row of the tile follows another throughout, so that a box may start between those of whole parts."""
    layout, ring = context.tiles[load.tile.buffer], load.tile.buffer
    rows = range(0, ring.extents[dim], ROWS_TOGETHER)
    corners = ([as_expr(row if at == dim else 0) for at in range(len(ring.extents))] for row in rows)
    return [as_int(layout.offset(corner, swizzled=False)) for corner in corners] == [row * load.box[1] for row in rows]


def _obstacle(load: TensorCopy, acquire: ChannelOp, loop: For, roles: Block) -> str | None:
    ring, inside = load.tile.buffer, list(walk(loop.body))
    others = [x for x in walk(roles) if not x.blocks and (not isinstance(x, TensorCopy) or x in inside)]
    if any(buffer.root is ring for buffer in written(stmt for stmt in others if stmt is not load)):
        return f"something else writes `{ring.name}`, so its zeros may not last"
    acquires = sum(isinstance(x, ChannelOp) and x.kind == "acquire" and x.channel is load.channel for x in inside)
    if acquires > 1 or any(isinstance(stmt, Jump) for stmt in inside):
        return "the loop does not fill exactly one stage in each iteration"
    return "a pair of blocks counts its bytes together" if acquire.channel.is_paired else None


def _doubt(load: TensorCopy, saved: int, loop: For, context: Context) -> str | None:
    assert load.channel is not None
    if not context.target.has(Feature.WGMMA):
        return f"it is not measured on {context.target}"
    if loop.extent.hi < LEAST_LAPS * load.channel.stages:
        return "the loop ends soon after its first lap"
    return "the last tile overhangs by little" if saved < LEAST_SAVING * load.nbytes else None
