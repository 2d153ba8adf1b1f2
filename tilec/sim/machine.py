"""The state of a running kernel: the launch, its clusters, blocks and warps, and the strands of a diverged warp."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from tilec.math import cdiv, round_up
from tilec.sim.barriers import MBarrier, Meeting
from tilec.sim.clocks import PREVIOUS_KERNEL, Timeline, WarpClock
from tilec.sim.faults import ExitError, ProtocolError
from tilec.sim.global_races import History
from tilec.sim.lanes import ALL_LANES, LANES, WARP, Array, Value, collapse, name_lanes
from tilec.sim.memory import POISON, RANK_SHIFT, SHARED_START, Access, GlobalMemory, Memory, Span
from tilec.sim.patterns import LINE
from tilec.sim.queues import Work
from tilec.sim.races import Shadow, mention
from tilec.sim.releases import Exchange, Released
from tilec.sim.report import Form, Traffic
from tilec.sim.syntax import Instruction
from tilec.sim.tmem import TensorMemory

if TYPE_CHECKING:
    from tilec.sim.flow import BasicBlock
    from tilec.sim.program import Kernel

Dim3 = tuple[int, int, int]
Order = Literal["late", "early", "random"]
T = TypeVar("T")

_LARGEST_SHADOWED_ARRAY = 1 << 28
_POLLS_BEFORE_PARKING = 4
_POISONED = bytes([POISON] * 2)


@dataclass(slots=True)
class Wait:
    """What an instruction returns if its lanes cannot go on."""

    ready: Callable[[], bool]
    explain: Callable[[], str]
    then: Callable[[], None] | None = None  # finishes the instruction
    retry: bool = False  # the instruction has done nothing yet, and runs again
    gathers: bool = False  # other lanes of the warp must come to this very instruction
    barrier: MBarrier | None = None
    polling: bool = False  # the lanes spin on memory, and might yet leave their loop by themselves
    yields: bool = False  # the lanes could go on, but first let other clusters see what they have released


YIELD = Wait(lambda: False, lambda: "the other clusters' turn", yields=True)
Step = Callable[["Strand"], Wait | None]


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    shared_spans: list[Span]
    parameters: Array
    memory: GlobalMemory
    order: Order
    random: random.Random
    checks: bool
    starts_early: bool  # while the previous kernel is still running
    fenced_reads: bool = False  # whether an mbarrier arrival is known to overtake its warp's loads
    strict_tcgen05: bool = True  # whether tcgen05 gets only what PTX promises
    workspace: int = 0  # the address of what the driver lends a cooperative grid for its barrier, or else 0
    resident_clusters: int = 1  # the first so many count as running, and launch control can cancel only the others
    started: int = 0  # the clusters below this number have started, or are cancelled
    cancelled: set[int] = field(default_factory=set)  # clusters, by their numbers
    instructions: int = 0
    signals: int = 0  # counts the changes that a polling thread may be waiting for
    traffic: defaultdict[Instruction, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    warnings: dict[Instruction, str] = field(default_factory=dict)
    forms: set[Form] = field(default_factory=set)
    released: Released = field(default_factory=dict)
    _histories: dict[Memory, History | None] = field(default_factory=dict)

    @property
    def clusters(self) -> Dim3:
        x, y, z = (blocks // each for blocks, each in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def history(self, memory: Memory) -> History | None:
        if not memory.address:
            return None
        if memory not in self._histories:
            watched = self.checks and any(span.writable for span in memory.spans)
            self._histories[memory] = History(memory.end <= _LARGEST_SHADOWED_ARRAY) if watched else None
        return self._histories[memory]

    def discard(self) -> None:
        """Frees the accesses now, since the cycles among these objects would keep them for long."""
        self._histories.clear()
        self.released.clear()

    def count(self, instruction: Instruction, access: Access) -> None:
        memory = access.memory
        if memory.block is not None:
            traffic, (taken, ideal) = self.traffic[instruction], access.pattern.wavefronts
            traffic.wavefronts += taken
            traffic.ideal_wavefronts += ideal
        elif memory.address:
            self.traffic[instruction].sectors += access.pattern.sectors(memory.skew)


def unflatten(index: Any, extents: Dim3) -> tuple[Any, Any, Any]:
    return index % extents[0], index // extents[0] % extents[1], index // (extents[0] * extents[1])


class Cluster:
    """Blocks that run together, and share a clock."""

    def __init__(self, launch: Launch, number: int) -> None:
        self.launch, self.index = launch, unflatten(number, launch.clusters)
        self._last = number  # of the clusters whose work it does
        launch.started = number + 1
        size = prod(launch.cluster)
        self.timeline = Timeline(size * cdiv(prod(launch.block), WARP), size)
        self.in_flight: dict[Work, None] = {}
        self.released: dict[tuple[Memory, int], Array] = {}  # clocks left at addresses by releasing stores
        self.exchange = Exchange(launch.released)  # the same, with other clusters
        self.meeting: Meeting | None = None
        self._shadows: dict[Memory, Shadow | None] = {}
        self.blocks = [Block(self, rank) for rank in range(size)]
        self.warps = [warp for block in self.blocks for warp in block.warps]

    def shadow(self, memory: Memory) -> Shadow | None:
        if memory not in self._shadows:
            watched = self.launch.checks and memory.space != "local" and memory.end <= _LARGEST_SHADOWED_ARRAY
            self._shadows[memory] = Shadow(memory, self.timeline) if watched else None
        return self._shadows[memory]

    def cancel_next(self) -> Dim3 | None:
        """The first block of the cluster that it cancels. Resident ones share the rest evenly, but a try may fail."""
        launch = self.launch
        self._last += launch.resident_clusters
        is_unlucky = launch.order == "random" and launch.random.random() < 0.1
        if is_unlucky or not launch.started <= self._last < prod(launch.clusters):
            return None
        launch.cancelled.add(self._last)
        x, y, z = (at * size for at, size in zip(unflatten(self._last, launch.clusters), launch.cluster, strict=True))
        return x, y, z

    def pass_barrier(self) -> None:
        for shadow in filter(None, self._shadows.values()):
            shadow.pass_barrier()

    def issue(self, work: Work) -> Work:
        launch = self.launch
        self.in_flight[work] = None
        if launch.order == "early" or (launch.order == "random" and launch.random.random() < 0.25):
            work.land()
        return work

    def discard(self) -> None:
        """Frees the large tables now, since the cycles among these objects would keep them for long."""
        self._shadows.clear()
        del self.exchange
        self.in_flight.clear()
        for block in self.blocks:
            block.drop_units()
            del block.tensor_memory


class _HasUnits:
    def __init__(self) -> None:
        self._units: dict[Callable[[], Any], Any] = {}

    def unit(self, kind: Callable[[], T]) -> T:
        """The state that a family of instructions keeps here."""
        if kind not in self._units:
            self._units[kind] = kind()
        return self._units[kind]  # type: ignore[no-any-return]

    def drop_units(self) -> None:
        self._units.clear()


class Block(_HasUnits):
    def __init__(self, cluster: Cluster, rank: int) -> None:
        super().__init__()
        launch = cluster.launch
        self.cluster, self.rank = cluster, rank
        self.place_in_cluster = unflatten(rank, launch.cluster)
        self.index = tuple(
            c * n + p for c, n, p in zip(cluster.index, launch.cluster, self.place_in_cluster, strict=True)
        )
        end = launch.kernel.dynamic_shared_start + launch.shared_bytes
        self.shared = Memory.poisoned("shared", SHARED_START, end, launch.shared_spans)
        self.shared.block = self
        self.tensor_memory = TensorMemory(self)
        self.mbarriers: dict[int, MBarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.spare_registers = 0  # per lane, given up by setmaxnreg
        self.exited = False
        self._obligations: dict[int, int] = {}
        count = cdiv(prod(launch.block), WARP)
        self.warps = [Warp(self, index, rank * count + index) for index in range(count)]

    def __str__(self) -> str:
        x, y, z = self.index
        return f"block {x}" if self.cluster.launch.grid[1:] == (1, 1) else f"block ({x}, {y}, {z})"

    def must_outlive(self, agent: int, serial: int) -> None:
        """Notes an access to this block's shared memory that some warp of the block has to see end before it exits."""
        if self.exited:
            raise ExitError(f"the shared memory of {self} is used after that block has exited")
        self._obligations[agent] = max(serial, self._obligations.get(agent, 0))

    def exit(self) -> None:
        self.exited = True
        if not self.cluster.launch.checks:
            return
        self.tensor_memory.require_released()
        for warp in self.warps:
            for instruction in warp.unawaited.values():
                raise self._early_exit(instruction, warp)
        known = np.max([warp.clock.known for warp in self.warps], axis=0)
        for agent, serial in self._obligations.items():
            if known[agent] < serial:
                raise self._early_exit(*self.cluster.timeline.author(serial))

    def _early_exit(self, instruction: Instruction, warp: Warp) -> ExitError:
        why = "with work in flight" if warp.block is self else "while its cluster still needs it"
        fault = ExitError(f"{self} exits {why}", None)
        return fault.at(instruction.loc, f"Nothing in the block waits for {instruction} of {warp}.")


