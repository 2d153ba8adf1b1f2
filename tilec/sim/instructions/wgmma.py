"""wgmma. Each warp multiplies its own 16 rows, and a wait covers the same groups of all four warps.

Instructions that follow one another on an accumulator form a `Chain`, which keeps it as a matrix. Until the wait, its
registers hold `Owned` marks.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tilec.sim.clocks import Unit, learn
from tilec.sim.decode import Op, translates
from tilec.sim.faults import ProtocolError, RaceError
from tilec.sim.instructions.tensor_core import (
    codes_of,
    decode,
    encode,
    fragment,
    operand_chunks,
    operand_matrix,
    register_order,
    round_sums,
    spread_out,
)
from tilec.sim.lanes import ALL_LANES, WARP, Array, Value, collapse, ranges, spread, stack
from tilec.sim.machine import Step, Strand, Wait, Warp
from tilec.sim.memory import place_in_shared
from tilec.sim.owned import Owned, Owner
from tilec.sim.patterns import CHUNK
from tilec.sim.queues import Work
from tilec.sim.races import Actor, Kind, mention
from tilec.sim.syntax import TYPE_BITS, Instruction

WARPGROUP = 4
_ROWS = 16  # of each warp
_SPAN_OF_CODE = (16, 128, 64, 32)
_SWIZZLE_PERIOD = 1024


class Chain(Owner):
    def __init__(self, instruction: Instruction, slots: list[int], kind: str, sums: Array) -> None:
        super().__init__(instruction, slots)
        self.kind, self.sums = kind, sums
        self.products: deque[Callable[[Array], Array]] = deque()  # issued, and not yet added
        self.issued = self.retired = 0

    def used_early(self, warp: Warp) -> RaceError:
        return _register_race(f"{warp} uses an accumulator", self.instruction)

    def compute(self, count: int) -> None:
        """Brings the sums up to the first `count` instructions."""
        while self.issued - len(self.products) < count:
            self.sums = self.products.popleft()(self.sums)

    def hand_back(self, registers: list[Value]) -> None:
        rows = encode(self.sums.take(register_order(*self.sums.shape, self.kind)), self.kind).reshape(-1, WARP)
        returned = set()
        for slot in self.slots:
            mark = registers[slot]
            if mark.__class__ is Owned and mark.owner is self:
                registers[slot] = rows[mark.index]
                returned.add(mark.index)
        if len(returned) < len(self.marks):
            raise _register_race("an accumulator was overwritten", self.instruction)


@dataclass(eq=False, slots=True)
class _Issued:
    work: Work
    chain: Chain
    a_registers: list[tuple[int, Value]]


@dataclass(slots=True)
class _Queue:
    open: list[_Issued] = field(default_factory=list)
    groups: dict[int, list[_Issued]] = field(default_factory=dict)  # by number, until this warp has waited for them
    serials: list[int] = field(default_factory=list)  # of each commit
    landed: int = 0  # groups, through the wait of any warp of the four
    fenced: list[Value] = field(default_factory=list)  # the registers at the last fence, and later wgmmas' results


def _register_race(what: str, owner: Instruction) -> RaceError:
    notes = mention("It belongs to", owner)
    return RaceError(f"race on a register: {what} while a wgmma owns it", None, *notes, "Wait for the wgmma first.")


class _Tile:
    """An operand in shared memory. It keeps its values, since the warps of a block all read the same B."""

    def __init__(self, warp: Warp, descriptor: int, kind: str, rows: range, mn_major: bool, depth: int) -> None:
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        span, base_offset = _SPAN_OF_CODE[descriptor >> 62], descriptor >> 49 & 7
        if not mn_major and CHUNK < span < depth * CHUNK:
            raise ProtocolError(f"a sparse wgmma reads {depth * CHUNK} bytes of a row, in a swizzle of only {span}")
        offset = start % _SWIZZLE_PERIOD
        pattern = operand_chunks(offset, leading, stride, span, base_offset, rows, mn_major, depth=depth)
        self.access = place_in_shared(warp.block, warp.block.shared, start & -_SWIZZLE_PERIOD, pattern, "wgmma")
        self._form = kind, len(rows), mn_major
        self._raw, self._values = b"", np.empty(0)

    def values(self, warp: Warp, instruction: Instruction) -> Array:
        """The (k, mn) matrix that is there now."""
        chunks = self.access.read()
        if (raw := chunks.tobytes()) != self._raw:
            self._raw, self._values = raw, operand_matrix(chunks, *self._form).T
            warp.warn_if_unwritten(instruction, self.access, chunks)
        return self._values


class _Tiles(dict[tuple[int, str, range, bool, int], _Tile]):
    def find(self, warp: Warp, descriptor: Value, kind: str, rows: range, mn_major: bool, depth: int = 2) -> _Tile:
        if descriptor.__class__ is not int and (descriptor := collapse(descriptor)).__class__ is not int:
            raise ProtocolError("the lanes of a warp give wgmma different descriptors")
        key = descriptor, kind, rows, mn_major, depth
        if key not in self:
            self[key] = _Tile(warp, *key)
        return self[key]


def _warn_if_unfenced(strand: Strand, instruction: Instruction, slots: list[int]) -> None:
    """Values are immutable and moves keep them, so one that the last fence did not see has been computed since."""
    warp, registers = strand.warp, strand.registers
    fenced = warp.unit(_Queue).fenced
    if fenced:
        arrays = (slot for slot in slots if registers[slot].__class__ is np.ndarray)
        changed = {id(registers[slot]) for slot in arrays if registers[slot] is not fenced[slot]}
        if not changed or not changed.difference(map(id, fenced)):
            return
    if warp.launch.checks:
        lead = "a wgmma.fence is missing, which ptxas will add at a cost in speed, before"
        warp.launch.warnings.setdefault(instruction, " ".join(mention(lead, instruction)))


def _start_chain(
    instruction: Instruction, values: tuple[Value, ...], slots: list[int], kind: str, n: int, keep: bool
) -> Chain:
    for value in values:
        if value.__class__ is Owned:
            raise _register_race("part of an accumulator was changed", value.owner.instruction)
    if not keep:
        return Chain(instruction, slots, kind, np.zeros((_ROWS, n)))
    sums = decode(codes_of(stack(values, 32), kind).take(fragment("D", _ROWS, n, kind)), kind)
    return Chain(instruction, slots, kind, sums)


@translates("wgmma.mma_async", blocking=True)
def _multiply(op: Op) -> Step:
    op.ignore("sync", "aligned")
    shape, saturate, instruction = op.take_matching(r"m64n(\d+)k(\d+)"), bool(op.take("satfinite")), op.instruction
    (d_kind, a_kind, b_kind), (d, a, b, *rest) = op.types, op.operands
    sparsity, metadata_slots, selector = 1, [], 0
    if op.take("sp"):
        sparsity, metadata_slots, selector = 2, [op.source(rest[0], "b32")], op.immediate(rest[1])
        rest = rest[2:]
    accumulate, *tail = rest
    if not shape or int(shape[2]) * TYPE_BITS[a_kind] != 256 * sparsity:
        raise op.unsupported()
    n, k, a_in_registers = int(shape[1]), int(shape[2]) // sparsity, isinstance(a, tuple)
    numbers = [op.immediate(operand) for operand in tail]
    negate = len(numbers) >= 2 and numbers[0] * numbers[1] < 0
    a_transposed, b_transposed = len(numbers) == 4 and bool(numbers[2]), len(numbers) > 2 and bool(numbers[-1])
    targets, a_slots, b_slot = op.targets(d), op.sources(a, "b32" if a_in_registers else "b64"), op.source(b, "b64")
    (keep_slot, flip), accumulators = op.predicate(accumulate), operator.itemgetter(*targets)

    def chain_for(registers: list[Value], keep: bool) -> Chain:
        values = accumulators(registers)
        chain = values[0].owner if values[0].__class__ is Owned else None
        if isinstance(chain, Chain) and values == chain.marks:
            chain.instruction = instruction
            return chain
        chain = _start_chain(instruction, values, targets, d_kind, n, keep)
        for slot, mark in zip(targets, chain.marks, strict=True):
            registers[slot] = mark
        return chain

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        warp, registers, tiles = strand.warp, strand.registers, strand.warp.block.unit(_Tiles)
        keep, first_row = bool(registers[keep_slot] ^ flip), warp.index % WARPGROUP * _ROWS
        held = [(slot, registers[slot]) for slot in a_slots] if a_in_registers else []
        a_tile, b_tile = None, tiles.find(warp, registers[b_slot], b_kind, range(n), b_transposed, 2 * sparsity)
        metadata = [(slot, registers[slot]) for slot in metadata_slots]
        if a_in_registers:
            codes = codes_of(stack([value for _, value in held], 32), a_kind).take(fragment("A", _ROWS, k, a_kind))
        else:
            a_tile = tiles.find(warp, registers[a_slots[0]], a_kind, range(first_row, first_row + _ROWS), a_transposed)
        if shadow := warp.block.cluster.shadow(warp.block.shared):
            clock = warp.clock
            actor = Actor(warp, clock.timeline.stamp(instruction, warp), clock.vector, clock.base + Unit.MMA)
            for tile in filter(None, (a_tile, b_tile)):
                if shadow.clashes(tile.access, actor, Kind.READ):  # unless they are the warp's own fenced writes
                    shadow.check(tile.access, replace(actor, clock=clock.seen_by(ALL_LANES)), Kind.READ)
                shadow.enter(tile.access, actor, Kind.READ)

        def add_product(sums: Array) -> Array:
            left = a_tile.values(warp, instruction).T if a_tile else decode(codes, a_kind)
            for _, words in metadata:
                left = spread_out(left, spread(words, 32), a_kind, selector)
            product = (-left if negate else left) @ b_tile.values(warp, instruction)
            if keep:
                product += sums
            return round_sums(product, d_kind, saturate)

        continues = registers[targets[0]].__class__ is Owned
        _warn_if_unfenced(strand, instruction, a_slots * a_in_registers + ([] if continues else targets))
        chain = chain_for(registers, keep)
        chain.products.append(add_product)
        chain.issued = count = chain.issued + 1
        work = warp.block.cluster.issue(Work(instruction, warp, lambda: chain.compute(count)))
        issued = _Issued(work, chain, held + metadata)
        warp.unit(_Queue).open.append(issued)
        warp.unawaited[issued] = instruction
        return None

    return step


@translates("wgmma.fence", blocking=True)
def _fence(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def step(strand: Strand) -> Wait | None:
        strand.warp.unit(_Queue).fenced = strand.registers.copy()
        return strand.gather()

    return step


@translates("wgmma.commit_group", blocking=True)
def _commit(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        queue = strand.warp.unit(_Queue)
        queue.groups[len(queue.serials)], queue.open = queue.open, []
        queue.serials.append(strand.warp.clock.timeline.serial)
        return None

    return step


@translates("wgmma.wait_group", blocking=True)
def _wait(op: Op) -> Step:
    op.ignore("sync", "aligned")
    newest = op.immediate(op.operands[0])

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        warp, queue = strand.warp, strand.warp.unit(_Queue)
        count, first = len(queue.serials) - newest, warp.index - warp.index % WARPGROUP
        due = [number for number in queue.groups if number < count]
        if not due:
            return None
        group = warp.block.warps[first : first + WARPGROUP]
        if len(group) < WARPGROUP:
            raise ProtocolError(f"wgmma takes four warps, and the block has only {len(group)} from warp {first} on")

        queues = [(member, member.unit(_Queue)) for member in group]

        def behind() -> list[int]:
            return [member.index for member, theirs in queues if len(theirs.serials) < count]

        if behind():
            return Wait(lambda: not behind(), lambda: f"warps {ranges(behind())} to commit the same wgmmas", retry=True)
        for member, theirs in queues:
            for number in range(theirs.landed, count):
                for issued in theirs.groups[number]:
                    issued.work.land()
            theirs.landed = max(theirs.landed, count)
            learn(warp.clock.vector, member.clock.base + Unit.MMA, theirs.serials[count - 1])
        for number in due:
            for issued in queue.groups.pop(number):
                _retire(strand, issued)
        return None

    return step


def _retire(strand: Strand, issued: _Issued) -> None:
    registers, chain = strand.registers, issued.chain
    del strand.warp.unawaited[issued]
    for slot, value in issued.a_registers:
        now = registers[slot]
        if now is not value and (now.__class__ is Owned or np.any(now != value)) and strand.warp.launch.checks:
            raise _register_race("an A operand was overwritten", issued.work.instruction)
    chain.retired += 1
    if chain.retired == chain.issued:
        chain.hand_back(registers)
        if fenced := strand.warp.unit(_Queue).fenced:
            fenced += [registers[slot] for slot in chain.slots]
