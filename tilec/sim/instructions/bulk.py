"""TMA: bulk copies and reductions between global and shared memory, with and without a tensor map."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from tilec.math import cdiv
from tilec.sim.barriers import MBarrier
from tilec.sim.clocks import Unit, learn
from tilec.sim.decode import Op, translates
from tilec.sim.faults import AccessError, ProtocolError, UnsupportedError
from tilec.sim.formats import F32, TF32
from tilec.sim.instructions.atomics import OPERATIONS, reduction
from tilec.sim.instructions.map_updates import use_map
from tilec.sim.instructions.mbarrier import barrier_at, multicast_ranks
from tilec.sim.lanes import Array, in_lane, lanes_of, signed
from tilec.sim.machine import Step, Strand, Warp
from tilec.sim.memory import (
    OFFSET_MASK,
    RANK_SHIFT,
    Access,
    Memory,
    outside_shared,
    place_in_shared,
    read_bytes,
    shared_memory_at,
)
from tilec.sim.patterns import CHUNK, LINE, Pattern
from tilec.sim.queues import CommitGroups, Work
from tilec.sim.races import Actor, Kind, by_agent, mention
from tilec.sim.report import Form
from tilec.sim.syntax import Address, Instruction, Operand
from tilec.sim.tensormap import MAP_BYTES, Box, MapFields, box_chunks, decode_map

_SWIZZLE_PERIOD = 1024
_NAN_FILL = 0x7FF7
_Combine = Callable[[Array, Array], Array]
_InLane = Callable[[Strand, int], int]


@dataclass(eq=False, slots=True)
class _Store:
    work: Work
    serial: int
    lanes: int  # its issuer, which alone can wait for it


@dataclass(slots=True)
class _Stores:
    """The same groups twice, since a wait for their reads leaves their writes outstanding."""

    reads: CommitGroups[_Store] = field(default_factory=CommitGroups)
    writes: CommitGroups[_Store] = field(default_factory=CommitGroups)


@dataclass(slots=True)
class Issuer:
    """The lane that starts a copy."""

    warp: Warp
    lane: int
    instruction: Instruction
    blocks: int  # with 2, a load may signal the barrier of its target's peer

    def as_agent(self, agent: int) -> Actor:
        return by_agent(self.warp, self.instruction, 1 << self.lane, agent)

    def use_map(self, address: int, agent: int) -> None:
        use_map(address, self.lane, self.as_agent(agent))

    def shared(self, address: int, align: int, pattern: Pattern, shift: int, space: str = "shared") -> Access:
        """`pattern`, moved by `shift` bytes, in the shared memory to which `address` belongs."""
        memory = shared_memory_at(self.warp.block, space, address)
        if memory is None:
            raise outside_shared(self.warp.block, "the copy", address, pattern.end)
        if address % align:
            raise AccessError(f"misaligned: the copy's {memory.describe(address & OFFSET_MASK)} is off {align} bytes")
        return place_in_shared(self.warp.block, memory, shift, pattern, "the copy")

    def in_global(self, pattern: Pattern, shift: int, unused: int = 0) -> Access:
        origin = shift + pattern.origin
        memory = self.warp.launch.memory.require(origin + pattern.start, origin + pattern.end - unused, "the copy")
        access = Access(memory, origin - memory.address, pattern)
        self.warp.launch.count(self.instruction, access)
        self.warp.warn_if_too_early(self.instruction, access)
        return access

    def load(self, source: Access | None, pieces: Array, target: Access, barrier: MBarrier) -> None:
        """Starts moving `pieces`, which came from `source`, and has `barrier` count them."""
        cluster, actor, owner = self.warp.block.cluster, self.as_agent(barrier.agent), target.memory.block
        if owner is None or owner.rank // self.blocks != barrier.block.rank // self.blocks:
            raise ProtocolError(f"a copy to {owner} signals {barrier}")
        if source and (shadow := cluster.shadow(source.memory)):
            shadow.touch(source, actor)
        if source and (history := self.warp.launch.history(source.memory)):
            history.visit(source, actor, Kind.READ)
        for block in (owner, barrier.block):
            block.must_outlive(barrier.agent, actor.serial)
        if self.blocks == 2:
            self.warp.launch.forms.add(Form("TMA load", "cta_group::2"))
        if shadow := cluster.shadow(target.memory):
            shadow.write(target, actor, None)
            if self.warp.launch.fenced_reads and (serial := shadow.overtaken_read(target, actor)):
                read, reader = cluster.timeline.author(serial)
                place = target.memory.describe(target.origin + target.pattern.start)
                lead = f"TMA may overwrite {place} too soon: {reader} frees it with no fence.proxy.async after"
                self.warp.launch.warnings.setdefault(read, " ".join(mention(lead, read)))

        def land() -> None:
            target.write(pieces)
            learn(barrier.gathering, barrier.agent, actor.serial)
            barrier.follow_waits(actor.clock)
            barrier.update(0, -pieces.nbytes)

        cluster.issue(Work(self.instruction, self.warp, land, barrier))

    def store(self, source: Access, target: Access, combine: _Combine | None) -> None:
        warp, cluster = self.warp, self.warp.block.cluster
        reader = self.as_agent(warp.clock.base + Unit.BULK_READ)
        writer = Actor(warp, reader.serial, reader.clock, warp.clock.base + Unit.BULK_WRITE)
        target.require_writable()

        def changes() -> Array:
            for work in [work for work in cluster.in_flight if "bulk_group" in work.instruction.opcode]:
                work.land()
            return target.changes(source.read())

        if shadow := cluster.shadow(source.memory):
            shadow.touch(source, reader)
            warp.warn_if_unwritten(self.instruction, source, source.read())
        if (shadow := cluster.shadow(target.memory)) and combine:
            shadow.touch(target, writer, Kind.ATOMIC)
        elif shadow:
            shadow.write(target, writer, changes)
        if (history := warp.launch.history(target.memory)) and combine:
            history.visit(target, writer, Kind.ATOMIC)
        elif history:
            history.visit(target, writer, Kind.WRITE, source.read())

        def land() -> None:
            target.write(combine(target.read(), source.read()) if combine else source.read())

        store = _Store(cluster.issue(Work(self.instruction, warp, land)), reader.serial, 1 << self.lane)
        warp.unit(_Stores).reads.add(1 << self.lane, store)
        warp.unit(_Stores).writes.add(1 << self.lane, store)
        warp.unawaited[store] = self.instruction

    def receivers(self, target: int, barrier: int, multicast: int | None) -> list[tuple[int, MBarrier]]:
        """The address and the barrier of a load in each block that it goes to."""
        places = [(target, barrier)]
        if multicast is not None:
            peer = (self.blocks - 1) << RANK_SHIFT  # on pairs, the barrier's address says which of the two counts
            ranks = [rank << RANK_SHIFT for rank in multicast_ranks(self.warp, multicast)]
            places = [(rank | target & OFFSET_MASK, rank & ~peer | barrier & (peer | OFFSET_MASK)) for rank in ranks]
        return [(address, barrier_at(self.warp, "shared::cluster", at, 1 << self.lane)) for address, at in places]


def _value(op: Op, operand: Operand) -> _InLane:
    slot, offset = op.address(operand) if isinstance(operand, Address) else (op.source(operand), 0)
    return lambda strand, lane: in_lane(strand.registers[slot], lane) + offset


def each_lane(op: Op, issue: Callable[[Strand, Issuer], None]) -> Step:
    blocks = 2 if op.take("cta_group::2") else 1

    def step(strand: Strand) -> None:
        for lane in lanes_of(strand.mask):
            issue(strand, Issuer(strand.warp, lane, op.instruction, blocks))

    return step


def own_address(op: Op, operand: Operand, space: str) -> _InLane:
    """A shared address as the cluster sees it."""
    value = _value(op, operand)
    if space == "shared::cluster":
        return value
    return lambda strand, lane: value(strand, lane) | strand.warp.block.rank << RANK_SHIFT


def _direction(op: Op) -> tuple[str, str, bool]:
    op.ignore("tile", "mbarrier::complete_tx::bytes", "bulk_group", "noftz", "cta_group::1")
    op.ignore_cache_hints()
    return op.space(), op.space(), bool(op.take("multicast::cluster"))


@dataclass(frozen=True, slots=True)
class _Placed:
    """A box at its coordinates."""

    box: Box
    shared_shift: int
    tensor_shift: int
    unused: int  # bytes of a row's last chunk that lie beyond the tensor


def _place_box(fields: MapFields, coordinates: list[int], shared: int) -> _Placed:
    size, dims = fields.element.size, fields.dims
    if len(coordinates) != len(dims):
        raise AccessError(f"a {len(coordinates)}-dimensional copy is given a tensor map of rank {len(dims)}")
    if fields.interleave or fields.element_strides[0] != 1:
        raise UnsupportedError("the simulator does not model interleaved maps, or element strides along the first axis")
    if coordinates[0] * size % CHUNK:
        raise AccessError(f"misaligned: the box begins {coordinates[0] * size} bytes into a row, which is off 16 bytes")
    # From here on, the first axis counts chunks.
    starts = [coordinates[0] * size // CHUNK, *coordinates[1:]]
    extents = [cdiv(dims[0] * size, CHUNK), *dims[1:]]
    counts = (
        fields.box[0] * size // CHUNK,
        *(cdiv(b, e) for b, e in zip(fields.box, fields.element_strides, strict=True)),
    )
    counts, strides = (counts[0], *counts[2:]), (CHUNK, *fields.strides)
    kept, first = [], fields.address
    for start, extent, count, stride, every in zip(
        starts, extents, counts, strides, fields.element_strides, strict=True
    ):
        kept.append(range(max(0, -(start // every)), min(count, -((start - extent) // every))))
        first += (start + kept[-1].start * every) * stride
    steps = tuple(stride * every for stride, every in zip(strides, fields.element_strides, strict=True))
    shared &= OFFSET_MASK
    box = box_chunks(counts, steps, tuple(kept), fields.span, fields.atom, shared % _SWIZZLE_PERIOD, first % LINE)
    reaches_end = starts[0] + kept[0].stop == extents[0]
    return _Placed(box, shared & -_SWIZZLE_PERIOD, first & -LINE, -dims[0] * size % CHUNK * reaches_end)


def _read_box(issuer: Issuer, fields: MapFields, placed: _Placed) -> tuple[Access | None, Array]:
    box, fill = placed.box, _NAN_FILL * fields.oob_fill
    pieces = np.full(len(box.shared.units) * CHUNK // 2, fill, np.uint16).view(np.complex128)
    if box.tensor is None:
        return None, pieces
    source = issuer.in_global(box.tensor, placed.tensor_shift, placed.unused)
    read = source.read()
    if fields.element.rounds_to_tf32:
        read = TF32.encode(F32.decode(read.view(np.uint32))).view(read.dtype)
    pieces[box.inside] = read
    if placed.unused:
        beyond = np.full(CHUNK // 2, fill, np.uint16).view(np.uint8)[-placed.unused :]
        pieces.view(np.uint8).reshape(-1, CHUNK)[box.ragged, -placed.unused :] = beyond
    return source, pieces


def _tensor(op: Op, operand: Operand) -> Callable[[Strand, int], tuple[int, MapFields, list[int]]]:
    if not isinstance(operand, Address) or op.take_matching(r"[1-5]d") is None:
        raise op.unsupported("in this form")
    address, coordinates = _value(op, operand), op.sources(operand.coordinates)
    return lambda strand, lane: (
        at := address(strand, lane),
        decode_map(read_bytes(strand.warp, at, MAP_BYTES)),
        [signed(in_lane(strand.registers[slot], lane), 32) for slot in coordinates],
    )


@translates("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(op: Op) -> Step:
    to, _, multicasts = _direction(op)
    if to == "global":
        return _tensor_store(op)
    gathers = op.take("tile::gather4")
    taps = op.sources(op.operands[3], "b16") if op.take("im2col") else []
    tensor, mask = _tensor(op, op.operands[1]), _value(op, op.operands[3 + bool(taps)]) if multicasts else None
    target, barrier = own_address(op, op.operands[0], to), own_address(op, op.operands[2], to)

    def issue(strand: Strand, issuer: Issuer) -> None:
        lane = issuer.lane
        map_address, fields, coordinates = tensor(strand, lane)
        ranks = mask(strand, lane) if mask else None
        receivers = issuer.receivers(target(strand, lane), barrier(strand, lane), ranks)
        # A load has read its map once any block has its data.
        issuer.use_map(map_address, min(receivers, key=lambda to: to[1].block is not strand.warp.block)[1].agent)
        boxes = [(fields, coordinates, 0)]
        if gathers:
            strand.warp.launch.forms.add(Form("TMA load", "gather4"))
            boxes = [(fields, *row) for row in gathered_rows(fields, coordinates)]
        elif taps or fields.corners:
            boxes = list(_pixel_runs(fields, coordinates, [in_lane(strand.registers[slot], lane) for slot in taps]))
        for shape, corner, offset in boxes:
            placed = _place_box(shape, corner, target(strand, lane) + offset)
            source, pieces = _read_box(issuer, fields, placed)
            for address, signalled in receivers:
                access = issuer.shared(address, LINE, placed.box.shared, placed.shared_shift, "shared::cluster")
                issuer.load(source, pieces, access, signalled)

    return each_lane(op, issue)


def gathered_rows(fields: MapFields, coordinates: list[int]) -> list[tuple[list[int], int]]:
    """Each row's coordinates, and its bytes from the first: they lie as those of a box of four rows would."""
    if len(coordinates) != 5 or len(fields.box) != 2 or fields.box[1] != 1:
        raise AccessError("gather4 takes a column and four rows, and a two-dimensional map whose box is one row")
    return [([coordinates[0], row], number * _pitch(fields)) for number, row in enumerate(coordinates[1:])]


