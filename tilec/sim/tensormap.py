"""Tensor maps: the driver's rules, their 128 bytes, and the chunks of memory that a box pairs up."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from tilec.errors import ArgumentError
from tilec.sim.faults import AccessError
from tilec.sim.lanes import Array
from tilec.sim.memory import address_of
from tilec.sim.patterns import CHUNK, Pattern, swizzle

MAP_BYTES = 128
_LARGEST_BOX = 233_472
WIDE_ATOMS = 4  # the code of the 128-byte swizzle that moves 32 bytes as one, which sm_100a brought


class Element(NamedTuple):
    type: str
    size: int
    code: int  # in the encoded map
    rounds_to_tf32: bool = False


# By the driver's data type. Types 10 and 12 are the flush-to-zero ones.
ELEMENTS = (
    *(Element("u8", 1, 0), Element("u16", 2, 1), Element("u32", 4, 2), Element("s32", 4, 3)),
    *(Element("u64", 8, 4), Element("s64", 8, 5), Element("f16", 2, 6), Element("f32", 4, 7)),
    *(Element("f64", 8, 9), Element("bf16", 2, 10), Element("f32", 4, 8)),
    *(Element("f32", 4, 7, True), Element("f32", 4, 8, True)),
)


@dataclass(frozen=True, slots=True)
class MapFields:
    """The arguments of cuTensorMapEncodeTiled; or with `corners`, of cuTensorMapEncodeIm2col for a rank of 4."""

    dtype: int
    address: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int = 0
    swizzle: int = 0
    l2: int = 0
    oob_fill: int = 0
    corners: tuple[int, ...] = ()  # the lower and the upper, each along W and H. The box is then channels by pixels.

    @property
    def element(self) -> Element:
        return ELEMENTS[self.dtype]

    @property
    def span(self) -> int:
        return CHUNK << min(self.swizzle, 3)

    @property
    def atom(self) -> int:
        return 2 * CHUNK if self.swizzle == WIDE_ATOMS else CHUNK

    def _counted_bytes(self) -> int:
        return self.element.size * prod(b // e for b, e in zip(self.box, self.element_strides, strict=True))

    def refusal(self) -> str | None:
        """The first of the driver's rules that these fields break."""
        return next((rule for holds, rule in self._rules() if not holds), None)

    def _rules(self) -> Iterator[tuple[bool, str]]:
        rank = len(self.dims)
        yield 0 <= self.dtype < len(ELEMENTS), f"dtype must be 0 to {len(ELEMENTS) - 1}"
        yield 1 <= rank <= 5, "the rank must be 1 to 5"
        yield len(self.box) == len(self.element_strides) == rank, "box and element_strides need an entry for each axis"
        yield len(self.strides) == rank - 1, "strides needs an entry for each axis but the innermost"
        for name, last in {"interleave": 2, "swizzle": WIDE_ATOMS, "l2": 3, "oob_fill": 1}.items():
            yield 0 <= getattr(self, name) <= last, f"{name} must be 0 to {last}"
        align, row = 32 if self.interleave == 2 else 16, self.box[0] * self.element.size
        yield self.address % align == 0 and self.address < 2**57, f"the address must be a multiple of {align}"
        yield all(1 <= d <= 2**32 for d in self.dims), "dims must be 1 to 2**32"
        yield all(s % align == 0 and 0 <= s < 2**40 for s in self.strides), f"strides must be multiples of {align}"
        yield all(1 <= b <= 256 for b in self.box), "box extents must be 1 to 256"
        yield all(1 <= e <= 8 for e in self.element_strides), "element_strides must be 1 to 8"
        yield row % CHUNK == 0, "a row of the box must be a multiple of 16 bytes"
        if self.interleave:
            yield rank >= 3, "an interleaved map needs rank 3 or more"
        else:
            yield not self.swizzle or row <= self.span, "a row of the box must fit the swizzle's span"
        yield self._counted_bytes() <= _LARGEST_BOX, f"the box must hold at most {_LARGEST_BOX} bytes"
        yield not self.oob_fill or "f" in self.element.type, "NaN fill needs a floating-point dtype"
        if self.corners:
            yield (rank, len(self.corners)) == (4, 4), "an im2col map has four axes, and two corners along two of them"
            yield all(-128 <= corner < 128 for corner in self.corners), "its corners must be -128 to 127"
            yield all(map(len, self.pixels)), "its corners must leave some pixels between them"

    @property
    def pixels(self) -> tuple[range, range]:
        """Along W and H, those that an im2col copy walks through."""
        across, down = (
            range(self.corners[n], self.dims[n + 1] + self.corners[n + 2], self.element_strides[n + 1]) for n in (0, 1)
        )
        return across, down

    def encode(self) -> bytes:
        def padded(values: Sequence[int], count: int) -> list[int]:
            return [*values, *[0] * (count - len(values))]

        flags = (len(self.dims) - 1) << 4 | self.element.code << 7 | self.interleave << 11
        flags |= min(self.swizzle, 3) << 13 | (self.swizzle == WIDE_ATOMS) << 19  # bit 19 is not the driver's choice
        return _LAYOUT.pack(
            self.address,
            flags | self.oob_fill << 15 | self.element.rounds_to_tf32 << 16 | self.l2 << 17,
            *padded([stride >> 4 & 0xFFFFFFFF for stride in self.strides], 4),
            sum(stride >> 36 << 4 * axis for axis, stride in enumerate(self.strides)),
            *padded([dim - 1 for dim in self.dims], 5),
            sum(stride - 1 << 3 * axis for axis, stride in enumerate(self.element_strides)),
            *padded([extent - 1 for extent in self.box], 5),
            self._counted_bytes(),
            8 * self.span if self.swizzle else CHUNK,
            bool(self.corners),
            *padded(self.corners, 4),
        )


