"""The instructions on mbarriers. try_wait blocks until it succeeds, which also disposes of waits with a time limit."""

from __future__ import annotations

from collections.abc import Callable

from tilec.sim.barriers import MBARRIER_MARK, MBarrier
from tilec.sim.clocks import AGENTS_PER_WARP
from tilec.sim.decode import SCOPES, Op, translates
from tilec.sim.faults import ProtocolError, RaceError
from tilec.sim.lanes import WARP, Value, blend, first_lane, in_lane, lanes_of
from tilec.sim.machine import Block, Step, Strand, Wait, Warp
from tilec.sim.memory import OFFSET_MASK, RANK_SHIFT, locate
from tilec.sim.races import mention
from tilec.sim.syntax import Instruction, Operand


def _place(warp: Warp, space: str, address: int, lane: int) -> tuple[Block, int]:
    (access,) = locate(warp, space, address, 0, 8, 1 << lane)
    if access.memory.block is None:
        raise ProtocolError(f"an mbarrier must lie in shared memory, not at {address:#x}")
    return access.memory.block, access.origin + access.pattern.start


def barrier_at(warp: Warp, space: str, address: int, mask: int) -> MBarrier:
    """The live barrier at `address`, whose initialisation the lanes of `mask` must have seen."""
    block, offset = warp.block, address & OFFSET_MASK
    if address >> RANK_SHIFT != block.rank or offset not in block.mbarriers or space == "generic":
        block, offset = _place(warp, space, address, first_lane(mask))
    barrier = block.mbarriers.get(offset)
    if barrier is None:
        raise ProtocolError(f"the mbarrier at {block.shared.describe(offset)} is used before it is initialised")
    if block.shared.pieces[8].item(offset // 8) != MBARRIER_MARK:
        raise ProtocolError(f"{barrier} has been overwritten by a store or a copy")
    lane = barrier.creator - warp.clock.base
    unseen = warp.clock.known.item(barrier.creator) < barrier.created
    if unseen and warp.launch.checks and not (0 <= lane < WARP and mask == 1 << lane):
        instruction, creator = warp.clock.timeline.author(barrier.created)
        raise RaceError(
            f"race on {barrier}: {warp} uses what lane {barrier.creator % AGENTS_PER_WARP} of {creator} initialises",
            None,
            *mention("The earlier access is", instruction),
            "No barrier orders the two.",
        )
    if block is not warp.block and not barrier.is_published and warp.launch.checks:
        advice = "Run fence.mbarrier_init after mbarrier.init, or use a cluster barrier that is not relaxed."
        raise RaceError(f"race on {barrier}: {warp} uses it, but nothing has released its initialisation", None, advice)
    return barrier


def multicast_ranks(warp: Warp, mask: int) -> tuple[int, ...]:
    if not 0 < mask < 1 << len(warp.block.cluster.blocks):
        raise ProtocolError(f"the multicast mask {mask:#b} must name blocks of the cluster")
    return lanes_of(mask)


def by_address(strand: Strand, address: Value, offset: int) -> dict[int, int]:
    """The addresses that the active lanes give, each with its lanes."""
    if address.__class__ is int:
        return {address + offset: strand.mask}
    lanes: dict[int, int] = {}
    for lane in lanes_of(strand.mask):
        place = address.item(lane) + offset
        lanes[place] = lanes.get(place, 0) | 1 << lane
    return lanes


def barrier_finder(op: Op, operand: Operand) -> Callable[[Strand], list[tuple[MBarrier, int]]]:
    op.ignore(*SCOPES, "release", "acquire", "relaxed")
    space, (base, offset) = op.space(), op.address(operand)
    return lambda strand: [
        (barrier_at(strand.warp, space, address, mask), mask)
        for address, mask in by_address(strand, strand.registers[base], offset).items()
    ]


def _note_visit(warp: Warp, instruction: Instruction, barrier: MBarrier, mask: int) -> None:
    if barrier.block is not warp.block:
        serial = warp.clock.timeline.stamp(instruction, warp)
        barrier.block.must_outlive(warp.clock.base + first_lane(mask), serial)


@translates("mbarrier.init")
def _initialise(op: Op) -> Step:
    space, (base, offset), count = op.space(), op.address(op.operands[0]), op.source(op.operands[1])

    def step(strand: Strand) -> None:
        warp, registers = strand.warp, strand.registers
        serial = warp.clock.timeline.stamp(op.instruction, warp)
        for address, mask in by_address(strand, registers[base], offset).items():
            lane = first_lane(mask)
            block, at = _place(warp, space, address, lane)
            block.mbarriers[at] = MBarrier(block, at, in_lane(registers[count], lane), warp.clock.base + lane, serial)
            block.shared.pieces[8][at // 8] = MBARRIER_MARK

    return step


@translates("mbarrier.inval")
def _invalidate(op: Op) -> Step:
    find = barrier_finder(op, op.operands[0])

    def step(strand: Strand) -> None:
        for barrier, _ in find(strand):
            del barrier.block.mbarriers[barrier.offset]

    return step


@translates("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(op: Op) -> Step:
    expects, drops, must_not_complete = op.take("expect_tx"), op.name.endswith("drop"), op.take("noComplete")
    token = None if op.operands[0] == "_" else op.target(op.operands[0], 64)
    find = barrier_finder(op, op.operands[1])
    amount = op.source(op.operands[2] if op.operands[2:] else "1")

    def step(strand: Strand) -> None:
        warp, registers = strand.warp, strand.registers
        warp.clock.timeline.stamp(op.instruction, warp)  # so that a clock tells whether it follows this arrival
        for index, (barrier, mask) in enumerate(find(strand)):
            phase = barrier.phase
            _note_visit(warp, op.instruction, barrier, mask)
            warp.clock.release(barrier.gathering, warp.with_exited(mask))
            for lane in lanes_of(mask):
                given = in_lane(registers[amount], lane)
                arrivals, nbytes = (1, given) if expects else (given, 0)
                barrier.expected -= arrivals * drops
                barrier.update(arrivals, nbytes, op.instruction)
            if must_not_complete and barrier.phase != phase:
                raise ProtocolError(f"an arrival marked .noComplete ends a phase of {barrier}")
            if token is not None:
                registers[token] = blend(mask, phase, registers[token], 64) if index else phase

    return step


@translates("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(op: Op) -> Step:
    find, amount = barrier_finder(op, op.operands[0]), op.source(op.operands[1])
    sign = 1 if op.name.endswith("expect_tx") else -1

    def step(strand: Strand) -> None:
        for barrier, mask in find(strand):
            if barrier.block.exited:
                _note_visit(strand.warp, op.instruction, barrier, mask)
            if barrier.waits:
                barrier.follow_waits(strand.warp.clock.seen_by(mask))
            for lane in lanes_of(mask):
                barrier.update(0, sign * in_lane(strand.registers[amount], lane), op.instruction)

    return step


@translates("mbarrier.try_wait", "mbarrier.test_wait", blocking=True)
def _wait(op: Op) -> Step:
    op.ignore("parity")  # a token is the phase's number, whose lowest bit is its parity
    blocks, d = op.name.endswith("try_wait"), op.target(op.operands[0])
    find, phase = barrier_finder(op, op.operands[1]), op.source(op.operands[2])

    def step(strand: Strand) -> Wait | None:
        warp, registers, passed, wait = strand.warp, strand.registers, 0, None
        for barrier, mask in find(strand):
            if barrier.block is not warp.block:
                raise ProtocolError(f"{warp} waits for {barrier}, and only a block's own barriers can be waited for")
            parity = in_lane(registers[phase], first_lane(mask)) & 1
            if barrier.passes(parity):
                if blocks and warp.launch.checks:
                    barrier.warn_of_early_wait(warp, mask, op.instruction)
                    barrier.waits[warp, mask] = warp.clock.timeline.stamp(op.instruction, warp)
                warp.clock.acquire(barrier.completed, warp.with_exited(mask))
                passed |= mask
                if barrier.last_seen.get((warp, mask)) == barrier.phase:
                    warp.idle_waits[barrier] = op.instruction
                else:
                    warp.idle_waits.pop(barrier, None)
                barrier.last_seen[warp, mask] = barrier.phase
            elif blocks:
                return _until(barrier, parity)
            else:
                wait = strand.poll(barrier, _until(barrier, parity).explain, barrier)
        registers[d] = passed
        return wait

    return step


def _until(barrier: MBarrier, parity: int) -> Wait:
    return Wait(
        lambda: barrier.passes(parity),
        lambda: f"parity {parity} of {barrier}: {barrier.state()}",
        retry=True,
        barrier=barrier,
    )
