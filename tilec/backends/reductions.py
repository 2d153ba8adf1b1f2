"""Lowers a reduction within each warp: first over a thread's registers, then across lanes by shuffles."""

from __future__ import annotations

import functools
import math

from tilec.backends.state import Site, unrolled
from tilec.dtypes import uint32
from tilec.hardware.targets import WARP
from tilec.inference.warp_reductions import butterfly, lane_masks
from tilec.ir.buffer import Buffer, flatten
from tilec.ir.expr import Expr, Var, all_of, as_expr, cast, const, eq, le, lt, op, select
from tilec.ir.stmt import Block, Collective, Reduce, Stmt, store
from tilec.layout.fragment import digit_values
from tilec.passes.reductions import combine, identity

CHAINS = 4  # running results that a thread keeps at least, so that one need not wait for the last


def lower_reduce(reduce: Reduce, site: Site) -> Block:
    context, loc, dim = site.context, reduce.loc, reduce.dim
    layout = context.fragment_layout(reduce.src.buffer, site.threads.size)
    assert layout is not None
    src, dst = context.registers_of(reduce.src.buffer), context.registers_of(reduce.dst.buffer)
    neutral, digits = identity(reduce.kind, dst.dtype), layout.register_digits
    results = layout.without(dim).registers  # more than `dst` holds, if lanes share them out; see `halvings`
    chains = math.gcd(layout.registers // results, CHAINS // math.gcd(results, CHAINS)) if layout.registers > 8 else 1
    running = Buffer.new(f"{dst.name}_running", (results, chains), dst.dtype, "local")
    masks = lane_masks(layout, dim, site.threads) if reduce.across_lanes else []
    halved = (results // dst.size).bit_length() - 1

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

    def total(register: Expr, step: int) -> Expr:
        """A result before this step of the butterfly. The first step joins its chains."""
        parts: list[Expr] = [running[register, chain] for chain in range(1 if step else chains)]
        return functools.reduce(joined, parts)

    def halve(step: int) -> Block:
        half = results >> step + 1

        def exchange(register: Expr) -> list[Stmt]:
            keeps_low = eq(op("and", site.lane, masks[step]), 0)
            low, high = total(register, step), total(register + half, step)
            other = Var("other", dst.dtype)
            operands = const(-1, uint32), select(keeps_low, high, low), as_expr(masks[step]), as_expr(WARP)
            kept = store(running[register, 0], joined(select(keeps_low, low, high), other), loc)
            return [Collective("shfl_xor", operands, other, loc=loc), kept]

        return unrolled("r", half, exchange, loc)

    def finish(register: Expr) -> list[Stmt]:
        return [store(dst[register,], total(register, halved), loc), *butterfly(dst[register,], masks[halved:], reduce)]

    return (
        *unrolled("r", running.size, lambda r: [store(running[r // chains, r % chains], neutral, loc)], loc),
        *unrolled("r", layout.registers, add_register, loc),
        *(stmt for step in range(halved) for stmt in halve(step)),
        *unrolled("r", dst.size, finish, loc),
    )
