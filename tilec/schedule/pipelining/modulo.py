"""The software pipeliner for loops of GEMMs, which keeps the tensor cores busy during the threads' own work.

It tries each place where a GEMM divides the dependence graph into two stages, with and without renamed registers, and
also a single stage. It list-schedules each steady state, drops those that need too many registers, and ranks the rest
by the cost model. The option `rotate` decides this. Where the threads only issue GEMMs, it is enough to put the release
of each tile a stage later (`defer_release`).

>>> from tests.passes import show
>>> show("pipeline_gemms", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, s, clear_accum=True)
...     T.copy(s, p)
...     T.copy(B[k * 64, 0], b)
...     T.gemm(p, b, acc)
... ''')
- for k in range(8):
  acquire a
  tma A to a
  commit a
  wait a
  wgmma s = a @ a
  advance a
  release a
  parallel p[i, j] = float16(s[i, j])
+ for k in range(7):
    acquire b
    tma B to b
    commit b
    wait b
    wgmma acc += p @ b, from 0 if k == 0
+   acquire a
+   tma A to a
+   commit a
+   wait a
+   wgmma s = a @ a
    advance b
    release b
+   advance a
+   release a
+   parallel p[i, j] = float16(s[i, j])
+ acquire b
+ tma B to b
+ commit b
+ wait b
+ wgmma acc += p @ b
+ advance b
+ release b
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilec.analysis.dependence import Dependences, Graph
from tilec.analysis.liveness import Live, Liveness, fragment_registers
from tilec.analysis.slicing import binds_geometry, escapes
from tilec.cost.iterations import OperationCycles, iteration_cycles
from tilec.cost.rates import FITTED, LANES
from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE
from tilec.ir.scheduled import ChannelOp, SelfOrdered, Wait, channel_of
from tilec.ir.stmt import Barrier, Block, For, Gemm, Parallel, Stmt, touched, walk_paths
from tilec.schedule.memory.registers import register_budget
from tilec.schedule.pipelining.copies import Split, renameable, renamed, split_body
from tilec.schedule.pipelining.expand import expand_peeled
from tilec.schedule.pipelining.loads import first_prefetched
from tilec.schedule.pipelining.releases import release_late

MOST_GEMMS = 7
# The model knows neither barriers nor ptxas, so a pipeline must save this share of the time to replace a simpler one.
LEAST_GAIN = 0.1
LEAST_SHARE = 0.03  # of an iteration's work, in either stage
_NO_CUT = "all of an iteration's work needs the last one's result, or the next iteration needs all of its own"
_NO_SECOND_GEMM = "on tcgen05 only a GEMM that follows another one is put a stage later"


@dataclass(frozen=True)
class _Pipeline:
    split: Split
    order: Block  # of the steady state
    cycles: float  # of an iteration
    registers: int


def pipeline_gemms(body: Block, context: Context) -> Block:
    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            inner = stmt if isinstance(stmt, Parallel) else stmt.map_blocks(visit)
            gemms = _gemms_beside_a_producer(inner)
            if not isinstance(inner, For) or not any(gemm.is_asynchronous for gemm in gemms):
                yield inner
            elif only_issues(inner, gemms):
                yield from release_late(inner, context) if any(gemm.queue for gemm in gemms) else [inner]
            else:
                live_after = Liveness(body, context).after[stmt]
                yield from _Search(inner, live_after, context).pipelined(register_budget(body, context))

    return tuple(visit(body))


def _gemms_beside_a_producer(loop: Stmt) -> list[Gemm]:
    if not isinstance(loop, For) or escapes(loop.body) or not any(isinstance(s, ChannelOp) for s in loop.body):
        return []
    return [stmt for stmt in loop.body if isinstance(stmt, Gemm)]


def only_issues(loop: For, gemms: list[Gemm]) -> bool:
    """Whether nothing but the asynchronous GEMMs touches their registers."""
    running = [gemm for gemm in gemms if gemm.is_asynchronous]
    registers = {buffer for buffer in touched(running) if buffer.scope == "fragment"}
    return all(stmt in running or registers.isdisjoint(touched([stmt])) for stmt in loop.body)


class _Search:
    def __init__(self, loop: For, live_after: Live, context: Context) -> None:
        self.loop = loop
        self.live_after = live_after
        self.context = context
        self.dependences = Dependences(context)
        self.graph = self.dependences.graph(loop.body)
        self.cycles = OperationCycles(context)
        self.gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
        # The copies of tiles and fragments, and the model, are made for wgmma.
        self.is_wgmma = any(gemm.queue for gemm in self.gemms)
        self.refusals: list[str] = []

    def pipelined(self, budget: int) -> Block:
        loop, decide = self.loop, self.context.decide
        obstacle = _obstacle(loop, self.gemms)
        if obstacle or self.context.options.rotate is False:
            decide("rotate", loop.loc, "", obstacle)
            return (loop,)
        usual, staged = self._usual(), list(self._staged()) if self.is_wgmma else []
        if usual is None and not staged:
            decide("rotate", loop.loc, "", next(iter(self.refusals), _NO_CUT if self.is_wgmma else _NO_SECOND_GEMM))
            return (loop,)

        serial = iteration_cycles(self.graph, self.cycles)
        single = self._scheduled(Split(list(loop.body), []))
        best = self._best(usual, single, staged, serial, budget)
        doubt = None
        if best is None or (best is single and self.context.options.rotate):
            best = min(filter(None, (usual, *staged)), key=_preference)
            doubt = _doubt(best, serial, budget)
        if not decide("rotate", loop.loc, _benefit(best, serial), doubt=doubt):
            return (loop,)
        body = (*best.split.early, *best.split.late)
        return expand_peeled(replace(loop, body=body), dict.fromkeys(best.split.late, 1), best.order)

    def _best(
        self, usual: _Pipeline | None, single: _Pipeline, staged: list[_Pipeline], serial: float, budget: int
    ) -> _Pipeline | None:
        """None if the loop is best left as it is."""
        # Two warpgroups drift apart, and so hide each other's work without help.
        is_alone = self.context.kernel.threads <= WARPGROUP
        gain = LEAST_GAIN * (1 if is_alone else 2)
        best = None
        if usual and usual.registers <= budget:
            best = usual
        elif self.is_wgmma and single.registers <= budget and single.cycles < (1 - gain) * serial:
            best = single
        bar = min(serial, single.cycles, best.cycles if best else serial)
        for pipeline in staged:
            if pipeline.registers <= budget and pipeline.cycles < (1 - gain) * bar:
                best, bar = pipeline, pipeline.cycles
        if best is None and is_alone:
            # Nothing hides the latency of its waits, which the model lacks. So it takes any gain that costs no copy.
            free = (p for p in staged if p.registers <= budget and not p.split.held and not p.split.moves)
            best = next((pipeline for pipeline in free if round(pipeline.cycles) < round(serial)), None)
        return best

    def _usual(self) -> _Pipeline | None:
        """The last GEMM's running sum a stage after another GEMM, with no second copy. On a card this always paid."""
        last = self.gemms[-1]
        users = self._users_of(last)
        late = self._closure(users)
        if extra := [stmt for stmt in self.loop.body if stmt in late - users and isinstance(stmt, Parallel | Gemm)]:
            self.refusals.append(f"line {extra[0].loc.line} must follow the last GEMM's work within an iteration")
            return None
        others = [gemm for gemm in self.gemms if gemm.is_asynchronous and gemm not in late]
        if not others or not last.is_asynchronous or last.clear == TRUE:
            return None
        split = self._split(late)
        return self._scheduled(split) if split and not split.held else None

    def _staged(self) -> Iterator[_Pipeline]:
        """The simplest first."""
        cuts = [self._closure(self._users_of(gemm)) for gemm in reversed(self.gemms)]
        cuts += [self._closure({gemm}) - {gemm} for gemm in self.gemms]
        splits = [split for late in dict.fromkeys(cuts) if self._divides(late) and (split := self._split(late))]
        yield from map(self._scheduled, splits)
        for split in splits:
            if fragments := renameable(split):
                yield self._scheduled(renamed(split, fragments, self.context))

    def _divides(self, late: frozenset[Stmt]) -> bool:
        """Whether each stage has work worth the name."""
        work = {stmt: self.cycles(stmt) for stmt in self.loop.body if not channel_of(stmt)}
        share = sum(cycles for stmt, cycles in work.items() if stmt in late) / sum(work.values())
        return LEAST_SHARE < share < 1 - LEAST_SHARE

    def _users_of(self, gemm: Gemm) -> set[Stmt]:
        return {stmt for stmt in self.loop.body if gemm.c.buffer in touched([stmt])}

    def _closure(self, statements: set[Stmt]) -> frozenset[Stmt]:
        """With all the work that must follow them within an iteration."""
        late = set(statements)
        for edge in self.graph.edges:
            if edge.distance == 0 and edge.source in late and not channel_of(edge.sink):
                late.add(edge.sink)
        return frozenset(late)

    def _split(self, late: frozenset[Stmt]) -> Split | None:
        split = split_body(self.loop.body, late)
        if isinstance(split, Split):
            early = set(split.early)
            position = {side for channel in split.held for side in (channel.stage, channel.previous)}
            for edge in self.graph.edges:
                is_reversed = edge.distance == 0 and edge.source not in early and edge.sink in early
                if is_reversed and edge.value not in position:
                    split = f"line {edge.sink.loc.line} must follow line {edge.source.loc.line} within an iteration"
                    break
        if isinstance(split, str):
            self.refusals.append(split)
            return None
        return split

    def _scheduled(self, split: Split) -> _Pipeline:
        def cycles(stmt: Stmt) -> float:
            if stmt not in split.moves:
                return self.cycles(stmt)
            threads = self.context.kernel.threads
            registers = fragment_registers(next(iter(touched([stmt]))), threads, self.context)
            return FITTED.issue * registers * threads / LANES

        order = _list_scheduled(self._steady_graph((*split.late, *split.early), split), split, cycles)
        time = iteration_cycles(self._steady_graph(order, split), cycles, split.held)
        nest = (replace(self.loop, body=order), *split.late)
        return _Pipeline(split, order, time, Liveness(nest, self.context, self.live_after).registers(nest[:1]))

    def _steady_graph(self, statements: Block, split: Split) -> Graph:
        """The two stages read different tiles of a held ring, and a load need not wait for the release of either."""
        graph, late = self.dependences.graph(statements), set(split.late)
        rings = {tile for channel in split.held for tile in channel.tiles}
        acquires = {
            s for s in statements if isinstance(s, ChannelOp) and s.kind == "acquire" and s.channel in split.held
        }
        edges = (
            edge
            for edge in graph.edges
            if (edge.source in late) == (edge.sink in late)
            or not (edge.value in rings or _is_only_position(edge.value, {edge.source, edge.sink} & acquires))
        )
        return Graph(statements, tuple(edges))


