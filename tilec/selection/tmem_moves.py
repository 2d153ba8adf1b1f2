"""Makes a parallel loop that names tensor memory work on fragments, with loads before it and stores after it.

Such a fragment has the layout of the instruction that moves it, and inference hands that on to the program's own.
A warp reaches only a quarter of the lanes, so a loop may be left to some of its warps, or go through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilec.analysis.uniformity import Taint, divergence
from tilec.errors import Loc, ProgramError
from tilec.hardware import tmem
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.hardware.tmem import Transfer
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr, Load, Var, as_expr
from tilec.ir.stmt import (
    Block,
    For,
    OnThreads,
    Parallel,
    Stmt,
    copy,
    replace_statements,
    substitute,
    touched,
    transform,
)
from tilec.ir.tmem import TmemMove, uses_tensor_memory
from tilec.layout.fragment import FragmentLayout
from tilec.layout.tmem import CELL, LANES, QUARTER
from tilec.math import round_up
from tilec.passes.thread_ranges import settle_homes
from tilec.selection.tmem_boxes import Box, boxes_of
from tilec.selection.tmem_places import layout_of, places_of

MOST_WORDS = 64  # that a thread holds at a time of a tile that only passes through its registers
_QUARTERS = LANES // QUARTER


def move_through_fragments(body: Block, context: Context) -> Block:
    while narrowed := _narrowed(body, context):
        body = settle_homes(replace_statements(body, narrowed), context)
    taint = divergence(body, context.kernel.thread)
    moved: dict[Stmt, Block] = {
        loop: _in_pieces(_in_range(loop, threads, context), threads, taint, context)
        for loop, threads in _loops(body, context)
    }
    return replace_statements(body, moved)


def _narrowed(body: Block, context: Context) -> dict[Stmt, Block]:
    """The loops that only some of their threads can run."""
    return {
        loop: (OnThreads(*fewer, (replace(loop),), loc=loop.loc),)
        for loop, threads in _loops(body, context)
        if (fewer := _movers(_in_range(loop, threads, context), threads, context)) and fewer != threads
    }


def _loops(body: Block, context: Context) -> list[tuple[Parallel, Threads]]:
    return [
        (s, threads) for s, _, threads in context.walk(body) if isinstance(s, Parallel) and uses_tensor_memory((s,))
    ]


def _in_range(loop: Parallel, threads: Threads, context: Context) -> Parallel:
    """An index such as the warpgroup's number may be a constant in this range of threads."""
    own = Var.counter("thread", threads.size)

    def settled(index: Expr) -> Expr:
        known = index.substitute({context.kernel.thread: own + threads.first})
        return index if own in known.variables else known

    def rule(expr: Expr) -> Expr:
        is_cell = isinstance(expr, Load) and expr.buffer.scope == "tmem"
        return expr.with_args([settled(index) for index in expr.args]) if is_cell else expr

    return loop.map_blocks(lambda body: transform(body, lambda s: [s.map_operands(lambda expr: expr.rewrite(rule))]))


