"""Splits a scan that spans warps: each scans its own pieces, and then adds the totals of the pieces before them.

>>> from tests.passes import show
>>> show("split_warp_scans", '''
... x = T.alloc_shared((4096,), "int32")
... T.cumsum(x)
... ''')
  parallel x_scan[i] = x[i]
  Scan('sum', x_scan, x_scan, 0)
+ parallel if i % 512 == 511: x_scan_totals[i // 512] = x_scan[i]
+ parallel loop that sets x_scan_carry, x_scan_running
+ parallel x_scan[i] = x_scan_carry[i // 2048, i // 512 % 4] + x_scan[i]
  parallel x[i] = x_scan[i]
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from tilec.dtypes import DType
from tilec.inference.warp_reductions import shuffled_extents
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr, Var, as_expr, const, eq, lt, select
from tilec.ir.stmt import Block, For, Scan, Stmt, guarded, parallel, replace_statements, store
from tilec.layout.fragment import Digit, FragmentLayout, coalesced
from tilec.math import cdiv
from tilec.passes.reductions import combine, identity


class Level(NamedTuple):
    """One digit of the index along a scan."""

    among: Literal["registers", "lanes", "groups"]
    extent: int
    step: int  # along the scan
    stride: int  # in the number of the register or of the thread


def scan_levels(layout: FragmentLayout, dim: int, threads: Threads) -> list[Level] | None:
    """From the innermost outwards. None unless they nest, with only registers outside the groups of lanes."""
    levels, stride = [], 1
    for extent, along, step in layout.register_digits:
        if along == dim:
            levels.append(Level("registers", extent, step, stride))
        stride *= extent
    for digit, (stride, lanes) in zip(layout.thread_digits, shuffled_extents(layout, dim, threads), strict=True):
        if digit.step and digit.dim == dim:
            levels.append(Level("lanes", lanes, digit.step, stride))
            levels.append(Level("groups", digit.extent // lanes, digit.step * lanes, stride * lanes))
    levels = sorted((level for level in levels if level.extent > 1), key=lambda level: level.step)
    nest = all(level.step == math.prod(inner.extent for inner in levels[:n]) for n, level in enumerate(levels))
    outer = levels[len(within_warp(levels)) + 1 :]
    return levels if nest and not layout.origin[dim] and all(x.among == "registers" for x in outer) else None


def within_warp(levels: list[Level]) -> list[Level]:
    return levels[: next((n for n, level in enumerate(levels) if level.among == "groups"), len(levels))]


def scan_identity(scan: Scan, dtype: DType) -> Expr:
    """A maximum ignores NaN, and so leaves any other value as it is, NaN included."""
    return const(math.nan, dtype) if scan.kind == "max" and dtype.is_float else identity(scan.kind, dtype)


def fit_scans(body: Block, context: Context) -> Block:
    """A scan's fragment that has come by a layout which does not suit gets a plain one, and is then converted."""
    for scan, _, threads in context.walk(body):
        if isinstance(scan, Scan) and scan_levels(context.fragments[scan.src.buffer], scan.dim, threads) is None:
            context.fragments[scan.src.buffer] = coalesced(scan.src.extents, threads.size)
    return body


def split_warp_scans(body: Block, context: Context) -> Block:
    scans = [(stmt, threads) for stmt, _, threads in context.walk(body) if isinstance(stmt, Scan)]
    return replace_statements(body, {stmt: _split(stmt, threads, context) for stmt, threads in scans})


def _split(scan: Scan, threads: Threads, context: Context) -> list[Stmt]:
    work, dim, loc = scan.src.buffer, scan.dim, scan.loc
    layout = context.fragments[work]
    levels = scan_levels(layout, dim, threads)
    assert levels is not None
    groups = next((level for level in levels if level.among == "groups"), None)
    if groups is None:
        return [scan]

    piece, lines = groups.step, layout.without(dim)
    pieces = cdiv(work.extents[dim], piece)
    rounds = cdiv(pieces, groups.extent)
    totals = Buffer.new(f"{work.name}_totals", (*lines.shape, pieces), work.dtype, "shared", loc)
    carry = Buffer.new(f"{work.name}_carry", (*lines.shape, rounds, groups.extent), work.dtype, "fragment", loc)
    running = Buffer.new(f"{work.name}_running", (), work.dtype, "local", loc)[()]
    rank = len(lines.shape)

    def by_group(group_dim: int) -> list[Digit]:
        """The thread digits of `lines`, where each group of lanes has an index of its own."""
        digits = []
        for digit in layout.thread_digits:
            if not digit.step or digit.dim != dim:
                digits.append(digit._replace(dim=digit.dim - (digit.dim > dim)))
            elif digit.step * digit.extent > piece:
                digits += [Digit(digit.extent // groups.extent), Digit(groups.extent, group_dim, 1)]
            else:
                digits.append(Digit(digit.extent))
        return digits

    def line(at: tuple[Var, ...]) -> tuple[Var, ...]:
        return at[:dim] + at[dim + 1 :]

    def publish(at: tuple[Var, ...]) -> Block:
        is_end = eq(at[dim] % piece, 0 if scan.reverse else piece - 1)
        return guarded(is_end, [store(totals[(*line(at), at[dim] // piece)], work[at], loc)], loc)

    def gather(at: tuple[Var, ...]) -> list[Stmt]:
        turn, member = Var.counter("round", rounds), Var.counter("group", groups.extent)
        outer = rounds - 1 - turn if scan.reverse else turn
        group = groups.extent - 1 - member if scan.reverse else member
        number, own = outer * groups.extent + group, carry[(*at[:-1], outer, at[-1])]
        is_published = lt(number, pieces if scan.reverse else work.extents[dim] // piece)
        add = store(running, combine(scan.kind, running, totals[(*at[:-1], number)]), loc)
        step = (store(own, select(eq(group, at[-1]), running, own), loc), *guarded(is_published, [add], loc))
        each = For(member, as_expr(groups.extent), step, "unrolled", loc=loc)
        start = store(running, scan_identity(scan, work.dtype), loc)
        return [start, For(turn, as_expr(rounds), (store(own, running, loc), each), "unrolled", loc=loc)]

    def finish(at: tuple[Var, ...]) -> list[Stmt]:
        before = carry[(*line(at), at[dim] // (piece * groups.extent), at[dim] // piece % groups.extent)]
        return [store(work[at], combine(scan.kind, before, work[at]), loc)]

    registers = [*lines.register_digits, Digit(rounds, rank, 1)]
    context.fragments[carry] = FragmentLayout.of(carry.extents, by_group(rank + 1), registers, (*lines.origin, 0, 0))
    shape = (*lines.shape, groups.extent)
    gathering = FragmentLayout.of(shape, by_group(rank), lines.register_digits, (*lines.origin, 0))
    context.remarks.applied("scan", loc, f"{groups.extent} groups of lanes are joined through shared memory")
    return [
        scan,
        replace(parallel(work.shape, publish, loc), layout=layout),
        replace(parallel(shape, gather, loc), layout=gathering),
        replace(parallel(work.shape, finish, loc), layout=layout),
    ]
