"""The loops that bring an 8- or 32-bit operand whose K is not contiguous to the order in which wgmma reads it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilec.analysis.moves import Move, move_of
from tilec.errors import Loc
from tilec.hardware.mma import TRANSPOSED_BYTES
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr
from tilec.ir.stmt import Parallel, Stmt, parallel, reads_of, store
from tilec.layout.fragment import Digit, FragmentLayout, coalesced
from tilec.layout.shared import CHUNK


def transposing_loops(
    source: Region, target: Buffer, k_at: Callable[[Expr], Expr], threads: int, loc: Loc
) -> list[Stmt]:
    """Sets `target[n, p]` to `source[k_at(p), n]`.

    Bytes pass through registers, by ldmatrix and stmatrix. Words are read along N, and stored four at a time.
    """
    shape = source.extents[-2:]

    def loop(layout: FragmentLayout, step: Callable[[Expr, Expr], Stmt]) -> Stmt:
        plain = parallel(shape, lambda at: [step(*at)], loc)
        return Parallel(plain.vars, plain.extents, plain.body, layout, loc=loc)

    if source.buffer.dtype.bytes > 1:
        words = _repeated(FragmentLayout.of((4, 1), [], [(4, 0, 1)]), shape, threads)
        return [loop(words, lambda p, n: store(target[n, p], source.at((k_at(p), n)), loc))]
    layout = _repeated(TRANSPOSED_BYTES, shape, threads)
    held = Buffer.new(f"{source.buffer.name}_held", shape, target.dtype, "fragment", loc)
    return [
        loop(layout, lambda p, n: store(held[p, n], source.at((k_at(p), n)), loc)),
        loop(layout, lambda p, n: store(target[n, p], held[p, n], loc)),
    ]


def permuting_loops(source: Buffer, target: Buffer, k_at: Callable[[Expr], Expr], threads: int, loc: Loc) -> list[Stmt]:
    """Sets the bytes `target[n, p]` to `source[n, k_at(p)]`. Each stays within its chunk, and so in one thread."""
    held = Buffer.new(f"{source.name}_held", source.shape, source.dtype, "fragment", loc)
    load = parallel(source.shape, lambda at: [store(held[at], source[at], loc)], loc)
    permute = parallel(source.shape, lambda at: [store(target[at], held[at[0], k_at(at[1])], loc)], loc)
    return [replace(loop, layout=coalesced(source.extents, threads, CHUNK)) for loop in (load, permute)]


def _repeated(unit: FragmentLayout, shape: tuple[int, ...], threads: int) -> FragmentLayout:
    """Covers a shape with copies of a small layout."""
    counts = [extent // side for extent, side in zip(shape, unit.shape, strict=True)]
    copies = coalesced(counts, threads // unit.threads)

    def scaled(digits: tuple[Digit, ...]) -> list[Digit]:
        return [digit._replace(step=digit.step * unit.shape[digit.dim]) for digit in digits]

    thread = [*unit.thread_digits, *scaled(copies.thread_digits)]
    return FragmentLayout.of(shape, thread, [*unit.register_digits, *scaled(copies.register_digits)])


def transposing_load(loop: Stmt, context: Context) -> Move | None:
    """The move of a loop that fills a fragment with bytes of a shared tile, if the transposing ldmatrix can do that.

    The fragment must consist of copies of `TRANSPOSED_BYTES`, each from aligned 16 bytes of any 32 rows.
    """
    if not isinstance(loop, Parallel) or len(loop.vars) != 2 or (move := move_of(loop.body)) is None:
        return None
    tile, layout = move.src.buffer, context.fragments.get(move.dst.buffer)
    if tile.scope != "shared" or tile.dtype.bytes != 1 or tile.base is not None or len(move.src.args) < 2:
        return None
    if layout is None or move.condition != TRUE or move.dst.args != loop.vars or layout.shape != loop.shape:
        return None
    row, column = loop.vars
    *outer, last = move.src.args
    corner = last - column
    if row in corner.variables or any(column in index.variables for index in (*outer, corner)):
        return None
    if any(access.buffer.shape for index in move.src.args for access in reads_of(index)):
        return None
    is_aligned = context.multiple(corner) % CHUNK == 0 and context.row_run(tile) == CHUNK
    return move if is_aligned and _is_made_of_transposed_bytes(layout) else None


def _is_made_of_transposed_bytes(layout: FragmentLayout) -> bool:
    unit = TRANSPOSED_BYTES
    if layout.threads % WARP or layout.registers % unit.registers or layout.overhangs:
        return False
    copies = layout.elements.reshape(layout.threads // WARP, WARP, -1, unit.registers, 2)
    corners = copies[:, :1, :, :1]
    return not np.any(corners[..., 1] % CHUNK) and bool(np.all(copies - corners == unit.elements[:, None]))