class Warp(_HasUnits):
    def __init__(self, block: Block, index: int, index_in_cluster: int) -> None:
        super().__init__()
        self.block, self.index, self.launch = block, index, block.cluster.launch
        self.alive = ALL_LANES >> max(0, WARP * (index + 1) - prod(self.launch.block))
        self.clock = WarpClock(block.cluster.timeline, index_in_cluster)
        self.unawaited: dict[object, Instruction] = {}  # asynchronous work that this warp has yet to wait for
        self.idle_waits: dict[object, Instruction] = {}  # by mbarrier: its last wait, if no new phase had ended
        self.has_fenced = False  # after a memory fence, every atomic releases within the cluster
        self.has_polled = False  # if so, its compare-and-swap loops are taken to begin with an atomic load
        kernel = self.launch.kernel
        registers = kernel.registers.initial.copy()
        for name, slot in kernel.registers.special.items():
            registers[slot] = SPECIAL_REGISTERS[name](self)
        for slot in kernel.registers.shared_addresses:
            registers[slot] |= block.rank << RANK_SHIFT
        self.strands = [Strand(self, self.alive, registers, kernel.start)]

    def __str__(self) -> str:
        several = len(self.block.cluster.blocks) > 1
        return self.full_name if several else f"warp {self.index}"

    @cached_property
    def full_name(self) -> str:
        return f"warp {self.index} of {self.block}"

    def with_exited(self, mask: int) -> int:
        """All the live lanes stand for the whole warp."""
        return mask if self.alive & ~mask else ALL_LANES

    @cached_property
    def local(self) -> Memory:
        return Memory.poisoned("local", 0, WARP * round_up(self.launch.kernel.local_bytes, LINE))

    @cached_property
    def local_rows(self) -> Array:
        return self.local.bytes[: self.local.end].reshape(WARP, -1)

    def visit(self, access: Access, serial: int) -> None:
        """Notes that these lanes touch the shared memory of another block."""
        if access.memory.block is not None:
            for lane in set(access.pattern.lanes.tolist()):
                access.memory.block.must_outlive(self.clock.base + lane, serial)

    def warn_if_too_early(self, instruction: Instruction, access: Access) -> None:
        """For an access to global memory. It is only a warning, since the previous kernel may not use that memory."""
        if self.launch.starts_early and not self.clock.known.item(PREVIOUS_KERNEL):
            place = access.memory.describe(access.origin + access.pattern.start)
            lead = f"{self} touches {place} before griddepcontrol.wait, so while the previous kernel may use it, in"
            self.launch.warnings.setdefault(instruction, " ".join(mention(lead, instruction)))

    def warn_if_unwritten(self, instruction: Instruction, access: Access, pieces: Array) -> None:
        raw, poison = pieces.tobytes(), _POISONED[: access.pattern.size]
        if POISON not in raw or poison not in raw or instruction in self.launch.warnings:
            return
        shadow = self.block.cluster.shadow(access.memory)
        if shadow and (offset := shadow.unwritten(access)) is not None:
            lead = f"{self} reads {access.memory.describe(offset)}, which nothing has written, in"
            self.launch.warnings[instruction] = " ".join(mention(lead, instruction))


