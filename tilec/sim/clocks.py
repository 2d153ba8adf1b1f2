"""Happens-before, as vector clocks over one cluster.

Every access gets the next *serial* number. An *agent* is a thread, one of a warp's `Unit`s or an mbarrier, and a clock
says, for each agent, up to which serial its accesses are known to be over. A clock has two rows: the second counts
only what the asynchronous proxy (TMA and the tensor cores) may rely on, which for threads takes a proxy fence.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from tilec.sim.lanes import ALL_LANES, WARP, Array, indices_of, mask_of
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.machine import Warp

BARRIER_AGENTS_PER_BLOCK = 96  # further barriers share agents, which can hide a race but never invents one
PREVIOUS_KERNEL = -1  # the last agent, whose only serial is 1


class Unit(IntEnum):
    """The agents of a warp besides its lanes, which are agents 0 to 31."""

    CONVERGED = WARP  # reads of any lane, which are over once the warp has run an instruction together
    SYNCED = WARP + 1  # all accesses of any lane, as of the last warp barrier
    CP_ASYNC = WARP + 2
    MMA = WARP + 3  # wgmma, or tcgen05.mma and cp
    BULK_READ = WARP + 4
    BULK_WRITE = WARP + 5
    RETURNED = WARP + 6  # loads that have surely brought their data, as of the last proxy fence or block barrier
    TMEM_LOAD = WARP + 7
    TMEM_STORE = WARP + 8
    TCGEN05_FENCE = WARP + 9  # tcgen05 instructions, over or not, as of the last fence::before_thread_sync


AGENTS_PER_WARP = WARP + len(Unit)


class Timeline:
    """Hands out a cluster's serials and agents, and remembers who made each access."""

    def __init__(self, warps: int, blocks: int) -> None:
        self.serial = 0
        self.warp_agents = warps * AGENTS_PER_WARP
        self._barrier_agents = blocks * BARRIER_AGENTS_PER_BLOCK
        self._barriers = 0
        self._instructions: list[Instruction] = []
        self._warps: list[Warp] = []

    def new_clock(self) -> Array:
        return np.zeros((2, self.warp_agents + self._barrier_agents + 1), np.int32)

    def new_barrier_agent(self) -> int:
        self._barriers += 1
        return self.warp_agents + self._barriers % self._barrier_agents

    def stamp(self, instruction: Instruction, warp: Warp) -> int:
        self._instructions.append(instruction)
        self._warps.append(warp)
        self.serial += 1
        return self.serial

    def author(self, serial: int) -> tuple[Instruction, Warp]:
        return self._instructions[serial - 1], self._warps[serial - 1]


class Lag:
    """Which lanes know less than their warp. For each agent, its `ignorant` lanes know only its `floor`."""

    def __init__(self, known: Array) -> None:
        self.known, self.floor, self.ignorant = known, known.copy(), np.zeros(len(known), np.uint32)

    def tell(self, news: Array, mask: int) -> None:
        """Call it before the warp's clock takes in `news`, which only the lanes of `mask` have."""
        if mask == ALL_LANES:
            np.maximum(self.floor, news, out=self.floor)
            self.ignorant[news >= self.known] = 0
            return
        fresh = (news > self.known) & (self.ignorant == 0)
        self.floor[fresh], self.ignorant[fresh] = self.known[fresh], ALL_LANES
        self.ignorant[news > self.floor] &= ALL_LANES ^ mask

    def known_by(self, lanes: Array, agents: Array | int) -> Array:
        return np.where(self.ignorant[agents] >> lanes & 1, self.floor[agents], self.known[agents])


