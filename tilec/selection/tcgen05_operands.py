"""Keeps a GEMM on tcgen05 when a 32-bit operand in shared memory does not have K as its last dimension.

The hardware transposes such a tile only in a swizzle of 32-byte chunks (`wide_chunks`), which no other compiler's
kernel confirms. So by default the threads transpose it into a second tile (`transpose_tiles`).

>>> from tests.passes import show
>>> show("transpose_wide_operands", '''
... x, y = T.alloc_shared((64, 32), "float32"), T.alloc_shared((32, 64), "float32")
... T.gemm(x, y, acc, clear_accum=True)
... ''', target="sm_100a")
- gemm acc = x @ y
+ parallel y_transposed[j, i] = y[i, j]
+ gemm acc = x @ y_transposed
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.versions import bytes_with_rings
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.stmt import Block, Gemm, Stmt, replace_statements, walk
from tilec.selection.panels import shared_operands
from tilec.selection.tcgen05 import Tcgen05Selector, wide_chunk_layout
from tilec.selection.transposes import transposing_loops

_UNCONFIRMED = "no other compiler's kernel confirms this swizzle; wide_chunks=True takes it"


def transpose_wide_operands(body: Block, context: Context) -> Block:
    gemms = [
        (stmt, threads)
        for stmt, _, threads in context.walk(body)
        if type(stmt) is Gemm and not (stmt.by_hand or stmt.metadata) and _across_k(stmt)
    ]
    if not gemms or not context.target.has(Feature.TCGEN05):
        return body
    selector, room = Tcgen05Selector(body, context), context.target.shared_bytes - bytes_with_rings(body)
    changes: dict[Stmt, list[Stmt]] = {}
    for gemm, threads in gemms:
        seconds = {region: _second_tile(region, gemm) for region in _across_k(gemm)}
        new = gemm
        if gemm.transpose_a and gemm.a in seconds:
            new = replace(new, a=seconds[gemm.a].whole(), transpose_a=False)
        if not gemm.transpose_b and gemm.b in seconds:
            new = replace(new, b=seconds[gemm.b].whole(), transpose_b=True)
        if selector.refusal(new, gemm, threads) or _takes_wide_chunks(gemm, body, context):
            continue
        names = " and ".join(f"`{region.buffer.name}`" for region in seconds)
        nbytes = sum(tile.size * tile.dtype.bytes for tile in seconds.values())
        obstacle = f"no shared memory is left for a transposed copy of {names}" if nbytes > room else None
        benefit = f"the threads transpose {names} into a second tile, which tcgen05 can read"
        if context.decide("transpose_tiles", gemm.loc, benefit, obstacle):
            room -= nbytes
            loops = (transposing_loops(*pair, lambda k: k, threads.size, gemm.loc) for pair in seconds.items())
            changes[gemm] = [*(loop for steps in loops for loop in steps), new]
    return replace_statements(body, changes)


def _across_k(gemm: Gemm) -> list[Region]:
    return [region for region, k_major in shared_operands(gemm) if not k_major and region.buffer.dtype.bits == 32]


def _second_tile(operand: Region, gemm: Gemm) -> Buffer:
    tile = operand.buffer
    return Buffer.new(f"{tile.name}_transposed", operand.extents[:-3:-1], tile.dtype, "shared", gemm.loc)


def _takes_wide_chunks(gemm: Gemm, body: Block, context: Context) -> bool:
    """Gives the tiles that swizzle, if the decision is taken."""
    layouts = {region.buffer: wide_chunk_layout(region.buffer, context) for region in _across_k(gemm)}
    obstacle = next((f"for `{tile.name}`, {why}" for tile, why in layouts.items() if isinstance(why, str)), None)
    operands = (operand for stmt in walk(body) if isinstance(stmt, Gemm) for operand in shared_operands(stmt))
    if both_ways := next((region.buffer for region, k_major in operands if k_major and region.buffer in layouts), None):
        obstacle = f"a GEMM also reads `{both_ways.name}` with K last"
    benefit = "tcgen05 transposes the 32-bit operand itself, from a swizzle of 32-byte chunks"
    if not context.decide("wide_chunks", gemm.loc, benefit, obstacle, _UNCONFIRMED):
        return False
    for tile, layout in layouts.items():
        assert not isinstance(layout, str)
        context.tiles[tile] = layout
        context.note_layout(tile, gemm.loc, "tcgen05 transposes 32-bit elements from no other layout")
    return True
