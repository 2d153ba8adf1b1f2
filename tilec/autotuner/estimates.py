"""The cost model as users see it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilec.autotuner.names import unknown_name
from tilec.cost.rates import FITTED, Rates, rates_of
from tilec.errors import ArgumentError, ProgramError
from tilec.hardware.targets import Target
from tilec.ir.expr import Var
from tilec.ir.printer import format_block
from tilec.ir.program import Program
from tilec.options import Facts, Options
from tilec.runtime.configs import make_options
from tilec.runtime.targets import parse_target

if TYPE_CHECKING:
    from tilec.cost.workload import Workload
    from tilec.frontend import PrimFunc


@dataclass(frozen=True)
class Estimate:
    """Good for ranking one program's block shapes, and no promise of a time. The details are the longest launch's."""

    ms: float
    bound: str
    """"tensor cores", "shared memory", "arithmetic", "special functions", "L2", "memory", "latency" or "launch"."""
    waves: float
    blocks_per_sm: int
    tensor_ms: float
    """The time that the tensor cores would need if they never waited."""
    l2_bytes: float
    memory_bytes: float
    _workloads: tuple[Workload, ...] = field(repr=False, compare=False, default=())


class CostModel:
    """Estimates a program's time without nvcc or a GPU: `CostModel(program, target).estimate(m=4096)`."""

    def __init__(self, func: PrimFunc, target: object = None, pass_configs: Mapping[str, object] | None = None) -> None:
        if not isinstance(program := getattr(func, "program", None), Program):
            raise ProgramError(f"CostModel takes a function decorated with @T.prim_func, not {func!r}")
        self._planned = Planned(program, parse_target(target), make_options(program, pass_configs, None), Facts())

    def estimate(self, /, **sizes: int) -> Estimate:
        """`sizes` gives each dynamic size by name, and may give integer scalars."""
        program = self._planned.program
        names = [var.name for var in variables_of(program)]
        for name in sizes:
            if name not in names:
                raise unknown_name(f"`{name}` is no dynamic size or scalar of {program.name}", name, names)
        if missing := [var.name for var in program.sizes if var.name not in sizes]:
            raise ArgumentError(f"an estimate of {program.name} needs a value for {', '.join(missing)}", program.loc)
        return self._planned.estimate(sizes, rates_of(self._planned.target))


def variables_of(program: Program) -> list[Var]:
    """The dynamic sizes and the scalars."""
    return [x for x in (*program.sizes, *program.params) if isinstance(x, Var) and x not in program.pointers]


def facts_of(program: Program, sizes: Mapping[str, int | float]) -> Facts:
    """Those of a call with these sizes and aligned tensors."""
    from tilec.compiler import hoped_divisors

    common = ((math.gcd(int(sizes.get(var.name, 0)), hoped), hoped) for var, hoped in hoped_divisors(program))
    return Facts(divisors=tuple((at, divisor) for at, (divisor, hoped) in enumerate(common) if divisor < hoped))


class Planned:
    """A program with the schedule of each of its launches."""

    def __init__(self, program: Program, target: Target, options: Options, facts: Facts) -> None:
        from tilec import compiler

        self.program, self.target, self._options = program, target, options
        launches = compiler.planned_launches(program, target, options, facts)
        self._plans = [(plan, context) for _, plan, context in launches]

    def digest(self) -> str:
        """Equal for options that make no difference to this program."""
        parts: list[object] = [self._options.fast_math, self._options.compile_flags, self._options.max_sms]
        for plan, _ in self._plans:
            parts += [*map(format_block, (plan.producer, plan.issuer, plan.consumer)), plan.work.grid, plan.registers]
            parts += [plan.work.cluster, plan.dependent_launch, plan.storage.nbytes]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def estimate(self, sizes: Mapping[str, int | float], rates: Rates) -> Estimate:
        from tilec.cost.cycles import duration
        from tilec.cost.workload import measure

        known = {v: int(sizes[v.name]) for v in variables_of(self.program) if v.name in sizes and v.dtype.is_integer}
        loads = [measure(plan, context, rates, known) for plan, context in self._plans]
        durations = [duration(load, rates, FITTED, follows=at > 0) for at, load in enumerate(loads)]
        longest, cycle = durations.index(max(durations)), 1e3 / rates.hertz
        return Estimate(
            ms=sum(each.cycles for each in durations) * cycle,
            bound=durations[longest].bound,
            waves=loads[longest].tiles / loads[longest].most_blocks,
            blocks_per_sm=loads[longest].blocks_per_sm,
            tensor_ms=sum(x.tiles * (x.loop.tensor + x.edge.tensor) for x in loads) / rates.sms * cycle,
            l2_bytes=sum(x.tiles * (p.moved - p.spared + p.stored) for x in loads for p in (x.loop, x.edge)),
            memory_bytes=sum(x.memory for x in loads),
            _workloads=tuple(loads),
        )
