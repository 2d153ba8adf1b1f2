"""A program's plans with their price, for the kernel as built and for changes to it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilec.backends.lowering import lower
from tilec.compiler import planned_launches
from tilec.cost.counting import WorkCounter
from tilec.cost.cycles import Duration, duration
from tilec.cost.rates import FITTED, Fit, Rates, rates_of
from tilec.cost.workload import Workload, measure, one_tile
from tilec.errors import Remark
from tilec.hardware.targets import Target
from tilec.inference.slow_paths import remark_on_slow_paths
from tilec.ir.context import Context
from tilec.ir.expr import Var
from tilec.ir.journal import WHOLE, Journal, SlowPath
from tilec.ir.program import Program
from tilec.ir.stmt import TILE_OPS, Atomic, Block, Gemm, Let, Parallel, Stmt, Store, walk, walk_paths
from tilec.options import Options
from tilec.passes.thread_ranges import assign_thread_ranges
from tilec.plan import Plan

_IN_THE_PLAN = ("conversion", "view")  # slow paths that are statements, which the model counts already
_MOST_WASTED = 0.95


@dataclass(frozen=True)
class Priced:
    """One launch."""

    plan: Plan
    context: Context
    sizes: Mapping[Var, int]
    follows: bool  # another launch of the program
    has_stack: bool = True  # ptxas may keep in registers an array that the compiler expects on the stack

    @property
    def rates(self) -> Rates:
        return rates_of(self.context.target)

    @functools.cached_property
    def load(self) -> Workload:
        """The model takes each load into registers for a stall, also one that starts an iteration early."""
        load = measure(self.plan, self.context, self.rates, self.sizes)
        hidden = sum(
            self.amounts(stmt)["stalls"] * n
            for (in_loop, stmt), n in self.runs.items()
            if in_loop and stmt in self.early
        )
        return replace(load, loop=replace(load.loop, stalls=max(load.loop.stalls - hidden, 0)))

    @functools.cached_property
    def bodies(self) -> dict[str, Block]:
        """What each role does for one tile."""
        return {role.name: one_tile(role.body, self.plan) for role in self.plan.roles}

    @functools.cached_property
    def early(self) -> set[Stmt]:
        return set(walk(stmt for stmt in walk(self.bodies["consumer"]) if stmt.lag < 0))

    @functools.cached_property
    def runs(self) -> dict[tuple[bool, Stmt], float]:
        """How often one tile runs each piece of the threads' own work, by (inside a loop?, statement)."""
        body = self.bodies["consumer"]
        once: dict[Stmt, dict[Stmt, float]] = {
            stmt: {stmt: 1}
            for stmt, parents in walk_paths(body)
            if isinstance(stmt, (*TILE_OPS, Let, Store, Atomic))
            and not (isinstance(stmt, Gemm) or stmt.queue or any(isinstance(parent, Parallel) for parent in parents))
        }
        tally = WorkCounter(self.context, self.rates, self.sizes, once).tally(body)
        return {key: float(np.mean(runs)) for key, runs in tally.items() if key[1] in once}

    @property
    def journal(self) -> Journal:
        assert self.context.journal is not None
        return self.context.journal

    @property
    def slow_paths(self) -> list[SlowPath]:
        return [path for path in self.journal.slow_paths if self.has_stack or path.topic != "stack"]

    def time(self, load: Workload | None = None, fit: Fit = FITTED) -> Duration:
        """With its slow paths but without spills, which only ptxas knows."""
        cycles, bound = duration(replace(load or self.load, spare_registers=0), self.rates, fit, self.follows)
        wasted = min(sum(path.share for path in self.slow_paths if path.topic not in _IN_THE_PLAN), _MOST_WASTED)
        if wasted > 0.5:
            bound = "memory" if max(self.slow_paths, key=lambda path: path.share).topic == "stack" else "shared memory"
        return Duration(cycles + (cycles - self.launch_cycles(fit)) * wasted / (1 - wasted), bound)

    def launch_cycles(self, fit: Fit = FITTED) -> float:
        return duration(replace(self.load, tiles=0), self.rates, fit, self.follows).cycles

    @functools.cached_property
    def _as_written(self) -> tuple[float, list[Stmt]]:
        peak = replace(self.rates, tensor={"mma": max(self.rates.tensor.values())})
        counter = WorkCounter(self.context, peak, self.sizes)
        # From this pass on a test of the thread's number is a range of threads, and no branch that may not be taken.
        ranged = next(each for each in self.journal.snapshots if each.name == assign_thread_ranges.__name__)
        tally = counter.tally(ranged.roles[WHOLE])
        each = sum(float(np.mean(amount)) for (_, what), amount in tally.items() if what == "tensor")
        return each * math.prod(counter.grid), counter.guessed

    @property
    def least_tensor_cycles(self) -> float:
        """Of one SM, for the GEMMs as they are written, with the target's fastest instruction."""
        return self._as_written[0]

    @property
    def guessed_loops(self) -> list[Stmt]:
        return self._as_written[1]

    @functools.cached_property
    def least_bytes(self) -> float:
        """To and from the GPU's memory, if L2 kept everything."""
        return measure(self.plan, self.context, replace(self.rates, l2_bytes=1 << 62), self.sizes).memory

    @property
    def limits(self) -> dict[str, float]:
        """In cycles."""
        memory = self.least_bytes / self.rates.memory * self.rates.hertz
        return {"memory": memory, "tensor cores": self.least_tensor_cycles / self.rates.sms}

    @functools.cached_property
    def _counter(self) -> WorkCounter:
        return WorkCounter(self.context, self.rates, self.sizes)

    def amounts(self, stmt: Stmt) -> defaultdict[object, float]:
        """What one run of a statement asks of each unit, by the fields of `Phase`."""
        amounts: defaultdict[object, float] = defaultdict(float)
        for (_, what), amount in self._counter.tally((stmt,)).items():
            amounts[what] += float(np.mean(amount))
        return amounts


def total_cycles(launches: Sequence[Priced]) -> float:
    return sum(launch.time().cycles for launch in launches)


def replanned(program: Program, target: Target, options: Options, like: Sequence[Priced]) -> list[Priced]:
    """Schedules a changed program for the sizes of `like`. It may raise `ResourceError`."""
    launches = []
    for at, (_, plan, context) in enumerate(planned_launches(program, target, options, journal=True)):
        remark_on_slow_paths(plan, context)
        launches.append(replace(like[min(at, len(like) - 1)], plan=plan, context=context, follows=at > 0))
    return launches


def remarks_of(launches: Sequence[Priced]) -> list[Remark]:
    """Of plans that have not been lowered yet. Some decisions are made only then."""
    for launch in launches:
        lower(launch.plan, launch.context)
    return [remark for launch in launches for remark in launch.context.remarks]
