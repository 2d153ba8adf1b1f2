"""Gives every parallel loop and fragment a layout, and looks for cheaper ones where those waste much.

Operations that share fragments form a group. A trial pins the layout of one loop of a group, propagates it, and adds up
what each operation then costs, times how often it runs. Any layout is legal, since clashes are converted later. The
estimates are rough, so a trial wins only by a clear margin.

>>> from tests.passes import before
>>> _, context = before("convert_clashes", '''
... x, top = T.alloc_fragment((128, 16), "float32"), T.alloc_fragment((128,), "float32")
... T.copy(C[0, 0], x)
... for k in T.serial(100):
...     T.reduce_max(x, top, dim=1)
...     for i, j in T.Parallel(128, 16):
...         x[i, j] -= top[i]
... T.copy(x, C[0, 0])
... ''')
>>> print(*(layout for fragment, layout in context.fragments.items() if fragment.name == "x"))
threads: 128 by row 1; registers: 16 by column 1
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.analysis.liveness import SCALAR_REGISTERS, Liveness, fragment_registers
from tilec.analysis.moves import tile_load
from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM
from tilec.inference import costs
from tilec.inference.conversions import mirror_depth, overwrites, shuffles_between
from tilec.inference.costs import Cost, LoopCosts, trips
from tilec.inference.patterns import named_values
from tilec.inference.propagation import Assignment, Loop, Node, nodes_of, propagate
from tilec.inference.spreads import Spread
from tilec.inference.uses import Use, is_unrolled
from tilec.inference.warp_scans import scan_levels
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var
from tilec.ir.stmt import Block, Collective, Draw, Extern, For, Parallel, Reduce, replace_statements, walk
from tilec.layout.fragment import FragmentLayout, coalesced

MARGIN = 0.06  # of a group's cost, which other layouts must save
WIDE_MARGIN = 0.2  # where registers are tight, and any change may make ptxas spill
MEMORY_MARGIN = 0.04  # of that cost and the time of memory together, for layouts with worse accesses
TIGHT = 0.5  # of the most registers that a thread may have
SPARE_SHARED = 2048  # bytes that new conversions may take; more might cost a stage, or a block on each SM
MOST_TRIALS = 24  # for each group
MOST_STARTS = 2  # other loops that are tried as the first of a group
MOST_GROWTH = 4  # of the iterations that a thread runs of a loop
CROWDING = 0.002  # of the cost, for each register: fewer warps fit an SM
SPILLING = 0.02  # of the cost, for each register too many

Pins = Mapping[Loop, FragmentLayout]


def choose_layouts(body: Block, context: Context) -> Block:
    nodes = nodes_of(body, context)
    chosen = propagate(nodes, {}, context)
    named = named_values(body)
    liveness = functools.cache(lambda: Liveness(body, context))
    for group in _groups(nodes):
        if cheaper := _Search(group, named, liveness, context).improve(chosen):
            fragments = {fragment for node in group for fragment in node.fragments}
            chosen.loops.update(cheaper.loops)
            chosen.origins.update(cheaper.origins)
            chosen.context.fragments.update({x: cheaper.context.fragments[x] for x in fragments})
    context.fragments.update(chosen.context.fragments)
    for fragment, (loc, reason) in chosen.origins.items():
        context.note_layout(fragment, loc, reason)
    return replace_statements(body, {x.stmt: [replace(x.stmt, layout=layout)] for x, layout in chosen.loops.items()})


def _groups(nodes: list[Node]) -> list[list[Node]]:
    """The connected parts of the graph of operations and fragments, each in program order."""
    leaders: dict[Node | Buffer, Node | Buffer] = {}

    def leader(member: Node | Buffer) -> Node | Buffer:
        while member in leaders:
            member = leaders[member]
        return member

    for node in nodes:
        for fragment in node.fragments:
            if leader(fragment) is not leader(node):
                leaders[leader(node)] = leader(fragment)
    groups: dict[Node | Buffer, list[Node]] = {}
    for node in nodes:
        groups.setdefault(leader(node), []).append(node)
    return list(groups.values())


@dataclass(frozen=True)
class _Trial:
    pins: Pins
    assignment: Assignment
    cost: Cost
    registers: int
    score: float


class _Search:
    def __init__(
        self, group: list[Node], named: Mapping[Var, Expr], liveness: Callable[[], Liveness], context: Context
    ) -> None:
        self.liveness = liveness
        self.group = group
        self.loops = [node for node in group if isinstance(node, Loop)]
        self.context = context
        self.costs = functools.cache(lambda loop: LoopCosts(loop.stmt, loop.parents, named, context))
        self.trials_left = MOST_TRIALS
        self.most_registers = min(MAX_REGISTERS, REGISTERS_PER_SM // context.kernel.threads)

    def improve(self, start: Assignment) -> Assignment | None:
        """None if no other layouts are clearly cheaper."""
        seeds = [loop for loop in start.seeds if loop in self.loops and loop.order and not tile_load(loop.stmt)]
        if not (seeds or self._torn(start)) or any(map(self._sees_its_threads, self.loops)):
            return None
        first = best = self._scored({}, start)
        if seeds and (first.cost.conversions or not seeds[0].memory) and self._is_wasteful(first):
            best = self._started_elsewhere(first, seeds[0])
        for loop in dict.fromkeys((*best.pins, *seeds)):
            is_free = loop in best.pins or loop in best.assignment.seeds
            if is_free and self._is_wasteful(best):
                best = self._spread_anew(loop, best)
        for loop in self._torn(best.assignment):
            for layout in self._layouts_of_fragments(loop, best.assignment):
                best = self._better(best, loop, layout)
        if not self._clearly_beats(best, first):
            return None
        for loop in best.pins:
            saved = f"saves an estimated {1 - best.score / first.score:.0%} of the instructions that depend on it"
            self.context.remarks.applied("layout", loop.stmt.loc, f"this layout {saved}: {best.pins[loop]}")
        return best.assignment

    def _clearly_beats(self, trial: _Trial, first: _Trial) -> bool:
        saved = first.score - trial.score
        if self._mirror_bytes(trial) > self._mirror_bytes(first) + SPARE_SHARED:
            return False
        if trial.cost.scatter > first.cost.scatter and saved < MEMORY_MARGIN * (first.score + first.cost.memory):
            return False
        return saved > first.score * (WIDE_MARGIN if trial.registers > TIGHT * self.most_registers else MARGIN)

    def _mirror_bytes(self, trial: _Trial) -> int:
        """Of the largest fragment that is converted."""
        clashing = (use.buffer for loop in self.loops for use in self._clashing(loop, trial.assignment))
        return max((fragment.size * fragment.dtype.bytes for fragment in clashing), default=0)

    def _sees_its_threads(self, loop: Loop) -> bool:
        """Such a loop may count on the plain layout."""
        return any(
            isinstance(stmt, Collective | Draw | Extern)
            or any(self.context.kernel.thread in expr.variables for expr in stmt.expressions())
            for stmt in walk(loop.stmt.body)
        )

    def _is_wasteful(self, trial: _Trial) -> bool:
        return trial.cost.waste > MARGIN * trial.cost.slots

    def _started_elsewhere(self, first: _Trial, seed: Loop) -> _Trial:
        """The largest loop need not be the best to start from, so this tries others that access memory."""
        settled = list(first.assignment.loops)
        followers = set(settled[settled.index(seed) :])  # the others follow a GEMM or an annotation
        others = {x.stmt.shape: x for x in reversed(self.loops) if x in followers and x.memory and x.order}
        largest = sorted(others.values(), key=lambda loop: -loop.size)[:MOST_STARTS]
        plain = {loop: loop.default_layout(self.context) for loop in largest}
        trials = (self._better(first, x, layout) for x, layout in plain.items() if layout != first.assignment.loops[x])
        return min(trials, key=lambda trial: trial.score, default=first)

    def _spread_anew(self, loop: Loop, best: _Trial) -> _Trial:
        """Takes the best leap, and then steps downhill."""
        plain = best.assignment.loops[loop]
        spread = Spread.of(plain, loop.order)
        seen = {plain}
        moves = [*spread.leaps(), *self._turns(loop, spread), *spread.steps()]
        while moves and self._is_wasteful(best):
            start = best
            for move in moves:
                layout = move.layout()
                if layout in seen or layout.registers > max(MOST_GROWTH * plain.registers, 16):
                    continue
                if loop.stmt.max_vector and move.blocks[move.order[0]] > loop.stmt.max_vector:
                    continue
                seen.add(layout)
                if (trial := self._better(best, loop, layout)) is not best:
                    best, spread = trial, move
            moves = [] if best is start else [*spread.steps(), *spread.leaps()]
        return best

    def _turns(self, loop: Loop, spread: Spread) -> Iterator[Spread]:
        """For a group that also runs through memory along another dimension than the first of `loop`."""
        alike = [other for other in self.loops if other.size == loop.size and other.memory]
        vectors: dict[int, int] = {}
        for other in alike:
            for dim in range(len(other.order)):
                if (own := _same_dim(other, dim, loop)) is not None and own != spread.order[0]:
                    vectors[own] = max(vectors.get(own, 1), other.widest_vector(dim, self.context))
        for dim, vector in vectors.items():
            if vector > 1:
                order = [dim, *(other for other in spread.order if other != dim)]
                yield Spread.of(coalesced(spread.shape, spread.threads, vector, order), order)
                yield from spread.squares(dim, vector)

    def _torn(self, assignment: Assignment) -> list[Loop]:
        """The loops that have several fragments, and clash with one."""
        free = (loop for loop in self.loops if len(loop.fragments) > 1 and not loop.given)
        return [loop for loop in free if self._clashing(loop, assignment)]

    def _clashing(self, loop: Loop, assignment: Assignment) -> list[Use]:
        layout = assignment.loops[loop]
        return [use for use in loop.uses if loop.registers_used(use, layout, assignment.held(use.buffer, loop)) is None]

    def _layouts_of_fragments(self, loop: Loop, assignment: Assignment) -> Iterable[FragmentLayout]:
        clashing = self._clashing(loop, assignment)
        layouts = (loop.layout_from(use, assignment.held(use.buffer, loop)) for use in clashing)
        return dict.fromkeys(x for x in layouts if x is not None and x != assignment.loops[loop])

    def _better(self, best: _Trial, loop: Loop, layout: FragmentLayout) -> _Trial:
        if not self.trials_left:
            return best
        self.trials_left -= 1
        pins = {**best.pins, loop: layout}
        trial = self._scored(pins, propagate(self.group, pins, self.context))
        return trial if trial.score < best.score * (1 - MARGIN / 4) else best

    def _scored(self, pins: Pins, assignment: Assignment) -> _Trial:
        cost = Cost()
        mirrors: set[object] = set()
        for node in self.group:
            cost += self._cost_of(node, assignment) * (trips(node.parents) * node.threads.size)
            if isinstance(node, Loop):
                cost += Cost(conversions=self._conversions(node, assignment, mirrors)) * node.threads.size
        registers = SCALAR_REGISTERS + self._live_registers(assignment)
        score = cost.slots * (1 + CROWDING * registers + SPILLING * max(registers - self.most_registers, 0))
        return _Trial(pins, assignment, cost, registers, score)

    def _cost_of(self, node: Node, assignment: Assignment) -> Cost:
        if isinstance(node, Loop):
            return self.costs(node)(assignment.loops[node])
        assert not isinstance(node.stmt, Parallel)
        layout = assignment.held(node.stmt.src.buffer, node)
        assert layout is not None
        if isinstance(node.stmt, Reduce):
            return costs.reduction_cost(node.stmt, layout, node.threads)
        if scan_levels(layout, node.stmt.dim, node.threads) is None:
            return Cost(conversions=4 * (costs.shared_pass(layout, node.stmt.src.buffer.dtype.bytes) + costs.BARRIER))
        return costs.scan_cost(node.stmt, layout, node.threads)

    def _conversions(self, loop: Loop, assignment: Assignment, mirrors: set[object]) -> float:
        """What `convert_clashes` will add for a loop. `mirrors` collects those that several loops can share."""
        layout, total = assignment.loops[loop], 0.0
        clashing = self._clashing(loop, assignment)
        for fragment in loop.fragments:
            held = assignment.held(fragment, loop)
            assert held is not None
            uses = [use for use in loop.uses if use.buffer is fragment]
            if not any(use in clashing for use in uses):
                if any(self._picks_registers_late(use, loop, held) for use in uses):
                    total += self._through_memory(uses, layout, loop) * 2
                continue
            depth = mirror_depth(loop.parents, fragment)
            place = fragment, (*loop.parents, loop.stmt)[depth]
            is_read = not overwrites(loop.stmt, fragment) and place not in mirrors
            is_written = any(use.is_write for use in uses)
            mirrors.add(place)
            if (shuffles := shuffles_between(fragment, held, loop.stmt, layout, uses, loop.threads)) is not None:
                total += shuffles * (costs.SHUFFLE + 1) * trips(loop.parents[:depth])
                continue
            passes = is_read + is_written
            each = costs.shared_pass(held, fragment.dtype.bytes) + 2 * costs.BARRIER
            total += passes * each * trips(loop.parents[:depth]) + self._through_memory(uses, layout, loop)
        return total

    def _through_memory(self, uses: list[Use], layout: FragmentLayout, loop: Loop) -> float:
        total = 0.0
        for use in uses:
            moving = {dim for dim, var in enumerate(loop.stmt.vars) if any(var in x.variables for x in use.indices)}
            own = replace(layout, register_digits=tuple(d for d in layout.register_digits if d.dim in moving))
            total += costs.shared_pass(own, use.buffer.dtype.bytes) * trips((*loop.parents, *use.parents))
        return total

    def _picks_registers_late(self, use: Use, loop: Loop, held: FragmentLayout) -> bool:
        """Whether a loop that is not unrolled picks the register, which puts the fragment in local memory."""
        counting = (p for p in (*loop.parents, *use.parents) if isinstance(p, For) and p.var in (use.counters or ()))
        return held.registers > 1 and not all(map(is_unrolled, counting))

    def _live_registers(self, assignment: Assignment) -> int:
        live = self.liveness()
        return max(
            sum(
                fragment_registers(fragment, node.threads.size, assignment.context)
                for fragment in live.during[node.stmt]
            )
            for node in self.group
        )


def _same_dim(loop: Loop, dim: int, other: Loop) -> int | None:
    """The dimension of `other` that runs along the same axis of a fragment as `dim` of `loop`, or is in its place."""
    for use in loop.uses:
        for twin in other.uses:
            if twin.buffer is use.buffer and loop.stmt.vars[dim] in use.indices:
                index = twin.indices[use.indices.index(loop.stmt.vars[dim])]
                return other.stmt.vars.index(index) if index in other.stmt.vars else None
    return dim if loop.stmt.shape == other.stmt.shape else None
