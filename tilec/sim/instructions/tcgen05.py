"""The tcgen05 instructions that a whole warp runs (allocation, ld, st and their waits), and the fences.

Tensor memory starts as NaNs. Columns are handed out from the top, so a kernel that takes its address to be 0 fails. On
a pair, alloc and dealloc wait for the other block's.

Only two pairs need no wait: a cp and a later MMA, and two MMAs of the same accumulator, shape and kind. Between
threads, fence::before_thread_sync comes before the barrier, unless a commit stands for it, and fence::after_thread_sync
after. A warp's own ld and st need only their waits.

Without `strict_tcgen05` no fence is needed, a thread's MMAs and copies follow one another, and a warp reaches its own
lanes whichever its address names. Using a loaded register waits for the load, a commit need not be waited for, the word
that alloc writes races with nothing, and dealloc ignores the peer's work.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from tilec.sim import tmem_layouts
from tilec.sim.clocks import Unit
from tilec.sim.decode import Op, dtype_of, translates
from tilec.sim.faults import AccessError, ProtocolError, RaceError
from tilec.sim.formats import larger, smaller
from tilec.sim.instructions.loads import observe
from tilec.sim.lanes import WARP, Array, Value, collapse, stack
from tilec.sim.machine import Block, Step, Strand, Wait, Warp
from tilec.sim.memory import locate
from tilec.sim.owned import Owned, Owner
from tilec.sim.queues import Work
from tilec.sim.races import Kind, mention
from tilec.sim.report import Form
from tilec.sim.syntax import Instruction, Operand
from tilec.sim.tmem import TMEM_LANES, Footprint, Use, split_address

_LOW_HALF = np.uint32(0xFFFF)


def block_count(op: Op) -> int:
    return int(op.take("cta_group::1", "cta_group::2")[-1])


def cta_group(block: Block, count: int) -> list[Block]:
    """The blocks on which an instruction works, the even one first."""
    if count == 1:
        return [block]
    blocks = block.cluster.blocks
    if len(blocks) % 2:
        raise ProtocolError(f"cta_group::2 needs a cluster with an even number of blocks, not {len(blocks)}")
    return blocks[block.rank & -2 :][:2]


def _whole_warp(action: Callable[[Strand], Wait | None]) -> Step:
    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        return action(strand)

    return step


def _uniform(value: Value, what: str) -> int:
    if value.__class__ is not int and (value := collapse(value)).__class__ is not int:
        raise ProtocolError(f"the lanes of a warp must agree on {what}")
    return int(value)


def _use(warp: Warp, instruction: Instruction, unit: Unit) -> Use:
    return Use(instruction, warp, unit, warp.clock.timeline.stamp(instruction, warp), warp.clock.known)


@dataclass(slots=True)
class _Request:
    """An allocation or a release, which on a pair takes a warp of each block."""

    what: str
    missing: set[Block]
    first_column: int | None = None


class _Requests(list[_Request]):
    """Those that one block of a pair has made so far."""


def _join(block: Block, group: list[Block], what: str) -> _Request:
    waiting = group[0].unit(_Requests)
    request = next((request for request in waiting if block in request.missing), None)
    if request is None:
        waiting.append(request := _Request(what, set(group)))
    if request.what != what:
        raise ProtocolError(f"{block} wants to {what} of tensor memory, and its peer to {request.what}")
    request.missing.remove(block)
    if not request.missing:
        waiting[:] = [other for other in waiting if other is not request]
    return request


def _absent_peer(request: _Request) -> str:
    return f"a warp of {next(iter(request.missing))} to {request.what} of tensor memory with it"


@translates("tcgen05.alloc", blocking=True)
def _allocate(op: Op) -> Step:
    op.ignore("sync", "aligned")
    count, space, instruction = block_count(op), op.space(), op.instruction
    (base, offset), size = op.address(op.operands[0]), op.source(op.operands[1])

    def action(strand: Strand) -> Wait:
        warp, group = strand.warp, cta_group(strand.warp.block, count)
        memory, columns = warp.block.tensor_memory, _uniform(strand.registers[size], "the number of columns")
        (slot,) = locate(warp, space, _uniform(strand.registers[base], "the address"), offset, 4, 1)
        if slot.memory.block is not warp.block:
            raise AccessError("tcgen05.alloc must write its address to the block's own shared memory")
        memory.require_permit(columns)
        request = _join(warp.block, group, f"allocate {columns} columns")

        def ready() -> bool:
            if request.first_column is None and not request.missing:
                request.first_column = first = memory.free_place(columns)
                if first is not None:
                    for block in group:
                        block.tensor_memory.allocate(first, columns, instruction)
            return request.first_column is not None

        def explain() -> str:
            full = f"{columns} free columns of tensor memory, which is over-allocated: of its 512, {memory.holdings()}"
            return _absent_peer(request) if request.missing else full

        def finish() -> None:
            address = np.array([request.first_column], np.uint32)
            if warp.launch.strict_tcgen05:  # Triton lets TMA overwrite this word with no proxy fence
                observe(warp, instruction, slot, Kind.WRITE, address)
            slot.write(address)
            warp.clock.sync(strand.mask)

        return Wait(ready, explain, finish)

    return _whole_warp(action)


@translates("tcgen05.dealloc", blocking=True)
def _release(op: Op) -> Step:
    op.ignore("sync", "aligned")
    count, slots = block_count(op), [op.source(operand) for operand in op.operands]

    def action(strand: Strand) -> Wait | None:
        warp, group = strand.warp, cta_group(strand.warp.block, count)
        address, columns = (_uniform(strand.registers[slot], "what to free") for slot in slots)
        use = _use(warp, op.instruction, Unit.TMEM_STORE)
        # Either block's release may be the one that frees the columns of both.
        for block in group if warp.launch.strict_tcgen05 else [warp.block]:
            block.tensor_memory.check_release(address, columns, use)
        request = _join(warp.block, group, f"free columns {address}-{address + columns - 1}")
        if request.missing:
            return Wait(lambda: not request.missing, lambda: _absent_peer(request))
        for block in group:
            block.tensor_memory.release(address)
        return None

    return _whole_warp(action)


@translates("tcgen05.relinquish_alloc_permit", blocking=True)
def _relinquish(op: Op) -> Step:
    op.ignore("sync", "aligned", "cta_group::1", "cta_group::2")

    def action(strand: Strand) -> None:
        strand.warp.block.tensor_memory.relinquished_by = op.instruction

    return _whole_warp(action)


class _Move(NamedTuple):
    """The cells of an ld or st: for each register and thread an index into all cells, from its first column."""

    indices: Array
    footprint: Footprint


@lru_cache(maxsize=1024)
def _move(shape: str, registers: int, packed: bool, second_half: int, first_lane: int) -> _Move:
    lanes, columns = tmem_layouts.register_cells(shape, registers, packed, second_half)
    touched = np.array([columns, columns + packed])
    return _Move(columns * TMEM_LANES + lanes + first_lane, Footprint.of(lanes + first_lane, touched))


def _own_lanes(warp: Warp, lane: int, height: int) -> int:
    own = WARP * (warp.index % 4)
    if not warp.launch.strict_tcgen05:
        lane = own + lane % WARP
    if not own <= lane <= own + WARP - height:
        reach = f"it may reach only lanes {own}-{own + WARP - 1}"
        raise AccessError(f"out of bounds: {warp} touches lanes {lane}-{lane + height - 1} of tensor memory; {reach}")
    if lane % height:
        raise AccessError(f"misaligned: an access to {height} lanes of tensor memory begins at lane {lane}")
    return lane


def _mover(
    op: Op, address: Operand, second_half: Operand, registers: int, packed: bool
) -> Callable[[Strand], tuple[Array, Array]]:
    """Checks an ld or st, and gives all cells from its first column on, with the indices of its own among them."""
    op.ignore("sync", "aligned")
    shape, repeats, writes = op.take(*tmem_layouts.MOVE_SHAPES), op.take_matching(r"x(\d+)"), op.name == "tcgen05.st"
    height, each, _ = tmem_layouts.MOVE_SHAPES[shape]
    if not repeats or int(repeats[1]) * each != registers:
        raise op.unsupported(f"with {registers} registers")
    (base, offset), distance = op.address(address), op.immediate(second_half) if shape == "16x32bx2" else 0
    name, unit = ("st", Unit.TMEM_STORE) if writes else ("ld", Unit.TMEM_LOAD)
    forms = {Form(f"{name} shape", shape), Form(f"{name} packing", "16-bit" if packed else "none")}

    def find(strand: Strand) -> tuple[Array, Array]:
        warp, memory = strand.warp, strand.warp.block.tensor_memory
        lane, column = split_address(_uniform(strand.registers[base], "the address in tensor memory") + offset)
        move = _move(shape, registers, packed, distance, _own_lanes(warp, lane, height))
        memory.touch(_use(warp, op.instruction, unit), column, move.footprint, not writes, writes)
        warp.launch.forms |= forms
        return memory.cells[column:].reshape(-1), move.indices

    return find


class _Load(Owner):
    work: Work
    rows: Array

    def used_early(self, warp: Warp) -> RaceError:
        problem = f"race on a register: {warp} uses what it loads from tensor memory before tcgen05.wait::ld"
        return RaceError(problem, None, *mention("The load is", self.instruction))


@dataclass(slots=True)
class _Unawaited:
    loads: list[_Load] = field(default_factory=list)
    stores: list[Work] = field(default_factory=list)


def _reduction(op: Op) -> Callable[[Array], Array]:
    """What tcgen05.ld.red makes of each thread's registers."""
    (kind,), is_minimum = op.types, op.take("min", "max") == "min"
    magnitudes, keeps_nan = op.take("abs"), op.take("NaN")

    def function(rows: Array) -> Array:
        values = np.abs(rows.view(dtype_of(kind))) if magnitudes else rows.view(dtype_of(kind))
        result: Array = values.min(axis=0) if is_minimum else values.max(axis=0)
        if kind == "f32":
            result = np.where(np.isnan(result) & bool(keeps_nan), result, reduce((larger, smaller)[is_minimum], values))
        return result.view(np.uint32)

    return function


