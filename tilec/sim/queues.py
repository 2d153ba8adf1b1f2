"""Asynchronous work, and the commit groups through which threads wait for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from tilec.sim.faults import Fault
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.barriers import MBarrier
    from tilec.sim.machine import Warp

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Work:
    """An operation that has been issued. It takes effect when it *lands*, at a time that the launch's order picks."""

    instruction: Instruction
    warp: Warp
    effect: Callable[[], None] | None
    signals: MBarrier | None = None

    def land(self) -> None:
        effect, self.effect = self.effect, None
        if effect is not None:
            self.warp.block.cluster.in_flight.pop(self, None)
            try:
                effect()
            except Fault as fault:
                raise fault.at(self.instruction.loc, f"When {self.instruction} of {self.warp} completes.") from None


@dataclass(slots=True)
class _Group(Generic[T]):
    lanes: int
    members: list[tuple[int, T]]


@dataclass(slots=True)
class CommitGroups(Generic[T]):
    """Each lane's queue of groups, kept together because the lanes of a warp nearly always agree."""

    _open: list[tuple[int, T]] = field(default_factory=list)
    _groups: list[_Group[T]] = field(default_factory=list)

    def add(self, lanes: int, member: T) -> None:
        self._open.append((lanes, member))

    def commit(self, mask: int) -> None:
        self._groups.append(_Group(mask, [(lanes & mask, member) for lanes, member in self._open if lanes & mask]))
        self._open = [(lanes & ~mask, member) for lanes, member in self._open if lanes & ~mask]

    def wait(self, mask: int, newest: int) -> list[T]:
        """Removes and returns, oldest first, what these lanes have in all but their `newest` groups."""
        has_seen = [mask] + [0] * newest  # has_seen[n]: the lanes with at least n younger groups
        due: list[T] = []
        for group in reversed(self._groups):
            waiting = group.lanes & has_seen[newest]
            for count in range(newest, 0, -1):
                has_seen[count] |= has_seen[count - 1] & group.lanes
            if waiting:
                due += [member for lanes, member in reversed(group.members) if lanes & waiting]
                group.lanes &= ~waiting
        self._groups = [group for group in self._groups if group.lanes]
        return due[::-1]

    def thin_out(self, is_stale: Callable[[T], bool]) -> None:
        """Of the stale members that no group holds yet, keeps only the newest."""
        stale = [entry for entry in self._open if is_stale(entry[1])]
        self._open = stale[-1:] + [entry for entry in self._open if not is_stale(entry[1])]

    def outstanding(self, mask: int) -> list[T]:
        committed = [m for group in self._groups for lanes, m in group.members if lanes & group.lanes & mask]
        return committed + [member for lanes, member in self._open if lanes & mask]
