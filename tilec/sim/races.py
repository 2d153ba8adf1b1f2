"""Finds races by keeping, for every cell of a memory, its last write and each warp's last read.

Accesses of each size have a `_Level` of their own, with cells of that size, and are checked against every level. So
byte stores are told apart, and large copies still pay only once for 16 bytes.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING

import numpy as np

from tilec.sim.clocks import AGENTS_PER_WARP, Timeline, Unit
from tilec.sim.faults import RaceError
from tilec.sim.lanes import LANES, WARP, Array, any_true, first_lane, mask_of
from tilec.sim.memory import Access, Memory
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.machine import Warp

IN_FLIGHT = 1 << 30  # added to the serial of a cp.async until its thread has waited for it


class Kind(StrEnum):
    READ = "reads"
    WRITE = "writes"
    ECHO = "stores to"  # a store of the value that is already there: only a different value can race with it
    ATOMIC = "atomically updates"
    POLL = "polls"  # volatile loads, and compare-and-swap, whose loops begin with a plain load
    MAP = "copies through"  # a tensor map; `instructions.map_updates` checks it against earlier writes


# Every kind conflicts with an earlier WRITE, and with these.
_CONFLICTS = {
    Kind.READ: (Kind.ATOMIC,),
    Kind.WRITE: (Kind.READ, Kind.ECHO, Kind.ATOMIC, Kind.POLL, Kind.MAP),
    Kind.ATOMIC: (Kind.READ, Kind.ECHO),
    Kind.POLL: (),
    Kind.MAP: (),
}


@dataclass(slots=True)
class Actor:
    """Who makes an access: the lanes of `warp`, or an `agent` of the asynchronous proxy that they started."""

    warp: Warp
    serial: int
    clock: Array
    agent: int | None = None


def by_lanes(warp: Warp, instruction: Instruction) -> Actor:
    return Actor(warp, warp.clock.timeline.stamp(instruction, warp), warp.clock.vector)


def by_agent(warp: Warp, instruction: Instruction, mask: int, agent: int) -> Actor:
    return Actor(warp, warp.clock.timeline.stamp(instruction, warp), warp.clock.seen_by(mask), agent)


def _table(cells: int, dtype: type[np.generic]) -> Array:
    """Zeros. A block touches little of a large array, so large tables take their pages only as they are used."""
    if cells < 1 << 16:
        return np.zeros(cells, dtype)
    return np.frombuffer(mmap.mmap(-1, cells * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY), dtype)


class _Row:
    """The last access of one kind to each cell by one agent. If that is a warp, `lanes` says which of its lanes."""

    def __init__(self, kind: Kind, agent: int, cells: int, has_lanes: bool) -> None:
        self.kind, self.agent = kind, agent
        self.serials = _table(cells, np.int32)
        self.lanes = _table(cells, np.uint32) if has_lanes else None
        self.first_thread = agent - agent % AGENTS_PER_WARP
        self.latest = 0
        self.pages = 0


class _Level:
    def __init__(self, grain: int, nbytes: int) -> None:
        self.grain = grain
        self.serials = _table(nbytes // grain, np.int32)
        self.writers = _table(nbytes // grain, np.uint16)
        self.pages = 0  # ever written
        self.open_pages = 0  # with writes that a thread might not be ordered after
        self.asynchronous_pages = 0
        self.rows: dict[tuple[Kind, int], _Row] = {}
        self.rivals: dict[Kind, list[_Row]] = {kind: [] for kind in _CONFLICTS}  # the rows that each kind must check

    def add(self, row: _Row) -> _Row:
        self.rows[row.kind, row.agent] = row
        for kind, conflicts in _CONFLICTS.items():
            if row.kind in conflicts:
                self.rivals[kind].append(row)
        return row


@dataclass(slots=True)
class _Clash:
    """Cells of one level in which earlier accesses are not ordered before the new one."""

    kind: Kind
    grain: int
    where: Array  # indices into `pattern.cells(grain)`
    serials: Array
    agents: Array


@dataclass(slots=True)
class _Reads:
    waiting: list[tuple[Access, Actor, bool]] = field(default_factory=list)
    pages: int = 0


class Shadow:
    """What one cluster has done to one memory."""

    def __init__(self, memory: Memory, timeline: Timeline) -> None:
        self.memory, self.timeline = memory, timeline
        self._levels: dict[int, _Level] = {}
        self._in_flight: set[Access] = set()
        # Most reads are over before anything writes near them, so they are entered only when something does.
        self._lane_reads, self._agent_reads = _Reads(), _Reads()

    def _level(self, grain: int) -> _Level:
        level = self._levels.get(grain)
        if level is None:
            level = self._levels[grain] = _Level(grain, len(self.memory.bytes))
        return level

    def pass_barrier(self) -> None:
        """Every thread of the cluster has met, so no thread can race with what threads have done so far."""
        self._lane_reads = _Reads()
        in_flight = reduce(or_, (access.pages for access in self._in_flight), 0)
        for level in self._levels.values():
            level.open_pages = level.asynchronous_pages | in_flight

    def enter_read(self, access: Access, actor: Actor, whole_warp: bool = False) -> None:
        reads = self._lane_reads if actor.agent is None else self._agent_reads
        reads.waiting.append((access, actor, whole_warp))
        reads.pages |= access.pages

    def _catch_up(self, access: Access) -> None:
        for reads in (self._lane_reads, self._agent_reads):
            if reads.pages & access.pages:
                for read, actor, whole_warp in reads.waiting:
                    self.enter(read, actor, Kind.READ, whole_warp)
                reads.waiting, reads.pages = [], 0

    def touch(self, access: Access, actor: Actor, kind: Kind = Kind.READ) -> None:
        """Checks and enters anything but a plain write."""
        if kind is Kind.ATOMIC:
            self._catch_up(access)
        if self._levels:
            self.check(access, actor, kind)
        if kind is Kind.READ:
            self.enter_read(access, actor if actor.agent is None else replace(actor, clock=actor.warp.clock.vector))
        else:
            self.enter(access, actor, kind)

    def check(self, access: Access, actor: Actor, kind: Kind) -> None:
        for clash in self.clashes(access, actor, kind):
            for index in range(len(clash.where)):
                if clash.kind is not Kind.WRITE or not self._saw_echo(access, actor, clash, index):
                    raise self._race(access, actor, kind, clash, index)

    def write(self, access: Access, actor: Actor, changes: Callable[[], Array] | None, in_flight: bool = False) -> bool:
        """Checks and enters a write, and says if it was an echo. `changes()` tells which pieces bring new values."""
        self._catch_up(access)
        if in_flight:
            self._in_flight.add(access)
        pattern = access.pattern
        clashes = self.clashes(access, actor, Kind.WRITE)
        if not clashes:
            self._enter_write(access, actor, IN_FLIGHT * in_flight)
            if actor.agent is None and pattern.overlaps and not in_flight:
                self.enter(access, actor, Kind.ECHO)
            return False
        changed = changes() if changes else np.ones(len(pattern.units), bool)
        for clash in clashes:
            harmful = np.flatnonzero(changed[clash.where // max(1, pattern.size // clash.grain)])
            if len(harmful):
                raise self._race(access, actor, Kind.WRITE, clash, int(harmful[0]))
        self._enter_write(access, actor, IN_FLIGHT * in_flight, changed)
        if not in_flight:
            self.enter(access, actor, Kind.ECHO)
        return True

    def _enter_write(self, access: Access, actor: Actor, flags: int = 0, chosen: Array | slice = slice(None)) -> None:
        pattern = access.pattern
        level, first, units = self._level(pattern.size), access.origin // pattern.size, pattern.units[chosen]
        level.serials[first:][units] = actor.serial + flags
        writers = pattern.lanes[chosen] + actor.warp.clock.base if actor.agent is None else actor.agent
        level.writers[first:][units] = writers
        level.pages |= access.pages
        level.open_pages |= access.pages
        if actor.agent is not None:
            level.asynchronous_pages |= access.pages

    def settle(self, access: Access, actor: Actor, is_echo: bool) -> None:
        """Enters a write that was in flight as one that `actor` makes now."""
        self._in_flight.discard(access)
        if is_echo or access.pattern.overlaps:
            self.enter(access, actor, Kind.ECHO)
        self._enter_write(access, actor)

    def enter(self, access: Access, actor: Actor, kind: Kind, whole_warp: bool = False) -> None:
        pattern, agent = access.pattern, actor.agent
        level, first = self._level(pattern.size), access.origin // pattern.size
        if agent is None:
            agent = actor.warp.clock.base + (Unit.CONVERGED if kind is Kind.READ else Unit.SYNCED)
        row = level.rows.get((kind, agent)) or level.add(_Row(kind, agent, len(level.serials), actor.agent is None))
        if row.lanes is not None:
            lanes = 0xFFFFFFFF if whole_warp else pattern.sharers
            if kind is Kind.ECHO:  # earlier echoes of the same write still hold
                cells = first + pattern.units
                lanes = lanes | row.lanes[cells] * (row.serials[cells] >= level.serials[cells] % IN_FLIGHT)
            row.lanes[first:][pattern.units] = lanes
        row.serials[first:][pattern.units] = row.latest = actor.serial
        row.pages |= access.pages

    def clashes(self, access: Access, actor: Actor, kind: Kind, own_lanes: bool = True) -> list[_Clash]:
        """The conflicting accesses that are not ordered before this one. A lane's own are, if `own_lanes`."""
        pages, known = access.pages, actor.clock[0]
        base = actor.warp.clock.base if actor.agent is None and own_lanes else None
        lag = actor.warp.clock.lag if actor.agent is None else None
        found = []
        for grain, level in self._levels.items():
            first = access.origin // grain
            if pages & (level.open_pages if actor.agent is None else level.pages):
                cells, lanes = access.pattern.cells(grain)
                serials, writers = level.serials[first:].take(cells), level.writers[first:].take(cells)
                over = lag.known_by(lanes, writers) if lag else actor.clock[int(actor.agent is not None)].take(writers)
                late = serials > over
                if any_true(late):
                    if base is not None:
                        late &= (writers != lanes + base) | (serials >= IN_FLIGHT)
                    if any_true(late):
                        found.append(_Clash(Kind.WRITE, grain, np.flatnonzero(late), serials[late], writers[late]))
            for row in level.rivals[kind]:
                if row.pages & pages and (lag or row.latest > known.item(row.agent)):
                    cells, lanes = access.pattern.cells(grain)
                    serials = row.serials[first:].take(cells)
                    late = serials > (lag.known_by(lanes, row.agent) if lag else known.item(row.agent))
                    if any_true(late):
                        where = np.flatnonzero(late)
                        own = lanes[where] if base == row.first_thread else None
                        seen = partial(lag.known_by, lanes[where, None]) if lag else known.take
                        clash = self._row_clash(row, grain, where, first + cells[where], own, seen)
                        found += [clash] if clash else []
        return found

    @staticmethod
    def _row_clash(
        row: _Row, grain: int, where: Array, cells: Array, own: Array | None, seen: Callable[[Array], Array]
    ) -> _Clash | None:
        serials = row.serials[cells]
        if row.lanes is None:
            return _Clash(row.kind, grain, where, serials, np.full(len(where), row.agent))
        masks = row.lanes[cells] if own is None else row.lanes[cells] & ~(1 << own)
        if not np.count_nonzero(masks):
            return None
        threads = seen(row.first_thread + LANES)
        unordered = (masks[:, None] >> LANES & 1).astype(bool) & (serials[:, None] > threads)
        late = unordered.any(axis=1)
        agents = row.first_thread + unordered.argmax(axis=1)
        return _Clash(row.kind, grain, where[late], serials[late], agents[late]) if late.any() else None

    def _saw_echo(self, access: Access, actor: Actor, clash: _Clash, index: int) -> bool:
        """Whether the reader is ordered after some other store of the value that an unordered write left."""
        offset, lane = self._place(access, clash, index)
        known = actor.clock[0 if actor.agent is None else 1]
        for grain, level in self._levels.items():
            for row in level.rows.values():
                serial = row.serials[offset // grain]
                if row.kind is Kind.ECHO and serial >= clash.serials[index] % IN_FLIGHT:
                    if row.lanes is None:
                        seen = int(known[row.agent] >= serial)
                    else:
                        seen = mask_of(known[row.first_thread : row.first_thread + WARP] >= serial)
                        seen |= (actor.agent is None and row.first_thread == actor.warp.clock.base) << lane
                        seen &= int(row.lanes[offset // grain])
                    if seen:
                        return True
        return False

    @staticmethod
    def _place(access: Access, clash: _Clash, index: int) -> tuple[int, int]:
        """The first byte that both accesses touch, and the new one's lane."""
        pattern = access.pattern
        piece, part = divmod(int(clash.where[index]), max(1, pattern.size // clash.grain))
        return access.origin + int(pattern.offsets[piece]) + part * clash.grain, int(pattern.lanes[piece])

    def overtaken_read(self, access: Access, actor: Actor) -> int | None:
        """The serial of another warp's read of these bytes whose data may be still to come. Call it after `write`."""
        for grain, level in self._levels.items():
            for row in level.rows.values():
                if row.kind is Kind.READ and row.lanes is not None and row.first_thread != actor.warp.clock.base:
                    returned = actor.clock.item(0, row.first_thread + Unit.RETURNED)
                    if row.pages & access.pages and row.latest > returned:
                        cells = access.origin // grain + access.pattern.cells(grain)[0]
                        if (serial := int(row.serials[cells].max())) > returned:
                            return serial
        return None

    def last_writes(self, access: Access) -> set[tuple[int, int]]:
        """The serial and the agent of each write whose value these bytes may hold."""
        writes: set[tuple[int, int]] = set()
        for grain, level in self._levels.items():
            cells = access.origin // grain + access.pattern.cells(grain)[0]
            writes.update(zip((level.serials[cells] % IN_FLIGHT).tolist(), level.writers[cells].tolist(), strict=True))
        return {write for write in writes if write[0]}

    def unwritten(self, access: Access) -> int | None:
        """The first byte of this access that nothing has written."""
        offsets = access.origin + access.pattern.cells(1)[0]
        written = np.zeros(len(offsets), bool)
        for grain, level in self._levels.items():
            cells = offsets // grain
            written |= level.serials[cells] > 0
            for row in level.rows.values():
                if row.kind is not Kind.READ:
                    written |= row.serials[cells] > 0
        return None if written.all() else int(offsets[written.argmin()])

    def _race(self, access: Access, actor: Actor, kind: Kind, clash: _Clash, index: int) -> RaceError:
        offset, lane = self._place(access, clash, index)
        serial, agent = int(clash.serials[index]), int(clash.agents[index])
        earlier, warp = self.timeline.author(serial % IN_FLIGHT)
        now = self.timeline.author(actor.serial)[0]
        by_thread = agent < self.timeline.warp_agents and agent % AGENTS_PER_WARP < WARP
        first = f"lane {agent % AGENTS_PER_WARP} of {warp}" if by_thread else str(warp)
        second = f"lane {lane} of {actor.warp}" if actor.agent is None else str(actor.warp)
        cause = "race"
        if serial >= IN_FLIGHT or not by_thread:
            advice = "The earlier access is asynchronous, and no wait for it comes before the later one."
        elif warp is actor.warp:
            advice = "They are lanes of one warp, with no warp barrier between them."
        else:
            advice = "No barrier orders the two."
        if clash.kind is Kind.MAP:
            cause = "tensor map rewritten while in use, a race"
            advice = "First wait for the copies that use it: a load's mbarrier, or a store's wait_group."
        elif serial <= actor.clock[0, agent] and actor.agent is None:
            advice = "Other lanes of the warp are ordered after the earlier access, but no barrier tells this one."
        elif serial <= actor.clock[0, agent]:
            cause = "missing proxy fence"
            advice = "The writer must run fence.proxy.async after its write, and before the barrier."
        hints = [
            note
            for waiter in dict.fromkeys((actor.warp, warp))
            for barrier, wait in waiter.idle_waits.items()
            for note in mention(f"Check the parity: {waiter} passed {barrier} twice in one phase, by", wait)
        ]
        return RaceError(
            f"{cause} on {self.memory.describe(offset)}: {second} {kind.value} what {first} {clash.kind.value}",
            None,
            *mention("The earlier access is", earlier),
            advice,
            *hints,
        ).at(now.loc, f"In {actor.warp.block}, the later access is {now}.")


def mention(lead: str, instruction: Instruction) -> list[str]:
    """Notes that point to a second instruction and its source lines."""
    if instruction.loc is None:
        return [f"{lead} {instruction}."]
    return [f"{lead} {instruction}, at", *(line.strip() for line in instruction.loc.excerpt().splitlines())]


def require_agreement(access: Access, pieces: Array) -> None:
    """Lanes that store to one address in one instruction must store the same value. Call it after the store."""
    lost = np.flatnonzero(access.changes(pieces))
    if len(lost):
        pattern = access.pattern
        lane, others = int(pattern.lanes[lost[0]]), int(pattern.sharers[lost[0]])
        other = others.bit_length() - 1 if others >> lane + 1 else first_lane(others)
        place = access.memory.describe(access.origin + int(pattern.offsets[lost[0]]))
        raise RaceError(f"race on {place}: lanes {lane} and {other} store different values to it at once")
