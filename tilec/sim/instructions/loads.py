"""ld and st in every state space, ldmatrix and stmatrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilec.sim.decode import SCOPES, Op, dtype_of, translates
from tilec.sim.faults import AccessError
from tilec.sim.global_races import Visit
from tilec.sim.lanes import ALL_LANES, LANES, UNSIGNED, WARP, Array, Value, signed, stack
from tilec.sim.machine import YIELD, Step, Strand, Wait, Warp
from tilec.sim.memory import PIECES, POISON, Access, address_of, as_pieces, gather_lanes, locate
from tilec.sim.patterns import CHUNK, Pattern
from tilec.sim.races import Kind, by_lanes, require_agreement
from tilec.sim.releases import addresses
from tilec.sim.syntax import TYPE_BITS, Address, Instruction, Operand

_CACHE_OPERATORS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "mmio", "unified")
_Locate = Callable[[Strand], list[Access]]


def locator(op: Op, operand: Operand, size: int, space: str) -> _Locate:
    """Finds what an address operand means for the active lanes."""
    base, offset = op.address(operand)
    if space == "param" and not _is_kernel_parameter(op, operand):
        space = "local"
    if space == "param":
        return lambda s: locate(
            s.warp, "global", s.registers[base], offset + address_of(s.warp.launch.parameters), size, s.mask
        )
    return lambda strand: locate(strand.warp, space, strand.registers[base], offset, size, strand.mask)


def _is_kernel_parameter(op: Op, operand: Operand) -> bool:
    variable = op.variable(operand.base) if isinstance(operand, Address) else None
    return variable is None or variable.space != "param" or variable in op.storage.parameters


def observe(
    warp: Warp, instruction: Instruction, access: Access, kind: Kind, pieces: Array | None = None
) -> Visit | None:
    """Counts and checks an access by the warp's lanes. A write comes with its `pieces`, and before it is made."""
    warp.launch.count(instruction, access)
    return check_access(warp, instruction, access, kind, pieces)


def check_access(
    warp: Warp, instruction: Instruction, access: Access, kind: Kind, pieces: Array | None = None
) -> Visit | None:
    memory = access.memory
    if memory.address:
        warp.warn_if_too_early(instruction, access)
    shadow, history = warp.block.cluster.shadow(memory), warp.launch.history(memory)
    if shadow is None and history is None:
        return None
    actor = by_lanes(warp, instruction)
    if shadow is not None:
        if memory.block is not warp.block:
            warp.visit(access, actor.serial)
        if kind is Kind.WRITE and pieces is not None:
            shadow.write(access, actor, lambda: access.changes(pieces))
        else:
            shadow.touch(access, actor, kind)
    if history is None:
        return None
    if kind is Kind.POLL and warp.has_polled and instruction.opcode.startswith("atom"):
        kind = Kind.ATOMIC
    return history.visit(access, actor, kind, pieces, is_coherent=".nc." not in instruction.opcode)


class Ordering(NamedTuple):
    """Of an atomic or volatile access."""

    acquires: bool
    releases: bool
    leaves_cluster: bool


def take_ordering(op: Op) -> Ordering | None:
    """None for a plain load or store."""
    order, scope = op.take("volatile", "relaxed", "acquire", "release", "acq_rel"), op.take(*SCOPES)
    if not order and op.name not in ("atom", "red"):
        return None
    acquires = order in ("acquire", "acq_rel", "volatile")  # CUDA from before the memory model counts on the last
    return Ordering(acquires, order in ("release", "acq_rel"), scope not in ("cta", "cluster"))


def release_to(strand: Strand, access: Access, ordering: Ordering) -> bool:
    """Leaves the warp's clock at these addresses, for whoever reads them with an atomic or a volatile load.

    Says if other clusters can acquire it.
    """
    warp, cluster = strand.warp, strand.warp.block.cluster
    mask = warp.with_exited(strand.mask)
    for address in addresses(access) if ordering.releases or warp.has_fenced else ():
        if address not in cluster.released:
            cluster.released[address] = cluster.timeline.new_clock()
        warp.clock.release(cluster.released[address], mask)
    is_heard = ordering.leaves_cluster and warp.launch.history(access.memory) is not None
    return is_heard and cluster.exchange.write(warp, mask, access, ordering.releases)


def acquire_from(strand: Strand, instruction: Instruction, access: Access, ordering: Ordering) -> None:
    warp, cluster = strand.warp, strand.warp.block.cluster
    mask = warp.with_exited(strand.mask)
    for address in addresses(access) if cluster.released else ():
        if (clock := cluster.released.get(address)) is not None:
            warp.clock.acquire(clock, mask)
    if ordering.leaves_cluster:
        cluster.exchange.read(warp, mask, instruction, access, ordering.acquires)


