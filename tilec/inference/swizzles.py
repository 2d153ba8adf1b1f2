"""Gives each shared tile the layout that all its users can address, with the fewest bank conflicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilec.errors import Loc
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate_indices, is_enumerable
from tilec.ir.explicit import MoveAtoms, SetDescriptor, TmaCopy
from tilec.ir.expr import Load, Var
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import LOOPS, Block, Gemm, Parallel, Stmt, accesses, touched, walk
from tilec.layout.banks import wavefronts
from tilec.layout.fragment import Table, flat_index
from tilec.layout.shared import CHUNK, SharedLayout
from tilec.math import cdiv
from tilec.selection.copies import tensor_copy
from tilec.selection.panels import shared_operands
from tilec.selection.tma_copies import plan_tma_copy

SAMPLES = 4  # of a loop's registers
LOOP_WEIGHT = 8  # iterations assumed of each enclosing loop


@dataclass(frozen=True)
class _Pattern:
    """What one warp touches in one instruction."""

    indices: Table  # [lane, dimension]
    nbytes: int
    weight: float
    stmt: Stmt

    def wavefronts(self, layout: SharedLayout) -> tuple[int, int]:
        inside = flat_index(self.indices, layout.shape) >= 0
        offsets = layout.offset(tuple(np.where(inside[:, None], self.indices, 0).T))
        return wavefronts(np.where(inside, offsets * layout.itemsize, -1), self.nbytes)


def choose_swizzles(body: Block, context: Context) -> Block:
    patterns: defaultdict[Buffer, list[_Pattern]] = defaultdict(list)
    copies: defaultdict[Buffer, list[Parallel]] = defaultdict(list)
    issued: defaultdict[Buffer, list[TmaCopy]] = defaultdict(list)
    pinned: dict[Buffer, Stmt] = {}  # tiles whose address escapes: code that we cannot see expects them row-major
    for stmt, parents, _ in context.walk(body):
        if any(isinstance(parent, Parallel) for parent in parents):
            continue
        weight = LOOP_WEIGHT ** sum(isinstance(parent, LOOPS) for parent in parents)
        for tile, pattern in _patterns(stmt, weight, context):
            patterns[tile].append(pattern)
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

    def by_threads(tile: Buffer, layout: SharedLayout) -> list[_Pattern]:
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

    def origin(tile: Buffer, options: list[SharedLayout]) -> tuple[Loc, str]:
        """The line that decided among `options`: by a constraint, or by the first part of `cost` that differs."""
        chosen = context.tiles[tile]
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
            context.tiles[tile] = min(options, key=lambda layout: cost(tile, layout)) if options[1:] else options[0]
            if context.journal:
                context.note_layout(tile, *origin(tile, options))
        _report(tile, by_threads(tile, context.tiles[tile]), context)
    return body


def _report(tile: Buffer, patterns: list[_Pattern], context: Context) -> None:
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


def _patterns(stmt: Stmt, weight: int, context: Context) -> Iterator[tuple[Buffer, _Pattern]]:
    if isinstance(stmt, Gemm | MoveAtoms):
        if isinstance(stmt, MoveAtoms):
            regions = [stmt.matrix] if stmt.matrix.buffer.scope == "shared" and stmt.matrix.buffer.base is None else []
        else:
            regions = [region for region, _ in shared_operands(stmt) if not stmt.is_asynchronous]
        for region in regions:
            rows = np.zeros((8, len(region.extents)), np.int64)  # one matrix of an ldmatrix
            rows[:, -2] = np.arange(8)
            yield region.buffer, _Pattern(rows, CHUNK, weight * math.prod(region.extents) / 8, stmt)
        return
    layout = stmt.layout if isinstance(stmt, Parallel) else None
    for access in accesses([stmt]) if layout else stmt.accesses():
        tile, indices = access.buffer, access.indices
        if tile.scope != "shared" or tile.base is not None or not indices:
            continue
        variables: set[Var] = set().union(*(index.variables for index in indices))
        if not all(is_enumerable(index, variables) for index in indices):
            continue
        lanes = np.arange(min(WARP, layout.threads if layout else WARP))
        values = {**dict.fromkeys(variables, np.int64(0)), context.kernel.thread: lanes}
        run, registers = 1, 1
        if isinstance(stmt, Parallel) and layout and layout.register_digits:
            extent, dim, step = layout.register_digits[0]
            run = (
                math.gcd(extent, context.run_length(Load(tile, indices), stmt.vars[dim], stmt.shape[dim]))
                if step == 1
                else 1
            )
            registers = layout.registers // run
        for register in range(min(SAMPLES, registers)):
            if isinstance(stmt, Parallel) and layout:
                values.update(zip(stmt.vars, layout.elements[lanes, register * run].T, strict=True))
            table = evaluate_indices(indices, values, lanes.shape)
            yield tile, _Pattern(table, run * tile.dtype.bytes, weight * registers / min(SAMPLES, registers), stmt)
