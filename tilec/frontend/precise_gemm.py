"""A product of float32 tiles to float32's precision, from three on TF32 tensor cores.

The tensor cores read `a` as its upper part, with 10 bits of fraction. With `a_low` for the rest,

    a @ b = upper(a) @ upper(b) + a_low @ upper(b) + upper(a) @ b_low

but for a term that is 2^-22 as large. They also truncate their running sum, an error that would grow with K. So the
three products start from zero, smallest first, and their sum joins the accumulator by an addition that rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilec.dtypes import float32, uint32
from tilec.frontend.builder import current
from tilec.hardware.mma import TF32_BITS
from tilec.ir.buffer import Region
from tilec.ir.expr import FALSE, TRUE, Expr, cast, op, reinterpret, select
from tilec.ir.stmt import Gemm, Stmt, parallel, store

_HALF_A_UNIT = 0x1000  # of TF32's last place


def _low_part(operand: Region, gemm: Gemm) -> Region:
    """What the tensor cores leave out of an operand, rounded to what they will read of that."""
    builder = current()
    low = builder.allocate(f"{operand.buffer.name}_low", operand.extents[-2:], float32, operand.buffer.scope)

    def element(at: Sequence[Expr]) -> list[Stmt]:
        value = cast(operand.at(at), float32)
        rest = op("ieee_sub", value, reinterpret(op("and", reinterpret(value, uint32), TF32_BITS), float32), mode="rn")
        return [store(low[at], reinterpret(reinterpret(rest, uint32) + _HALF_A_UNIT, float32), gemm.loc)]

    builder.emit(parallel(low.extents, element, gemm.loc))
    return low.whole()


def emit_in_three_products(gemm: Gemm) -> None:
    builder, loc = current(), gemm.loc
    a_low, b_low = _low_part(gemm.a, gemm), _low_part(gemm.b, gemm)
    part = builder.allocate(f"{gemm.c.buffer.name}_part", gemm.c.extents[-2:], float32, "fragment")
    term = replace(gemm, c=part.whole(), clear=FALSE, is_compensated=True)

    def drop_nan(at: Sequence[Expr]) -> list[Stmt]:
        """An infinite operand makes NaN of the small products. The large one then has the right result."""
        return [store(part[at], select(op("isfinite", part[at]), part[at], 0), loc)]

    def accumulate(at: Sequence[Expr]) -> list[Stmt]:
        total = gemm.c.at(at)
        return [store(total, select(gemm.clear, part[at], cast(total, float32) + part[at]), loc)]

    builder.emit(
        replace(term, a=a_low, clear=TRUE),
        replace(term, b=b_low),
        parallel(part.extents, drop_nan, loc),
        term,
        parallel(part.extents, accumulate, loc),
    )
