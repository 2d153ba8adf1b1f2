"""From a workload to the cycles that its launch takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tilec.cost.rates import CROWDED_SHARE, OTHER_TEAM_HIDES, SECOND_ACCUMULATOR_HIDES, SPILL_COST, Fit, Rates
from tilec.cost.workload import Phase, Workload

UNEVEN = 1.05  # the longest tile over the average, from which on their order matters


class Duration(NamedTuple):
    cycles: float
    bound: str  # what takes the longest


def duration(load: Workload, rates: Rates, fit: Fit, follows: bool = False) -> Duration:
    """`follows` if an earlier kernel of the same program comes before it."""
    if follows and load.starts_early and not load.has_producer:  # its blocks are waiting when that one ends
        fit = replace(fit, early_launch=0, block=0)
    launch = (fit.early_launch if load.starts_early else fit.launch) + fit.cluster * (load.cluster > 1)
    if not load.tiles:
        return Duration(launch, "launch")
    wave = min(load.most_blocks, load.tiles)
    waves = math.ceil(load.tiles / wave)
    if load.longest > UNEVEN and waves > 1:  # short tiles fill the gaps that long ones leave
        each, bound = _wave(load, wave, rates, fit)
        is_sorted = "tile_order" in load.taken
        cycles = each * max(load.tiles / wave + fit.tail * (1 if is_sorted else 2 * load.longest), load.longest)
    elif "persistent" in load.taken:  # the fewest blocks that need no more rounds
        each, bound = _wave(load, math.ceil(load.tiles / waves), rates, fit)
        cycles = each * waves * load.longest
        if "alternate_tiles" in load.taken:  # nothing covers the last epilogue
            cycles += _wave(load, math.ceil(load.tiles / waves), rates, fit, takes_turns=False).cycles - each
    else:
        each, bound = _wave(load, wave, rates, fit)
        cycles = each * (waves - 1) + _wave(load, load.tiles - wave * (waves - 1), rates, fit).cycles * load.longest
    if "persistent" in load.taken:  # what only the first and the last tile wait for
        cycles += fit.block + fit.latency + fit.store * _busy(load, load.edge, min(wave, rates.sms), rates, fit)["L2"]
    return Duration(
        launch + cycles * (1 + SPILL_COST * max(-load.spare_registers, 0)), "launch" if launch > cycles else bound
    )


def _wave(load: Workload, blocks: int, rates: Rates, fit: Fit, takes_turns: bool = True) -> Duration:
    """So many tiles at once. Alone on an SM a tile's phases follow each other; neighbours fill each other's gaps."""
    together = math.ceil(blocks / rates.sms)
    loop, edge = (_busy(load, phase, blocks / together, rates, fit) for phase in (load.loop, load.edge))
    persists = "persistent" in load.taken

    # A warpgroup does one thing after another, unless its GEMMs are pipelined; its fellows are only partly out of step.
    tensor, arithmetic = loop["tensor cores"], _norm((loop["arithmetic"], loop["special functions"]), fit.sharing)
    overlaps = not load.taken.isdisjoint(("rotate", "issuer_warp"))
    apart = 1 + fit.stagger * (load.warpgroups - 1) if load.warpgroups > 1 else 1
    shorter = min(tensor, arithmetic) * (1 - fit.overlap * overlaps)
    chain = (max(tensor, arithmetic) + shorter / apart) / min(load.warpgroups, 1) + _waits(load.loop, fit) / apart
    held = fit.hold * chain * (1 + ("defer_release" in load.taken)) / max(load.rings, 1)
    ring = (load.fills * fit.latency + fit.fill * loop["L2"] + held) / load.stages if load.fills else 0
    looping = _joined(loop, max(chain - max(tensor, arithmetic), 0), ring, fit)

    computing = edge["tensor cores"] + max(edge["arithmetic"], edge["special functions"]) + edge["shared memory"]
    exposed = fit.deferred_store if "defer_stores" in load.taken else fit.store
    start = fit.tile if persists else fit.block + fit.latency * (load.fills > 0 or load.has_producer)
    outside = fit.epilogue * computing / min(load.warpgroups, 1) + _waits(load.edge, fit) + start
    exposed = 1 if load.edge.stalls else exposed
    outside *= 1 - SECOND_ACCUMULATOR_HIDES * ("double_sums" in load.taken)
    alone = looping + outside + exposed * max(edge["L2"], edge["memory"])
    if "alternate_tiles" in load.taken and takes_turns:
        alone = _norm((looping + (1 - OTHER_TEAM_HIDES) * outside, alone / 2), fit.sharpness * 2)

    units = {unit: together * (loop[unit] + edge[unit]) for unit in loop}
    full = _joined(units, 0, 0, fit)
    limits = units | {"latency": max(_waits(load.loop, fit) + outside, ring)}
    cycles = max(alone, full) if together == 1 else _norm((alone, full), fit.sharing)
    return Duration(cycles, max(limits, key=limits.__getitem__))


def _joined(units: Mapping[str, float], gaps: float, ring: float, fit: Fit) -> float:
    """The busiest unit sets the pace. The others take power from it, and so lower its clock."""
    computing = max(units["tensor cores"], _norm((units["arithmetic"], units["special functions"]), fit.sharing)) + gaps
    drag = fit.shared_drag * units["shared memory"] + fit.l2_drag * units["L2"] + fit.issue_drag * units["arithmetic"]
    return _norm((computing + drag, units["shared memory"], units["L2"], units["memory"], ring), fit.sharpness)


def _busy(load: Workload, phase: Phase, sms: float, rates: Rates, fit: Fit) -> dict[str, float]:
    """The cycles for which one tile occupies each unit, while `sms` SMs share L2 and the memory."""
    fetched = phase.moved - phase.spared + fit.straddle * phase.straddled + phase.stored
    everything = sum(each.moved + each.stored for each in (load.loop, load.edge))
    memory = load.memory / load.tiles * (phase.moved + phase.stored) / max(everything, 1)
    return {
        "tensor cores": phase.tensor,
        "shared memory": phase.shared * (fit.shared if "wgmma" in rates.tensor else 1),
        "arithmetic": fit.issue * phase.issue,
        "special functions": fit.special * phase.special,
        "L2": max((phase.moved + phase.stored) / fit.port, phase.fetching, fetched * sms / (fit.l2 * rates.sms)),
        "memory": memory * _claims_on_memory(sms, rates) * rates.hertz / rates.memory,
    }


def _claims_on_memory(sms: float, rates: Rates) -> float:
    """Pairs of SMs get equal shares of the memory. So once any pair has two blocks, these run as if most pairs had."""
    return max(sms, CROWDED_SHARE * rates.sms) if sms > rates.sms / 2 else sms


def _waits(phase: Phase, fit: Fit) -> float:
    synchronising = fit.sync * phase.syncs + fit.drain * phase.drains + fit.lockstep * phase.locksteps
    return synchronising + fit.latency * phase.stalls


def _norm(times: Iterable[float], power: float) -> float:
    """Somewhat more than the longest: units that are nearly as busy get in its way."""
    return float(sum(time**power for time in times) ** (1 / power))
