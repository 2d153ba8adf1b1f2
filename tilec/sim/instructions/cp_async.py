"""cp.async: each lane copies up to 16 bytes from global to shared memory, and waits for its own copies."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tilec.sim.barriers import MBarrier
from tilec.sim.clocks import Unit, learn
from tilec.sim.decode import Op, translates
from tilec.sim.faults import AccessError, ProtocolError
from tilec.sim.global_races import Visit
from tilec.sim.instructions.loads import check_access, observe
from tilec.sim.instructions.mbarrier import barrier_finder
from tilec.sim.lanes import WARP, Array, Value, in_lane, lanes_of, mask_of
from tilec.sim.machine import Step, Strand, Warp
from tilec.sim.memory import PIECES, Access, gather_lanes, locate, read_bytes
from tilec.sim.patterns import Pattern
from tilec.sim.queues import CommitGroups, Work
from tilec.sim.races import IN_FLIGHT, Actor, Kind, by_lanes
from tilec.sim.syntax import Instruction


@dataclass(eq=False, slots=True)
class _Copy:
    work: Work
    access: Access
    is_echo: bool
    reads: list[Visit]  # of global memory, which other clusters must take to last until the copy is waited for
    tracked: int = 0  # the serial under which an mbarrier follows it, if one does


@dataclass(slots=True)
class _Copies:
    groups: CommitGroups[_Copy] = field(default_factory=CommitGroups)


def _fetch(
    warp: Warp, instruction: Instruction, address: Value, offset: int, size: int, counts: Value, mask: int
) -> tuple[Array, list[Visit]]:
    """Each lane's piece: `counts` bytes from global memory, then zeros."""
    reads = []
    if counts.__class__ is int:
        whole, partial = mask * (counts == size), mask * (counts not in (0, size))
    else:
        whole = mask_of(counts == size) & mask
        partial = 0 if whole == mask else mask_of(counts != 0) & mask & ~whole
    if whole:
        parts = locate(warp, "global", address, offset, size, whole)
        reads = [observe(warp, instruction, part, Kind.READ) for part in parts]
        pieces = gather_lanes(parts, [part.read() for part in parts], size)
    else:
        pieces = np.zeros(WARP, PIECES[size])
    for lane in lanes_of(partial):
        start, count = in_lane(address, lane) + offset, in_lane(counts, lane)
        if count > size or start % size:
            raise AccessError(f"lane {lane} copies {count} of {size} bytes from {start:#x}: too many, or misaligned")
        pieces.view(np.uint8)[lane * size :][:count] = np.frombuffer(read_bytes(warp, start, count), np.uint8)
        memory = warp.launch.memory.require(start, start + count, f"lane {lane}")
        pattern = Pattern(np.arange(count) + start - memory.address, 1, np.full(count, lane))
        reads.append(check_access(warp, instruction, Access(memory, pattern.origin, pattern), Kind.READ))
    return pieces, list(filter(None, reads))


@translates("cp.async.ca", "cp.async.cg")
def _copy(op: Op) -> Step:
    operands = op.operands[:-1] if "L2::cache_hint" in op.modifiers else op.operands
    op.ignore("shared", "shared::cta", "global")
    op.ignore_cache_hints()
    (target, target_offset), (source, source_offset) = op.address(operands[0]), op.address(operands[1])
    size, instruction = op.immediate(operands[2]), op.instruction
    limit = op.source(operands[3] if operands[3:] else operands[2])
    limit_is_predicate = op.bits(limit) == 1

    def step(strand: Strand) -> None:
        warp, registers, mask = strand.warp, strand.registers, strand.mask
        cluster = warp.block.cluster
        counts, reading = (size, mask & ~registers[limit]) if limit_is_predicate else (registers[limit], mask)
        pieces, reads = _fetch(warp, instruction, registers[source], source_offset, size, counts, reading)
        for read in reads:
            read.serial = IN_FLIGHT
        (access,) = locate(warp, "shared", registers[target], target_offset, size, mask)
        if len(access.pattern.lanes) < WARP:
            pieces = pieces[access.pattern.lanes]

        def changes() -> Array:
            for work in [work for work in cluster.in_flight if work.instruction.opcode.startswith("cp.async.c")]:
                work.land()
            return access.changes(pieces)

        warp.launch.count(instruction, access)
        shadow = cluster.shadow(access.memory)
        is_echo = bool(shadow and shadow.write(access, by_lanes(warp, instruction), changes, in_flight=True))
        copy = _Copy(cluster.issue(Work(instruction, warp, lambda: access.write(pieces))), access, is_echo, reads)
        warp.unit(_Copies).groups.add(mask, copy)
        warp.unawaited[copy] = instruction

    return step


