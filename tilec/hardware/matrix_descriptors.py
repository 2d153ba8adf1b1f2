"""The 64-bit descriptor through which wgmma or tcgen05 finds an operand in shared memory, taken apart."""

from __future__ import annotations

import operator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from tilec.errors import ArgumentError
from tilec.hardware.tcgen05 import DESCRIPTOR_VERSION, WIDE_CHUNK_MODE, WIDE_CHUNK_ROWS
from tilec.layout.shared import CHUNK, LINE, WIDE_CHUNK

_SWIZZLES = (None, 128, 64, 32)  # by their code
# The first bit of each field, its width, and what one unit stands for.
_PLACES = {"start": (0, 14, 16), "lbo": (16, 14, 16), "sbo": (32, 14, 16), "base_offset": (49, 3, 1)}
_SWIZZLE_BIT = 62
_MEANINGS = {
    "start": "the shared address of the first element",
    "lbo": "the leading byte offset",
    "sbo": "the stride byte offset",
    "base_offset": "the line of 128 bytes on which the swizzle's pattern begins",
    "swizzle": "in bytes",
    "reader": "the instruction that it is for",
    "chunk": "the bytes that the swizzle moves as one",
}


@dataclass(frozen=True, slots=True)
class MatrixDescriptor:
    """A descriptor, with its address and offsets in bytes. `int(descriptor)` gives its bits.

    Its fields are `start`, `lbo`, `sbo`, `swizzle`, `base_offset`, the `reader` (wgmma or tcgen05), and the `chunk`
    that its swizzle moves.
    """

    start: int
    lbo: int
    sbo: int
    swizzle: int | None = None
    base_offset: int = 0
    reader: Literal["wgmma", "tcgen05"] = "wgmma"
    chunk: int = CHUNK

    def __post_init__(self) -> None:
        if self.reader not in ("wgmma", "tcgen05"):
            raise ArgumentError(f"reader: it is 'wgmma' or 'tcgen05', not {self.reader!r}")
        if self.chunk != CHUNK and (self.chunk, self.swizzle, self.reader) != (WIDE_CHUNK, LINE, "tcgen05"):
            raise ArgumentError(f"chunk: it is 16, or 32 in tcgen05's swizzle of 128 bytes, not {self.chunk!r}")
        if self.swizzle not in _SWIZZLES:
            raise ArgumentError(f"swizzle: it is None, or 32, 64 or 128 bytes, not {self.swizzle!r}")
        for field, (_, width, unit) in _PLACES.items():
            if (value := getattr(self, field)) not in range(0, unit << width, unit):
                steps = f", in steps of {unit}" if unit > 1 else ""
                raise ArgumentError(f"{field}: it runs from 0 to {(unit << width) - unit}{steps}, and is {value!r}")

    @classmethod
    def from_int(cls, bits: int) -> MatrixDescriptor:
        """Takes the 64 bits as a signed or an unsigned number."""
        if not hasattr(bits, "__index__") or not -(2**63) <= (bits := operator.index(bits)) < 2**64:
            raise ArgumentError(f"a matrix descriptor is a 64-bit integer, not {bits!r}")
        bits %= 2**64
        fields: dict[str, Any] = {
            field: (bits >> first) % (1 << width) * unit for field, (first, width, unit) in _PLACES.items()
        }
        descriptor = cls(swizzle=_SWIZZLES[bits >> _SWIZZLE_BIT], **fields)
        if bits & DESCRIPTOR_VERSION:
            descriptor = replace(descriptor, reader="tcgen05")
            if bits & WIDE_CHUNK_MODE and not descriptor.swizzle:
                descriptor = replace(descriptor, swizzle=LINE, chunk=WIDE_CHUNK)
        if stray := [bit for bit in range(64) if (bits ^ int(descriptor)) >> bit & 1]:
            advice = "An address or an offset may have overflowed its 14 bits."
            raise ArgumentError(f"{bits:#018x} is no matrix descriptor: it sets the unused bits {stray}", None, advice)
        return descriptor

    def __int__(self) -> int:
        fields: int = sum(getattr(self, field) // unit << first for field, (first, _, unit) in _PLACES.items())
        mode = _SWIZZLES.index(self.swizzle) << _SWIZZLE_BIT if self.chunk == CHUNK else WIDE_CHUNK_MODE
        return fields | mode | DESCRIPTOR_VERSION * (self.reader == "tcgen05")

    def describe(self) -> str:
        """The fields, as text."""
        return "\n".join(f"{field:<13}{value!s:<8}{_MEANINGS[field]}" for field, value in asdict(self).items())

    def diff(self, other: MatrixDescriptor) -> dict[str, tuple[object, object]]:
        """Each field that differs, with this descriptor's value and the other's."""
        theirs = asdict(other)
        return {field: (mine, theirs[field]) for field, mine in asdict(self).items() if mine != theirs[field]}

    def address(self, mn: int, k: int, element_bytes: int, k_major: bool = True) -> int:
        """The shared address from which the instruction reads the element at `mn` along M or N, and at `k`."""
        width, period = self.swizzle or CHUNK, 8 if self.chunk == CHUNK else WIDE_CHUNK_ROWS
        row, byte = (mn, k * element_bytes) if k_major else (k, mn * element_bytes)
        if k_major:
            along = byte if self.swizzle else byte // width * self.lbo + byte % width
            at = row // period * self.sbo + along
        else:
            panel_step, row_step = (self.lbo, self.sbo) if self.swizzle else (self.sbo, self.lbo)
            at = row // period * row_step + byte // width * panel_step + byte % width
        at += self.start + row % period * width
        return at ^ ((at >> 7) - self.base_offset) % (width // self.chunk) * self.chunk
