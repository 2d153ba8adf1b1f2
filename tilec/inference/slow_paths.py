"""Warns of the detours that take a large share of a block's time, whichever pass made them.

The passes only note a bank conflict, a conversion or a copy for a view. Here each is priced, and counted as often as it
runs, beside all other work of the plan. A kernel with nothing to price is not counted at all.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilec.analysis.moves import move_of
from tilec.cost.counting import WorkCounter
from tilec.cost.rates import FITTED, rates_of
from tilec.errors import Loc
from tilec.hardware.targets import WARP
from tilec.inference import costs
from tilec.inference.conversions import exchange_of
from tilec.inference.patterns import Pattern, Touch, named_values, touches
from tilec.inference.swizzles import read_as_matrices
from tilec.inference.uses import is_unrolled
from tilec.inference.warp_reductions import shuffles_of
from tilec.ir.buffer import PRIVATE_SCOPES, Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Load, Var
from tilec.ir.journal import SlowPath
from tilec.ir.scheduled import SelfOrdered
from tilec.ir.stmt import For, Parallel, Reduce, Stmt, touched, walk_paths
from tilec.layout.shared import LINE
from tilec.math import cdiv
from tilec.plan import Plan

LARGE_SHARE = 0.2  # of a block's estimated time
MANY_SHUFFLES = 64  # a thread, for one reduction
LOCAL_ACCESS = 16  # slots: it goes through L1, and each store on to L2
SLOTS_A_CYCLE = 4
MOST_NEIGHBOURS = 4  # blocks that are taken to share an SM

ADVICE = {
    "banks": "Let neighbouring threads take neighbouring elements, or pad or swizzle the tile with T.annotate_layout",
    "conversion": "Index fragments alike in all their loops, or give GEMMs that feed each other one policy",
    "view": "Allocate the tile in the shape and type that this line needs",
    "reduction": "Combine the values element by element, and reduce once after the loop",
    "stack": "Index it with constants or with the counters of short loops, or use shared memory",
}


class Waste(NamedTuple):
    topic: str
    loc: Loc
    message: str


def remark_on_slow_paths(plan: Plan, context: Context) -> None:
    prices = _Prices(plan, context)
    charges = {stmt: found for stmt, found in prices.of_statements() if found}
    if not charges:
        return
    counter = WorkCounter(context, rates_of(context.target), {}, charges)
    amounts: defaultdict[object, float] = defaultdict(float)
    repeated = set()
    for (in_loop, what), amount in counter.tally(tuple(stmt for role in plan.roles for stmt in role.body)).items():
        amounts[what] += float(np.mean(amount))
        if in_loop:
            repeated.add(what)
    wastes = {what: cycles for what, cycles in amounts.items() if isinstance(what, Waste)}

    # Units overlap, so their sum is more than the time that they take, and a share of it errs on the quiet side.
    total = sum(amounts[unit] for unit in ("tensor", "issue", "shared", "special")) + sum(wastes.values())
    total += (amounts["moved"] + amounts["stored"]) * costs.DEVICE_MEMORY / SLOTS_A_CYCLE
    blocks_an_sm = min(math.prod(counter.grid) // context.target.sms + 1, MOST_NEIGHBOURS)
    for topic, advice in ADVICE.items():
        own = {waste: cycles for waste, cycles in wastes.items() if waste.topic == topic}
        # What happens once must also stand out from the start of the block, which its neighbours partly hide.
        start = FITTED.block / blocks_an_sm if repeated.isdisjoint(own) else 0
        if not own:
            continue
        share, worst = sum(own.values()) / (total + start or 1), max(own, key=own.__getitem__)
        if context.journal:
            context.journal.slow_paths.append(SlowPath(*worst, advice, share))
        if share >= LARGE_SHARE:
            others = " with others like it," if own[worst] < 0.9 * sum(own.values()) else ""
            for verdict in ("applied", "declined"):
                context.remarks.retract(verdict, topic, worst.loc)
            estimate = f"{others} that is about {round(share * 20) * 5}% of the block's estimated time"
            context.remarks.slow(topic, worst.loc, f"{worst.message};{estimate}. {advice}")


class _Prices:
    def __init__(self, plan: Plan, context: Context) -> None:
        self.body, self.context = plan.consumer, context
        self.noted = {(r.topic, r.loc): Waste(r.topic, r.loc, r.message) for r in context.remarks if r.topic in ADVICE}
        self.lines = {loc for topic, loc in self.noted if topic != "reduction"}
        self.named = named_values(self.body)
        self.declared = touched(context.kernel.body) if self.lines else {}

    def of_statements(self) -> Iterator[tuple[Stmt, dict[Waste, float]]]:
        """The cycles that one run of each wastes."""
        for stmt, parents, threads in self.context.walk(self.body):
            if any(isinstance(parent, Parallel | SelfOrdered) for parent in parents):
                continue
            found: defaultdict[Waste, float] = defaultdict(float)
            for price in (self.detours, self.shuffles, self.local_memory):
                for waste, slots in price(stmt, parents, threads):
                    if slots:
                        found[waste] += slots * cdiv(threads.size, WARP) / SLOTS_A_CYCLE
            yield stmt, found

    def detours(self, stmt: Stmt, parents: tuple[Stmt, ...], threads: Threads) -> Iterator[tuple[Waste, float]]:
        """Bank conflicts, and accesses to the tiles that the compiler has added."""
        if stmt.loc not in self.lines or (stmt.blocks and not isinstance(stmt, Parallel)):
            return
        banks = self.noted.get(("banks", stmt.loc))
        detour = self.noted.get(("conversion", stmt.loc)) or self.noted.get(("view", stmt.loc))
        accesses = list(self.shared_accesses(stmt, parents))
        added = [touch for touch, _ in accesses if touch.element.buffer.root not in self.declared]
        is_copy = isinstance(stmt, Parallel) and move_of(stmt.body) is not None
        for touch, cost in accesses:
            if detour and (touch in added or (added and is_copy)):
                yield detour, cost.slots + (costs.BARRIER * 2 if touch.mode == "write" else 0)
            elif banks and touch.is_exact:
                yield banks, cost.banks
        for region in read_as_matrices(stmt) if banks else ():
            tile = region.buffer
            taken, ideal = Pattern.of_matrix(len(tile.shape)).wavefronts(self.context.tiles[tile])
            matrices = math.prod(region.extents) * tile.dtype.bytes / LINE / (threads.size / WARP)
            yield self.noted["banks", stmt.loc], matrices * (taken - ideal) * costs.WAVEFRONT

    def shared_accesses(self, stmt: Stmt, parents: tuple[Stmt, ...]) -> Iterator[tuple[Touch, costs.Cost]]:
        if isinstance(stmt, Parallel) and stmt.layout:
            loop = costs.LoopCosts(stmt, parents, self.named, self.context)
            shared = (touch for touch in loop.touches if touch.element.buffer.scope == "shared")
            yield from ((touch, loop.access(touch, stmt.layout)) for touch in shared)
        else:
            yield from ((x, costs.access_cost(x, None, 1, 1)) for x in self.thread_touches.get(stmt, ()))

    @functools.cached_property
    def thread_touches(self) -> dict[Stmt, list[Touch]]:
        """Those outside parallel loops, with the tests around them."""
        found: dict[Stmt, list[Touch]] = {}
        for touch in touches(self.body, (), self.named, self.context, ("shared",)):
            found.setdefault(touch.stmt, []).append(touch)
        return found

    def shuffles(self, stmt: Stmt, parents: tuple[Stmt, ...], threads: Threads) -> Iterator[tuple[Waste, float]]:
        conversion = self.noted.get(("conversion", stmt.loc))
        if conversion and isinstance(stmt, Parallel) and (found := exchange_of(stmt, threads, self.context)):
            yield conversion, len(found[2].shuffles) * (costs.WAVEFRONT + 2)
        if isinstance(stmt, Reduce) and costs.trips(parents) > 1:
            layout = self.context.fragment_layout(stmt.src.buffer, threads.size)
            if layout and (count := shuffles_of(stmt, layout, threads)) >= MANY_SHUFFLES:
                message = f"reducing `{stmt.src.buffer.name}` takes {count} shuffles a thread on every iteration"
                yield Waste("reduction", stmt.loc, message), count * (costs.WAVEFRONT + 2)

    def local_memory(self, stmt: Stmt, parents: tuple[Stmt, ...], threads: Threads) -> Iterator[tuple[Waste, float]]:
        """One index that is not a constant puts the whole array there, and so all its accesses count."""
        if not self.on_stack:
            return
        layout = stmt.layout if isinstance(stmt, Parallel) else None
        for inner, around in walk_paths([stmt]) if layout else [(stmt, ())]:
            for element in dict.fromkeys(inner.elements()):
                if waste := self.on_stack.get(element.buffer.root):
                    yield waste, LOCAL_ACCESS * costs.trips(around) * (layout.registers if layout else 1)

    @functools.cached_property
    def on_stack(self) -> dict[Buffer, Waste]:
        found: dict[Buffer, Waste] = {}
        for stmt, parents in walk_paths(self.body):
            for access in stmt.accesses():
                array = access.buffer.root
                if array.scope not in PRIVATE_SCOPES or not access.indices:
                    continue
                if self.is_late(access.buffer[access.indices], parents):
                    message = f"only the running kernel knows this index, so `{array.name}` lies in a stack frame"
                    found.setdefault(array, Waste("stack", stmt.loc, message))
        return found

    def is_late(self, element: Load, parents: tuple[Stmt, ...]) -> bool:
        """Whether unrolling leaves more than a constant of the register's number."""
        known: set[Var] = {parent.var for parent in parents if isinstance(parent, For) and is_unrolled(parent)}
        if element.buffer.scope == "fragment":
            known.update(var for parent in parents if isinstance(parent, Parallel) for var in parent.vars)
        indices = [index.substitute(self.named) for index in element.args]
        return any(index.reads_memory or not index.variables <= known for index in indices)