def poll(strand: Strand, instruction: Instruction, access: Access, seen: Array) -> Wait | None:
    return strand.poll(
        (instruction, access.origin, access.pattern.start, seen.tobytes()),
        lambda: f"a change of {access.memory.describe(access.origin + access.pattern.start)}",
    )


def unpacker(op: Op, operand: Operand, kind: str) -> Callable[[list[Value], Array], None]:
    """Writes one piece for each lane, or one for all, to the registers of a vector operand."""
    bits = TYPE_BITS[kind]
    targets = op.targets(operand, bits)
    count, width = len(targets), max(map(op.bits, targets))
    element, register = dtype_of(kind) if width > bits and kind[0] == "s" else UNSIGNED[bits], UNSIGNED[width]

    def unpack(registers: list[Value], pieces: Array) -> None:
        rows = pieces.view(element).reshape(-1, count).T.astype(register, order="C")
        for slot, row in zip(targets, rows if len(pieces) > 1 else rows[:, 0].tolist(), strict=True):
            registers[slot] = row

    return unpack


def _memory_order(op: Op) -> Ordering | None:
    op.ignore(*_CACHE_OPERATORS, "v2", "v4", "v8")
    op.ignore_cache_hints()
    return take_ordering(op)


def _length(operand: Operand) -> int:
    return len(operand) if isinstance(operand, tuple) else 1


@translates("ld", "ldu")
def _load(op: Op) -> Step:
    (kind,), (target, address), instruction = op.types, op.operands[:2], op.instruction
    is_constant, space, strong = "const" in op.modifiers, op.space(), _memory_order(op)
    size = TYPE_BITS[kind] // 8 * _length(target)
    if space == "param" and _is_kernel_parameter(op, address) and isinstance(target, str):
        base, offset = op.address(address)
        if base in op.storage.constants:
            return _load_parameter(op, op.storage.initial[base] + offset, size)
    find, unpack = locator(op, address, size, space), unpacker(op, target, kind)
    watched, touch = not is_constant and space not in ("param", "local"), Kind.POLL if strong else Kind.READ
    if watched and not strong and instruction.used_bytes:
        return _load_used_bytes(op, space, size, instruction.used_bytes, unpack)

    def step(strand: Strand) -> Wait | None:
        warp, parts = strand.warp, find(strand)
        pieces = [part.read() for part in parts]
        if watched:
            for part, read in zip(parts, pieces, strict=True):
                if strong:
                    warp.has_polled = True
                    acquire_from(strand, instruction, part, strong)
                if part.memory.block is not None:
                    warp.warn_if_unwritten(instruction, part, read)
                observe(warp, instruction, part, touch)
        pattern = parts[0].pattern
        uniform = len(parts) == 1 and pattern.end - pattern.start == size
        unpack(strand.registers, pieces[0][:1] if uniform else gather_lanes(parts, pieces, size))
        return poll(strand, instruction, parts[0], pieces[0]) if strong else None

    return step


def _load_used_bytes(op: Op, space: str, size: int, used: int, unpack: Callable[[list[Value], Array], None]) -> Step:
    """nvcc joins loads across gaps, and past a tensor's end. What it adds is not checked, and reads as poison."""
    instruction, (base, offset) = op.instruction, op.address(op.operands[1])
    is_used = np.array([used >> byte & 1 for byte in range(size)])
    grain = max(n for n in PIECES if n <= size and (is_used == is_used[::n].repeat(n)).all())
    starts = [start for start in range(0, size, grain) if is_used[start]]

    def step(strand: Strand) -> None:
        warp, loaded = strand.warp, np.full((WARP, size), POISON, np.uint8)
        for start in starts:
            parts = locate(warp, space, strand.registers[base], offset + start, grain, strand.mask)
            pieces = [part.read() for part in parts]
            for part, read in zip(parts, pieces, strict=True):
                if start == starts[0]:
                    warp.launch.count(instruction, _whole_load(warp, part, start, size))
                if part.memory.block is not None:
                    warp.warn_if_unwritten(instruction, part, read)
                check_access(warp, instruction, part, Kind.READ)
            loaded[:, start : start + grain] = gather_lanes(parts, pieces, grain).view(np.uint8).reshape(WARP, grain)
        unpack(strand.registers, loaded.view(PIECES[size]).ravel())

    return step


def _whole_load(warp: Warp, part: Access, start: int, size: int) -> Access:
    """The load that has `part` at its byte `start`. Alignment and traffic go by all of it."""
    whole = Pattern(part.pattern.offsets - start, size, part.pattern.lanes)
    if not whole.aligned and part.memory is not warp.local:
        place = part.memory.describe(part.origin + part.pattern.start - start)
        raise AccessError(f"misaligned: a load of {size} bytes at {place}")
    return Access(part.memory, part.origin, whole)


def _load_parameter(op: Op, start: int, size: int) -> Step:
    d = op.target(op.operands[0])
    extends, ones = op.types[0][0] == "s", (1 << op.bits(d)) - 1

    def step(strand: Strand) -> None:
        value = int.from_bytes(strand.warp.launch.parameters[start : start + size].tobytes(), "little")
        strand.registers[d] = signed(value, 8 * size) & ones if extends else value

    return step