def _pitch(fields: MapFields) -> int:
    return fields.box[0] * fields.element.size if fields.span == CHUNK else fields.span


def _pixel_runs(fields: MapFields, first: list[int], taps: list[int]) -> Iterator[tuple[MapFields, list[int], int]]:
    """An im2col copy as a box for each row of the image that it passes: its shape, corner, and bytes from the first."""
    if not fields.corners or (len(first), len(taps)) != (4, 2):
        raise AccessError("an im2col map goes with an im2col copy, of four coordinates and two offsets")
    (channel, x, y, n), (across, down), done = first, fields.pixels, 0
    if x not in across or y not in down or max(taps) > 255:
        raise AccessError(f"an im2col copy cannot begin at the pixel {(x, y)}, with the offsets {tuple(taps)}")
    while done < fields.box[1]:
        count = min(len(across) - across.index(x), fields.box[1] - done)
        shape = replace(fields, box=(fields.box[0], count * across.step, 1, 1))
        yield shape, [channel, x + taps[0], y + taps[1], n], done * _pitch(fields)
        done, x = done + count, across.start
        y, n = (down.start, n + 1) if y == down[-1] else (y + down.step, n)


def _tensor_store(op: Op) -> Step:
    tensor, source = _tensor(op, op.operands[0]), _value(op, op.operands[1])
    operation = op.take(*OPERATIONS) if "reduce" in op.name else ""

    def issue(strand: Strand, issuer: Issuer) -> None:
        (map_address, fields, coordinates), address = tensor(strand, issuer.lane), source(strand, issuer.lane)
        kind = fields.element.type
        if min(coordinates) < 0:
            raise AccessError(f"a tensor store cannot begin at the negative coordinates {tuple(coordinates)}")
        if operation and "f" in kind and operation not in (("add", "min", "max") if "16" in kind else ("add",)):
            raise ProtocolError(f"TMA has no {operation} of {kind} elements")
        placed = _place_box(fields, coordinates, address)
        box = placed.box
        issuer.shared(address, LINE, box.shared, placed.shared_shift)
        if box.tensor and box.shared_inside:  # a row's last chunk is stored whole, even where the row ends within it
            issuer.use_map(map_address, strand.warp.clock.base + Unit.BULK_READ)
            issuer.store(
                issuer.shared(address, LINE, box.shared_inside, placed.shared_shift),
                issuer.in_global(box.tensor, placed.tensor_shift),
                reduction(operation, kind) if operation else None,
            )

    return each_lane(op, issue)


