"""Brings the scales of a GEMM into the form in which tcgen05.cp copies them to tensor memory.

Nothing promises that such a copy waits for the MMAs before it, which may still read those columns. So a GEMM's columns
follow a tile of scales that is filled anew for each of its runs: whatever lets a stage of that tile be overwritten has
also waited for the MMAs that read the same stage of the columns.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec import dtypes as t
from tilec.hardware import tmem
from tilec.hardware.tcgen05 import SCALE_ATOM, SCALE_COLUMNS, SCALED_ROWS, SCALES_IN_CELL, scale_columns
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Var, op
from tilec.ir.scaled import LEFT, SIDES, Encoding, ScaledGemm, ScaleHome
from tilec.ir.stmt import Block, For, Parallel, Stmt, parallel, store, written
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import LANES, QUARTER
from tilec.math import cdiv


def columns_obstacle(gemm: ScaledGemm, parents: tuple[Stmt, ...]) -> str | None:
    m, n, _ = gemm.mnk
    if m % SCALED_ROWS:
        return f"block-scaled tcgen05 takes rows by {SCALED_ROWS}, and here are {m}"
    stages = next((loop.stages for loop in reversed(parents) if isinstance(loop, For) and loop.stages), 1)
    if (total := tmem.aligned(m // LANES * n) + stages * _columns(gemm)) > tmem.COLUMNS:
        return f"the sums and {stages} stages of scales need {total} columns of tensor memory, which has {tmem.COLUMNS}"
    return None


def _columns(gemm: ScaledGemm) -> int:
    return gemm.scale_words * sum(map(scale_columns, gemm.mnk[:2]))


def with_tiled_scales(gemm: ScaledGemm, earlier: Block, context: Context) -> list[Stmt]:
    """`earlier` are the statements before it in its own block."""
    assert gemm.scaling is not None
    filled = written(stmt for stmt in earlier if isinstance(stmt, Parallel))
    reasons = [_why_rearranged(gemm, side, context) for side in SIDES]
    fresh = [side for side in SIDES if reasons[side] or gemm.scale_tile(side).buffer in filled]
    if not fresh:
        fresh, reasons[LEFT] = [LEFT], "neither tile of scales is filled anew for each run of this GEMM"
    loops: list[Stmt] = []
    scales, encodings = list(gemm.scales), list(gemm.encodings)
    for side, reason in enumerate(reasons):
        if reason:
            context.remarks.slow(
                "block_scales", gemm.loc, f"the MMAs wait while the threads rearrange scales: {reason}"
            )
            tile, loop = _rearranged(gemm, side)
            loops.append(loop)
            scales[side] = tile.whole()
            encodings[side] = Encoding(
                encodings[side].values, t.lookup(gemm.scaling.dtype) or t.float8_e8m0fnu, gemm.scaling.block, True
            )
    gemm = replace(gemm, scales=(scales[0], scales[1]), encodings=(encodings[0], encodings[1]))
    for side in SIDES:
        tile = gemm.scale_tile(side).buffer
        context.tiles[tile] = SharedLayout(tile.extents, 1)
        context.note_layout(tile, gemm.loc, "tcgen05 copies these scales as they lie")
    columns = Buffer.new(f"{gemm.c.buffer.name}_scales", (LANES, _columns(gemm)), t.uint32, "tmem", gemm.loc)
    return [*loops, replace(gemm, home=ScaleHome(columns, fresh[0]))]


def _why_rearranged(gemm: ScaledGemm, side: int, context: Context) -> str | None:
    scales, encoding = gemm.scales[side], gemm.encodings[side]
    assert gemm.scaling is not None
    if scales is None:
        return f"{'AB'[side]} has none, so it needs ones"
    tile = scales.buffer
    if not encoding.is_tiled:
        return f"`{tile.name}` holds them by rows; see T.tiled_scales"
    if encoding.block != gemm.scaling.block:
        return (
            f"`{tile.name}` has one for each {encoding.block} values, and the instruction for each {gemm.scaling.block}"
        )
    if tile in context.tiles and not context.tiles[tile].is_row_major:
        return f"`{tile.name}` is not row-major"
    cut = [dim for dim, (n, full) in enumerate(zip(scales.extents, tile.extents, strict=True)) if n != full]
    if cut and math.prod(tile.extents[cut[-1] + 1 :]) % SCALE_ATOM:
        return f"this slice of `{tile.name}` may cut through a run of {SCALE_ATOM} bytes"
    return None


def _rearranged(gemm: ScaledGemm, side: int) -> tuple[Buffer, Parallel]:
    """Its last row and scale are repeated to fill whole atoms."""
    scaling, source, rows = gemm.scaling, gemm.scales[side], gemm.mnk[side]
    assert scaling is not None
    shape = cdiv(rows, SCALED_ROWS), gemm.scale_words, QUARTER, SCALE_COLUMNS, SCALES_IN_CELL
    tile = Buffer.new(f"{source.buffer.name}_tiled" if source else "ones", shape, t.uint8, "shared", gemm.loc)

    def element(at: tuple[Var, ...]) -> list[Stmt]:
        atom, word, lane, column, byte = at
        row = op("min", atom * SCALED_ROWS + column * QUARTER + lane, rows - 1)
        k = op("min", (word * SCALES_IN_CELL + byte) * scaling.block, gemm.depth - scaling.block)
        return [store(tile[at], gemm.scale_code(side, row, k), gemm.loc)]

    return tile, parallel(shape, element, gemm.loc)