def _preference(pipeline: _Pipeline) -> tuple[bool, int, bool]:
    """For one that must be taken, or named in a remark: with a GEMM in each stage, fast, and overlapping the most."""
    split = pipeline.split
    is_even = all(any(isinstance(stmt, Gemm) for stmt in stage) for stage in (split.early, split.late))
    return not is_even, round(pipeline.cycles), not split.moves


def _is_only_position(value: object, acquires: set[Stmt]) -> bool:
    return any(isinstance(stmt, ChannelOp) and value is stmt.channel.previous for stmt in acquires)


def _obstacle(loop: For, gemms: list[Gemm]) -> str | None:
    if copy := first_prefetched(loop.body):
        return (
            f"the cp.async of line {copy.loc.line} needs a barrier in each iteration; a box that TMA can load would not"
        )
    for stmt, parents in walk_paths(loop.body):
        if isinstance(stmt, Wait | Barrier) and not any(isinstance(parent, SelfOrdered) for parent in parents):
            return f"line {stmt.loc.line} needs a barrier or a wait in each iteration; tilec places those that it needs"
        if parents and isinstance(stmt, ChannelOp) and stmt.channel in map(channel_of, loop.body):
            return f"`{stmt.channel.name}` is also loaded under a branch or in an inner loop; use another tile there"
    if binds_geometry(loop.body):
        return "it makes a tensor from a pointer in each iteration; make that before the loop"
    if len(gemms) > MOST_GEMMS:
        return f"it has more than {MOST_GEMMS} GEMMs; use a loop, or larger tiles"
    return None


