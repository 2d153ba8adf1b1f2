"""Happens-before between clusters, which share no clock and meet only through global memory.

A release leaves a copy of its thread's clock at an address, with all that the thread had itself acquired. Within the
acquiring cluster, whoever is ordered after the acquire knows the same. As in PTX, a relaxed write releases what came
before an earlier fence, and a relaxed read acquires at a later one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilec.sim.lanes import Array, indices_of
from tilec.sim.memory import Access, Memory
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.machine import Warp

_REMEMBERED_SEARCHES = 32


@dataclass(eq=False, slots=True)
class Release:
    """What `clock` knows of a cluster, if there is a clock, and all that the `earlier` releases know."""

    earlier: tuple[Release, ...]
    cluster: object = None
    clock: Array | None = None


Released = dict[tuple[Memory, int], Release]  # by address


@dataclass(slots=True)
class _Moments:
    threads: Array
    serials: list[int] = field(default_factory=list)
    totals: list[Release] = field(default_factory=list)  # each includes the ones before
    last: tuple[Release, ...] = ()


class _Log:
    """The releases that a cluster's threads have come by, and when."""

    def __init__(self) -> None:
        self._moments: dict[tuple[int, int], _Moments] = {}

    def add(self, warp: Warp, mask: int, instruction: Instruction, releases: tuple[Release, ...]) -> None:
        base = warp.clock.base
        moments = self._moments.get((base, mask)) or _Moments(base + indices_of(mask))
        if releases and releases != moments.last:
            self._moments[base, mask], moments.last = moments, releases
            moments.serials.append(warp.clock.timeline.stamp(instruction, warp))
            moments.totals.append(Release((*releases, *moments.totals[-1:])))

    def known_to(self, known: Array, warp: Warp | None) -> tuple[Release, ...]:
        """By a row of a clock. A `warp` also knows what any of its own lanes has come by."""
        found = []
        for (base, _), moments in self._moments.items():
            if warp and base == warp.clock.base:
                found.append(moments.totals[-1])
            elif count := bisect_right(moments.serials, known[moments.threads].max()):
                found.append(moments.totals[count - 1])
        return tuple(found)


class Knowledge:
    """What some releases know of each cluster. They are searched newest first, and only as far as a question needs."""

    def __init__(self, releases: tuple[Release, ...]) -> None:
        self._clocks: dict[object, Array] = {}
        self._unread, self._seen = deque(releases), set(releases)

    def about(self, cluster: object, suffices: Callable[[Array], bool]) -> Array | None:
        clock = self._clocks.get(cluster)
        while self._unread and (clock is None or not suffices(clock)):
            while self._unread and self._clocks.get(cluster) is clock:
                self._read(self._unread.popleft())
            clock = self._clocks.get(cluster)
        return clock

    def _read(self, release: Release) -> None:
        if release.clock is not None:
            self._clocks[release.cluster] = np.maximum(release.clock, self._clocks.get(release.cluster, 0))
        self._unread.extend(earlier for earlier in release.earlier if earlier not in self._seen)
        self._seen.update(release.earlier)


class Exchange:
    """One cluster's releases and acquires at the scope of the GPU."""

    def __init__(self, released: Released) -> None:
        self._released = released
        self._observed, self._acquired, self._fenced = _Log(), _Log(), _Log()
        self._searches: dict[tuple[Release, ...], Knowledge] = {}

    def read(self, warp: Warp, mask: int, instruction: Instruction, access: Access, acquires: bool) -> None:
        if self._released:
            found = dict.fromkeys(filter(None, map(self._released.get, addresses(access))))
            (self._acquired if acquires else self._observed).add(warp, mask, instruction, tuple(found))

    def write(self, warp: Warp, mask: int, access: Access, releases: bool) -> bool:
        """Says if it releases anything."""
        news = (self._now(warp, mask),) if releases else self._fenced.known_to(warp.clock.known, warp)
        joined: dict[Release | None, Release] = {}
        for address in addresses(access) if news else ():
            before = self._released.get(address)
            if before not in joined:
                joined[before] = Release(news if before is None else (*news, before))
            self._released[address] = joined[before]
        return bool(news)

    def fence(self, warp: Warp, mask: int, instruction: Instruction, acquires: bool, releases: bool) -> None:
        if acquires:
            self._acquired.add(warp, mask, instruction, self._observed.known_to(warp.clock.known, warp))
        if releases:
            self._fenced.add(warp, mask, instruction, (self._now(warp, mask),))

    def knowledge(self, known: Array, warp: Warp | None) -> Knowledge:
        releases = self._acquired.known_to(known, warp)
        if releases not in self._searches:
            if len(self._searches) >= _REMEMBERED_SEARCHES:
                self._searches.clear()
            self._searches[releases] = Knowledge(releases)
        return self._searches[releases]

    def _now(self, warp: Warp, mask: int) -> Release:
        clock = warp.clock.seen_by(mask)
        return Release(self._acquired.known_to(clock[0], warp), warp.block.cluster.index, clock)


def addresses(access: Access) -> list[tuple[Memory, int]]:
    return [(access.memory, access.origin + offset) for offset in dict.fromkeys(access.pattern.offsets.tolist())]
