"""The state of mbarriers, and of the barriers at which warps meet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilec.sim.faults import ProtocolError
from tilec.sim.lanes import Array, first_lane, ranges
from tilec.sim.races import mention
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.machine import Block, Warp

MBARRIER_LIMIT = 1 << 20  # of arrival and byte counts
MBARRIER_MARK = 0x7FF7_7FF7_7FF7_7FF7  # lies in a live barrier's bytes, so that a stray store shows


class MBarrier:
    def __init__(self, block: Block, offset: int, count: int, creator: int, created: int) -> None:
        self.block, self.offset = block, offset
        if not 0 < count < MBARRIER_LIMIT:
            raise ProtocolError(f"{self} cannot expect {count} arrivals")
        self.expected = self.pending = count
        self.bytes_due = self.phase = 0
        self.creator, self.created = creator, created  # the thread and serial of mbarrier.init
        self.is_published = False  # to the rest of the cluster
        timeline = block.cluster.timeline
        self.origin = timeline.author(created)[0]
        self.counted: dict[Instruction, tuple[int, int]] = {}  # the arrivals and expected bytes of this phase
        self.last_seen: dict[tuple[Warp, int], int] = {}  # the phase in which these lanes' last wait passed
        self.waits: dict[tuple[Warp, int], int] = {}  # the serials of this phase's waits that no signal has followed
        self.agent = timeline.new_barrier_agent()
        self.gathering = timeline.new_clock()  # what has been released into the barrier so far
        self.completed = timeline.new_clock()  # the same, when the last phase ended
        self.completed_before = self.completed  # and when the one before it did

    def __str__(self) -> str:
        elsewhere = f" of {self.block}" if len(self.block.cluster.blocks) > 1 else ""
        return f"the mbarrier at {self.block.shared.describe(self.offset)}{elsewhere}"

    def state(self) -> str:
        arrived = self.expected - self.pending
        due = f"{self.bytes_due} bytes still due" if self.bytes_due >= 0 else f"{-self.bytes_due} bytes too many"
        return f"in phase {self.phase} it has {arrived} of {self.expected} arrivals and {due}"

    def history(self) -> list[str]:
        """Notes on the lines that decide when this phase ends."""
        notes = mention(f"Its count of {self.expected} was set by", self.origin)
        for instruction, (arrivals, nbytes) in self.counted.items():
            amounts = [f"{n} {unit}" for n, unit in ((arrivals, "arrivals"), (nbytes, "expected bytes")) if n]
            notes += mention(f"This phase has {' and '.join(amounts)} from", instruction)
        return notes

    def update(self, arrivals: int = 0, nbytes: int = 0, by: Instruction | None = None) -> None:
        """Counts arrivals, and bytes that are expected (positive) or have landed (negative)."""
        if arrivals > self.pending:
            problem = f"too many arrivals on {self}: {arrivals} more, but {self.state()}"
            raise ProtocolError(problem, None, *self.history())
        if by is not None and (arrivals or nbytes > 0):
            earlier_arrivals, earlier_bytes = self.counted.get(by, (0, 0))
            self.counted[by] = earlier_arrivals + arrivals, earlier_bytes + nbytes
        self.pending -= arrivals
        self.bytes_due += nbytes
        if abs(self.bytes_due) >= MBARRIER_LIMIT:
            raise ProtocolError(f"{self} cannot count {self.bytes_due} bytes")
        if self.pending == 0 and self.bytes_due == 0:
            self._warn_of_missable_phase()
            self.phase += 1
            self.pending = self.expected
            self.counted = {}
            self.completed_before, self.completed = self.completed, self.gathering.copy()
            self.block.cluster.launch.signals += 1

    def follow_waits(self, clock: Array) -> None:
        """This phase cannot end before the waits that `clock` knows to be over."""
        self.waits = {
            (warp, unknown): serial
            for (warp, mask), serial in self.waits.items()
            if (unknown := mask & ~warp.clock.lanes_past(serial, clock))
        }

    def _warn_of_missable_phase(self) -> None:
        """A wait knows only a parity, so one that comes a phase late blocks. Timing may well spare the kernel that."""
        self.follow_waits(self.gathering)
        for (warp, mask), serial in self.waits.items():
            wait = warp.clock.timeline.author(serial)[0]
            lead = f"lane {first_lane(mask)} of {warp} may miss a phase of {self} and hang: the next can end before"
            warp.launch.warnings.setdefault(wait, " ".join(mention(lead, wait)))
        self.waits = {}

    def warn_of_early_wait(self, warp: Warp, mask: int, wait: Instruction) -> None:
        """A wait that comes before the previous phase has ended finds its parity too, and passes at once."""
        if self.last_seen.get((warp, mask), 0) < self.phase - 1 and not warp.clock.follows(self.completed_before):
            lead = f"{warp} may pass {self} two phases early: nothing makes the previous phase end before"
            warp.launch.warnings.setdefault(wait, " ".join(mention(lead, wait)))

    def passes(self, parity: int) -> bool:
        return self.phase & 1 != parity


class Meeting:
    """One use of a named barrier or of the cluster barrier. A warp has arrived once all its live lanes have."""

    def __init__(self, name: str, warps: list[Warp], threads: int | None, clock: Array) -> None:
        self.name, self.warps, self.threads, self.clock = name, warps, threads, clock
        self.arrived: dict[Warp, int] = {}
        self.votes = self.voters = 0  # for bar.red
        self.sleepers: set[Warp] = set()  # the warps that wait here, until the first of them leaves
        self._over = False

    def arrive(self, warp: Warp, mask: int) -> None:
        if self.arrived.get(warp, 0) & mask:
            raise ProtocolError(f"{warp} arrives twice at {self.name}: {self.state()}")
        self.arrived[warp] = self.arrived.get(warp, 0) | mask
        warp.clock.release(self.clock, warp.with_exited(self.arrived[warp]))

    def _present(self) -> list[Warp]:
        return [warp for warp, lanes in self.arrived.items() if not warp.alive & ~lanes]

    def _needed(self) -> int:
        if self.threads is not None:
            return self.threads // 32
        return sum(1 for warp in self.warps if warp.alive or warp in self.arrived)

    def is_over(self) -> bool:
        if not self._over and len(self.arrived) >= (needed := self._needed()):
            self._over = len(self._present()) >= needed
        return self._over

    def state(self) -> str:
        present = self._present()
        one_block = self.warps[0].block is self.warps[-1].block
        who = f" (warps {ranges(sorted(warp.index for warp in present))})" if present and one_block else ""
        return f"{32 * len(present)} of {32 * self._needed()} threads have arrived{who}"