_LAYOUT = struct.Struct("<Q I 4I I 5I H x 5B 4x I 4x I ? 4b 47x")


@lru_cache(maxsize=256)
def decode_map(raw: bytes) -> MapFields:
    address, flags, *rest = _LAYOUT.unpack(raw)
    rank, kind = (flags >> 4 & 7) + 1, (flags >> 7 & 15, bool(flags >> 16 & 1))
    fields = MapFields(
        dtype=next((i for i, e in enumerate(ELEMENTS) if (e.code, e.rounds_to_tf32) == kind), -1),
        address=address,
        dims=tuple(dim + 1 for dim in rest[5:10][:rank]),
        strides=tuple(low << 4 | (rest[4] >> 4 * axis & 15) << 36 for axis, low in enumerate(rest[:4][: rank - 1])),
        box=tuple(extent + 1 for extent in rest[11:16][:rank]),
        element_strides=tuple((rest[10] >> 3 * axis & 7) + 1 for axis in range(rank)),
        interleave=flags >> 11 & 3,
        swizzle=(flags >> 13 & 3) + (flags >> 19 & 3) * (flags >> 13 & 3 == 3),
        l2=flags >> 17 & 3,
        oob_fill=flags >> 15 & 1,
        corners=tuple(rest[-4:]) if rest[-5] else (),
    )
    if rule := fields.refusal():
        raise AccessError(f"these 128 bytes are no tensor map: {rule}")
    return fields


# The fields of tensormap.replace: the first bit, the width, and what is taken off the value. Axes follow each other.
FIELDS = {
    "global_address": (0, 64, 0), "rank": (68, 3, 0), "elemtype": (71, 4, 0), "interleave_layout": (75, 2, 0),
    "swizzle_mode": (77, 2, 0), "fill_mode": (79, 1, 0), "global_stride": (96, 32, 0), "global_dim": (256, 32, 1),
    "element_stride": (416, 3, 1), "box_dim": (440, 8, 1), "swizzle_atomicity": (83, 2, 0),
}  # fmt: skip