@translates("tcgen05.ld", blocking=True)
def _load(op: Op) -> Step:
    packed, extreme = bool(op.take("pack::16b")), _reduction(op) if op.take("red") else None
    targets, instruction = op.targets(op.operands[0]), op.instruction
    find = _mover(op, op.operands[2 if extreme else 1], op.operands[-1], len(targets), packed)
    targets += op.targets(op.operands[1]) if extreme else []

    def read(cells: Array, indices: Array) -> Array:
        rows: Array = cells.take(indices)
        if packed:
            rows = rows & _LOW_HALF | cells[TMEM_LANES:].take(indices) << 16
        return np.vstack([rows, extreme(rows)]) if extreme else rows

    def action(strand: Strand) -> None:
        warp, registers, place = strand.warp, strand.registers, find(strand)
        values: Array | tuple[Owned, ...]
        if warp.launch.strict_tcgen05:
            load = _Load(instruction, targets)

            def land() -> None:
                load.rows = read(*place)

            load.work, values = warp.block.cluster.issue(Work(instruction, warp, land)), load.marks
            warp.unit(_Unawaited).loads.append(load)
        else:  # whatever uses the registers waits for them
            values = read(*place)
        for slot, value in zip(targets, values, strict=True):
            registers[slot] = value

    return _whole_warp(action)


