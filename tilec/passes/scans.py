"""Brings every scan to one form: in place on a fresh fragment, whose layout inference is then free to choose.

>>> from tests.passes import show
>>> show("normalise_scans", '''
... x = T.alloc_shared((4,), "int32")
... T.cumsum(x)
... ''')
- Scan('sum', x, x, 0)
+ parallel x_scan[i] = x[i]
+ Scan('sum', x_scan, x_scan, 0)
+ parallel x[i] = x_scan[i]
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import Load, Var, as_expr, eq, lt, select
from tilec.ir.stmt import Block, For, Let, Scan, Stmt, copy, guarded, parallel, squeezed, store, transform
from tilec.math import cdiv
from tilec.passes.reductions import combine, working_type

MOST_REGISTERS = 32  # a thread; a larger tile of shared memory is scanned slab by slab


def normalise_scans(body: Block, context: Context) -> Block:
    return transform(body, lambda stmt: _normalised(stmt, context.kernel.threads) if isinstance(stmt, Scan) else [stmt])


def _normalised(scan: Scan, threads: int) -> list[Stmt]:
    src, dst, shape, loc = scan.src, scan.dst, scan.src.extents, scan.loc
    dtype = working_type(dst.buffer.dtype)
    cut = max(range(len(shape)), key=lambda dim: (shape[dim], dim != scan.dim))
    slabs = _slabs(scan, shape[cut], threads)
    thickness = shape[cut] // slabs
    slab_shape = (*shape[:cut], thickness, *shape[cut + 1 :])
    work = Buffer.new(f"{src.buffer.name}_scan", slab_shape, dtype, "fragment", loc)
    in_place = replace(scan, src=work.whole(), dst=work.whole())
    if slabs == 1:
        return [copy(src, work.whole(), loc), in_place, copy(work.whole(), dst, loc)]

    slab = Var.counter("slab", slabs)
    start = (slabs - 1 - slab if scan.reverse else slab) * thickness
    # Where the cuts go across the lines, each slab goes on from the last values of the one before.
    carry = Buffer.new(f"{src.buffer.name}_carry", (2, *shape[:cut], *shape[cut + 1 :]), dtype, "shared", loc)

    def element(region: Region, at: tuple[Var, ...]) -> Load:
        indices = [index + start if dim == cut else index for dim, index in enumerate(at)]
        return squeezed(region, [index for index, extent in zip(indices, shape, strict=True) if extent != 1])

    def finish(at: tuple[Var, ...]) -> list[Stmt]:
        if cut != scan.dim:
            return [store(element(dst, at), work[at], loc)]
        line, value = at[:cut] + at[cut + 1 :], Var("value", dtype)
        total = select(lt(0, slab), combine(scan.kind, carry[(slab % 2, *line)], work[at]), work[at])
        is_last = eq(at[cut], 0 if scan.reverse else thickness - 1)
        keep = guarded(is_last, [store(carry[((slab + 1) % 2, *line)], value, loc)], loc)
        return [Let(value, total, loc=loc), store(element(dst, at), value, loc), *keep]

    load = parallel(slab_shape, lambda at: [store(work[at], element(src, at), loc)], loc)
    return [For(slab, as_expr(slabs), (load, in_place, parallel(slab_shape, finish, loc)), unroll_factor=1, loc=loc)]


def _slabs(scan: Scan, extent: int, threads: int) -> int:
    """The fewest equal slabs that fit the registers. A result that is shifted against its source must come at once."""
    src, dst = scan.src, scan.dst
    if "fragment" in (src.buffer.scope, dst.buffer.scope) or (src.buffer.root is dst.buffer.root and src != dst):
        return 1
    least = cdiv(math.prod(src.extents), MOST_REGISTERS * threads)
    return next((count for count in range(least, min(4 * least, extent) + 1) if extent % count == 0), 1)
