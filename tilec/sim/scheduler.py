"""Runs a launch: which lanes go next, when asynchronous work lands, and what is a deadlock."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from math import inf, prod

from tilec.errors import SimulationError
from tilec.sim.barriers import MBarrier
from tilec.sim.faults import DeadlockError, Fault, ProtocolError, RaceError
from tilec.sim.flow import BasicBlock
from tilec.sim.lanes import blend, in_lane, lanes_of, name_lanes, ranges
from tilec.sim.machine import Cluster, Launch, Strand, Warp
from tilec.sim.owned import Owned, touched_in_flight
from tilec.sim.races import mention
from tilec.sim.syntax import Instruction

_TIME_SLICE = 20_000  # instructions, so that a warp in a long loop does not starve the others
# A stall is a moment at which only polling loops could run. They get another iteration each time, since they may end.
_STALLS_BEFORE_COMPANY = 4  # then a further cluster starts, which may be what they wait for
_STALLS_BEFORE_DEADLOCK = 2_000
_MOST_RESIDENT = 2_048  # blocks
_AUDIENCE = 8  # clusters that are started to hear a release


def run(launch: Launch, tick: Callable[[int], None], together: bool) -> None:
    """Runs one cluster after another, unless they signal each other or start `together`. `tick` gets blocks done."""
    waiting = (Cluster(launch, number) for number in range(prod(launch.clusters)) if number not in launch.cancelled)
    resident = list(waiting) if together else []
    size, done, stalls, signals = prod(launch.cluster), 0, 0, 0
    while True:
        moved = False
        for cluster in resident.copy():
            moved |= _advance(cluster)
            if all(block.exited for block in cluster.blocks):
                _finish(cluster)
                resident.remove(cluster)
                done, stalls = done + size, 0
        tick(done + size * len(launch.cancelled))
        if moved:
            continue
        # Readers get to see each value of a counter, since a later value would order more than the program waits for.
        if yielding := [s for cluster in resident for s in _strands(cluster) if s.wait and s.wait.yields]:
            if len(resident) < _AUDIENCE and (fresh := next(waiting, None)):
                resident.append(fresh)
            else:
                for strand in yielding:
                    strand.wait = None
            continue
        polling = [[s for s in _strands(cluster) if s.wait and s.wait.polling] for cluster in resident]
        if [] in polling:
            raise _deadlock(resident[polling.index([])])
        stalls, signals = stalls + 1 if signals == launch.signals else 1, launch.signals
        needs_company = not resident or (stalls > _STALLS_BEFORE_COMPANY and len(resident) * size < _MOST_RESIDENT)
        if needs_company and (fresh := next(waiting, None)):
            resident.append(fresh)
            stalls = 0
        elif not resident:
            return
        elif stalls > _STALLS_BEFORE_DEADLOCK:
            raise _deadlock(resident[0])
        else:
            for strand in chain(*polling) if stalls > _STALLS_BEFORE_COMPANY else polling[-1]:
                strand.wait = None


def _strands(cluster: Cluster) -> list[Strand]:
    return [strand for warp in cluster.warps for strand in warp.strands]


def _finish(cluster: Cluster) -> None:
    for work in list(cluster.in_flight):
        work.land()
    cluster.discard()


def _advance(cluster: Cluster) -> bool:
    """Gives each warp a turn. If none can move, lands the oldest operation that one of them is waiting for."""
    launch, warps = cluster.launch, cluster.warps
    if launch.order == "random":
        warps = launch.random.sample(warps, len(warps))
    moved = False
    for warp in warps:
        moved |= _run_warp(warp)
        if launch.order == "random" and cluster.in_flight and launch.random.random() < 0.25:
            launch.random.choice(list(cluster.in_flight)).land()
    if moved:
        return True
    awaited = {strand.wait.barrier for strand in _strands(cluster) if strand.wait}
    signalling = [work for work in cluster.in_flight if work.signals]
    for work in [work for work in signalling if work.signals in awaited] or signalling:
        phase = work.signals and work.signals.phase
        work.land()
        if work.signals and work.signals.phase != phase:
            break
    return bool(signalling) or any(strand.wait and strand.wait.ready() for strand in _strands(cluster))


def _wake(strand: Strand) -> bool:
    wait = strand.wait
    if wait is not None:
        if not wait.ready():
            return False
        strand.wait = None
        if wait.then:
            wait.then()
    return True


def _run_warp(warp: Warp) -> bool:
    launch, strands = warp.launch, warp.strands
    start = launch.instructions
    deadline = start + (launch.random.randrange(1, 400) if launch.order == "random" else _TIME_SLICE)
    moved = False
    while launch.instructions < deadline:
        ready = [strand for strand in strands if _wake(strand)]
        if not ready:
            break
        strand, overtaken_at = ready[0], inf
        if len(ready) > 1:
            ready.sort(key=lambda strand: (strand.rank, strand.position))
            strand = ready[0]
            for other in ready[1:]:
                if (other.rank, other.position) != (strand.rank, strand.position):
                    overtaken_at = other.rank
                    break
                _merge(strand, other)
        _run_strand(strand, overtaken_at, deadline)
        moved = True
    return moved


def _run_strand(strand: Strand, overtaken_at: float, deadline: int) -> None:
    """Runs until these lanes wait, diverge, exit, or pass other lanes of their warp that could join them."""
    warp, registers = strand.warp, strand.registers
    launch, diverged = warp.launch, len(warp.strands) > 1
    block, position = strand.block, strand.position
    while True:
        steps = block.steps
        if diverged:
            strand.written |= block.writes
        try:
            while position < len(steps):
                wait = steps[position](strand)
                if wait is not None:
                    strand.block, strand.rank = block, block.rank
                    strand.position, strand.wait = position + (not wait.retry), wait
                    if wait.gathers:
                        _join_gathering(strand)
                    return
                position += 1
        except Fault as fault:
            raise _placed(fault, strand, block.instructions[position]) from None
        except (TypeError, AttributeError, ValueError):
            instruction = block.instructions[position]
            if race := touched_in_flight(strand, instruction):
                raise _placed(race, strand, instruction) from None
            raise
        launch.instructions += block.size
        successors = block.successors
        if block.condition is not None:
            taken = registers[block.condition] & strand.mask
            if taken and taken != strand.mask:
                return _split(strand, block, {successors[0]: taken}, successors[1])
            following = successors[not taken]
        elif block.selector is not None:
            return _switch(strand, block, block.selector)
        elif successors:
            following = successors[0]
        else:
            return _exit(strand)
        if launch.instructions >= deadline or (diverged and _rank(block, following) >= overtaken_at):
            return _move(strand, block, following)
        block, position = following, 0


def _placed(fault: Fault, strand: Strand, instruction: Instruction) -> SimulationError:
    warp = strand.warp
    return fault.at(instruction.loc, f"In {instruction}, run by warp {warp.index} of {warp.block}.")


def _rank(block: BasicBlock, following: BasicBlock) -> int:
    return following.rank if following.rank > block.rank else following.rank_on_repeat


def _move(strand: Strand, block: BasicBlock, following: BasicBlock) -> None:
    strand.block, strand.position, strand.rank = following, 0, _rank(block, following)


def _split(strand: Strand, block: BasicBlock, leaving: dict[BasicBlock, int], staying: BasicBlock) -> None:
    if len(strand.warp.strands) == 1:
        strand.written = set()
    for following, mask in leaving.items():
        other = Strand(strand.warp, mask, strand.registers.copy(), following)
        other.written = strand.written.copy()
        strand.mask &= ~mask
        strand.warp.strands.append(other)
        _move(other, block, following)
    _move(strand, block, staying)


def _switch(strand: Strand, block: BasicBlock, selector: int) -> None:
    targets: dict[BasicBlock, int] = {}
    for lane in lanes_of(strand.mask):
        index = in_lane(strand.registers[selector], lane)
        if index >= len(block.successors):
            raise ProtocolError(f"{strand.warp} picks entry {index} of a jump table of {len(block.successors)}")
        targets[block.successors[index]] = targets.get(block.successors[index], 0) | 1 << lane
    staying, _ = targets.popitem()
    _split(strand, block, targets, staying)


def _merge(strand: Strand, other: Strand) -> None:
    storage = strand.warp.launch.kernel.registers
    mine, theirs = strand.registers, other.registers
    strand.written |= other.written
    for slot in strand.written:
        a, b = mine[slot], theirs[slot]
        if a is b:
            continue
        bits = storage.bits[slot]
        if a.__class__ is Owned or b.__class__ is Owned:
            mine[slot] = a if a.__class__ is Owned else b
            if (b if mine[slot] is a else a) is not storage.initial[slot]:
                race = RaceError(f"race on a register: some lanes of {strand.warp} change a register in flight")
                raise race.at(mine[slot].owner.instruction.loc, f"It belongs to {mine[slot].owner.instruction}.")
        elif bits > 8 and (a is storage.initial[slot] or b is storage.initial[slot]):
            mine[slot] = b if a is storage.initial[slot] else a  # never written on one side
        else:
            mine[slot] = blend(strand.mask, a, b, bits)
    strand.mask |= other.mask
    strand.warp.strands.remove(other)


def _join_gathering(strand: Strand) -> None:
    for other in strand.warp.strands.copy():
        here = other.block is strand.block and other.position == strand.position
        if here and other is not strand and other.wait and other.wait.gathers:
            _merge(strand, other)


def _exit(strand: Strand) -> None:
    warp = strand.warp
    warp.alive &= ~strand.mask
    warp.strands.remove(strand)
    if not any(sibling.alive for sibling in warp.block.warps):
        warp.block.exit()


def _deadlock(cluster: Cluster) -> DeadlockError:
    """Says who waits for what, with the warps that wait alike on one line."""
    alike: dict[tuple[str, str, str, Instruction], list[int]] = {}
    histories: dict[str, list[str]] = {}
    for strand in _strands(cluster):
        warp, wait = strand.warp, strand.wait
        assert wait is not None
        if isinstance(wait.barrier, MBarrier):
            histories[wait.explain()] = wait.barrier.history()
        instruction = strand.block.instructions[strand.position - (not wait.retry)]
        lanes = "" if strand.mask == warp.alive else f" ({name_lanes(strand.mask)})"
        alike.setdefault((str(warp.block), lanes, wait.explain(), instruction), []).append(warp.index)
    notes = []
    for (block, lanes, what, instruction), warps in alike.items():
        who = (
            f"Warps {ranges(warps)}{lanes} of {block} wait" if warps[1:] else f"Warp {warps[0]}{lanes} of {block} waits"
        )
        notes += [f"{who} for {what}.", *(f"  {line}" for line in mention("In", instruction))]
        notes += [f"  {line}" for line in histories.pop(what, ())]
    for cluster_block in cluster.blocks:
        if exited := [warp.index for warp in cluster_block.warps if not warp.alive]:
            notes.append(f"Exited: warps {ranges(exited)} of {cluster_block}.")
    return DeadlockError("deadlock: no thread can go on", next(iter(alike))[3].loc, *notes)
