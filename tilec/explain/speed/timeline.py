"""Plays one tile of a plan with the cost model's durations: which role works, and which waits, at each moment.

Long loops are cut to their first iterations and their last. All warps of a role are taken to run in step.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilec.cost.counting import UNKNOWN_ITERATIONS
from tilec.cost.iterations import OperationCycles
from tilec.cost.rates import FITTED
from tilec.explain.speed.facts import Interval
from tilec.explain.speed.model import Priced
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.explicit import MbarrierOp, WaitGroups
from tilec.ir.expr import Expr, Var
from tilec.ir.scheduled import Channel, ChannelOp, Commit, Gather, TensorCopy, Wait, channel_of, channels_of
from tilec.ir.stmt import LOOPS, TILE_OPS, Block, For, Gemm, If, Let, OnThreads, Stmt, walk

TENSOR_CORES, LOADS, STORES = "tensor cores", "loads", "stores"
ITERATIONS = 4
_LONGEST_UNROLLED = 16
_LEAST_SHOWN = 4 * FITTED.sync  # cycles; issuing an asynchronous operation is drawn so long, or it would not be seen


def timeline(launch: Priced) -> tuple[Interval, ...]:
    """Empty where the program orders its threads itself, since only a simulation can follow that."""
    kernel = launch.context.kernel
    if kernel.mbarriers or any(isinstance(stmt, OnThreads) and stmt.count > 1 for stmt in walk(kernel.body)):
        return ()
    return _Player(launch).play()


class _Player:
    def __init__(self, launch: Priced) -> None:
        self.launch, self.cycles, plan = launch, OperationCycles(launch.context), launch.plan
        self.bodies = launch.bodies
        inside = {stmt for body in self.bodies.values() for stmt in walk(body)}
        outside = (s for role in plan.roles for s in role.body if isinstance(s, ChannelOp) and s.kind != "drain")
        self.between_tiles = set(channels_of(tuple(stmt for stmt in outside if stmt not in inside)))
        self.values: dict[Var, Any] = {var: np.int64(size) for var, size in launch.sizes.items()}
        for var, extent in zip(launch.context.kernel.block, launch.context.kernel.grid, strict=True):
            self.values[var] = np.int64((self.number(extent, self.values) or 0) // 2)
        self.intervals: list[Interval] = []
        self.clock: defaultdict[str, float] = defaultdict(float)  # of each row
        self.filled: defaultdict[Channel, list[float]] = defaultdict(list)
        self.freed: defaultdict[Channel, dict[str, list[float]]] = defaultdict(dict)  # by each role that reads it
        for role, body in self.bodies.items():
            for stmt in walk(body):
                if isinstance(stmt, ChannelOp) and stmt.kind in ("release", "retire"):
                    self.freed[stmt.channel][role] = []
        self.advances: Counter[tuple[str, Channel]] = Counter()
        self.landing: defaultdict[Channel | None, float] = defaultdict(float)  # None stands for plain cp.async
        self.groups: defaultdict[str, list[float]] = defaultdict(list)  # when each group of a queue is over

    def play(self) -> tuple[Interval, ...]:
        """Always goes on with the role that can do so the earliest."""
        pending = {role: list(self.flattened(body, dict(self.values)))[::-1] for role, body in self.bodies.items()}
        while roles := [role for role, statements in pending.items() if statements]:
            ready = {role: self.ready(role, pending[role][-1]) for role in roles}
            # All are blocked only if a branch that the data decides was guessed wrongly.
            role = min(roles, key=lambda role: (ready[role] is None, max(ready[role] or 0, self.clock[role])))
            stmt = pending[role].pop()
            self.occupy(role, stmt, (ready[role] or 0) - self.clock[role], _awaited(stmt), is_stall=True)
            self.run(role, stmt)
        rows = [*reversed(self.bodies), LOADS, TENSOR_CORES, STORES]
        return tuple(sorted(self.intervals, key=lambda interval: rows.index(interval.row)))

    def number(self, expr: Expr, values: dict[Var, Any]) -> int | None:
        return int(evaluate(expr, values)) if is_enumerable(expr, values) else None

    def flattened(self, block: Block, values: dict[Var, Any]) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Let) and stmt.var not in self.values:
                if is_enumerable(stmt.value, values):
                    values[stmt.var] = evaluate(stmt.value, values)
            elif isinstance(stmt, If):
                yield from self.flattened(
                    stmt.otherwise if self.number(stmt.condition, values) == 0 else stmt.then, values
                )
            elif isinstance(stmt, LOOPS) and any(
                isinstance(s, (*TILE_OPS, ChannelOp, TensorCopy)) for s in walk([stmt])
            ):
                for index in self.iterations(stmt, values):
                    yield from self.flattened(stmt.body, values | {var: np.int64(index) for var in stmt.binds})
            elif stmt.blocks and not isinstance(stmt, (*TILE_OPS, *LOOPS)):
                yield from self.flattened(stmt.blocks[0], values)
            elif channel_of(stmt) not in self.between_tiles:
                yield stmt

    def iterations(self, loop: Stmt, values: dict[Var, Any]) -> list[int]:
        count = self.number(loop.extent, values) if isinstance(loop, For) else None
        count = UNKNOWN_ITERATIONS if count is None else count
        most = 2 if any(isinstance(stmt, For) and stmt.stages for stmt in walk(loop.blocks[0])) else ITERATIONS
        most = _LONGEST_UNROLLED if isinstance(loop, For) and loop.kind != "serial" else most
        return list(range(count)) if count <= most else [*range(most - 1), count - 1]

    def ready(self, role: str, stmt: Stmt) -> float | None:
        """When what the statement waits for is there. None if another role has yet to say."""
        match stmt:
            case ChannelOp(kind="acquire" | "reserve" | "claim", channel=channel):
                lap = len(self.filled[channel]) - channel.stages
                readers = self.freed[channel].values() if lap >= 0 else ()
                return max((times[lap] for times in readers), default=0) if all(lap < len(x) for x in readers) else None
            case ChannelOp(kind="wait", channel=channel):
                return next(iter(self.filled[channel][self.advances[role, channel] :]), None)
            case Wait() | WaitGroups():
                return max(self.groups[stmt.on][: -stmt.pending or None], default=0)
            case MbarrierOp(kind="wait"):  # the compiler's own, for tcgen05
                return self.clock[TENSOR_CORES]
        return 0

    def run(self, role: str, stmt: Stmt) -> None:
        now, amounts = self.clock[role], self.launch.amounts(stmt)
        match stmt:
            case ChannelOp(kind="commit" | "publish"):
                self.filled[stmt.channel].append(max(now, self.landing[stmt.channel]))
            case ChannelOp(kind="finish"):
                self.filled[stmt.channel].append(max(now, self.clock[TENSOR_CORES]))
            case ChannelOp(kind="release" | "retire"):
                self.freed[stmt.channel][role].append(max(now, self.clock[TENSOR_CORES] * (stmt.kind == "retire")))
            case ChannelOp(kind="advance"):
                self.advances[role, stmt.channel] += 1
            case Commit():
                self.groups["cp_async"].append(self.landing[None])
            case Gemm():
                end = self.occupy(TENSOR_CORES, stmt, self.cycles(stmt), earliest=now)
                self.groups["gemm"].append(end)
                self.occupy(role, stmt, _LEAST_SHOWN if stmt.is_asynchronous else end - now)
            case _ if isinstance(stmt, TensorCopy | Gather) or stmt.queue:
                row, delay = (LOADS, FITTED.latency) if amounts["moved"] else (STORES, 0)
                cycles = (amounts["moved"] + amounts["stored"]) / FITTED.port
                self.landing[channel_of(stmt)] = self.occupy(row, stmt, cycles, earliest=now + delay)
                self.occupy(role, stmt, _LEAST_SHOWN)
            case _ if isinstance(stmt, (*TILE_OPS, *LOOPS)):
                if amounts["moved"]:
                    end = self.occupy(LOADS, stmt, amounts["moved"] / FITTED.port, earliest=now + FITTED.latency)
                    self.occupy(
                        role,
                        stmt,
                        0 if stmt in self.launch.early else end - now,
                        "waits for global memory",
                        is_stall=True,
                    )
                self.occupy(STORES, stmt, amounts["stored"] / FITTED.port, earliest=self.clock[role])
                self.occupy(role, stmt, self.cycles(stmt))

    def occupy(
        self, row: str, stmt: Stmt, cycles: float, what: str = "", earliest: float = 0, is_stall: bool = False
    ) -> float:
        """Returns when the row is free again. Bars of one line that touch become one."""
        if cycles > 0:
            start = max(self.clock[row], earliest)
            new = Interval(row, start, start + cycles, stmt.loc, what or stmt.loc.text, is_stall)
            last = next((interval for interval in reversed(self.intervals) if interval.row == row), None)
            if last and row in self.bodies and replace(last, start=start, end=new.end) == new and last.end == start:
                self.intervals.remove(last)
                new = replace(new, start=last.start)
            self.intervals.append(new)
            self.clock[row] = new.end
        return self.clock[row]


def _awaited(stmt: Stmt) -> str:
    if isinstance(stmt, ChannelOp):
        return (
            f"waits for {stmt.channel.name}"
            if stmt.kind == "wait"
            else f"waits for a free stage of {stmt.channel.name}"
        )
    return "waits for cp.async" if getattr(stmt, "on", "") == "cp_async" else "waits for the tensor cores"
