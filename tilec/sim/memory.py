"""Shared, local and global memory, and the way from a warp's addresses to their bytes."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilec.math import round_up
from tilec.sim.faults import AccessError
from tilec.sim.lanes import LANES, WARP, Array, Value, first_lane, in_lane, indices_of, lanes_of, spread
from tilec.sim.patterns import LINE, SECTOR, Pattern

if TYPE_CHECKING:
    from tilec.sim.machine import Block, Warp

POISON = 0xFF  # a NaN in every floating-point type
SHARED_START = 1024  # the hardware keeps the first KiB
RANK_SHIFT = 24  # a shared address is rank << 24 | offset
OFFSET_MASK = (1 << RANK_SHIFT) - 1
# Generic addresses of shared and local memory lie far above any host address.
WINDOW_SHIFT = 60
WINDOWS = {"shared": 1 << WINDOW_SHIFT, "local": 2 << WINDOW_SHIFT}
_SPACE_OF_WINDOW = {1: "shared::cluster", 2: "local"}
_PAGES = 1024  # with a mask of the pages that it touches, an access skips most race checks at once
# For each size, a type that numpy moves quickly and bit for bit.
PIECES: dict[int, np.dtype[Any]] = {
    size: np.dtype(code) for size, code in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16", 32: "V32"}.items()
}


class SharedBuffer(NamedTuple):
    """A name, for reports, for `nbytes` bytes at `offset` from the start of dynamic shared memory."""

    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Span:
    """A named range of a memory's bytes."""

    name: str
    start: int
    end: int
    writable: bool = True


