"""Gives each shared tile the layout that all its users can address, with the fewest bank conflicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilec.errors import Loc
from tilec.hardware.targets import WARP
from tilec.inference.costs import is_pipelined, trips
from tilec.inference.patterns import Pattern, named_values, touches
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.explicit import MoveAtoms, SetDescriptor, TmaCopy
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import Block, Gemm, Parallel, Stmt, accesses, touched, walk, walk_paths
from tilec.layout.shared import CHUNK, LINE, SharedLayout, strided_swizzles
from tilec.math import cdiv
from tilec.selection.copies import tensor_copy
from tilec.selection.panels import shared_operands
from tilec.selection.tma_copies import plan_tma_copy
from tilec.selection.transposes import transposing_load

SAMPLES = 4  # of a loop's registers


class _Use(NamedTuple):
    pattern: Pattern
    weight: float
    stmt: Stmt  # a parallel loop, or a statement outside any

    def wavefronts(self, layout: SharedLayout) -> tuple[int, int]:
        return self.pattern.wavefronts(layout)


def choose_swizzles(body: Block, context: Context) -> Block:
    patterns: defaultdict[Buffer, list[_Use]] = defaultdict(list)
    copies: defaultdict[Buffer, list[Parallel]] = defaultdict(list)
    issued: defaultdict[Buffer, list[TmaCopy]] = defaultdict(list)
    pinned: dict[Buffer, Stmt] = {}  # tiles whose address escapes: code that we cannot see expects them row-major
    # The engines address only the hardware's layouts, and the conflicts of a view in another type are not known.
    standard = {a.buffer.root for a in accesses(body) if a.async_proxy or a.buffer.base is not None}
    for tile, use in _uses(body, context):
        patterns[tile].append(use)
    for stmt, parents, _ in context.walk(body):
        if any(isinstance(parent, Parallel) for parent in parents):
            continue
        for inner in walk([stmt]) if isinstance(stmt, Parallel) else [stmt]:
            if not isinstance(inner, Gemm | Instruction):
                pinned |= {access.buffer.root: inner for access in inner.accesses() if access.indices is None}
        if isinstance(stmt, SetDescriptor):
            pinned[stmt.tile.buffer.root] = stmt
        elif isinstance(stmt, TmaCopy):
            issued[stmt.tile.buffer].append(stmt)
        elif isinstance(stmt, Parallel):
            for tile in touched([stmt]):
                copies[tile].append(stmt)

    def by_threads(tile: Buffer, layout: SharedLayout) -> list[_Use]:
        """TMA meets no bank conflicts."""
        by_engine = [loop for loop in copies[tile] if not isinstance(tensor_copy(loop, layout, context), str)]
        return [pattern for pattern in patterns[tile] if pattern.stmt not in by_engine]

    def cost(tile: Buffer, layout: SharedLayout) -> tuple[float, ...]:
        lost_copies = sum(isinstance(tensor_copy(loop, layout, context), str) for loop in copies[tile])
        conflicts = sum(pattern.weight * pattern.wavefronts(layout)[0] for pattern in by_threads(tile, layout))
        # TMA moves narrow panels slowly. Among equals, row-major has the cheapest addresses.
        return (
            sum(isinstance(plan_tma_copy(copy, layout, context), str) for copy in issued[tile]),
            lost_copies * (layout.panel != CHUNK) + len([*copies[tile], *issued[tile]]) * (layout.panel == CHUNK),
            conflicts,
            not layout.is_row_major,
        )

    def without_tma(tile: Buffer, chosen: SharedLayout) -> SharedLayout:
        """A swizzle of the compiler's own, if it saves a third of the wavefronts with threads doing the copies too."""
        uses = by_threads(tile, chosen)
        taken, ideal = (sum(use.weight * use.wavefronts(chosen)[side] for use in uses) for side in (0, 1))
        if taken <= 1.5 * ideal or tile in standard or tile in context.panels or tile in pinned or issued[tile]:
            return chosen
        options = [] if is_pipelined(tile, context) else strided_swizzles(tile.extents, tile.dtype.bytes)
        totals = {x: sum(use.weight * use.wavefronts(x)[0] for use in patterns[tile]) for x in options}
        return min((x for x in options if 1.5 * totals[x] <= taken), key=totals.__getitem__, default=chosen)

    def origin(tile: Buffer, options: list[SharedLayout]) -> tuple[Loc, str]:
        """The line that decided among `options`: by a constraint, or by the first part of `cost` that differs."""
        chosen = context.tiles[tile]
        if chosen.formula is not None:
            return tile.loc, "the hardware's swizzles would leave bank conflicts"
        if tile in context.panels:
            gemms = [s for s in walk((*body, *context.kernel.body)) if isinstance(s, Gemm) and tile in touched([s])]
            reader = min(gemms, key=lambda gemm: not gemm.is_asynchronous, default=tile)
            return reader.loc, "this GEMM's matrix descriptors can address this swizzle"
        if tile in pinned:
            return pinned[tile].loc, "this line takes its address, and so relies on its order"
        rivals = [layout for layout in options if layout.is_row_major != chosen.is_row_major]
        if not rivals:
            return tile.loc, "no other layout fits its shape"
        rival = min(rivals, key=lambda layout: cost(tile, layout))
        won, lost = cost(tile, chosen), cost(tile, rival)
        if won[:2] != lost[:2]:
            return [*issued[tile], *copies[tile]][0].loc, "TMA copies it best in this layout"
        if won[2] == lost[2]:
            return tile.loc, "a swizzle would save no bank conflicts, and row-major addresses cost least"
        gains = {p.stmt.loc: 0.0 for p in patterns[tile]}
        for pattern in by_threads(tile, chosen):
            gains[pattern.stmt.loc] += pattern.weight * (pattern.wavefronts(rival)[0] - pattern.wavefronts(chosen)[0])
        return max(gains, key=gains.__getitem__), "it has the fewest bank conflicts, and this line gains most by it"

    for tile in (
        buffer for buffer in touched(body) if buffer.scope == "shared" and buffer not in context.kernel.mbarriers
    ):
        if tile not in context.tiles:
            options = SharedLayout.candidates(tile.extents, tile.dtype.bytes)
            if tile in context.panels:
                options = [layout for layout in options if layout.panel in context.panels[tile]]
            elif tile in pinned:
                options = [SharedLayout(tile.extents, tile.dtype.bytes)]
            best = min(options, key=lambda layout: cost(tile, layout)) if options[1:] else options[0]
            context.tiles[tile] = without_tma(tile, best)
            if context.journal:
                context.note_layout(tile, *origin(tile, options))
        _report(tile, by_threads(tile, context.tiles[tile]), context)
    return body