def replaced_bits(name: str, axis: int, value: int) -> list[tuple[int, int, int]]:
    """What tensormap.replace changes: for each 32-bit word its number, a mask, and the new bits."""
    first, width, less = FIELDS[name]
    parts = [(first + axis * width, width, value - less)]
    if name in ("global_address", "global_stride") and value % CHUNK:
        raise AccessError(f"misaligned: a tensor map's {name} is set to {value:#x}, which is off 16 bytes")
    if name == "global_stride":
        parts = [(first + axis * width, width, value >> 4 & 0xFFFFFFFF), (224 + 4 * axis, 4, value >> 36)]
    elif name == "elemtype":
        parts = [(first, width, {11: 7, 12: 8}.get(value, value)), (80, 1, value in (11, 12))]  # 11 and 12 are tf32
    if not all(0 <= bits < 1 << count for _, count, bits in parts):
        raise AccessError(f"a tensor map's {name} cannot be set to {value}")
    mask, new = sum((1 << count) - 1 << at for at, count, _ in parts), sum(bits << at for at, _, bits in parts)
    words = ((word, mask >> 32 * word & 0xFFFFFFFF, new >> 32 * word & 0xFFFFFFFF) for word in range(MAP_BYTES // 4))
    return [changed for changed in words if changed[1]]


class TensorMap:
    """A kernel argument like the result of cuTensorMapEncodeTiled, over `array` from `offset` bytes in.

    Axes run innermost first, `strides` are the bytes between steps along all axes but the innermost, and `dtype`,
    `swizzle` and the rest are the driver's codes. What the driver would refuse is an `ArgumentError`. `corners` make it
    an im2col map. They, and swizzle 4 from sm_100a on, are encoded in places of the simulator's own choosing.
    """

    def __init__(
        self,
        array: Array,
        dtype: int,
        dims: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
        interleave: int = 0,
        l2: int = 0,
        oob_fill: int = 0,
        offset: int = 0,
        corners: Sequence[int] = (),
    ) -> None:
        self.array = array
        steps = [1] * len(dims) if element_strides is None else element_strides
        dims, strides, box, steps = (tuple(map(int, axes)) for axes in (dims, strides, box, steps))
        address = address_of(array) + offset
        modes = interleave, swizzle, l2, oob_fill
        self.fields = MapFields(int(dtype), address, dims, strides, box, steps, *modes, tuple(corners))
        if rule := self.fields.refusal():
            raise ArgumentError(f"the driver would refuse this tensor map: {rule}", None, str(self.fields))

    def __bytes__(self) -> bytes:
        return self.fields.encode()


@dataclass(frozen=True, slots=True)
class Box:
    """The 16-byte chunks of one tensor copy, in the order of the box."""

    shared: Pattern
    inside: Array  # indices of the chunks that lie in the tensor
    shared_inside: Pattern | None
    tensor: Pattern | None
    ragged: Array  # indices of the chunks in which a row of the tensor ends


@lru_cache(maxsize=1024)
def box_chunks(
    counts: tuple[int, ...],
    steps: tuple[int, ...],
    kept: tuple[range, ...],
    span: int,
    atom: int,
    shared: int,
    tensor: int,
) -> Box:
    """A box of `counts` chunks and rows, `steps` bytes apart in the tensor, of which those in `kept` are in bounds.

    It begins at address `shared`, and its first chunk in bounds is at address `tensor`.
    """
    indices = np.indices(counts[::-1]).reshape(len(counts), -1)[::-1]
    pitch = counts[0] * CHUNK if span == CHUNK else span
    rows = np.arange(indices.shape[1]) // counts[0]
    addresses = swizzle(shared + rows * pitch + indices[0] * CHUNK, span, atom=atom)
    bounds = [(index >= valid.start) & (index < valid.stop) for index, valid in zip(indices, kept, strict=True)]
    inside = np.flatnonzero(np.all(bounds, axis=0))
    if not len(inside):
        return Box(Pattern(addresses, CHUNK), inside, None, None, inside)
    offsets = np.array(steps) @ indices[:, inside]
    ragged = inside[indices[0, inside] == kept[0].stop - 1]
    in_tensor = Pattern(tensor + offsets - offsets[0], CHUNK)
    return Box(Pattern(addresses, CHUNK), inside, Pattern(addresses[inside], CHUNK), in_tensor, ragged)
