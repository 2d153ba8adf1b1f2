"""Gives each block-scaled tcgen05 GEMM its columns for scales, with a stage for each of the tile that they follow."""

from __future__ import annotations

from dataclasses import replace

from tilec.inference.operands import PRESCRIBED
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import ZERO, as_expr
from tilec.ir.scaled import ScaledGemm, ScaleHome
from tilec.ir.stmt import Block, Stmt, replace_statements, walk
from tilec.layout.tmem import CELL, TmemLayout


def place_scale_columns(body: Block, context: Context) -> Block:
    rings: dict[ScaleHome, Buffer] = {}  # software pipelining writes a GEMM out more than once
    changes: dict[Stmt, list[Stmt]] = {}
    for gemm in walk(body):
        if not isinstance(gemm, ScaledGemm) or (home := gemm.home) is None:
            continue
        followed = gemm.scale_tile(home.follows)
        stages = context.tiles[followed.buffer].stages
        if home not in rings:
            rings[home] = ring = replace(home.columns, shape=(as_expr(stages or 1), *home.columns.shape))
            context.tmem[ring] = TmemLayout(ring.extents, CELL)
            context.note_layout(ring, gemm.loc, PRESCRIBED)
        corner = followed.start[0] if stages else ZERO, ZERO, ZERO
        changes[gemm] = [replace(gemm, columns=Region(rings[home], corner, (1, *home.columns.extents)))]
    return replace_statements(body, changes) if changes else body
