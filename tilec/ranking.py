"""Ranks the plans to try when ptxas finds that one needs more registers than it has, or serialises its wgmmas.

Each candidate gives up one thing. The cost model prices it, and liveness says how many registers it frees.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilec.analysis.liveness import REGISTER_BYTES, Liveness
from tilec.backends.lowering import lower
from tilec.compiler import planned_launches
from tilec.cost.cycles import duration
from tilec.cost.rates import FITTED, rates_of
from tilec.cost.workload import LIKELY_SIZE, measure
from tilec.errors import ResourceError
from tilec.hardware.registers import with_producer
from tilec.hardware.targets import MAX_REGISTERS, Feature, Target
from tilec.ir.context import Context
from tilec.ir.expr import Var
from tilec.ir.program import Program
from tilec.ir.scheduled import has_busy_producer
from tilec.math import cdiv
from tilec.options import Facts, Options
from tilec.passes.thread_counts import may_have_more_threads
from tilec.plan import Plan

# The decisions that hold registers, with about how many of those are scalars, which liveness does not count.
_SCALARS = {
    "hold_operands": 0,
    "register_operands": 0,
    "early_loads": 2,
    "defer_stores": 8,
    "alternate_tiles": 0,
    "persistent": 16,
    "rotate": 0,
    "defer_release": 1,
    "producer_gathers": 8,
    "role_registers": 0,
    "more_stages": 0,
    "unroll_loads": 64,
}
_SCALARS_OF_THE_LANE = 8  # those of a persistent block's that `reread_lane` frees
_IN_FLIGHT = ("rotate", "defer_release")  # which keep wgmmas running beside other work
_MOST_MISSING = 24  # registers. A value may be spilled in several places, so a report overstates them.
_NOISE = 0.005  # the share of the time below which estimates count as equal


@dataclass(frozen=True)
class Candidate:
    options: Options
    cycles: float
    spare_registers: int
    overlaps_less: bool = False


def ranked_candidates(
    program: Program, target: Target, options: Options, facts: Facts, spill_bytes: int
) -> Iterator[Options]:
    """Those that are likely to cure the fault first, and among them the fastest. With no spills it is serialisation."""
    plans = _plans(program, target, options, facts)
    if spill_bytes and options.more_threads is None and any(_needs_more_threads(*planned) for planned in plans):
        yield replace(options, more_threads=True)
    if spill_bytes and options.hoist_loads and any(_holds_loads(plan, context) for plan, context in plans):
        yield replace(options, hoist_loads=False)  # those loads then hit in L1, as a spill would at best
    if spill_bytes and options.packed_floats and target.has(Feature.PACKED_FLOAT32):
        yield replace(options, packed_floats=False)  # whose operands must lie in aligned pairs of registers
    if not options.lean_producer and any(_may_grow(plan, context) for plan, context in plans):
        yield replace(options, lean_producer=True)  # this costs the consumers nothing
    base = replace(options, lean_producer=False)
    present = _priced(program, base, _plans(program, target, base, facts) if options.lean_producer else plans)
    candidates = []
    for change in _changes(plans, options):
        with contextlib.suppress(ResourceError):
            changed = replace(base, **change)
            others = _plans(program, target, changed, facts)
            # Another decision would spend the registers that this one frees.
            if spenders := [x for x in _SCALARS if x in _taken(others) - _taken(plans) and getattr(base, x) is None]:
                forbidden: dict[str, Any] = dict.fromkeys(spenders, False)
                changed = replace(changed, **forbidden)
                others = _plans(program, target, changed, facts)
            candidate = _priced(program, changed, others)
            candidates.append(replace(candidate, overlaps_less=not change.keys().isdisjoint(_IN_FLIGHT)))
    missing = min(cdiv(spill_bytes, 2 * REGISTER_BYTES), _MOST_MISSING)

    def rank(candidate: Candidate) -> tuple[bool, int, int]:
        freed = candidate.spare_registers - present.spare_registers
        cures = freed >= missing if spill_bytes else candidate.overlaps_less
        return not cures, round(max(candidate.cycles / present.cycles - 1, 0) / _NOISE), -freed

    yield from (candidate.options for candidate in sorted(candidates, key=rank))


def _plans(program: Program, target: Target, options: Options, facts: Facts) -> list[tuple[Plan, Context]]:
    return [(plan, context) for _, plan, context in planned_launches(program, target, options, facts)]


def _needs_more_threads(plan: Plan, context: Context) -> bool:
    """Whether the live fragments alone are more than any thread can hold."""
    if not context.options.insert_barriers or context.teams > 1 or not may_have_more_threads(context.kernel):
        return False
    return Liveness(plan.consumer, context).registers(plan.consumer) > MAX_REGISTERS


def _taken(plans: list[tuple[Plan, Context]]) -> set[str]:
    return {name for plan, _ in plans for name in plan.decisions}


def _holds_loads(plan: Plan, context: Context) -> bool:
    lower(plan, context)
    return any((remark.topic, remark.verdict) == ("hoist_loads", "applied") for remark in context.remarks)


def _may_grow(plan: Plan, context: Context) -> bool:
    if not plan.producer or plan.registers.blocks_per_sm != 1 or context.kernel.role_registers is not None:
        return False
    most = with_producer(context.consumers.size, 1, lean=True, gathers=has_busy_producer(plan.producer)).consumer or 0
    return most > (plan.registers.consumer or MAX_REGISTERS)


def _changes(plans: list[tuple[Plan, Context]], options: Options) -> Iterator[dict[str, Any]]:
    """A decision that the user has forced stays."""
    taken = _taken(plans)
    if options.share_sm and any(plan.producer and plan.registers.blocks_per_sm != 1 for plan, _ in plans):
        yield {"share_sm": False}
    if "persistent" in taken and not options.reread_lane:
        yield {"reread_lane": True}
    for name in _SCALARS:
        if name in taken and getattr(options, name) is None:
            yield {name: False, "reread_lane": False} if name == "persistent" else {name: False}


def _priced(program: Program, options: Options, plans: list[tuple[Plan, Context]]) -> Candidate:
    sizes = dict.fromkeys((x for x in (*program.sizes, *program.params) if isinstance(x, Var)), LIKELY_SIZE)
    cycles, spare = 0.0, []
    for plan, context in plans:
        rates = rates_of(context.target)
        load = measure(plan, context, rates, sizes)
        cycles += duration(load, rates, FITTED).cycles
        scalars = sum(_SCALARS.get(name, 0) for name in plan.decisions)
        is_reread = options.reread_lane and plan.work.is_persistent
        spare.append(load.spare_registers - scalars + (_SCALARS_OF_THE_LANE if is_reread else 0))
    return Candidate(options, cycles, min(spare))