def _benefit(pipeline: _Pipeline, serial: float) -> str:
    late = [stmt.loc.line for stmt in pipeline.split.late if isinstance(stmt, Gemm) and stmt.is_asynchronous]
    if late:
        what = f"the GEMM of line {late[0]} runs under the next iteration"
    elif pipeline.split.late:
        what = "the GEMMs run an iteration ahead of the work on their results"
    else:
        what = "each GEMM starts as soon as its operands are ready, and runs under the other work"
    if pipeline.cycles >= serial:  # the usual pipeline is taken on the evidence of a card
        return what
    return f"{what}: about {pipeline.cycles:.0f} cycles an iteration in place of {serial:.0f}"


def _doubt(pipeline: _Pipeline, serial: float, budget: int) -> str:
    if pipeline.cycles < serial and pipeline.registers > budget:
        return f"it would need about {pipeline.registers} registers, and a thread has {budget}; use smaller tiles"
    doubt = (
        f"pipelined, an iteration would take about {pipeline.cycles:.0f} cycles, and as written it takes {serial:.0f}"
    )
    if pipeline.cycles < serial:
        doubt += ", which is too small a gain to count on; rotate=True takes it"
    if tight := next((channel for channel in pipeline.split.held if channel.stages == 2), None):
        return f"{doubt}; the GEMMs would hold both stages of `{tight.name}`, so try num_stages=3"
    return doubt


def _list_scheduled(graph: Graph, split: Split, cycles: Callable[[Stmt], float]) -> Block:
    """Asynchronous GEMMs as early as they can go, and then the rest, in the order in which those finish.

    The readier stage goes first. Within a stage the GEMMs keep the author's order, which a card has always preferred.
    """
    statements, ancestors = graph.statements, graph.ancestors

    def work_before(gemm: Stmt) -> float:
        return sum(cycles(stmt) for stmt in statements if stmt in ancestors[gemm] and not channel_of(stmt))

    order: list[Stmt] = []
    stages = ([s for s in side if isinstance(s, Gemm) and s.is_asynchronous] for side in (split.late, split.early))
    for gemm in heapq.merge(*stages, key=work_before):
        order += [stmt for stmt in statements if (stmt is gemm or stmt in ancestors[gemm]) and stmt not in order]
    issued = [stmt for stmt in order if isinstance(stmt, Gemm)]

    def last_awaited(stmt: Stmt) -> int:
        return max((number for number, gemm in enumerate(issued) if gemm in ancestors[stmt]), default=-1)

    return (*order, *sorted((stmt for stmt in statements if stmt not in order), key=last_awaited))
