"""Lowers a reduction within each warp: first over a thread's registers, then across lanes by shuffles."""

from __future__ import annotations

import math

from tilec.backends.state import Site, unrolled
from tilec.inference.warp_reductions import butterfly, lane_masks
from tilec.ir.buffer import Buffer, flatten
from tilec.ir.expr import Expr, all_of, cast, le, lt, op, select
from tilec.ir.stmt import Block, Reduce, Stmt, store
from tilec.layout.fragment import digit_values
from tilec.passes.reductions import combine, identity

CHAINS = 4  # running results that a thread keeps at least, so that one need not wait for the last


def lower_reduce(reduce: Reduce, site: Site) -> Block:
    context, loc, dim = site.context, reduce.loc, reduce.dim
    layout = context.fragment_layout(reduce.src.buffer, site.threads.size)
    assert layout is not None
    src, dst = context.registers_of(reduce.src.buffer), context.registers_of(reduce.dst.buffer)
    neutral, digits = identity(reduce.kind, dst.dtype), layout.register_digits
    chains = math.gcd(layout.registers // dst.size, CHAINS // math.gcd(dst.size, CHAINS)) if layout.registers > 8 else 1
    running = Buffer.new(f"{dst.name}_running", (dst.size, chains), dst.dtype, "local")

    def joined(a: Expr, b: Expr) -> Expr:
        return combine(reduce.kind, a, b, reduce.nan_propagate)

    def number(register: Expr, along: bool) -> Expr:
        """A register's place among those that differ from it along `dim` only, or in the other dimensions only."""
        chosen = [
            (value, d.extent)
            for value, d in zip(digit_values(register, digits), digits, strict=True)
            if (d.dim == dim) == along
        ]
        return flatten([value for value, _ in chosen[::-1]], [extent for _, extent in chosen[::-1]])

    def add_register(register: Expr) -> Block:
        value = cast(src[register,], dst.dtype)
        value = op("abs", value) if reduce.kind.startswith("abs") else value
        if layout.overhangs:
            index = register * 0 + layout.element(site.thread, register)[dim]
            value = select(all_of([le(0, index), lt(index, layout.shape[dim])]), value, neutral)
        place = running[number(register, False), number(register, True) % chains]
        return (store(place, joined(place, value), loc),)

    def finish(register: Expr) -> list[Stmt]:
        total: Expr = running[register, 0]
        for chain in range(1, chains):
            total = joined(total, running[register, chain])
        masks = lane_masks(layout, dim, site.threads) if reduce.across_lanes else []
        return [store(dst[register,], total, loc), *butterfly(dst[register,], masks, reduce)]

    return (
        *unrolled("r", running.size, lambda r: [store(running[r // chains, r % chains], neutral, loc)], loc),
        *unrolled("r", layout.registers, add_register, loc),
        *unrolled("r", dst.size, finish, loc),
    )