def _transfers(region: Region, threads: Threads, context: Context) -> Iterator[Transfer]:
    """The ways in which these threads can move a box, whole rows first."""
    layout = layout_of(region.buffer, context)
    if not threads.are_whole() or (places := places_of(region, layout)) is None:
        return
    shapes = [shape for shape in tmem.SHAPES.values() if shape is not tmem.LIKE_SUMS or layout.itemsize == CELL]
    for shape in shapes:
        transfer = tmem.plan_transfer(*places[:2], layout.itemsize, threads.size, shape, threads.first // WARP)
        # Storing the low halves of cells would clear the high ones.
        if transfer and not (transfer.packs and (layout.tables[1] % 2).any()):
            yield transfer


def _can_move(loop: Parallel, threads: Threads, context: Context) -> bool:
    return all(any(_transfers(box.region, threads, context)) for box in boxes_of(loop))


def _movers(loop: Parallel, threads: Threads, context: Context) -> Threads | None:
    """These threads, or else the most sets of four warps among them, that can move all the loop's boxes."""
    firsts = sorted(range(round_up(threads.first, WARP), threads.end, WARP), key=lambda at: at % WARPGROUP > 0)
    sizes = range(threads.size // WARPGROUP * WARPGROUP, 0, -WARPGROUP)
    ranges = [threads, *filter(threads.contains, (Threads(first, size) for size in sizes for first in firsts))]
    return next((some for some in dict.fromkeys(ranges) if _can_move(loop, some, context)), None)


def _in_pieces(loop: Parallel, threads: Threads, taint: Taint, context: Context) -> Block:
    """A loop that keeps nothing in registers takes a few columns at a time."""
    var, extent = loop.vars[-1], loop.shape[-1]
    words = sum(math.prod(box.region.extents) * box.tile.dtype.bytes for box in boxes_of(loop)) / CELL / threads.size
    is_passing = loop.layout is None and not any(buffer.scope == "fragment" for buffer in touched([loop]))
    widths = (n for n in range(extent // WARP * WARP, 0, -WARP) if extent % n == 0 and words * n <= MOST_WORDS * extent)
    if is_passing and (width := next(widths, extent)) < extent:
        piece, inner = Var.counter("piece", extent // width), Var.counter(var.name, width)
        body = substitute(loop.body, {var: piece * width + inner})
        part = replace(loop, vars=(*loop.vars[:-1], inner), extents=(*loop.extents[:-1], as_expr(width)), body=body)
        if all(piece in box.corner[-1].variables for box in boxes_of(part)) and _can_move(part, threads, context):
            moved = _with_moves(part, threads, taint, context)
            return (For(piece, as_expr(extent // width), moved, "unrolled", loc=loop.loc),)
    return _with_moves(loop, threads, taint, context)


def _with_moves(loop: Parallel, threads: Threads, taint: Taint, context: Context) -> Block:
    before: list[Stmt] = []
    after: list[Stmt] = []
    homes: dict[Expr, Expr] = {}
    for box in boxes_of(loop):
        if any(map(taint.in_value, box.corner)):
            raise ProgramError(
                f"threads may disagree on where `{box.region!r}` starts, and they must move it together",
                loop.loc,
                "Give each warpgroup's part its own `with T.ws(...)`, or move the whole tile at once.",
            )
        home, loads, stores = _moves(box, loop, threads, context)
        before += loads * (box.is_read or not box.is_covered)
        after += stores * box.is_written
        for element, parts in box.elements.items():
            homes[element] = home[[part - low for part, low in zip(parts, box.low, strict=True)]]

    def rule(stmt: Stmt) -> Block:
        return (stmt.map_operands(lambda expr: expr.rewrite(lambda node: homes.get(node, node))),)

    return *before, replace(loop, body=transform(loop.body, rule)), *after


def _moves(box: Box, loop: Parallel, threads: Threads, context: Context) -> tuple[Buffer, Block, Block]:
    """Where the loop finds the box, what brings it there, and what takes it back."""
    region = box.region
    if not (transfers := list(_transfers(region, threads, context))):
        return _through_shared_memory(region, loop.loc, threads, context)
    given = [loop.layout, *(context.kernel.layouts.get(buffer, (None,))[0] for buffer in touched([loop]))]
    wished = [layout.flat for layout in given if isinstance(layout, FragmentLayout)]
    transfer = max(transfers, key=lambda one: any(np.array_equal(one.layout.flat, flat) for flat in wished))
    load = _load(region, transfer, loop.loc, context)
    return load.fragment.buffer, (load,), (replace(load, is_store=True),)


def _load(region: Region, transfer: Transfer, loc: Loc, context: Context) -> TmemMove:
    held = Buffer.new(f"{region.buffer.name}_cells", region.extents, region.buffer.dtype, "fragment")
    context.fragments[held] = transfer.layout
    context.note_layout(held, loc, f"this line moves tensor memory in the shape {transfer}")
    return TmemMove(region, held.whole(), transfer, loc=loc)


def _through_shared_memory(region: Region, loc: Loc, threads: Threads, context: Context) -> tuple[Buffer, Block, Block]:
    """For each quarter of the lanes, one warp that reaches it moves its part."""
    tile, places = region.buffer, places_of(region, layout_of(region.buffer, context))
    if places is None:
        problem = f"`{region!r}` may leave its tile, or lie in lanes or bytes that change at run time"
        raise ProgramError(problem, loc, "Let a run-time index choose whole atoms of rows, or whole 32-bit columns.")
    staging = Buffer.new(f"{tile.name}_shared", region.extents, tile.dtype, "shared", loc)
    loads: list[Stmt] = []
    stores: list[Stmt] = []
    for quarter in np.unique(places.lanes // QUARTER).tolist():
        warps = (Threads(first, WARP) for first in range(quarter * WARP, threads.end, WARPGROUP))
        if (warp := next(filter(threads.contains, warps), None)) is None:
            raise ProgramError(
                f"`{region!r}` has lanes {quarter * QUARTER} to {(quarter + 1) * QUARTER - 1} of tensor memory, "
                f"which no whole warp of {threads} reaches",
                loc,
                f"Warp w reaches the {QUARTER} lanes from {QUARTER} * (w % {_QUARTERS}). Let a warpgroup do this.",
            )
        indices = np.argwhere(places.lanes // QUARTER == quarter)
        low, extents = indices.min(axis=0).tolist(), tuple((np.ptp(indices, axis=0) + 1).tolist())
        part = Region(tile, tuple(at + n for at, n in zip(region.start, low, strict=True)), extents)
        if (transfer := next(_transfers(part, warp, context), None)) is None:
            raise ProgramError(
                f"no tcgen05.ld or tcgen05.st lets {threads} move just `{region!r}`",
                loc,
                "Take rows in whole groups of 16 lanes and columns in whole cells, and let a warpgroup run this line.",
                "A fragment can be sliced in any way.",
            )
        load, staged = _load(part, transfer, loc, context), Region(staging, tuple(map(as_expr, low)), extents)
        loads.append(OnThreads(*warp, (load, copy(load.fragment, staged, loc)), loc=loc))
        stores.append(OnThreads(*warp, (copy(staged, load.fragment, loc), replace(load, is_store=True)), loc=loc))
    reason = f"{threads} cannot share `{region!r}` evenly, each warp in its own lanes"
    context.remarks.slow("conversion", loc, f"{reason}, so it passes through shared memory")
    return staging, tuple(loads), tuple(stores)
