"""Findings that say where the time goes: the model prices a launch again with one cost taken out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilec.cost.rates import FITTED, Fit
from tilec.cost.workload import Workload
from tilec.errors import Loc
from tilec.explain.speed.facts import Finding
from tilec.explain.speed.model import Priced
from tilec.ir.stmt import For, Gemm, walk

_ENDLESS = 1 << 30
_REFETCHED = 1.5  # times the least traffic, from which on sharing is worth a word
_UNEVEN = 1.05


class Overheads:
    def __init__(self, launch: Priced, whole: float) -> None:
        """`whole` is the cycles of all the program's launches."""
        self._launch, self._load, self._whole = launch, launch.load, whole
        self._cycles, self._kernel = launch.time().cycles, launch.context.kernel
        self._lines = _amounts_by_line(launch)
        self._gemm = max((s for s in walk(launch.plan.consumer + launch.plan.issuer) if isinstance(s, Gemm)),
                         key=lambda gemm: math.prod(gemm.mnk), default=None)  # fmt: skip
        staged = (stmt.loc for stmt in walk(self._kernel.body) if isinstance(stmt, For) and stmt.stages)
        self._loop = next(staged, self._kernel.loc)

    def all(self) -> Iterator[Finding]:
        advice = "Give a launch more work, fuse it with its neighbours, or replay it in a CUDA graph"
        cycles = self._cycles - self._launch.launch_cycles()
        yield self._finding("launch", self._kernel.loc, "the launch itself takes much of the time", advice, cycles)
        if self._load.tiles:
            for kind in (self._waves, self._arithmetic, self._latency, self._traffic, self._tensor_cores, self._starts):
                yield from kind()

    def _finding(self, topic: str, loc: Loc, cause: str, advice: str, cycles: float) -> Finding:
        least = max(cycles, *self._launch.limits.values())
        return Finding(topic, loc, cause, advice, (self._cycles - least) / self._whole, is_upper_bound=True)

    def _time(self, load: Workload | None = None, fit: Fit = FITTED) -> float:
        return self._launch.time(load, fit).cycles

    def _without(self, *fields: str) -> float:
        none: dict[str, Any] = dict.fromkeys(fields, 0)
        return self._time(
            replace(self._load, loop=replace(self._load.loop, **none), edge=replace(self._load.edge, **none))
        )

    def _waves(self) -> Iterator[Finding]:
        load, sms, launch = self._load, self._launch.rates.sms, self._launch.launch_cycles()
        full = math.ceil(load.tiles / load.most_blocks) * load.most_blocks
        even = self._time(replace(load, tiles=full, memory=load.memory * full / load.tiles, longest=1.0))
        advice = "Choose tiles whose number is just below a multiple of that"
        if load.tiles < sms:
            cause, advice = f"only {load.tiles} of {sms} SMs get a block", "Use smaller tiles, or split K among blocks"
        elif load.longest > _UNEVEN:
            cause = f"load imbalance: the longest block runs {load.longest:.1f} times as long as the average"
            advice = "Use smaller tiles, or split the long ones among blocks"
        else:
            waves = load.tiles / load.most_blocks
            cause = f"wave quantisation: {load.tiles:,} tiles are {waves:.2f} waves of {load.most_blocks:,} blocks"
        yield self._finding("waves", self._kernel.loc, cause, advice, launch + (even - launch) * load.tiles / full)

    def _arithmetic(self) -> Iterator[Finding]:
        for in_loop, name in ((True, "loop"), (False, "edge")):
            lines = {loc: amounts for (inside, loc), amounts in self._lines.items() if inside is in_loop}
            cycles = {loc: max(FITTED.issue * x["issue"], x["special"]) for loc, x in lines.items()}
            if not any(cycles.values()):
                continue
            phase, worst = getattr(self._load, name), max(cycles, key=cycles.__getitem__)
            rest = {
                unit: max(getattr(phase, unit) - sum(x[unit] for x in lines.values()), 0)
                for unit in ("issue", "special")
            }
            if self._gemm is None:
                topic, cause = "arithmetic", "memory traffic does not hide the arithmetic"
                advice = "Compute less for each element, or give each SM more warps"
            elif in_loop:
                topic, cause = "arithmetic", "the tensor cores wait for elementwise work in the main loop"
                advice = "Move what you can out of the loop, or do it less often"
                if self._load.warpgroups * self._load.blocks_per_sm < 2:
                    advice = "Use two warpgroups or two blocks per SM, so that one's GEMMs hide the other's work"
            else:
                topic, cause = "epilogue", "the tensor cores idle during the prologue and epilogue"
                advice = "Use tiles small enough for two blocks per SM, so that one computes while the other finishes"
                if self._load.blocks_per_sm > 1:
                    advice = "Do less for each element of the result, or give each block a longer loop"
            cause += f"; this line is {cycles[worst] / sum(cycles.values()):.0%} of that work"
            lighter: dict[str, Any] = {name: replace(phase, **rest)}
            yield self._finding(topic, worst, cause, advice, self._time(replace(self._load, **lighter)))

    def _latency(self) -> Iterator[Finding]:
        stalls = {loc: amounts["stalls"] for (_, loc), amounts in self._lines.items() if amounts["stalls"]}
        if stalls:
            cause = "the threads stall on this load from global memory"
            advice = "Copy it to shared memory in a T.Pipelined loop, or fit more blocks on an SM"
            yield self._finding("stalls", max(stalls, key=stalls.__getitem__), cause, advice, self._without("stalls"))
        if self._load.fills:
            cause = f"the loop waits for its loads, with {self._load.stages} in flight at most"
            advice = "Use more stages, with a smaller step along K if they do not fit"
            yield self._finding(
                "num_stages", self._loop, cause, advice, self._time(replace(self._load, stages=_ENDLESS))
            )
        cause = "barriers and waits for the tensor cores interrupt the work"
        advice = "Do more between them, as with a larger step along K"
        yield self._finding("barriers", self._loop, cause, advice, self._without("syncs", "drains", "locksteps"))

    def _traffic(self) -> Iterator[Finding]:
        load, least = self._load, max(self._launch.least_bytes, 1)
        through_l2 = load.tiles * sum(phase.moved - phase.spared + phase.stored for phase in (load.loop, load.edge))
        if through_l2 > _REFETCHED * least:
            cause = f"L2 bandwidth: the blocks fetch {through_l2 / least:.1f} times the bytes of their tensors"
            advice = (
                "Use larger tiles, which reuse more"
                if self._gemm
                else "Let neighbouring threads take neighbouring elements"
            )
            yield self._finding(
                "L2", self._loop, cause, advice, self._time(fit=replace(FITTED, port=_ENDLESS, l2=_ENDLESS))
            )
        cause = f"L2 misses: DRAM moves {load.memory / least:.1f} times the bytes of the tensors"
        advice = "Let blocks that share an operand run together: reorder the grid's axes, or try T.use_swizzle"
        yield self._finding("memory", self._kernel.loc, cause, advice, self._time(replace(load, memory=least)))
        cause = "shared-memory bandwidth: its reads and writes keep the other units waiting"
        advice = (
            "Give each warp a larger tile, or keep an operand in a fragment"
            if self._gemm
            else "Keep values in fragments"
        )
        yield self._finding(
            "shared memory", self._gemm.loc if self._gemm else self._loop, cause, advice, self._without("shared")
        )

    def _tensor_cores(self) -> Iterator[Finding]:
        load = self._load
        if self._gemm and (busy := load.tiles * (load.loop.tensor + load.edge.tensor)):
            useful = self._launch.least_tensor_cycles / busy
            loop, edge = (replace(phase, tensor=phase.tensor * useful) for phase in (load.loop, load.edge))
            cause = f"the GEMMs reach {useful:.0%} of the tensor cores' peak, through padding or a slower instruction"
            advice = "Give each warpgroup a multiple of 64 rows, and see the decisions on this line"
            yield self._finding("gemm", self._gemm.loc, cause, advice, self._time(replace(load, loop=loop, edge=edge)))

    def _starts(self) -> Iterator[Finding]:
        if self._load.tiles > self._load.most_blocks:
            cause, advice = "each tile is short beside the cost of starting it", "Give each block more work"
            yield self._finding(
                "short blocks", self._kernel.loc, cause, advice, self._time(fit=replace(FITTED, block=0, tile=0))
            )


def _amounts_by_line(launch: Priced) -> dict[tuple[bool, Loc], defaultdict[object, float]]:
    """What the threads' own work asks of each unit in one tile, by (inside a loop?, line)."""
    lines: dict[tuple[bool, Loc], defaultdict[object, float]] = {}
    for (in_loop, stmt), runs in launch.runs.items():
        line = lines.setdefault((in_loop, stmt.loc), defaultdict(float))
        for what, amount in launch.amounts(stmt).items():
            line[what] += 0 if what == "stalls" and stmt in launch.early else amount * runs
    return lines
