"""The instructions that one thread issues for a GEMM."""

from __future__ import annotations

from tilec import dtypes as t
from tilec.backends.calls import run
from tilec.backends.descriptors import bind_descriptor
from tilec.backends.state import unrolled
from tilec.backends.tcgen05 import instructions
from tilec.backends.tcgen05.memory import address_of
from tilec.backends.tcgen05.scales import copy_scales, first_scale
from tilec.hardware.tcgen05 import SCALE_BYTE_BITS, SCALE_COLUMNS, SCALED_ROWS, SCALES_IN_CELL, Form, scale_columns
from tilec.ir.context import Context
from tilec.ir.expr import Expr, cast, const, lt, negate, op
from tilec.ir.scaled import ScaledGemm
from tilec.ir.stmt import Block, Gemm
from tilec.ir.tmem import TmemGemm


def products(gemm: Gemm, form: Form, context: Context, part: Expr | None = None) -> tuple[Block, Block]:
    """The descriptors' bindings, and the instructions; for all rows, or for one instruction's `part` of them."""
    loc, (m, n, k) = gemm.loc, gemm.mnk
    setup, b_at = bind_descriptor(gemm.b, gemm.transpose_b, 0, context, loc, "tcgen05")
    if not form.a_in_tmem:
        a_setup, a_at = bind_descriptor(gemm.a, not gemm.transpose_a, 0, context, loc, "tcgen05")
        setup = a_setup + setup

    def multiply(step: Expr, i: Expr, j: Expr) -> Block:
        row, column, depth = i * form.rows, j * form.n, step * form.k
        a = address_of(gemm.a.at((row, depth)), context) if form.a_in_tmem else a_at(row, depth)
        operands = address_of(gemm.c.at((row, column)), context), a, b_at(column, depth)
        accumulates = op("or", negate(gemm.clear), lt(0, step))
        descriptor: Expr = const(form.descriptor, t.uint32)
        addresses = []
        for side, across in enumerate((row, column) if form.scaling else ()):
            address, byte = _first_scale(gemm, side, across, step, context)
            descriptor = op("or", descriptor, op("shl", cast(byte, t.uint32), SCALE_BYTE_BITS[side]))
            addresses.append(address)
        return (run(instructions.multiply(form)(*operands, descriptor, accumulates, *addresses), loc),)

    def one_step(step: Expr) -> Block:
        def one_row(i: Expr) -> Block:
            return unrolled("n", n // form.n, lambda j: multiply(step, i, j), loc)

        return unrolled("m", m // form.rows, one_row, loc) if part is None else one_row(part)

    copies = copy_scales(gemm, form.blocks, context) if isinstance(gemm, ScaledGemm) else ()
    return tuple(setup), (*copies, *unrolled("k", k // form.k, one_step, loc))


def _first_scale(gemm: Gemm, side: int, across: Expr, step: Expr, context: Context) -> tuple[Expr, Expr]:
    """Its address and its byte. Scales past a cell's last byte lie in the next columns, as far as there are any."""
    if isinstance(gemm, ScaledGemm):
        return first_scale(gemm, side, across, step, context)
    assert isinstance(gemm, TmemGemm) and gemm.scaling is not None
    scales, granularity, pitch = gemm.scales[side], gemm.granularities[side], scale_columns(gemm.mnk[side])
    number = (gemm.k_start % (SCALES_IN_CELL * granularity) + step * gemm.scaling.depth) // granularity
    column = number // SCALES_IN_CELL % (scales.extents[-1] // pitch) * pitch + across // SCALED_ROWS * SCALE_COLUMNS
    return address_of(scales.at((column,)), context), number % SCALES_IN_CELL
