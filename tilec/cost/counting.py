"""Walks a kernel's schedule, and counts what one tile of its grid asks of each part of the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tilec.cost.arithmetic import instructions
from tilec.cost.rates import LANES, SECTOR, SHARED_BYTES_A_CYCLE, Rates
from tilec.cost.requests import fetch_cycles, row_alignment
from tilec.cost.samples import Samples
from tilec.dtypes import DType
from tilec.hardware.mma import MMA_N, WGMMA_M
from tilec.hardware.targets import VECTOR_BYTES, WARP, WARPGROUP
from tilec.hardware.tcgen05 import ROWS
from tilec.ir import explicit, scheduled
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, is_op
from tilec.layout.shared import LINE
from tilec.math import round_up

UNKNOWN_ITERATIONS = 16  # of a loop whose length depends on a tensor's values
_SCALAR_LOADS_IN_FLIGHT = 4
_WARP_ROWS = 16


class Traffic(NamedTuple):
    """Bytes between L2 and a tile."""

    tensor: Buffer
    axes: frozenset[int]  # of the grid, along which tiles touch different bytes


class Ring(NamedTuple):
    """Stages that are filled."""

    owner: object
    stages: int


# Amounts by (inside a loop?, what): a `Traffic`, a `Ring`, or a field of `Phase`. Each is a number or a sample.
Tally = dict[tuple[bool, Any], Any]


@dataclass(frozen=True)
class _Place:
    threads: int
    in_loop: bool = False
    stages: int = 0  # of the innermost pipelined loop
    extents: Mapping[Var, int] = field(default_factory=dict)  # of the parallel loop around
    lanes: int = 0  # its iterations, with replicas and padding
    asynchronous: bool = False


def _add(tally: Tally, other: Tally, weight: Any = 1) -> Tally:
    for key, amount in other.items():
        tally[key] = tally.get(key, 0) + amount * weight
    return tally


def decodes_pairs(loop: ir.Parallel) -> bool:
    """Whether it turns fields of integers into 16-bit floats, which the lowering does two at a time."""
    if not all(buffer.dtype.is_float and buffer.dtype.bytes == 2 for buffer in ir.written(loop.body)):
        return False
    values = (stmt.value for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Let | ir.Store))
    return any(is_op(node, "shr") and node.args[0].reads_memory for value in values for node in value.walk())


class WorkCounter:
    def __init__(
        self,
        context: Context,
        rates: Rates,
        sizes: Mapping[Var, int],
        charges: Mapping[ir.Stmt, Mapping[Any, float]] | None = None,
    ) -> None:
        """`charges` are the caller's own amounts, for each run of some statements."""
        self._charges = charges or {}
        self._context = context
        self._rates = rates
        self.guessed: list[ir.Stmt] = []  # the loops whose length the tensors' values decide
        self.samples = Samples(sizes)
        self.grid = tuple(max(self.number(extent, rates.sms), 0) for extent in context.kernel.grid)
        self.samples.spread(context.kernel.block, tuple(max(extent, 1) for extent in self.grid))

    def tally(self, block: ir.Block) -> Tally:
        return self._block(block, _Place(self._context.kernel.threads))

    def number(self, expr: Expr, otherwise: int) -> int:
        value = self.samples.value(expr)
        return otherwise if value is None else int(np.mean(value))

    def _block(self, block: ir.Block, at: _Place) -> Tally:
        tally: Tally = {}
        for stmt in block:
            _add(tally, self._statement(stmt, at))
            _add(tally, {(at.in_loop, what): amount for what, amount in self._charges.get(stmt, {}).items()})
        return tally

    def _statement(self, stmt: ir.Stmt, at: _Place) -> Tally:
        match stmt:
            case ir.Let() if stmt.var in self._context.kernel.block:
                return {}
            case ir.Let():
                self.samples.bind(stmt.var, stmt.value)
            case ir.If():
                taken = self.samples.value(stmt.condition)
                if taken is None:  # a lone branch is most often a guard against the edges, which most elements pass
                    taken = 0.5 if stmt.otherwise else 1
                then = _add({}, self._block(stmt.then, at), taken)
                return _add(then, self._block(stmt.otherwise, at), 1 - taken)
            case ir.For() | ir.Forever():
                return self._loop(stmt, at)
            case ir.OnThreads():
                return self._block(stmt.body, replace(at, threads=stmt.count))
            case ir.Parallel():
                return self._parallel(stmt, at)
        if stmt.blocks:
            return self._block(tuple(inner for block in stmt.blocks for inner in block), at)
        return {(at.in_loop, what): amount for what, amount in self._amounts(stmt, at).items()}

    def _loop(self, loop: ir.For | ir.Forever, at: _Place) -> Tally:
        iterations = None if isinstance(loop, ir.Forever) else self.samples.value(loop.extent)
        if iterations is None:
            self.guessed.append(loop)
        if isinstance(loop, ir.Forever):
            return _add({}, self._block(loop.body, replace(at, in_loop=True)), UNKNOWN_ITERATIONS)
        iterations = (
            np.int64(min(UNKNOWN_ITERATIONS, loop.extent.hi)) if iterations is None else np.maximum(iterations, 0)
        )
        inside = replace(at, in_loop=at.in_loop or (loop.kind == "serial" and not at.lanes))
        weights = self.samples.enter(loop.var, iterations)
        return self.samples.leave(
            self._block(loop.body, replace(inside, stages=loop.stages or at.stages)), iterations, weights
        )

    def _parallel(self, loop: ir.Parallel, at: _Place) -> Tally:
        extents = {var: self.number(extent, at.threads) for var, extent in zip(loop.vars, loop.extents, strict=True)}
        lanes = loop.layout.registers * loop.layout.threads if loop.layout else math.prod(extents.values())
        tally = self._block(loop.body, replace(at, extents=extents, lanes=lanes, asynchronous=loop.asynchronous))
        if (at.in_loop, "issue") in tally and decodes_pairs(loop):
            tally[at.in_loop, "issue"] /= 2
        if loop.asynchronous and at.in_loop:
            tally[True, Ring(loop, max(at.stages, 1))] = 1
        elif not loop.asynchronous and any(buffer.scope == "global" for buffer in ir.read(loop.body)):
            tally[at.in_loop, "stalls"] = 1
        return tally

    def _amounts(self, stmt: ir.Stmt, at: _Place) -> dict[Any, Any]:
        match stmt:
            case ir.Gemm():
                return self._gemm(stmt)
            case explicit.MmaAtom():
                flops = 2 * stmt.atom.m * stmt.columns * stmt.atom.k * at.threads // WARP
                return {"tensor": flops / self._tensor_rate("mma", stmt.atom.inputs[0])}
            case explicit.WgmmaAtom():
                flops = 2 * WGMMA_M * stmt.form.columns * stmt.form.atom.k * at.threads // WARPGROUP
                return {"tensor": flops / self._tensor_rate("wgmma", stmt.form.a)}
            case explicit.MoveAtoms():
                nbytes = stmt.layout.registers * at.threads * stmt.matrix.buffer.dtype.bytes
                return {"shared": nbytes / SHARED_BYTES_A_CYCLE}
            case scheduled.TensorCopy():
                copies = at.threads // WARP if stmt.by_each_warp else 1
                return self._box(stmt.tensor, stmt.channel is not None, copies, stmt.receivers)
            case explicit.TmaCopy():
                amounts = self._box(stmt.tensor, stmt.barrier is not None, 1, 1)
                if stmt.barrier is not None and at.in_loop:
                    ring = stmt.tile.buffer
                    amounts[Ring(ring, max(ring.size // math.prod(stmt.tile.extents), 1))] = 1
                return amounts
            case explicit.CpAsync():
                nbytes = stmt.nbytes * (at.lanes or at.threads)
                return {"moved": nbytes, self._traffic(stmt.src.buffer, stmt.src.args): nbytes}
            case scheduled.ChannelOp(kind="acquire") if at.in_loop:
                return {Ring(stmt.channel, stmt.channel.stages): 1, "locksteps": stmt.channel.blocks > 1}
            case scheduled.Wait(on="gemm", pending=0):
                return {"drains": 1}
            case scheduled.ChannelOp(kind="wait") | explicit.MbarrierOp(kind="wait") | ir.Barrier() | scheduled.Wait():
                return {"syncs": 1}
            case ir.Reduce() | ir.Scan():
                joins = 4 * getattr(stmt, "across_lanes", True)
                return {"issue": (math.prod(stmt.src.extents) + 2 * joins * at.threads) / LANES, "syncs": joins}
            case ir.Let() | ir.Store() | ir.Atomic():
                return self._elementwise(stmt, at)
        return {}

    def _tensor_rate(self, emitter: str, dtype: DType) -> float:
        rates = self._rates
        return rates.float64 if dtype.bytes == 8 else rates.tensor.get(emitter, rates.tensor["mma"]) * 2 / dtype.bytes

    def _gemm(self, gemm: ir.Gemm) -> dict[Any, Any]:
        (m, n, k), plan, dtype = gemm.mnk, gemm.plan or ir.GemmPlan("mma", 1, 1), gemm.a.buffer.dtype
        m, n = round_up(m, _WARP_ROWS * plan.warps_m), round_up(n, MMA_N * plan.warps_n)
        # How often each operand is read from shared memory.
        reads = {"mma": (plan.warps_n, plan.warps_m), "wgmma": (plan.warps_n, m // WGMMA_M)}.get(plan.emitter, (1, 1))
        operands = zip((gemm.a, gemm.b), (m, n // plan.blocks), reads, strict=True)
        nbytes = sum(rows * k * dtype.bytes * times for x, rows, times in operands if x.buffer.scope == "shared")
        # A tcgen05.mma of 64 rows leaves half of the lanes idle.
        busy_rows = 2 * m if plan.emitter == "tcgen05" and m % ROWS[0] else m
        cycles = 2 * busy_rows * n * k / self._tensor_rate(plan.emitter, dtype)
        amounts = {"tensor": cycles, "shared": nbytes / SHARED_BYTES_A_CYCLE}
        if plan.emitter == "mma":
            amounts["issue"] = (
                m * n * k * dtype.bytes / (_WARP_ROWS * MMA_N * 32) * WARP + nbytes / VECTOR_BYTES
            ) / LANES
        return amounts

    def _traffic(self, tensor: Buffer, indices: Iterable[Expr]) -> Traffic:
        origins = {var for index in (*indices, *tensor.geometry) for var in self.samples.origins(index)}
        return Traffic(tensor.root, frozenset(n for n, var in enumerate(self._context.kernel.block) if var in origins))

    def _box(self, region: Region, is_load: bool, copies: int, receivers: int) -> dict[Any, Any]:
        tensor = region.buffer
        nbytes = copies * math.prod(region.extents) * tensor.dtype.bytes
        inside = 1.0  # what overhangs the tensor is not fetched
        sides = [(side, extent) for side, extent in zip(region.extents, tensor.shape, strict=True) if side > 1]
        for position, (side, extent) in enumerate(sides):
            span = side * (copies if position == 0 else 1)
            size = max(self.number(extent, span), 1)
            inside *= size / round_up(size, span)
        landing = nbytes * receivers
        amounts = {"shared": landing / SHARED_BYTES_A_CYCLE, self._traffic(tensor, region.start): landing * inside}
        if not is_load:
            return amounts | {"stored": nbytes * inside}
        alignment = row_alignment(tensor, lambda step: self.number(step, 0))
        row = region.extents[-1] * tensor.dtype.bytes
        lines = math.ceil(row / LINE)
        wasted = nbytes / lines * (1 - alignment / LINE) if alignment < LINE else nbytes * (lines * LINE / row - 1)
        return amounts | {
            "moved": landing * inside,
            "straddled": wasted * inside,
            "spared": (landing - nbytes) * inside,
            "fetching": fetch_cycles(nbytes, alignment) if alignment < LINE else 0,
        }

    def _elementwise(self, stmt: ir.Let | ir.Store | ir.Atomic, at: _Place) -> dict[Any, Any]:
        lanes, own = at.lanes or at.threads, {**at.extents} if at.lanes else {self._context.kernel.thread: at.threads}
        wide = {var for var, extent in at.extents.items() if extent > 1}

        def varies(expr: Expr) -> bool:
            return not wide or wide <= self.samples.origins(expr)

        count, special = instructions(stmt.value, varies, self._context.options.fast_math)
        amounts: dict[Any, Any] = {"issue": count * lanes / LANES, "special": special * lanes / self._rates.special}
        place = None if isinstance(stmt, ir.Let) else stmt.place
        for element in dict.fromkeys(e for e in stmt.elements() if e.buffer.scope in ("global", "shared")):
            nbytes = self._bytes(element, own)
            more: dict[Any, Any] = {"issue": nbytes / VECTOR_BYTES / LANES}
            if element.buffer.scope == "shared":
                more["shared"] = nbytes / SHARED_BYTES_A_CYCLE
            else:
                more[self._traffic(element.buffer, element.args)] = nbytes
                more["stored" if element is place else "moved"] = nbytes * (1 + isinstance(stmt, ir.Atomic))
                more["stalls"] = (element is not place and not at.lanes) / _SCALAR_LOADS_IN_FLIGHT
            for what, amount in more.items():
                amounts[what] = amounts.get(what, 0) + amount
        return amounts

    def _bytes(self, element: Load, extents: Mapping[Var, int]) -> float:
        """That all threads touch together, in whole sectors."""

        def spanned(indices: Iterable[Expr]) -> int:
            origins = {var for index in indices for var in self.samples.origins(index)}
            return math.prod(extent for var, extent in extents.items() if var in origins)

        size = element.buffer.dtype.bytes
        run = spanned(element.args[-1:]) * size
        return spanned(element.args) * size * (max(SECTOR / max(run, 1), 1) if element.buffer.scope == "global" else 1)
