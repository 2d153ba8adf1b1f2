"""atom and red. Lanes that meet at one address take turns, the lowest first."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tilec.sim.decode import SCOPES, Op, dtype_of, translates
from tilec.sim.formats import FORMATS, larger, smaller
from tilec.sim.instructions.loads import acquire_from, locator, observe, poll, release_to, unpacker
from tilec.sim.lanes import LANES, UNSIGNED, WARP, Array, indices_of
from tilec.sim.machine import Step, Strand, Wait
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
    releases = op.take("relaxed", "acquire", "release", "acq_rel") in ("release", "acq_rel")
    op.ignore(*SCOPES, "noftz", "v2", "v4", "v8")
    op.ignore_cache_hints()
    returns, bits = op.name == "atom", TYPE_BITS[kind]
    address, *values = op.operands[returns : returns + (3 if operation == "cas" else 2)]
    operands = [op.sources(value, kind) for value in values]
    size = bits // 8 * len(operands[0])
    find, unpack = locator(op, address, size, space), unpacker(op, op.operands[0], kind) if returns else None
    in_shared, in_global = reduction(operation, kind), reduction(operation, kind, flush=kind == "f32")
    on_bytes = operation in ("and", "or") and kind == "b32" and not returns and not releases
    base, offset = op.address(address)

    def update(strand: Strand, part: Access, given: list[Array], combine: Callable[..., Array]) -> Array:
        warp, pattern, memory = strand.warp, part.pattern, part.memory
        part.require_writable()
        before = part.read()
        acquire_from(strand, part)
        if memory.block is not None and operation != "exch":
            warp.warn_if_unwritten(instruction, part, before)
        observe(warp, instruction, part, Kind.POLL if operation == "cas" else Kind.ATOMIC)
        cells = memory.pieces[pattern.size][part.origin // pattern.size :]
        old = np.empty(len(before), PIECES[pattern.size])
        for turn in _turns(pattern):
            units, lanes = pattern.units[turn], pattern.lanes[turn]
            old[turn] = current = cells[units]
            cells[units] = combine(current, *(pieces[lanes] for pieces in given))
        warp.launch.signals += part.read().tobytes() != before.tobytes()
        if releases or warp.has_fenced:
            release_to(strand, part)
        return old

    def step(strand: Strand) -> Wait | None:
        registers = strand.registers
        given = [as_pieces([registers[slot] for slot in slots], bits) for slots in operands]
        if on_bytes and not strand.warp.has_fenced:
            words = np.broadcast_to(np.asarray(registers[base], np.uint64), WARP)
            if narrow := _one_byte_each(words, offset, given[0], operation, strand.mask):
                for part in locate(strand.warp, space, narrow[0], offset, 1, strand.mask):
                    update(strand, part, [narrow[1]], _ON_INTEGERS[operation])
                return None
        parts = find(strand)
        seen = [update(strand, part, given, in_global if part.memory.block is None else in_shared) for part in parts]
        if unpack is None:
            return None
        unpack(registers, gather_lanes(parts, seen, size) if strand.mask & strand.mask - 1 else seen[0])
        return poll(strand, instruction, parts[0], seen[0]) if operation not in ("min", "max") else None

    return step


def _one_byte_each(words: Array, offset: int, operands: Array, operation: str, mask: int) -> tuple[Array, Array] | None:
    """The addresses and operands of bytes, if every lane's operand can change just one byte of its word.

    No instruction takes a byte, so that is how one is updated. It neither races with its neighbours nor needs them.
    """
    lanes, parts = indices_of(mask), np.ascontiguousarray(operands).view(np.uint8).reshape(WARP, 4)
    changes = parts != (0xFF if operation == "and" else 0)
    if (changes[lanes].sum(axis=1) != 1).any() or (words[lanes] % 4 != -offset % 4).any():
        return None
    byte = changes.argmax(axis=1)
    return words + byte.astype(np.uint64), parts[LANES, byte]