@lru_cache(maxsize=1024)
def run_of_chunks(start: int, nbytes: int) -> Pattern:
    if nbytes <= 0 or nbytes % CHUNK or start % CHUNK:
        raise AccessError(f"misaligned: a bulk copy's addresses and its size, {nbytes}, must be multiples of 16")
    return Pattern(np.arange(start, start + nbytes, CHUNK), CHUNK)


@translates("cp.async.bulk", "cp.reduce.async.bulk")
def _plain_copy(op: Op) -> Step:
    to, origin, multicasts = _direction(op)
    combine = reduction(op.take(*OPERATIONS), op.types[0]) if "reduce" in op.name else None
    if combine and to != "global":
        raise op.unsupported("into shared memory")
    target = _value(op, op.operands[0]) if to == "global" else own_address(op, op.operands[0], to)
    source, size = _value(op, op.operands[1]), _value(op, op.operands[2])
    barrier = None if to == "global" else own_address(op, op.operands[3], to)
    mask = _value(op, op.operands[4]) if multicasts else None

    def issue(strand: Strand, issuer: Issuer) -> None:
        lane = issuer.lane
        nbytes = size(strand, lane)

        def run_at(space: str, address: int) -> Access:
            if nbytes > OFFSET_MASK:
                raise AccessError(f"out of bounds: a bulk copy of {nbytes} bytes")
            pattern = run_of_chunks(address % LINE, nbytes)
            if space == "global":
                return issuer.in_global(pattern, address & -LINE)
            return issuer.shared(address, CHUNK, pattern, address & OFFSET_MASK & -LINE, space)

        read = run_at(origin, source(strand, lane))
        if barrier is None:
            return issuer.store(read, run_at(to, target(strand, lane)), combine)
        ranks = mask(strand, lane) if mask else None
        for address, signalled in issuer.receivers(target(strand, lane), barrier(strand, lane), ranks):
            issuer.load(read, read.read(), run_at("shared::cluster", address), signalled)
            _keep_alive(read.memory, signalled, strand.warp)

    return each_lane(op, issue)


def _keep_alive(source: Memory, barrier: MBarrier, warp: Warp) -> None:
    """A copy out of shared memory needs its source block until it lands."""
    if source.block is not None:
        source.block.must_outlive(barrier.agent, warp.clock.timeline.serial)


@translates("cp.async.bulk.commit_group")
def _commit(op: Op) -> Step:
    def step(strand: Strand) -> None:
        stores = strand.warp.unit(_Stores)
        stores.reads.commit(strand.mask)
        stores.writes.commit(strand.mask)

    return step


@translates("cp.async.bulk.wait_group")
def _wait(op: Op) -> Step:
    only_reads, newest = op.take("read"), op.immediate(op.operands[0])

    def step(strand: Strand) -> None:
        warp, stores = strand.warp, strand.warp.unit(_Stores)
        for store in stores.reads.wait(strand.mask, newest):
            store.work.land()
            warp.unawaited.pop(store, None)
            warp.clock.see_end(Unit.BULK_READ, store.serial, warp.with_exited(store.lanes))
        for store in () if only_reads else stores.writes.wait(strand.mask, newest):
            warp.clock.see_end(Unit.BULK_WRITE, store.serial, warp.with_exited(store.lanes))

    return step