def _settle(warp: Warp, copy: _Copy, agent: int | None) -> int:
    """Enters a copy in flight as a write that is made now, by its lanes or by `agent`."""
    del warp.unawaited[copy]
    actor = Actor(warp, warp.clock.timeline.stamp(copy.work.instruction, warp), warp.clock.vector, agent)
    if shadow := warp.block.cluster.shadow(copy.access.memory):
        shadow.settle(copy.access, actor, copy.is_echo)
    for read in copy.reads:
        read.agent, read.serial = agent, actor.serial
    return actor.serial


@translates("cp.async.commit_group")
def _commit(op: Op) -> Step:
    return lambda strand: strand.warp.unit(_Copies).groups.commit(strand.mask)


@translates("cp.async.wait_group", "cp.async.wait_all")
def _wait(op: Op) -> Step:
    newest = op.immediate(op.operands[0]) if op.operands else 0

    def step(strand: Strand) -> None:
        warp, groups = strand.warp, strand.warp.unit(_Copies).groups
        if not op.operands:
            groups.commit(strand.mask)
        for copy in groups.wait(strand.mask, newest):
            copy.work.land()
            if copy.tracked:
                warp.clock.see_end(Unit.CP_ASYNC, copy.tracked, warp.with_exited(strand.mask), asynchronous_proxy=False)
            elif copy in warp.unawaited:
                _settle(warp, copy, None)

    return step


@translates("cp.async.mbarrier.arrive")
def _arrive_when_done(op: Op) -> Step:
    counts_itself, find = not op.take("noinc"), barrier_finder(op, op.operands[0])

    def follow(warp: Warp, barrier: MBarrier, mask: int) -> None:
        agent, groups = warp.clock.base + Unit.CP_ASYNC, warp.unit(_Copies).groups
        copies = groups.outstanding(mask)
        for copy in copies:
            if copy in warp.unawaited:
                copy.tracked = _settle(warp, copy, agent)
        groups.thin_out(lambda copy: copy.tracked > 0 and copy.work.effect is None)
        serial, clock = warp.clock.timeline.stamp(op.instruction, warp), warp.clock.seen_by(warp.with_exited(mask))
        learn(clock, agent, serial, asynchronous_proxy=False)
        warp.block.must_outlive(agent, max((copy.tracked for copy in copies), default=0))
        barrier.pending += mask.bit_count() * counts_itself

        def arrive() -> None:
            for copy in copies:
                copy.work.land()
            np.maximum(barrier.gathering, clock, out=barrier.gathering)
            if copies and 0 < barrier.pending < mask.bit_count():
                problem = f"a phase of {barrier} can end while lanes of {warp} have yet to land their copies"
                raise ProtocolError(f"{problem}: {barrier.state()}", None, *barrier.history())
            for _ in lanes_of(mask):
                barrier.update(1)

        warp.block.cluster.issue(Work(op.instruction, warp, arrive, barrier))

    def step(strand: Strand) -> None:
        for barrier, mask in find(strand):
            follow(strand.warp, barrier, mask)

    return step
