"""The parts of `explanation.speed`. Their fields are the keys of its JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec.errors import Loc
from tilec.explain.facts import NOT_IN_JSON


@dataclass(frozen=True)
class Finding:
    """One loss. `gain` is the share of the time that its cure would save; None if the cost model cannot see it."""

    topic: str
    loc: Loc
    cause: str
    advice: str
    gain: float | None
    is_upper_bound: bool = False  # the gain if this cost vanished altogether, and not that of a known change


@dataclass(frozen=True)
class LineCount:
    loc: Loc | None  # None for instructions that ptxas gives no line of the program
    units: Mapping[str, int]


@dataclass(frozen=True)
class HotLoop:
    """An innermost loop of the SASS. The counts are a warp's instructions in one pass through it."""

    loc: Loc
    role: str
    unrolled: int | None  # the program's iterations in one pass, where its GEMMs or copies tell
    instructions: int
    conditional: int  # those of them that a branch may skip
    live_registers: int
    units: Mapping[str, int]
    lines: tuple[LineCount, ...]
    is_whole_kernel: bool = False  # a kernel without a loop counts as one


@dataclass(frozen=True)
class Interval:
    """A bar of the timeline, in cycles."""

    row: str  # a role, or the unit that works for it
    start: float
    end: float
    loc: Loc
    what: str
    is_stall: bool = False


@dataclass(frozen=True)
class KernelSpeed:
    """One launch. Without nvcc or nvdisasm it has no loops and no registers."""

    entry: str
    loops: tuple[HotLoop, ...]
    live_registers: Mapping[str, int]  # by role, the most that a thread holds at one instruction
    timeline: tuple[Interval, ...] = field(metadata=NOT_IN_JSON)


@dataclass(frozen=True)
class Speed:
    """The cost model's view, for the target's usual card. Nothing here is measured."""

    ms: float
    bound: str  # the unit that is busiest in the longest launch, or "latency" or "launch"
    limit_ms: float  # the roofline: the GEMMs at the peak rate, or each tensor moved once, whichever takes longer
    limited_by: str  # "tensor cores" or "memory"
    assumptions: tuple[str, ...]
    findings: tuple[Finding, ...]
    kernels: tuple[KernelSpeed, ...]