class Memory:
    """Bytes of which those from `start` to `end` may be touched."""

    def __init__(self, space: str, data: Array, start: int, end: int, spans: Sequence[Span] = ()) -> None:
        self.space, self.bytes, self.start, self.end, self.spans = space, data, start, end, spans
        self.pieces: dict[int, Array] = {size: data.view(dtype) for size, dtype in PIECES.items()}
        self.block: Block | None = None  # the owner of shared memory
        self.address = 0  # where global memory begins
        self.skew = 0
        self.page_shift = max(8, (len(data) // _PAGES).bit_length())
        self.read_only = any(not span.writable for span in spans)

    @classmethod
    def poisoned(cls, space: str, start: int, end: int, spans: Sequence[Span] = ()) -> Memory:
        return cls(space, np.full(round_up(end, LINE) + LINE, POISON, np.uint8), start, end, spans)

    def describe(self, offset: int) -> str:
        places = [f"`{s.name}` (byte {offset - s.start})" for s in self.spans if s.start <= offset < s.end]
        return " or ".join(places) or f"{self.space} address {self.address + offset}"


class Access:
    """A pattern at its place in a memory."""

    __slots__ = ("memory", "origin", "pages", "pattern")

    def __init__(self, memory: Memory, origin: int, pattern: Pattern) -> None:
        self.memory, self.origin, self.pattern = memory, origin, pattern
        first, last = origin + pattern.start >> memory.page_shift, origin + pattern.end - 1 >> memory.page_shift
        self.pages = (2 << last) - (1 << first)

    def read(self) -> Array:
        size = self.pattern.size
        pieces: Array = self.memory.pieces[size][self.origin // size :].take(self.pattern.units)
        return pieces

    def write(self, pieces: Array) -> None:
        size = self.pattern.size
        self.memory.pieces[size][self.origin // size :][self.pattern.units] = pieces

    def changes(self, pieces: Array) -> Array:
        """For each piece, whether writing it would change what memory holds."""
        differs = self.read().view(np.uint8) != pieces.view(np.uint8)
        return np.asarray(differs.reshape(-1, self.pattern.size).any(axis=1))

    def require_writable(self) -> None:
        if self.memory.read_only:
            start, end = self.origin + self.pattern.start, self.origin + self.pattern.end
            if not any(s.writable and s.start <= start and end <= s.end for s in self.memory.spans):
                raise AccessError(f"a store to {self.memory.describe(start)}, which is read-only")


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class GlobalMemory:
    """The host's own arrays at their own addresses. Arrays that overlap form one `Memory`.

    The caller keeps the arrays alive. A finished launch lingers in reference cycles, and must not hold them.
    """

    def __init__(self, arrays: Iterable[tuple[str, Array]]) -> None:
        groups: list[list[tuple[str, Array]]] = []
        end = 0
        for name, array in sorted(((name, a) for name, a in arrays if a.size), key=lambda pair: byte_bounds(pair[1])):
            low, high = byte_bounds(array)
            if low >= end:
                groups.append([])
            groups[-1].append((name, array))
            end = max(end, high)
        self.regions = [self._region(group) for group in groups]
        self._starts = [region.address + region.start for region in self.regions]

    @staticmethod
    def _region(arrays: list[tuple[str, Array]]) -> Memory:
        owner = arrays[0][1]
        address = byte_bounds(owner)[0] & -LINE
        spans: dict[Span, None] = {}
        for name, array in arrays:
            low, high = byte_bounds(array)
            spans[Span(name, low - address, high - address, array.flags.writeable)] = None
        start, end = min(span.start for span in spans), max(span.end for span in spans)
        data = np.frombuffer(memoryview((ctypes.c_ubyte * round_up(end, LINE)).from_address(address)), np.uint8)
        region = Memory("global", data, start, end, list(spans))
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        # A device allocation begins on a sector, and sector counts must not depend on the host's allocator.
        region.address, region.skew = address, byte_bounds(owner)[0] % SECTOR
        return region

    def find(self, start: int, end: int) -> Memory | None:
        index = bisect_right(self._starts, start) - 1
        region = self.regions[index] if index >= 0 else None
        return region if region and end <= region.address + region.end else None

    def require(self, start: int, end: int, who: str) -> Memory:
        region = self.find(start, end)
        if region is None:
            raise AccessError(f"out of bounds: {who} touches {end - start} bytes at {self._near(start)}")
        return region

    def _near(self, address: int) -> str:
        spans = [(region.address + span.start, span) for region in self.regions for span in region.spans]
        if spans:
            base, span = min(spans, key=lambda p: max(p[0] - address, address - p[0] - (p[1].end - p[1].start) + 1))
            if abs(address - base) < 1 << 34:
                return f"byte {address - base} of `{span.name}`, which has {span.end - span.start} bytes"
        return f"global address {address:#x}, which is in no array"


@lru_cache(maxsize=16384)
def _lane_pattern(steps: bytes, first: int, mask: int, size: int) -> Pattern:
    lanes = indices_of(mask)
    relative = np.frombuffer(steps, f"i{len(steps) // WARP}")[lanes] if steps else np.zeros(len(lanes))
    return Pattern(relative.astype(np.int64) + first, size, lanes)


def _shape(base: Array, offset: int, mask: int, size: int) -> tuple[int, Pattern]:
    """The first active lane's address, and the pattern of all."""
    lane = first_lane(mask)
    lead = base.item(lane) + offset
    return lead, _lane_pattern((base - base[lane, ...]).tobytes(), lead % LINE, mask, size)


@lru_cache(maxsize=16384)
def _recurring_shape(base: bytes, offset: int, mask: int, size: int) -> tuple[int, Pattern]:
    """Every block uses the same shared addresses."""
    return _shape(np.frombuffer(base, f"u{len(base) // WARP}"), offset, mask, size)


def locate(warp: Warp, space: str, base: Value, offset: int, size: int, mask: int) -> list[Access]:
    """The bytes that the lanes of `mask` address: one access, unless they lie in several memories."""
    if base.__class__ is int:
        lead = base + offset
        pattern = _lane_pattern(b"", lead % LINE, mask, size)
    elif space == "shared":
        lead, pattern = _recurring_shape(base.tobytes(), offset, mask, size)
    else:
        lead, pattern = _shape(base, offset, mask, size)
    within = space
    if space == "generic":
        within = _SPACE_OF_WINDOW.get(lead >> WINDOW_SHIFT, "global")
        lead -= 0 if within == "global" else lead >> WINDOW_SHIFT << WINDOW_SHIFT
    origin = (lead & -LINE) + pattern.origin
    memory: Memory | None
    if within == "global":
        memory = warp.launch.memory.find(origin + pattern.start, origin + pattern.end)
        origin -= memory.address if memory else 0
    elif within == "local":
        memory = None
        if pattern.aligned and origin + pattern.start >= 0 and origin + pattern.end <= warp.launch.kernel.local_bytes:
            return [_in_local_memory(warp, pattern, origin)]
    else:
        memory = shared_memory_at(warp.block, within, lead)
        origin = (lead & OFFSET_MASK & -LINE) + pattern.origin
    if memory and pattern.aligned and memory.start <= origin + pattern.start and origin + pattern.end <= memory.end:
        return [Access(memory, origin, pattern)]
    if mask & mask - 1:
        return [part for lane in lanes_of(mask) for part in locate(warp, space, base, offset, size, 1 << lane)]
    who = f"lane {first_lane(mask)}"
    if within == "global":
        memory = warp.launch.memory.require(lead, lead + size, who)
    if not pattern.aligned:
        place = memory.describe(origin + pattern.start) if memory else f"{within} address {lead}"
        raise AccessError(f"misaligned: {who} touches {size} bytes at {place}, which is not a multiple of {size}")
    if within == "local":
        have = warp.launch.kernel.local_bytes
        raise AccessError(f"out of bounds: {who} touches {size} bytes at byte {lead} of {have} bytes of local memory")
    raise outside_shared(warp.block, who, lead, size)


def _in_local_memory(warp: Warp, pattern: Pattern, origin: int) -> Access:
    return Access(warp.local, origin, _interleaved(pattern, warp.local.end // WARP))


@lru_cache(maxsize=4096)
def _interleaved(pattern: Pattern, stride: int) -> Pattern:
    """Each lane has `stride` bytes of its own in the warp's local memory."""
    moved = Pattern(pattern.offsets + LANES[pattern.lanes] * stride, pattern.size, pattern.lanes)
    moved.units = moved.units + moved.origin // moved.size
    return moved


def shared_memory_at(block: Block, space: str, address: int) -> Memory | None:
    rank = (address & 0xFFFFFFFF) >> RANK_SHIFT
    if space != "shared::cluster":
        return block.shared if rank in (0, block.rank) else None
    return block.cluster.blocks[rank].shared if rank < len(block.cluster.blocks) else None


def outside_shared(block: Block, who: str, address: int, size: int) -> AccessError:
    shared, address = block.shared, address & 0xFFFFFFFF
    if address >> RANK_SHIFT == block.rank:
        address &= OFFSET_MASK
    return AccessError(
        f"out of bounds: {who} touches {size} bytes at shared address {address}",
        None,
        f"The block's shared memory runs from address {shared.start} to {shared.end}.",
    )


def place_in_shared(block: Block, memory: Memory, origin: int, pattern: Pattern, who: str) -> Access:
    """An asynchronous unit's access, once it is known to be in bounds."""
    origin += pattern.origin
    if origin + pattern.start < memory.start or origin + pattern.end > memory.end:
        raise outside_shared(block, who, origin + pattern.start, pattern.end - pattern.start)
    return Access(memory, origin, pattern)


def read_bytes(warp: Warp, address: int, count: int) -> bytes:
    """What lies at a generic address outside local memory, with no check for races."""
    if address >> WINDOW_SHIFT == 1:
        start = address & OFFSET_MASK
        return warp.block.shared.bytes[start : start + count].tobytes()
    region = warp.launch.memory.require(address, address + count, "the instruction")
    return region.bytes[address - region.address :][:count].tobytes()


def read_lane_bytes(warp: Warp, lane: int, address: Value, count: int) -> bytes:
    """What one lane finds at a generic address."""
    start = in_lane(address, lane)
    if start >> WINDOW_SHIFT != 2:
        return read_bytes(warp, start, count)
    return warp.local_rows[lane, start - WINDOWS["local"] :][:count].tobytes()


def gather_lanes(parts: list[Access], pieces: list[Array], size: int) -> Array:
    """One piece for each of the 32 lanes, from what the parts of an access read."""
    if len(pieces[0]) == WARP:
        return pieces[0]
    whole = np.zeros(WARP, PIECES[size])
    for part, read in zip(parts, pieces, strict=True):
        whole[part.pattern.lanes] = read
    return whole


def as_pieces(values: Sequence[Value], bits: int) -> Array:
    """The elements of a vector operand, side by side in one piece for each lane."""
    if len(values) == 1:
        return spread(values[0], bits)
    columns = np.empty((WARP, len(values)), PIECES[bits // 8])
    for index, value in enumerate(values):
        columns[:, index] = value & (1 << bits) - 1 if value.__class__ is int else value
    return columns.reshape(-1).view(PIECES[len(values) * bits // 8])
