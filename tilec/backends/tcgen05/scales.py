"""Copies block scales to tensor memory, and finds them there. The MMAs that a thread issues next see its copies."""

from __future__ import annotations

from tilec.backends import descriptors
from tilec.backends.calls import engine_pointer, run
from tilec.backends.tcgen05 import instructions
from tilec.backends.tcgen05.memory import address_of
from tilec.errors import Loc
from tilec.hardware.tcgen05 import SCALE_ATOM, SCALE_COLUMNS, SCALED_ROWS, SCALES_IN_CELL, scale_columns
from tilec.ir.buffer import unflatten
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, as_expr
from tilec.ir.scaled import LEFT, SIDES, ScaledGemm
from tilec.ir.stmt import Block, Stmt
from tilec.layout.shared import CHUNK, LINE


def copy_atom(first: Load, offset: Expr, address: Expr, blocks: int, loc: Loc) -> Stmt:
    """The source lies `offset` bytes after `first`: 32 rows of 16 bytes, without a swizzle."""
    source = descriptors.descriptor(engine_pointer(first), CHUNK, CHUNK, LINE, "tcgen05")
    return run(instructions.copy_scales(blocks)(address, descriptors.moved(source, offset)), loc)


def copy_scales(gemm: ScaledGemm, blocks: int, context: Context) -> Block:
    copies = []
    for side in SIDES:
        scales, layout = gemm.scale_tile(side), context.tiles[gemm.scale_tile(side).buffer]
        for row in range(0, gemm.mnk[side], SCALED_ROWS):
            for word in range(gemm.scale_words):
                position = (row // SCALED_ROWS * gemm.scale_words + word) * SCALE_ATOM
                first, corner = scales.at(()), scales.at(unflatten(as_expr(position), scales.extents))
                offset = as_expr(layout.offset(corner.args) - layout.offset(first.args))
                copies.append(copy_atom(first, offset, _address(gemm, side, row, word, context), blocks, gemm.loc))
    return tuple(copies)


def first_scale(gemm: ScaledGemm, side: int, row: Expr, step: Expr, context: Context) -> tuple[Expr, Expr]:
    """Its address and its byte, for the instruction at this row of the operand and this step of K."""
    assert gemm.scaling is not None
    number = step * gemm.scaling.count
    return _address(gemm, side, row, number // SCALES_IN_CELL, context), number % SCALES_IN_CELL


def _address(gemm: ScaledGemm, side: int, row: Expr | int, word: Expr | int, context: Context) -> Expr:
    """A's columns come first. Those of one word lie together, as an instruction of 256 columns needs them."""
    assert gemm.columns is not None
    first = 0 if side == LEFT else gemm.scale_words * scale_columns(gemm.mnk[LEFT])
    column = first + word * scale_columns(gemm.mnk[side]) + row // SCALED_ROWS * SCALE_COLUMNS
    return address_of(gemm.columns.at((column,)), context)
