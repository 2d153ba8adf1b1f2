"""Finds races between clusters, and stale reads through the read-only cache, on global memory.

The accesses of a whole launch are filed under the lines that they touch, so a huge array costs only what is touched of
it. Two accesses that meet are rare, and only they are compared byte by byte.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilec.sim.clocks import Unit
from tilec.sim.faults import RaceError
from tilec.sim.lanes import Array
from tilec.sim.memory import Access
from tilec.sim.races import IN_FLIGHT, Actor, Kind, mention
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.releases import Knowledge

_READS = (Kind.READ, Kind.POLL, Kind.MAP)
_STORES = (Kind.WRITE, Kind.ECHO)
_RIVALS = {
    Kind.READ: (Kind.WRITE, Kind.ATOMIC),
    Kind.MAP: (Kind.WRITE, Kind.ATOMIC),
    Kind.POLL: (Kind.WRITE,),
    Kind.ATOMIC: (*_STORES, Kind.READ),
    Kind.ECHO: (Kind.WRITE, Kind.ATOMIC),
    Kind.WRITE: (*_STORES, Kind.ATOMIC, *_READS),
}
_REMEMBERED_READERS = 8  # of an array that nothing has written yet: clusters, for each place and warp


@dataclass(eq=False, slots=True)
class Visit:
    """An access, kept without its cluster, which is freed when it ends."""

    access: Access
    kind: Kind
    instruction: Instruction
    cluster: object
    warp: str
    first_thread: int
    agent: int | None  # None for the warp's lanes
    serial: int
    before: bytes = b""  # what a store found
    after: bytes = b""  # and what it brings

    @property
    def offsets(self) -> Array:
        """Of its bytes. The other arrays here have an entry for each of them."""
        return np.asarray(self.access.origin + self.access.pattern.cells(1)[0])

    @property
    def values(self) -> Array:
        return np.frombuffer(self.after, np.uint8)

    @property
    def changes(self) -> Array:
        if self.kind in _STORES:
            return np.asarray(np.frombuffer(self.before, np.uint8) != self.values)
        return np.full(len(self.offsets), self.kind is Kind.ATOMIC)

    def is_over(self, known: Array) -> Array:
        """By a row of a clock of its own cluster."""
        lanes = self.access.pattern.cells(1)[1]
        if self.agent is not None:
            return np.full(len(lanes), known[self.agent] >= self.serial)
        has_met = self.kind is Kind.READ and known[self.first_thread + Unit.CONVERGED] >= self.serial
        return np.asarray(has_met | (known[self.first_thread + lanes] >= self.serial))

    def who(self, byte: int) -> str:
        return self.warp if self.agent is not None else f"lane {self.access.pattern.cells(1)[1][byte]} of {self.warp}"


class History:
    """What a launch has done to one global memory."""

    def __init__(self, is_shadowed: bool) -> None:
        self._is_shadowed = is_shadowed  # if not, races among the warps of a cluster are looked for here too
        # By kind and line, the last access of each agent to each set of bytes.
        self._lines: dict[Kind, defaultdict[int, dict[tuple[object, int], Visit]]] = {}
        # Most arrays are only read, so reads are filed only once something writes.
        self._unfiled: defaultdict[object, dict[object, Visit]] | None = defaultdict(dict)

    def visit(
        self, access: Access, actor: Actor, kind: Kind, pieces: Array | None = None, is_coherent: bool = True
    ) -> Visit:
        """Checks and enters an access. A write comes with its `pieces`, and before it is made."""
        warp = actor.warp
        cluster, base = warp.block.cluster.index, warp.clock.base
        instruction = warp.clock.timeline.author(actor.serial)[0]
        new = Visit(access, kind, instruction, cluster, warp.full_name, base, actor.agent, actor.serial)
        if self._unfiled is not None:
            if kind in _READS:
                readers = self._unfiled[access.origin, access.pattern, kind, base, actor.agent]
                if len(readers) < _REMEMBERED_READERS or cluster in readers:
                    readers[cluster] = new
                return new
            for readers in self._unfiled.values():
                for read in readers.values():
                    self._file(read)
            self._unfiled = None
        if pieces is not None:
            new.before, new.after = access.read().tobytes(), pieces.tobytes()
            new.kind = Kind.ECHO if new.before == new.after else Kind.WRITE
        for old in self._meeting(access, _RIVALS[new.kind]):
            if not self._is_checked_elsewhere(old, new):
                self._require_order(old, new, actor)
            if not is_coherent:
                _require_unchanged(old, new)
        self._file(new)
        return new

    def _is_checked_elsewhere(self, old: Visit, new: Visit) -> bool:
        return old.cluster == new.cluster and (self._is_shadowed or old.first_thread == new.first_thread)

    def _file(self, visit: Visit) -> None:
        if visit.kind not in self._lines:
            self._lines[visit.kind] = defaultdict(dict)
        lines, origin = self._lines[visit.kind], visit.access.origin
        author = visit.cluster, visit.first_thread, visit.agent
        for start, mask in visit.access.pattern.lines:
            lines[origin + start][author, mask] = visit

    def _meeting(self, access: Access, kinds: tuple[Kind, ...]) -> dict[Visit, None]:
        """The accesses of these kinds that share a byte with this one."""
        found: dict[Visit, None] = {}
        for lines in filter(None, map(self._lines.get, kinds)):
            for start, mask in access.pattern.lines:
                if visits := lines.get(access.origin + start):
                    for (_, theirs), visit in visits.items():
                        if theirs & mask:
                            found[visit] = None
        return found

    def _require_order(self, old: Visit, new: Visit, actor: Actor) -> None:
        is_over = _is_over(old, actor, crosses_proxies=old.kind not in _READS and new.kind is not Kind.MAP)
        if is_over.all():
            return
        offsets, theirs, ours = _shared_bytes(old, new)
        harmful = ~is_over[theirs]
        if old.kind in _STORES and new.kind in _STORES:
            harmful &= old.values[theirs] != new.values[ours]
        elif new.kind in _STORES and old.kind in _READS:
            harmful &= new.changes[ours]
        elif old.kind in _STORES and new.kind in _READS:
            harmful &= old.changes[theirs] & ~self._saw_same_values(old, new, actor)[theirs]
        if harmful.any():
            at = harmful.argmax()
            lacks_only_fence = _is_over(old, actor, crosses_proxies=False)[theirs[at]]
            cause = "missing proxy fence" if lacks_only_fence else "race"
            raise RaceError(
                f"{cause} on {new.access.memory.describe(offsets[at])}: "
                f"{new.who(ours[at])} {new.kind.value} what {old.who(theirs[at])} {old.kind.value}",
                None,
                *mention("The earlier access is", old.instruction),
                "Run fence.proxy.async between the two." if lacks_only_fence else _advice(old, new),
            )

    def _saw_same_values(self, old: Visit, new: Visit, actor: Actor) -> Array:
        """For the bytes of an unordered store, whether the reader is ordered after another store of their values."""
        seen = np.zeros(len(old.after), bool)
        for other in self._meeting(new.access, _STORES):
            if other is not old:
                _, theirs, others = _shared_bytes(old, other)
                is_over = self._is_checked_elsewhere(other, new) or _is_over(other, actor, True)[others]
                seen[theirs] |= is_over & (old.values[theirs] == other.values[others])
        return seen


def _shared_bytes(first: Visit, second: Visit) -> tuple[Array, Array, Array]:
    """Their offsets, and their places among the bytes of each."""
    return np.intersect1d(first.offsets, second.offsets, return_indices=True)


def _is_over(old: Visit, actor: Actor, crosses_proxies: bool) -> Array:
    """TMA sees a thread's write only past a proxy fence, which the writer's cluster or its own may run."""
    cluster = actor.warp.block.cluster
    needs_fence = crosses_proxies and actor.agent is not None
    if old.cluster == cluster.index:
        return old.is_over(actor.clock[int(needs_fence)])

    def by(knowledge: Knowledge, row: int) -> Array:
        clock = knowledge.about(old.cluster, lambda clock: bool(old.is_over(clock[row]).all()))
        return np.zeros(len(old.offsets), bool) if clock is None else old.is_over(clock[row])

    acquired = cluster.exchange.knowledge(actor.clock[0], actor.warp)
    if not needs_fence:
        return by(acquired, 0)
    fenced_here = by(cluster.exchange.knowledge(actor.clock[1], None), 0)
    return fenced_here if fenced_here.all() else fenced_here | by(acquired, 1)


def _advice(old: Visit, new: Visit) -> str:
    if old.cluster == new.cluster:
        return "No barrier orders the two."
    if old.agent is not None or old.serial == IN_FLIGHT:
        return "Blocks run in any order. The earlier access is asynchronous, so a release must follow the wait for it."
    return "Blocks run in any order. Use atomics, or order the two by a release and an acquire."


def _require_unchanged(old: Visit, new: Visit) -> None:
    offsets, theirs, ours = _shared_bytes(old, new)
    if (changed := old.changes[theirs]).any():
        at = changed.argmax()
        raise RaceError(
            f"stale read, a race on {new.access.memory.describe(offsets[at])}: {new.who(ours[at])} reads through the "
            f"read-only cache what {old.who(theirs[at])} {old.kind.value}",
            None,
            *mention("The earlier access is", old.instruction),
            "ld.global.nc may miss any write of its own launch, whatever orders the two.",
        )