class Strand:
    """Lanes of one warp that are at the same instruction, with a copy of the registers that holds for them."""

    __slots__ = ("block", "mask", "polls", "polls_since", "position", "rank", "registers", "wait", "warp", "written")

    def __init__(self, warp: Warp, mask: int, registers: list[Value], block: BasicBlock) -> None:
        self.warp, self.mask, self.registers = warp, mask, registers
        self.block, self.position, self.rank = block, 0, block.rank
        self.written: set[int] = set()  # registers that may have changed since the warp diverged
        self.wait: Wait | None = None
        self.polls: dict[object, int] = {}
        self.polls_since = 0

    def gather(self, members: int = ALL_LANES) -> Wait | None:
        """For a collective instruction: holds these lanes until every live one of `members` is with them."""
        warp = self.warp
        if self.mask == warp.alive:
            warp.clock.converge()
        elif members & warp.alive & ~self.mask:
            return Wait(
                lambda: not members & warp.alive & ~self.mask,
                lambda: f"the warp's other lanes (mask {members & warp.alive & ~self.mask:#010x})",
                retry=True,
                gathers=True,
            )
        return None

    def require_whole_warp(self) -> None:
        if self.mask != ALL_LANES:
            raise ProtocolError(f"this instruction takes all 32 lanes, and the warp has only {name_lanes(self.mask)}")

    def poll(self, what: object, explain: Callable[[], str], barrier: MBarrier | None = None) -> Wait | None:
        """Parks lanes that keep looking at `what` while nothing changes."""
        launch = self.warp.launch
        signals = launch.signals
        if self.polls_since != signals:
            self.polls, self.polls_since = {}, signals
        count = self.polls[what] = self.polls.get(what, 0) + 1
        if count < _POLLS_BEFORE_PARKING:
            return None
        return Wait(lambda: launch.signals != signals, explain, barrier=barrier, polling=True)


