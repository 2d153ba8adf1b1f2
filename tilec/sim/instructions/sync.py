"""Warp, block and cluster barriers, fences, and register budgets."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from functools import reduce
from math import prod

from tilec.sim.barriers import Meeting
from tilec.sim.clocks import PREVIOUS_KERNEL, learn
from tilec.sim.decode import SCOPES, Op, translates
from tilec.sim.faults import ProtocolError, TrapError
from tilec.sim.instructions.collectives import teams
from tilec.sim.lanes import ALL_LANES, WARP, first_lane, in_lane, name_lanes
from tilec.sim.machine import Launch, Step, Strand, Wait

NAMED_BARRIERS = 16
_REGISTERS_PER_SM = 65536


@dataclass(slots=True)
class _WarpBarriers:
    """For each member mask, the lanes that wait at a bar.warp.sync, which need not all be the same instruction."""

    arrived: dict[int, list[int]] = field(default_factory=dict)


@translates("bar.warp.sync", blocking=True)
def _warp_barrier(op: Op) -> Step:
    slot = op.source(op.operands[0])

    def step(strand: Strand) -> Wait | None:
        warp = strand.warp
        named = teams(strand, strand.registers[slot])
        members = reduce(operator.or_, named)

        def finish() -> None:
            for mask in named:
                warp.clock.sync(warp.with_exited(mask))

        if not members & warp.alive & ~strand.mask:
            finish()
            return None
        waiting = warp.unit(_WarpBarriers).arrived
        arrived = waiting.setdefault(members, [0])
        arrived[0] |= strand.mask

        def ready() -> bool:
            if members & warp.alive & ~arrived[0]:
                return False
            if waiting.get(members) is arrived:  # the first to leave ends this use, for all
                del waiting[members]
                finish()
            return True

        return Wait(ready, lambda: f"{name_lanes(members & warp.alive & ~arrived[0])} at a warp barrier")

    return step


@translates("bar", "barrier", blocking=True)
def _named_barrier(op: Op) -> Step:
    op.ignore("cta", "aligned")
    action, reduction, operands = op.take("sync", "arrive", "red"), op.take("popc", "and", "or"), op.operands
    if action == "red":
        d, (p, flip), operands = op.target(operands[0]), op.predicate(operands[-1]), operands[1:-1]
    slots = [op.source(operand) for operand in operands]

    def step(strand: Strand) -> Wait | None:
        warp, block, lane = strand.warp, strand.warp.block, first_lane(strand.mask)
        number = in_lane(strand.registers[slots[0]], lane)
        threads = in_lane(strand.registers[slots[1]], lane) if slots[1:] else None
        if number >= NAMED_BARRIERS or (threads is not None and (threads % WARP or not threads)):
            raise ProtocolError(f"a barrier has a number below 16 and a multiple of 32 threads: {number}, {threads}")
        meeting = block.meetings.get(number)
        if meeting is None or meeting.is_over():
            clock = block.cluster.timeline.new_clock()
            meeting = block.meetings[number] = Meeting(f"barrier {number}", block.warps, threads, clock)
        whole = WARP * len(block.warps)
        if (threads or whole) != (meeting.threads or whole):
            raise ProtocolError(f"{meeting.name} is used for {threads or whole} threads, but {meeting.state()}")
        warp.clock.await_loads()
        meeting.arrive(warp, strand.mask)
        if action == "arrive":
            return None
        meeting.sleepers.add(warp)
        if action == "red":
            meeting.votes += ((strand.registers[p] ^ flip) & strand.mask).bit_count()
            meeting.voters += strand.mask.bit_count()

        def finish() -> None:
            warp.clock.acquire(meeting.clock, ALL_LANES)
            warp.clock.lag = None  # every lane has arrived
            if len(meeting.sleepers) == len(block.cluster.warps):
                block.cluster.pass_barrier()
            meeting.sleepers.clear()
            if action == "red":
                holds = meeting.votes == meeting.voters if reduction == "and" else meeting.votes > 0
                strand.registers[d] = meeting.votes if reduction == "popc" else ALL_LANES * holds

        return Wait(meeting.is_over, lambda: f"{meeting.name}: {meeting.state()}", finish)

    return step


@dataclass(slots=True)
class _ClusterArrival:
    meeting: Meeting | None = None


def _publish_mbarriers(strand: Strand) -> None:
    for barrier in strand.warp.block.mbarriers.values():
        barrier.is_published = True


@translates("fence.mbarrier_init")
def _initialisation_fence(op: Op) -> Step:
    op.ignore("release", "cluster")
    return _publish_mbarriers


@translates("barrier.cluster.arrive")
def _cluster_arrive(op: Op) -> Step:
    op.ignore("aligned", "release")
    is_relaxed = op.take("relaxed")

    def step(strand: Strand) -> None:
        if not is_relaxed:
            _publish_mbarriers(strand)
        cluster = strand.warp.block.cluster
        if cluster.meeting is None or cluster.meeting.is_over():
            cluster.meeting = Meeting("the cluster barrier", cluster.warps, None, cluster.timeline.new_clock())
        strand.warp.clock.await_loads()
        cluster.meeting.arrive(strand.warp, strand.mask)
        strand.warp.unit(_ClusterArrival).meeting = cluster.meeting

    return step


@translates("barrier.cluster.wait", blocking=True)
def _cluster_wait(op: Op) -> Step:
    op.ignore("aligned", "acquire")

    def step(strand: Strand) -> Wait:
        meeting = strand.warp.unit(_ClusterArrival).meeting
        if meeting is None:
            raise ProtocolError("a wait at the cluster barrier with no arrival before it")
        return Wait(
            meeting.is_over,
            lambda: f"{meeting.name}: {meeting.state()}",
            lambda: strand.warp.clock.acquire(meeting.clock, ALL_LANES),
        )

    return step


@translates("fence.proxy.async")
def _proxy_fence(op: Op) -> Step:
    op.space()
    return lambda strand: strand.warp.clock.proxy_fence(strand.mask)


@translates("fence", "membar")
def _memory_fence(op: Op) -> Step:
    order, leaves_cluster = (
        op.take("sc", "acq_rel", "acquire", "release"),
        op.take(*SCOPES, "gl") in ("gpu", "sys", "gl"),
    )
    op.take_matching("sync_restrict::.*")

    def step(strand: Strand) -> None:
        warp = strand.warp
        warp.has_fenced = True
        _publish_mbarriers(strand)
        if leaves_cluster and warp.launch.checks:
            mask = warp.with_exited(strand.mask)
            warp.block.cluster.exchange.fence(warp, mask, op.instruction, order != "release", order != "acquire")

    return step


@translates("griddepcontrol.wait")
def _await_previous_kernel(op: Op) -> Step:
    def step(strand: Strand) -> None:
        warp = strand.warp
        news = warp.clock.timeline.new_clock()
        learn(news, PREVIOUS_KERNEL, 1)
        warp.clock.acquire(news, warp.with_exited(strand.mask))

    return step


@translates("prefetch", "prefetchu", "cp.async.bulk.prefetch", "nanosleep", "griddepcontrol")
def _no_effect(op: Op) -> None:
    """Hints, and orderings that always hold here: launches run one after another, and every barrier releases."""
    op.modifiers.clear()


@translates("trap", "brkpt")
def _trap(op: Op) -> Step:
    def step(strand: Strand) -> None:
        raise TrapError(f"the kernel trapped in {name_lanes(strand.mask)}")

    return step


@dataclass(slots=True)
class _RegisterBudget:
    registers: int | None = None


def _registers_at_launch(launch: Launch) -> int:
    """The most that ptxas can give each thread under the kernel's launch bounds."""
    directives = launch.kernel.directives
    threads = prod(directives.get("maxntid") or directives.get("reqntid") or launch.block)
    fitting = _REGISTERS_PER_SM // (threads * directives.get("minnctapersm", (1,))[0]) // 8 * 8
    return min(fitting, *directives.get("maxnreg", (256,)))


@translates("setmaxnreg", blocking=True)
def _set_register_budget(op: Op) -> Step:
    op.ignore("sync", "aligned")
    grows, wanted = op.take("inc", "dec") == "inc", op.immediate(op.operands[0])

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        warp, block, budget = strand.warp, strand.warp.block, strand.warp.unit(_RegisterBudget)
        have = budget.registers or _registers_at_launch(warp.launch)
        if budget.registers and (wanted < have if grows else wanted > have):
            raise ProtocolError(f"setmaxnreg cannot {'raise' if grows else 'lower'} {have} registers to {wanted}")

        def finish() -> None:
            block.spare_registers -= wanted - have
            budget.registers = wanted

        return Wait(
            lambda: wanted - have <= block.spare_registers,
            lambda: f"{WARP * (wanted - have)} more registers a warp, of which {WARP * block.spare_registers} are free",
            finish,
        )

    return step
