"""Makes a cluster of blocks out of each block, and gives each a part of the main loop.

All store their sums to scratch memory, and meet at the cluster's barrier. Each then adds up a band of rows, in the
order of the parts, and runs the epilogue on it. So every run gives the same bits. Where the epilogue mixes rows, the
first block takes them all.

>>> from tests.passes import outline
>>> outline('''
... T.clear(acc)
... for k in T.serial(64):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, acc)
... T.copy(acc, C[0, 0])
... ''', split_k=True)
bx = 0
part = block
parallel acc[i, j] = 0.0
for step in range(8):
  k = part * 8 + step
  parallel a[i, j] = A[k * 64 + i, j]
  gemm acc += a @ a
parallel acc_parts[block_z + block_y + bx, part, i // 8, j // 8, i % 8, j % 8] = acc[i, j]
ClusterBarrier('sync', joins_parts=True)
parallel loop that sets acc_band
parallel C[part * 8 + i, j] = acc_band[i, j]
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilec.analysis.liveness import is_set_afresh
from tilec.analysis.moves import is_zero_bits, only_store
from tilec.dtypes import float32, int32
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import ClusterBarrier
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, ceildiv, eq, lt, op, select
from tilec.ir.program import Kernel
from tilec.ir.stmt import (
    Block,
    Let,
    Parallel,
    Stmt,
    cleared,
    guarded,
    parallel,
    read,
    rebound,
    store,
    substitute,
    touched,
    written,
)
from tilec.passes.splitting.bands import banded_tiles, in_bands
from tilec.passes.splitting.reductions import Reduction

SQUARE = 8  # rows and columns of an accumulator, of which each lane of a warp holds two elements
_Stored = Callable[[Buffer, Expr | int, Sequence[Expr]], Load]  # an element of a result, as a part has left it


def in_parts(reduction: Reduction, parts: int, context: Context) -> Kernel:
    kernel, loop, loc = context.kernel, reduction.loop, reduction.loop.loc
    (x, y, z), (width, height, depth) = kernel.block, kernel.grid
    block, part = Var.counter("block", width * parts), Var.counter("part", parts)
    indices = Let(x, cast(block // parts, x.dtype), loc=loc), Let(part, cast(block % parts, int32), loc=loc)

    length = ceildiv(loop.extent, parts)
    own_steps = length if loop.extent.multiple % parts == 0 else op("min", length, loop.extent - part * length)
    step = Var.counter("step", own_steps)
    body = Let(loop.var, cast(part * length + step, loop.var.dtype), loc=loc), *loop.body
    start = _first_peak(reduction)
    start += tuple(cleared(total, loc) for total in reduction.sums if not _is_zero(total, (*reduction.before, *start)))

    stored = _scratch(reduction, parts, context)

    def put(result: Buffer) -> Stmt:
        plain = parallel(result.shape, lambda at: [store(stored(result, part, at), result[at], loc)], loc)
        return replace(plain, allow_tma=False)  # the barrier would have to wait for TMA

    finish = (*_joins(reduction, parts, stored), *reduction.after)
    tiles = banded_tiles(reduction.results, reduction.after, context)
    return replace(
        kernel,
        grid=(width * parts, height, depth),
        block=(block, y, z),
        parts=parts,
        body=(
            *indices,
            *reduction.before,
            *(guarded(lt(0, part), start, loc) if start else ()),
            replace(loop, var=step, extent=own_steps, body=body),
            *map(put, reduction.results),
            ClusterBarrier("sync", joins_parts=True, loc=loc),
            *(in_bands(finish, tiles, part, parts) if tiles else guarded(eq(part, 0), finish, loc)),
        ),
    )


def _first_peak(reduction: Reduction) -> Block:
    """Every part starts from the peak of the loop's first iteration.

    A program may count on that one being finite. A part that began with masked keys alone would otherwise make NaN.
    """
    if reduction.softmax is None:
        return ()
    loop, needed, kept = reduction.loop, {reduction.softmax.peak}, list[Stmt]()
    for stmt in reversed(loop.body):
        if isinstance(stmt, Let) or not needed.isdisjoint(written([stmt])):
            kept.append(stmt)
            needed = {x for x in needed if not is_set_afresh(x, (stmt,))} | read([stmt])
    first = substitute(rebound(tuple(reversed(kept))), {loop.var: cast(0, loop.var.dtype)})
    return guarded(lt(0, loop.extent), first, loop.loc)


def _is_zero(total: Buffer, before: Block) -> bool:
    last = next(stmt for stmt in reversed(before) if total in touched([stmt]))
    stmt = only_store(last.body) if isinstance(last, Parallel) and is_set_afresh(total, (last,)) else None
    return stmt is not None and is_zero_bits(stmt.value)


def _scratch(reduction: Reduction, parts: int, context: Context) -> _Stored:
    """A matrix is stored in squares, so that what a warp moves at once lies together."""
    (x, y, z), (width, height, depth) = context.kernel.block, context.kernel.grid

    def has_squares(result: Buffer) -> bool:
        return len(result.shape) == 2 and not any(extent % SQUARE for extent in result.extents)

    def allocated(result: Buffer) -> Buffer:
        own = (*(n // SQUARE for n in result.extents), SQUARE, SQUARE) if has_squares(result) else result.extents
        shape = width * height * depth, *map(as_expr, (parts, *own))
        return Buffer.new(f"{result.name}_parts", shape, result.dtype, "global", reduction.loop.loc)

    scratch = {result: allocated(result) for result in reduction.results}
    context.scratch += scratch.values()

    def stored(result: Buffer, part: Expr | int, at: Sequence[Expr]) -> Load:
        place = (*(index // SQUARE for index in at), *(index % SQUARE for index in at)) if has_squares(result) else at
        return scratch[result][(z * height + y) * width + x, part, *place]

    return stored


def _joins(reduction: Reduction, parts: int, stored: _Stored) -> Iterator[Stmt]:
    """Sets each result to what the whole loop would have left in it."""
    softmax, loc = reduction.softmax, reduction.loop.loc

    def share(total: Buffer, part: int, at: Sequence[Expr]) -> Expr:
        value = stored(total, part, at)
        if softmax is None or total not in softmax.factors:
            return value
        own, peak = (cast(x, float32) for x in (stored(softmax.peak, part, at[:1]), softmax.peak[at[:1]]))
        return cast(value, float32) * select(eq(own, peak), 1.0, op("exp2", (own - peak) * softmax.factors[total]))

    def joined(result: Buffer, at: Sequence[Expr]) -> list[Stmt]:
        join = functools.partial(op, "max") if softmax and result is softmax.peak else operator.add
        return [store(result[at], functools.reduce(join, (share(result, n, at) for n in range(parts))), loc)]

    return (parallel(result.shape, functools.partial(joined, result), loc) for result in reduction.results)
