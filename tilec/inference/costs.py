"""Estimates what tile operations cost a warp in given layouts.

The unit is the slot, in which a warp's scheduler issues one instruction. An SM has four schedulers and one path to
shared memory and L1, so a cycle of that path costs four. The prices come from the hardware's published rates, and are
not fitted: they serve to tell a layout that wastes much from one that wastes little.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tilec.analysis.moves import tile_load
from tilec.cost.arithmetic import instructions
from tilec.hardware.targets import VECTOR_BYTES, WARP
from tilec.inference.patterns import Pattern, Touch, touches
from tilec.inference.warp_reductions import lane_groups, shuffles_of
from tilec.inference.warp_scans import scan_levels
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr, Load, Var, as_int, is_op
from tilec.ir.stmt import For, Forever, Let, Parallel, Reduce, Scan, Stmt, walk, walk_paths
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import LINE, SharedLayout, strided_swizzles

WAVEFRONT = 4
SHUFFLE = 8  # a wavefront, and part of its latency: each step of a butterfly waits for the last
BARRIER = 30  # a warp waits for the slowest, and then for its first load
SPECIAL = 3  # on top of its slot, for an instruction of the special-function unit
RECIPROCAL = 10  # of a divisor that many quotients share
REQUEST = 4  # a global access takes an address, and a place among those in flight
# By size in bytes, for each that an instruction touches: a cache line, a burst of device memory, and a sector.
SEGMENTS = {"read": {128: 8, 64: 4, 32: 2}, "write": {128: 4, 64: 4, 32: 4}, "atomic": {128: 4, 64: 4, 32: 8}}
DEVICE_MEMORY = 0.22  # for each byte, when all SMs stream
UNKNOWN_TRIPS = 16

Dims = frozenset[int]  # of a parallel loop


@dataclass(frozen=True)
class Cost:
    """`work` is what any layout would need, and `memory` the time that its bytes take. The rest is waste."""

    work: float = 0
    memory: float = 0
    repeats: float = 0  # values that several threads compute, and registers that hold nothing
    joins: float = 0  # reductions and scans across threads
    conversions: float = 0
    banks: float = 0
    scatter: float = 0  # narrow accesses, and cache lines that are used in part

    @property
    def waste(self) -> float:
        return self.repeats + self.joins + self.conversions + self.banks + self.scatter

    @property
    def slots(self) -> float:
        return self.work + self.waste

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> Cost:
        return Cost(*(part * times for part in vars(self).values()))


def trips(parents: Iterable[Stmt]) -> float:
    """How often a statement runs, for each time that the outermost of `parents` does."""
    count = 1.0
    for parent in parents:
        if isinstance(parent, For):
            extent = as_int(parent.extent)
            count *= max(min(parent.extent.hi, UNKNOWN_TRIPS) if extent is None else extent, 1)
        elif isinstance(parent, Forever):
            count *= UNKNOWN_TRIPS
    return count


class LoopCosts:
    """The cost of one run of a parallel loop, in any layout.

    nvcc unrolls a thread's iterations, so it computes a value once for all those that agree on its variables.
    """

    def __init__(self, loop: Parallel, parents: tuple[Stmt, ...], named: Mapping[Var, Expr], context: Context) -> None:
        self.loop = loop
        self._context = context
        self._depth = len(parents) + 1
        self._dims: dict[Var, Dims] = {var: frozenset([dim]) for dim, var in enumerate(loop.vars)}
        self._arithmetic: defaultdict[Dims, float] = defaultdict(float)
        self._known: dict[FragmentLayout, Cost] = {}
        self.touches = list(touches((loop,), parents, named, context))
        for stmt, inner in walk_paths(loop.body):
            self._dims.update(dict.fromkeys(stmt.binds, frozenset() if isinstance(stmt, For) else self._all))
            if isinstance(stmt, Let):
                self._dims[stmt.var] = self._dims_of(stmt.value)
            for expr in stmt.expressions():
                if expr.reads_memory or expr.dtype.is_float:  # unrolling turns most indices into constants
                    self._count(expr, trips(inner))

    @functools.cached_property
    def _all(self) -> Dims:
        return frozenset(range(len(self.loop.vars)))

    def _dims_of(self, expr: Expr) -> Dims:
        if expr.reads_memory and any(isinstance(x, Load) and x.buffer.scope == "local" for x in expr.walk()):
            return self._all
        return frozenset().union(*(self._dims.get(var, ()) for var in expr.variables))

    def _count(self, expr: Expr, times: float) -> None:
        dims = self._dims_of(expr)
        count, special = instructions(expr, lambda node: self._dims_of(node) == dims, self._context.options.fast_math)
        self._arithmetic[dims] += (count + special * SPECIAL) * times
        pending = [expr]
        while pending:
            node = pending.pop()
            if is_op(node, "div") and (divisor := self._dims_of(node.args[1])) != dims:
                self._arithmetic[divisor] += RECIPROCAL * times
            for arg in () if isinstance(node, Load) else node.args:
                if self._dims_of(arg) == dims:
                    pending.append(arg)
                elif arg.args:
                    self._count(arg, times)

    def _shares(self, dims: Dims, layout: FragmentLayout) -> tuple[int, float]:
        """Of the values that depend on these dimensions: how many a thread needs, and its even share of them."""
        own = math.prod(digit.extent for digit in layout.register_digits if digit.dim in dims)
        return own, math.prod(layout.shape[dim] for dim in dims) / layout.threads

    def __call__(self, layout: FragmentLayout) -> Cost:
        if layout not in self._known:
            cost = Cost()
            for dims, count in self._arithmetic.items():
                own, even = self._shares(dims, layout)
                cost += Cost(work=even, repeats=own - even) * count
            for touch in self.touches:
                cost += self.access(touch, layout)
            self._known[layout] = cost
        return self._known[layout]

    def access(self, touch: Touch, layout: FragmentLayout) -> Cost:
        dims = self._dims_of(touch.element)
        own, even = self._shares(dims, layout)
        is_broadcast = touch.mode == "read" and any(n > 1 and dim not in dims for dim, n in enumerate(layout.shape))
        once = access_cost(touch, layout, own / touch.reach(layout)[1], even, is_broadcast)
        return once * trips(touch.parents[self._depth :])


def access_cost(
    touch: Touch, layout: FragmentLayout | None, count: float, elements: float, hits_l1: bool = False
) -> Cost:
    """Of `count` instructions, where the best layout would have each thread move so many elements."""
    buffer, pattern = touch.element.buffer, touch.pattern(layout)
    nbytes = elements * buffer.dtype.bytes
    if buffer.scope == "shared":
        least = nbytes / VECTOR_BYTES + nbytes * WARP / LINE * WAVEFRONT
        taken, ideal = _fewest_wavefronts(pattern, buffer, touch.context)
        narrow = max(count * (1 + ideal * WAVEFRONT) - least, 0)
        return Cost(work=least, scatter=narrow, banks=count * (taken - ideal) * WAVEFRONT)
    prices = {LINE: WAVEFRONT} if hits_l1 else SEGMENTS[touch.mode]
    requests = nbytes / VECTOR_BYTES * REQUEST
    least = requests + sum(nbytes * WARP / size * price for size, price in prices.items())
    each = REQUEST + sum(pattern.segments(buffer, size) * price for size, price in prices.items())
    return Cost(work=requests, memory=nbytes * WARP * DEVICE_MEMORY, scatter=max(count * each - least, 0))


def _fewest_wavefronts(pattern: Pattern, tile: Buffer, context: Context) -> tuple[int, int]:
    """Among the layouts that the tile may still be given."""
    fewest = math.inf, 0
    for layout in _open_layouts(tile, context):
        fewest = min(fewest, pattern.wavefronts(layout))
        if fewest[0] == fewest[1]:
            break
    return int(fewest[0]), fewest[1]


def _open_layouts(tile: Buffer, context: Context) -> Iterator[SharedLayout]:
    if tile in context.tiles or tile.base is not None:
        yield context.tiles.get(tile) or SharedLayout(tile.extents, tile.dtype.bytes)
        return
    options = SharedLayout.candidates(tile.extents, tile.dtype.bytes)
    if tile in context.panels:  # TMA and the tensor cores do best with the widest swizzle
        yield next(layout for layout in options if layout.panel in context.panels[tile])
    elif is_pipelined(tile, context):
        yield from (layout for layout in options if layout is options[0] or layout.is_row_major)
    else:
        yield from options
        yield from strided_swizzles(tile.extents, tile.dtype.bytes)


def is_pipelined(tile: Buffer, context: Context) -> bool:
    """Whether a loop with stages loads the tile, which is worth keeping TMA for."""
    loops = (stmt for stmt in walk(context.kernel.body) if isinstance(stmt, For) and stmt.stages)
    moves = (tile_load(stmt) for loop in loops for stmt in walk(loop.body))
    return any(move and move.dst.buffer.root.name == tile.name for move in moves)  # views may have replaced the buffer


def reduction_cost(reduce: Reduce, layout: FragmentLayout, threads: Threads) -> Cost:
    results = layout.without(reduce.dim).registers
    joins: float = shuffles_of(reduce, layout, threads) * (SHUFFLE + 1)
    if (groups := lane_groups(layout, reduce.dim, threads)) > 1:
        joins += 2 * BARRIER + results * ((1 + groups / 2) * (1 + WAVEFRONT) + groups)
    return _spread(layout) + Cost(joins=joins)


def scan_cost(scan: Scan, layout: FragmentLayout, threads: Threads) -> Cost:
    values, joins = layout.registers, 0.0
    for level in scan_levels(layout, scan.dim, threads) or ():
        if level.among == "registers":
            values //= level.extent
        elif level.among == "lanes":
            joins += values * (level.extent.bit_length() + 1) * (SHUFFLE + 1)
        else:
            joins += 2 * BARRIER + layout.registers + values * (1 + level.extent) * (2 + WAVEFRONT)
    return _spread(layout) * 2 + Cost(joins=joins)


def _spread(layout: FragmentLayout) -> Cost:
    """One instruction for each register."""
    even = math.prod(layout.shape) / layout.threads
    return Cost(work=even, repeats=layout.registers - even)


def shared_pass(layout: FragmentLayout, itemsize: int) -> float:
    """For all of a thread's registers to enter or leave a tile that is swizzled to suit them."""
    first = layout.register_digits[0] if layout.register_digits else None
    is_along_rows = first is not None and first.step == 1 and first.dim == len(layout.shape) - 1
    run = math.gcd(first.extent, VECTOR_BYTES // itemsize) if first and is_along_rows else 1
    return layout.registers / run * (1 + max(run * itemsize * WARP / LINE, 1) * WAVEFRONT)
