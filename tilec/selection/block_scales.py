"""Gives a GEMM with block scales an instruction that applies them, or else has the threads apply them.

The threads write each value times its scale to a 16-bit tile, which holds that product exactly, and a plain GEMM
follows. They take a part of K at a time, since such a tile is up to four times as large as the operand.

>>> from tests.passes import show
>>> show("select_scalings", '''
... x, y = T.alloc_shared((64, 64), "float8_e5m2"), T.alloc_shared((64, 64), "float4_e2m1fn")
... scales = T.alloc_shared((64, 2), "float8_e8m0fnu")
... T.gemm(x, y, acc, transpose_B=True, clear_accum=True, scale_B=scales)
... ''')
- gemm acc = x @ y
+ parallel x_values[i, j] = bfloat16(x[i, j])
+ parallel loop that sets y_values
+ gemm acc = x_values @ y_values
"""

from __future__ import annotations

from dataclasses import replace

from tilec import dtypes as t
from tilec.frontend.codes import decode, half_of
from tilec.hardware.targets import Feature
from tilec.hardware.tcgen05 import WITNESSED_SCALINGS, Scaling
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import ZERO, Expr, Var, as_expr, cast, eq, op, reinterpret
from tilec.ir.scaled import SIDES, ScaledGemm
from tilec.ir.stmt import Block, For, Gemm, Stmt, parallel, replace_statements, store, walk
from tilec.selection.tcgen05 import Tcgen05Selector
from tilec.selection.tiled_scales import columns_obstacle, with_tiled_scales

PART = 64  # values along K, which make the widest swizzle's row in 16 bits
_HALVES = (t.float16, t.bfloat16)


def select_scalings(body: Block, context: Context) -> Block:
    has_mma, has_tcgen05 = context.target.has(Feature.MMA_SCALED), context.target.has(Feature.TCGEN05)
    if not any(isinstance(stmt, ScaledGemm) for stmt in walk(body)):
        return body
    # tcgen05 is selected later, so this rehearses that.
    rehearsal = Tcgen05Selector(body, replace(context.silent(), panels=dict(context.panels))) if has_tcgen05 else None
    changes: dict[Stmt, list[Stmt]] = {}
    for gemm, parents, threads in context.walk(body):
        if type(gemm) is Gemm and rehearsal:
            rehearsal.obstacle(gemm, gemm, threads)
        if not isinstance(gemm, ScaledGemm):
            continue
        found = _scaling_for(gemm) if has_mma or has_tcgen05 else f"{context.target} has no block-scaled instruction"
        chosen, obstacle = (gemm, found) if isinstance(found, str) else (replace(gemm, scaling=found), None)
        if not threads.are_whole():
            obstacle = obstacle or f"{threads} are not whole warps"
        if rehearsal and not obstacle and context.options.block_scales:
            obstacle = columns_obstacle(chosen, parents) or rehearsal.obstacle(chosen, gemm, threads)
        if not context.decide("block_scales", gemm.loc, "the tensor cores apply the scales", obstacle):
            is_avoidable = (has_mma or has_tcgen05) and context.options.block_scales and not isinstance(found, str)
            report = context.remarks.slow if is_avoidable else context.remarks.applied
            report(
                "dequantise", gemm.loc, "the threads widen the values to 16 bits" + f", since {obstacle}" * is_avoidable
            )
            changes[gemm] = _dequantised(gemm)
        elif rehearsal:
            block = next(block for block in (parents[-1].blocks if parents else [body]) if gemm in block)
            changes[gemm] = with_tiled_scales(chosen, block[: block.index(gemm)], context)
        else:
            changes[gemm] = [chosen]
    return replace_statements(body, changes)


def _scaling_for(gemm: ScaledGemm) -> Scaling | str:
    """A scale that covers several of the instruction's blocks is repeated, and an operand without any gets ones."""
    for scaling in WITNESSED_SCALINGS:
        if all(
            x.values.bits == scaling.bits
            and (x.scale is None or (x.scale == scaling.dtype and x.block % scaling.block == 0))
            for x in gemm.encodings
        ):
            return f"K = {gemm.depth} is no multiple of {scaling.depth}" if gemm.depth % scaling.depth else scaling
    return "no instruction multiplies {} by {}".format(*gemm.encodings)


def _dequantised(gemm: ScaledGemm) -> list[Stmt]:
    loc, depth = gemm.loc, gemm.depth
    dtype = next((x.values for x in gemm.encodings if x.values in _HALVES), t.bfloat16)
    in_parts = depth > PART and depth % PART == 0 and gemm.a.buffer.scope == gemm.b.buffer.scope == "shared"
    width, part = PART if in_parts else depth, Var.counter("part", depth // PART) if in_parts else ZERO
    steps: list[Stmt] = []

    def operand(side: int) -> Region:
        (given, k_is_last), rows = gemm.operand(side), gemm.mnk[side]
        order = 1 if k_is_last else -1
        if gemm.encodings[side].values is dtype:
            corner = given.at((0, part * width)[::order])
            return Region(given.buffer, corner.args, (*given.extents[:-2], *(rows, width)[::order]))
        tile = Buffer.new(f"{given.buffer.name}_values", (rows, width)[::order], dtype, "shared", loc)

        def element(at: tuple[Var, ...]) -> list[Stmt]:
            row, k = at[::order]
            return [store(tile[at], _value(gemm, side, row, part * width + k, dtype), loc)]

        steps.append(parallel(tile.extents, element, loc))
        return tile.whole()

    a, b = map(operand, SIDES)
    clear = op("and", gemm.clear, eq(part, 0))
    steps.append(Gemm(a, b, gemm.c, gemm.transpose_a, gemm.transpose_b, clear, gemm.policy, loc=loc))
    return [For(part, as_expr(depth // PART), tuple(steps), "unrolled", loc=loc)] if isinstance(part, Var) else steps


def _value(gemm: ScaledGemm, side: int, row: Expr, k: Expr, dtype: t.DType) -> Expr:
    (tile, k_is_last), encoding = gemm.operand(side), gemm.encodings[side]
    if encoding.values is t.float4_e2m1fn:
        value = cast(decode(half_of(tile.at((row, k // 2)), k), t.float4_e2m1fn), dtype)
    else:
        value = cast(tile.at((row, k) if k_is_last else (k, row)), dtype)
    if encoding.scale is None:
        return value
    code = gemm.scale_code(side, row, k)
    if encoding.scale is t.float8_e8m0fnu:
        return value * cast(decode(code, t.float8_e8m0fnu), dtype)
    unsigned = cast(op("and", cast(code, t.int32), 0x7F), t.uint8)  # as the instructions read it
    return value * cast(reinterpret(unsigned, encoding.scale), dtype)