class WarpClock:
    """What a warp knows. A lane releases only its own accesses, and keeps what it acquires until the lanes meet."""

    def __init__(self, timeline: Timeline, index: int) -> None:
        self.timeline = timeline
        self.base = index * AGENTS_PER_WARP
        self.vector = timeline.new_clock()
        self.known: Array = self.vector[0]
        self.lag: Lag | None = None
        self.at_tcgen05_fence: Array | None = None  # what it knew at its last fence::after_thread_sync
        self._proxy_fences = np.zeros(WARP, np.int32)  # the serial of each lane's last one

    def _publish(self, clock: Array, mask: int) -> None:
        base, serial = self.base, self.timeline.serial
        if mask == ALL_LANES:
            clock[0, base : base + Unit.SYNCED + 1] = serial
            fenced = clock[1, base : base + WARP]
            np.maximum(fenced, self._proxy_fences, out=fenced)
        elif mask & mask - 1 == 0:
            lane = mask.bit_length() - 1
            clock[0, base + lane] = serial
            clock[1, base + lane] = max(clock.item(1, base + lane), self._proxy_fences.item(lane))
        else:
            lanes = indices_of(mask)
            clock[0, base + lanes] = serial
            clock[1, base + lanes] = np.maximum(clock[1, base + lanes], self._proxy_fences[lanes])

    def converge(self) -> None:
        self.known[self.base + WARP] = self.timeline.serial
        self.lag = None

    def sync(self, mask: int) -> None:
        if mask == ALL_LANES:
            self._publish(self.vector, mask)
            self.lag = None
        else:
            self.acquire(self.seen_by(mask), mask)

    def _known_to_any(self, mask: int) -> Array:
        if self.lag is None:
            return self.vector
        return np.where(~self.lag.ignorant & mask, self.vector, np.minimum(self.vector, self.lag.floor))

    def release(self, clock: Array, mask: int) -> None:
        np.maximum(clock, self._known_to_any(mask), out=clock)
        self._publish(clock, mask)

    def acquire(self, clock: Array, mask: int) -> None:
        if self.lag or mask != ALL_LANES:
            self.lag = self.lag or Lag(self.known)
            self.lag.tell(clock[0], mask)
        np.maximum(self.vector, clock, out=self.vector)

    def see_end(self, unit: Unit, serial: int, mask: int, asynchronous_proxy: bool = True) -> None:
        """These lanes have waited for the work of one of the warp's units, up to `serial`."""
        news = self.timeline.new_clock()
        learn(news, self.base + unit, serial, asynchronous_proxy)
        self.acquire(news, mask)

    def seen_by(self, mask: int) -> Array:
        """The clock of an asynchronous operation that these lanes issue."""
        clock = self._known_to_any(mask).copy()
        self._publish(clock, mask)
        return clock

    def lanes_past(self, serial: int, clock: Array) -> int:
        """The lanes that `clock` knows to have got past `serial`."""
        if clock.item(0, self.base + Unit.CONVERGED) >= serial:
            return ALL_LANES
        return mask_of(clock[0, self.base : self.base + WARP] >= serial)

    def follows(self, clock: Array) -> bool:
        """Whether some lane knows of each access that `clock` does. The warp's own come first in any case."""
        unknown = clock[0] > self.known
        unknown[self.base : self.base + AGENTS_PER_WARP] = False
        return not unknown.any()

    def await_loads(self) -> None:
        self.known[self.base + Unit.RETURNED] = self.timeline.serial

    def proxy_fence(self, mask: int) -> None:
        self.await_loads()
        np.maximum(self.vector[1], self.known, out=self.vector[1])
        self._proxy_fences[indices_of(mask)] = self.timeline.serial

    def fence_before_sync(self, mask: int) -> None:
        self.see_end(Unit.TCGEN05_FENCE, self.timeline.serial, mask, asynchronous_proxy=False)

    def fence_after_sync(self) -> None:
        self.at_tcgen05_fence = self.known.copy()


def learn(clock: Array, agent: int, serial: int, asynchronous_proxy: bool = True) -> None:
    """Notes in `clock` that an asynchronous agent has finished its work up to `serial`."""
    if clock.item(0, agent) < serial:
        clock[0, agent] = serial
        if asynchronous_proxy:
            clock[1, agent] = serial
