"""A launch, reduced to the numbers that its time depends on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tilec.analysis.liveness import SCALAR_REGISTERS, Liveness
from tilec.cost.counting import Ring, Traffic, WorkCounter
from tilec.cost.rates import Rates, rates_of
from tilec.cost.requests import filled_sms
from tilec.hardware.occupancy import block_limits
from tilec.hardware.registers import GRANULE
from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM, WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import Var
from tilec.ir.scheduled import WarpStore
from tilec.ir.stmt import LOOPS, Block, If, Stmt, replace_statements, walk
from tilec.math import round_up
from tilec.plan import Plan
from tilec.plan.order import Order, Panels

LIKELY_SIZE = 4096  # stands for a size that only the launch knows
_L2_KEPT = 0.4  # the share of L2 that keeps a tensor from one wave to the next


@dataclass(frozen=True)
class Phase:
    """What the average tile does, inside its loops or outside them."""

    tensor: float = 0  # cycles of the tensor cores,
    shared: float = 0  # of shared memory,
    issue: float = 0  # of the warp schedulers,
    special: float = 0  # of the special-function units,
    fetching: float = 0  # and of TMA, for rows that start anywhere in a cache line
    moved: float = 0  # bytes that arrive from L2,
    spared: float = 0  # those of them that another block fetched,
    straddled: float = 0  # and those that share their cache lines but are not wanted
    stored: float = 0
    syncs: float = 0
    drains: float = 0
    locksteps: float = 0
    stalls: float = 0  # loads for which the threads wait


@dataclass(frozen=True)
class Workload:
    tiles: int
    loop: Phase
    edge: Phase
    longest: float  # the longest tile's loops, over the average
    is_guessed: bool  # a tensor's values decide a loop's length
    memory: float  # bytes to and from the GPU's memory, for the whole launch
    fills: float  # of a tile's most strained ring,
    stages: int  # its depth,
    rings: int  # and how many rings take turns
    warpgroups: float  # that work on one tile
    blocks_per_sm: int
    most_blocks: int  # at once, on the whole GPU
    cluster: int
    spare_registers: int  # of a thread; negative if it spills
    has_producer: bool
    starts_early: bool
    taken: frozenset[str]  # the schedule's decisions


def likely_workload(plan: Plan, context: Context) -> Workload:
    """On the target's usual card, with a guess for each size that only the launch knows."""
    return measure(plan, context, rates_of(context.target), dict.fromkeys(context.refined, LIKELY_SIZE))


def measure(plan: Plan, context: Context, rates: Rates, sizes: Mapping[Var, int]) -> Workload:
    counter = WorkCounter(context, rates, sizes)
    tally = counter.tally(tuple(stmt for role in reversed(plan.roles) for stmt in one_tile(role.body, plan)))
    means = {key: float(np.mean(amount)) for key, amount in tally.items()}
    loop, edge = (
        Phase(**{what: x for (in_loop, what), x in means.items() if in_loop is inside and isinstance(what, str)})
        for inside in (True, False)
    )
    length = sum(tally.get((True, what), 0) for what in ("tensor", "issue", "shared"))
    rings = {what: fills for (_, what), fills in means.items() if isinstance(what, Ring) and fills}
    ring = max(rings, key=lambda ring: rings[ring] / ring.stages, default=Ring(None, 1))
    needed = Liveness(plan.consumer, context).registers(plan.consumer)
    blocks, registers = _occupancy(plan, context, needed)
    most = min(filled_sms(rates.sms, math.prod(plan.work.cluster)) * blocks, context.options.max_sms or math.inf)
    traffic: dict[Traffic, float] = {}
    for (_, what), nbytes in means.items():
        if isinstance(what, Traffic):
            traffic[what] = traffic.get(what, 0) + nbytes
    return Workload(
        tiles=math.prod(map(round_up, counter.grid, plan.work.cluster_sides)),  # spare blocks run too
        loop=loop,
        edge=edge,
        longest=float(np.max(length) / np.mean(length)) if np.any(length) else 1.0,
        is_guessed=bool(counter.guessed),
        memory=_memory_bytes(traffic, counter, _window(counter.grid, plan.work.order, int(most)), rates),
        fills=rings.get(ring, 0),
        stages=ring.stages,
        rings=len(rings) if plan.producer else 1,
        warpgroups=context.kernel.threads / WARPGROUP,
        blocks_per_sm=blocks,
        most_blocks=int(most),
        cluster=math.prod(plan.work.cluster),
        spare_registers=registers - needed,
        has_producer=bool(plan.producer),
        starts_early=plan.dependent_launch,
        taken=plan.decisions,
    )


def one_tile(role: Block, plan: Plan) -> Block:
    """Takes away the loop over tiles. Deferred stores are counted as the last tile's, which follow that loop."""
    loops = [stmt for stmt in role if isinstance(stmt, LOOPS)]
    if not plan.work.is_persistent or not loops:
        return role
    loop = max(loops, key=lambda stmt: sum(1 for _ in walk(stmt.body)))
    if "defer_stores" not in plan.decisions:
        return loop.body

    def stores(block: Iterable[Stmt]) -> list[Stmt]:
        return [stmt for stmt in walk(block) if isinstance(stmt, WarpStore)]

    guards = [s for s in walk(loop.body) if isinstance(s, If) and s.condition.reads_memory and stores([s])]
    return (*replace_statements(loop.body, dict.fromkeys(guards, ())), *stores(role[role.index(loop) + 1 :]))


def _occupancy(plan: Plan, context: Context, needed: int) -> tuple[int, int]:
    """The blocks that an SM holds, and the registers that each thread may have."""
    planned = plan.registers
    limit = min(MAX_REGISTERS, REGISTERS_PER_SM // (plan.threads * (planned.blocks_per_sm or 1)) // GRANULE * GRANULE)
    used = planned.at_launch or min(limit, needed + SCALAR_REGISTERS)
    limits = block_limits(context.target, plan.threads, used, plan.storage.allocation, plan.storage.tmem_allocation)
    return max(min(limits.values()), 1), planned.consumer or limit


def _memory_bytes(traffic: Mapping[Traffic, float], counter: WorkCounter, window: list[float], rates: Rates) -> float:
    """A tensor that stays in L2 comes in once. Of a larger one, the tiles that run together share what they can."""
    total = 0.0
    for tensor in dict.fromkeys(each.tensor for each in traffic):
        parts = {
            each.axes: nbytes * math.prod(counter.grid) for each, nbytes in traffic.items() if each.tensor is tensor
        }
        shared = sum(n / math.prod(window[a] for a in range(3) if a not in axes) for axes, n in parts.items())
        size = math.prod(counter.number(extent, 1 << 30) for extent in tensor.shape) * tensor.dtype.bytes
        once = min(size, sum(parts.values()))
        missed = max(1 - _L2_KEPT * rates.l2_bytes / max(size, 1), 0)
        total += once + missed * max(shared - once, 0)
    return total


def _window(grid: tuple[int, ...], order: Order, wave: int) -> list[float]:
    """The extents of the part of the grid that runs at one time."""
    window, left = [1.0, 1.0, 1.0], float(wave)
    if isinstance(order, Panels):
        down = 1 - order.across
        window[down] = max(min(grid[down], order.height), 1)
        left /= window[down]
    for axis in range(3):
        grown = max(min(grid[axis] / window[axis], left), 1)
        window[axis], left = window[axis] * grown, left / grown
    return window
