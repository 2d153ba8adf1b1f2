"""A block's tensor memory: its cells, its allocations, and the races among the tcgen05 instructions that use it.

Every instruction covers whole strips of 16 lanes, so a set of cells is an `int` with a bit for each strip of a column.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilec.sim.clocks import Unit
from tilec.sim.faults import AccessError, ExitError, ProtocolError, RaceError
from tilec.sim.lanes import Array, first_lane
from tilec.sim.races import mention
from tilec.sim.syntax import Instruction

if TYPE_CHECKING:
    from tilec.sim.machine import Block, Warp

TMEM_LANES, TMEM_COLUMNS = 128, 512
STRIP = 16
ALLOCATION_SIZES = (32, 64, 128, 256, 512)
_STRIPS = TMEM_LANES // STRIP
_POISON = 0xFFFFFFFF
_WAITS = {
    Unit.MMA: "no wait for the mbarrier of a tcgen05.commit that its own thread runs after it",
    Unit.TMEM_LOAD: "no tcgen05.wait::ld, followed by a barrier if the warps differ,",
    Unit.TMEM_STORE: "no tcgen05.wait::st, followed by a barrier if the warps differ,",
}


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16 & 0xFFFF, address & 0xFFFF


class Footprint(NamedTuple):
    """The cells that an instruction touches, from its first column on."""

    cells: int
    width: int

    @classmethod
    def of(cls, lanes: Array, columns: Array | range) -> Footprint:
        strips = sum(1 << strip for strip in set((lanes // STRIP).ravel().tolist()))
        distinct = set(np.ravel(columns).tolist())
        return cls(sum(strips << _STRIPS * column for column in distinct), max(distinct) + 1)


@dataclass(slots=True)
class Use:
    """One tcgen05 instruction, as the race check sees it. `lane` issues it, or is None if the whole warp does."""

    instruction: Instruction
    warp: Warp
    unit: Unit
    serial: int
    known: Array  # what its issuer was ordered after
    lane: int | None = None
    chain: object = None  # of an MMA: its accumulator, shape and kind

    def follows_in_pipeline(self, earlier: Use) -> bool:
        if self.unit is not Unit.MMA or earlier.unit is not Unit.MMA:
            return False
        return not self.warp.launch.strict_tcgen05 or (self.chain is not None and earlier.chain in (None, self.chain))


@dataclass(slots=True)
class _Entry:
    use: Use
    cells: int  # those for which no later entry stands
    writes: bool


class _Allocation(NamedTuple):
    columns: int
    instruction: Instruction


class TensorMemory:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.allocations: dict[int, _Allocation] = {}  # by first column
        self.last_allocation: _Allocation | None = None
        self.relinquished_by: Instruction | None = None
        self._entries: list[_Entry] = []
        self._written = 0

    @cached_property
    def cells(self) -> Array:
        """Indexed by column, then lane."""
        return np.full((TMEM_COLUMNS, TMEM_LANES), _POISON, np.uint32)

    def describe(self, cells: int) -> str:
        column, strip = divmod(first_lane(cells), _STRIPS)
        elsewhere = f" of {self.block}" if len(self.block.cluster.blocks) > 1 else ""
        first = max((first for first in self.allocations if first <= column), default=0)
        lanes = f"lanes {STRIP * strip}-{STRIP * strip + STRIP - 1}"
        return f"the tensor memory{elsewhere} ({lanes}, column {column - first} of its allocation)"

    def holdings(self) -> str:
        held = [f"{first}-{first + columns - 1}" for first, (columns, _) in sorted(self.allocations.items())]
        return f"{self.block} holds {'columns ' + ', '.join(held) if held else 'no columns'}"

    def require_permit(self, columns: int) -> None:
        if columns not in ALLOCATION_SIZES:
            raise ProtocolError(f"cannot allocate {columns} columns of tensor memory: only a power of two, 32 to 512")
        if self.relinquished_by:
            notes = mention("It did so with", self.relinquished_by)
            raise ProtocolError(f"{self.block} allocates tensor memory after giving up its permit", None, *notes)
        if (last := self.last_allocation) and last.columns < columns:
            problem = f"an allocation of {columns} columns of tensor memory follows one of {last.columns}"
            raise ProtocolError(f"{problem}, and may not be larger", None, *mention("That is", last.instruction))

    def free_place(self, columns: int) -> int | None:
        """The highest one, so that a kernel that takes its address to be 0 fails."""
        for first in range(TMEM_COLUMNS - columns, -1, -columns):
            if all(at + held.columns <= first or first + columns <= at for at, held in self.allocations.items()):
                return first
        return None

    def allocate(self, first: int, columns: int, instruction: Instruction) -> None:
        self.allocations[first] = self.last_allocation = _Allocation(columns, instruction)

    def check_release(self, address: int, columns: int, use: Use) -> None:
        if address not in self.allocations or self.allocations[address].columns != columns:
            problem = f"{columns} columns at address {address:#x} are freed, which is no allocation of tensor memory"
            raise ProtocolError(f"{problem}: {self.holdings()}")
        for entry in self._entries:
            if shared := entry.cells & _whole_columns(address, columns):
                self._require_order(entry, use, "frees", shared)

    def release(self, first: int) -> None:
        columns = self.allocations.pop(first).columns
        kept = ~_whole_columns(first, columns)
        self._entries = [entry for entry in self._entries if entry.cells & kept]
        self._written &= kept
        self.cells[first : first + columns] = _POISON

    def require_released(self) -> None:
        for columns, instruction in self.allocations.values():
            fault = ExitError(f"{self.block} exits and leaks {columns} columns of tensor memory")
            raise fault.at(instruction.loc, f"No tcgen05.dealloc frees what {instruction} allocated.")

    def touch(self, use: Use, column: int, footprint: Footprint, reads: bool, writes: bool) -> None:
        """Checks and enters an access."""
        end, launch = column + footprint.width, use.warp.launch
        for first, held in self.allocations.items():
            if first <= column and end <= first + held.columns:
                break
        else:
            place = f"columns {column}-{end - 1} of tensor memory are in no single allocation"
            raise AccessError(f"out of bounds: {place}; {self.holdings()}")
        if not launch.checks:
            return
        cells, has_emptied = footprint.cells << _STRIPS * column, False
        for entry in self._entries:
            if shared := entry.cells & cells:
                if writes or entry.writes:
                    self._require_order(entry, use, "writes" if writes else "reads", shared)
                if writes or (not entry.writes and entry.use.warp is use.warp and entry.use.unit is use.unit):
                    entry.cells ^= shared
                    has_emptied |= not entry.cells
        if has_emptied:
            self._entries = [entry for entry in self._entries if entry.cells]
        self._entries.append(_Entry(use, cells, writes))
        if reads and (unwritten := cells & ~self._written):
            lead = f"{use.warp} reads {self.describe(unwritten)}, which nothing has written, in"
            launch.warnings.setdefault(use.instruction, " ".join(mention(lead, use.instruction)))
        if writes:
            self._written |= cells

    def _require_order(self, entry: _Entry, use: Use, verb: str, cells: int) -> None:
        if entry.use is use:
            raise ProtocolError(f"an MMA overwrites its own operand, in {self.describe(cells)}")
        if use.warp.launch.checks and (lack := _lack_of_order(entry.use, use)):
            earlier, (cause, advice) = entry.use, lack
            did = "writes" if entry.writes else "reads"
            raise RaceError(
                f"{cause} on {self.describe(cells)}: {use.warp} {verb} what {earlier.warp} {did}",
                None,
                *mention("The earlier access is", earlier.instruction),
                advice,
            ).at(use.instruction.loc, f"In {use.warp.block}, the later access is {use.instruction}.")


def _whole_columns(first: int, columns: int) -> int:
    return (1 << _STRIPS * columns) - 1 << _STRIPS * first


def _lack_of_order(earlier: Use, later: Use) -> tuple[str, str] | None:
    """The cause and the way out, unless PTX promises that `later` takes effect after `earlier`."""
    base, serial, same_warp = earlier.warp.clock.base, earlier.serial, earlier.warp is later.warp
    pipelined = later.follows_in_pipeline(earlier)
    if pipelined and same_warp and earlier.lane == later.lane:
        return None
    is_fenced = later.known.item(base + Unit.TCGEN05_FENCE) >= serial
    is_over = later.known.item(base + earlier.unit) >= serial
    if not is_over and not (pipelined and is_fenced):
        advice = f"The earlier access is asynchronous, and {_WAITS[earlier.unit]} comes before the later one."
        if later.unit is Unit.MMA is earlier.unit:
            advice += " Without a wait, an MMA follows only copies, and MMAs of its accumulator, shape and kind."
        return "race", advice
    if not later.warp.launch.strict_tcgen05 or (same_warp and earlier.unit is not Unit.MMA):
        return None
    if not is_fenced:
        return "missing tcgen05 fence", f"Run tcgen05.fence::before_thread_sync in {earlier.warp} before the barrier."
    after = later.warp.clock.at_tcgen05_fence
    if after is None or after.item(base + (earlier.unit if is_over else Unit.TCGEN05_FENCE)) < serial:
        return "missing tcgen05 fence", f"Run tcgen05.fence::after_thread_sync in {later.warp} after its wait."
    return None
