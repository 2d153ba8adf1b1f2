"""Expands a scan into loops over shared memory: along each piece of a line, across the pieces, and back.

>>> from tests.passes import show
>>> show("expand_scans", '''
... x = T.alloc_shared((4,), "int32")
... T.cumsum(x)
... ''')
- Scan('sum', x, x, 0)
+ parallel x_scan[i] = x[i]
+ parallel loop that sets x_scan
+ parallel for step in range(1): x_carry[step + 1] = x_scan[step * 3 + 2]
+ parallel x[i] = x_carry[i // 3] + x_scan[i] if 0 < i // 3 else x_scan[i]
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, lt, select
from tilec.ir.stmt import Block, For, Scan, Stmt, copy, guarded, parallel, squeezed, store, transform
from tilec.math import cdiv
from tilec.passes.reductions import combine, working_type


def expand_scans(body: Block, context: Context) -> Block:
    return transform(body, lambda stmt: _expanded(stmt, context.kernel.threads) if isinstance(stmt, Scan) else [stmt])


def _expanded(scan: Scan, threads: int) -> list[Stmt]:
    loc, dim, shape = scan.loc, scan.dim, scan.src.extents
    length, lines = shape[dim], shape[:dim] + shape[dim + 1 :]
    # An odd piece keeps neighbouring threads on different banks.
    piece = min(length, max(math.isqrt(length), cdiv(length * math.prod(lines), threads)) | 1)
    pieces = cdiv(length, piece)
    work = Buffer.new(f"{scan.src.buffer.name}_scan", shape, working_type(scan.dst.buffer.dtype), "shared", loc)
    carry = Buffer.new(f"{scan.src.buffer.name}_carry", (*lines, pieces), work.dtype, "shared", loc)

    def at(line: Sequence[Expr], position: Expr) -> Load:
        return work[(*line[:dim], length - 1 - position if scan.reverse else position, *line[dim:])]

    def along_piece(indices: tuple[Var, ...]) -> list[Stmt]:
        line, step = indices[:-1], Var.counter("step", piece - 1)
        position = indices[-1] * piece + step + 1
        update = store(at(line, position), combine(scan.kind, at(line, position - 1), at(line, position)), loc)
        return [For(step, as_expr(piece - 1), guarded(lt(position, length), [update], loc), loc=loc)]

    def across_pieces(line: tuple[Var, ...]) -> list[Stmt]:
        step = Var.counter("step", pieces - 1)
        last = at(line, step * piece + piece - 1)
        total = select(lt(0, step), combine(scan.kind, carry[(*line, step)], last), last)
        return [For(step, as_expr(pieces - 1), (store(carry[(*line, step + 1)], total, loc),), loc=loc)]

    def finish(indices: tuple[Var, ...]) -> list[Stmt]:
        value: Expr = work[indices]
        if pieces > 1:
            number = (length - 1 - indices[dim] if scan.reverse else indices[dim]) // piece
            before = carry[(*indices[:dim], *indices[dim + 1 :], number)]
            value = select(lt(0, number), combine(scan.kind, before, value), value)
        place = squeezed(scan.dst, [index for index, n in zip(indices, shape, strict=True) if n != 1])
        return [store(place, cast(value, place.dtype), loc)]

    return [
        copy(scan.src, work.whole(), loc),
        *([parallel((*lines, pieces), along_piece, loc)] if piece > 1 else []),
        *([parallel(lines, across_pieces, loc)] if pieces > 1 else []),
        parallel(shape, finish, loc),
    ]
