"""atom and red. Lanes that meet at one address take turns, the lowest first."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tilec.sim.decode import Op, dtype_of, translates
from tilec.sim.formats import FORMATS, larger, smaller
from tilec.sim.instructions.loads import acquire_from, locator, observe, poll, release_to, take_ordering, unpacker
from tilec.sim.lanes import LANES, UNSIGNED, WARP, Array, indices_of
from tilec.sim.machine import YIELD, Step, Strand, Wait
from tilec.sim.memory import PIECES, Access, as_pieces, gather_lanes, locate
from tilec.sim.patterns import Pattern
from tilec.sim.races import Kind
from tilec.sim.syntax import TYPE_BITS

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_ON_FLOATS: dict[str, Callable[..., Array]] = {"add": np.add, "min": smaller, "max": larger}
OPERATIONS = tuple(_ON_INTEGERS)


def reduction(operation: str, kind: str, flush: bool = False) -> Callable[..., Array]:
    """A function from old pieces of memory, and operands like them, to the new pieces."""
    kind = kind.removesuffix("x2")
    if kind not in FORMATS:
        on_integers, dtype = _ON_INTEGERS[operation], dtype_of(kind)
        return lambda *pieces: on_integers(*(piece.view(dtype) for piece in pieces)).view(pieces[0].dtype)
    on_floats, form = _ON_FLOATS[operation], FORMATS[kind]

    def combine(*pieces: Array) -> Array:
        values = [form.decode(piece.view(UNSIGNED[form.bits])) for piece in pieces]
        result = form.flush(on_floats(*map(form.flush, values))) if flush else on_floats(*values)
        return form.encode(result).view(pieces[0].dtype)

    return combine


@lru_cache(maxsize=4096)
def _turns(pattern: Pattern) -> list[Array]:
    """The pieces of an access, in rounds within which no two share an address."""
    seen: dict[int, int] = {}
    rounds: dict[int, list[int]] = {}
    for index, unit in enumerate(pattern.units.tolist()):
        seen[unit] = seen.get(unit, 0) + 1
        rounds.setdefault(seen[unit], []).append(index)
    return [np.array(indices) for indices in rounds.values()]


@translates("atom", "red")
def _atomic(op: Op) -> Step:
    (kind,), operation, space, instruction = op.types, op.take(*OPERATIONS), op.space(), op.instruction
    ordering = take_ordering(op)
    assert ordering is not None
    op.ignore("noftz", "v2", "v4", "v8")
    op.ignore_cache_hints()
    returns, bits = op.name == "atom", TYPE_BITS[kind]
    as_read = ordering if returns else ordering._replace(leaves_cluster=False)  # `red` learns nothing
    address, *values = op.operands[returns : returns + (3 if operation == "cas" else 2)]
    operands = [op.sources(value, kind) for value in values]
    size = bits // 8 * len(operands[0])
    find, unpack = locator(op, address, size, space), unpacker(op, op.operands[0], kind) if returns else None
    in_shared, in_global = reduction(operation, kind), reduction(operation, kind, flush=kind == "f32")
    on_bytes = operation in ("and", "or") and kind == "b32" and not returns and not ordering.releases
    swaps_words = operation == "cas" and bits == 32
    base, offset = op.address(address)

    def update(strand: Strand, part: Access, given: list[Array], combine: Callable[..., Array]) -> tuple[Array, bool]:
        """The old values, and whether other clusters have news.

        `part` is what is checked. It may be just the byte that a swap of a word changes.
        """
        warp, memory = strand.warp, part.memory
        whole = _words_around(part) if swaps_words and part.pattern.size == 1 else part
        pattern, places = whole.pattern, {part, whole}
        part.require_writable()
        before = part.read()
        for place in places:
            acquire_from(strand, instruction, place, as_read)
        if memory.block is not None and operation != "exch":
            warp.warn_if_unwritten(instruction, part, before)
        observe(warp, instruction, part, Kind.POLL if operation == "cas" else Kind.ATOMIC)
        cells = memory.pieces[pattern.size][whole.origin // pattern.size :]
        old = np.empty(len(before), PIECES[pattern.size])
        for turn in _turns(pattern):
            units, lanes = pattern.units[turn], pattern.lanes[turn]
            old[turn] = current = cells[units]
            cells[units] = combine(current, *(pieces[lanes] for pieces in given))
        has_changed = part.read().tobytes() != before.tobytes()
        warp.launch.signals += has_changed
        releases = [release_to(strand, place, ordering) for place in places]
        return old, has_changed and any(releases)

    def changed_bytes(strand: Strand, changes: Array) -> tuple[list[Access], Array] | None:
        """The bytes, and their places in their words, if each lane can change just one.

        No instruction takes a byte, so that is how one is updated. It neither races with its neighbours nor needs them.
        """
        words = np.broadcast_to(np.asarray(strand.registers[base], np.uint64), WARP)
        lanes, differs = indices_of(strand.mask), _bytes_of(changes) != 0
        if (differs[lanes].sum(axis=1) != 1).any() or (words[lanes] % 4 != -offset % 4).any():
            return None
        byte = differs.argmax(axis=1)
        return locate(strand.warp, space, words + byte.astype(np.uint64), offset, 1, strand.mask), byte

    def step(strand: Strand) -> Wait | None:
        registers = strand.registers
        given = [as_pieces([registers[slot] for slot in slots], bits) for slots in operands]
        is_plain_mask = on_bytes and not strand.warp.has_fenced
        if is_plain_mask and (narrow := changed_bytes(strand, ~given[0] if operation == "and" else given[0])):
            for part in narrow[0]:
                update(strand, part, [_bytes_of(given[0])[LANES, narrow[1]]], _ON_INTEGERS[operation])
            return None
        narrow = changed_bytes(strand, given[0] ^ given[1]) if swaps_words else None
        parts = narrow[0] if narrow else find(strand)
        updates = [update(strand, part, given, in_global if part.memory.block is None else in_shared) for part in parts]
        seen = [old for old, _ in updates]
        if unpack is not None:
            unpack(registers, gather_lanes(parts, seen, size) if strand.mask & strand.mask - 1 else seen[0])
        if any(has_news for _, has_news in updates):
            return YIELD
        return poll(strand, instruction, parts[0], seen[0]) if returns and operation not in ("min", "max") else None

    return step


def _bytes_of(words: Array) -> Array:
    return np.ascontiguousarray(words).view(np.uint8).reshape(WARP, 4)


def _words_around(access: Access) -> Access:
    return Access(access.memory, access.origin, Pattern(access.pattern.offsets & ~3, 4, access.pattern.lanes))