def _clusters(warp: Warp, axis: int) -> int:
    return warp.launch.grid[axis] // warp.launch.cluster[axis]


def _thread_index(warp: Warp, axis: int) -> Value:
    return collapse(unflatten(WARP * warp.index + LANES, warp.launch.block)[axis].astype(np.uint32))


def _for_axes(name: str, value: Callable[[Warp, int], Value]) -> dict[str, Callable[[Warp], Value]]:
    def along(axis: int) -> Callable[[Warp], Value]:
        return lambda warp: value(warp, axis)

    return {f"%{name}.{letter}": along(axis) for axis, letter in enumerate("xyz")}


_SMS = 132
SPECIAL_REGISTERS: dict[str, Callable[[Warp], Value]] = {
    **_for_axes("tid", _thread_index),
    **_for_axes("ntid", lambda warp, axis: warp.launch.block[axis]),
    **_for_axes("ctaid", lambda warp, axis: warp.block.index[axis]),
    **_for_axes("nctaid", lambda warp, axis: warp.launch.grid[axis]),
    **_for_axes("clusterid", lambda warp, axis: warp.block.cluster.index[axis]),
    **_for_axes("nclusterid", _clusters),
    **_for_axes("cluster_ctaid", lambda warp, axis: warp.block.place_in_cluster[axis]),
    **_for_axes("cluster_nctaid", lambda warp, axis: warp.launch.cluster[axis]),
    "%cluster_ctarank": lambda warp: warp.block.rank,
    "%cluster_nctarank": lambda warp: prod(warp.launch.cluster),
    "%laneid": lambda warp: LANES.astype(np.uint32),
    "%warpid": lambda warp: warp.index,
    "%nwarpid": lambda warp: 64,
    "%smid": lambda warp: warp.block.index[0] % _SMS,
    "%nsmid": lambda warp: _SMS,
    "%lanemask_eq": lambda warp: (1 << LANES).astype(np.uint32),
    "%lanemask_lt": lambda warp: ((1 << LANES) - 1).astype(np.uint32),
    "%lanemask_le": lambda warp: ((2 << LANES) - 1).astype(np.uint32),
    "%lanemask_gt": lambda warp: (-2 << LANES).astype(np.uint32),
    "%lanemask_ge": lambda warp: (-1 << LANES).astype(np.uint32),
    "%dynamic_smem_size": lambda warp: warp.launch.shared_bytes,
    "%envreg1": lambda warp: warp.launch.workspace >> 32,
    "%envreg2": lambda warp: warp.launch.workspace & 0xFFFFFFFF,
    "WARP_SZ": lambda warp: WARP,
}