@translates("tcgen05.st", blocking=True)
def _store(op: Op) -> Step:
    packed, sources = bool(op.take("unpack::16b")), op.sources(op.operands[-1])
    find = _mover(op, op.operands[0], op.operands[1], len(sources), packed)

    def action(strand: Strand) -> None:
        warp, rows = strand.warp, stack([strand.registers[slot] for slot in sources], 32)
        cells, indices = find(strand)

        def land() -> None:
            cells[indices] = rows & _LOW_HALF if packed else rows
            if packed:
                cells[TMEM_LANES:][indices] = rows >> 16

        warp.unit(_Unawaited).stores.append(warp.block.cluster.issue(Work(op.instruction, warp, land)))

    return _whole_warp(action)


@translates("tcgen05.wait::ld", blocking=True)
def _await_loads(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def action(strand: Strand) -> None:
        clock, registers, loads = strand.warp.clock, strand.registers, strand.warp.unit(_Unawaited).loads
        for load in loads:
            load.work.land()
            rows = list(load.rows)
            for slot in load.slots:
                mark = registers[slot]
                if mark.__class__ is Owned and mark.owner is load:
                    registers[slot] = rows[mark.index]
            load.marks = ()  # they and the load refer to each other
        loads.clear()
        clock.known[clock.base + Unit.TMEM_LOAD] = clock.timeline.serial

    return _whole_warp(action)


@translates("tcgen05.wait::st", blocking=True)
def _await_stores(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def action(strand: Strand) -> None:
        clock, stores = strand.warp.clock, strand.warp.unit(_Unawaited).stores
        for store in stores:
            store.land()
        stores.clear()
        clock.known[clock.base + Unit.TMEM_STORE] = clock.timeline.serial

    return _whole_warp(action)


@translates("tcgen05.fence::before_thread_sync")
def _fence_before(op: Op) -> Step:
    return lambda strand: strand.warp.clock.fence_before_sync(strand.warp.with_exited(strand.mask))


@translates("tcgen05.fence::after_thread_sync")
def _fence_after(op: Op) -> Step:
    return lambda strand: strand.warp.clock.fence_after_sync()