def _report(tile: Buffer, patterns: list[_Use], context: Context) -> None:
    layout = context.tiles[tile]
    _, loc = context.kernel.layouts.get(tile, (None, tile.loc))
    context.remarks.applied("swizzle", loc, f"`{tile.name}`: {layout}")
    worst: dict[Loc, int] = {}
    for pattern in patterns:
        taken, ideal = pattern.wavefronts(layout)
        worst[pattern.stmt.loc] = max(worst.get(pattern.stmt.loc, 1), cdiv(taken, max(ideal, 1)))
    for line, ways in worst.items():
        if ways > 1:
            context.remarks.declined(
                "banks", line, f"threads that access `{tile.name}` here meet {ways}-way bank conflicts"
            )


def _uses(body: Block, context: Context) -> Iterator[tuple[Buffer, _Use]]:
    transposing = {stmt: move for stmt in walk(body) if (move := transposing_load(stmt, context))}
    for stmt, parents in walk_paths(body):
        for region in [transposing[stmt].src.buffer.whole()] if stmt in transposing else read_as_matrices(stmt):
            weight = trips(parents) * math.prod(region.extents) * region.buffer.dtype.bytes / LINE
            yield region.buffer, _Use(Pattern.of_matrix(len(region.extents)), weight, stmt)
    for touch in touches(body, (), named_values(body), context, ("shared",)):
        tile, layout = touch.element.buffer, touch.loop.layout if touch.loop else None
        if tile.base is not None or not touch.is_exact or touch.loop in transposing:
            continue
        run = touch.run(layout)
        count = layout.registers // run if layout else 1
        samples = min(SAMPLES, count)
        weight = trips(touch.parents) * count / samples * context.threads_of(touch.parents).size / WARP
        for number in range(samples):
            yield tile, _Use(touch.pattern(layout, number * run), weight, touch.loop or touch.stmt)


def read_as_matrices(stmt: Stmt) -> list[Region]:
    """The parts of shared tiles that a statement moves with ldmatrix or stmatrix."""
    if isinstance(stmt, MoveAtoms):
        return [stmt.matrix] if stmt.matrix.buffer.scope == "shared" and stmt.matrix.buffer.base is None else []
    is_by_warps = isinstance(stmt, Gemm) and not stmt.is_asynchronous
    return [region for region, _ in shared_operands(stmt)] if isinstance(stmt, Gemm) and is_by_warps else []