@translates("st")
def _store(op: Op) -> Step:
    (kind,), (address, source), instruction = op.types, op.operands[:2], op.instruction
    space, strong, bits = op.space(), _memory_order(op), TYPE_BITS[kind]
    sources = op.sources(source, kind)
    find, watched = locator(op, address, bits // 8 * len(sources), space), space not in ("param", "local")

    def step(strand: Strand) -> Wait | None:
        warp, registers = strand.warp, strand.registers
        has_news = False
        whole = as_pieces([registers[slot] for slot in sources], bits)
        for part in find(strand):
            pattern = part.pattern
            pieces = whole if len(pattern.lanes) == WARP else whole[pattern.lanes]
            part.require_writable()
            signals = bool(strong and part.changes(pieces).any())
            warp.launch.signals += signals
            if watched:
                observe(warp, instruction, part, Kind.ATOMIC if strong else Kind.WRITE, None if strong else pieces)
            part.write(pieces)
            if strong:
                has_news |= release_to(strand, part, strong) and signals
            elif pattern.overlaps and warp.launch.checks:
                require_agreement(part, pieces)
        return YIELD if has_news else None

    return step


@lru_cache
def _halves(count: int, transposed: bool) -> Array:
    """For each register, lane and half of `count` 8x8 matrices, its index among their rows' 16-bit elements."""
    matrix, lane, half = np.ogrid[:count, :WARP, :2]
    row, column = lane // 4, 2 * (lane % 4) + half
    return np.asarray(64 * matrix + (8 * column + row if transposed else 8 * row + column)).reshape(count, 2 * WARP)


@lru_cache(maxsize=4096)
def _by_holder(rows: Pattern, transposed: bool) -> Pattern:
    """The bytes of some matrices' rows, each with the lane in whose register it is."""
    size, count = 2 if transposed else 4, len(rows.offsets) // 8
    elements = _halves(count, transposed)[:, :: size // 2]
    holders = np.broadcast_to(LANES.repeat(4 // size), elements.shape)
    return Pattern((rows.offsets[elements // 8] + 2 * (elements % 8)).ravel(), size, holders.ravel())


def _matrix_rows(op: Op, operand: Operand) -> tuple[Callable[[Strand], Access], int, bool]:
    op.ignore("sync", "aligned", "m8n8")
    count, transposed, space = int(op.take("x1", "x2", "x4")[1:]), bool(op.take("trans")), op.space()
    (base, offset), givers = op.address(operand), ALL_LANES >> WARP - 8 * count
    if op.types != ["b16"]:
        raise op.unsupported()

    def find(strand: Strand) -> Access:
        strand.require_whole_warp()
        return locate(strand.warp, space, strand.registers[base], offset, CHUNK, givers)[0]

    return find, count, transposed


@translates("ldmatrix", blocking=True)
def _load_matrices(op: Op) -> Step:
    find, count, transposed = _matrix_rows(op, op.operands[1])
    targets, halves, instruction = op.targets(op.operands[0]), _halves(count, transposed), op.instruction

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        warp, rows = strand.warp, find(strand)
        pieces = rows.read()
        warp.launch.count(instruction, rows)
        if shadow := warp.block.cluster.shadow(rows.memory):
            actor = by_lanes(warp, instruction)
            if shadow.clashes(rows, actor, Kind.READ, own_lanes=False):  # unless each lane reads its own writes
                shadow.check(Access(rows.memory, rows.origin, _by_holder(rows.pattern, transposed)), actor, Kind.READ)
            shadow.enter_read(rows, actor, whole_warp=True)
            warp.clock.converge()
            warp.warn_if_unwritten(instruction, rows, pieces)
        words = (pieces.view(np.uint16).take(halves) if transposed else pieces).view(np.uint32).reshape(count, WARP)
        for slot, row in zip(targets, words, strict=True):
            strand.registers[slot] = row
        return None

    return step


@translates("stmatrix", blocking=True)
def _store_matrices(op: Op) -> Step:
    (find, _, transposed), sources, instruction = (
        _matrix_rows(op, op.operands[0]),
        op.sources(op.operands[1]),
        op.instruction,
    )

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        warp, rows = strand.warp, find(strand)
        access = Access(rows.memory, rows.origin, _by_holder(rows.pattern, transposed))
        pieces = stack([strand.registers[slot] for slot in sources], 32).view(PIECES[access.pattern.size]).ravel()
        warp.launch.count(instruction, rows)
        if shadow := warp.block.cluster.shadow(rows.memory):
            shadow.write(access, by_lanes(warp, instruction), lambda: access.changes(pieces))
        access.write(pieces)
        if shadow and rows.pattern.overlaps:
            require_agreement(access, pieces)
        return None

    return step
