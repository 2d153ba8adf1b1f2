"""The operands of tcgen05.mma and tcgen05.cp: their chunks in shared memory, and the numbers that their bytes mean."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tilec.sim import descriptors
from tilec.sim.formats import FORMATS, POWERS_OF_TWO
from tilec.sim.instructions.tensor_core import codes_of, decode, operand_chunks
from tilec.sim.lanes import Array
from tilec.sim.machine import Block
from tilec.sim.memory import Access, place_in_shared
from tilec.sim.patterns import CHUNK, Pattern
from tilec.sim.report import Form

_SWIZZLE_PERIOD = 1024


class Tile(NamedTuple):
    """What an instruction reads through one descriptor."""

    name: str
    rows: int
    element_bytes: int = 1
    mn_major: bool = False
    chunks: int = 2  # for each row


class _Placed(dict[tuple[int, Tile], Access]):
    """The tiles that have been found in a block's shared memory."""


def find_tile(block: Block, bits: int, tile: Tile) -> Access:
    placed = block.unit(_Placed)
    if (access := placed.get((bits, tile))) is None:
        start, leading, stride, base_offset, swizzle = descriptors.decode_shared(
            bits, tile.element_bytes, tile.mn_major
        )
        pattern = operand_chunks(
            *(start % _SWIZZLE_PERIOD, leading, stride, swizzle.span, base_offset, range(tile.rows), tile.mn_major),
            *(tile.element_bytes, swizzle.atom, tile.chunks),
        )
        who = f"the descriptor {bits:#x} of {tile.name}"
        access = placed[bits, tile] = place_in_shared(block, block.shared, start & -_SWIZZLE_PERIOD, pattern, who)
        major = f"MN-major {8 * tile.element_bytes}-bit" if tile.mn_major else "K-major"
        forms = block.cluster.launch.forms
        forms.add(Form(f"{tile.name} layout", f"{major}, {swizzle}"))
        if base_offset and swizzle.span > CHUNK:
            forms.add(Form("descriptor", "base offset"))
        if swizzle.span > CHUNK and start // swizzle.span % (8 * CHUNK // swizzle.atom):
            forms.add(Form("descriptor", "starts between the rows at which its swizzle repeats"))
    return access


@lru_cache(maxsize=1024)
def without_padding(chunks: Pattern, bits: int) -> Pattern:
    """The words of these chunks that hold elements, if each has 16 of `bits` bits."""
    return Pattern((chunks.offsets[:, None] + np.arange(0, 2 * bits, 4)).ravel(), 4)


@cache
def _bit_places(bits: int) -> tuple[Array, Array]:
    """For each of the 16 narrow elements at the start of a chunk, its first byte and its first bit in that."""
    return np.divmod(bits * np.arange(CHUNK), 8)


def _unpad(raw: Array, bits: int) -> Array:
    byte, bit = _bit_places(bits)
    chunks = raw.reshape(-1, CHUNK).astype(np.uint16)
    return np.asarray((chunks[:, byte] | chunks[:, byte + 1] << 8) >> bit & (1 << bits) - 1)


def elements(raw: Array, kind: str, k: int, in_bytes: bool = False) -> Array:
    """The values, in order, in the contiguous bytes of an operand that is `k` elements deep.

    With a `k` of 32, narrow elements have a byte each if `in_bytes`, and else lie together at the start of each chunk.
    """
    form = FORMATS.get(kind)
    if form is None or form.bits >= 8:
        return decode(codes_of(raw, kind), kind)
    raw = raw.view(np.uint8)
    if k > descriptors.ROW_BYTES:
        return form.decode(np.stack([raw & 15, raw >> 4], axis=-1))
    return form.decode(form.from_byte(raw) if in_bytes else _unpad(raw, form.bits))


def scale_values(codes: Array, kind: str) -> Array:
    return POWERS_OF_TWO.take(codes) if kind == "ue8m0" else FORMATS["e4m3"].decode(codes & 0x7F)
